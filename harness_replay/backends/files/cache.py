"""The files under cache/. Any of them may be lost, damaged, stale or another journal's. Blocking.

So no file counts by its name alone: each holds a `Stamp`, which must fit the journal.

A session's checkpoint is named `.idle` when nothing in it is open and no writer has touched it
since. It is idle sessions that are marked, so a lost mark can only cause a needless look.
"""

import contextlib
import os
import zlib
from typing import TypeVar

import msgspec

from harness_replay._tasks import log
from harness_replay.backends.files import disk
from harness_replay.backends.files.journal_file import JournalFile
from harness_replay.backends.files.layout import Layout, SessionFiles
from harness_replay.journal.backend import Checkpoint

T = TypeVar("T")


class Stamp(msgspec.Struct, frozen=True):
    """The place in a journal that a cache reflects."""

    seq: int
    offset: int
    # The running checksum covers the journal's random id, so these bytes identify the history.
    closing: bytes

    def fits(self, file: JournalFile) -> bool:
        """Whether the journal begins with the very bytes that the cache was made from."""
        return file.closing_before(self.offset) == self.closing

    def is_tip_of(self, file: JournalFile) -> bool:
        """Whether it fits, and nothing has been added."""
        return self.offset == file.size and self.fits(file)


def fingerprint(status: os.stat_result) -> tuple[int, int, int, int]:
    """While a journal keeps this, a stamp that was checked need not be checked again.

    Copying tools preserve the size and the mtime, and inode numbers are reused, but nothing can
    set the ctime back.
    """
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class SavedState(msgspec.Struct):
    stamp: Stamp
    journal_id: str
    synced: int
    state: bytes
    idle: bool
    # Written by the writer itself as it closed, so it saw every sync succeed.
    clean_close: bool = False

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.stamp.seq, self.state, self.idle)


def _checksum(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(4)


def load(path: str, shape: type[T]) -> T | None:
    try:
        with open(path, "rb", buffering=0) as file:
            data = memoryview(file.read())
        if _checksum(data[4:]) == data[:4]:
            return msgspec.msgpack.decode(data[4:], type=shape)
    except msgspec.MsgspecError:
        pass
    except OSError as error:
        if error.errno in disk.PROCESS_IS_SHORT:
            raise
    return None


def store(layout: Layout, path: str, value: object) -> bool:
    data = msgspec.msgpack.encode(value)
    try:
        layout.owner.make_directory(layout.cache, durable=False)
        layout.owner.replace_file(path, _checksum(data) + data, durable=False)
    except OSError as error:
        cause = disk.explain_in_store(error)
        log.warning("a cache file was not saved, so opening will be slower: %s", cause)
        return False
    return True


class SavedStates:
    """What the store remembers of a session. A copy over an older one can leave it two states.

    Load this before looking at the journal, or a writer could make the journal seem short.
    """

    def __init__(self, files: SessionFiles) -> None:
        self._files = files
        self._idle = load(files.idle_state, SavedState)
        self._open = load(files.open_state, SavedState)
        found = [saved for saved in (self._idle, self._open) if saved is not None]
        self._furthest_first = sorted(found, key=lambda saved: -saved.stamp.seq)

    def fitting(self, file: JournalFile) -> SavedState | None:
        """None too if the journal once went further than any state that fits."""
        saved = next((saved for saved in self._furthest_first if saved.stamp.fits(file)), None)
        return saved if saved and saved.stamp.seq == self.last_seq(saved.journal_id) else None

    def last_seq(self, journal_id: str) -> int:
        """How far this journal is known to have gone. With no id, how far any did."""
        states = (s for s in self._furthest_first if journal_id in ("", s.journal_id))
        return next((saved.stamp.seq for saved in states), 0)

    def synced(self, journal_id: str, size: int) -> int:
        """Zeros before this offset cannot come from a power loss, whatever the journal says."""
        states = (s for s in self._furthest_first if s.journal_id == journal_id)
        return next((saved.synced for saved in states if saved.stamp.offset <= size), 0)

    def unsettle(self, file: JournalFile) -> None:
        """Take the idle mark away, durably, before an append: the first release trusts its name."""
        files = self._files
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            if self._open is not None and self.fitting(file) is self._open:
                os.unlink(files.idle_state)
            else:
                os.replace(files.idle_state, files.open_state)
        disk.sync_directory_if_present(files.layout.cache)
        # Or a cache directory that was just deleted could come back, old marks and all.
        disk.sync_directory(files.layout.root)


def save_state(files: SessionFiles, saved: SavedState) -> None:
    if store(files.layout, files.idle_state if saved.idle else files.open_state, saved):
        with contextlib.suppress(OSError):
            os.unlink(files.open_state if saved.idle else files.idle_state)


def mark_active(files: SessionFiles) -> None:
    """For running workers. It is not synced, as a worker that starts looks at every session."""
    try:
        files.layout.owner.make_directory(files.layout.active, durable=False)
        os.close(files.layout.owner.create_file(files.active_mark))
    except OSError as error:
        if error.errno in disk.PROCESS_IS_SHORT:
            raise


def unmark_active(files: SessionFiles) -> None:
    with contextlib.suppress(OSError):
        os.unlink(files.active_mark)


def forget(files: SessionFiles) -> None:
    """Remove a session's caches, durably."""
    unmark_active(files)
    forget_contents(files)


def forget_contents(files: SessionFiles) -> None:
    removed = False
    for path in (files.idle_state, files.open_state, files.ids, files.damage_note):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            os.unlink(path)
            removed = True
    if removed:
        disk.sync_directory_if_present(files.layout.cache)
