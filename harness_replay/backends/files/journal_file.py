"""Finding and checking lines in an open journal file. Blocking."""

import codecs
import itertools
import os
from collections.abc import Iterator

import msgspec

from harness_replay.backends.files import disk, lines
from harness_replay.backends.files.lines import CLOSING_BYTES, TRAILER_BYTES
from harness_replay.errors import ReplayDecodeError, ReplayReadError
from harness_replay.limits import KIB, MAX_INLINE_BYTES

BLOCK_BYTES = 8 * KIB
# Small, so that a thread which works through a long journal often lets the event loop run.
SCAN_BYTES = 128 * KIB

_MAX_RESCUE_TRIES = 8
_MAX_HEADER_BYTES = 4 * KIB
_MAX_LINE_BYTES = MAX_INLINE_BYTES + 4 * KIB


def damage(session_id: str, seq: int, offset: int) -> ReplayReadError:
    return ReplayReadError(
        f"the journal of session {session_id!r} is damaged at seq {seq} (byte {offset}); "
        "restore it from a backup, or run `harness-replay salvage`",
        session_id=session_id,
        seq=seq,
    )


def _editors_change(header: bytes) -> str | None:
    if header.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "a byte order mark"
    return "CRLF line ends" if header.endswith(b"\r\n") else None


