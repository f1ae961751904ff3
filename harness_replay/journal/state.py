"""What is open in a session, and what describes it: a fold that does not grow with history."""

from datetime import datetime

import msgspec

from harness_replay.events.base import Event
from harness_replay.events.details import DETAILS_TOPIC, Details, DetailsChange, change_noted_in
from harness_replay.events.model_calls import Usage, call_noted_in
from harness_replay.events.open_turns import (
    CHANGES_OPEN_TURNS,
    STATUS_AFTER,
    OpenTurns,
    TurnStatus,
)
from harness_replay.events.types import GateResolved, InternalNote, SessionStarted, TurnStarted
from harness_replay.journal.backend import Checkpoint
from harness_replay.journal.cursor import take_slice
from harness_replay.journal.records import EventRecord, FenceRecord, Record
from harness_replay.journal.store import Journals

# The note that takes an "always allow" back. Its data is the name. Part of the stored format.
STOP_ALLOWING_TOPIC = "gate.stop_allowing"


class SessionState(OpenTurns, kw_only=True, tag=2, forbid_unknown_fields=True):
    """The tag is the checkpoint's version: one that does not decode is rebuilt."""

    seq: int = 0
    # The last public seq.
    head: int = 0
    epoch: int = 0
    last_activity: datetime | None = None
    # By `Gate.remember_as`, who said to allow it always.
    always_allowed: dict[str, str | None] = {}
    details: Details = msgspec.field(default_factory=Details)
    usage: Usage = msgspec.field(default_factory=Usage)
    # The id and status of the turn that began last, sub-agents' turns aside.
    latest: tuple[str, TurnStatus] | None = None

    @property
    def last_turn(self) -> TurnStatus | None:
        return "queued" if self.queue else self.latest[1] if self.latest else None

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint | None) -> "SessionState":
        if checkpoint is None:
            return cls()
        try:
            return msgspec.json.decode(checkpoint.state, type=cls)
        except msgspec.MsgspecError:
            return cls()

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.seq, msgspec.json.encode(self), self.idle, self.at_rest)

    async def catch_up(self, journals: Journals, session_id: str) -> None:
        """Fold the records after `seq`. On damage, those before it are folded all the same."""
        async with journals.records(session_id, self.seq + 1) as cursor:
            while records := await take_slice(cursor):
                for record, seq in records:
                    self.apply(record, seq)

    def apply(self, record: Record, seq: int) -> None:
        self.seq = seq
        if isinstance(record, EventRecord):
            event = record.event
            self.last_activity = event.created_at
            if event.visibility == "public":
                self.head = seq
                if type(event) is GateResolved and event.always:
                    self._allow_always(event)
                if type(event) in CHANGES_OPEN_TURNS:
                    self._follow_latest(event)
                    self.advance(event)
                elif type(event) is SessionStarted:
                    title = msgspec.UNSET if event.title is None else event.title
                    change = DetailsChange(title=title, metadata=event.metadata)
                    self.details = self.details.after(change)
            elif type(event) is InternalNote:
                self._take_note(event)
        elif isinstance(record, FenceRecord):
            self.epoch = record.epoch

    def _follow_latest(self, event: Event) -> None:
        status, turn_id = STATUS_AFTER.get(type(event)), event.turn_id
        if status is None or turn_id is None:
            return
        begins = type(event) is TurnStarted and event.parent_turn_id is None
        # A prompt that is withdrawn must not hide how the turn before it ends.
        leaves_queue = turn_id in self.queue and not self.turns
        if begins or leaves_queue or (self.latest and self.latest[0] == turn_id):
            self.latest = turn_id, status

    def _take_note(self, note: InternalNote) -> None:
        if note.topic == STOP_ALLOWING_TOPIC:
            self.always_allowed.pop(str(note.data), None)
        elif note.topic == DETAILS_TOPIC:
            self.details = self.details.after(change_noted_in(note))
        elif (call := call_noted_in(note)) and call.usage:
            self.usage += call.usage

    def _allow_always(self, answer: GateResolved) -> None:
        gate = self.gates.get(answer.gate_id)
        if gate is not None and gate.remember_as is not None and answer.approved:
            self.always_allowed[gate.remember_as] = answer.by


async def checkpointed_state(journals: Journals, session_id: str) -> SessionState:
    heads = await journals.reader.heads([session_id], checkpoints=True)
    return SessionState.from_checkpoint(heads[session_id].checkpoint if heads else None)


async def load_state(journals: Journals, session_id: str) -> SessionState:
    state = await checkpointed_state(journals, session_id)
    await state.catch_up(journals, session_id)
    return state
