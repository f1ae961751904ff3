"""What a fork adds after its cut, so that it can go on and repeats nothing unasked. No I/O."""

from dataclasses import dataclass

import msgspec

from harness_replay._ids import new_id
from harness_replay.events import types as ev
from harness_replay.events.base import Delivery, Event, now
from harness_replay.events.details import DetailsChange
from harness_replay.events.open_turns import OpenTurn
from harness_replay.events.turns import CallChanged, GateChanged, TurnMachine, TurnNode
from harness_replay.journal.records import EventRecord, GatePreparedRecord, Record
from harness_replay.journal.state import STOP_ALLOWING_TOPIC, SessionState
from harness_replay.session import endings, keys, tools

BY = "fork"

# The turn that owns a gate's key, and the key.
GateKey = tuple[str | None, str]


@dataclass
class _Question:
    """A turn's gate that is open, or whose approval may not have been used yet."""

    prepared: GatePreparedRecord
    opened: ev.GateOpened
    node: TurnNode
    approved: bool = False
    # For a gate that names no call: some tool has started since the approval.
    is_followed: bool = False


class ForkPoint:
    """Takes the records up to the cut with `follow`, and the rest with `look_ahead`."""

    def __init__(self) -> None:
        self.state = SessionState()
        self._machine = TurnMachine()
        self._prepared: dict[str, GatePreparedRecord] = {}
        self._questions: dict[GateKey, _Question] = {}
        # By the turn that owns the keys, its latest attempt.
        self._attempts: dict[str | None, TurnNode] = {}
        # The ids of the arguments' notes of tools that a resumed turn calls again.
        self._repeatable: set[str] = set()
        self._later = SessionState()
        self._starts_more_tools = False
        # The turns that the original finished before it started another tool.
        self._finish_later: set[str | None] = set()

    def follow(self, record: Record, seq: int) -> None:
        self.state.apply(record, seq)
        self._later.details = self.state.details
        if isinstance(record, GatePreparedRecord):
            self._prepared[record.gate.id] = record
        elif isinstance(record, EventRecord) and record.event.visibility == "public":
            self._follow_public(record.event, seq)
        elif isinstance(record, EventRecord) and tools.is_repeatable(record.event):
            self._repeatable.add(record.id)

    def look_ahead(self, record: Record, seq: int) -> None:
        self._later.apply(record, seq)
        event = record.event if isinstance(record, EventRecord) else None
        self._starts_more_tools |= isinstance(event, ev.ToolStarted)
        if isinstance(event, ev.TurnDone) and not self._starts_more_tools:
            self._finish_later.add(event.turn_id)

    def _follow_public(self, event: Event, seq: int) -> None:
        for change in self._machine.apply(Delivery(event, seq)):
            if isinstance(change, GateChanged) and change.node is not None:
                self._gate_changed(change.node, change.gate, event)
            elif isinstance(change, CallChanged):
                self._call_changed(change)
        if event.turn_id is None or (node := self._machine.node(event.turn_id)) is None:
            return
        if isinstance(event, (ev.TurnStarted, ev.TurnResumed)):
            self._attempts[node.keys_of] = node
        elif isinstance(event, ev.TurnDone):
            self._questions = {k: q for k, q in self._questions.items() if k[0] != node.keys_of}
            if self.state.idle and not self._questions:  # So that memory does not grow.
                self._machine, self._attempts, self._repeatable = TurnMachine(), {}, set()

    def _gate_changed(self, node: TurnNode, gate: ev.Gate, event: Event) -> None:
        key = node.keys_of, gate.key
        if isinstance(event, ev.GateOpened):
            if prepared := self._prepared.pop(gate.id, None):
                self._questions[key] = _Question(prepared, event, node)
        elif isinstance(event, ev.GateResolved) and key in self._questions:
            self._questions[key].approved = True
            if not event.approved:
                del self._questions[key]

    def _call_changed(self, change: CallChanged) -> None:
        for key, question in list(self._questions.items()):
            if not question.approved:
                continue
            call = self._machine.gated_calls.get(question.opened.gate.id)
            if call is None:
                question.is_followed |= change.trigger == "started"
            elif call is change.call and self._uses_up_approval(change):
                del self._questions[key]

    def _uses_up_approval(self, change: CallChanged) -> bool:
        if change.trigger == "started":
            note_id = keys.tool_arguments(change.node.keys_of or "", change.call.call.key or "")
            return note_id not in self._repeatable
        # A tool that is put off waits for a sub-agent, whose calls have their own gates.
        return change.trigger in ("finished done", "result", "error result", "put off")

    def ending(self, source_id: str, fork_id: str) -> list[Event | Record]:
        """One batch."""
        state = self.state
        # Whoever owns the original now owns the fork, so that erasing their sessions finds it.
        details = DetailsChange(owner=self._later.details.owner, forked_from=(source_id, state.seq))
        batch: list[Event | Record] = [details.note(new_id())]
        batch += (ev.InternalNote(topic=STOP_ALLOWING_TOPIC, data=n) for n in state.always_allowed)
        for turn_id in state.queue:
            batch += endings.interrupt(state, turn_id, "abandoned", BY)
        for question in self._questions.values():
            batch += self._ask_again(question, fork_id)
        for root in state.roots():
            batch += (event for turn in state.family(root.id) for event in _paused(turn))
        return batch

    def _ask_again(self, question: _Question, fork_id: str) -> list[Event | Record]:
        old = question.opened.gate
        node = self._attempts.get(question.node.keys_of, question.node)
        # Nothing says which tool such a gate is for, unless the original ran no more of them.
        if question.is_followed and node.root.turn.id in self._finish_later:
            return []
        if not question.approved and old.deadline is None:
            return []
        gate = msgspec.structs.replace(
            old,
            id=keys.gate_asked_again(old.id),
            session_id=fork_id,
            turn_id=node.turn.id,
            loop_id=node.turn.loop_id,
            deadline=old.deadline and now() + (old.deadline - question.opened.created_at),
        )
        batch: list[Event | Record] = [
            *([] if question.approved else [endings.gate_closed(old, "abandoned")]),
            GatePreparedRecord(keys.gate_prepared(gate.id), gate, question.prepared.private),
            ev.GateOpened(loop_id=gate.loop_id, turn_id=gate.turn_id, gate=gate),
        ]
        if gate.turn_id not in self.state.turns:  # A retry asks anew what was left unanswered.
            batch.append(endings.gate_closed(gate, "abandoned"))
        return batch


def _paused(turn: OpenTurn) -> list[Event]:
    paused = ev.TurnPaused(loop_id=turn.loop_id, turn_id=turn.id, reason="forked")
    return [*endings.tools_cut_off(turn), paused]
