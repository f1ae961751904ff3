"""The capability that users add to a run."""

import dataclasses
from collections.abc import Collection
from datetime import timedelta
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai import messages as ai
from pydantic_ai.capabilities import AbstractCapability

from harness_replay import Session, Turn
from harness_replay.integrations.pydantic_ai.history import StoredHistory
from harness_replay.integrations.pydantic_ai.run import JournaledRun
from harness_replay.seam import Conversation, GateFunction, check_deadline


@dataclasses.dataclass
class Journal(AbstractCapability[Any]):
    """Journals a run, and gives it its history from the same journal.

    With a session, a run with a prompt is a new turn, and one without resumes the paused turn.
    With a turn that is open already, the run takes place inside it.

    `wait` waits at gates instead of pausing, and `deadline` lets them expire. `gate` is a function
    from a call to its gate's title, actions and editable arguments. `repeatable` names the tools
    that may be called again after a crash; every other call starts at most once. `stream` has
    `agent.run` stream from the model. `abandon` lets a new prompt end a paused turn.
    """

    session: Session | Turn
    _: dataclasses.KW_ONLY
    wait: bool = False
    stream: bool = True
    abandon: bool = False
    deadline: timedelta | None = None
    repeatable: Collection[str] = ()
    gate: GateFunction | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.session, (Session, Turn)):
            raise TypeError(
                f"Journal takes an open session or turn, not {type(self.session).__name__}; "
                "get one with `async with harness.session(id) as session`"
            )
        check_deadline(self.deadline)
        names = self.repeatable
        if isinstance(names, str) or not all(isinstance(name, str) for name in names):
            raise TypeError('repeatable is a set of tool names, as in repeatable={"search"}')
        if self.gate is not None and not callable(self.gate):
            raise TypeError("gate is a function from a tool call to a dict or GateOptions")

    async def messages(self) -> list[ai.ModelMessage]:
        """The stored history, as `all_messages()` last gave it. Cancelling changes nothing."""
        return await (await StoredHistory.read(Conversation(self.session))).copies()

    @classmethod
    def get_serialization_name(cls) -> None:
        """None, because an open session cannot come from a spec file."""

    def get_default_conversation_id(self, run_id: str) -> str:
        """The session's id."""
        return self.session.session_id if isinstance(self.session, Turn) else self.session.id

    async def for_run(self, ctx: RunContext[Any]) -> AbstractCapability[Any]:
        """Reads the history, in time for the run's toolsets and its workspace."""
        return await JournaledRun.prepare(self, ctx)
