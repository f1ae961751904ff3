"""The one cursor under every view."""

import asyncio
from collections import deque
from typing import Generic, Self, TypeVar

from harness_replay import _tasks
from harness_replay.errors import (
    BlobUnavailableError,
    HarnessError,
    ReplayDecodeError,
    ReplayReadError,
)
from harness_replay.events.base import Delivery
from harness_replay.journal.backend import Envelope, Reader, Snapshot
from harness_replay.journal.blobs import resolve_blob
from harness_replay.journal.damage import note_damage
from harness_replay.journal.encoding import CODEC_ERRORS
from harness_replay.journal.records import RecordDelivery
from harness_replay.journal.views import View
from harness_replay.limits import KIB, MAX_SEQ

T = TypeVar("T")

# How much is decoded between two turns of the event loop.
SLICE_BYTES = 128 * KIB


class Cursor(Generic[T]):
    """An ordered read of one journal, up to its tip at the moment of opening.

    It holds no file or connection between pages, so leaving a loop early leaks nothing.
    """

    def __init__(
        self,
        reader: Reader,
        session_id: str,
        view: View[T],
        first: int,
        last: int = MAX_SEQ,
        snapshot: Snapshot | None = None,
    ) -> None:
        self._reader = reader
        self._session_id = session_id
        self._view = view
        self._snapshot = snapshot
        self._next_seq = max(first, 1)
        self._last = last
        # The last seq to read: the last wanted, or the tip.
        self._stop = 0
        self._page: bytes | bytearray = b""
        self._page_offset = 0
        self._raw: deque[bytes] = deque()
        self._ready: deque[T] = deque()
        self._loading: asyncio.Task[None] | None = None
        self._loaded = _tasks.Doorbell()
        self._error: HarnessError | None = None
        self._ended = False
        # The stored size of what the latest load made ready.
        self._loaded_bytes = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        """Cancelling this loses nothing: the read goes on, and the next call gets its result."""
        if self._ready or await self._fill():
            return self._ready.popleft()
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Safe to repeat. The cursor is closed even if this is cancelled."""
        self._ended, self._error, self._page = True, None, b""
        self._ready.clear()
        self._raw.clear()
        await _tasks.stop(self._loading)

    async def _fill(self) -> bool:
        while not self._ready:
            if self._error is not None:
                raise self._error.with_traceback(None)
            if self._ended:
                return False
            if self._loading is None and self._advance_at_once():
                await asyncio.sleep(0)
                continue
            if self._loading is None:
                # In a task of its own, so a caller with a short timeout still makes progress.
                self._loading = _tasks.background(self._load())
                self._loading.add_done_callback(self._on_loaded)
            await self._loaded.wait()
        return True

    def _on_loaded(self, task: asyncio.Task[None]) -> None:
        self._loading = None
        self._loaded.ring()

    def _advance_at_once(self) -> bool:
        """Decode a slice that is at hand. Starting a task for it would add a third to its cost."""
        if self._raw or self._snapshot is None or self._next_seq > self._stop:
            return False
        try:
            if self._page_offset >= len(self._page):
                self._page, self._page_offset = b"", 0  # The next can then reuse its memory.
                self._page = self._snapshot.read_at_once(self._next_seq, self._stop)
            if not self._page:
                return False
            self._decode_slice()
        except Exception as error:
            self._keep(error)
        return True

    async def _load(self) -> None:
        try:
            await self._advance()
        except Exception as error:
            await note_damage(self._reader, error)
            self._keep(error)

    def _keep(self, error: Exception) -> None:
        if isinstance(error, HarnessError):
            self._error = error
        else:  # Even StopAsyncIteration: only the tip may end a cursor.
            self._error = self._failure(ReplayReadError, f"cannot be read ({error!r})")
            self._error.__cause__ = error

    async def _advance(self) -> None:
        if self._snapshot is None:
            self._snapshot = await self._reader.snapshot(self._session_id)
        snapshot = self._snapshot
        last = self._stop = min(self._last, snapshot.tip)
        if self._next_seq > last:
            if snapshot.fault is not None and self._last > snapshot.tip:
                raise snapshot.fault
            self._ended, self._page = True, b""
            return
        if not self._raw and self._page_offset >= len(self._page):
            self._page = b""
            page = await snapshot.read(self._next_seq, last)
            if not page:
                raise self._failure(ReplayReadError, "is missing")
            if isinstance(page, bytes):
                self._page, self._page_offset = page, 0
            else:
                self._raw.extend(page)
        if self._raw or not self._decode_slice():
            await self._decode_one_by_one(last)

    def _decode_slice(self) -> bool:
        page, start = self._page, self._page_offset
        end = self._page_offset = page.find(b"\n", start + SLICE_BYTES) + 1 or len(page)
        view = self._view
        data = memoryview(page)[start:end]
        if not view.takes_lines or not (lines := view.decoders.lines(data, self._next_seq)):
            self._raw.extend(bytes(data).removesuffix(b"\n").split(b"\n"))
            return False
        del lines[self._stop - self._next_seq + 1 :]
        self._next_seq += len(lines)
        self._loaded_bytes = end - start
        self._ready.extend(view.from_lines(lines))
        return True

    async def _decode_one_by_one(self, last: int) -> None:
        self._loaded_bytes = 0
        while self._raw and self._next_seq <= last and self._loaded_bytes < SLICE_BYTES:
            seq = self._next_seq
            try:
                envelope = self._reader.dialect.envelope(self._raw[0])
                if envelope.seq not in (None, seq):
                    raise self._failure(ReplayReadError, f"is out of place (seq {envelope.seq})")
                if envelope.kind == "blob" and self._view.fetches_blobs:
                    if self._loaded_bytes:
                        return  # A blob is fetched only once the reader has asked for it.
                    try:
                        envelope = await resolve_blob(self._reader, self._session_id, seq, envelope)
                    except BlobUnavailableError:
                        if await self._was_rewritten(envelope):
                            return
                        raise
                item = self._view.from_envelope(envelope, seq)
            except CODEC_ERRORS as error:
                raise self._failure(ReplayDecodeError, f"cannot be decoded: {error}") from error
            self._loaded_bytes += max(len(self._raw.popleft()), len(envelope.body))
            self._next_seq += 1
            if item is not None:
                self._ready.append(item)

    async def _was_rewritten(self, pointer: Envelope) -> bool:
        """Whether a redaction has replaced the record. If so, its page will be read again."""
        snapshot, seq = await self._reader.snapshot(self._session_id), self._next_seq
        if snapshot.tip < seq or not isinstance(page := await snapshot.read(seq, seq), bytes):
            return False
        if self._reader.dialect.envelope(page.partition(b"\n")[0]) == pointer:
            return False
        self._raw.clear()
        self._page, self._page_offset = b"", 0
        self._snapshot, self._last = snapshot, self._stop
        return True

    def _failure(self, kind: type[HarnessError], problem: str) -> HarnessError:
        return kind(
            f"seq {self._next_seq} of session {self._session_id!r} {problem}",
            session_id=self._session_id,
            seq=self._next_seq,
        )


async def take_slice(cursor: Cursor[T]) -> list[T]:
    """Everything that the cursor's next load yields. Empty only at the end."""
    await cursor._fill()
    items = list(cursor._ready)
    cursor._ready.clear()
    return items


def slice_bytes(cursor: Cursor[T]) -> int:
    """The stored size of the slice that was taken last."""
    return cursor._loaded_bytes


class EventCursor(Cursor[Delivery]):
    """Yields `(event, seq)`."""


class RecordCursor(Cursor[RecordDelivery]):
    """Yields `(record, seq)`."""
