"""One file, to one new session."""

import io
import os
import select
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, BinaryIO

from anyio.to_thread import run_sync

from harness_replay import _tasks
from harness_replay._ids import Id, session_id_text
from harness_replay.backends.files import disk
from harness_replay.errors import InvalidExportError, StoreError
from harness_replay.harness import Harness, journals_of
from harness_replay.journal.backend import KnownIdsError, Staging
from harness_replay.journal.store import Journals
from harness_replay.limits import KIB
from harness_replay.operations.arguments import check_callbacks, check_path
from harness_replay.operations.export_format import Parsed, Parser, fault_at
from harness_replay.operations.progress import Meter, Progress
from harness_replay.operations.renaming import moved_to
from harness_replay.operations.sink import CHUNK_BYTES, Sink, new_session

_MAX_HEADER_CHARS = 64 * KIB
# Escapes and spaces that a formatter adds can make a line this many times its record.
_MAX_GROWTH = 6
_POLL_MILLISECONDS = 50


async def import_session(
    harness: Harness,
    path: str | os.PathLike[str] | BinaryIO,
    *,
    session_id: Id | None = None,
    progress: Progress | None = None,
) -> str:
    """Make a new session of an export, under its own id or `session_id`, and give that id.

    If this is cancelled or fails, the session is either whole or absent. Cancelling waits for a
    read of a buffered file object to return, but not for a path or an unbuffered one.
    """
    journals = journals_of(harness)
    check_path(path, "read")
    check_callbacks(progress)
    new_id = None if session_id is None else session_id_text(session_id)
    _ = journals.backend  # A read-only harness refuses before it reads.
    async with _reading(path, journals) as export:
        meter = Meter(progress if export.size_bytes else None, export.size_bytes)
        new_id = new_id or export.session_id
        async with new_session(journals, new_id) as sink:
            while chunk := await export.read(sink):
                lines: dict[str, int] = {}
                for line, entry, record in chunk:
                    if lines.setdefault(entry.id, line) != line:
                        raise _repeated(line, entry.id)
                    await sink.add(moved_to(new_id, entry, record))
                try:
                    await sink.flush()
                except KnownIdsError as known:
                    raise _repeated(*min((lines[id_], id_) for id_ in known.seqs)) from None
                meter.advance(export.chunk_bytes)
    Meter(progress, 1).finish()
    return new_id


async def check_header(harness: Harness, path: str) -> None:
    """Refuse a file that is no export at all, without writing anything."""
    async with _reading(path, journals_of(harness)):
        pass


def _repeated(line: int, record_id: str) -> InvalidExportError:
    return fault_at(line, f"an earlier record has the id {record_id!r}; give each its own")


class _Stoppable(io.RawIOBase):
    """A file whose reader can be called off while a pipe or a terminal is silent."""

    def __init__(self, file: io.FileIO, stop: threading.Event) -> None:
        self._file = file
        self._stop = stop
        self._poll = select.poll()
        self._poll.register(file, select.POLLIN)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        while not self._poll.poll(_POLL_MILLISECONDS):
            if self._stop.is_set():
                raise OSError("the import was cancelled")
        return self._file.readinto(buffer)


class _Export:
    """An open export, past its header. Blocking."""

    def __init__(
        self, path: str | os.PathLike[str] | BinaryIO, journals: Journals, stop: threading.Event
    ) -> None:
        self._stop = stop
        self._owned = isinstance(path, (str, os.PathLike))
        self._file = io.FileIO(path) if isinstance(path, (str, os.PathLike)) else path
        file: BinaryIO = self._file
        if isinstance(file, io.FileIO) and hasattr(select, "poll"):  # Windows cannot poll a file.
            file = io.BufferedReader(_Stoppable(file, stop), 64 * KIB)
        # Bad bytes are kept, so that the error can name their line.
        self._text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")
        self._parser = Parser(journals)
        self._max_chars = _MAX_GROWTH * journals.limits.record_bytes + _MAX_HEADER_CHARS
        self._number = self._last_filled = self.chunk_bytes = 0
        try:
            self.size_bytes = os.fstat(self._file.fileno()).st_size if self._owned else 0
            if header := self._next_line(_MAX_HEADER_CHARS):
                self._parser.parse(self._number, header)
            else:
                self._parser.finish(self._number)
        except BaseException:
            self.close()
            raise
        self.session_id = self._parser.session_id

    async def read(self, sink: Sink[Staging]) -> list[Parsed]:
        try:
            return await sink.call(run_sync(self.next_chunk))
        except BaseException:
            self._stop.set()  # Closing the sink waits for the thread.
            raise

    def next_chunk(self) -> list[Parsed]:
        """Empty only at the end of a whole export."""
        chunk: list[Parsed] = []
        self.chunk_bytes = 0
        while self.chunk_bytes < CHUNK_BYTES or not chunk:
            if not (line := self._next_line(self._max_chars)):
                self._parser.finish(self._last_filled)
                break
            self.chunk_bytes += len(line)
            if parsed := self._parser.parse(self._number, line):
                chunk.append(parsed)
        return chunk

    def close(self) -> None:
        self._text.detach()
        if self._owned:
            self._file.close()

    async def aclose(self) -> None:
        await run_sync(self.close)

    def _next_line(self, max_chars: int) -> bytes:
        while text := self._text.readline(max_chars + 1):
            self._number += 1
            if len(text) > max_chars:
                problem = f"it is longer than {max_chars} characters, which no export's line is"
                raise fault_at(self._number, problem)
            if text := text.strip():
                self._last_filled = self._number
                try:
                    return text.encode()
                except UnicodeEncodeError:
                    problem = "it is not UTF-8; save the file as UTF-8, uncompressed"
                    raise fault_at(self._number, problem) from None
        return b""


@asynccontextmanager
async def _reading(
    path: str | os.PathLike[str] | BinaryIO, journals: Journals
) -> AsyncIterator[_Export]:
    stop = threading.Event()
    try:
        export = await _tasks.acquire(run_sync(_Export, path, journals, stop), _Export.aclose)
        try:
            yield export
        finally:
            await _tasks.result_of(_tasks.start(export.aclose()))
    except OSError as error:
        name = repr(os.fspath(path)) if isinstance(path, (str, os.PathLike)) else "the export"
        raise StoreError(f"{name} cannot be read: {disk.explain(error)}") from error
    finally:
        stop.set()
