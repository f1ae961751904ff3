"""What is still open in a session: a fold of its records that does not grow with history."""

from datetime import datetime

import msgspec

from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.journal.backend import Checkpoint
from harness_replay.journal.cursor import take_slice
from harness_replay.journal.records import EventRecord, FenceRecord, Record
from harness_replay.journal.store import Journals


class OpenTurn(msgspec.Struct, kw_only=True):
    id: str
    loop_id: str | None
    parent_id: str | None
    keys_of: str
    paused: bool = False
    # It, or a sub-agent under it, has opened a gate: from then on a crash only pauses it.
    gated: bool = False
    gate_ids: list[str] = []
    running_tools: dict[str, str | None] = {}  # Tool call ids by key.


class SessionState(msgspec.Struct, kw_only=True, tag=1, forbid_unknown_fields=True):
    """The tag is the checkpoint's version: one that does not decode is rebuilt."""

    seq: int = 0
    # The last public seq.
    head: int = 0
    epoch: int = 0
    last_activity: datetime | None = None
    turns: dict[str, OpenTurn] = {}
    gates: dict[str, ev.Gate] = {}

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint | None) -> "SessionState":
        if checkpoint is None:
            return cls()
        try:
            return msgspec.json.decode(checkpoint.state, type=cls)
        except msgspec.MsgspecError:
            return cls()

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.seq, msgspec.json.encode(self), not (self.turns or self.gates))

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
                if type(event) in _CHANGES_STATE:
                    self._apply_event(event)
        elif isinstance(record, FenceRecord):
            self.epoch = record.epoch

    def _apply_event(self, event: Event) -> None:
        turn = self.turns.get(event.turn_id or "")
        if isinstance(event, ev.GateOpened):
            self.gates[event.gate.id] = event.gate
            if turn is not None:
                turn.gate_ids.append(event.gate.id)
                for gated in self._lineage(turn):
                    gated.gated = True
        elif isinstance(event, ev.GateResolved):
            self.gates.pop(event.gate_id, None)
        elif turn is None:
            if event.turn_id and isinstance(event, (ev.TurnStarted, ev.TurnResumed)):
                self.turns[event.turn_id] = OpenTurn(
                    id=event.turn_id,
                    loop_id=event.loop_id,
                    parent_id=event.parent_turn_id if event.parent_turn_id in self.turns else None,
                    keys_of=event.keys_of or event.turn_id,
                )
        elif isinstance(event, ev.TURN_ENDS):
            del self.turns[turn.id]
            for child in self.turns.values():
                if child.parent_id == turn.id:
                    child.parent_id = None
        elif isinstance(event, ev.ToolStarted):
            turn.running_tools[event.key] = event.tool_call_id
        elif isinstance(event, ev.ToolFinished):
            turn.running_tools.pop(event.key, None)
        else:
            turn.paused = isinstance(event, ev.TurnPaused)

    def _lineage(self, turn: OpenTurn) -> list[OpenTurn]:
        lineage = [turn]
        while (parent_id := lineage[-1].parent_id) is not None:
            lineage.append(self.turns[parent_id])
        return lineage

    def family(self, turn_id: str) -> list[OpenTurn]:
        """An open turn and the open sub-agent turns under it, children first."""
        members: dict[str | None, OpenTurn] = {}
        for turn in self.turns.values():  # A parent always comes before its children.
            if turn.id == turn_id or turn.parent_id in members:
                members[turn.id] = turn
        return list(reversed(members.values()))

    def roots(self) -> list[OpenTurn]:
        return [turn for turn in self.turns.values() if turn.parent_id is None]

    def gates_under(self, turn_id: str) -> list[ev.Gate]:
        turn_ids = {turn.id for turn in self.family(turn_id)}
        return [gate for gate in self.gates.values() if gate.turn_id in turn_ids]

    def overdue_gates(self, at: datetime) -> list[ev.Gate]:
        return [gate for gate in self.gates.values() if is_overdue(gate, at)]

    @property
    def mid_turn(self) -> bool:
        """Some turn should be running. With no writer, that means a crash."""
        return any(not turn.paused for turn in self.turns.values())


_CHANGES_STATE = frozenset(
    (
        ev.TurnStarted,
        ev.TurnResumed,
        ev.TurnPaused,
        *ev.TURN_ENDS,
        ev.ToolStarted,
        ev.ToolFinished,
        ev.GateOpened,
        ev.GateResolved,
    )
)


def is_overdue(gate: ev.Gate, at: datetime) -> bool:
    return gate.deadline is not None and gate.deadline <= at


async def checkpointed_state(journals: Journals, session_id: str) -> SessionState:
    heads = await journals.reader.heads([session_id], checkpoints=True)
    return SessionState.from_checkpoint(heads[session_id].checkpoint if heads else None)


async def load_state(journals: Journals, session_id: str) -> SessionState:
    state = await checkpointed_state(journals, session_id)
    await state.catch_up(journals, session_id)
    return state
