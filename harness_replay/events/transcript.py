"""What people see of a session."""

from collections.abc import Iterable

from harness_replay._ids import Id, loop_to_read
from harness_replay.events.base import Delivery
from harness_replay.events.messages import Message
from harness_replay.events.ordering import repeats_prompt, with_results
from harness_replay.events.turns import TurnMachine


class Transcript:
    """Turns, messages, tool calls and open gates. A delivery applied twice counts once.

    `turns` lists the turns in the order of their starts, and then those that are queued.
    `open_gates` has the open gates by id, and `loops` each sub-agent's `LoopStarted` by loop id.
    """

    def __init__(self, deliveries: Iterable[Delivery] = ()) -> None:
        self._machine = TurnMachine(deliveries)
        self.turns = self._machine.turns
        self.loops = self._machine.loops
        self.open_gates = self._machine.open.gates
        self.last_seq = self._machine.last_seq

    def apply(self, delivery: Delivery) -> None:
        """Take one more event. One at or before `last_seq` is ignored."""
        self._machine.apply(delivery)
        self.last_seq = self._machine.last_seq

    def messages(self, loop_id: Id | None = None) -> list[Message]:
        """Every message that is not retracted, with each tool call followed by its result.

        Without a loop id, those of the first turn's loop. Queued prompts come last. For what a
        model should be sent, use `Turn.history`.
        """
        machine = self._machine
        loop = loop_to_read(loop_id) or next((turn.loop_id for turn in self.turns), None)
        queued = (t for t in self.turns if t.status == "queued" and t.loop_id == loop)
        return with_results(
            added
            for turn in self.turns
            if turn.loop_id == loop
            for event in turn.events
            if not repeats_prompt(machine, event)
            for added in machine.added_by(event)
        ) + [message for turn in queued if turn.retry_of is None for message in turn.messages]


def machine_of(transcript: Transcript) -> TurnMachine:
    return transcript._machine
