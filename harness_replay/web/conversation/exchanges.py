"""The state machine's changes, sorted into exchanges: a prompt and the reply to it. No I/O."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime

from harness_replay.events import turns
from harness_replay.events import types as ev
from harness_replay.events.base import Delivery, Event, event_body
from harness_replay.events.messages import ToolResultBlock
from harness_replay.events.open_turns import ENDED_STATUSES
from harness_replay.events.ordering import earlier_attempt
from harness_replay.events.pairing import CallNode
from harness_replay.events.turns import TurnMachine, TurnNode
from harness_replay.limits import MAX_SEQ
from harness_replay.web.conversation.contents import Contents, Prompt
from harness_replay.web.conversation.media import Links, shortened
from harness_replay.web.conversation.parts import Data
from harness_replay.web.conversation.reply import Reply

# A user's message id is its turn's id. Editing or regenerating makes a further version.
VERSION = re.compile(r"#v[0-9]+$")
REPLY_SUFFIX = ":reply"
_QUEUE_POSITION = MAX_SEQ // 2


@dataclass(eq=False)
class Exchange:
    """A turn with its retries and sub-agents. Outside turns, a user's message begins one."""

    id: str
    first_seq: int
    # The latest attempt.
    node: TurnNode
    # The seq of its latest prompt, retry or closed gate: what a second tab may have missed.
    revision: int
    # Likewise, but only what a person said. An interrupt closes gates and adds nothing to lose.
    said_at: int
    prompts: list[Prompt] = field(default_factory=list)
    reply: Reply = field(default_factory=Reply)
    # The starts and steps that are not retracted.
    event_ids: dict[str, None] = field(default_factory=dict)
    was_retracted: bool = False
    is_queued: bool = False
    end: Event | None = None
    # A resumed turn streams its stored steps again, only to discard them.
    streamed_steps: int = 0
    repeats_to_come: int = 0

    @property
    def reply_id(self) -> str:
        return self.id + REPLY_SUFFIX

    @property
    def position(self) -> int:
        """Prompts that wait in the queue come after all others."""
        return self.first_seq + self.is_queued * _QUEUE_POSITION

    @property
    def is_shown(self) -> bool:
        return bool(self.event_ids) or not self.was_retracted

    @property
    def has_reply(self) -> bool:
        """A client makes a message for every turn, even one that has said nothing."""
        return self.node.turn.id is not None or bool(self.reply.parts)

    @property
    def is_open(self) -> bool:
        return self.node.turn.status not in ENDED_STATUSES

    def first_summary(self) -> dict[str, object]:
        turn_id = self.node.turn.id and self.id
        first = {"id": turn_id, "status": "running", "error": None, "reason": None}
        return {**first, "revision": self.first_seq, "gates": {}}

    def summary(self, call_id: Callable[[str], str] = str) -> dict[str, object]:
        """What the parts do not say. A client merges it, so no key ever goes."""
        reply, end = self.reply, self.end
        status: str = self.node.turn.status
        gates = {
            gate_id: {"toolCallId": call_id(reply.tool_for(question).id), **question.fields()}
            for gate_id, question in reply.questions.items()
            if not question.is_for_browser
        }
        if status in ("running", "paused"):
            status = "waiting" if reply.open_questions else "running"
        return {
            "id": self.node.turn.id,
            "status": status,
            "error": end.error if isinstance(end, ev.TurnFailed) else None,
            "reason": end.reason if isinstance(end, ev.TurnInterrupted) else None,
            "revision": self.revision,
            "gates": gates,
        }


