"""Folding one loop of a journal into what a framework needs to go on."""

from collections import defaultdict
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec

from harness_replay.errors import ReplayDecodeError, ReplayReadError
from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.events.messages import Message
from harness_replay.journal.encoding import CODEC_ERRORS
from harness_replay.journal.records import EventRecord
from harness_replay.session.controller import Controller
from harness_replay.session.tools import OUTCOME_TOPIC

_TOLD = {
    "held": "Not run: the run ended while this call was held for approval.",
    "unknown": (
        "Outcome unknown: the tool may or may not have run, and it was not run again. "
        "Do not assume that it succeeded, and do not repeat it without asking."
    ),
    "failed": "The tool ran and failed.",
    "done": "The tool ran to its end, but its result was not kept.",
}


class Fate(NamedTuple):
    """What the journal knows of a tool call."""

    status: Literal["held", "unknown", "failed", "done"]
    result: Any = None

    @property
    def told(self) -> str:
        """What the model reads in place of a result."""
        return _TOLD[self.status]


UNKNOWN = Fate("unknown")


class _Outcome(msgspec.Struct):
    key: str
    result: Any
    error: str | None


class Note(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The data of an `InternalNote`. Topics and fields are part of the stored format."""

    topic: ClassVar[str]

    def event(self, **header: Any) -> ev.InternalNote:
        return ev.InternalNote(topic=self.topic, data=self, **header)


class Notes:
    """A subclass folds its framework's notes; this class, what every framework needs."""

    prefix: ClassVar[str]
    kinds: ClassVar[tuple[type[Note], ...]]

    def __init__(self, control: Controller, loop_id: str | None) -> None:
        self.control = control
        self.loop_id = loop_id
        # By turn, the prompts that were stored and that no history holds yet.
        self.unsent: dict[str | None, Message] = {}
        # By turn and key. A turn that ended well has no loose ends, and is dropped.
        self.fates: defaultdict[str | None, dict[str, Fate]] = defaultdict(dict)
        self.done_turns: set[str | None] = set()
        # Turn ids by the id of their `TurnStarted`.
        self._starts: dict[str, str | None] = {}
        self._kinds = {kind.topic: kind for kind in self.kinds}
        self._seq = 0

    async def catch_up(self) -> None:
        """Fold what is new. Raises on damage. Cancelling it loses nothing."""
        while self._seq < self.control.state.seq:
            await self._read_to(self.control.state.seq)

    async def _read_to(self, tip: int) -> None:
        session_id = self.control.session_id
        async with self.control.journals.records(session_id, self._seq + 1, tip) as cursor:
            async for record, seq in cursor:
                if seq <= self._seq:  # Another task is catching up too.
                    continue
                if isinstance(record, EventRecord) and self._concerns(record.event):
                    try:
                        self.fold(record.event)
                    except CODEC_ERRORS as error:
                        raise self._unreadable(seq, str(error)) from error
                self._seq = seq
        if self._seq < tip:
            raise ReplayReadError(
                f"session {session_id!r} ends at seq {self._seq}, but seq {tip} was written; "
                "check the store with `harness-replay verify`",
                session_id=session_id,
                seq=self._seq + 1,
            )

    def _concerns(self, event: Event) -> bool:
        return event.loop_id == self.loop_id or isinstance(event, ev.MessagesRetracted)

    def fold(self, event: Event) -> None:
        turn_id = event.turn_id
        if isinstance(event, ev.InternalNote):
            self._fold_internal(event)
        elif isinstance(event, ev.TurnStarted):
            self._starts[event.event_id] = turn_id
            if event.message is not None:
                self.unsent[turn_id] = event.message
        elif isinstance(event, ev.MessagesRetracted):
            turn_ids = {self._starts.pop(id_) for id_ in event.event_ids if id_ in self._starts}
            self.retract(set(event.event_ids), turn_ids)
        elif isinstance(event, ev.StepDone):
            if not event.partial:
                self.unsent.pop(turn_id, None)  # Something else has answered it.
        elif isinstance(event, ev.GateOpened):
            self.fates[turn_id][event.gate.key] = Fate("held")
        elif isinstance(event, ev.ToolStarted):
            self.fates[turn_id][event.key] = UNKNOWN
        elif isinstance(event, ev.TurnDone):
            self.fates.pop(turn_id, None)
            self.unsent.pop(turn_id, None)
            self.done_turns.add(turn_id)

    def fold_note(self, note: Note, turn_id: str | None) -> None:
        raise NotImplementedError

    def retract(self, event_ids: set[str], turn_ids: set[str | None]) -> None:
        """Someone has taken messages back, as a chat's "regenerate" does with whole turns."""
        for turn_id in turn_ids:
            self.unsent.pop(turn_id, None)

    def _fold_internal(self, event: ev.InternalNote) -> None:
        if event.topic == OUTCOME_TOPIC:
            outcome = msgspec.convert(event.data, _Outcome)
            fate = Fate("done", outcome.result) if outcome.error is None else Fate("failed")
            self.fates[event.turn_id][outcome.key] = fate
        elif kind := self._kinds.get(event.topic):
            self.fold_note(msgspec.convert(event.data, kind), event.turn_id)
        elif event.topic.startswith(self.prefix):
            raise ValueError(f"its topic {event.topic!r} is unknown; upgrade harness-replay")

    def _unreadable(self, seq: int, reason: str) -> ReplayDecodeError:
        session_id = self.control.session_id
        return ReplayDecodeError(
            f"the note at seq {seq} of session {session_id!r} cannot be read: {reason}",
            session_id=session_id,
            seq=seq,
        )
