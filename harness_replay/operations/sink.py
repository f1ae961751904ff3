"""Writing records that exist already, in chunks, to a new journal or after an old one's tip."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, Generic, TypeVar

from harness_replay import _tasks
from harness_replay.errors import ReplayError, StoreError
from harness_replay.journal.backend import Entry, KnownIdsError, Lease, Staging
from harness_replay.journal.encoding import offload
from harness_replay.journal.store import Journals
from harness_replay.limits import MAX_INLINE_BYTES, MIB
from harness_replay.session import listing

T = TypeVar("T")
Target = TypeVar("Target", Lease, Staging)

CHUNK_BYTES = MIB
CHUNK_RECORDS = 4096


class Sink(Generic[Target]):
    """Backend calls run in owned tasks, so a cancelled caller never leaves one half done."""

    def __init__(self, journals: Journals, target: Target) -> None:
        self.target: Target = target
        self._offload_bytes = min(journals.limits.offload_bytes, MAX_INLINE_BYTES)
        self._waiting: list[Entry] = []
        self._waiting_bytes = 0
        self._call: asyncio.Task[Any] | None = None

    @property
    def is_full(self) -> bool:
        return self._waiting_bytes >= CHUNK_BYTES or len(self._waiting) >= CHUNK_RECORDS

    async def add(self, entry: Entry) -> None:
        if len(entry.body) > self._offload_bytes:
            entry = await self.call(offload(entry, self.target))
        self._waiting.append(entry)
        self._waiting_bytes += len(entry.body)

    async def flush(self, *, skip_known: bool = False) -> None:
        """Store what was added. Raises KnownIdsError unless known ids are to be left out."""
        entries, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if skip_known:
            firsts: dict[str, Entry] = {}
            entries = [entry for entry in entries if firsts.setdefault(entry.id, entry) is entry]
        while entries:
            try:
                await self.call(self.target.append(entries))
                break
            except KnownIdsError as known:
                if not skip_known:
                    raise
                entries = [entry for entry in entries if entry.id not in known.seqs]

    async def call(self, work: Coroutine[Any, Any, T]) -> T:
        self._call = task = _tasks.start(work)
        return await _tasks.result_of(task)

    async def close(self, give_back: Callable[[], Awaitable[None]]) -> None:
        """If cancelled, closing goes on."""

        async def after_the_last_call() -> None:
            if self._call is not None:
                await asyncio.wait((self._call,))
            await give_back()

        await _tasks.result_of(_tasks.start(after_the_last_call()))


@asynccontextmanager
async def new_session(journals: Journals, session_id: str) -> AsyncIterator[Sink[Staging]]:
    """What the block has flushed becomes the session when it ends without an error."""
    staging = await _tasks.acquire(journals.backend.stage(session_id), lambda s: s.discard())
    sink = Sink(journals, staging)
    try:
        yield sink
        await sink.call(staging.commit())
    finally:
        await sink.close(staging.discard)
    await save_checkpoint(journals, session_id)


async def save_checkpoint(journals: Journals, session_id: str) -> None:
    """Or else every search for open gates by a read-only harness would replay the session."""
    with suppress(ReplayError, StoreError):  # The records are stored, and this is only a cache.
        await listing.describe(journals, [session_id])
