"""The pure fold from events to a transcript."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from harness_replay._ids import Id, loop_to_read
from harness_replay.events import types as ev
from harness_replay.events.base import Delivery, Event
from harness_replay.events.drafts import (
    ENDS_DRAFTS,
    Draft,
    DraftKey,
    draft_key,
    ends_draft,
    unseen_part,
)
from harness_replay.events.messages import Block, Message, ToolCallBlock, ToolResultBlock

TurnStatus = Literal["running", "paused", "done", "failed", "interrupted"]
ToolStatus = Literal["requested", "running", "done", "failed", "unknown"]

_STATUS_AFTER: dict[type[Event], TurnStatus] = {
    ev.TurnResumed: "running",
    ev.TurnPaused: "paused",
    ev.TurnDone: "done",
    ev.TurnFailed: "failed",
    ev.TurnInterrupted: "interrupted",
}

_UNKNOWN = "Outcome unknown: the tool may or may not have run. Do not assume that it succeeded."
_STAND_INS: dict[ToolStatus, str] = {
    "requested": _UNKNOWN,
    "running": _UNKNOWN,
    "unknown": _UNKNOWN,
    "done": "The tool ran to its end, but its result is not part of this conversation.",
    "failed": "The tool ran and failed.",
}


@dataclass
class ToolCall:
    """A call that a model asked for, or that `Turn.once` made."""

    id: str
    name: str
    arguments: Any = None
    status: ToolStatus = "requested"
    result: ToolResultBlock | None = None
    key: str | None = None
    _in_message: bool = field(default=False, repr=False, compare=False)


@dataclass
class TranscriptTurn:
    """One turn. `events` holds what still counts of it, in journal order, for display."""

    id: str | None
    loop_id: str | None
    status: TurnStatus = "running"
    parent_turn_id: str | None = None
    retry_of: str | None = None
    error: str | None = None
    events: list[Event] = field(default_factory=list, repr=False)
    tool_calls: list[ToolCall] = field(default_factory=list)
    _drafts: dict[DraftKey, Draft] = field(default_factory=dict, repr=False, compare=False)
    _latest_calls: dict[str, ToolCall] = field(default_factory=dict, repr=False, compare=False)
    _calls_by_block: dict[int, ToolCall] = field(default_factory=dict, repr=False, compare=False)

    @property
    def messages(self) -> list[Message]:
        return [message for event in self.events for message in _messages_in(event)]

    @property
    def draft(self) -> str:
        """The open step's text so far."""
        return self._draft_of("text")

    @property
    def thinking_draft(self) -> str:
        return self._draft_of("thinking")

    def _draft_of(self, channel: str) -> str:
        drafts = (draft for key, draft in reversed(self._drafts.items()) if key[3] == channel)
        return next((draft.text for draft in drafts), "")

    def _add(self, event: Event) -> None:
        self.events.append(event)
        if isinstance(event, ev.ToolStarted):
            call = self._latest_calls.get(event.tool_call_id or event.key)
            if call is None or call.status != "requested":
                call = self._new_call(event.tool_call_id or event.key, event.name)
            call.status, call.key = "running", event.key
        elif isinstance(event, ev.ToolFinished):
            for call in reversed(self.tool_calls):
                if call.key == event.key:
                    call.status = event.outcome
                    break
        elif isinstance(event, ev.GateOpened):
            call = self._latest_calls.get(event.gate.tool_call_id or "")
            # A tool may run only to say that it needs approval. The call itself is still to come.
            if call is not None and call.status == "done" and call.result is None:
                call.status = "requested"
        for message in _messages_in(event):
            for block in message.blocks:
                self._add_block(block)

    def _add_block(self, block: Block) -> None:
        if isinstance(block, ToolCallBlock):
            call = self._latest_calls.get(block.id)
            # A step may be stored after its tool ran; then the call is here already, unclaimed.
            if call is None or call._in_message:
                call = self._new_call(block.id, block.name)
            call.name, call.arguments, call._in_message = block.name, block.arguments, True
            self._calls_by_block[id(block)] = call
        elif isinstance(block, ToolResultBlock) and (
            call := self._latest_calls.get(block.tool_call_id)
        ):
            call.result = block
            if call.status != "unknown":
                call.status = "failed" if block.is_error else "done"

    def _new_call(self, call_id: str, name: str) -> ToolCall:
        call = self._latest_calls[call_id] = ToolCall(call_id, name)
        self.tool_calls.append(call)
        return call

    def _retract(self, event_ids: set[str]) -> None:
        kept = [e for e in self.events if e.event_id not in event_ids]
        self.events, self.tool_calls, self._latest_calls, self._calls_by_block = [], [], {}, {}
        for event in kept:
            self._add(event)


