"""Which answers a turn's code has asked for, so that no approval is dropped in silence."""

from collections.abc import Iterable, Iterator
from typing import Any

from harness_replay.events.types import Gate, GateResolved
from harness_replay.session.turn_records import TurnRecords


class NotedAnswers(dict[str, GateResolved]):
    """A dict that notes each answer that is taken from it. Looking at its keys notes none."""

    def __init__(self, answers: dict[str, GateResolved], read: set[str]) -> None:
        super().__init__(answers)
        self._read = read

    def __getitem__(self, key: str) -> GateResolved:
        answer = super().__getitem__(key)
        self._read.add(answer.gate_id)
        return answer

    def __iter__(self) -> Iterator[str]:
        """Overridden so that copies, such as `dict(answers)`, go through `__getitem__`."""
        return super().__iter__()

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def values(self) -> Any:
        return dict(self).values()

    def items(self) -> Any:
        return dict(self).items()


def waiting_approvals(records: TurnRecords, gate_ids: Iterable[str]) -> list[Gate]:
    """Of these gates, those that approved a call which has no start and no result."""
    nodes = (records.machine.gated_calls.get(gate_id) for gate_id in gate_ids)
    calls = [node.call for node in dict.fromkeys(nodes) if node is not None]
    return [call.gate for call in calls if call.state == "approved" and call.gate is not None]
