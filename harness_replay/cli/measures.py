"""What `show` says of time and tokens."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import timedelta

from harness_replay.cli.lines import Line
from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.events.model_calls import Usage
from harness_replay.events.turns import TranscriptTurn
from harness_replay.journal.model_calls import ModelCall


def duration(span: timedelta) -> str:
    seconds = max(span.total_seconds(), 0)
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else str(timedelta(seconds=round(seconds)))


def _tokens(usage: Usage | None) -> str:
    return f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out" if usage else ""


def _joined(parts: Iterable[str | None]) -> str:
    return " · ".join(filter(None, parts))


def _error_class(call: ModelCall) -> str | None:
    """Not its text, which is private."""
    return call.error and call.error.partition(": ")[0]


class Measures:
    def __init__(self, calls: Iterable[ModelCall]) -> None:
        self._by_seq: dict[int, ModelCall] = {}
        self._by_turn: defaultdict[str | None, list[ModelCall]] = defaultdict(list)
        self._starts: dict[tuple[str | None, str], Event] = {}
        for call in calls:
            self._by_seq[call.seq] = call
            self._by_turn[call.turn_id].append(call)

    def of_turn(self, turn: TranscriptTurn) -> str:
        events = turn.events
        has_ended = events and turn.status not in ("running", "paused")
        took = duration(events[-1].created_at - events[0].created_at) if has_ended else ""
        return _joined([took, _tokens(self._usage(turn))])

    def failed_calls(self, turn: TranscriptTurn) -> list[ModelCall]:
        return [call for call in self._by_turn[turn.id] if call.reply is None]

    def of_call(self, seq: int) -> list[Line]:
        if (call := self._by_seq.get(seq)) is None:
            return []
        took = duration(call.ended_at - call.started_at)
        if call.first_token_at is not None:
            took += f" (first token after {duration(call.first_token_at - call.started_at)})"
        text = _joined([_error_class(call), call.model, took, _tokens(call.usage)])
        return [Line("model", text, "red" if call.error else "dim")]

    def timed(self, event: Event, line: Line) -> Line:
        """The end of a tool call, with how long it took. Give it the events in order."""
        if isinstance(event, ev.ToolStarted):
            self._starts[event.turn_id, event.key] = event
        elif isinstance(event, ev.ToolFinished):
            started = self._starts.pop((event.turn_id, event.key), None)
            if started is not None and event.outcome != "unknown":
                took = duration(event.created_at - started.created_at)
                return line._replace(text=_joined([line.text, took]))
        return line

    def as_json(self, turn: TranscriptTurn) -> dict[str, object]:
        fields = ("seq", "key", "model", "usage", "started_at", "first_token_at", "ended_at")
        calls = [
            {name: getattr(call, name) for name in fields} | {"error": _error_class(call)}
            for call in self._by_turn[turn.id]
        ]
        return {"usage": self._usage(turn), "model_calls": calls}

    def _usage(self, turn: TranscriptTurn) -> Usage | None:
        usages = [call.usage for call in self._by_turn[turn.id] if call.usage]
        return sum(usages, Usage()) if usages else None
