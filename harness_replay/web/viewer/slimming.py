"""Events without their bulk. A row needs only a preview; the page fetches the rest when asked."""

from typing import Any

from msgspec.structs import replace

from harness_replay.events import messages as blocks
from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.events.model_calls import MODEL_CALL_TOPIC
from harness_replay.session.endings import TURN_ERROR_TOPIC
from harness_replay.session.tools import ARGUMENTS_TOPIC, OUTCOME_TOPIC
from harness_replay.web.viewer.values import preview

TEXT_CHARS = 50_000
# The internal notes that rows and timelines are drawn from.
TOPICS = (MODEL_CALL_TOPIC, ARGUMENTS_TOPIC, OUTCOME_TOPIC, TURN_ERROR_TOPIC)


def slimmed(event: Event, *, shown: bool) -> Event:
    """A text keeps one character too many, which tells that it was cut. A gate is never cut."""
    chars = TEXT_CHARS + 1 if shown else 0
    match event:
        case ev.StepDone():
            return replace(event, messages=[_message(each, chars) for each in event.messages])
        case ev.TurnStarted() | ev.TurnQueued() if event.message is not None:
            return replace(event, message=_message(event.message, chars))
        case ev.TurnDone() if event.output is not None:
            return replace(event, output=preview(event.output))
        case ev.InternalNote():
            return replace(event, data=_note_data(event))
    return event


def _message(message: blocks.Message, chars: int) -> blocks.Message:
    return blocks.Message(message.role, [_block(block, chars) for block in message.blocks])


def _block(block: blocks.Block, chars: int) -> blocks.Block:
    match block:
        case blocks.TextBlock() | blocks.ThinkingBlock():
            return block if len(block.text) <= chars else replace(block, text=block.text[:chars])
        case blocks.MediaBlock():
            data = None if block.data is None else b""
            return replace(block, data=data, url=block.url and block.url[:200])
        case blocks.ToolCallBlock():
            return replace(block, arguments=preview(block.arguments))
        case blocks.ToolResultBlock():
            return replace(block, content=[blocks.TextBlock(preview(block.text))])


def _note_data(note: ev.InternalNote) -> Any:
    data = note.data
    if note.topic == TURN_ERROR_TOPIC and isinstance(data, str):
        return data[:TEXT_CHARS]
    if note.topic not in TOPICS or not isinstance(data, dict):
        return preview(data)
    if note.topic == MODEL_CALL_TOPIC:
        return {name: value for name, value in data.items() if name not in ("request", "raised")}
    told = named_arguments(data.get("arguments")) if "arguments" in data else data.get("error")
    return {"key": data.get("key"), "preview": preview(told)}


def named_arguments(stored: Any) -> Any:
    """`Turn.once` stores arguments as `args` and `kwargs`. Those by position get its number."""
    match stored:
        case {"args": list(args), "kwargs": dict(kwargs)} if len(stored) == 2:
            if len(args) == 1 and not kwargs:
                return args[0]
            return {f"#{place}": value for place, value in enumerate(args, 1)} | kwargs
    return stored
