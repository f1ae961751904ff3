"""Counting turns, model calls and tool calls, in groups."""

import math
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from typing import Literal

from harness_replay.events.base import Delivery
from harness_replay.events.model_calls import ModelCallNote, Usage, call_noted_in
from harness_replay.events.pairing import CallNode
from harness_replay.events.turns import CallChanged, TurnChanged, TurnMachine, TurnNode

Grouping = Literal["day", "model", "tool", "owner"]

_SIGNS_OF_A_RUN = ("started", "result", "error result")


@dataclass
class Count:
    """Of turns, of model calls or of tool calls."""

    count: int = 0
    failed: int = 0
    seconds: "array[float]" = field(default_factory=lambda: array("d"))

    def add(self, failed: bool, seconds: float | None) -> None:
        self.count += 1
        self.failed += failed
        if seconds is not None:
            self.seconds.append(max(seconds, 0))

    def durations(self) -> dict[str, float] | None:
        if not (ordered := sorted(self.seconds)):
            return None
        median, p95 = (ordered[math.ceil(share * len(ordered)) - 1] for share in (0.5, 0.95))
        return {"total": round(sum(ordered), 6), "median": median, "p95": p95}


@dataclass
class Tally:
    turns: Count = field(default_factory=Count)
    model_calls: Count = field(default_factory=Count)
    tool_calls: Count = field(default_factory=Count)
    usage: Usage = field(default_factory=Usage)


@dataclass
class _Clock:
    """Runs while a turn or a tool does, so the wait for a person or a worker does not count."""

    began: datetime
    seconds: float | None = None
    running_since: datetime | None = None

    def set(self, at: datetime, *, running: bool) -> None:
        if self.running_since is not None:
            self.seconds = (self.seconds or 0) + (at - self.running_since).total_seconds()
        self.running_since = at if running else None


class SessionCounts:
    """Takes a session's public and internal events, in order."""

    def __init__(self) -> None:
        self._machine = TurnMachine()
        self.turns: dict[TurnNode, _Clock] = {}
        self.tool_calls: dict[CallNode, _Clock] = {}
        self.model_calls: list[tuple[ModelCallNote, datetime]] = []
        # By grouping and by turn, the models or tools that it and its sub-agents used.
        self.used: dict[tuple[Grouping, TurnNode], set[str | None]] = defaultdict(set)

    def apply(self, delivery: Delivery) -> None:
        event, at = delivery.event, delivery.event.created_at
        if event.visibility != "public":
            if note := call_noted_in(event):
                self.model_calls.append((note, at))
                if node := self._machine.node(event.turn_id):
                    self.used["model", node.root].add(note.model)
            return
        for change in self._machine.apply(delivery):
            if isinstance(change, TurnChanged) and change.node.started and not change.node.parent:
                clock = self.turns.setdefault(change.node, _Clock(at))
                clock.set(at, running=change.node.turn.status == "running")
            elif isinstance(change, CallChanged):
                self._follow_call(change, at)

    def _follow_call(self, change: CallChanged, at: datetime) -> None:
        has_run = (
            change.state in ("running", "done", "failed") and change.trigger in _SIGNS_OF_A_RUN
        )
        if has_run:
            self.tool_calls.setdefault(change.call, _Clock(at))
            self.used["tool", change.node.root].add(change.call.call.name)
        if (clock := self.tool_calls.get(change.call)) is None:
            return
        if change.trigger == "started" or change.state == "unknown":
            clock.running_since = None  # Nobody knows when an attempt that was cut off ended.
        clock.set(at, running=change.trigger == "started")


class Tallies:
    def __init__(self, by: Grouping, since: date | None, until: date | None) -> None:
        self._by = by
        self._days = since or date.min, until or date.max
        self.groups: dict[str | None, Tally] = defaultdict(Tally)
        self.total = Tally()

    def add(self, session: SessionCounts, owner: str | None) -> None:
        for node, clock in session.turns.items():
            status = node.turn.status
            seconds = None if status in ("running", "paused") else clock.seconds
            for tally in self._of(clock.began, owner, session.used.get((self._by, node), set())):
                tally.turns.add(status == "failed", seconds)
        for note, ended in session.model_calls:
            began = note.started_at.replace(tzinfo=note.started_at.tzinfo or UTC)
            for tally in self._of(began, owner, {note.model} if self._by == "model" else set()):
                failed = note.error is not None and not note.cut_off
                tally.model_calls.add(failed, (ended - began).total_seconds())
                tally.usage += note.usage or Usage()
        for node_of_call, clock in session.tool_calls.items():
            call = node_of_call.call
            for tally in self._of(clock.began, owner, {call.name} if self._by == "tool" else set()):
                tally.tool_calls.add(call.state in ("failed", "unknown"), clock.seconds)

    def _of(self, began: datetime, owner: str | None, names: set[str | None]) -> list[Tally]:
        """The tallies in which something counts. `names` are its models or its tools."""
        day = began.astimezone(UTC).date()
        if not self._days[0] <= day <= self._days[1]:
            return []
        own: dict[Grouping, set[str | None]] = {"day": {day.isoformat()}, "owner": {owner}}
        keys = own.get(self._by, names)
        return [self.total, *(self.groups[key] for key in keys)]
