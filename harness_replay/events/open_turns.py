"""The part of the state machine that recovery needs: the turns and gates that are still open.

It forgets whatever has ended, so it stays small enough to be saved as a checkpoint.
`turns.py` builds on it, and remembers everything.
"""

from datetime import datetime
from typing import Literal

import msgspec

from harness_replay.events import types as ev
from harness_replay.events.base import Event

TurnStatus = Literal["queued", "running", "paused", "done", "failed", "interrupted"]

# A turn's status follows from its last event of these kinds, whatever came before. Even a turn
# that is done runs again when it is a sub-agent's and its parent is resumed.
STATUS_AFTER: dict[type[Event], TurnStatus] = {
    ev.TurnQueued: "queued",
    ev.TurnStarted: "running",
    ev.TurnResumed: "running",
    ev.TurnPaused: "paused",
    ev.TurnDone: "done",
    ev.TurnFailed: "failed",
    ev.TurnInterrupted: "interrupted",
}
OPEN_STATUSES = ("running", "paused")
ENDED_STATUSES = ("done", "failed", "interrupted")

CHANGES_OPEN_TURNS: frozenset[type[Event]] = frozenset(
    (*STATUS_AFTER, ev.StepDone, ev.ToolStarted, ev.ToolFinished, ev.GateOpened, ev.GateResolved)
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
    resumable: bool = False
    agent_name: str | None = None
    # Why it was last paused, while it is paused.
    pause_reason: str | None = None
    # How often it has been resumed since it last made progress, and when that was last done.
    attempts: int = 0
    resumed_at: datetime | None = None

    @property
    def is_forked(self) -> bool:
        """It was open at a fork's cut. It waits to be resumed, and gives way to a new prompt."""
        return self.pause_reason == "forked"

    @property
    def outlives_its_code(self) -> bool:
        """Whether it is paused, and not ended, when its code goes away."""
        return self.resumable or self.gated or self.paused


class QueuedTurn(msgspec.Struct, kw_only=True):
    id: str
    loop_id: str | None
    agent_name: str | None = None


class OpenTurns(msgspec.Struct, kw_only=True):
    # A parent always comes before its children.
    turns: dict[str, OpenTurn] = {}
    gates: dict[str, ev.Gate] = {}
    # The prompts that wait, oldest first.
    queue: dict[str, QueuedTurn] = {}

    def advance(self, event: Event) -> None:
        """Take a public event, one of CHANGES_OPEN_TURNS."""
        turn = self.turns.get(event.turn_id or "")
        if turn is not None and _is_progress(event):
            for advanced in self.lineage(turn):
                advanced.attempts = 0
        if isinstance(event, ev.GateOpened):
            self.gates[event.gate.id] = event.gate
            if turn is not None:
                turn.gate_ids.append(event.gate.id)
                for gated in self.lineage(turn):
                    gated.gated = True
        elif isinstance(event, ev.GateResolved):
            self.gates.pop(event.gate_id, None)
        elif event.turn_id and type(event) in STATUS_AFTER:
            self._change_status(event.turn_id, event)
        elif turn is not None and isinstance(event, ev.ToolStarted):
            turn.running_tools[event.key] = event.tool_call_id
        elif turn is not None and isinstance(event, ev.ToolFinished):
            turn.running_tools.pop(event.key, None)

    def _change_status(self, turn_id: str, event: Event) -> None:
        if isinstance(event, ev.TurnQueued):
            self.queue[turn_id] = QueuedTurn(
                id=turn_id, loop_id=event.loop_id, agent_name=event.agent_name
            )
            return
        self.queue.pop(turn_id, None)
        if turn_id not in self.turns and isinstance(event, (ev.TurnStarted, ev.TurnResumed)):
            self.admit(turn_id, event.loop_id, event.parent_turn_id, event.keys_of)
        if (turn := self.turns.get(turn_id)) is None:
            return
        turn.paused, turn.pause_reason = False, None
        if isinstance(event, ev.TurnStarted):
            turn.resumable, turn.agent_name = event.resumable, event.agent_name
        elif isinstance(event, ev.TurnResumed):
            turn.attempts, turn.resumed_at = turn.attempts + 1, event.created_at
        elif isinstance(event, ev.TurnPaused):
            turn.paused, turn.pause_reason = True, event.reason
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

    def next_in_queue(self) -> QueuedTurn | None:
        """The oldest prompt, if its loop is free."""
        queued = next(iter(self.queue.values()), None)
        busy_loops = (turn.loop_id for turn in self.turns.values() if not turn.is_forked)
        return None if queued is None or queued.loop_id in busy_loops else queued

    @property
    def idle(self) -> bool:
        return not (self.turns or self.gates or self.queue)

    @property
    def at_rest(self) -> bool:
        """Whether nothing can go on until a gate closes or a prompt comes."""
        waiting = all(t.is_forked or (t.paused and self.gates_under(t.id)) for t in self.roots())
        return waiting and self.next_in_queue() is None

    @property
    def mid_turn(self) -> bool:
        """Some turn should be running. With no writer, that means a crash."""
        return any(not turn.paused for turn in self.turns.values())


def _is_progress(event: Event) -> bool:
    """Only what a turn cannot store again each time that it runs from the top."""
    if isinstance(event, ev.StepDone):
        return event.key is not None
    if isinstance(event, ev.ToolFinished):
        return event.outcome == "done"
    return isinstance(event, (ev.GateOpened, ev.GateResolved))


def is_overdue(gate: ev.Gate, at: datetime) -> bool:
    return gate.deadline is not None and gate.deadline <= at
