"""The bytes of a journal's lines. No I/O.

Each line ends `"crc":"1a2b3c4d"}` and a newline. The digits are the CRC-32 of every byte of the
file before them, so one call checks any run of lines, and any line restarts the check.
"""

import re
from collections.abc import Sequence

import msgspec
from zlib_ng import zlib_ng as zlib  # The same checksum as zlib's, many times faster.

from harness_replay._ids import new_id
from harness_replay.journal.backend import Entry, open_line

FORMAT = "harness-replay"
VERSION = 1
CLOSING_BYTES = len(b'1a2b3c4d"}\n')
TRAILER_BYTES = 64
_ORIGIN_CHARS = 18

HEADER_START = b'{"format":"%b"' % FORMAT.encode()
_CLOSING = re.compile(rb'([0-9a-f]{8})"}\n')
_TRAILER = re.compile(rb'}(,"end":true)?(?:,"synced":(\d{1,19}))?,"crc":"[0-9a-f]{8}"}\n\Z')
_CRC_FIELD = re.compile(rb',"crc":"([0-9a-f]{8})"}')
RECORD_START = re.compile(rb'{"seq":(\d{1,19}),')


class Header(msgspec.Struct):
    format: str
    version: int
    session: str = ""
    journal: str = ""


def _closing(crc: int) -> bytes:
    return b'%08x"}\n' % crc


def next_edition(journal_id: str) -> str:
    """The id of a journal that is written anew. It has the same length, and the same start."""
    return journal_id[:_ORIGIN_CHARS] + new_id()[_ORIGIN_CHARS:]


def are_editions(journal_id: str, other: str) -> bool:
    return journal_id[:_ORIGIN_CHARS] == other[:_ORIGIN_CHARS]


def header_line(session_id: str, journal_id: str | None = None) -> bytes:
    header = Header(FORMAT, VERSION, session_id, journal_id or new_id())
    start = msgspec.json.encode(header)[:-1] + b',"crc":"'
    return start + _closing(zlib.crc32(start))


def seed_after(closing: bytes | bytearray) -> int | None:
    """The running checksum after a line with these last bytes. None if they are no closing."""
    match = _CLOSING.fullmatch(closing)
    return zlib.crc32(closing, int(match[1], 16)) if match else None


def frame(entries: Sequence[Entry], first_seq: int, seed: int, synced_bytes: int) -> bytes:
    """The lines of one write. The last says how much of the file was synced before it."""
    parts: list[bytes] = []
    last_seq = first_seq + len(entries) - 1
    for seq, entry in enumerate(entries, first_seq):
        start = b'%b%b%b,"crc":"' % (
            open_line(seq, entry),
            b',"end":true' if entry.end else b"",
            b',"synced":%d' % synced_bytes if seq == last_seq else b"",
        )
        crc = zlib.crc32(start, seed)
        closing = _closing(crc)
        seed = zlib.crc32(closing, crc)
        parts += (start, closing)
    return b"".join(parts)


def are_intact(lines: bytes | memoryview, seed: int) -> bool:
    """Whether these whole lines follow from the checksum before them."""
    crc = zlib.crc32(memoryview(lines)[:-CLOSING_BYTES], seed)
    return lines[-CLOSING_BYTES:] == _closing(crc)


def intact_length(data: bytes | bytearray, seed: int | None) -> int:
    """How many leading bytes are whole, intact lines."""
    whole = data.rfind(b"\n") + 1
    view = memoryview(data)
    if seed is not None and are_intact(view[:whole], seed):
        return whole
    start = 0
    while seed is not None and (end := data.find(b"\n", start) + 1):
        if not are_intact(view[start:end], seed):
            break
        start, seed = end, seed_after(data[end - CLOSING_BYTES : end])
    return start


def starts_with_whole_record(fragment: bytes, seed: int) -> bool:
    """Whether a fragment with no newline is a whole record and then something else."""
    checked = 0
    for field in _CRC_FIELD.finditer(fragment, 0, len(fragment) - 1):
        seed = zlib.crc32(fragment[checked : field.start(1)], seed)
        checked = field.start(1)
        if int(field[1], 16) == seed:
            return True
    return False


def trailer(line_end: bytes) -> tuple[bool, int | None]:
    """From a line's last bytes: whether it ends a batch, and what it says was synced."""
    match = _TRAILER.search(line_end)
    if match is None:
        return False, None
    return bool(match[1]), int(match[2]) if match[2] else None


def seq_at(data: bytes | bytearray, offset: int = 0) -> int | None:
    match = RECORD_START.match(data, offset)
    return int(match[1]) if match else None
