"""Events as spans. The conventions are still in development, so their names are spelt out."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from opentelemetry import trace
from opentelemetry.context import Context

import harness_replay as hr
from harness_replay.integrations.opentelemetry import content

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_OUTCOME = "harness_replay.outcome"

# A turn's id, and the key of one of its tools or None for the turn itself.
Place = tuple[str | None, str | None]


class Options(NamedTuple):
    tracer: trace.Tracer
    provider_name: str | None
    content: bool


def _nanoseconds(at: datetime) -> int:
    return (at - _EPOCH) // timedelta(microseconds=1) * 1000


class Spans:
    """A `seam.Observer`. With `ends_at_pause`, a turn has a span for each run of its code."""

    def __init__(self, options: Options, outer: Context, *, ends_at_pause: bool) -> None:
        self._options = options
        self._outer = outer
        self._ends_at_pause = ends_at_pause
        self._open: dict[Place, trace.Span] = {}
        self._starts: dict[str | None, hr.TurnStarted] = {}
        self._loops: dict[str | None, hr.LoopStarted] = {}
        self._tools_by_call: dict[tuple[str | None, str], Place] = {}
        self._gates: dict[str, hr.GateOpened] = {}
        # They came while no code ran the turn, so their spans wait until it is resumed.
        self._answers: list[hr.GateResolved] = []
        self._arguments: dict[Place, Any] = {}
        self._session_id: str | None = None
        self._last_time = 0

    def recall(self, earlier: Iterable[hr.Event]) -> None:
        paused: set[str | None] = set()
        for event in earlier:
            if isinstance(event, hr.TurnStarted):
                self._starts[event.turn_id] = event
            elif isinstance(event, hr.LoopStarted):
                self._loops[event.loop_id] = event
            elif isinstance(event, hr.GateOpened):
                self._gates[event.gate.id] = event
            elif isinstance(event, hr.TurnPaused):
                paused.add(event.turn_id)
            elif isinstance(event, hr.TurnResumed):
                paused.discard(event.turn_id)
                self._answers = [a for a in self._answers if a.turn_id != event.turn_id]
            elif isinstance(event, hr.GateResolved) and event.turn_id in paused:
                self._answers.append(event)

    def stored(self, event: hr.Event) -> None:
        self._session_id, self._last_time = event.session_id, _nanoseconds(event.created_at)
        if event.visibility != "public":
            if isinstance(event, hr.InternalNote):
                self._note(event)
            return
        match event:
            case hr.LoopStarted():
                self._loops[event.loop_id] = event
            case hr.TurnStarted() | hr.TurnResumed():
                self._enter_turn(event)
            case hr.TurnPaused() if self._ends_at_pause:
                self._end((event.turn_id, None), "paused")
            case hr.TurnDone():
                self._end((event.turn_id, None), "done")
            case hr.TurnFailed():
                self._end((event.turn_id, None), "failed", event.error or "_OTHER")
            case hr.TurnInterrupted():
                self._end((event.turn_id, None), event.reason)
            case hr.ToolStarted():
                self._start_tool(event)
            case hr.ToolFinished():
                is_unknown = event.outcome == "unknown" and not event.put_off
                outcome = "paused" if event.put_off else event.outcome
                self._end((event.turn_id, event.key), outcome, "unknown" if is_unknown else None)
            case hr.GateOpened():
                self._gates[event.gate.id] = event
            case hr.GateResolved():
                self._gate(event)

    def called_model(self, call: hr.ModelCall) -> None:
        attributes: dict[str, Any] = {
            "gen_ai.operation.name": "chat",
            "gen_ai.response.model": None if call.error else call.model,
            "gen_ai.usage.input_tokens": call.usage and call.usage.input_tokens,
            "gen_ai.usage.output_tokens": call.usage and call.usage.output_tokens,
            "harness_replay.seq": call.seq,
        }
        if call.first_token_at is not None:
            waited = call.first_token_at - call.started_at
            attributes["gen_ai.response.time_to_first_chunk"] = waited.total_seconds()
        try:
            request = call.request
        except hr.ReplayError:  # As after a salvage. The call's times and tokens are still known.
            request = None
        asked = request.get("model") if isinstance(request, dict) else None
        model = attributes["gen_ai.request.model"] = asked if isinstance(asked, str) else call.model
        if self._options.content:
            attributes.update(content.of_request(request))
            attributes["gen_ai.output.messages"] = call.reply and content.of_reply(call.reply)
        parent, kind = (call.turn_id, None), trace.SpanKind.CLIENT
        span = self._start(model, parent, call.started_at, attributes, kind)
        if call.error is not None:
            self._mark_failed(span, call.error)
        span.end(_nanoseconds(call.ended_at))

    def running(self, turn_id: str, key: str | None) -> AbstractContextManager[object]:
        if (span := self._open.get((turn_id, key))) is None:
            return nullcontext()
        # How it ended is taken from the journal, and an exception's text is content.
        return trace.use_span(span, record_exception=False, set_status_on_exception=False)

    def close(self) -> None:
        if not self._ends_at_pause:
            for opened in self._gates.values():
                self._gate_span(opened, {_OUTCOME: "unfinished"}).end(self._last_time)
        for place in reversed([*self._open]):
            self._end(place, "unfinished")

    def _enter_turn(self, event: hr.TurnStarted | hr.TurnResumed) -> None:
        if (place := (event.turn_id, None)) in self._open:
            return
        if isinstance(event, hr.TurnStarted):
            self._starts[event.turn_id] = event
        start, loop = self._starts.get(event.turn_id), self._loops.get(event.loop_id)
        name = loop.name if loop else start.agent_name if start else None
        attributes: dict[str, Any] = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": name,
            "harness_replay.turn.id": event.turn_id,
            "harness_replay.turn.retry_of": start and start.retry_of,
            "harness_replay.turn.resumed": isinstance(event, hr.TurnResumed),
        }
        if self._options.content and start and start.message:
            attributes["gen_ai.input.messages"] = content.as_text(
                [content.conventional(start.message)]
            )
        tool = self._tools_by_call.get((event.parent_turn_id, (loop and loop.tool_call_id) or ""))
        parent = tool if tool in self._open else None
        parent = parent or (event.parent_turn_id, None)
        self._open[place] = self._start(name, parent, event.created_at, attributes)
        for answer in [answer for answer in self._answers if answer.turn_id == event.turn_id]:
            self._gate(answer)

    def _start_tool(self, event: hr.ToolStarted) -> None:
        place = (event.turn_id, event.key)
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": event.name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": event.tool_call_id,
            "gen_ai.tool.call.arguments": self._arguments.get(place),
        }
        self._open[place] = self._start(
            event.name, (event.turn_id, None), event.created_at, attributes
        )
        if event.tool_call_id:
            self._tools_by_call[event.turn_id, event.tool_call_id] = place

    def _note(self, note: hr.InternalNote) -> None:
        """docs/format.md describes these notes."""
        data = note.data if isinstance(note.data, dict) else {}
        place = (note.turn_id, str(data.get("key")))
        if note.topic == "tool.arguments" and self._options.content:
            given = data["arguments"]
            self._arguments[place] = content.as_text(given if given["args"] else given["kwargs"])
        elif note.topic == "tool.outcome" and (span := self._open.get(place)):
            if data.get("error") is not None and not data.get("unstored"):
                self._mark_failed(span, data["error"])
            elif self._options.content:
                result = data.get("shown", data.get("result"))
                span.set_attribute("gen_ai.tool.call.result", content.as_text(result))

    def _gate(self, answer: hr.GateResolved) -> None:
        if (opened := self._gates.pop(answer.gate_id, None)) is not None:
            attributes = {
                _OUTCOME: answer.reason,
                "harness_replay.gate.action": answer.action,
                "harness_replay.gate.approved": answer.approved,
                "harness_replay.gate.by": answer.by if self._options.content else None,
            }
            self._gate_span(opened, attributes).end(_nanoseconds(answer.created_at))

    def _gate_span(self, opened: hr.GateOpened, attributes: dict[str, Any]) -> trace.Span:
        gate = opened.gate
        attributes |= {
            "gen_ai.tool.call.id": gate.tool_call_id,
            "harness_replay.gate.id": gate.id,
            "harness_replay.gate.title": gate.title if self._options.content else None,
        }
        return self._start("gate", (opened.turn_id, None), opened.created_at, attributes)

    def _start(
        self,
        subject: str | None,
        parent: Place,
        at: datetime,
        attributes: dict[str, Any],
        kind: trace.SpanKind = trace.SpanKind.INTERNAL,
    ) -> trace.Span:
        operation = attributes.get("gen_ai.operation.name")
        attributes["gen_ai.conversation.id"] = self._session_id
        if operation in ("chat", "invoke_agent"):
            attributes["gen_ai.provider.name"] = self._options.provider_name
        above = self._open.get(parent)
        return self._options.tracer.start_span(
            " ".join(filter(None, (operation, subject))),
            self._outer if above is None else trace.set_span_in_context(above, self._outer),
            kind,
            {name: value for name, value in attributes.items() if value is not None},
            start_time=_nanoseconds(at),
        )

    def _mark_failed(self, span: trace.Span, error: str) -> None:
        """`error` is an exception's class and its text."""
        span.set_attribute("error.type", error.partition(": ")[0])
        span.set_status(trace.StatusCode.ERROR, error if self._options.content else None)

    def _end(self, place: Place, outcome: str, error: str | None = None) -> None:
        if (span := self._open.pop(place, None)) is not None:
            span.set_attribute(_OUTCOME, outcome)
            if error is not None:
                self._mark_failed(span, error)
            span.end(self._last_time)
        if outcome == "done":
            self._arguments.pop(place, None)
