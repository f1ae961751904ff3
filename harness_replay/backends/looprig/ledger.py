"""Finding a ledger's intact part, and reading pages of it. Everything here blocks."""

import bisect
import errno
import os
from typing import BinaryIO, NamedTuple

from harness_replay.backends.looprig.frames import HEADER, DamagedFrameError, read_frame
from harness_replay.journal.backend import PAGE_BYTES

# One call checks about this much, so that a cancelled reader does not wait for a whole file.
SCAN_BYTES = 32 * PAGE_BYTES


class Mark(NamedTuple):
    seq: int
    offset: int


class Scan(NamedTuple):
    """The checked start of a ledger. Go only appends after it, so a later scan goes on from it."""

    tip: int = 0
    end: int = 0
    # Where each page begins.
    marks: tuple[Mark, ...] = (Mark(1, 0),)
    # The last frame's place and header, which tell whether the file is still the same one.
    last_offset: int = 0
    last_header: bytes = b""
    # What is wrong with the frame after the tip.
    damage: str | None = None
    finished: bool = False


def scan_further(ledger: BinaryIO, known: Scan) -> Scan:
    before = os.fstat(ledger.fileno())
    if before.st_size < known.end or _header_at(ledger, known.last_offset) != known.last_header:
        known = Scan()
    tip, end, last_offset, marks = known.tip, known.end, known.last_offset, list(known.marks)
    damage, finished = None, True
    ledger.seek(end)
    try:
        # What is appended meanwhile is left for the next scan, so that this one ends.
        while end < before.st_size and (payload := read_frame(ledger, tip + 1)) is not None:
            tip += 1
            if end - marks[-1].offset >= PAGE_BYTES:
                marks.append(Mark(tip, end))
            last_offset, end = end, end + HEADER.size + len(payload)
            if end - known.end >= SCAN_BYTES:
                finished = False
                break
    except DamagedFrameError as error:
        damage = str(error)
        # A writer that replaces an unfinished tail while we read it can look like damage, once.
        finished = tip == known.tip and damage == known.damage
    if tip > known.tip:
        _sync(ledger)
    last_header = _header_at(ledger, last_offset)
    return Scan(tip, end, tuple(marks), last_offset, last_header, damage, finished)


def read_page(ledger: BinaryIO, scan: Scan, first: int, last: int) -> list[bytes]:
    """Payloads from `first` to the end of its page, checked again: the file may have changed."""
    index = bisect.bisect_right(scan.marks, first, key=lambda mark: mark.seq)
    if index < len(scan.marks):
        last = min(last, scan.marks[index].seq - 1)
    start = scan.marks[index - 1]
    if first == scan.tip:  # What a follower mostly asks for.
        start = Mark(scan.tip, scan.last_offset)
    ledger.seek(start.offset)
    page: list[bytes] = []
    try:
        for seq in range(start.seq, min(last, scan.tip) + 1):
            payload = read_frame(ledger, seq)
            if payload is None:
                raise DamagedFrameError("the file was cut short after the cursor opened")
            if seq >= first:
                page.append(payload)
    except DamagedFrameError:
        if not page:
            raise
    return page


def version_of(status: os.stat_result) -> tuple[int, int, int]:
    return (status.st_ino, status.st_size, status.st_mtime_ns)


def _header_at(ledger: BinaryIO, offset: int) -> bytes:
    """From the file, since the buffer may hold what a writer has replaced."""
    fd = ledger.fileno()
    position = os.lseek(fd, 0, os.SEEK_CUR)
    try:
        os.lseek(fd, offset, os.SEEK_SET)  # Windows has no pread.
        return os.read(fd, HEADER.size)
    finally:
        os.lseek(fd, position, os.SEEK_SET)


def _sync(ledger: BinaryIO) -> None:
    """A running writer's frame is readable before it is durable."""
    try:
        os.fsync(ledger.fileno())
    except OSError as error:
        # Read-only media have no sync, and Windows has none for a file that is open for reading.
        if error.errno not in (errno.EINVAL, errno.EROFS, errno.EBADF):
            raise
