"""What the running code is inside of, for a tool that is not handed its turn."""

from contextvars import ContextVar
from typing import TYPE_CHECKING

from harness_replay.errors import TurnStateError
from harness_replay.events.types import GateResolved

if TYPE_CHECKING:
    from harness_replay.session.tools import ToolWork
    from harness_replay.session.turn import Turn

turn_var: ContextVar["Turn | None"] = ContextVar("harness_replay.turn", default=None)
tool_var: ContextVar["ToolWork | None"] = ContextVar("harness_replay.tool", default=None)


def current_turn() -> "Turn":
    """The turn whose block or tool is running this code. In a sub-agent, that is its own turn.

    Tasks that a turn starts inherit it. Raises `TurnStateError` outside any turn.
    """
    if (turn := turn_var.get()) is None:
        raise TurnStateError(
            "no turn is running this code; call current_turn() inside a turn's block or its tools"
        )
    return turn


def current_answer() -> GateResolved | None:
    """In a tool, the answer to the gate that held this call back: who approved, and their note.

    A gate belongs to the call that its `tool_call_id` names. None if there was no such gate, and
    outside a tool.
    """
    tool = tool_var.get()
    return None if tool is None else tool.answer
