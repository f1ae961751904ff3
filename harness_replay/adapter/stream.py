"""A live stream that repairs its own gaps.

While it keeps up, the reader takes deliveries straight from its subscription. Only a repair runs
in the owner's task group, where a reader's timeout cannot cut it short.
"""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Protocol, Self

import anyio
import anyio.lowlevel

from harness_replay import _tasks
from harness_replay._ids import check_type
from harness_replay._tasks import log
from harness_replay.adapter.repair import Repair
from harness_replay.errors import HarnessError, ReplayReadError, transient_error
from harness_replay.events.base import Delivery
from harness_replay.events.transcript import Transcript
from harness_replay.journal.cursor import EventCursor, take_slice
from harness_replay.journal.requests import ReplayRequest, StoreReplayRequest
from harness_replay.live.hub import (
    ITEMS_PER_CHECKPOINT,
    EventFilter,
    Subscription,
    is_lost,
    loss_error,
    origin_of,
    passes,
    take_queued,
    unsubscribe,
)


class _Cursor(Protocol):
    async def __anext__(self) -> Delivery: ...

    async def aclose(self) -> None: ...


class _Replayer(Protocol):
    async def open(self, request: ReplayRequest, /) -> _Cursor: ...


class ReplayOpener(Protocol):
    """Where an adapter reads what it missed. `Store` is one."""

    def open_event_replayer(self, session_id: str, request: StoreReplayRequest, /) -> _Replayer:
        """A replayer of the session's public events, from which a gap is filled."""


class Source(Protocol):
    """A stream's owner, as the stream sees it."""

    async def subscribe(self, stream: "EventStream") -> Subscription: ...

    def release(self, stream: "EventStream") -> None: ...


class Fold:
    """An adapter's transcript, which all its streams feed."""

    def __init__(self) -> None:
        self.transcript = Transcript()
        self.latest: Delivery | None = None

    def add(self, delivery: Delivery, position: int) -> None:
        self.latest = delivery
        # A slower stream's tokens may belong to a step that a faster one has finished.
        if position >= self.transcript.last_seq:
            self.transcript.apply(delivery)


async def replay_gap(
    opener: ReplayOpener,
    session_id: str,
    repair: Repair,
    take: Callable[[list[Delivery]], Awaitable[None]],
) -> None:
    """Read from the position to the head, handing `take` a part at a time."""
    try:
        request = StoreReplayRequest(from_seq=repair.position + 1)
        replayer = opener.open_event_replayer(session_id, request)
        cursor = await replayer.open(ReplayRequest(session_id=session_id))
        try:
            while repair.replaying:
                part = []
                try:
                    for event, seq in await _next_part(cursor):
                        if repair.replaying and repair.read(seq):
                            part.append(Delivery(event, seq))
                except StopAsyncIteration:
                    repair.read(None)
                finally:
                    if part:
                        await take(part)
        finally:
            with anyio.CancelScope(shield=True):
                await cursor.aclose()
    except HarnessError:
        raise
    except Exception as error:
        raise ReplayReadError(
            f"the opener failed to replay session {session_id!r}: {error!r}",
            session_id=session_id,
            seq=repair.position + 1,
        ) from error


async def _next_part(cursor: _Cursor) -> list[Delivery]:
    part = await take_slice(cursor) if type(cursor) is EventCursor else None
    return part or [await anext(cursor)]


