"""Bringing a store's index up to date: before a query, and at leisure after writes."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

from harness_replay import _tasks
from harness_replay._tasks import log
from harness_replay.errors import (
    HarnessError,
    ReplayError,
    SessionDeletedError,
    spares_other_sessions,
)
from harness_replay.journal import catalog
from harness_replay.journal.index import (
    ID_SEQ,
    Backlog,
    Index,
    IndexUnusableError,
    IndexUpdate,
    Passage,
)
from harness_replay.journal.store import Journals
from harness_replay.limits import KIB
from harness_replay.session import listing
from harness_replay.session.filters import labels_of
from harness_replay.session.passages import read_pieces

CHARS_PER_STORE = 256 * KIB
# Upkeep begins this long after a session is closed, and works for at most this share of the time.
UPKEEP_DELAY_SECONDS = 5.0
UPKEEP_SHARE = 0.05
WARNING_INTERVAL_SECONDS = 60.0


class _Batch:
    """Updates on their way to an index."""

    def __init__(self, index: Index, paced: bool) -> None:
        self._index = index
        self._paced = paced
        self._working_since = time.monotonic()
        self.updates: list[IndexUpdate] = []
        self.chars = 0

    async def store(self) -> None:
        if self.updates:
            await self._index.store(self.updates)
        self.updates, self.chars = [], 0
        if self._paced:
            await asyncio.sleep((time.monotonic() - self._working_since) * (1 / UPKEEP_SHARE - 1))
            self._working_since = time.monotonic()


class Indexer:
    def __init__(self, journals: Journals) -> None:
        self._journals = journals
        # For labels and for text. Queries that come together then share the work.
        self._locks = {False: asyncio.Lock(), True: asyncio.Lock()}
        self._warned_at: float | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._upkeep: asyncio.Task[None] | None = None
        self._upkeep_is_due = False
        self._closed = False

    async def catch_up(self, *, text: bool) -> None:
        """An index that cannot be written may still be read, so that is no error."""
        try:
            await self.update(text=text)
        except IndexUnusableError as error:
            self.report(error)

    async def update(self, *, text: bool) -> None:
        """Raises IndexUnusableError. If cancelled, most of what was done is kept."""
        index = self._journals.reader.index
        if index is not None and self._journals.writable:
            async with self._locks[text]:
                await self._update(_Batch(index, paced=False), index, text)

    def report(self, error: IndexUnusableError) -> None:
        now = time.monotonic()
        if self._warned_at is None or now - self._warned_at > WARNING_INTERVAL_SECONDS:
            self._warned_at = now
            log.warning("filters and searches are slower, since the index is not usable: %s", error)

    def session_closed(self) -> None:
        """Spares a later search the reading, and lets read-only harnesses find the index whole."""
        self._upkeep_is_due = True
        if not (self._timer or self._upkeep or self._closed):
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(UPKEEP_DELAY_SECONDS, self._start_upkeep)

    async def aclose(self) -> None:
        self._closed = True
        if self._timer is not None:
            self._timer.cancel()
        await _tasks.stop(self._upkeep)

    def _start_upkeep(self) -> None:
        self._timer, self._upkeep_is_due = None, False
        self._upkeep = _tasks.background(self._keep_up())
        self._upkeep.add_done_callback(self._upkeep_ended)

    def _upkeep_ended(self, task: asyncio.Task[None]) -> None:
        self._upkeep = None
        if self._upkeep_is_due and not task.cancelled():
            self.session_closed()

    async def _keep_up(self) -> None:
        # Whatever is left undone, the next query does, and that reports the trouble.
        with contextlib.suppress(IndexUnusableError, HarnessError):
            index = self._journals.reader.index
            if index is not None and await index.is_in_use():
                await self._update(_Batch(index, paced=True), index, text=True)

    async def _update(self, batch: _Batch, index: Index, text: bool) -> None:
        async for places in catalog.behind_pages(index, text=text):
            backlogs = await index.backlogs([place.session_id for place in places], text=text)
            labels = await self._labels([backlog.session_id for backlog in backlogs])
            for backlog in backlogs:
                if text:
                    await self._read_text(batch, backlog, labels.get(backlog.session_id))
                elif backlog.session_id in labels:
                    batch.updates.append(IndexUpdate(backlog, labels[backlog.session_id]))
            await batch.store()
        await index.tidy()

    async def _labels(self, session_ids: Sequence[str]) -> dict[str, list[int]]:
        """A damaged session gets none. It stays a candidate for every query until it is mended."""
        found = listing.look_at(self._journals, session_ids)
        return {each.session_id: labels_of(each.state) async for each in found if not each.damage}

    async def _read_text(self, batch: _Batch, backlog: Backlog, labels: list[int] | None) -> None:
        first = backlog.seq + 1 if backlog.seq else ID_SEQ
        last, passages = backlog.tip, list[Passage]()
        try:
            async for passage, _ in read_pieces(self._journals, backlog.session_id, first, last):
                # A record's passages are stored together.
                if (
                    batch.chars > CHARS_PER_STORE
                    and passages
                    and passage.seq > max(1, passages[-1].seq)
                ):
                    part = IndexUpdate(backlog, None, passages, first, passage.seq - 1)
                    batch.updates.append(part)
                    await batch.store()
                    first, passages = passage.seq, []
                passages.append(passage)
                batch.chars += len(passage.text or "")
        except SessionDeletedError:
            return
        except ReplayError as error:
            if not spares_other_sessions(error):
                raise
            labels, last = None, passages[-1].seq if passages else backlog.seq
        batch.updates.append(IndexUpdate(backlog, labels, passages, first, last))
