"""The order in which a person reads a session: turn by turn, each sub-agent inside its parent."""

from collections.abc import Iterator

from harness_replay.events import types as ev
from harness_replay.events.base import Delivery, Event
from harness_replay.events.messages import Message, ToolCallBlock
from harness_replay.events.transcript import Transcript, machine_of
from harness_replay.events.turns import Change, TurnNode

Part = Event | Message | TurnNode


class Outline:
    def __init__(self) -> None:
        self.transcript = Transcript()
        self.machine = machine_of(self.transcript)
        self._seqs: dict[str, int] = {}
        self._outside_turns: list[Event] = []

    def add(self, delivery: Delivery) -> list[Change]:
        event = delivery.event
        changes = self.machine.apply(delivery)
        self._seqs[event.event_id] = self.transcript.last_seq = self.machine.last_seq
        if event.turn_id is None and not isinstance(event, (ev.TurnStarted, ev.StepDone)):
            self._outside_turns.append(event)
        return changes

    def top(self) -> list[Part]:
        parts: list[Event | TurnNode] = [*self._outside_turns, *self.machine.roots]
        return [*sorted(parts, key=self.seq_of)]

    def inside(self, node: TurnNode) -> list[Part]:
        parts: list[Event | TurnNode] = [*node.turn.events, *node.children]
        placed = sorted(self._placed(sorted(parts, key=self.seq_of)), key=lambda pair: pair[0])
        return [part for _, part in placed]

    def _placed(self, parts: list[Event | TurnNode]) -> Iterator[tuple[float, Part]]:
        """A step stored after its tools ran is split, so a call comes before what it caused."""
        first_effects: dict[str | None, int] = {}
        for part in parts:
            seq = self.seq_of(part)
            if isinstance(part, TurnNode):
                loop = self.machine.loops.get(part.turn.loop_id or "")
                first_effects.setdefault(loop.tool_call_id if loop else None, seq)
            elif isinstance(part, ev.GateOpened):
                first_effects.setdefault(part.gate.tool_call_id or part.step_id, seq)
            elif isinstance(part, ev.StepDone) and len(part.messages) > 1 and not part.partial:
                request, *results = part.messages
                calls = [block.id for block in request.blocks if isinstance(block, ToolCallBlock)]
                causes = [cause for cause in (*calls, part.step_id) if cause and calls]
                if effects := [first_effects.pop(c) for c in causes if c in first_effects]:
                    yield min(effects) - 0.5, request
                    yield from ((seq, result) for result in results)
                    continue
            yield seq, part

    def seq_of(self, part: Event | TurnNode) -> int:
        return part.first_seq if isinstance(part, TurnNode) else self._seqs[part.event_id]
