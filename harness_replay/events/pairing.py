"""The part of the state machine that finds the call which a start, a gate or a result means.

Providers send empty ids, equal ids within one reply, and the same id in every reply. So a call is
known by its position, and an id only narrows the search: to the latest reply that has the id, and
there to the first call that the event fits.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from harness_replay.events.tool_calls import NOT_STARTED, UNDER_WAY, ToolCall

Fits = Callable[["CallNode"], bool]


@dataclass(eq=False, slots=True)
class CallNode:
    """A call, and what the machine keeps about it. Nodes are compared and hashed by identity."""

    call: ToolCall
    # The turn that owns the keys of the call's turn, which a turn shares with its retries.
    keys_of: str | None
    # The list that shows it, which is its turn's. See `is_listed` for None.
    listed_in: list[ToolCall] | None = None
    # Whether a model's message holds it. A step may be stored after its tool ran.
    in_message: bool = False
    # That message is withdrawn.
    retracted: bool = False
    open_gates: set[str] = field(default_factory=set)
    # The id of the event that holds its result.
    result_event_id: str | None = None

    @property
    def is_listed(self) -> bool:
        """False while only a gate has named it, and once it is retracted without having started."""
        return self.listed_in is not None


class LoopCalls:
    """For each id, the calls of the latest reply that has it, in one loop."""

    def __init__(self) -> None:
        self._replies: dict[tuple[str, str | None], tuple[object, list[CallNode]]] = {}
        # By id, the latest reply of any turn: a result may come in a later turn than its call.
        self._newest: dict[str, list[CallNode]] = {}

    def add(self, node: CallNode, reply: object) -> None:
        """Calls with the same `reply` were asked for together."""
        place = (node.call.id, node.keys_of)
        latest, calls = self._replies.get(place, (reply, []))
        if latest != reply:
            calls = []
        calls.append(node)
        self._replies[place], self._newest[node.call.id] = (reply, calls), calls

    def for_block(self, call_id: str, name: str, keys_of: str | None) -> CallNode | None:
        """A call that began before the step that asks for it was stored."""
        early = [node for node in self._latest(call_id, keys_of) if not node.in_message]
        return _first(early, lambda node: node.call.name == name, lambda node: True)

    def for_start(self, call_id: str, name: str, keys_of: str | None) -> CallNode | None:
        calls = self._latest(call_id, keys_of)
        unstarted = [n for n in calls if n.call.state in NOT_STARTED and n.call.result is None]
        named = [node for node in unstarted if node.call.name == name] or unstarted
        return _first(
            named,
            lambda node: node.call.state == "approved",
            lambda node: node.call.state in ("requested", "never_started"),
            lambda node: True,
        )

    def for_gate(self, call_id: str, keys_of: str | None) -> CallNode | None:
        return _first(
            [node for node in self._latest(call_id, keys_of) if node.call.result is None],
            lambda node: node.call.gate is None and node.call.state in NOT_STARTED,
            lambda node: node.call.gate is None,
            lambda node: True,
        )

    def for_result(self, call_id: str, keys_of: str | None, together: int) -> CallNode | None:
        """`together` counts this result and those with its id that follow in the same step."""
        own = self._latest(call_id, keys_of)
        calls = own or _standing(self._newest.get(call_id, []))
        unanswered = [node for node in calls if node.call.result is None]
        if len(unanswered) > together:
            # Results that come one by one come as their calls end.
            return _first(
                unanswered,
                lambda node: node.call.state not in UNDER_WAY,
                lambda node: node.call.state != "waiting",
                lambda node: True,
            )
        # A second result replaces the first, but never that of another turn's call.
        return next(iter(unanswered or own[-1:]), None)

    def _latest(self, call_id: str, keys_of: str | None) -> list[CallNode]:
        return _standing(self._replies.get((call_id, keys_of), (None, []))[1])


def _standing(calls: list[CallNode]) -> list[CallNode]:
    """A retracted call must not get what is meant for one that took its place."""
    return [node for node in calls if not node.retracted] or calls


def _first(calls: list[CallNode], *preferences: Fits) -> CallNode | None:
    return next((node for fits in preferences for node in calls if fits(node)), None)
