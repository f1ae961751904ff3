"""What a model is sent. Plain turns and every integration follow these rules. No I/O.

A history is read backwards, until `Lookback` says that enough has been seen. `ModelHistory` then
folds those events forwards.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from harness_replay.errors import ReplayDecodeError
from harness_replay.events import types as ev
from harness_replay.events.base import Delivery, Event
from harness_replay.events.messages import (
    Block,
    Message,
    TextBlock,
    ThinkingBlock,
    ToolCallBlock,
    ToolResultBlock,
)
from harness_replay.events.open_turns import CHANGES_OPEN_TURNS
from harness_replay.events.ordering import earlier_attempt, result_for_model, with_results
from harness_replay.events.turns import MessageAdded, TurnMachine, TurnNode, messages_in

# The note that `Turn.compact` stores. Its topic and fields are part of the stored format.
COMPACTION_TOPIC = "history.compaction"

_NEEDED_TYPES = frozenset(cls.__name__ for cls in CHANGES_OPEN_TURNS) | {"StepDone"}

# For each turn that has retries or is one, all of them in order.
Attempts = dict[TurnNode, list[TurnNode]]


class Compaction(msgspec.Struct):
    key: str
    messages: list[Message]


class HistoryKind(msgspec.Struct, frozen=True):
    """Whose history it is. A framework's subclass says what its own notes mean."""

    loop_id: str | None
    # The topics of the framework's notes begin with one of these.
    prefixes: tuple[str, ...] = ()

    def needs(self, event_type: str, loop_id: str | None, topic: str | None) -> bool:
        if event_type == "MessagesRetracted":
            return True  # It may name the events of any loop.
        if loop_id != self.loop_id:
            return False
        if topic is None:
            return event_type in _NEEDED_TYPES
        return topic == COMPACTION_TOPIC or topic.startswith(self.prefixes)

    def compacts(self, event: Event) -> bool:
        """Whether the event takes the place of all that came before it."""
        return type(event) is ev.InternalNote and event.topic == COMPACTION_TOPIC

    def weight(self, event: Event) -> int:
        """How much the event counts towards a limit. It should err on the low side."""
        return sum(
            1 + sum(type(block) is ToolCallBlock for block in message.blocks)
            for message in messages_in(event)
            if message.role != "tool" and _says_something(message)
        )


def _says_something(message: Message) -> bool:
    return any(type(block) is not ThinkingBlock and not _blank(block) for block in message.blocks)


def _blank(block: Block) -> bool:
    return type(block) is TextBlock and not block.text.strip()


def _is_reply(event: Event) -> bool:
    return type(event) is ev.StepDone and any(
        message.role == "assistant" and _says_something(message) for message in event.messages
    )


def _reach(limit: int) -> int:
    """A window may move back by half its size, to begin with a user's message."""
    return limit + limit // 2


class Lookback:
    """Takes a loop's events, newest first, and says when the earlier ones no longer matter."""

    def __init__(self, kind: HistoryKind, limit: int | None) -> None:
        self._kind = kind
        self._lacking = float("inf") if limit is None else _reach(limit) + 1
        # Retracted events that lie further back. A compaction after one of them does not count.
        self._retracted: set[str] = set()
        # Turns that failed, in which no reply has been seen so far.
        self._unanswered: set[str | None] = set()
        # Earlier attempts of the retries that have been seen.
        self._retried: set[str] = set()
        self._passed_compaction = False

    def is_far_enough(self, event: Event) -> bool:
        if event.event_id in self._retracted:
            self._retracted.remove(event.event_id)
        elif _is_reply(event) or event.turn_id not in self._unanswered:
            self._unanswered.discard(event.turn_id)
            self._lacking -= self._kind.weight(event)
        if isinstance(event, ev.MessagesRetracted):
            self._retracted.update(event.event_ids)
        elif isinstance(event, ev.TurnFailed):
            self._unanswered.add(event.turn_id)
        elif isinstance(event, ev.TurnStarted):
            self._unanswered.discard(event.turn_id)
            self._retried.discard(event.turn_id or "")
            self._retried.update([event.retry_of] if event.retry_of else [])
        compacts = self._kind.compacts(event)
        self._passed_compaction |= compacts
        if self._unanswered or self._retried or (self._passed_compaction and self._retracted):
            return False
        between_turns = isinstance(event, ev.TurnStarted) or (
            event.turn_id is None and isinstance(event, ev.StepDone)
        )
        return compacts or (self._lacking <= 0 and between_turns)


