"""A recording as a re-run needs it: its turns, and the calls and questions of each."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.events.model_calls import ModelCallNote, call_noted_in
from harness_replay.events.request_diff import Reference
from harness_replay.journal.model_calls import RequestReader
from harness_replay.journal.records import EventRecord, RecordDelivery, StoredRecord
from harness_replay.limits import Limits
from harness_replay.session import keys
from harness_replay.session.endings import TURN_ERROR_TOPIC
from harness_replay.session.origins import CONTEXT_TOPIC
from harness_replay.session.tools import ARGUMENTS_TOPIC, OUTCOME_TOPIC


class Contents(NamedTuple):
    """What it takes to play a recording in a harness like the one that it came from."""

    session_id: str
    records: list[StoredRecord]
    classes: Iterable[type[Event]]
    limits: Limits


@dataclass(kw_only=True, eq=False)
class Attempt:
    """One model call, tool call or question. `id` is the record id that its key gives."""

    id: str
    seq: int
    turn_id: str
    # How often the turn had been resumed before it.
    stretch: int
    # When it was last heard of.
    time: datetime
    # None if the recording ends first.
    end_seq: int | None = None

    @property
    def has_outcome(self) -> bool:
        raise NotImplementedError


@dataclass(kw_only=True, eq=False)
class ModelAttempt(Attempt):
    note: ModelCallNote
    noted_at: Reference
    reply: ev.StepDone | None
    # What an integration stored in the reply's batch.
    exact: ev.InternalNote | None = None
    events: list[Event] = field(default_factory=list)

    @property
    def has_outcome(self) -> bool:
        return not self.note.cut_off


@dataclass(kw_only=True, eq=False)
class ToolAttempt(Attempt):
    started: ev.ToolStarted
    arguments: Any
    # Where the turn's first attempt with this key began.
    first_seq: int = 0
    # The data of its outcome's note.
    outcome: dict[str, Any] | None = None
    # It stopped to wait for a person, and a later attempt goes on with it.
    was_put_off: bool = False

    @property
    def has_outcome(self) -> bool:
        return self.outcome is not None


@dataclass(kw_only=True, eq=False)
class Question(Attempt):
    gate: ev.Gate
    answer: ev.GateResolved | None = None
    # The turn paused while it was open.
    caused_pause: bool = False

    @property
    def has_outcome(self) -> bool:
        return self.answer is not None


@dataclass(kw_only=True, eq=False)
class RecordedTurn:
    """A turn that no other turn started, with the work of its sub-agents."""

    id: str
    start: ev.TurnStarted
    seq: int
    last_seq: int
    context: dict[str, Any] = field(default_factory=dict)
    # The application's events in the batch of the start.
    start_events: list[Event] = field(default_factory=list)
    ending: Event | None = None
    # The class and the text of the exception that its code ended with.
    error: str | None = None
    resumes: int = 0
    is_paused: bool = False
    attempts: list[Attempt] = field(default_factory=list)
    parents: dict[str, str] = field(default_factory=dict)
    # By stretch, the last seq at which its code stored a step or began something.
    last_moves: dict[int, int] = field(default_factory=dict)
    has_replies: bool = False
    follows_model_calls: bool = False
    # Running it again leaves later turns what the recording left them.
    stands_alone: bool = True

    @property
    def was_cut_short(self) -> bool:
        """Its code was stopped from outside, so the recording cannot say what it did next."""
        return not isinstance(self.ending, ev.TurnDone) and self.error is None

    @property
    def is_history_only(self) -> bool:
        """Its replies were imported, came unprompted, or are from before calls were recorded."""
        by_an_agent = self.start.resumable or (self.follows_model_calls and self.start.message)
        return self.has_replies and not (self.calls_a_model or by_an_agent)

    @property
    def calls_a_model(self) -> bool:
        return any(isinstance(attempt, ModelAttempt) for attempt in self.attempts)

    def went_on_after(self, attempt: Attempt) -> bool:
        """Whether the run of its code that made an attempt did anything after that had ended."""
        return self.last_moves.get(attempt.stretch, 0) > (attempt.end_seq or self.last_seq)

    def was_resumed_right_after(self, attempt: Attempt) -> bool:
        return attempt.stretch < self.resumes and not self.went_on_after(attempt)

    def ancestry(self, turn_id: str | None) -> Iterator[str]:
        seen = set()
        while turn_id is not None and turn_id not in seen:
            yield turn_id
            seen.add(turn_id)
            turn_id = self.parents.get(turn_id)


def requests_of(contents: Contents) -> RequestReader:
    records = contents.records

    async def read(last: int, count: int) -> Iterable[RecordDelivery]:
        return [RecordDelivery(s.record, s.seq) for s in records[max(last - count, 0) : last]]

    return RequestReader(contents.session_id, read)


def recorded_turns(records: Sequence[StoredRecord]) -> list[RecordedTurn]:
    reader = _Reader()
    for stored in records:
        if isinstance(stored.record, EventRecord):
            reader.add(stored.record.event, stored.seq)
        if stored.end:
            reader.end_batch()
    follows_model_calls = False
    for turn in reader.turns:
        turn.follows_model_calls = follows_model_calls
        follows_model_calls |= turn.calls_a_model
        turn.context = reader.contexts.get(turn.id, {})
        latest = {attempt.id: attempt.stretch for attempt in turn.attempts}
        # A re-run does not crash, so it makes the attempts that the turn's last run of a key made.
        turn.attempts = [a for a in turn.attempts if a.stretch == latest[a.id]]
    return reader.turns


class _Reader:
    def __init__(self) -> None:
        self.turns: list[RecordedTurn] = []
        self.contexts: dict[str | None, Any] = {}
        self._open: dict[str, RecordedTurn] = {}
        # By turn id, with sub-agents.
        self._roots: dict[str | None, RecordedTurn] = {}
        self._keys_of: dict[str, str] = {}
        self._arguments: dict[str, Any] = {}
        self._latest: dict[str, Attempt] = {}
        self._shown_in: dict[str, RecordedTurn] = {}
        self._previous: Event | None = None
        # What the rest of the current batch belongs to.
        self._batch: RecordedTurn | ModelAttempt | None = None

    def end_batch(self) -> None:
        self._batch = None

    def add(self, event: Event, seq: int) -> None:
        if is_origin(event):
            if isinstance(event, ev.InternalNote):
                self.contexts[event.turn_id] = event.data
            return
        if isinstance(event, (ev.TurnStarted, ev.TurnResumed)) and event.turn_id is not None:
            self._enter(event, event.turn_id, seq)
        turn = self._roots.get(event.turn_id)
        if not isinstance(event, ev.LoopStarted):
            for other in self._open.values():
                other.stands_alone &= other is turn
        if isinstance(event, ev.MessagesRetracted):
            for shown_in in filter(None, map(self._shown_in.get, event.event_ids)):
                shown_in.stands_alone = False
        if turn is not None and turn.id in self._open and event is not turn.start:
            turn.last_seq = seq
            self._add_to(turn, event, seq)
        self._previous = event

    def _enter(self, event: ev.TurnStarted | ev.TurnResumed, turn_id: str, seq: int) -> None:
        self._keys_of.setdefault(turn_id, event.keys_of or turn_id)
        if event.parent_turn_id is not None:
            if root := self._roots.get(event.parent_turn_id):
                self._roots[turn_id], root.parents[turn_id] = root, event.parent_turn_id
        elif isinstance(event, ev.TurnStarted):
            turn = RecordedTurn(id=turn_id, start=event, seq=seq, last_seq=seq)
            turn.stands_alone = not self._open
            self._roots[turn_id] = self._open[turn_id] = self._batch = turn
            self.turns.append(turn)
        elif resumed := self._open.get(turn_id):
            resumed.resumes, resumed.is_paused = resumed.resumes + 1, False

    def _add_to(self, turn: RecordedTurn, event: Event, seq: int) -> None:
        turn_id = event.turn_id or turn.id
        keys_of = self._keys_of[turn_id]
        place: dict[str, Any] = {"turn_id": turn_id, "stretch": turn.resumes}
        place["time"] = event.created_at
        is_step = isinstance(event, ev.StepDone) and not event.partial
        if is_step or isinstance(event, (ev.ToolStarted, ev.GateOpened)):
            turn.last_moves[turn.resumes] = seq
        if self._batch is turn:
            turn.start_events.append(event)
        elif isinstance(model := self._batch, ModelAttempt):
            is_exact = event.event_id == keys.exact_reply(keys_of, model.note.key)
            if is_exact and isinstance(event, ev.InternalNote):
                model.exact = event
            else:
                model.events.append(event)
        elif (note := call_noted_in(event)) is not None:
            step = self._previous
            reply = step if note.error is None and isinstance(step, ev.StepDone) else None
            attempt = ModelAttempt(
                id=keys.step(keys_of, note.key),
                seq=seq if reply is None else seq - 1,
                end_seq=seq,
                note=note,
                noted_at=Reference.to(event, seq),
                reply=reply,
                **place,
            )
            turn.attempts.append(attempt)
            self._batch = None if reply is None else attempt
        elif isinstance(event, ev.InternalNote):
            self._add_note(turn, event, keys_of)
        elif isinstance(event, ev.ToolStarted):
            id_ = keys.tool_arguments(keys_of, event.key)
            if id_ in self._arguments:  # Or else the application published it.
                arguments = self._arguments[id_]
                tool = ToolAttempt(id=id_, seq=seq, started=event, arguments=arguments, **place)
                before = self._latest.get(id_)
                first_seq = before.first_seq if isinstance(before, ToolAttempt) else 0
                tool.first_seq = first_seq if first_seq > turn.seq else seq
                if isinstance(before, ToolAttempt) and before.was_put_off:
                    turn.attempts = [each for each in turn.attempts if each is not before]
                self._begin(turn, tool)
        elif isinstance(event, ev.ToolFinished):
            tool_call = self._latest.get(keys.tool_arguments(keys_of, event.key))
            if isinstance(tool_call, ToolAttempt):
                tool_call.end_seq, tool_call.time = seq, event.created_at
                tool_call.was_put_off = event.put_off
        elif isinstance(event, ev.GateOpened):
            id_ = keys.gate(keys_of, event.gate.key)
            # A fork asks again, and then only the later answer counts.
            if (earlier := self._latest.get(id_)) is not None and earlier in turn.attempts:
                turn.attempts.remove(earlier)
            self._begin(turn, Question(id=id_, seq=seq, gate=event.gate, **place))
            self._latest[event.gate.id] = self._latest[id_]
        elif isinstance(event, ev.GateResolved):
            question = self._latest.get(event.gate_id)
            if isinstance(question, Question) and event.reason in ("answered", "expired"):
                question.answer, question.end_seq, question.time = event, seq, event.created_at
        elif isinstance(event, ev.StepDone):
            self._shown_in[event.event_id] = turn
            turn.has_replies |= any(message.role == "assistant" for message in event.messages)
            turn.stands_alone &= not event.partial
        elif isinstance(event, ev.TurnPaused):
            turn.is_paused |= turn_id == turn.id
            for asked in turn.attempts:
                if isinstance(asked, Question) and asked.answer is None:
                    asked.caused_pause = True
        elif isinstance(event, ev.TURN_ENDS) and turn_id == turn.id:
            turn.ending = event
            del self._open[turn.id]

    def _begin(self, turn: RecordedTurn, attempt: Attempt) -> None:
        turn.attempts.append(attempt)
        self._latest[attempt.id] = attempt

    def _add_note(self, turn: RecordedTurn, note: ev.InternalNote, keys_of: str) -> None:
        data = note.data if isinstance(note.data, dict) else {}
        if note.topic == TURN_ERROR_TOPIC and note.turn_id == turn.id:
            # A paused turn is failed by a worker that gives it up, and not by its code.
            turn.error = None if turn.is_paused else str(note.data)
        elif note.topic == ARGUMENTS_TOPIC:
            self._arguments[note.event_id] = data.get("arguments")
        elif note.topic == OUTCOME_TOPIC:
            tool = self._latest.get(keys.tool_arguments(keys_of, str(data.get("key"))))
            if isinstance(tool, ToolAttempt):
                tool.outcome = data


def is_origin(event: Event) -> bool:
    """A queued prompt or a context. A re-run has no queue, and starts each turn with these."""
    is_context = isinstance(event, ev.InternalNote) and event.topic == CONTEXT_TOPIC
    return is_context or isinstance(event, ev.TurnQueued)


def has_request(attempt: Attempt) -> bool:
    return isinstance(attempt, ModelAttempt) and attempt.note.request is not msgspec.UNSET
