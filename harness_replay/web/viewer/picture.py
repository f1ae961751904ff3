"""A window, folded by the state machine.

What became of a call, a gate or a turn is the machine's to say. This adds only where and when.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from harness_replay.events import types as ev
from harness_replay.events.messages import ToolCallBlock
from harness_replay.events.model_calls import ModelCallNote, Usage, call_noted_in
from harness_replay.events.open_turns import OPEN_STATUSES
from harness_replay.events.outline import Outline
from harness_replay.events.pairing import CallNode
from harness_replay.events.turns import (
    CallChanged,
    Change,
    GateChanged,
    MessageAdded,
    TurnChanged,
    TurnNode,
)
from harness_replay.session.endings import TURN_ERROR_TOPIC
from harness_replay.session.tools import ARGUMENTS_TOPIC, OUTCOME_TOPIC
from harness_replay.web.viewer.window import Window


class Moment(NamedTuple):
    seq: int
    time: datetime


@dataclass
class CallMarks:
    """A place is an event's seq, a message in it and a block in that, with dots between."""

    key: str
    node: TurnNode
    seqs: list[int] = field(default_factory=list)
    request_place: str | None = None
    result_place: str | None = None
    # When it was last free to run, which is all that is known of a call with no stored start.
    ready: Moment | None = None
    # Each attempt's start and, once it has one, its end.
    attempts: list[tuple[Moment, Moment | None]] = field(default_factory=list)
    # By topic, the seq and the preview of its latest internal note.
    notes: dict[str, tuple[int, str]] = field(default_factory=dict)


class Wait(NamedTuple):
    gate: ev.Gate
    opened: Moment


class ModelAttempt(NamedTuple):
    note: ModelCallNote
    noted: Moment

    @property
    def seq(self) -> int:
        """That of `ModelCall`."""
        return self.noted.seq - (self.note.error is None)


class Picture:
    def __init__(self, window: Window) -> None:
        self.window = window
        self.outline = Outline()
        self.machine = self.outline.machine
        self.calls: dict[CallNode, CallMarks] = {}
        # By the identity of a slimmed message, which no two events share: its seq and its number.
        self.messages: dict[int, tuple[int, int, MessageAdded]] = {}
        self.models: defaultdict[str | None, list[ModelAttempt]] = defaultdict(list)
        self.waits: defaultdict[TurnNode | None, list[Wait]] = defaultdict(list)
        self.errors: dict[str | None, str] = {}
        self.began: dict[TurnNode, Moment] = {}
        self.ended: dict[TurnNode, Moment] = {}
        self.latest: Moment | None = None
        notes: list[tuple[ev.InternalNote, Moment]] = []
        for delivery in (*window.before, *window.shown, *window.after):
            event = delivery.event
            self.latest = now = Moment(delivery.seq or 0, event.created_at)
            if isinstance(event, ev.InternalNote) and event.visibility != "public":
                notes.append((event, now))
            else:
                self._mark(self.outline.add(delivery), now)
        for note, noted in notes:
            self._take_note(note, noted)

    def name_of(self, node: TurnNode) -> str:
        loop_id = node.turn.loop_id
        loop = self.machine.loops.get(loop_id or "")
        return (loop and loop.name) or (loop_id != ev.MAIN_LOOP and loop_id) or ""

    def family(self, node: TurnNode) -> Iterator[TurnNode]:
        waiting = [node]
        while waiting:
            yield (member := waiting.pop())
            waiting += member.children

    def usage_of(self, node: TurnNode) -> Usage | None:
        """With its sub-agents'."""
        attempts = (each for member in self.family(node) for each in self.models[member.turn.id])
        usages = [attempt.note.usage for attempt in attempts if attempt.note.usage]
        return sum(usages, Usage()) if usages else None

    def _mark(self, changes: list[Change], now: Moment) -> None:
        messages = 0
        for change in changes:
            match change:
                case TurnChanged(node) if node.turn.status != "queued":
                    self.began.setdefault(node, now)
                    if node.turn.status not in OPEN_STATUSES:
                        self.ended[node] = now
                case MessageAdded():
                    self._mark_message(change, messages, now)
                    messages += 1
                case CallChanged():
                    self._mark_call(change, now)
                case GateChanged(node, gate, _, None):
                    self.waits[node].append(Wait(gate, now))

    def _marks_of(self, call: CallNode, node: TurnNode, now: Moment, place: str) -> CallMarks:
        marks = self.calls.setdefault(call, CallMarks(f"call.{place}", node, ready=now))
        marks.seqs.append(now.seq)
        return marks

    def _mark_message(self, added: MessageAdded, number: int, now: Moment) -> None:
        self.messages[id(added.message)] = now.seq, number, added
        for place, (block, call) in enumerate(added.blocks):
            if call is not None:
                address = f"{now.seq}.{number}.{place}"
                marks = self._marks_of(call, added.node, now, address)
                if isinstance(block, ToolCallBlock):
                    marks.request_place = address
                else:
                    marks.result_place = address

    def _mark_call(self, change: CallChanged, now: Moment) -> None:
        marks = self._marks_of(change.call, change.node, now, str(now.seq))
        attempts, trigger = marks.attempts, change.trigger
        if trigger == "started":
            attempts.append((now, None))
        elif trigger == "gate approved":
            marks.ready = now
        elif attempts and attempts[-1][1] is None:
            if change.state != "running" or trigger == "put off":
                attempts[-1] = (attempts[-1][0], now)
        elif not attempts and marks.ready and change.state in ("done", "failed"):
            attempts.append((marks.ready, now))

    def _take_note(self, note: ev.InternalNote, noted: Moment) -> None:
        if call := call_noted_in(note):
            self.models[note.turn_id].append(ModelAttempt(call, noted))
        elif note.topic == TURN_ERROR_TOPIC:
            self.errors[note.turn_id] = str(note.data)
        elif note.topic in (ARGUMENTS_TOPIC, OUTCOME_TOPIC) and isinstance(note.data, dict):
            node = self.machine.node(note.turn_id)
            tool = node and self.machine.call_with_key(node, str(note.data["key"]))
            if tool:
                self.calls[tool].notes[note.topic] = noted.seq, note.data["preview"]


def seconds_between(start: datetime, end: datetime) -> float:
    """Clocks of two machines may disagree."""
    return max(end.timestamp() - start.timestamp(), 0)
