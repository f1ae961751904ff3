"""A Go store behind the Reader protocol."""

import os
from collections.abc import Callable, Collection
from typing import TypeVar

import anyio.to_thread

from harness_replay.backends.looprig.dialect import LooprigDialect
from harness_replay.backends.looprig.frames import DamagedFrameError
from harness_replay.backends.looprig.layout import Layout
from harness_replay.backends.looprig.ledger import Scan, read_page, scan_further, version_of
from harness_replay.backends.paging import page_of_ids
from harness_replay.errors import ReplayReadError, StoreError
from harness_replay.journal.backend import BlobPointer, NoRelay, Page, SessionStat
from harness_replay.limits import MIB

T = TypeVar("T")

# Go reads bodies of up to 16 MiB, which base64 makes a third longer.
MAX_BLOB_BYTES = 64 * MIB
# Sessions whose scan is kept, so that following one checks only what is new.
KEPT_SCANS = 1024


def _read_error(session_id: str, seq: int, problem: str) -> ReplayReadError:
    return ReplayReadError(
        f"seq {seq} of session {session_id!r} cannot be read: {problem}; "
        "check the file, or restore it from a backup",
        session_id=session_id,
        seq=seq,
    )


class LedgerSnapshot:
    def __init__(self, layout: Layout, session_id: str, scan: Scan) -> None:
        self._layout = layout
        self._session_id = session_id
        self._scan = scan
        self.tip = scan.tip
        self.fault: ReplayReadError | None = None
        if scan.damage is not None:
            problem = f"at byte {scan.end} of the ledger, {scan.damage}"
            self.fault = _read_error(session_id, scan.tip + 1, problem)

    def read_at_once(self, first: int, last: int) -> bytes:
        return b""

    async def read(self, first: int, last: int) -> Page:
        try:
            return await anyio.to_thread.run_sync(self._read, first, last)
        except (DamagedFrameError, OSError) as error:
            problem = getattr(error, "strerror", None) or str(error)
            raise _read_error(self._session_id, first, problem) from error

    def _read(self, first: int, last: int) -> Page:
        with self._layout.open_ledger(self._session_id) as ledger:
            return read_page(ledger, self._scan, first, last)


class LooprigReader:
    """It never touches a lease: even a probe of one could make Go fail to take it."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._scans: dict[str, Scan] = {}
        self.dialect = LooprigDialect()
        self.relay = NoRelay()
        self.index = None

    async def snapshot(self, session_id: str) -> LedgerSnapshot:
        scan = self._scans.get(session_id, Scan())._replace(damage=None, finished=False)
        try:
            while not scan.finished:
                scan = await anyio.to_thread.run_sync(self._scan, session_id, scan)
        except OSError as error:
            raise _read_error(session_id, scan.tip + 1, error.strerror or str(error)) from error
        self._scans.pop(session_id, None)
        self._scans[session_id] = scan
        if len(self._scans) > KEPT_SCANS:
            del self._scans[next(iter(self._scans))]
        return LedgerSnapshot(self._layout, session_id, scan)

    def _scan(self, session_id: str, known: Scan) -> Scan:
        try:
            with self._layout.open_ledger(session_id) as ledger:
                return scan_further(ledger, known)
        except FileNotFoundError:
            return Scan(finished=True)

    async def get_blob(self, session_id: str, pointer: BlobPointer) -> bytes:
        def read() -> bytes:
            with self._layout.open_blob(pointer.key) as blob:
                size = min(os.fstat(blob.fileno()).st_size, max(pointer.size, 0) + 1)
                if size > MAX_BLOB_BYTES:
                    raise LookupError(f"it is larger than the limit of {MAX_BLOB_BYTES} bytes")
                return blob.read(size)

        return await anyio.to_thread.run_sync(read)

    async def session_ids(self, *, after: str | None, limit: int, recent: bool) -> list[str]:
        def page() -> list[str]:
            written_at = dict.fromkeys(self._layout.session_ids(), 0)
            if recent:
                written_at = {id_: s.st_mtime_ns for id_, s in self._stats(written_at).items()}
            return page_of_ids(written_at, after=after, limit=limit, recent=recent)

        return await self._listing(page)

    async def unsettled_ids(self) -> list[str]:
        """All of them: Go's catalogue can be stale."""
        return await self._listing(lambda: sorted(self._layout.session_ids()))

    async def heads(
        self, session_ids: Collection[str], *, checkpoints: bool = False
    ) -> dict[str, SessionStat]:
        wanted = list(session_ids)
        stats = await self._listing(lambda: self._stats(wanted))
        return {
            id_: SessionStat(s.st_size, version_of(s), held=False, written_at=s.st_mtime_ns)
            for id_, s in stats.items()
        }

    async def aclose(self) -> None:
        self._scans.clear()

    def _stats(self, session_ids: Collection[str]) -> dict[str, os.stat_result]:
        return {id_: status for id_ in session_ids if (status := self._layout.ledger_stat(id_))}

    async def _listing(self, work: Callable[[], T]) -> T:
        try:
            return await anyio.to_thread.run_sync(work)
        except OSError as error:
            raise StoreError(
                f"cannot list the looprig store {self._layout.root!r} ({error.strerror}); "
                "check its files and their permissions"
            ) from error