class Conversation:
    """It may begin at the start of any turn."""

    def __init__(self, links: Links | None = None) -> None:
        self.exchanges: list[Exchange] = []
        self.last_seq = 0
        self._links = links or Links()
        self._machine = TurnMachine()
        self._by_root: dict[TurnNode, Exchange] = {}
        # By the id of its `TurnQueued`, each exchange that has not started.
        self._by_queued: dict[str, Exchange] = {}
        self._homes: dict[CallNode, Reply] = {}
        self._by_event: dict[str, tuple[Exchange, list[turns.MessageAdded]]] = {}

    def exchange_of(self, turn_id: str | None) -> Exchange | None:
        node = self._machine.node(turn_id)
        return None if node is None else self._by_root.get(node.root)

    def open_gate(self, gate_id: str) -> ev.Gate | None:
        return self._machine.open.gates.get(gate_id)

    def has_closed(self, gate_id: str) -> bool:
        return gate_id in self._machine.answers

    def shown(self) -> list[Exchange]:
        return sorted((e for e in self.exchanges if e.is_shown), key=lambda e: e.position)

    def apply(self, delivery: Delivery) -> None:
        event, seq = shortened(delivery)
        self.last_seq = seq or self.last_seq
        for change in self._machine.apply(Delivery(event, seq)):
            if isinstance(change, turns.Retracted):
                self._retract(change.event)
            elif change.node is not None:
                self._change(self._exchange(change.node, event), change, event)
        if isinstance(event, (ev.TurnStarted, ev.StepDone)):
            self._add_messages(event)
        elif isinstance(event, ev.MessagesRetracted):
            for withdrawn in filter(None, map(self._by_queued.get, event.event_ids)):
                withdrawn.event_ids, withdrawn.was_retracted = {}, True
        elif event.turn_id is not None and (exchange := self.exchange_of(event.turn_id)):
            if is_applications(event) and seq is not None:
                body = event_body(event)
                part = Data(at=event.created_at, name=event.type, id=event.event_id, data=body)
                exchange.reply.set_data(part)
            elif isinstance(event, ev.DraftDiscarded) and event.turn_id == exchange.node.turn.id:
                exchange.repeats_to_come = max(exchange.repeats_to_come - 1, 0)

    def _exchange(self, node: TurnNode, event: Event) -> Exchange:
        root = node.root
        if (exchange := self._by_root.get(root)) is None:
            earlier = earlier_attempt(self._machine, root)
            if root.queued is not None and root.queued.retry_of is not None:
                earlier = self._machine.node(root.queued.retry_of)
            if (exchange := self._by_root.get(earlier) if earlier else None) is None:
                return self._begin(root, root.turn.id or event.event_id)
            exchange.node, exchange.repeats_to_come = root, exchange.streamed_steps
            self._by_root[root] = exchange
        return exchange

    def _begin(self, root: TurnNode, exchange_id: str) -> Exchange:
        seq = self.last_seq
        exchange = self._by_root[root] = Exchange(exchange_id, seq, root, seq, seq)
        self.exchanges.append(exchange)
        return exchange

    def _change(self, exchange: Exchange, change: turns.Change, event: Event) -> None:
        reply, at = exchange.reply, event.created_at
        own = change.node is not None and change.node.parent is None
        match change:
            case turns.TextAdded() if own and not exchange.repeats_to_come:
                reply.add_token(change.delta)
            case turns.DraftEnded() if own:
                reply.end_draft(change.key[2])
            case turns.TurnChanged() if own:
                self._turn_changed(exchange, event)
            case turns.TurnChanged():
                self._subagent(reply, change.node, at, status=change.node.turn.status)
            case turns.GateChanged(answer=None):
                exchange.repeats_to_come = 0
                reply.open_gate(change.gate, change.call, at)
            case turns.GateChanged(answer=ev.GateResolved() as answer):
                reply.close_gate(answer)
                exchange.revision = self.last_seq
                if answer.action is not None:
                    exchange.said_at = self.last_seq
            case turns.CallChanged() if not isinstance(event, ev.StepDone):
                exchange.repeats_to_come *= change.trigger != "started"
                # A gate's own change follows, and makes the part.
                gated = isinstance(event, (ev.GateOpened, ev.GateResolved))
                show = own and change.call.is_listed and not gated
                self._home_of(change.call, reply).update_call(change.call, at, show=show)

    def _turn_changed(self, exchange: Exchange, event: Event) -> None:
        if isinstance(event, (ev.TurnQueued, ev.TurnStarted)):
            exchange.revision = exchange.said_at = self.last_seq
        if isinstance(event, ev.TurnQueued) and exchange.first_seq == self.last_seq:
            self._enqueue(exchange, event)
        elif exchange.is_queued:
            exchange.is_queued = False
            exchange.first_seq = exchange.revision = self.last_seq
            if isinstance(event, ev.TurnStarted):
                del self._by_queued[exchange.event_ids.popitem()[0]]
                exchange.prompts = []
        elif isinstance(event, ev.TurnResumed):
            exchange.repeats_to_come = exchange.streamed_steps
        exchange.end = event if isinstance(event, ev.TURN_ENDS) else None
        if exchange.end is not None:
            exchange.reply.stop_expecting_results()

    def _enqueue(self, exchange: Exchange, event: ev.TurnQueued) -> None:
        exchange.is_queued, exchange.event_ids[event.event_id] = True, None
        self._by_queued[event.event_id] = exchange
        if event.message is not None:
            contents = Contents(event, self.last_seq, self._links)
            exchange.prompts.append(contents.prompt(VERSION.sub("", exchange.id), 0))

    def _subagent(self, reply: Reply, node: TurnNode, at: datetime, **changes: str) -> None:
        loop = self._machine.loops.get(node.turn.loop_id or "")
        first = {"name": loop and loop.name, "toolCallId": loop and loop.tool_call_id, "text": ""}
        data = (reply.data_of("subagent", node.turn.id) or first) | changes
        reply.set_data(Data(at=at, name="subagent", id=node.turn.id, data=data))

    def _retract(self, event: Event) -> None:
        event_id = event.event_id
        exchange, added = self._by_event.pop(event_id)
        del exchange.event_ids[event_id]
        exchange.was_retracted |= exchange.node.turn.id is None or type(event) is ev.TurnStarted
        exchange.prompts = [prompt for prompt in exchange.prompts if prompt.event_id != event_id]
        exchange.reply.retract(event_id)
        for call in (call for message in added for _, call in message.blocks if call):
            self._home_of(call, exchange.reply).retract_from(call)

    def _add_messages(self, event: ev.TurnStarted | ev.StepDone) -> None:
        node, added = self._machine.node(event.turn_id), self._machine.added_by(event)
        assert node is not None
        exchange, own = self._exchange(node, event), node.parent is None
        asks = any(message.message.role == "user" for message in added)
        if node.turn.id is None and asks and exchange.first_seq != self.last_seq:
            exchange = self._begin(node, event.event_id)
        exchange.event_ids[event.event_id] = None
        self._by_event[event.event_id] = exchange, added
        contents = Contents(event, self.last_seq, self._links)
        if isinstance(event, ev.StepDone):
            self._add_step(exchange, node, event, contents)
        elif own and event.message is not None and exchange.first_seq == self.last_seq:
            exchange.prompts.append(contents.prompt(VERSION.sub("", exchange.id), 0))

    def _add_step(
        self, exchange: Exchange, node: TurnNode, step: ev.StepDone, contents: Contents
    ) -> None:
        reply, own = exchange.reply, node.parent is None
        if own:
            exchange.repeats_to_come = 0
            exchange.streamed_steps += _may_stream_again(step)
            contents.add_streamed_text(reply)
        for number, (_, message, blocks) in enumerate(self._machine.added_by(step)):
            speaks = own and message.role == "assistant"
            if own and message.role == "user" and (prompt := contents.prompt(None, number)).parts:
                exchange.prompts.append(prompt)
            elif message.role == "assistant" and message.text and not own:
                self._subagent(reply, node, step.created_at, text=message.text)
            for place, (block, call) in enumerate(blocks):
                if call is None:
                    if speaks:
                        contents.add_block(reply, number, place)
                    continue
                home, is_result = self._home_of(call, reply), type(block) is ToolResultBlock
                if is_result:
                    home.note_result(call, contents.result(number, place))
                # Outside a turn, nothing more may ever happen to a call.
                show = own and (is_result or node.turn.id is None)
                home.update_call(call, step.created_at, show=show)
            if speaks:
                contents.add_extras(reply, number)

    def _home_of(self, call: CallNode, reply: Reply) -> Reply:
        """A result may come in a later turn than its call."""
        return self._homes.setdefault(call, reply)


def _may_stream_again(step: ev.StepDone) -> bool:
    if step.key is None or (step.streamed and step.streamed.model_call):
        return False
    return any(message.role == "assistant" and message.text for message in step.messages)


def is_applications(event: Event) -> bool:
    """The tag of an application's event has a dot, and no built-in one does."""
    return "." in event.type
