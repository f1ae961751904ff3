"""Fan-out to live readers. Publishing is a plain function, so it never waits and never mixes."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import anyio.lowlevel
import msgspec

from harness_replay._ids import Id, check_type, id_text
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


def passes(event_filter: EventFilter | None, delivery: Delivery) -> bool:
    if event_filter is None:
        return True
    loops = event_filter.ephemeral_loops if delivery.seq is None else event_filter.loops
    return loops is None or delivery.event.loop_id is None or delivery.event.loop_id in loops


def _narrow(event_filter: EventFilter, item: "Queued") -> "Queued":
    passing = [delivery for delivery in item.deliveries if passes(event_filter, delivery)]
    return Queued(passing, item.after, item.size * len(passing) // len(item.deliveries))


def _loop_set(loops: Iterable[Id] | None) -> frozenset[str] | None:
    if isinstance(loops, str):
        raise TypeError(f"a filter takes a collection of loop ids, such as [{loops!r}]")
    return None if loops is None else frozenset(map(id_text, loops))


class Queued(msgspec.Struct):
    """What the hub queues: a run of durable events, or of like ephemeral ones.

    All subscribers share the one object, so a burst costs each of them one step.
    """

    deliveries: list[Delivery]
    # The public seq before it. Private records are in no such chain, so they never look like holes.
    after: int
    size: int
    # Set for tokens alone, with the characters of that draft before and after them.
    draft: DraftKey | None = None
    start: int = 0
    end: int = 0

    @property
    def is_durable(self) -> bool:
        return self.deliveries[0].seq is not None


def _weigh(items: Iterable[Queued]) -> tuple[int, int]:
    """Their number of events, and of bytes."""
    events = size = 0
    for item in items:
        events, size = events + len(item.deliveries), size + item.size
    return events, size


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
        # Ephemeral events that are not queued yet. They are, as soon as anyone could tell.
        self._run: Queued | None = None
        self._run_events = min(limits.subscriber_events // 4, ITEMS_PER_CHECKPOINT)
        self._run_bytes = limits.subscriber_bytes // 16

    def subscribe(self, event_filter: EventFilter | None = None) -> "Subscription":
        self._end_run()
        subscription = Subscription(self, event_filter)
        if not self.closed:
            self._subscriptions[subscription] = None
        return subscription

    def publish(self, records: Sequence[Committed]) -> None:
        """Hand on records that are durable already."""
        self._end_run()
        items: list[Queued] = []
        for committed in records:
            record, seq = committed.record, committed.seq
            if isinstance(record, EventRecord) and record.event.visibility == "public":
                if self._subscriptions:
                    if not (items and self._has_room(items[-1], committed.size)):
                        items.append(Queued([], self.head, 0))
                    items[-1].deliveries.append(Delivery(record.event, seq))
                    items[-1].size += committed.size
                self.head = seq
                if self._drafts:
                    self._end_drafts(record.event)
        self.tip = records[-1].seq
        if items:
            events, size = _weigh(items)
            for lost in [
                s for s in self._subscriptions if not s._offer_durable(items, events, size)
            ]:
                del self._subscriptions[lost]
            self.bell.ring()

    def emit(self, event: Event, size: int) -> None:
        """Hand on an ephemeral event. A token must continue its draft: see `draft_chars`."""
        key, start, end = None, 0, 0
        if isinstance(event, TokenDelta):
            key, start, end = draft_key(event), event.offset, event.offset + len(event.text)
            if key not in self._drafts:
                self._drafts[key] = event, Draft(self.limits.draft_chars)
            self._drafts[key][1].add(event.text)
        else:
            self._end_drafts(event)
        if not self._subscriptions:
            return
        run = self._run
        if run is not None and self._continues(run, event, key, size):
            run.deliveries.append(Delivery(event, None))
            run.size, run.end = run.size + size, end
        else:
            self._end_run()
            self._run = Queued([Delivery(event, None)], self.head, size, key, start, end)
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
            self._end_run()
            self.closed, self.error = True, error
            self._subscriptions.clear()
            self._drafts.clear()
            self.bell.ring()

    def _continues(self, run: Queued, event: Event, key: DraftKey | None, size: int) -> bool:
        first = run.deliveries[0].event
        alike = (run.draft, type(first), first.loop_id) == (key, type(event), event.loop_id)
        return alike and self._has_room(run, size)

    def _has_room(self, run: Queued, size: int) -> bool:
        return len(run.deliveries) < self._run_events and run.size + size <= self._run_bytes

    def _end_run(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            for subscription in self._subscriptions:
                subscription._offer_ephemeral(run)

    def _end_drafts(self, event: Event) -> None:
        if isinstance(event, ENDS_DRAFTS):
            for key in [key for key in self._drafts if ends_draft(event, key)]:
                del self._drafts[key]


class Origin(NamedTuple):
    """A subscription's hub, with its head and tip when the subscription began."""

    hub: Hub
    head: int
    tip: int


