"""One session, to one file."""

import contextlib
import errno
import io
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import BinaryIO

import aiofiles
import aiofiles.os
from anyio.to_thread import run_sync

from harness_replay import _tasks
from harness_replay._ids import Id, new_id, session_id_text
from harness_replay.backends.files import disk
from harness_replay.backends.files.lines import HEADER_START
from harness_replay.errors import StoreError
from harness_replay.harness import Harness, journals_of
from harness_replay.journal.backend import whole_line
from harness_replay.operations import export_format, source
from harness_replay.operations.arguments import check_callbacks, check_path
from harness_replay.operations.progress import Meter, Progress
from harness_replay.operations.sink import CHUNK_BYTES

Write = Callable[[bytes], Awaitable[object]]


async def export_session(
    harness: Harness,
    session_id: Id,
    path: str | os.PathLike[str] | BinaryIO,
    *,
    progress: Progress | None = None,
) -> int:
    """Write every record up to the tip, private payloads included, and give their number.

    A path gets a file that only its owner can read, and is replaced once the export is whole. If
    this is cancelled or fails, an open file is left with a part that no import accepts.
    """
    session_id = session_id_text(session_id)
    check_path(path, "write")
    check_callbacks(progress)
    reader = source.native_backend(journals_of(harness))
    await source.existing_head(reader, session_id)
    snapshot = await source.whole_snapshot(reader, session_id)
    meter = Meter(progress, snapshot.tip)
    records = source.read_stored(reader, session_id, snapshot, 1, snapshot.tip)
    async with _writing(path) as write, records:
        chunk = bytearray(export_format.header_line(session_id))
        async for stored in records:
            chunk += whole_line(stored.seq, source.entry_of(stored))
            if len(chunk) >= CHUNK_BYTES:
                await write(bytes(chunk))
                chunk.clear()
            meter.advance()
        await write(bytes(chunk + export_format.last_line(snapshot.tip)))
    meter.finish()
    return snapshot.tip


@contextlib.asynccontextmanager
async def _writing(path: str | os.PathLike[str] | BinaryIO) -> AsyncIterator[Write]:
    try:
        if not isinstance(path, (str, os.PathLike)):
            yield lambda data: run_sync(_write_all, path, data)
            await run_sync(path.flush)
            return
        if await aiofiles.os.path.exists(path) and not await aiofiles.os.path.isfile(path):
            async with aiofiles.open(path, "wb") as pipe:  # Or a device: it must not be replaced.
                yield pipe.write
            return
        draft = await _tasks.acquire(run_sync(_Draft, path), _Draft.aclose)
        try:
            yield lambda data: run_sync(draft.file.write, data)
            await run_sync(draft.keep)
        finally:
            await _tasks.result_of(_tasks.start(draft.aclose()))
    except OSError as error:
        name = repr(os.fspath(path)) if isinstance(path, (str, os.PathLike)) else "its file"
        raise StoreError(
            f"the export cannot be written to {name}: {disk.explain(error)}"
        ) from error


def _write_all(file: BinaryIO, data: bytes) -> None:
    """An unbuffered file may take only a part."""
    rest: bytes | memoryview = data
    while rest:
        taken: int | None = file.write(rest)
        if taken is None and not isinstance(file, io.RawIOBase):
            return  # An object that does not count has taken it all.
        if not taken:
            raise BlockingIOError(errno.EAGAIN, "it takes no more; pass a blocking file")
        rest = memoryview(rest)[taken:]


class _Draft:
    """A file beside the real one, which takes its place when it is whole."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._final = os.path.realpath(path)
        with contextlib.suppress(FileNotFoundError), open(self._final, "rb") as older:
            if older.read(len(HEADER_START)) == HEADER_START:
                raise FileExistsError("it is a session's journal; choose another file")
        self._path = os.path.join(os.path.dirname(self._final), f".{new_id()}.partial")
        self.file = os.fdopen(
            os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb"
        )

    def keep(self) -> None:
        self.file.flush()
        disk.sync(self.file.fileno())
        self.file.close()  # Windows neither renames nor removes an open file.
        os.replace(self._path, self._final)
        disk.sync_directory(os.path.dirname(self._final))

    async def aclose(self) -> None:
        try:
            await run_sync(self.file.close)
        finally:
            await run_sync(disk.remove, self._path)