class ModelHistory:
    """One loop's events, from a point that `Lookback` accepted or from the journal's start."""

    def __init__(self, kind: HistoryKind, deliveries: Sequence[Delivery]) -> None:
        self._kind = kind
        self._fold(deliveries)
        # A summary may hold what was retracted later, or the prompt that a provider refused.
        while self._compaction is not None and self._is_void(self._compaction):
            void = {found.seq for found in self._compactions if self._is_void(found)}
            deliveries = [delivery for delivery in deliveries if delivery.seq not in void]
            self._fold(deliveries)

    def extend(self, deliveries: Iterable[Delivery]) -> bool:
        """Take newer events. False if they call for another look back, which spoils this object."""
        for delivery in deliveries:
            event = delivery.event
            if isinstance(event, (ev.MessagesRetracted, ev.TurnFailed)) or (
                (isinstance(event, ev.TurnStarted) and event.retry_of) or self._kind.compacts(event)
            ):
                return False
            self._add(delivery)
        return True

    def entries(self) -> list[Delivery]:
        """The starts, steps and notes that count, in the order in which a model reads them.

        The first may be a compaction. A retry's start is left out where it repeats a prompt.
        """
        machine, attempts = self.machine, self._attempts()
        compacted_at = (self._compaction.seq or 0) if self._compaction else 0
        left_out = {
            attempt
            for node in self._failed
            if self._is_left_out(node, attempts)
            for attempt in attempts.get(node, [node])
        }
        entries = [
            (delivery, node)
            for delivery, node in self._entries
            if (delivery.seq or 0) > compacted_at and node not in left_out
            if type(delivery.event) is ev.InternalNote or machine.shows(delivery.event.event_id)
        ]
        if attempts:
            entries = [entry for entry in entries if not self._repeats_prompt(*entry, compacted_at)]
            # What earlier attempts stored moves up to the last one, past any turns in between.
            entries.sort(key=lambda entry: _place(entry[0], entry[1], attempts))
        first = [self._compaction] if self._compaction else []
        return first + [delivery for delivery, _ in entries]

    def entries_after(self, seq: int) -> list[Delivery]:
        """What `extend` has added to the entries since this seq. It never changes earlier ones."""
        start = bisect_right(self._entries, seq, key=lambda entry: entry[0].seq or 0)
        return [delivery for delivery, _ in self._entries[start:]]

    def messages(self, limit: int | None = None) -> list[Message]:
        if limit is None:
            sendable = (added for event, _ in self.entries() for added in self.sendable(event))
            return with_results(sendable, result_for_model)
        newest_first: list[Message] = []
        for event, _ in reversed(self.entries()):
            newest_first += reversed(with_results(self.sendable(event), result_for_model))
            if len(newest_first) > _reach(limit) and newest_first[-1].role == "user":
                break
        return last_messages(newest_first[::-1], limit)

    def sendable(self, event: Event) -> Iterator[MessageAdded]:
        """An entry's messages, less what providers refuse: blank text and cut-off thinking."""
        cut_off = type(event) is ev.StepDone and event.partial
        thinking: list[Block] = []
        for added in self.machine.added_by(event):
            message = added.message
            if message.role != "assistant":
                yield added
                continue
            blocks = thinking + [
                block
                for block in message.blocks
                if not (_blank(block) or (cut_off and type(block) is ThinkingBlock))
            ]
            # Thinking is sent only with what it led to, which a later message of the step may hold.
            thinking = blocks if all(type(block) is ThinkingBlock for block in blocks) else []
            if blocks and not thinking:
                yield added._replace(message=Message("assistant", blocks))

    def is_outdated(self, seq: int) -> bool:
        """Whether something that came before this seq was retracted after it."""
        return any(first < seq < last for first, last in self._retractions)

    @property
    def _compaction(self) -> Delivery | None:
        return self._compactions[-1] if self._compactions else None

    def _fold(self, deliveries: Sequence[Delivery]) -> None:
        self.machine = TurnMachine()
        self._entries: list[tuple[Delivery, TurnNode | None]] = []
        # The ids that retractions name.
        self.retracted: set[str] = set()
        self._compactions: list[Delivery] = []
        self._failed: list[TurnNode] = []
        self._retries: list[TurnNode] = []
        # The seqs of the events with messages, and for each retraction its own and their first.
        self._seqs: dict[str, int] = {}
        self._retractions: list[tuple[int, int]] = []
        for delivery in deliveries:
            self._add(delivery)

    def _add(self, delivery: Delivery) -> None:
        event, seq = delivery.event, delivery.seq or 0
        if self._kind.compacts(event):
            self._compactions.append(delivery)
            delivery = Delivery(_as_step(event, seq), seq)
        self.machine.apply(delivery)
        node = self.machine.node(event.turn_id) if event.turn_id else None
        if isinstance(event, (ev.TurnStarted, ev.StepDone, ev.InternalNote)):
            self._entries.append((delivery, node))
            self._seqs[event.event_id] = seq
        if isinstance(event, ev.MessagesRetracted):
            self.retracted.update(event.event_ids)
            seqs = [self._seqs[id_] for id_ in event.event_ids if id_ in self._seqs]
            self._retractions.append((min(seqs, default=seq), seq))
        elif node is not None and isinstance(event, ev.TurnFailed):
            self._failed.append(node)
        elif node is not None and isinstance(event, ev.TurnStarted) and event.retry_of:
            self._retries.append(node)

    def _is_void(self, compaction: Delivery) -> bool:
        turn_id = compaction.event.turn_id
        if self.is_outdated(compaction.seq or 0):
            return True
        node = self.machine.node(turn_id) if turn_id else None
        return node is not None and self._is_left_out(node, self._attempts())

    def _attempts(self) -> Attempts:
        groups: Attempts = {}
        for node in self._retries:
            if earlier := earlier_attempt(self.machine, node):
                groups[node] = groups.setdefault(earlier, [earlier])
                groups[node].append(node)
        return groups

    def _is_left_out(self, node: TurnNode, attempts: Attempts) -> bool:
        """It failed before the model replied, so its prompt may be what the provider refused."""
        own = attempts.get(node, [node])
        return own[-1].turn.status == "failed" and not any(
            _is_reply(event) and not _stands_for_compaction(event)
            for attempt in own
            for event in attempt.turn.events
        )

    def _repeats_prompt(self, delivery: Delivery, node: TurnNode | None, compacted_at: int) -> bool:
        if node is None or type(delivery.event) is not ev.TurnStarted:
            return False
        earlier = earlier_attempt(self.machine, node)
        if earlier is None or earlier.first_seq > compacted_at:
            return earlier is not None
        # The prompt is in the summary. That will do only if this turn itself made the summary.
        turn_id = self._compaction.event.turn_id if self._compaction else None
        compactor = self.machine.node(turn_id) if turn_id else None
        return compactor is not None and compactor.keys_of == node.keys_of