class JournalFile:
    """The first `size` bytes of a journal."""

    def __init__(self, fd: int, size: int) -> None:
        self.fd = fd
        self.size = size

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self.fd, max(0, min(length, self.size - offset)), offset)

    def write_again(self, start: int) -> None:
        """After a failed sync, Linux can serve pages that it will never write unless told to."""
        for offset in range(start, self.size, SCAN_BYTES):
            disk.write_at(self.fd, self.read(offset, SCAN_BYTES), offset)
        disk.sync(self.fd)

    def closing_before(self, offset: int) -> bytes:
        return self.read(offset - CLOSING_BYTES, CLOSING_BYTES) if offset >= CLOSING_BYTES else b""

    def seed_at(self, offset: int) -> int | None:
        return lines.seed_after(self.closing_before(offset)) if offset else 0

    def header(self, session_id: str) -> tuple[lines.Header, int] | None:
        """The header and its length. None if even that was never finished."""
        data = self.read(0, _MAX_HEADER_BYTES)
        if b"\0" in data and self.size <= len(lines.header_line(session_id)):
            return None  # A power loss tore it, and the file is too short to have held a record.
        length = data.find(b"\n") + 1
        if not length:
            begun = data.rstrip(b"\0")
            is_a_start = lines.HEADER_START.startswith(begun[: len(lines.HEADER_START)])
            small = self.size < _MAX_HEADER_BYTES
            if is_a_start and small and not lines.starts_with_whole_record(begun, 0):
                return None
        if change := _editors_change(data[:length]):
            raise ReplayReadError(
                f"the journal of session {session_id!r} was saved with {change}, and its checksums "
                "cover every byte; convert it back, and keep git and editors from changing it",
                session_id=session_id,
                seq=1,
            )
        if not length or not lines.are_intact(data[:length], 0):
            raise damage(session_id, 1, 0)
        try:
            header = msgspec.json.decode(data[:length], type=lines.Header)
        except (msgspec.MsgspecError, ValueError, RecursionError):
            header = lines.Header("unknown", 0)
        if (header.format, header.version) != (lines.FORMAT, lines.VERSION):
            raise ReplayDecodeError(
                f"session {session_id!r} is in format {header.format!r}, version "
                f"{header.version}, which this release cannot read; upgrade harness-replay",
                session_id=session_id,
                seq=1,
            )
        return header, length

    def line_end(self, offset: int) -> int | None:
        """The offset after the first newline from here on."""
        length = BLOCK_BYTES
        while data := self.read(offset, length):
            if (found := data.find(b"\n")) >= 0:
                return offset + found + 1
            offset, length = offset + len(data), SCAN_BYTES
        return None

    def line(self, offset: int) -> bytes:
        """To the next newline or the end of the file. Cut off if no writer makes it so long."""
        return self.read(
            offset, min((self.line_end(offset) or self.size) - offset, _MAX_LINE_BYTES)
        )

    def line_ends_before(self, offset: int, floor: int) -> Iterator[tuple[int, bytes]]:
        """The end and last bytes of each line that ends in (floor, offset], last first."""
        length = BLOCK_BYTES
        while offset > floor:
            start = max(floor, offset - length)
            base = max(0, start - TRAILER_BYTES)
            data = self.read(base, offset - base)
            end = len(data)
            while (end := data.rfind(b"\n", start - base, end)) >= 0:
                yield base + end + 1, data[max(0, end + 1 - TRAILER_BYTES) : end + 1]
            offset, length = start, SCAN_BYTES

    def intact_lines(self, offset: int, about_bytes: int) -> bytes:
        """Whole lines that pass their checksum. Empty if the first does not."""
        if about_bytes > SCAN_BYTES:
            # End the read on a line's end. Trimming it afterwards would copy it, holding the GIL.
            last_block = self.read(offset + about_bytes - BLOCK_BYTES, BLOCK_BYTES)
            about_bytes += last_block.rfind(b"\n") + 1 - BLOCK_BYTES if last_block else 0
        data = self.read(offset, about_bytes)
        if b"\n" not in data:
            data = self.line(offset)
        return data[: lines.intact_length(data, self.seed_at(offset))]

    def cached_lines(self, offset: int, about_bytes: int) -> bytearray:
        """`intact_lines` of what the kernel has in memory. This one never waits for the disk."""
        closing = bytearray(CLOSING_BYTES)
        data = bytearray(max(0, min(about_bytes, self.size - offset)))
        read = 0
        if no_wait := getattr(os, "RWF_NOWAIT", None):  # Linux alone has it.
            read = os.preadv(self.fd, [closing, data], offset - CLOSING_BYTES, no_wait)
        del data[max(0, read - CLOSING_BYTES) :]
        del data[lines.intact_length(data, lines.seed_after(closing)) :]
        return data

    def intact_until(self, offset: int) -> int:
        while offset < self.size and (page := self.intact_lines(offset, SCAN_BYTES)):
            offset += len(page)
        return offset

    def page(self, start: int, seq: int, about_bytes: int) -> tuple[int, bytes]:
        """Intact lines from a seq on, and their offset. `start` is the offset of seq 1."""
        for locate in (self._bisect, self._count):
            offset = locate(start, seq)
            data = self.intact_lines(offset, about_bytes)
            if lines.seq_at(data) == seq:
                return offset, data
        return offset, b""

    def _bisect(self, start: int, seq: int) -> int:
        low, low_seq, high = start, 1, self.size
        while low_seq < seq and high - low > 2 * BLOCK_BYTES:
            middle = (low + high) // 2
            offset = self.line_end(middle) or self.size
            found = lines.seq_at(self.read(offset, 32))
            if found is not None and low_seq < found <= seq:
                low, low_seq = offset, found
            else:
                high = middle
        return self._count(low, seq - low_seq + 1)

    def _count(self, offset: int, line_number: int) -> int:
        """Over a whole file this is slow, but a damaged seq cannot mislead it."""
        to_skip = line_number - 1
        while to_skip and (data := self.read(offset, 2 * BLOCK_BYTES)):
            if (newlines := data.count(b"\n")) < to_skip:
                offset, to_skip = offset + len(data), to_skip - newlines
            else:
                return offset + len(data) - len(data.split(b"\n", to_skip)[-1])
        return offset

    def scavenge(self, offset: int) -> tuple[int, bytes]:
        """The next run of intact lines, past any damage, and the offset after it."""
        while offset < self.size:
            if data := self.intact_lines(offset, SCAN_BYTES):
                return offset + len(data), data
            line = self.line(offset)
            # Damage to a line's closing also hides the next line, which may be whole.
            if rescued := self._rescue(offset, line):
                return offset + len(line), rescued
            offset += len(line) or self.size
        return offset, b""

    def _rescue(self, offset: int, line: bytes) -> bytes:
        """The record at the end of a line, if all that is wrong lies in the closing before it."""
        later = itertools.islice(lines.RECORD_START.finditer(line, 1), _MAX_RESCUE_TRIES)
        for start in (0, *(found.start() for found in later)):
            seed = lines.seed_after(self.closing_before(offset + start)[:8] + b'"}\n')
            if seed is not None and lines.are_intact(line[start:], seed):
                return line[start:]
        return b""
