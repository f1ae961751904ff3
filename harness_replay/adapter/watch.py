"""The streams behind `Harness.watch`."""

from harness_replay import _tasks
from harness_replay.adapter.stream import (
    EventStream,
    ReplayOpener,
    end_stream,
    is_repairing,
    place_of,
)
from harness_replay.errors import HarnessError
from harness_replay.events.types import Gate
from harness_replay.live.feed import Feed
from harness_replay.live.hub import EventFilter, Subscription
from harness_replay.live.router import Router


class Watches:
    """A stream joins its session's feed when it first subscribes: an unused one costs nothing."""

    def __init__(self, router: Router, opener: ReplayOpener) -> None:
        self._router = router
        self._opener = opener
        self._host = _tasks.Host()
        self._feeds: dict[EventStream, Feed] = {}
        self._refusal: HarnessError | None = None

    def watch(
        self, session_id: str, after: int | None, event_filter: EventFilter | None
    ) -> EventStream:
        return EventStream(session_id, self, self._host, self._opener, after, event_filter)

    async def subscribe(self, stream: EventStream) -> Subscription:
        if self._refusal is not None:
            raise self._refusal
        session_id, position = place_of(stream)
        if stream not in self._feeds:
            self._feeds[stream] = self._router.join_feed(session_id)
        feed = self._feeds[stream]
        await feed.wait_until_loaded()
        # The reader may have its position from another process, which saw further than we have.
        if position is not None and position > feed.hub.tip:
            await self._router.finish_write(session_id)
        if position is None or position > feed.hub.tip:
            await feed.refresh()
        return feed.hub.subscribe()

    def open_gates(self, stream: EventStream) -> list[Gate]:
        """Those of a subscribed stream's session, which its feed has at hand."""
        feed = self._feeds.get(stream)
        return list(feed.state.gates.values()) if feed else []

    def release(self, stream: EventStream) -> None:
        if feed := self._feeds.pop(stream, None):
            self._router.leave_feed(place_of(stream)[0], feed)

    async def aclose(self, error: HarnessError) -> None:
        """Readers get what is queued for them and then the error, never a clean end."""
        self._refusal = error
        for stream in list(self._feeds):
            if is_repairing(stream):
                end_stream(stream, error)
        await self._router.aclose(error)
        await self._host.join()