class Subscription:
    """Live deliveries, with no repair: a reader that falls too far behind is cut off.

    After dropping tokens it gives the whole draft again, as a `TokenDelta` with `offset` 0.
    """

    def __init__(self, hub: Hub, event_filter: EventFilter | None) -> None:
        self._hub = hub
        check_type(event_filter, EventFilter, "a filter")
        self._filter = event_filter
        self._max_events = hub.limits.subscriber_events
        self._max_bytes = hub.limits.subscriber_bytes
        self._origin = Origin(hub, hub.head, hub.tip)
        self._queue: deque[Queued] = deque()
        self._events = self._bytes = 0
        self._ready: deque[Delivery] = deque()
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
        if self._ready:
            return self._ready.popleft()
        if self._until_checkpoint <= 0:
            self._until_checkpoint = ITEMS_PER_CHECKPOINT
            await anyio.lowlevel.checkpoint()
        while not self._ready:
            if (item := self._take()) is not None:
                self._ready.extend(item.deliveries)
                self._until_checkpoint -= len(item.deliveries)
                break
            if self._closed:
                raise StopAsyncIteration
            if self._lost:
                raise loss_error(self._hub.session_id)
            if self._hub.error is not None:
                raise self._hub.error.with_traceback(None)
            if self._hub.closed:
                raise StopAsyncIteration
            await self._hub.bell.wait()
        return self._ready.popleft()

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
        self._ready.clear()
        self._hub._subscriptions.pop(self, None)

    def _take(self) -> Queued | None:
        queue = self._queue
        if not queue:
            if self._hub._run is not None:
                self._hub._end_run()
            if not queue and self._missed_tokens and not self._lost:
                self._queue_drafts()
            if not queue:
                return None
        item = queue.popleft()
        self._events -= len(item.deliveries)
        self._bytes -= item.size
        return item

    def _queue_drafts(self) -> None:
        self._missed_tokens = False
        for draft in self._hub.drafts():
            delivery, chars = Delivery(draft, None), len(draft.text)
            if passes(self._filter, delivery):
                self._queue.append(
                    Queued([delivery], self._hub.head, chars, draft_key(draft), 0, chars)
                )
                self._events += 1
                self._bytes += chars
                self._holds_ephemeral = True

    def _offer_ephemeral(self, item: Queued) -> None:
        if self._filter is not None and not passes(self._filter, item.deliveries[0]):
            return
        events, size = self._events + len(item.deliveries), self._bytes + item.size
        if self._queue and (size > self._max_bytes or events > self._max_events):
            self._missed_tokens = True
        elif not (self._missed_tokens and item.draft):  # Such tokens would follow a hole.
            self._queue.append(item)
            self._events, self._bytes, self._holds_ephemeral = events, size, True

    def _offer_durable(self, items: list[Queued], events: int, size: int) -> bool:
        """False if this subscriber is lost."""
        if self._filter is not None:
            narrowed = (_narrow(self._filter, item) for item in items)
            items = [item for item in narrowed if item.deliveries]
            events, size = _weigh(items)
        if self._holds_ephemeral and not self._has_room(events, size):
            self._queue = deque(item for item in self._queue if item.is_durable)
            self._events, self._bytes = _weigh(self._queue)
            self._holds_ephemeral, self._missed_tokens = False, True
        if self._queue and not self._has_room(events, size):
            self._lost = True
            return False
        self._queue.extend(items)
        self._events += events
        self._bytes += size
        return True

    def _has_room(self, events: int, size: int) -> bool:
        if not self._queue or not events:
            return True
        return self._events + events <= self._max_events and self._bytes + size <= self._max_bytes


# What a repairing stream needs of a subscription, and a user does not.


def origin_of(subscription: Subscription) -> Origin:
    return subscription._origin


def take_queued(subscription: Subscription) -> Queued | None:
    return subscription._take()


def is_lost(subscription: Subscription) -> bool:
    return subscription._lost


def unsubscribe(subscription: Subscription) -> None:
    """Close it without waking the hub's readers."""
    subscription._close()


def loss_error(session_id: str) -> SubscriptionLossError:
    return SubscriptionLossError(
        f"this reader of session {session_id!r} fell behind and missed durable events; "
        "harness.watch() and Adapter.restore() repair such gaps from the journal",
        session_id=session_id,
    )
