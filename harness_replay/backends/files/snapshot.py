"""Reading pages of a journal, with no lease."""

import asyncio
import contextlib
import errno

from harness_replay import _tasks
from harness_replay.backends.files import cache, disk, lines
from harness_replay.backends.files.journal_file import BLOCK_BYTES, JournalFile, damage
from harness_replay.backends.files.layout import SessionFiles
from harness_replay.backends.files.tail import Tail, read_tail
from harness_replay.backends.files.threads import Threads
from harness_replay.errors import ReplayReadError
from harness_replay.journal.backend import PAGE_BYTES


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
            except OSError as error:
                if error.errno not in (errno.EROFS, errno.EINVAL):  # Read-only media.
                    raise
            return tail
    except FileNotFoundError:
        return Tail()


class FileSnapshot:
    def __init__(self, threads: Threads, files: SessionFiles, tail: Tail) -> None:
        self._threads = threads
        self._files = files
        self._tail = tail
        self.tip = tail.seq
        self.fault = tail.fault(files)
        # The seq after the last page and its offset, which spare a reader the search.
        self._following = (1, tail.start)
        # For a long read, a thread fetches and checks the next page while the caller decodes.
        self._ahead: dict[int, asyncio.Future[bytes]] = {}
        self._pages_read = 0

    async def read(self, first: int, last: int) -> bytes:
        if first not in self._ahead:
            self._ahead = {first: self._threads.run(self._read, first, last)}
        page = await self._ahead.pop(first)
        self._pages_read += 1
        if self._pages_read > 1 and (following := self._following[0]) <= last:
            ahead = self._ahead[following] = self._threads.run(self._read, following, last)
            ahead.add_done_callback(_tasks.ignore_outcome)
        return page

    def _read(self, first: int, last: int) -> bytes:
        tail = self._tail
        wanted = min(PAGE_BYTES, BLOCK_BYTES + (last - first + 1) * 2 * tail.end // tail.seq)
        try:
            with disk.opened(self._files.journal) as fd:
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
        last_seq = lines.seq_at(page, page.rfind(b"\n", 0, -1) + 1)
        self._following = ((last_seq or 0) + 1, offset + len(page))
        return page
