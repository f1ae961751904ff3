"""The part of the state machine that recovery needs: the turns and gates that are still open.

It forgets whatever has ended, so it stays small enough to be saved as a checkpoint.
`turns.py` builds on it, and remembers everything.
"""

from datetime import datetime
from typing import Literal

import msgspec

from harness_replay.events import types as ev
from harness_replay.events.base import Event

TurnStatus = Literal["running", "paused", "done", "failed", "interrupted"]

# A turn's status follows from its last event of these kinds, whatever came before. Even a turn
# that is done runs again when it is a sub-agent's and its parent is resumed.
STATUS_AFTER: dict[type[Event], TurnStatus] = {
    ev.TurnStarted: "running",
    ev.TurnResumed: "running",
    ev.TurnPaused: "paused",
    ev.TurnDone: "done",
    ev.TurnFailed: "failed",
    ev.TurnInterrupted: "interrupted",
}
OPEN_STATUSES = ("running", "paused")

CHANGES_OPEN_TURNS: frozenset[type[Event]] = frozenset(
    (*STATUS_AFTER, ev.ToolStarted, ev.ToolFinished, ev.GateOpened, ev.GateResolved)
)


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


class OpenTurns(msgspec.Struct, kw_only=True):
    # A parent always comes before its children.
    turns: dict[str, OpenTurn] = {}
    gates: dict[str, ev.Gate] = {}

    def advance(self, event: Event) -> None:
        """Take a public event, one of CHANGES_OPEN_TURNS."""
        turn = self.turns.get(event.turn_id or "")
        if isinstance(event, ev.GateOpened):
            self.gates[event.gate.id] = event.gate
            if turn is not None:
                turn.gate_ids.append(event.gate.id)
                for gated in self.lineage(turn):
                    gated.gated = True
        elif isinstance(event, ev.GateResolved):
            self.gates.pop(event.gate_id, None)
        elif turn is None:
            if event.turn_id and isinstance(event, (ev.TurnStarted, ev.TurnResumed)):
                self.admit(event.turn_id, event.loop_id, event.parent_turn_id, event.keys_of)
        elif isinstance(event, ev.ToolStarted):
            turn.running_tools[event.key] = event.tool_call_id
        elif isinstance(event, ev.ToolFinished):
            turn.running_tools.pop(event.key, None)
        elif (status := STATUS_AFTER[type(event)]) in OPEN_STATUSES:
            turn.paused = status == "paused"
        else:
            self._forget(turn)

    def admit(
        self, turn_id: str, loop_id: str | None, parent_id: str | None, keys_of: str | None
    ) -> None:
        self.turns[turn_id] = OpenTurn(
            id=turn_id,
            loop_id=loop_id,
            parent_id=parent_id if parent_id in self.turns else None,
            keys_of=keys_of or turn_id,
        )

    def _forget(self, turn: OpenTurn) -> None:
        del self.turns[turn.id]
        for child in self.turns.values():
            if child.parent_id == turn.id:
                child.parent_id = None

    def lineage(self, turn: OpenTurn) -> list[OpenTurn]:
        """A turn, its parent, and so on up to a user's turn."""
        lineage = [turn]
        while (parent_id := lineage[-1].parent_id) is not None:
            lineage.append(self.turns[parent_id])
        return lineage

    def family(self, turn_id: str) -> list[OpenTurn]:
        """An open turn and the open sub-agent turns under it, children first."""
        members: dict[str | None, OpenTurn] = {}
        for turn in self.turns.values():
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


def is_overdue(gate: ev.Gate, at: datetime) -> bool:
    return gate.deadline is not None and gate.deadline <= at
