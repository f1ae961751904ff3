"""What the journal holds of one turn, with its earlier attempts and its sub-agents.

It is read once when the turn is entered, and then follows the writer's commits. So a key is
looked up without a read, and a resumed turn costs one pass over what it had stored.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

import msgspec

from harness_replay.events import types as ev
from harness_replay.events.base import Delivery, Event
from harness_replay.events.turns import TurnMachine
from harness_replay.journal.backwards import snapshot_through
from harness_replay.journal.cursor import slice_bytes, take_slice
from harness_replay.journal.records import (
    EventRecord,
    GatePreparedRecord,
    RecordDelivery,
    Unfetched,
)
from harness_replay.journal.store import Journals
from harness_replay.limits import MIB
from harness_replay.session import keys

E = TypeVar("E", bound=Event)

_ENTERS = (ev.TurnStarted, ev.TurnResumed)
_KEYED = (ev.StepDone, ev.ToolStarted, ev.ToolFinished)
# Past this, what a resumed turn stored is read again when its key comes up.
_READ_AHEAD_BYTES = 64 * MIB


class TurnRecords:
    def __init__(self, journals: Journals, session_id: str, keys_of: str) -> None:
        self._journals = journals
        self._session_id = session_id
        self._keys_of = keys_of
        self.machine = TurnMachine()
        # By the turn that owns the keys, and then by key.
        self.gates: defaultdict[str, dict[str, GatePreparedRecord]] = defaultdict(dict)
        # The gates whose answers the turn's code has asked for.
        self.answers_read: set[str] = set()
        # By the id that a gate's key gives, its latest id, if a retry must ask it again.
        self._unanswered: dict[str, str] = {}
        self._seqs: dict[str, int] = {}
        # Each is handed out once, since its receiver may change it.
        self._read_ahead: dict[str, Event] = {}
        # Commits that come while `load` reads wait here.
        self._held_back: list[RecordDelivery] | None = None

    async def load(self, last: int) -> None:
        """Read what is stored up to `last`. Later records must come through `committed`."""
        journals, session_id = self._journals, self._session_id
        held_back = self._held_back = []
        start_id = keys.turn_started(self._keys_of)
        first = (await journals.backend.find(session_id, [start_id])).get(start_id, 1)
        snapshot = await snapshot_through(journals, session_id, last)
        room = _READ_AHEAD_BYTES
        async with journals.sparse(session_id, first, last, snapshot) as cursor:
            while records := await take_slice(cursor):
                room -= slice_bytes(cursor)
                for found in records:
                    if isinstance(found, Unfetched):
                        if not self._needs_body(found):
                            self._seqs[found.id] = found.seq
                            continue
                        found = await journals.record_at(session_id, found.seq, snapshot)
                    self._add(found, read_ahead=room > 0)
        self._held_back = None
        self.committed(held_back)

    def committed(self, records: Sequence[RecordDelivery]) -> None:
        if self._held_back is not None:
            self._held_back += records
            return
        for found in records:
            self._add(found, read_ahead=False)

    def seq_of(self, event_id: str) -> int | None:
        """For a step or a note."""
        return self._seqs.get(event_id)

    async def find(self, event_id: str, cls: type[E]) -> E | None:
        """A step or a note."""
        event = self._read_ahead.pop(event_id, None)
        if event is None and (seq := self._seqs.get(event_id)) is not None:
            record = (await self._journals.record_at(self._session_id, seq)).record
            event = record.event if isinstance(record, EventRecord) else None
        return event if isinstance(event, cls) else None

    def public_events(self, turn_id: str) -> list[Event]:
        """What still counts of a turn, and then of each of its sub-agents."""
        nodes = [node] if (node := self.machine.node(turn_id)) else []
        for node in nodes:
            nodes += node.children
        return [event for node in nodes for event in node.turn.events]

    def answer_to(self, gate_id: str) -> ev.GateResolved | None:
        """None while the gate is open, and if a published event closed it."""
        answer = self.machine.answers.get(gate_id)
        return answer if answer and answer.event_id == keys.gate_resolved(gate_id) else None

    def with_free_id(self, record: GatePreparedRecord) -> GatePreparedRecord:
        """An id closes once only, so a question that is asked again needs another."""
        if (closed_id := self._unanswered.get(record.gate.id)) is None:
            return record
        gate = msgspec.structs.replace(record.gate, id=keys.gate_asked_again(closed_id))
        return GatePreparedRecord(keys.gate_prepared(gate.id), gate, record.private)

    def _forget_unanswered_gates(self) -> None:
        """A gate that closed because its turn ended has no answer for a retry to use."""
        for owner, by_key in self.gates.items():
            for key, record in list(by_key.items()):
                answer = self.answer_to(record.gate.id)
                if answer is not None and answer.reason in ("interrupted", "abandoned"):
                    self._unanswered[keys.gate(owner, key)] = by_key.pop(key).gate.id

    def _owner(self, turn_id: str | None) -> str | None:
        """The turn that owns this one's keys. None for a turn that is none of ours."""
        if turn_id == self._keys_of:
            return turn_id
        node = self.machine.node(turn_id) if turn_id else None
        return node.keys_of if node else None

    def _needs_body(self, found: Unfetched) -> bool:
        label = found.label
        if label is None or label.type in ("TurnStarted", "gate_prepared"):
            return True
        return label.topic is None and self._owner(label.turn_id) is not None

    def _add(self, found: RecordDelivery, *, read_ahead: bool) -> None:
        record, seq = found
        if type(record) is GatePreparedRecord:
            if owner := self._owner(record.gate.turn_id):
                self.gates[owner][record.gate.key] = record
        elif type(record) is EventRecord and self._concerns(event := record.event):
            if isinstance(event, (ev.InternalNote, ev.StepDone)):
                self._seqs[event.event_id] = seq
                if read_ahead:
                    self._read_ahead[event.event_id] = event
            if event.visibility == "public":
                self.machine.apply(Delivery(event, seq))
            if isinstance(event, _KEYED) and ev.REDACTED in (event.key or ""):
                self._find_by_redacted_key_too(event, seq)
            if isinstance(event, ev.TurnStarted) and event.retry_of is not None:
                self._forget_unanswered_gates()
            if isinstance(event, ev.TurnPaused):
                self.answers_read.update(event.approvals_read)

    def _find_by_redacted_key_too(
        self, event: ev.StepDone | ev.ToolStarted | ev.ToolFinished, seq: int
    ) -> None:
        """Records keep the ids that their old key gave, and resumed code may build the new one."""
        owner, key = self._owner(event.turn_id) or "", event.key or ""
        if isinstance(event, ev.StepDone):
            self._seqs[keys.step(owner, key)] = seq
        elif isinstance(event, ev.ToolStarted):  # A tool's notes directly precede its events.
            self._seqs.setdefault(keys.tool_arguments(owner, key), seq - 1)
        elif event.outcome != "unknown":
            self._seqs[keys.tool_outcome(owner, key)] = seq - 1

    def _concerns(self, event: Event) -> bool:
        if self._owner(event.turn_id) or isinstance(event, ev.MessagesRetracted):
            return True
        return isinstance(event, _ENTERS) and bool(
            self._owner(event.keys_of) or self._owner(event.parent_turn_id)
        )
