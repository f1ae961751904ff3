"""What a writer knows of its models' past, which it leaves to the next writer in this harness."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence

from harness_replay.errors import ReplayError
from harness_replay.events.history import HistoryKind, ModelHistory
from harness_replay.journal.backwards import snapshot_through
from harness_replay.journal.bookmarks import is_in_place
from harness_replay.journal.cursor import take_slice
from harness_replay.journal.records import FenceRecord, RecordDelivery
from harness_replay.journal.shelf import Bookmark, Shelved
from harness_replay.journal.state import SessionState
from harness_replay.journal.store import Journals
from harness_replay.session.histories import Histories
from harness_replay.session.requests import RequestLog, StoredRequest

# After so many records from other writers, a window is cheaper to read anew.
_MAX_MISSED_RECORDS = 2048


class _Known:
    def __init__(self, journals: Journals, session_id: str, state: SessionState) -> None:
        self.histories = Histories(journals, session_id, state.seq)
        self.requests = RequestLog(journals, session_id, state.seq)
        self.seq = state.seq
        self.epoch = state.epoch

    def follow(self, records: Sequence[RecordDelivery]) -> None:
        self.histories.committed(records)
        self.requests.committed(records)
        self.seq = records[-1].seq


class Recall:
    """It reads nothing, and takes nothing from the shelf, until it is first used."""

    def __init__(
        self, journals: Journals, session_id: str, state: SessionState, edition: object
    ) -> None:
        self._journals = journals
        self._session_id = session_id
        self._state = state
        self._edition = edition
        # This writer's own fence.
        self._bookmark: Bookmark | None = None
        self._known: _Known | None = None
        self._starting = asyncio.Lock()
        # What is committed while an earlier writer's knowledge is being checked.
        self._late: list[RecordDelivery] | None = None
        self._users = 0

    async def history(self, kind: HistoryKind, limit: int | None = None) -> ModelHistory:
        """Up to the last commit. Use it before the next await: later calls change it."""
        with self._in_use():
            return await (await self._started()).histories.get(kind, limit)

    async def stored_request(self, request: object, loop_id: str | None) -> StoredRequest:
        """How to store a request. Cancelling this changes nothing."""
        with self._in_use():
            return await (await self._started()).requests.stored(request, loop_id)

    def committed(self, records: Sequence[RecordDelivery]) -> None:
        if self._bookmark is None and isinstance(fence := records[0].record, FenceRecord):
            self._bookmark = Bookmark(self._edition, records[0].seq, fence.id)
        if self._known is not None:
            self._known.follow(records)
        elif self._late is not None:
            self._late += records

    def shelve(self) -> None:
        """For a writer that has stored its last record, and has met no failure."""
        known, bookmark = self._known, self._bookmark
        if known is not None and bookmark is not None and not self._users:
            self._known = self._bookmark = None
            known.epoch = self._state.epoch
            size = known.histories.size() + known.requests.size()
            self._journals.shelf.put(self._session_id, Recall, Shelved(known, bookmark, size))

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1

    async def _started(self) -> _Known:
        async with self._starting:
            if self._known is None:
                left = self._bookmark and self._journals.shelf.take(self._session_id, Recall)
                with contextlib.suppress(ReplayError):  # A new read meets it, if it matters.
                    self._known = await self._caught_up(left) if left else None
                self._known = self._known or _Known(self._journals, self._session_id, self._state)
            return self._known

    async def _caught_up(self, left: Shelved) -> _Known | None:
        """None unless the journal provably begins with all that the earlier writer knew."""
        journals, session_id, state = self._journals, self._session_id, self._state
        known: _Known = left.value
        if not 0 < state.seq - known.seq <= _MAX_MISSED_RECORDS:
            return None
        missed: list[RecordDelivery] = []
        late: list[RecordDelivery] = []
        last = state.seq
        self._late = late
        try:
            snapshot = await snapshot_through(journals, session_id, last)
            if not await is_in_place(journals, session_id, left.bookmark, self._edition, snapshot):
                return None
            async with journals.records(session_id, known.seq + 1, last, snapshot=snapshot) as read:
                while records := await take_slice(read):
                    missed += records
        finally:
            self._late = None
        # Every writer begins with a fence. If the next one lies here, then none has written in
        # the earlier writer's place, as it would after a backup from the middle of that lease.
        fence = missed[0].record
        if not (isinstance(fence, FenceRecord) and fence.epoch == known.epoch + 1):
            return None
        known.follow(missed + late)
        return known
