"""What is left to store when a run has its result."""

import contextlib

from pydantic_ai import DeferredToolRequests
from pydantic_ai import messages as ai

from harness_replay import InvalidEventError, Turn
from harness_replay.integrations.pydantic_ai import messages, tools
from harness_replay.integrations.pydantic_ai.changes import Mirror
from harness_replay.integrations.pydantic_ai.history import StoredHistory
from harness_replay.integrations.pydantic_ai.notes import RewriteNote, SnapshotNote
from harness_replay.integrations.pydantic_ai.recorder import Recorder
from harness_replay.seam import Conversation, Note, tool_call


def set_output(turn: Turn, output: object, response: ai.ModelResponse | None) -> None:
    is_shown = isinstance(output, str) and response is not None and output == response.text
    if not (is_shown or isinstance(output, ai.BinaryContent)):
        with contextlib.suppress(InvalidEventError, ValueError):  # The run has succeeded.
            turn.set_output(messages.jsonable(output))


async def last_results(
    recorder: Recorder, history: list[ai.ModelMessage], output: object, output_call_id: str | None
) -> list[ai.ModelRequestPart]:
    """`run_stream` shows no hook the results of its last calls, so they are rebuilt."""
    places = (n for n in reversed(range(len(history))) if history[n].kind == "response")
    place, turn = next(places, None), recorder.turn
    waiting = output.calls if isinstance(output, DeferredToolRequests) else []
    parts: list[ai.ModelRequestPart] = []
    for call in [] if place is None else messages.unanswered(history, place):
        if any(call.tool_call_id == other.tool_call_id for other in waiting):
            continue
        if tool_call(turn, key := recorder.keys.of(call)) is None:
            parts.append(tools.after_the_end(call, call.tool_call_id == output_call_id))
        else:
            stored = await StoredHistory.read(Conversation(turn))
            outcome = await stored.outcome(turn.id, key)
            parts += tools.stand_in(call, outcome._replace(remark=None))  # The recorder adds it.
    return parts


async def store_compaction(
    conversation: Conversation,
    stored: StoredHistory,
    history: list[ai.ModelMessage],
    *,
    in_a_turn: bool,
) -> None:
    """The result of `compact_history`. It belongs to no turn, even if it was made in one."""
    new = await Mirror(stored.messages).match(history)
    note: Note | None = RewriteNote.between(stored.messages, new)
    is_idle = not in_a_turn and conversation.paused_turn_id is None
    if note is not None and is_idle and not (stored.unsent or stored.summary):
        note = SnapshotNote(messages=new)

    async def decide() -> None:
        stored.check_unchanged_in(await StoredHistory.read(conversation))
        if note is not None:
            await conversation.publish(note.event(loop_id=conversation.loop_id))

    await conversation.in_order(decide)
