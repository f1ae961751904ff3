"""Sorting a session's events by the turn, of a user's, that they belong to. No I/O."""

from collections.abc import Iterable

from harness_replay.events import types as ev
from harness_replay.events.base import Delivery, Event


class Family:
    """Which events belong to a turn, or to a sub-agent under it."""

    def __init__(self, turn_id: str | None, loop_id: str | None) -> None:
        self.turn_ids = {turn_id}
        self.loops: dict[str | None, ev.LoopStarted | None] = {loop_id: None}

    def takes(self, event: Event) -> bool:
        if isinstance(event, ev.LoopStarted):
            if event.parent_loop_id is not None and event.parent_loop_id in self.loops:
                self.loops[event.loop_id] = event
            return False
        if isinstance(event, ev.TurnStarted) and event.turn_id not in self.turn_ids:
            parent = event.parent_turn_id
            if parent in self.turn_ids if parent else self.loops.get(event.loop_id):
                self.turn_ids.add(event.turn_id)
        return event.turn_id in self.turn_ids


def retracted_ids(deliveries: Iterable[Delivery]) -> set[str]:
    retractions = (event for event, _ in deliveries if isinstance(event, ev.MessagesRetracted))
    return {event_id for retraction in retractions for event_id in retraction.event_ids}


def by_root_turn(deliveries: Iterable[Delivery]) -> list[list[Delivery]]:
    """Each turn's events with those of its sub-agents. A step outside any turn stands alone."""
    groups: list[list[Delivery]] = []
    by_turn: dict[str | None, list[Delivery]] = {}
    by_loop: dict[str | None, list[Delivery]] = {}
    delegated: dict[str | None, list[Delivery]] = {}
    for delivery in deliveries:
        event = delivery.event
        group = by_turn.get(event.turn_id)
        if isinstance(event, ev.LoopStarted):
            group = by_loop.get(event.parent_loop_id) if event.parent_loop_id else None
            if group is not None:
                delegated[event.loop_id] = group
        elif group is None and isinstance(event, (ev.TurnStarted, ev.StepDone)):
            parent = event.parent_turn_id if isinstance(event, ev.TurnStarted) else None
            group = by_turn.get(parent) or delegated.get(event.loop_id)
            if group is None:
                groups.append(group := [])
            by_loop[event.loop_id] = group
            if event.turn_id is not None:
                by_turn[event.turn_id] = group
        if group is not None:
            group.append(delivery)
    return groups
