"""Replay: the three views of a store's journals."""

import os
from collections.abc import Callable, Collection
from typing import Any, Generic, TypeVar

from harness_replay._ids import Id, check_type, id_text, loop_to_read, session_id_text
from harness_replay.errors import (
    FollowUnsupportedError,
    ReadOnlyError,
    ReplayReadError,
    StoreClosedError,
)
from harness_replay.events.base import Event, Visibility
from harness_replay.events.registry import Registry
from harness_replay.journal.backend import Backend, NoRelay, Reader, Snapshot
from harness_replay.journal.cursor import Cursor, EventCursor, RecordCursor
from harness_replay.journal.records import EventRecord, RecordDelivery, StoredRecord, Unfetched
from harness_replay.journal.requests import ReplayRequest, StoreReplayRequest
from harness_replay.journal.shelf import Shelf
from harness_replay.journal.views import (
    Decoders,
    EventView,
    RecordView,
    SparseView,
    StoredView,
    ViewName,
)
from harness_replay.limits import MAX_SEQ, Limits

C = TypeVar("C", bound=Cursor[Any])
E = TypeVar("E", bound=Event)


class Journals:
    """The package's own access to a store. Session ids are checked before they get here."""

    def __init__(
        self,
        reader: Reader,
        backend: Backend | None,
        registry: Registry,
        limits: Limits,
        *,
        keep_unknown: bool,
        record_requests: bool = True,
    ) -> None:
        self._reader = reader
        self._backend = backend
        self._decoders = Decoders(registry, reader.dialect)
        self.registry = registry
        self.limits = limits
        self.keep_unknown = keep_unknown
        self.record_requests = record_requests
        # What `seam.observe` has registered.
        self.observers: dict[object, Any] = {}
        self.shelf = Shelf(limits.history_bytes)
        self.writable = backend is not None
        self.closed = False
        # A store with no relay has no threads or connections either, so a child can use its copy.
        self._only_pid = None if isinstance(reader.relay, NoRelay) else os.getpid()

    @property
    def inherited(self) -> bool:
        """This process is a fork. The store's leases and connections are still its parent's."""
        return self._only_pid is not None and self._only_pid != os.getpid()

    def refuse_if_unusable(self) -> None:
        if self.closed:
            raise StoreClosedError("the harness is closed; connect again")
        if self.inherited:
            raise StoreClosedError.after_fork()

    @property
    def reader(self) -> Reader:
        self.refuse_if_unusable()
        return self._reader

    @property
    def backend(self) -> Backend:
        self.refuse_if_unusable()
        if self._backend is None:
            raise ReadOnlyError(
                "the store is open for reading only; connect without read_only=True "
                "(a looprig store is never writable)"
            )
        return self._backend

    def events(
        self,
        session_id: str,
        first: int,
        last: int = MAX_SEQ,
        *,
        view: ViewName = "public",
        loop_id: str | None = None,
        snapshot: Snapshot | None = None,
    ) -> EventCursor:
        shape = EventView(
            self._decoders,
            view,
            keep_unknown=self.keep_unknown,
            loop_id=loop_id,
            opaque=["internal"] if view == "public" else (),
        )
        return EventCursor(self.reader, session_id, shape, first, last, snapshot)

    def records(
        self,
        session_id: str,
        first: int,
        last: int = MAX_SEQ,
        *,
        opaque: Collection[Visibility] = ("public", "internal"),
        snapshot: Snapshot | None = None,
    ) -> RecordCursor:
        """By default lenient: our own bookkeeping must not depend on an application's classes."""
        shape = RecordView(self._decoders, "records", keep_unknown=self.keep_unknown, opaque=opaque)
        return RecordCursor(self.reader, session_id, shape, first, last, snapshot)

    def stored(
        self,
        session_id: str,
        first: int = 1,
        last: int = MAX_SEQ,
        *,
        view: ViewName = "records",
        loop_id: str | None = None,
    ) -> Cursor[StoredRecord]:
        shape = StoredView(self._decoders, view, keep_unknown=True, loop_id=loop_id)
        return Cursor(self.reader, session_id, shape, first, last)

    def sparse(
        self, session_id: str, first: int, last: int, snapshot: Snapshot
    ) -> Cursor[RecordDelivery | Unfetched]:
        """`records`, with blobs left for `record_at` to fetch if they turn out to be needed."""
        shape = SparseView(self._decoders, keep_unknown=self.keep_unknown)
        return Cursor(self.reader, session_id, shape, first, last, snapshot)

    async def record_at(
        self, session_id: str, seq: int, snapshot: Snapshot | None = None
    ) -> RecordDelivery:
        """A record that is known to be stored."""
        found = await anext(self.records(session_id, seq, seq, snapshot=snapshot), None)
        if found is None:
            problem = f"seq {seq} of session {session_id!r} is missing"
            raise ReplayReadError(problem, session_id=session_id, seq=seq)
        return found

    async def find(self, session_id: str, record_id: str) -> RecordDelivery | None:
        """The record with this id, however old."""
        seq = (await self.backend.find(session_id, [record_id])).get(record_id)
        return None if seq is None else await anext(self.records(session_id, seq, seq), None)

    async def find_event(self, session_id: str, event_id: str, cls: type[E]) -> E | None:
        found = await self.find(session_id, event_id)
        if found and isinstance(found.record, EventRecord) and isinstance(found.record.event, cls):
            return found.record.event
        return None


