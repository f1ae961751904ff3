"""A store that lives and dies with its harness."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

from harness_replay._ids import retired_name
from harness_replay.backends.memory_index import MemoryChanges, MemoryDatabase
from harness_replay.backends.paging import page_of_ids
from harness_replay.backends.sqlite_index.index import SqliteIndex
from harness_replay.errors import (
    LeaseHeldError,
    ReplayError,
    SessionDeletedError,
    SessionExistsError,
)
from harness_replay.journal.backend import (
    PAGE_BYTES,
    BlobPointer,
    Checkpoint,
    Entry,
    KnownIdsError,
    NoRelay,
    SessionStat,
    whole_line,
)
from harness_replay.journal.dialect import NATIVE

_clock = itertools.count(1)


@dataclass
class _Journal:
    lines: list[bytes] = field(default_factory=list)
    seqs: dict[str, int] = field(default_factory=dict)
    blobs: dict[str, bytes] = field(default_factory=dict)
    requests: dict[str, bytes] = field(default_factory=dict)
    checkpoint: Checkpoint | None = None
    size_bytes: int = 0
    written_at: int = 0
    edition: int = 0
    held: bool = False
    on_change: Callable[[], None] = lambda: None

    @property
    def tip(self) -> int:
        return len(self.lines)

    async def append(self, entries: Sequence[Entry]) -> None:
        await asyncio.sleep(0)  # As any real store would let other tasks run.
        if known := {entry.id: self.seqs[entry.id] for entry in entries if entry.id in self.seqs}:
            raise KnownIdsError(known)
        for seq, entry in enumerate(entries, self.tip + 1):
            self.lines.append(whole_line(seq, entry))
            self.seqs[entry.id] = seq
            self.size_bytes += len(self.lines[-1])
        self.written_at = next(_clock)
        self.on_change()

    async def put_blob(self, sha256: str, data: bytes) -> None:
        self.blobs[sha256] = data

    def on_lost(self, callback: Callable[[], None]) -> None:
        pass

    async def save(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    async def release(self, checkpoint: Checkpoint | None) -> None:
        self.checkpoint = checkpoint or self.checkpoint
        self.held = False

    @property
    def current(self) -> bool:
        return self.checkpoint is not None and self.checkpoint.seq == self.tip


@dataclass
class _Snapshot:
    store: "MemoryBackend"
    session_id: str
    tip: int
    fault: ReplayError | None = None

    def read_at_once(self, first: int, last: int) -> bytes:
        return b""

    async def read(self, first: int, last: int) -> bytes:
        lines = self.store._journal(self.session_id).lines
        page = bytearray()
        while first <= last and len(page) < PAGE_BYTES:
            page += lines[first - 1]
            first += 1
        return bytes(page)


class _Staging(_Journal):
    def __init__(self, store: "MemoryBackend", session_id: str) -> None:
        super().__init__()
        self._store = store
        self._session_id = session_id

    async def commit(self) -> None:
        self._store._check_absent(self._session_id)
        self._store._keep(self._session_id, self)

    async def discard(self) -> None:
        pass


class _Rewrite(_Staging):
    def __init__(self, store: "MemoryBackend", session_id: str, old: _Journal) -> None:
        super().__init__(store, session_id)
        self._old = old

    async def commit(self) -> None:
        old = self._old
        self.requests, self.written_at, self.edition = old.requests, old.written_at, old.edition + 1
        self._store._keep(self._session_id, self)
        await self._store.index.forget([self._session_id])

    async def discard(self) -> None:
        await self._old.release(None)


class MemoryBackend:
    dialect = NATIVE
    relay = NoRelay()

    def __init__(self) -> None:
        self._journals: dict[str, _Journal] = {}
        # By `retired_name`, when each was last written.
        self._deleted: dict[str, int] = {}
        self._touched: set[str] = set()
        self._index_database = MemoryDatabase()
        self.index = SqliteIndex(self._index_database, MemoryChanges(self._journals, self._touched))

    def _keep(self, session_id: str, journal: _Journal) -> _Journal:
        self._journals[session_id] = journal
        journal.on_change = partial(self._touched.add, session_id)
        journal.on_change()
        return journal

    def _journal(self, session_id: str) -> _Journal:
        if self._deleted and retired_name(session_id) in self._deleted:
            raise SessionDeletedError.naming(session_id)
        return self._journals.get(session_id) or _Journal()

    def _check_absent(self, session_id: str) -> None:
        journal = self._journal(session_id)
        if journal.tip or journal.held:
            raise SessionExistsError.naming(session_id)

    async def snapshot(self, session_id: str) -> _Snapshot:
        return _Snapshot(self, session_id, self._journal(session_id).tip)

    async def get_blob(self, session_id: str, pointer: BlobPointer) -> bytes:
        return self._journal(session_id).blobs[pointer.key]

    async def session_ids(self, *, after: str | None, limit: int, recent: bool) -> list[str]:
        written = {name: journal.written_at for name, journal in self._journals.items()}
        return page_of_ids(written, after=after, limit=limit, recent=recent)

    async def retired_names(self, *, after: str | None, limit: int) -> list[str]:
        return page_of_ids(self._deleted, after=after, limit=limit, recent=False)

    async def retire(self, names: Collection[str]) -> None:
        for name in names:
            self._deleted.setdefault(name, 0)

    async def unsettled_ids(self) -> list[str]:
        return sorted(
            session_id
            for session_id, journal in self._journals.items()
            if not (journal.current and journal.checkpoint and journal.checkpoint.idle)
        )

    async def active_ids(self, seconds: float) -> list[str]:
        return []  # One harness has the store to itself, so no notice is lost and no holder dies.

    async def heads(
        self, session_ids: Collection[str], *, checkpoints: bool = False
    ) -> dict[str, SessionStat]:
        heads = {
            name: SessionStat(0, None, False, True, written_at=written_at)
            for name in session_ids
            if (written_at := self._deleted.get(retired_name(name))) is not None
        }
        for name in session_ids:
            if j := self._journals.get(name):
                heads[name] = SessionStat(
                    j.size_bytes,
                    j.tip,
                    j.held,
                    False,
                    j.checkpoint,
                    j.current,
                    (),
                    j.written_at,
                    j.edition,
                )
        return heads

    async def acquire(self, session_id: str) -> _Journal | None:
        journal = self._keep(session_id, self._journal(session_id))
        if journal.held:
            return None
        journal.held = True
        return journal

    async def find(self, session_id: str, record_ids: Collection[str]) -> dict[str, int]:
        seqs = self._journal(session_id).seqs
        return {record_id: seqs[record_id] for record_id in record_ids if record_id in seqs}

    async def remember(
        self, session_id: str, checkpoint: Checkpoint, edition: object = None
    ) -> None:
        journal = self._journals.get(session_id)
        if journal is None or edition not in (None, journal.edition):
            return
        if not journal.held and checkpoint.seq == journal.tip:
            journal.checkpoint = checkpoint

    async def post(self, session_id: str, request_id: str, request: bytes) -> None:
        self._journal(session_id).requests[request_id] = request

    async def inbox(self, session_id: str) -> dict[str, bytes]:
        return dict(self._journal(session_id).requests)

    async def withdraw(self, session_id: str, request_id: str) -> None:
        if journal := self._journals.get(session_id):
            journal.requests.pop(request_id, None)

    async def ids_with_requests(self, session_ids: Collection[str]) -> list[str]:
        return [name for name in session_ids if (j := self._journals.get(name)) and j.requests]

    async def stage(self, session_id: str) -> _Staging:
        self._check_absent(session_id)
        return _Staging(self, session_id)

    async def rewrite(self, session_id: str) -> _Rewrite | None:
        old = await self.acquire(session_id)
        return None if old is None else _Rewrite(self, session_id, old)

    async def delete(self, session_id: str, *, if_version: object = None) -> bool:
        journal = self._journals.get(session_id)
        if journal is None:
            return False
        if journal.held:
            raise LeaseHeldError.naming(session_id)
        if if_version not in (None, journal.tip):
            return False
        del self._journals[session_id]
        self._deleted[retired_name(session_id)] = journal.written_at
        journal.on_change()
        if self._index_database.exists():
            await self._index_database.run(partial(self.index.drop, [session_id]))
        return True

    def rewind(self, session_id: str, checkpoint: Checkpoint) -> None:
        """Drop the records after a checkpoint, as a re-run does in a store of its own."""
        journal = self._journals[session_id]
        while journal.tip > checkpoint.seq:
            journal.size_bytes -= len(journal.lines.pop())
            journal.seqs.popitem()
        journal.checkpoint = checkpoint
        journal.on_change()

    async def sweep(self) -> None:
        pass

    async def scavenge(self, session_id: str) -> AsyncIterator[bytes]:
        for line in list(self._journal(session_id).lines):
            yield line

    async def aclose(self) -> None:
        if self._index_database.exists():
            await self._index_database.run(self._index_database.discard)
