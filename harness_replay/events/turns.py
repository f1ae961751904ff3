"""The one state machine for turns, tool calls, gates and sub-agents. It does no I/O.

It takes deliveries and gives changes. The transcript, a model's history, the chat protocols, the
viewer and the command line read it, and recovery reads the part of it in `open_turns.py`. The
transitions are tables: a turn's in `open_turns.py`, and a call's in `tool_calls.py`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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
from harness_replay.events.open_turns import (
    CHANGES_OPEN_TURNS,
    OPEN_STATUSES,
    STATUS_AFTER,
    OpenTurns,
    TurnStatus,
)
from harness_replay.events.pairing import CallNode, LoopCalls
from harness_replay.events.tool_calls import (
    UNDER_WAY,
    ToolCall,
    ToolState,
    Trigger,
    answers_a_question,
    fire,
    trigger_of,
)

_FINISHED: dict[ev.ToolEnding, Trigger] = {
    "done": "finished done",
    "failed": "finished failed",
    "unknown": "finished unknown",
}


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
    output: Any = None
    by: str | None = None
    _drafts: dict[DraftKey, Draft] = field(default_factory=dict, repr=False, compare=False)

    @property
    def messages(self) -> list[Message]:
        """The turn's prompt and the messages of its steps, as they were stored."""
        if self.events and isinstance(queued := self.events[0], ev.TurnQueued):
            return [] if queued.message is None else [queued.message]
        return [message for event in self.events for message in messages_in(event)]

    @property
    def draft(self) -> str:
        """The open step's text so far."""
        return self._draft_of("text")

    @property
    def thinking_draft(self) -> str:
        """The open step's thinking so far."""
        return self._draft_of("thinking")

    def _draft_of(self, channel: str) -> str:
        drafts = (draft for key, draft in reversed(self._drafts.items()) if key[3] == channel)
        return next((draft.text for draft in drafts), "")


@dataclass(eq=False, slots=True)
class TurnNode:
    """A turn, and its place among the others. Nodes are compared and hashed by identity."""

    turn: TranscriptTurn
    first_seq: int
    keys_of: str | None
    # None if the reader began after it. A retraction does not take it away.
    started: ev.TurnStarted | None = None
    # For a turn that was sent through the queue. It is among the turn's events until the start.
    queued: ev.TurnQueued | None = None
    # The turn that runs it now. A retry takes over the sub-agents of the turn that it retries.
    parent: "TurnNode | None" = None
    # The sub-agents that it began.
    children: list["TurnNode"] = field(default_factory=list)
    # The calls that its end must close.
    touched_calls: dict[CallNode, None] = field(default_factory=dict)

    @property
    def root(self) -> "TurnNode":
        node = self
        while node.parent is not None:
            node = node.parent
        return node


class TurnChanged(NamedTuple):
    """The turn is new, or has a new status."""

    node: TurnNode


class TextAdded(NamedTuple):
    """The part of a token that the turn's draft lacked."""

    node: TurnNode
    delta: ev.TokenDelta


class DraftEnded(NamedTuple):
    """A draft has gone. Unless a step takes its place, its text is withdrawn."""

    node: TurnNode
    key: DraftKey
    replaced: bool


class MessageAdded(NamedTuple):
    """`blocks` has each block of the message with its call, if it is a call or a call's result."""

    node: TurnNode
    message: Message
    blocks: list[tuple[Block, CallNode | None]]


class CallChanged(NamedTuple):
    """Something happened to a call during this turn. One event may change it more than once."""

    node: TurnNode
    call: CallNode
    trigger: Trigger
    state: ToolState


class GateChanged(NamedTuple):
    """A gate opened, or it closed with `answer`."""

    node: TurnNode | None
    gate: ev.Gate
    call: CallNode | None
    answer: ev.GateResolved | None


class Retracted(NamedTuple):
    """The messages of an earlier event are withdrawn."""

    node: TurnNode
    event: Event


Change = TurnChanged | TextAdded | DraftEnded | MessageAdded | CallChanged | GateChanged | Retracted


def messages_in(event: Event) -> list[Message]:
    if isinstance(event, ev.StepDone):
        return event.messages
    if isinstance(event, ev.TurnStarted) and event.message is not None:
        return [event.message]
    return []


