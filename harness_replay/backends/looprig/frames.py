"""A ledger's frames: `u32 length | u32 CRC-32C of the payload | u64 seq | payload`.

What can lie where a frame should begin, in the order of checking:

| Found                                                        | Verdict    |
|--------------------------------------------------------------|------------|
| nothing, or less than a header                               | the end    |
| zeros up to the end of the file                              | the end    |
| another seq than the next, or a length above the limit       | damage     |
| a whole payload with the wrong checksum                      | damage     |
| a length past the end, yet the checksum fits what is there   | damage     |
| a length past the end, yet a later frame's header follows    | damage     |
| a length past the end otherwise: an unfinished write         | the end    |

The checksum covers neither length nor seq, which is why a length past the end needs a closer look.
"""

import re
import struct
from functools import partial
from typing import BinaryIO

import google_crc32c

from harness_replay.limits import KIB, MIB

HEADER = struct.Struct("<IIQ")
MAX_PAYLOAD_BYTES = 16 * MIB

# A header ends in its seq's high bytes. Payloads are JSON, which holds no zero byte.
_HEADER_END = re.compile(rb"\0\0\0(?!\0)")


class DamagedFrameError(Exception):
    """Private: the reader reports it as a ReplayReadError."""


def read_frame(ledger: BinaryIO, seq: int) -> bytes | None:
    """The checked payload of the frame at the file's position, or None at the end."""
    header = ledger.read(HEADER.size)
    if len(header) < HEADER.size:
        return None
    length, checksum, found_seq = HEADER.unpack(header)
    if found_seq != seq:
        if not any(header) and _only_zeros_follow(ledger):
            return None
        raise DamagedFrameError(f"its frame is numbered {found_seq}")
    if length > MAX_PAYLOAD_BYTES:
        raise DamagedFrameError(f"its length, {length} bytes, is above the format's limit")
    payload = ledger.read(length)
    if len(payload) == length:
        if google_crc32c.value(payload) != checksum:
            raise DamagedFrameError("its checksum is wrong")
        return payload
    if _starts_with_whole_payload(payload, checksum) or _holds_later_header(payload, seq):
        raise DamagedFrameError("its length points past the end of the file, yet it was finished")
    return None


def _only_zeros_follow(ledger: BinaryIO) -> bool:
    blocks = iter(partial(ledger.read, 256 * KIB), b"")
    return all(block.count(0) == len(block) for block in blocks)


def _starts_with_whole_payload(rest: bytes, checksum: int) -> bool:
    """An envelope ends in a brace, so only those places, and the end, are worth checking."""
    rest = rest.rstrip(b"\0")
    running = start = 0
    while start < len(rest):
        end = rest.find(b"}", start) + 1 or len(rest)
        running = google_crc32c.extend(running, rest[start:end])
        if running == checksum:
            return True
        start = end
    return False


def _holds_later_header(rest: bytes, seq: int) -> bool:
    for found in _HEADER_END.finditer(rest, HEADER.size - 3):
        length, _, later_seq = HEADER.unpack_from(rest, found.end() - HEADER.size)
        if 0 < length <= MAX_PAYLOAD_BYTES and seq < later_seq <= seq + found.end() // HEADER.size:
            return True
    return False