def _place(delivery: Delivery, node: TurnNode | None, attempts: Attempts) -> int:
    return max(delivery.seq or 0, attempts[node][-1].first_seq if node in attempts else 0)


def compacted_messages(event: Event, seq: int | None = None) -> list[Message]:
    """The messages of a note from `Turn.compact`. A framework's own compaction has none."""
    if not (isinstance(event, ev.InternalNote) and event.topic == COMPACTION_TOPIC):
        return []
    try:
        return msgspec.convert(event.data, Compaction).messages
    except msgspec.ValidationError as error:
        raise ReplayDecodeError(
            f"the compaction at seq {seq} of session {event.session_id!r} cannot be read: {error}",
            session_id=event.session_id,
            seq=seq,
        ) from error


def _as_step(compaction: Event, seq: int) -> ev.StepDone:
    """A compaction may keep a call whose result is still to come, so the machine must see it."""
    return ev.StepDone(
        event_id=compaction.event_id,
        loop_id=compaction.loop_id,
        turn_id=compaction.turn_id,
        step_id=compaction.event_id,
        visibility="internal",
        messages=compacted_messages(compaction, seq),
    )


def _stands_for_compaction(event: Event) -> bool:
    return event.visibility == "internal"


def last_messages(messages: list[Message], limit: int) -> list[Message]:
    return [messages[place] for place in window([message.role for message in messages], limit)]


def window(roles: Sequence[str], limit: int) -> list[int]:
    """The places of about the last `limit` messages, given the role of each.

    A window begins with a user's message, as providers demand: the nearest one or, in the middle
    of a long turn, that turn's prompt. It never parts a call from its result.
    """
    count, cut = len(roles), len(roles) - limit
    if cut <= 0:
        return list(range(count))
    nearby = range(max(cut - limit // 2, 0), min(cut + limit // 2 + 1, count))
    if starts := [place for place in nearby if roles[place] == "user"]:
        return list(range(min(starts, key=lambda place: (abs(place - cut), -place)), count))
    while cut and roles[cut] == "tool":
        cut -= 1
    prompts = (place for place in reversed(range(cut)) if roles[place] == "user")
    prompt = next(prompts, None)
    return [*([] if prompt is None else [prompt]), *range(cut, count)]


def copied(message: Message) -> Message:
    """A copy that its receiver may change."""
    return Message(message.role, [_copied_block(block) for block in message.blocks])


def _copied_block(block: Block) -> Block:
    if type(block) is ToolCallBlock:
        arguments = msgspec.json.decode(msgspec.json.encode(block.arguments))
        return ToolCallBlock(block.id, block.name, arguments)
    if type(block) is ToolResultBlock:
        return ToolResultBlock(block.tool_call_id, block.content[:], block.is_error)
    return block
