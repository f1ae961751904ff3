"""The file cache/index.sqlite. Blocking.

SQLite has no checksums, so a damaged file could give wrong answers without an error. So each write
ends by sealing the file with a fixed time of modification, and a file that anything else has
written since is thrown away. A lock on the directory keeps readers from seeing it unsealed.
"""

import contextlib
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from typing import TypeVar
from urllib.parse import quote

from harness_replay._tasks import log, pauses
from harness_replay.backends.files import cache, disk
from harness_replay.backends.files.layout import Layout
from harness_replay.backends.files.threads import Threads
from harness_replay.backends.sqlite_index.tables import Tables
from harness_replay.journal.index import IndexUnusableError

T = TypeVar("T")

# A process that is frozen must not hold the others up for good.
LOCK_WAIT_SECONDS = 30.0
_SEAL_SECONDS = 1_000_000_000
_NOT_DAMAGE = ("FULL", "IOERR", "CANTOPEN", "READONLY", "NOMEM", "BUSY", "PERM")


class IndexFile:
    def __init__(self, threads: Threads, layout: Layout) -> None:
        self._threads = threads
        self._layout = layout
        self._path = f"{layout.cache}/index.sqlite"
        # SQLite's, which is there during a write and after a kill in one.
        self._undo_log = f"{self._path}-journal"
        # The fingerprint of a file in which SQLite has met damage.
        self._damaged: object = None

    async def run(self, work: Callable[[], T]) -> T:
        try:
            return await self._threads.run(work)
        except OSError as error:
            raise IndexUnusableError(disk.explain_in_store(error)) from error

    def exists(self) -> bool:
        return os.path.lexists(self._path) or os.path.lexists(self._undo_log)

    @contextlib.contextmanager
    def reading(self) -> Iterator[Tables | None]:
        if not self.exists():
            yield None
            return
        with self._locked(exclusive=False):
            if self._is_damaged() or not self._is_sealed() or disk.exists(self._undo_log):
                yield None
                return
            with self._connected("ro") as tables:
                yield tables if tables.has_this_version() else None

    @contextlib.contextmanager
    def writing(self) -> Iterator[Tables]:
        with self._locked(exclusive=True):
            is_new = not self._can_be_trusted()
            if is_new:
                self._remove()
                os.close(self._layout.owner.create_file(self._path))
            try:
                with self._connected("rw") as tables:
                    if is_new:
                        tables.create()
                    yield tables
            finally:
                if self._is_damaged():
                    self._remove()
                elif not self._is_sealed():
                    os.utime(self._path, (_SEAL_SECONDS, _SEAL_SECONDS))

    def discard(self) -> None:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(IndexUnusableError):
                stack.enter_context(self._locked(exclusive=True))
            self._remove()
            disk.sync_directory_if_present(self._layout.cache)

    def _can_be_trusted(self) -> bool:
        if self._is_damaged() or not (self._is_sealed() or disk.exists(self._undo_log)):
            if disk.exists(self._path):
                log.info("the index was changed from outside, and is built again")
            return False
        was_cut_off = disk.exists(self._undo_log)
        try:
            with self._connected("rw") as tables:
                is_whole = tables.has_this_version() and (not was_cut_off or tables.is_intact())
        except IndexUnusableError:
            if self._is_damaged() or not disk.exists(self._path):
                return False
            raise
        disk.remove(self._undo_log)  # The read has rolled it back, or it held nothing yet.
        return is_whole

    def _is_damaged(self) -> bool:
        return self._damaged is not None and self._damaged == self._fingerprint()

    def _fingerprint(self) -> object:
        try:
            return cache.fingerprint(os.stat(self._path))
        except FileNotFoundError:
            return None

    def _is_sealed(self) -> bool:
        try:
            return os.stat(self._path).st_mtime_ns == _SEAL_SECONDS * 10**9
        except FileNotFoundError:
            return False

    def _remove(self) -> None:
        disk.remove(self._path)
        disk.remove(self._undo_log)
        self._damaged = None

    @contextlib.contextmanager
    def _locked(self, *, exclusive: bool) -> Iterator[None]:
        waits = pauses(LOCK_WAIT_SECONDS)
        try:
            if exclusive:
                self._layout.owner.make_directory(self._layout.cache, durable=False)
            with disk.opened(self._layout.cache) as fd:
                while not disk.try_lock(fd, exclusive=exclusive):
                    if (pause := next(waits, None)) is None:
                        raise IndexUnusableError("another process keeps it locked")
                    time.sleep(pause)
                try:
                    yield
                finally:
                    disk.unlock(fd)
        except OSError as error:
            raise IndexUnusableError(disk.explain_in_store(error)) from error

    @contextlib.contextmanager
    def _connected(self, mode: str) -> Iterator[Tables]:
        """For one use, so that no connection outlives the file, or crosses a fork."""
        uri = f"file:{quote(os.fsencode(self._path))}?mode={mode}"
        try:
            with contextlib.closing(sqlite3.connect(uri, uri=True, isolation_level=None)) as db:
                if mode == "rw":
                    db.execute("PRAGMA secure_delete = ON")
                    db.execute("PRAGMA synchronous = NORMAL")
                yield Tables(db)
        except sqlite3.Error as error:
            name = getattr(error, "sqlite_errorname", "").removeprefix("SQLITE_")
            if not name.startswith(_NOT_DAMAGE):
                self._damaged = self._fingerprint()
            raise IndexUnusableError(f"SQLite reports: {error}") from error
