"""Fan-out to live readers. Publishing is a plain function, so it never waits and never mixes."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Self

import anyio.lowlevel
import msgspec

from harness_replay._ids import Id, id_text
from harness_replay._tasks import Doorbell
from harness_replay.errors import HarnessError, SubscriptionLossError
from harness_replay.events.base import Delivery, Event
from harness_replay.events.drafts import ENDS_DRAFTS, Draft, DraftKey, draft_key, ends_draft
from harness_replay.events.types import TokenDelta
from harness_replay.journal.records import EventRecord
from harness_replay.journal.writer import Committed
from harness_replay.limits import Limits

# A reader with a full buffer lets other tasks run this often.
ITEMS_PER_CHECKPOINT = 256


class EventFilter:
    """Picks loops, separately for durable and ephemeral events. None means every loop.

    Session-scoped events always pass.
    """

    __slots__ = ("ephemeral_loops", "loops")

    def __init__(
        self, loops: Iterable[Id] | None = None, ephemeral_loops: Iterable[Id] | None = None
    ) -> None:
        self.loops = _loop_set(loops)
        self.ephemeral_loops = _loop_set(ephemeral_loops)

    def _passes(self, delivery: Delivery) -> bool:
        loops = self.ephemeral_loops if delivery.seq is None else self.loops
        return loops is None or delivery.event.loop_id is None or delivery.event.loop_id in loops


def _loop_set(loops: Iterable[Id] | None) -> frozenset[str] | None:
    if isinstance(loops, str):
        raise TypeError(f"a filter takes a collection of loop ids, such as [{loops!r}]")
    return None if loops is None else frozenset(map(id_text, loops))


class Item(msgspec.Struct):
    """A delivery as the hub queues it. All subscribers share the one object."""

    delivery: Delivery
    # The public seq before it. Private records are in no such chain, so they never look like holes.
    after: int
    size: int
    # Set for tokens alone.
    draft: DraftKey | None = None


class Hub:
    def __init__(self, session_id: str, limits: Limits, *, head: int = 0, tip: int = 0) -> None:
        self.session_id = session_id
        self.limits = limits
        # The last public seq, and the last seq of any kind.
        self.head = head
        self.tip = tip
        self.bell = Doorbell()
        self.closed = False
        self.error: HarnessError | None = None
        self._subscriptions: dict[Subscription, None] = {}
        self._drafts: dict[DraftKey, tuple[TokenDelta, Draft]] = {}

    def subscribe(self, event_filter: EventFilter | None = None) -> "Subscription":
        subscription = Subscription(self, event_filter)
        if not self.closed:
            self._subscriptions[subscription] = None
        return subscription

    def publish(self, records: Sequence[Committed]) -> None:
        """Hand on records that are durable already."""
        items = []
        for record, seq, size in records:
            if isinstance(record, EventRecord) and record.event.visibility == "public":
                items.append(Item(Delivery(record.event, seq), self.head, size))
                self.head = seq
                if self._drafts:
                    self._end_drafts(record.event)
        self.tip = records[-1].seq
        if items and self._subscriptions:
            size = sum([item.size for item in items])
            for lost in [s for s in self._subscriptions if not s._offer_durable(items, size)]:
                del self._subscriptions[lost]
            self.bell.ring()

    def emit(self, event: Event, size: int) -> None:
        """Hand on an ephemeral event. A token must continue its draft: see `draft_chars`."""
        key = None
        if isinstance(event, TokenDelta):
            key = draft_key(event)
            if key not in self._drafts:
                self._drafts[key] = event, Draft(self.limits.draft_chars)
            self._drafts[key][1].add(event.text)
        else:
            self._end_drafts(event)
        item = Item(Delivery(event, None), self.head, size, key)
        for subscription in self._subscriptions:
            subscription._offer_ephemeral(item)
        self.bell.ring()

    def draft_chars(self, delta: TokenDelta) -> int:
        found = self._drafts.get(draft_key(delta))
        return found[1].chars if found else 0

    def drafts(self) -> list[TokenDelta]:
        """The text so far of each open step, as one token at offset 0."""
        replace = msgspec.structs.replace
        return [replace(first, text=draft.text) for first, draft in self._drafts.values()]

    def close(self, error: HarnessError | None = None) -> None:
        """Subscribers get what is queued, and then the end or this error."""
        if not self.closed:
            self.closed, self.error = True, error
            self._subscriptions.clear()
            self._drafts.clear()
            self.bell.ring()

    def _end_drafts(self, event: Event) -> None:
        if isinstance(event, ENDS_DRAFTS):
            for key in [key for key in self._drafts if ends_draft(event, key)]:
                del self._drafts[key]


class Subscription:
    """Live deliveries, with no repair: a reader that falls too far behind is cut off.

    After dropping tokens it gives the whole draft again, as a `TokenDelta` with `offset` 0.
    """

    def __init__(self, hub: Hub, event_filter: EventFilter | None) -> None:
        self._hub = hub
        self._filter = event_filter
        self._max_events = hub.limits.subscriber_events
        self._max_bytes = hub.limits.subscriber_bytes
        self._head = hub.head
        self._tip = hub.tip
        self._queue: deque[Item] = deque()
        self._bytes = 0
        self._holds_ephemeral = False
        self._missed_tokens = False
        self._lost = False
        self._closed = False
        self._until_checkpoint = ITEMS_PER_CHECKPOINT
        self._queue_drafts()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delivery:
        """Cancelling this loses nothing."""
        self._until_checkpoint -= 1
        if self._until_checkpoint <= 0:
            self._until_checkpoint = ITEMS_PER_CHECKPOINT
            await anyio.lowlevel.checkpoint()
        while (item := self._take()) is None:
            if self._closed:
                raise StopAsyncIteration
            if self._lost:
                raise loss_error(self._hub.session_id)
            if self._hub.error is not None:
                raise self._hub.error.with_traceback(None)
            if self._hub.closed:
                raise StopAsyncIteration
            await self._hub.bell.wait()
        return item.delivery

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Safe to repeat, and never waits."""
        self._close()
        self._hub.bell.ring()

    def _close(self) -> None:
        self._closed, self._missed_tokens = True, False
        self._queue.clear()
        self._hub._subscriptions.pop(self, None)

    def _take(self) -> Item | None:
        if not self._queue:
            if not self._missed_tokens or self._lost:
                return None
            self._queue_drafts()
            if not self._queue:
                return None
        item = self._queue.popleft()
        self._bytes -= item.size
        return item

    def _queue_drafts(self) -> None:
        self._missed_tokens = False
        for draft in self._hub.drafts():
            item = Item(Delivery(draft, None), self._hub.head, len(draft.text), draft_key(draft))
            if self._filter is None or self._filter._passes(item.delivery):
                self._queue.append(item)
                self._bytes += item.size
                self._holds_ephemeral = True

    def _offer_ephemeral(self, item: Item) -> None:
        if self._filter is not None and not self._filter._passes(item.delivery):
            return
        queue, size = self._queue, self._bytes + item.size
        if queue and (size > self._max_bytes or len(queue) >= self._max_events):
            self._missed_tokens = True
        elif not (self._missed_tokens and item.draft):  # Such a token would follow a hole.
            queue.append(item)
            self._bytes = size
            self._holds_ephemeral = True

    def _offer_durable(self, items: list[Item], size: int) -> bool:
        """False if this subscriber is lost."""
        if self._filter is not None:
            items = [item for item in items if self._filter._passes(item.delivery)]
            size = sum(item.size for item in items)
        if self._holds_ephemeral and not self._has_room(len(items), size):
            self._queue = deque(item for item in self._queue if item.delivery.seq is not None)
            self._bytes = sum(item.size for item in self._queue)
            self._holds_ephemeral, self._missed_tokens = False, True
        if not self._has_room(len(items), size):
            self._lost = True
            return False
        self._queue.extend(items)
        self._bytes += size
        return True

    def _has_room(self, events: int, size: int) -> bool:
        if not self._queue or not events:
            return True
        return len(self._queue) + events <= self._max_events and (
            self._bytes + size <= self._max_bytes
        )


def loss_error(session_id: str) -> SubscriptionLossError:
    return SubscriptionLossError(
        f"this reader of session {session_id!r} fell behind and missed durable events; "
        "harness.watch() and Adapter.restore() repair such gaps from the journal",
        session_id=session_id,
    )
