"""The index of a store in memory."""

import contextlib
import sqlite3
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol, TypeVar

import anyio.to_thread

from harness_replay.backends.sqlite_index.index import Version
from harness_replay.backends.sqlite_index.tables import Tables
from harness_replay.journal.index import IndexUnusableError

T = TypeVar("T")


class _Journal(Protocol):
    lines: list[bytes]
    written_at: int


class MemoryDatabase:
    def __init__(self) -> None:
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.Lock()

    async def run(self, work: Callable[[], T]) -> T:
        return await anyio.to_thread.run_sync(work)

    def exists(self) -> bool:
        return self._connection is not None

    @contextlib.contextmanager
    def reading(self) -> Iterator[Tables | None]:
        with self._in_use():
            yield Tables(self._connection) if self._connection else None

    @contextlib.contextmanager
    def writing(self) -> Iterator[Tables]:
        with self._in_use():
            if self._connection is None:
                self._connection = sqlite3.connect(
                    ":memory:", isolation_level=None, check_same_thread=False
                )
                Tables(self._connection).create()
            yield Tables(self._connection)

    def discard(self) -> None:
        with self._lock:
            self._close()

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except sqlite3.Error as error:
                self._close()
                raise IndexUnusableError(f"SQLite reports: {error}") from error

    def _close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None


class MemoryChanges:
    """A thread reads the journals while the event loop writes them, one atomic step at a time."""

    def __init__(self, journals: Mapping[str, _Journal], touched: set[str]) -> None:
        self._journals = journals
        self._touched = touched
        self.versions: dict[str, Version] = {}

    def changed(self) -> set[str]:
        changed = {self._touched.pop() for _ in range(len(self._touched))}
        for session_id in changed:
            if version := self.version(session_id):
                self.versions[session_id] = version
            else:
                self.versions.pop(session_id, None)
        return changed

    def version(self, session_id: str) -> Version | None:
        if (journal := self._journals.get(session_id)) is None:
            return None
        return Version(b"%d %d" % (journal.written_at, len(journal.lines)), journal.written_at)

    def tip(self, session_id: str) -> tuple[int, bytes] | None:
        if (journal := self._journals.get(session_id)) is None:
            return None
        tip = len(journal.lines)
        return tip, _stamp(journal, tip)

    def has_history(self, session_id: str, stamp: bytes) -> bool:
        journal = self._journals.get(session_id)
        return journal is not None and stamp == _stamp(journal, int(stamp.split()[0]))


def _stamp(journal: _Journal, seq: int) -> bytes:
    return b"%d %d" % (seq, hash(tuple(journal.lines[seq - 1 : seq])))