class Replayer(Generic[C]):
    """Opens cursors on one view of one session. Making one does no I/O."""

    def __init__(
        self,
        journals: Journals,
        session_id: Id,
        request: StoreReplayRequest | None,
        make_cursor: Callable[[str, int, str | None, Snapshot], C],
    ) -> None:
        check_type(request, StoreReplayRequest, "an opener's request")
        self._journals = journals
        self._session_id = session_id_text(session_id)
        self._from_seq = request.from_seq if request else 0
        self._make_cursor = make_cursor

    async def open(self, request: ReplayRequest | None = None) -> C:
        """Pin the tip and give a cursor. If cancelled, nothing is left open."""
        check_type(request, ReplayRequest, "a replayer's request")
        request = request or ReplayRequest()
        session_id = self._session_id
        if request.session_id is not None and id_text(request.session_id) != session_id:
            raise ValueError(
                f"the request names session {request.session_id!r}, "
                f"but this replayer reads {session_id!r}"
            )
        if request.follow:
            raise FollowUnsupportedError(
                "a cursor ends at the tip; use harness.watch() to follow a session",
                session_id=session_id,
            )
        loop_id = loop_to_read(request.loop_id)
        snapshot = await self._journals.reader.snapshot(session_id)
        first = max(self._from_seq, request.start.seq)
        return self._make_cursor(session_id, first, loop_id, snapshot)


class Store:
    """Cold, ordered reads of journals. Get one as `harness.store`."""

    def __init__(self, journals: Journals) -> None:
        self._journals = journals

    def open_event_replayer(
        self, session_id: Id, request: StoreReplayRequest | None = None
    ) -> Replayer[EventCursor]:
        """Public events."""
        return self._event_replayer(session_id, request, "public")

    def open_internal_event_replayer(
        self, session_id: Id, request: StoreReplayRequest | None = None
    ) -> Replayer[EventCursor]:
        """Public and internal events."""
        return self._event_replayer(session_id, request, "internal")

    def open_internal_record_replayer(
        self, session_id: Id, request: StoreReplayRequest | None = None
    ) -> Replayer[RecordCursor]:
        """Every record, private payloads included. Never narrowed to a loop."""
        journals = self._journals

        def make(session: str, first: int, _: str | None, snapshot: Snapshot) -> RecordCursor:
            return journals.records(session, first, opaque=(), snapshot=snapshot)

        return Replayer(journals, session_id, request, make)

    async def tip(self, session_id: Id) -> int:
        """The last durable seq, or 0 for an unknown session. Raises if the end is damaged."""
        snapshot = await self._journals.reader.snapshot(session_id_text(session_id))
        if snapshot.fault is not None:
            raise snapshot.fault
        return snapshot.tip

    def _event_replayer(
        self, session_id: Id, request: StoreReplayRequest | None, view: ViewName
    ) -> Replayer[EventCursor]:
        def make(session: str, first: int, loop: str | None, snapshot: Snapshot) -> EventCursor:
            return self._journals.events(session, first, view=view, loop_id=loop, snapshot=snapshot)

        return Replayer(self._journals, session_id, request, make)
