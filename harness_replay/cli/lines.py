"""Events as labelled lines for a person. `show` and `tail` share this wording."""

import json
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from harness_replay.events import messages as blocks
from harness_replay.events import types as ev
from harness_replay.events.base import Event, UnknownEvent, event_body
from harness_replay.journal.encoding import to_json

# How much of a tool's arguments or result, and of an application's event, is shown by default.
BRIEF_LINES = 8
BRIEF_CHARS = 600
BRIEF_EVENT_CHARS = 120

_HEADER_KEYS = {"type", *Event.__struct_fields__}
_ROLE_STYLES = {"user": "bold cyan", "assistant": "bold green"}


class Line(NamedTuple):
    """The label is always ours, so stored text cannot pass for another speaker."""

    label: str
    text: str
    style: str = "dim"


def moment(at: datetime | None) -> str:
    if at is None:
        return "-"
    try:
        return at.astimezone(UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    except OverflowError:
        return at.isoformat(" ", "seconds")


def brief(text: str, chars: int = BRIEF_CHARS) -> str:
    kept = "\n".join(text[:chars].split("\n")[:BRIEF_LINES])
    return text if kept == text else f"{kept}… ({len(text) - len(kept):,} more characters)"


def _compact(value: object) -> str:
    return msgspec.json.format(to_json(value), indent=0).decode()


def question(gate: ev.Gate) -> str:
    """Without a body that only repeats the arguments, which get a line of their own."""
    as_body = json.dumps(gate.arguments, sort_keys=True, ensure_ascii=False)
    body = "" if gate.arguments is not None and gate.body == as_body else gate.body
    return "\n".join(part for part in (gate.title, body.replace("\n\n", "\n")) if part)


def gate_lines(gate: ev.Gate) -> Iterator[Line]:
    """An open gate in full: nobody should approve what they have not seen."""
    yield Line("gate id", gate.id)
    if gate.deadline is not None:
        yield Line("deadline", moment(gate.deadline))
    yield Line("question", question(gate), "bold yellow")
    if gate.arguments is not None:
        yield Line("arguments", _compact(gate.arguments), "yellow")
    if gate.editable:
        yield Line("editable", ", ".join(gate.editable))
    if gate.actions:
        yield Line("actions", " | ".join(gate.actions), "bold yellow")


def loop_name(loop_id: str | None, loops: Mapping[str, ev.LoopStarted]) -> str:
    if loop_id is None or loop_id == ev.MAIN_LOOP:
        return ""
    return (loop_id in loops and loops[loop_id].name) or loop_id


class Wording:
    """With `full`, nothing is cut short and the Go harness's bookkeeping events show too."""

    def __init__(self, *, full: bool) -> None:
        self._full = full

    def of_event(self, event: Event) -> Iterator[Line]:
        match event:
            case ev.TurnStarted() | ev.TurnQueued():
                if event.message is not None:
                    yield from self.of_message(event.message)
            case ev.StepDone():
                for message in event.messages:
                    yield from self.of_message(message)
                if event.partial:
                    yield Line("", "(cut off here)")
            case ev.GateOpened():
                yield Line("gate", self._cut(question(event.gate)), "yellow")
                if event.gate.arguments is not None:
                    yield Line("asked", self._cut(_compact(event.gate.arguments)), "yellow")
            case ev.GateResolved():
                yield _resolution(event)
                if event.arguments is not None:
                    yield Line("approved", self._cut(_compact(event.arguments)), "yellow")
            case ev.ToolFinished(put_off=True):
                yield Line("tool", f"{event.key}: goes on when the turn does", "magenta")
            case ev.ToolStarted():
                yield Line("tool", f"{event.name} started (key {event.key})", "magenta")
            case ev.ToolFinished(outcome="unknown"):
                yield Line(
                    "tool", f"{event.key}: outcome unknown, it may or may not have run", "red"
                )
            case ev.ToolFinished():
                style = "magenta" if event.outcome == "done" else "red"
                yield Line("tool", f"{event.key}: {event.outcome}", style)
            case ev.TurnFailed():
                yield Line("failed", event.error or "the turn failed", "bold red")
            case ev.TurnInterrupted():
                yield Line("stopped", _by(event.reason, event.by), "bold red")
            case ev.TurnPaused():
                yield Line("turn", "paused")
            case ev.TurnResumed():
                yield Line("turn", "resumed")
            case ev.MessagesRetracted():
                yield Line("retracted", f"the messages of {len(event.event_ids)} earlier event(s)")
            case ev.SessionStarted(title=str(title)):
                yield Line("session", title)
            case ev.SessionStopped():
                yield Line("session", "stopped")
            case UnknownEvent() if self._full or "." in event.type:
                yield self._other(event)
            case ev.InternalNote():  # One that an application chose to make public.
                yield self._other(event)

    def of_message(self, message: blocks.Message) -> Iterator[Line]:
        style = _ROLE_STYLES.get(message.role, "bold")
        for block in message.blocks:
            match block:
                case blocks.TextBlock():
                    yield Line(message.role, block.text, style)
                case blocks.MediaBlock():
                    yield Line(message.role, _media(block), style)
                case blocks.ThinkingBlock():
                    yield Line("thinking", self._cut(block.text))
                case blocks.ToolCallBlock():
                    arguments = "" if block.arguments in (None, {}) else _compact(block.arguments)
                    yield Line("call", f"{block.name}({self._cut(arguments)})", "magenta")
                case blocks.ToolResultBlock():
                    text = "\n".join(
                        part.text if isinstance(part, blocks.TextBlock) else _media(part)
                        for part in block.content
                    )
                    label, color = ("error", "red") if block.is_error else ("result", "magenta")
                    yield Line(label, self._cut(text), color)

    def _other(self, event: Event) -> Line:
        body = msgspec.to_builtins(event_body(event))
        fields = {key: value for key, value in body.items() if key not in _HEADER_KEYS}
        text = self._cut(_compact(fields), BRIEF_EVENT_CHARS) if fields else ""
        return Line("event", f"{event.type} {text}", "blue")

    def _cut(self, text: str, chars: int = BRIEF_CHARS) -> str:
        return text if self._full else brief(text, chars)


def _resolution(event: ev.GateResolved) -> Line:
    if event.action is None:
        return Line("no answer", _by(event.reason, event.by), "yellow")
    answer = f"{event.action} always" if event.always else event.action
    if event.text is not None:
        answer = event.text if answer == ev.FREE_ANSWER else f"{answer}: {event.text}"
    return Line("answer", _by(answer, event.by), "yellow")


def _by(what: str, who: str | None) -> str:
    return f"{what} (by {who})" if who else what


def _media(block: blocks.MediaBlock) -> str:
    size = None if block.data is None else f"{len(block.data):,} bytes"
    url = block.url and brief(block.url, BRIEF_EVENT_CHARS)
    return f"<{', '.join(part for part in (block.media_type, block.name, size, url) if part)}>"