class Transcript:
    """Turns, messages, tool calls and open gates. A delivery applied twice counts once."""

    def __init__(self, deliveries: Iterable[Delivery] = ()) -> None:
        self.turns: list[TranscriptTurn] = []
        self.loops: dict[str, ev.LoopStarted] = {}
        self.open_gates: dict[str, ev.Gate] = {}
        self.last_seq = 0
        self._turns_by_id: dict[str | None, TranscriptTurn] = {}
        self._turns_by_event: dict[str, TranscriptTurn] = {}
        for delivery in deliveries:
            self.apply(delivery)

    def apply(self, delivery: Delivery) -> None:
        event, seq = delivery
        if seq is not None:
            if seq <= self.last_seq:
                return
            self.last_seq = seq
        if isinstance(event, ev.TokenDelta):
            self._add_token(event)
        elif isinstance(event, ev.MessagesRetracted):
            self._retract(set(event.event_ids))
        elif isinstance(event, ev.LoopStarted):
            if event.loop_id is not None:
                self.loops[event.loop_id] = event
        else:
            if isinstance(event, ev.GateOpened):
                self.open_gates[event.gate.id] = event.gate
            elif isinstance(event, ev.GateResolved):
                self.open_gates.pop(event.gate_id, None)
            if event.turn_id is not None or isinstance(event, (ev.TurnStarted, ev.StepDone)):
                self._add_to_turn(event, durable=seq is not None)

    def messages(self, loop_id: Id | None = None) -> list[Message]:
        """The history for a model: each tool call is followed by a result.

        Without a loop id, that of the first turn's loop.
        """
        loop = loop_to_read(loop_id) or next((turn.loop_id for turn in self.turns), None)
        history = _History()
        for turn in self.turns:
            if turn.loop_id == loop:
                retried = self._turns_by_id.get(turn.retry_of) if turn.retry_of else None
                history.add_turn(turn, retried)
        return history.messages

    def _turn_of(self, event: Event) -> TranscriptTurn:
        turn = self._turns_by_id.get(event.turn_id)
        # A reader that began mid-turn never saw its start, and a step needs no turn at all.
        if turn is None or (event.turn_id is None and not self._continues(turn, event)):
            starts = event.turn_id is not None or isinstance(event, ev.TurnStarted)
            turn = TranscriptTurn(event.turn_id, event.loop_id, "running" if starts else "done")
            self._turns_by_id[event.turn_id] = turn
            self.turns.append(turn)
        return turn

    def _continues(self, turn: TranscriptTurn, event: Event) -> bool:
        same_place = turn is self.turns[-1] and turn.loop_id == event.loop_id
        return same_place and not isinstance(event, ev.TurnStarted)

    def _add_to_turn(self, event: Event, *, durable: bool) -> None:
        turn = self._turn_of(event)
        if turn._drafts and isinstance(event, ENDS_DRAFTS):
            turn._drafts = {k: d for k, d in turn._drafts.items() if not ends_draft(event, k)}
        if not durable:
            return
        turn._add(event)
        turn.status = _STATUS_AFTER.get(type(event), turn.status)
        if isinstance(event, (ev.TurnStarted, ev.StepDone)):
            self._turns_by_event[event.event_id] = turn
        if isinstance(event, ev.TurnStarted):
            turn.parent_turn_id, turn.retry_of = event.parent_turn_id, event.retry_of
        elif isinstance(event, ev.TurnFailed):
            turn.error = event.error

    def _add_token(self, delta: ev.TokenDelta) -> None:
        draft = self._turn_of(delta)._drafts.setdefault(draft_key(delta), Draft())
        if unseen := unseen_part(delta, draft.chars):
            draft.add(unseen.text)

    def _retract(self, event_ids: set[str]) -> None:
        event_ids = {event_id for event_id in event_ids if event_id in self._turns_by_event}
        turns = [self._turns_by_event.pop(event_id) for event_id in event_ids]
        for turn in {id(turn): turn for turn in turns}.values():
            turn._retract(event_ids)


def _messages_in(event: Event) -> list[Message]:
    if isinstance(event, ev.StepDone):
        return event.messages
    if isinstance(event, ev.TurnStarted) and event.message is not None:
        return [event.message]
    return []


class _History:
    """Orders messages as model APIs demand: results directly after their call, and no orphans."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        # Where the stand-in result of each unanswered call is. Models reuse ids: the latest wins.
        self._stand_ins: dict[str, int] = {}

    def add_turn(self, turn: TranscriptTurn, retried: TranscriptTurn | None) -> None:
        messages = turn.messages
        if retried is not None and messages[:1] == retried.messages[:1]:
            messages = messages[1:]
        gates = _gate_notes(turn)
        for message in messages:
            rest = [block for block in message.blocks if not self._took_result(block)]
            if rest:
                whole = len(rest) == len(message.blocks)
                self.messages.append(message if whole else Message(message.role, rest))
            for block in rest:
                if isinstance(block, ToolCallBlock):
                    self._stand_ins[block.id] = len(self.messages)
                    self.messages.append(_stand_in(turn._calls_by_block[id(block)], gates))

    def _took_result(self, block: Block) -> bool:
        if not isinstance(block, ToolResultBlock):
            return False
        if (place := self._stand_ins.pop(block.tool_call_id, None)) is not None:
            self.messages[place] = Message("tool", [block])
        return True


def _gate_notes(turn: TranscriptTurn) -> dict[str | None, str]:
    """For each tool call that a gate held back, why it did not run."""
    notes: dict[str | None, str] = {}
    calls: dict[str, str | None] = {}
    for event in turn.events:
        if isinstance(event, ev.GateOpened):
            calls[event.gate.id] = event.gate.tool_call_id
            notes[event.gate.tool_call_id] = "Not run: the call is waiting for an answer."
        elif isinstance(event, ev.GateResolved) and event.gate_id in calls:
            if event.action is None or event.action == "deny":
                notes[calls[event.gate_id]] = "Not run: the call was not approved."
            else:
                notes.pop(calls[event.gate_id], None)
    return notes


def _stand_in(call: ToolCall, gate_notes: dict[str | None, str]) -> Message:
    held_back = gate_notes.get(call.id) if call.status == "requested" else None
    return Message.tool_result(
        call.id, held_back or _STAND_INS[call.status], is_error=call.status != "done"
    )
