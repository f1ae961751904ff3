"""The order in which a person reads a session: turn by turn, each sub-agent inside its parent."""

from collections import defaultdict
from collections.abc import Iterator

from harness_replay.events import types as ev
from harness_replay.events.base import Delivery, Event
from harness_replay.events.messages import Message, ToolCallBlock
from harness_replay.events.transcript import Transcript, TranscriptTurn

Part = Event | Message | TranscriptTurn


class Outline:
    def __init__(self) -> None:
        self.transcript = Transcript()
        self._seqs: dict[str, int] = {}
        self._outside_turns: list[Event] = []
        self._starts: dict[int, int] = {}
        self._latest_turns: dict[str | None, TranscriptTurn] = {}
        self._turns_by_id: dict[str | None, TranscriptTurn] = {}
        # By the identity of the parent; None holds the turns that have none.
        self._children: dict[int | None, list[TranscriptTurn]] = defaultdict(list)

    def add(self, delivery: Delivery) -> None:
        event, turns = delivery.event, self.transcript.turns
        known = len(turns)
        self.transcript.apply(delivery)
        self._seqs[event.event_id] = self.transcript.last_seq
        if len(turns) > known:
            self._place(turns[-1])
        if event.turn_id is None and not isinstance(event, (ev.TurnStarted, ev.StepDone)):
            self._outside_turns.append(event)

    def top(self) -> list[Part]:
        parts: list[Part] = [*self._outside_turns, *self._children[None]]
        return sorted(parts, key=self._seq)

    def inside(self, turn: TranscriptTurn) -> list[Part]:
        parts: list[Part] = [*turn.events, *self._children[id(turn)]]
        placed = sorted(self._placed(sorted(parts, key=self._seq)), key=lambda pair: pair[0])
        return [part for _, part in placed]

    def _placed(self, parts: list[Part]) -> Iterator[tuple[float, Part]]:
        """A step stored after its tools ran is split, so a call comes before what it caused."""
        first_effects: dict[str | None, int] = {}
        for part in parts:
            seq = self._seq(part)
            if isinstance(part, TranscriptTurn):
                loop = self.transcript.loops.get(part.loop_id or "")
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

    def _place(self, turn: TranscriptTurn) -> None:
        parent = self._turns_by_id.get(turn.parent_turn_id) if turn.parent_turn_id else None
        loop = self.transcript.loops.get(turn.loop_id or "")
        if parent is None and loop is not None and loop.parent_loop_id is not None:
            candidate = self._latest_turns.get(loop.parent_loop_id)
            parent = candidate if candidate and candidate.status == "running" else None
        self._children[id(parent) if parent else None].append(turn)
        self._starts[id(turn)] = self.transcript.last_seq
        self._latest_turns[turn.loop_id] = self._turns_by_id[turn.id] = turn

    def _seq(self, part: Part) -> int:
        return self._seqs[part.event_id] if isinstance(part, Event) else self._starts[id(part)]
