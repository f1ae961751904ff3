"""Reading pages of a journal, with no lease."""

import asyncio
import contextlib
import errno
import math
import os
import time

from harness_replay import _tasks
from harness_replay.backends.files import cache, disk, lines
from harness_replay.backends.files.journal_file import BLOCK_BYTES, JournalFile, damage
from harness_replay.backends.files.layout import SessionFiles
from harness_replay.backends.files.tail import Tail, read_tail
from harness_replay.backends.files.threads import Threads
from harness_replay.errors import ReplayError, ReplayReadError
from harness_replay.journal.backend import PAGE_BYTES
from harness_replay.limits import KIB

# Small enough to stay in the processor's cache until it is decoded.
_CACHED_PAGE_BYTES = 256 * KIB
# So soon after the last read, the kernel still knows the path, and opening it does not wait.
_WARM_SECONDS = 0.1
# Reading ahead stops after so many pages, to see whether the rest of the file is in memory.
_AHEAD_PAGES = 4


def unreadable(files: SessionFiles, seq: int, error: OSError) -> ReplayReadError:
    return ReplayReadError(
        f"the journal of session {files.session_id!r} cannot be read: "
        + disk.explain_in_store(error),
        session_id=files.session_id,
        seq=seq,
    )


def durable_tail(files: SessionFiles) -> Tail:
    """Blocking. Another process's bytes can be read before they are synced, so this syncs them."""
    try:
        tail = _synced_tail(files)
        if not tail.seq:  # A delete may have come between.
            files.refuse_if_deleted()
        return tail
    except OSError as error:
        raise unreadable(files, 1, error) from error


def _synced_tail(files: SessionFiles) -> Tail:
    try:
        files.refuse_if_deleted()
        saved = cache.SavedStates(files)
        with disk.opened(files.journal) as fd:
            tail = read_tail(fd, files, saved)
            try:
                disk.sync(fd)
                if tail.seq and not tail.known_seq:  # It may have been moved in just now.
                    disk.sync_directory(files.layout.sessions)
            except OSError as error:
                if error.errno not in (errno.EROFS, errno.EINVAL):  # Read-only media.
                    raise
            return tail
    except FileNotFoundError:
        return Tail()


def tail_in(fd: int, files: SessionFiles, tail: Tail) -> Tail:
    """Blocking. The tail as it was, unless this file is a later edition of its journal."""
    if tail.journal_id.encode() in os.pread(fd, tail.start, 0):
        return tail
    with contextlib.suppress(ReplayError):
        later = read_tail(fd, files, cache.SavedStates(files))
        if lines.are_editions(tail.journal_id, later.journal_id) and later.seq >= tail.seq:
            disk.sync(fd)
            return later
    return tail


class FileSnapshot:
    def __init__(self, threads: Threads, files: SessionFiles, tail: Tail) -> None:
        self._threads = threads
        self._files = files
        self._tail = tail
        self.tip = tail.seq
        self.fault = tail.fault(files)
        # The seq after the last page and its offset, which spare a reader the search.
        self._following = (1, tail.start)
        # For a long read from the disk, a thread fetches the next page while the caller decodes.
        self._ahead: dict[int, asyncio.Future[bytes]] = {}
        self._pages_from_disk = 0
        self._last_read_at = -math.inf

    async def read(self, first: int, last: int) -> bytes:
        if first not in self._ahead:
            self._ahead = {first: self._threads.run(self._read, first, last)}
        page = await self._ahead.pop(first)
        self._pages_from_disk += 1
        goes_on = self._pages_from_disk > 1 and self._pages_from_disk % _AHEAD_PAGES
        if goes_on and (following := self._following[0]) <= last:
            ahead = self._ahead[following] = self._threads.run(self._read, following, last)
            ahead.add_done_callback(_tasks.ignore_outcome)
        self._last_read_at = time.monotonic()
        return page

    def read_at_once(self, first: int, last: int) -> bytes | bytearray:
        """The next page of a long read, if the kernel has it. A thread would cost more than that.

        Whatever goes wrong is left for the thread to meet again, and to report.
        """
        seq, offset = self._following
        now = time.monotonic()
        if seq != first or self._ahead or now - self._last_read_at > _WARM_SECONDS:
            return b""
        with contextlib.suppress(OSError), disk.opened(self._files.journal) as fd:
            wanted = min(self._wanted_bytes(first, last), _CACHED_PAGE_BYTES)
            page = JournalFile(fd, self._tail.end).cached_lines(offset, wanted)
            if lines.seq_at(page) == first:  # Not so once a redaction has moved the lines.
                self._pages_from_disk, self._last_read_at = 0, now
                self._note_end(offset, page)
                return page
        return b""

    def _read(self, first: int, last: int) -> bytes:
        tail, wanted = self._tail, self._wanted_bytes(first, last)
        try:
            with disk.opened(self._files.journal) as fd:
                if (tail := tail_in(fd, self._files, tail)) is not self._tail:
                    self._tail, self._following = tail, (1, tail.start)
                file = JournalFile(fd, tail.end)
                seq, offset = self._following
                if seq == first:
                    page = file.intact_lines(offset, wanted)
                else:
                    offset, page = file.page(tail.start, first, wanted)
        except OSError as error:
            with contextlib.suppress(OSError):
                self._files.refuse_if_deleted()
            raise unreadable(self._files, first, error) from error
        if not page:
            raise damage(self._files.session_id, first, offset)
        self._note_end(offset, page)
        return page

    def _wanted_bytes(self, first: int, last: int) -> int:
        tail = self._tail
        return min(PAGE_BYTES, BLOCK_BYTES + (last - first + 1) * 2 * tail.end // tail.seq)

    def _note_end(self, offset: int, page: bytes | bytearray) -> None:
        last_seq = lines.seq_at(page, page.rfind(b"\n", 0, -1) + 1)
        self._following = ((last_seq or 0) + 1, offset + len(page))
