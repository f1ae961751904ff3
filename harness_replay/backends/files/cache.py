"""The files under cache/. Any of them may be lost or damaged at no cost but time. Blocking.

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
from harness_replay.backends.files.layout import SessionFiles
from harness_replay.journal.backend import Checkpoint

T = TypeVar("T")


class Stamp(msgspec.Struct, frozen=True):
    """The place in a journal that a cache reflects."""

    seq: int
    offset: int
    # The running checksum covers the journal's random id, so these bytes identify the history.
    closing: bytes

    def fits(self, file: JournalFile) -> bool:
        return file.closing_before(self.offset) == self.closing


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
    except (OSError, msgspec.MsgspecError):
        pass
    return None


def store(path: str, value: object) -> None:
    data = msgspec.msgpack.encode(value)
    try:
        with contextlib.suppress(FileExistsError):
            os.mkdir(os.path.dirname(path), 0o700)
        disk.replace_file(path, _checksum(data) + data, durable=False)
    except OSError as error:
        log.warning(
            "a cache file was not saved, so opening will be slower: %s", disk.explain(error)
        )


def _load_state(files: SessionFiles) -> SavedState | None:
    return load(files.idle_state, SavedState) or load(files.open_state, SavedState)


def saved_state(files: SessionFiles, file: JournalFile) -> SavedState | None:
    saved = _load_state(files)
    return saved if saved is not None and saved.stamp.fits(file) else None


def known_synced(files: SessionFiles, journal_id: str, size: int) -> int:
    """Zeros before this offset cannot come from a power loss, whatever the journal still says."""
    saved = _load_state(files)
    if saved is None or saved.journal_id != journal_id or saved.stamp.offset > size:
        return 0
    return saved.synced


def last_known_seq(files: SessionFiles, journal_id: str) -> int:
    saved = _load_state(files)
    return saved.stamp.seq if saved is not None and saved.journal_id == journal_id else 0


def save_state(files: SessionFiles, saved: SavedState) -> None:
    store(files.idle_state if saved.idle else files.open_state, saved)
    with contextlib.suppress(OSError):
        os.unlink(files.open_state if saved.idle else files.idle_state)


def unsettle(files: SessionFiles) -> None:
    """Take the idle mark away, durably, before anything is appended."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        os.replace(files.idle_state, files.open_state)
    with contextlib.suppress(FileNotFoundError):
        disk.sync_directory(files.layout.cache)
    # Or a cache directory that was just deleted could come back, old marks and all.
    disk.sync_directory(files.layout.root)
