"""Connects one harness's writers and feeds with each other, the relay and a timer."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from harness_replay import _tasks
from harness_replay._tasks import log
from harness_replay.errors import HarnessError, StoreClosedError
from harness_replay.events.base import Event
from harness_replay.journal.state import SessionState
from harness_replay.journal.store import Journals
from harness_replay.journal.writer import Committed
from harness_replay.live import signals
from harness_replay.live.feed import Feed
from harness_replay.live.hub import Hub


class LocalWriter(Protocol):
    @property
    def hub(self) -> Hub: ...

    @property
    def state(self) -> SessionState: ...

    def check_inbox(self) -> None: ...

    async def finish_write(self) -> None: ...


class Router:
    """At each poll, `on_unheld` hears of every watched session whose lease is free.

    Its last argument says whether a request waits in that session's inbox.
    """

    def __init__(self, journals: Journals, on_unheld: Callable[[str, Feed, bool], None]) -> None:
        self._journals = journals
        self._relay = journals.reader.relay
        self._on_unheld = on_unheld
        self._writers: dict[str, LocalWriter] = {}
        self._feeds: dict[str, Feed] = {}
        self._versions: dict[str, object] = {}
        self._timer: asyncio.Task[None] | None = None

    def add_writer(self, session_id: str, writer: LocalWriter) -> None:
        self._writers[session_id] = writer
        self._membership_changed(session_id)

    def remove_writer(self, session_id: str, writer: LocalWriter) -> None:
        if self._writers.get(session_id) is writer:
            del self._writers[session_id]
            self._membership_changed(session_id)

    def join_feed(self, session_id: str) -> Feed:
        self._journals.refuse_if_unusable()
        feed = self._feeds.get(session_id)
        if feed is None or feed.hub.closed:
            feed = Feed(self._journals, session_id, partial(self._request_drafts, session_id))
            self._feeds[session_id] = feed
            self._membership_changed(session_id)
        feed.watchers += 1
        return feed

    def leave_feed(self, session_id: str, feed: Feed) -> None:
        feed.watchers -= 1
        if not feed.watchers:
            feed.close(StoreClosedError("nobody watches this session"))
            if self._feeds.get(session_id) is feed:
                del self._feeds[session_id]
                self._versions.pop(session_id, None)
                self._membership_changed(session_id)

    def committed(self, session_id: str, records: Sequence[Committed]) -> None:
        if feed := self._feeds.get(session_id):
            writer = self._writers.get(session_id)
            # A deposed writer's last commit can come after its successor has taken its place.
            if writer is not None and writer.state.seq == records[-1].seq:
                feed.accept_written(records, writer.state)
            else:
                feed.accept(records)
        if self._relay.has_audience(session_id):
            self._relay.send(session_id, signals.WAKE)

    def emitted(self, session_id: str, event: Event, after: int, size: int) -> None:
        if feed := self._feeds.get(session_id):
            feed.accept_ephemeral(event, after, size)
        if self._relay.has_audience(session_id):
            self._send_live(session_id, event, after)

    async def finish_write(self, session_id: str) -> None:
        """Another process can see an append of ours a moment before we do."""
        if writer := self._writers.get(session_id):
            await writer.finish_write()

    def announce_request(self, session_id: str) -> None:
        self._relay.send(session_id, signals.CHECK_INBOX)

    async def aclose(self, error: HarnessError) -> None:
        feeds, self._feeds = self._feeds, {}
        for feed in feeds.values():
            feed.close(error)
        await _tasks.stop(self._timer)

    def _membership_changed(self, session_id: str) -> None:
        wanted = session_id in self._writers or session_id in self._feeds
        self._relay.listen(session_id, partial(self._receive, session_id) if wanted else None)
        if wanted and (self._timer is None or self._timer.done()):
            self._timer = _tasks.background(self._poll())
        elif self._timer is not None and not (self._writers or self._feeds):
            self._timer.cancel()
            self._timer = None

    def _send_live(self, session_id: str, event: Event, after: int) -> None:
        for message in signals.live_messages(event, after, self._relay.max_message_bytes):
            self._relay.send(session_id, message)

    def _request_drafts(self, session_id: str) -> None:
        writer, feed = self._writers.get(session_id), self._feeds.get(session_id)
        if writer is None:
            self._relay.send(session_id, signals.SEND_DRAFTS)
        elif feed is not None:
            for draft in writer.hub.drafts():
                feed.accept_ephemeral(draft, writer.hub.head, len(draft.text))

    def _receive(self, session_id: str, message: bytes | None) -> None:
        writer, feed = self._writers.get(session_id), self._feeds.get(session_id)
        signal = None if message is None else signals.decode(message)
        if writer is not None:
            if message is None or isinstance(signal, signals.CheckInbox):
                writer.check_inbox()
            if message is None or isinstance(signal, signals.SendDrafts):
                self._relay.send(session_id, signals.WAKE)
                for draft in writer.hub.drafts():
                    self._send_live(session_id, draft, writer.hub.head)
        if feed is None:
            return
        if message is None:
            feed.wake()
            feed.ask_for_drafts()
        elif isinstance(signal, signals.Wake):
            feed.wake()
        elif isinstance(signal, signals.Live):
            journals = self._journals
            event = signals.live_event(
                signal, journals.registry, keep_unknown=journals.keep_unknown
            )
            if event is not None:
                feed.accept_ephemeral(event, signal.after, len(message))

    async def _poll(self) -> None:
        """Covers lost signals, and notices a writer that has died."""
        while True:
            await asyncio.sleep(self._journals.limits.poll_seconds)
            try:
                await self._relay.start()
                await self._look_around()
            except HarnessError as error:
                log.warning("the store did not answer a poll: %s", error)
                for feed in self._feeds.values():
                    feed.wake()  # If the trouble lasts, its read tells the watchers.

    async def _look_around(self) -> None:
        journals = self._journals
        requested: set[str] = set()
        if journals.writable:
            requested.update(
                await journals.backend.ids_with_requests({*self._writers, *self._feeds})
            )
        for session_id in requested & self._writers.keys():
            self._writers[session_id].check_inbox()
        for feed in self._feeds.values():
            feed.ask_for_drafts(only_if_lacking=True)
        followed = self._feeds.keys() - self._writers.keys()
        heads = await journals.reader.heads(followed) if followed else {}
        for session_id in heads.keys() & self._feeds.keys():
            feed, head = self._feeds[session_id], heads[session_id]
            if head.deleted or self._versions.get(session_id) != head.version:
                self._versions[session_id] = head.version
                feed.wake()
            if journals.writable and not head.held:
                self._on_unheld(session_id, feed, session_id in requested)
