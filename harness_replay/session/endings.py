"""The events that pause or end turns. Recovery, interrupts and leaving a block share them."""

from collections.abc import Callable
from datetime import datetime
from typing import Literal

from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.events.open_turns import OpenTurn
from harness_replay.journal.state import SessionState
from harness_replay.session import keys

Reason = Literal["interrupted", "cancelled", "abandoned", "crashed"]

TURN_ERROR_TOPIC = "turn.error"


def gate_closed(gate: ev.Gate, reason: ev.Resolution) -> ev.GateResolved:
    return ev.GateResolved(
        event_id=keys.gate_resolved(gate.id),
        loop_id=gate.loop_id,
        turn_id=gate.turn_id,
        gate_id=gate.id,
        reason=reason,
    )


def expire_gates(state: SessionState, at: datetime) -> list[Event]:
    return [gate_closed(gate, "expired") for gate in state.overdue_gates(at)]


def tools_cut_off(turn: OpenTurn) -> list[Event]:
    return [
        ev.ToolFinished(
            loop_id=turn.loop_id, turn_id=turn.id, key=key, tool_call_id=call, outcome="unknown"
        )
        for key, call in turn.running_tools.items()
    ]


def _wind_up(state: SessionState, turn_id: str, last: Callable[[OpenTurn], Event]) -> list[Event]:
    events: list[Event] = []
    for turn in state.family(turn_id):
        final = last(turn)
        if isinstance(final, ev.TurnPaused) and turn.paused:
            continue
        events += tools_cut_off(turn)
        if not isinstance(final, ev.TurnPaused):
            asked = isinstance(final, ev.TurnInterrupted) and final.reason == "interrupted"
            reason: ev.Resolution = "interrupted" if asked else "abandoned"
            events += (gate_closed(g, reason) for g in state.gates.values() if g.turn_id == turn.id)
        events.append(final)
    return events


def _interrupted(turn: OpenTurn, reason: Reason, by: str | None = None) -> Event:
    return ev.TurnInterrupted(loop_id=turn.loop_id, turn_id=turn.id, reason=reason, by=by)


def suspend(
    state: SessionState, turn_id: str, reason: Reason, *, with_root: bool = False
) -> list[Event]:
    """Its code is gone. A turn that is resumable or has opened a gate is paused; any other closed.

    `with_root` says that a sub-agent stops because its root does, so a resumable root keeps it.
    """
    stopped = state.turns.get(turn_id)
    keeps_all = stopped is not None and state.lineage(stopped)[-1 if with_root else 0].resumable

    def last(turn: OpenTurn) -> Event:
        if keeps_all or turn.outlives_its_code:
            why: Literal["crashed"] | None = "crashed" if reason == "crashed" else None
            return ev.TurnPaused(loop_id=turn.loop_id, turn_id=turn.id, reason=why)
        return _interrupted(turn, reason)

    return _wind_up(state, turn_id, last)


def interrupt(state: SessionState, turn_id: str, reason: Reason, by: str | None) -> list[Event]:
    if queued := state.queue.get(turn_id):
        return [ev.TurnInterrupted(loop_id=queued.loop_id, turn_id=turn_id, reason=reason, by=by)]
    return _wind_up(state, turn_id, lambda turn: _interrupted(turn, reason, by))


def finish(state: SessionState, turn_id: str, final: Event) -> list[Event]:
    """End a turn with `final`, abandoning the sub-agents that it left open."""
    return _wind_up(
        state,
        turn_id,
        lambda turn: final if turn.id == turn_id else _interrupted(turn, "abandoned"),
    )


def fail(state: SessionState, turn_id: str, kind: str, detail: str) -> list[Event]:
    """`kind` is public. `detail` may hold secrets, so it is not."""
    loop_id = (
        turn.loop_id if (turn := state.turns.get(turn_id) or state.queue.get(turn_id)) else None
    )
    note = ev.InternalNote(loop_id=loop_id, turn_id=turn_id, topic=TURN_ERROR_TOPIC, data=detail)
    failed = ev.TurnFailed(loop_id=loop_id, turn_id=turn_id, error=kind)
    return [note, *([failed] if turn_id in state.queue else finish(state, turn_id, failed))]


def recover(state: SessionState) -> list[Event]:
    return [event for turn in state.roots() for event in suspend(state, turn.id, "crashed")]
