"""What a hole in a journal means for the work that was open around it. No I/O.

A hole may hide anything: an answer, the start of a tool, the end of a turn. So no turn or gate
that it touches is left open, and a key that is known to have been used is never free again.
"""

from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.journal.records import EventRecord, GatePreparedRecord, Record
from harness_replay.journal.state import SessionState
from harness_replay.session import endings, keys, tools

BY = "salvage"
# Equal to no call's arguments and no question's payload, so asking again is a collision.
LOST = {"lost_before": BY}

_ONLY_IN_OPEN_TURNS = (ev.StepDone, ev.ToolStarted, ev.GateOpened, ev.TurnPaused)


class Mender:
    def __init__(self, session_id: str) -> None:
        self._session_id = session_id
        self._state = SessionState()
        self._damaged = False
        self._just_after_hole = False
        # Dicts as ordered sets.
        self.doubtful_turns: dict[str, None] = {}
        self._doubtful_gates: set[str] = set()

    def hole(self) -> None:
        self._damaged = self._just_after_hole = True
        self.doubtful_turns |= dict.fromkeys([*self._state.turns, *self._state.queue])
        self._doubtful_gates |= self._state.gates.keys()

    def follow(self, record: Record) -> list[Event | Record]:
        """Gives stand-ins for what had to precede the record. Each counts only if its id is new."""
        stand_ins: list[Event | Record] = []
        if self._damaged and isinstance(record, EventRecord):
            self._doubt_turn_of(record.event)
            stand_ins = self._stand_ins_for(record.event)
        self._state.apply(record, self._state.seq + 1)
        self._just_after_hole = False
        return stand_ins

    def closing_events(self) -> list[Event]:
        state, events = self._state, list[Event]()

        def add(more: list[Event]) -> None:
            events.extend(more)
            for event in more:
                state.apply(EventRecord(event), state.seq + 1)

        for turn_id in self.doubtful_turns:
            add(endings.interrupt(state, turn_id, "crashed", BY))
        gates = [gate for gate in state.gates.values() if gate.id in self._doubtful_gates]
        add([endings.gate_closed(gate, "abandoned") for gate in gates])
        return events

    def _doubt_turn_of(self, event: Event) -> None:
        """A turn whose start is lost gets one in the fold only: a transcript needs none."""
        turn_id = event.turn_id
        if not turn_id or turn_id in self._state.turns:
            return
        if isinstance(event, _ONLY_IN_OPEN_TURNS) and event.visibility == "public":
            start = ev.TurnStarted(loop_id=event.loop_id, turn_id=turn_id)
            self._state.apply(EventRecord(start), self._state.seq)
            self.doubtful_turns[turn_id] = None
        elif isinstance(event, ev.TurnResumed) or (
            isinstance(event, ev.TurnStarted) and event.keys_of  # It shares lost work's keys.
        ):
            self.doubtful_turns[turn_id] = None

    def _stand_ins_for(self, event: Event) -> list[Event | Record]:
        if isinstance(event, ev.GateOpened) and self._just_after_hole:
            self._doubtful_gates.add(event.gate.id)
            return [GatePreparedRecord(keys.gate_prepared(event.gate.id), event.gate, LOST)]
        if isinstance(event, ev.GateResolved) and event.gate_id not in self._state.gates:
            gate = ev.Gate(
                id=event.gate_id,
                key="",
                session_id=self._session_id,
                loop_id=event.loop_id,
                turn_id=event.turn_id,
            )
            return [GatePreparedRecord(keys.gate_prepared(gate.id), gate, LOST)]
        if isinstance(event, (ev.ToolStarted, ev.ToolFinished)):
            return self._arguments_of(event, event.key, event.tool_call_id)
        if isinstance(event, ev.InternalNote) and event.topic == tools.OUTCOME_TOPIC:
            key = event.data.get("key") if isinstance(event.data, dict) else None
            return self._arguments_of(event, key, None) if isinstance(key, str) else []
        return []

    def _arguments_of(self, event: Event, key: str, call_id: str | None) -> list[Event | Record]:
        """The note whose absence tells `once` that the tool has never been called."""
        turn = self._state.turns.get(event.turn_id or "")
        if not event.turn_id or (turn is not None and turn.id not in self.doubtful_turns):
            return []
        note = ev.InternalNote(
            event_id=keys.tool_arguments(turn.keys_of if turn else event.turn_id, key),
            loop_id=event.loop_id,
            turn_id=event.turn_id,
            topic=tools.ARGUMENTS_TOPIC,
            data={"key": key, "tool_call_id": call_id, "arguments": LOST},
        )
        return [note]