class EventStream:
    """Each durable event once and in order, with ephemeral ones between, or a typed error.

    Use it with `async with`. It can be made, read and closed in different tasks.
    """

    def __init__(
        self,
        session_id: str,
        source: Source,
        host: _tasks.Host,
        opener: ReplayOpener | None,
        position: int | None,
        event_filter: EventFilter | None,
        fold: Fold | None = None,
    ) -> None:
        self._session_id = session_id
        self._source = source
        self._host = host
        self._opener = opener
        self._from_tip = position is None
        self._repair = Repair(session_id, position or 0)
        check_type(event_filter, EventFilter, "a filter")
        self._filter = event_filter
        self._fold = fold
        self._subscription: Subscription | None = None
        # Deliveries that are next in order. Those in `_ready` need no further step.
        self._ready: deque[Delivery] = deque()
        self._due: deque[Delivery] = deque()
        # Set from when a repair is asked for until its child has gone.
        self._child: anyio.CancelScope | None = None
        self._repaired = False
        self._changed = _tasks.Doorbell()
        self._error: HarnessError | None = None
        self._ended = False
        self._waiters = 0
        self._until_checkpoint = ITEMS_PER_CHECKPOINT

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delivery:
        """Cancelling this loses nothing."""
        if self._ready:
            return self._ready.popleft()
        while (delivery := self._take()) is None:
            bell = self._next_bell()
            self._until_checkpoint = ITEMS_PER_CHECKPOINT
            self._waiters += 1
            try:
                await (anyio.lowlevel.checkpoint() if bell is None else bell.wait())
            finally:
                self._waiters -= 1
        return delivery

    async def next_batch(self) -> list[Delivery]:
        """The next delivery and those that are ready behind it. Empty only at the end.

        For a consumer that pays for each send. Cancelling this loses nothing.
        """
        try:
            batch = [await self.__anext__()]
        except StopAsyncIteration:
            return []
        while True:
            batch += self._ready
            self._ready.clear()
            if (delivery := self._take()) is None:
                return batch
            batch.append(delivery)

    async def __aenter__(self) -> Self:
        """Subscribe. Errors come from iterating. If cancelled, the stream is closed."""
        try:
            if self._subscription is None:
                self._start_repair()
            while self._subscription is None and self._child is not None:
                await self._changed.wait()
        except BaseException:
            self._end(None)
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Safe to repeat. The stream is closed even if this is cancelled."""
        self._end(None)
        while self._child is not None:
            await self._changed.wait()

    def _end(self, error: HarnessError | None) -> None:
        """Stop at once. From now on the reader gets this error, or the end."""
        self._error = error
        if self._ended:
            return
        self._ended = True
        self._ready.clear()
        self._due.clear()
        if self._child is not None:
            self._child.cancel()
        if self._subscription is not None:
            unsubscribe(self._subscription)
            if self._waiters:
                origin_of(self._subscription).hub.bell.ring()
        self._changed.ring()
        self._source.release(self)

    def _take(self) -> Delivery | None:
        """The next delivery, if one is ready and other tasks have had their turn."""
        if self._ready:
            return self._ready.popleft()
        while self._until_checkpoint > 0:
            if self._due:
                delivery = self._take_due()
                if self._filter is None or passes(self._filter, delivery):
                    return delivery
                continue
            if self._subscription is None or self._child is not None:
                return None
            if (item := take_queued(self._subscription)) is None:
                return None
            if (unseen := self._repair.live(item)) is None:
                self._start_repair()
            elif (
                self._filter is None
                and unseen
                and (self._fold is None or self._fold.latest is unseen[-1])
            ):
                self._until_checkpoint -= len(unseen)
                self._ready.extend(unseen)
                return self._ready.popleft()
            else:
                self._due.extend(unseen)
        return None

    def _take_due(self) -> Delivery:
        self._until_checkpoint -= 1
        delivery = self._due.popleft()
        if self._child is not None and not self._due:
            self._changed.ring()
        if self._fold is not None:
            self._fold.add(delivery, self._repair.position)
        return delivery

    def _next_bell(self) -> _tasks.Doorbell | None:
        """Nothing is ready: raise what comes next, or say what to wait for. None is a yield."""
        if self._until_checkpoint <= 0:
            return None
        if self._child is not None and not self._ended:
            return self._changed
        subscription = self._subscription
        if self._error is None and not self._ended:
            if subscription is None or is_lost(subscription):
                self._start_repair()
                return self._changed
            hub = origin_of(subscription).hub
            if not hub.closed:
                return hub.bell
            self._end(hub.error)
        if self._error is not None:
            raise self._error.with_traceback(None)
        raise StopAsyncIteration

    def _start_repair(self) -> None:
        if self._child is not None or self._ended or self._error is not None:
            return
        if self._subscription is not None:
            log.info(
                "session %r: a reader fell behind at seq %d and is repairing the gap",
                self._session_id,
                self._repair.position,
            )
            unsubscribe(self._subscription)
            self._subscription = None
        self._child = anyio.CancelScope()
        self._repaired = False
        self._host.start_soon(self._run_repair, self._repair_ended)

    async def _run_repair(self) -> None:
        try:
            with self._child or anyio.CancelScope():
                if not self._ended:
                    await self._subscribe_then_replay()
                    self._repaired = True
        except HarnessError as error:
            self._fail(error)

    def _repair_ended(self) -> None:
        if not self._repaired and self._error is None:
            problem = f"the replay of session {self._session_id!r} was cancelled"
            self._fail(transient_error(problem, self._session_id))
        self._child = None
        self._changed.ring()

    def _fail(self, error: HarnessError) -> None:
        """The error waits behind the events that were read before it."""
        if not self._ended:
            self._error = error
            if self._subscription is not None:
                unsubscribe(self._subscription)

    async def _subscribe_then_replay(self) -> None:
        subscription = await self._source.subscribe(self)
        if self._ended:
            unsubscribe(subscription)
            return
        self._subscription = subscription
        self._changed.ring()
        hub, head, tip = origin_of(subscription)
        if self._from_tip:
            self._from_tip, self._repair.position = False, head
        if hub.error is not None and self._repair.position > tip:
            raise hub.error
        self._repair.subscribed(head, tip)
        if self._repair.replaying:
            if self._opener is None:
                raise loss_error(self._session_id)
            await replay_gap(self._opener, self._session_id, self._repair, self._hand_over)

    async def _hand_over(self, part: list[Delivery]) -> None:
        if self._ended:
            return
        self._due.extend(self._repair.forward(part))
        self._changed.ring()
        while self._due and self._repair.replaying:
            await self._changed.wait()


# What a stream's owner needs of it, and a user does not.


def place_of(stream: EventStream) -> tuple[str, int | None]:
    """Its session, and the last seq that it has forwarded. None means wherever the tip is."""
    return stream._session_id, None if stream._from_tip else stream._repair.position  # noqa: SLF001


def is_repairing(stream: EventStream) -> bool:
    return stream._child is not None  # noqa: SLF001


def end_stream(stream: EventStream, error: HarnessError | None) -> None:
    stream._end(error)  # noqa: SLF001