class TurnMachine:
    """It may begin anywhere in a journal. A delivery that is applied twice counts once."""

    def __init__(self, deliveries: Iterable[Delivery] = ()) -> None:
        self.open = OpenTurns()
        # Queued turns come last, here and in `roots`.
        self.turns: list[TranscriptTurn] = []
        # The turns that no other turn began, in order.
        self.roots: list[TurnNode] = []
        self.loops: dict[str, ev.LoopStarted] = {}
        # By gate id.
        self.answers: dict[str, ev.GateResolved] = {}
        self.gated_calls: dict[str, CallNode] = {}
        self.last_seq = 0
        self._nodes: dict[str | None, TurnNode] = {}
        self._latest_in_loop: dict[str | None, TurnNode] = {}
        self._calls: defaultdict[str | None, LoopCalls] = defaultdict(LoopCalls)
        self._calls_by_key: dict[tuple[str | None, str], CallNode] = {}
        self._calls_by_gate_key: dict[tuple[str | None, str], CallNode] = {}
        # By event id, the events with messages that are not retracted.
        self._added: dict[str, tuple[TurnNode, Event, list[MessageAdded]]] = {}
        # Counts replies, so that calls which were asked for together can be told from later ones.
        self._reply = 0
        self._queued: set[TurnNode] = set()
        self._changes: list[Change] = []
        for delivery in deliveries:
            self.apply(delivery)

    def node(self, turn_id: str | None) -> TurnNode | None:
        """With None, the latest run of steps outside any turn."""
        return self._nodes.get(turn_id)

    def added_by(self, event: Event) -> list[MessageAdded]:
        """An event's messages with their calls. Empty once it is retracted."""
        added = self._added.get(event.event_id)
        return added[2] if added else []

    def shows(self, event_id: str) -> bool:
        """Whether this is a start or a step that the machine has seen, and is not retracted."""
        return event_id in self._added

    def call_with_key(self, node: TurnNode, key: str) -> CallNode | None:
        return self._calls_by_key.get((node.keys_of, key))

    def apply(self, delivery: Delivery) -> list[Change]:
        event, seq = delivery
        if seq is not None:
            if seq <= self.last_seq:
                return []
            self.last_seq = seq
        changes = self._changes = []
        if isinstance(event, ev.TokenDelta):
            self._add_token(event)
        elif isinstance(event, ev.MessagesRetracted):
            self._retract(event.event_ids)
        elif isinstance(event, ev.LoopStarted):
            if event.loop_id is not None:
                self.loops[event.loop_id] = event
        else:
            node = None
            if event.turn_id is not None or isinstance(event, (ev.TurnStarted, ev.StepDone)):
                node = self._node_of(event)
                self._end_drafts(node, event)
            if seq is not None or isinstance(event, (ev.GateOpened, ev.GateResolved)):
                self._add(node, event)
        return changes

    # Turns

    def _node_of(self, event: Event) -> TurnNode:
        node = self._nodes.get(event.turn_id)
        if node is not None and (event.turn_id is not None or self._continues(node, event)):
            if node in self._queued and type(event) in STATUS_AFTER:
                self._leave_queue(node, event)
            return node
        if isinstance(event, ev.TurnQueued):
            return self._enqueue(event)
        # A reader that began mid-turn never saw its start, and a step needs no turn at all.
        starts = event.turn_id is not None or isinstance(event, ev.TurnStarted)
        turn = TranscriptTurn(event.turn_id, event.loop_id, "running" if starts else "done")
        node = TurnNode(turn, self.last_seq, turn.id, parent=self._parent_of(event))
        self._place(node, event)
        if type(event) not in STATUS_AFTER:
            self._changes.append(TurnChanged(node))
        return node

    def _place(self, node: TurnNode, event: Event) -> None:
        turn = node.turn
        keys_of = event.keys_of if isinstance(event, (ev.TurnStarted, ev.TurnResumed)) else None
        if isinstance(event, ev.TurnStarted) and keys_of is None and event.retry_of is not None:
            retried = self._nodes.get(event.retry_of)
            keys_of = retried.keys_of if retried else event.retry_of
        node.first_seq, node.keys_of = self.last_seq, keys_of or turn.id
        if node.parent is not None:
            node.parent.children.append(node)
        else:
            self.roots.insert(len(self.roots) - len(self._queued), node)
        self.turns.insert(len(self.turns) - len(self._queued), turn)
        self._nodes[turn.id] = self._latest_in_loop[turn.loop_id] = node
        if turn.id is not None:
            parent_id = node.parent.turn.id if node.parent else None
            self.open.admit(turn.id, turn.loop_id, parent_id, keys_of)

    def _enqueue(self, event: ev.TurnQueued) -> TurnNode:
        turn = TranscriptTurn(event.turn_id, event.loop_id, "queued")
        turn.retry_of, turn.by = event.retry_of, event.by
        node = self._nodes[turn.id] = TurnNode(turn, self.last_seq, turn.id, queued=event)
        self.roots.append(node)
        self.turns.append(turn)
        self._queued.add(node)
        return node

    def _leave_queue(self, node: TurnNode, event: Event) -> None:
        """It takes its place among the others when it starts, or when it is withdrawn."""
        if isinstance(event, ev.TurnQueued):
            return
        from_end = self.roots.index(node, -len(self._queued)) - len(self.roots)
        del self.roots[from_end], self.turns[from_end]
        self._queued.remove(node)
        self._place(node, event)
        if isinstance(event, ev.TurnStarted):
            node.turn.events.clear()

    def _continues(self, node: TurnNode, event: Event) -> bool:
        is_latest = node.turn is self.turns[-1 - len(self._queued)]
        same_place = is_latest and node.turn.loop_id == event.loop_id
        return same_place and not isinstance(event, ev.TurnStarted)

    def _parent_of(self, event: Event) -> TurnNode | None:
        if isinstance(event, (ev.TurnStarted, ev.TurnResumed)) and event.parent_turn_id:
            return self._nodes.get(event.parent_turn_id)
        # In the Go harness's journals, only its loop marks a sub-agent's turn.
        loop = self.loops.get(event.loop_id or "")
        if loop is None or loop.parent_loop_id is None:
            return None
        parent = self._latest_in_loop.get(loop.parent_loop_id)
        return parent if parent and parent.turn.status == "running" else None

    def _add(self, node: TurnNode | None, event: Event) -> None:
        if isinstance(event, ev.GateOpened):
            self._gate_opened(node, event.gate)
        elif isinstance(event, ev.GateResolved):
            self._gate_resolved(node, event)
        if type(event) in CHANGES_OPEN_TURNS:
            self.open.advance(event)
        if node is None:
            return
        node.turn.events.append(event)
        if type(event) in STATUS_AFTER:
            self._change_status(node, event)
        if isinstance(event, (ev.TurnStarted, ev.StepDone)):
            self._add_messages(node, event)
        elif isinstance(event, ev.ToolStarted):
            self._tool_started(node, event)
        elif isinstance(event, ev.ToolFinished) and (call := self.call_with_key(node, event.key)):
            self._fire(node, call, "put off" if event.put_off else _FINISHED[event.outcome])

    def _change_status(self, node: TurnNode, event: Event) -> None:
        turn = node.turn
        turn.status = STATUS_AFTER[type(event)]
        if isinstance(event, ev.TurnStarted):
            node.started, turn.by = event, event.by
            turn.parent_turn_id, turn.retry_of = event.parent_turn_id, event.retry_of
        elif isinstance(event, ev.TurnDone):
            turn.output = event.output
        elif isinstance(event, ev.TurnFailed):
            turn.error = event.error
        elif isinstance(event, ev.TurnResumed) and event.parent_turn_id:
            parent = self._nodes.get(event.parent_turn_id)
            if parent is not None and parent.root is not node.root:
                node.parent = parent
        if turn.status not in OPEN_STATUSES:
            for call in list(node.touched_calls):
                if call.call.state in UNDER_WAY:
                    self._fire(node, call, "turn ended")
            node.touched_calls.clear()
        self._changes.append(TurnChanged(node))

    # Text

    def _add_token(self, delta: ev.TokenDelta) -> None:
        node = self._node_of(delta)
        draft = node.turn._drafts.setdefault(draft_key(delta), Draft())
        if unseen := unseen_part(delta, draft.chars):
            draft.add(unseen.text)
            self._changes.append(TextAdded(node, unseen))

    def _end_drafts(self, node: TurnNode, event: Event) -> None:
        drafts = node.turn._drafts
        if drafts and isinstance(event, ENDS_DRAFTS):
            for key in [key for key in drafts if ends_draft(event, key)]:
                del drafts[key]
                self._changes.append(DraftEnded(node, key, isinstance(event, ev.StepDone)))

    def _add_messages(self, node: TurnNode, event: ev.TurnStarted | ev.StepDone) -> None:
        messages, added = messages_in(event), []
        results = [b.tool_call_id for m in messages for b in m.blocks if type(b) is ToolResultBlock]
        to_come = Counter(results) if len(results) > 1 else None
        # A framework's session may store one reply as many steps, outside `Turn.step`.
        if event.step_id is not None or isinstance(event, ev.TurnStarted):
            self._reply += 1
        for message in messages:
            blocks: list[tuple[Block, CallNode | None]] = []
            added.append(MessageAdded(node, message, blocks))
            self._changes.append(added[-1])
            for block in message.blocks:
                call = None
                if isinstance(block, ToolCallBlock):
                    call = self._call_requested(node, block)
                elif isinstance(block, ToolResultBlock):
                    call = self._result_stored(node, event, block, to_come)
                blocks.append((block, call))
            self._reply += message.role != "assistant"
        self._added[event.event_id] = (node, event, added)

    def _retract(self, event_ids: list[str]) -> None:
        retracted = [self._added.pop(id_) for id_ in dict.fromkeys(event_ids) if id_ in self._added]
        for node, event, added in retracted:
            for block, call in _with_calls(added):
                if isinstance(block, ToolCallBlock):
                    self._unrequest(call)
                elif call.result_event_id == event.event_id:
                    call.call.result = None  # Its state stays: what has run has run.
            self._changes.append(Retracted(node, event))
        gone = {event.event_id for _, event, _ in retracted}
        for node in {node for node, _, _ in retracted}:
            node.turn.events = [event for event in node.turn.events if event.event_id not in gone]

    # Calls

    def _fire(self, node: TurnNode, call: CallNode, trigger: Trigger) -> None:
        fire(call.call, trigger)
        node.touched_calls[call] = None
        self._reply += call.in_message
        self._changes.append(CallChanged(node, call, trigger, call.call.state))

    def _new_call(self, node: TurnNode, call_id: str, name: str) -> CallNode:
        call = CallNode(ToolCall(call_id, name), node.keys_of)
        self._calls[node.turn.loop_id].add(call, self._reply)
        return call

    def _list(self, node: TurnNode, call: CallNode) -> None:
        if call.listed_in is None:
            call.listed_in = node.turn.tool_calls
            call.listed_in.append(call.call)
        node.touched_calls[call] = None

    def _call_requested(self, node: TurnNode, block: ToolCallBlock) -> CallNode:
        call = self._calls[node.turn.loop_id].for_block(block.id, block.name, node.keys_of)
        call = call or self._new_call(node, block.id, block.name)
        call.call.name, call.call.arguments, call.in_message = block.name, block.arguments, True
        self._list(node, call)
        return call

    def _unrequest(self, call: CallNode) -> None:
        """A call that has started stays listed, as one that `Turn.once` made would be."""
        call.retracted = True
        if call.call.key is None and call.listed_in is not None:
            call.listed_in[:] = [other for other in call.listed_in if other is not call.call]
            call.listed_in = None

    def _result_stored(
        self, node: TurnNode, event: Event, block: ToolResultBlock, to_come: Counter[str] | None
    ) -> CallNode | None:
        call_id, together = block.tool_call_id, 1
        if to_come is not None:
            together = to_come[call_id]
            to_come[call_id] -= 1
        call = self._calls[node.turn.loop_id].for_result(call_id, node.keys_of, together)
        if call is not None:
            gate, answer = call.call.gate, call.call.answer
            if gate and answer and answers_a_question(gate, answer):
                fire(call.call, "question settled")
            call.call.result, call.result_event_id = block, event.event_id
            self._fire(node, call, "error result" if block.is_error else "result")
        return call

    def _tool_started(self, node: TurnNode, event: ev.ToolStarted) -> None:
        call_id = event.key if event.tool_call_id is None else event.tool_call_id
        call = (
            self.call_with_key(node, event.key)
            or self._calls[node.turn.loop_id].for_start(call_id, event.name, node.keys_of)
            or self._new_call(node, call_id, event.name)
        )
        call.call.key, call.call.name = event.key, call.call.name or event.name
        self._calls_by_key[node.keys_of, event.key] = call
        self._list(node, call)
        self._fire(node, call, "started")

    # Gates

    def _gate_opened(self, node: TurnNode | None, gate: ev.Gate) -> None:
        call = None
        if node is not None and gate.tool_call_id is not None:
            # A question that is asked again is about the same call, even where ids repeat.
            call = self._calls_by_gate_key.get((node.keys_of, gate.key))
            if call is None or call.call.id != gate.tool_call_id or call.call.result is not None:
                call = self._calls[node.turn.loop_id].for_gate(gate.tool_call_id, node.keys_of)
            call = self.gated_calls[gate.id] = call or self._new_call(node, gate.tool_call_id, "")
            self._calls_by_gate_key[node.keys_of, gate.key] = call
            call.call.gate, call.call.answer = gate, None
            call.open_gates.add(gate.id)
            self._fire(node, call, "gate opened")
        self._changes.append(GateChanged(node, gate, call, None))

    def _gate_resolved(self, node: TurnNode | None, answer: ev.GateResolved) -> None:
        self.answers[answer.gate_id] = answer
        if (gate := self.open.gates.get(answer.gate_id)) is None:
            return
        node = node or (self._nodes.get(gate.turn_id) if gate.turn_id else None)
        call = self.gated_calls.get(gate.id)
        if call is not None and node is not None:
            call.open_gates.discard(gate.id)
            # Of several gates at once, the first refusal counts, or else the last approval.
            refused = call.call.answer is not None and not call.call.answer.approved
            if not refused and not (answer.approved and call.open_gates):
                call.call.gate, call.call.answer = gate, answer
                self._fire(node, call, trigger_of(answer))
        self._changes.append(GateChanged(node, gate, call, answer))


def _with_calls(added: list[MessageAdded]) -> Iterator[tuple[Block, CallNode]]:
    return ((block, call) for message in added for block, call in message.blocks if call)
