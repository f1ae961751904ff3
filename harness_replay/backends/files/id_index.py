"""Which seq has which record id: nine bytes a record, and quick to load. Blocking."""

from collections.abc import Iterable
from hashlib import blake2b

import msgspec

from harness_replay.backends.files import cache
from harness_replay.backends.files.journal_file import (
    BLOCK_BYTES,
    SCAN_BYTES,
    JournalFile,
    damage,
)
from harness_replay.backends.files.layout import SessionFiles
from harness_replay.backends.files.tail import Tail
from harness_replay.journal.encoding import CODEC_ERRORS

_BUCKETS = 1024
_HASH_BYTES = 4
_SEQ_BYTES = 5
_ENTRY_BYTES = _HASH_BYTES + _SEQ_BYTES

# A bucket's number, and the hash to look for in it.
Slot = tuple[int, bytes]


class _Identified(msgspec.Struct, gc=False):
    seq: int
    id: str


_decode_lines = msgspec.json.Decoder(_Identified).decode_lines


def slot_of(record_id: str) -> Slot:
    digest = blake2b(record_id.encode(), digest_size=2 + _HASH_BYTES).digest()
    return (digest[0] << 8 | digest[1]) % _BUCKETS, digest[2:]


class IdIndex(msgspec.Struct, tag=1):
    """It holds hashes, so a hit is only a candidate until its line has been read."""

    # How far the saved copy goes.
    stamp: cache.Stamp
    buckets: dict[int, bytearray] = {}

    @classmethod
    def load(cls, files: SessionFiles, file: JournalFile, tail: Tail) -> "IdIndex":
        """The saved index, caught up with the journal. `file` must end where `tail` does."""
        index = cache.load(files.ids, cls)
        if index is None or not index.stamp.fits(file):
            index = cls(cache.Stamp(0, tail.start, b""))
        seq, offset = index.stamp.seq, index.stamp.offset
        while offset < tail.end:
            page = file.intact_lines(offset, SCAN_BYTES)
            for line in _identify(page, files.session_id, seq + 1, offset):
                seq += 1
                index.add(slot_of(line.id), seq)
            offset += len(page)
        return index

    def add(self, slot: Slot, seq: int) -> None:
        entry = slot[1] + seq.to_bytes(_SEQ_BYTES)
        if bucket := self.buckets.get(slot[0]):
            bucket += entry
        else:
            self.buckets[slot[0]] = bytearray(entry)

    def may_hold(self, slot: Slot) -> bool:
        return slot[1] in self.buckets.get(slot[0], b"")

    def find(
        self, record_ids: Iterable[str], session_id: str, file: JournalFile, start: int
    ) -> dict[str, int]:
        found = {}
        for record_id in record_ids:
            for seq in self._candidates(slot_of(record_id)):
                offset, page = file.page(start, seq, BLOCK_BYTES)
                line = page[: page.find(b"\n") + 1]
                if _identify(line, session_id, seq, offset)[0].id == record_id:
                    found[record_id] = seq
                    break
        return found

    def _candidates(self, slot: Slot) -> list[int]:
        bucket = bytes(self.buckets.get(slot[0], b""))
        seqs, at = [], -1
        while (at := bucket.find(slot[1], at + 1)) >= 0:
            if at % _ENTRY_BYTES == 0:
                seqs.append(int.from_bytes(bucket[at + _HASH_BYTES : at + _ENTRY_BYTES]))
        return seqs


def _identify(page: bytes, session_id: str, seq: int, offset: int) -> list[_Identified]:
    try:
        lines = _decode_lines(page)
    except CODEC_ERRORS as error:
        raise damage(session_id, seq, offset) from error
    if not lines or (lines[0].seq, lines[-1].seq) != (seq, seq + len(lines) - 1):
        raise damage(session_id, seq, offset)
    return lines
