"""What the end of a journal means. Blocking.

| After the last intact line                            | It is      | Readers   | Next writer |
|-------------------------------------------------------|------------|-----------|-------------|
| nothing, and that line ends a batch                   | clean      | end there | appends     |
| nothing, but its batch has no end                     | unfinished | end at    | cuts to the |
| part of a line                                        | unfinished | the last  | last whole  |
| zeroed sectors, beyond what is known to be synced     | unfinished | batch     | batch       |
| a whole record and a wrong byte, or any other line    | damaged    | raise     | refuses     |
| anything, where cache/ knows of later records         | truncated  | raise     | refuses     |
"""

import os
import re
from typing import NamedTuple

from harness_replay.backends.files import cache, lines
from harness_replay.backends.files.journal_file import JournalFile, damage
from harness_replay.backends.files.layout import SessionFiles
from harness_replay.errors import JournalTruncatedError, ReplayReadError

SECTOR_BYTES = 512

_ZEROS = re.compile(b"\0+")


class Tail(NamedTuple):
    """The part of a journal that counts."""

    # Where the records start and end.
    start: int = 0
    end: int = 0
    seq: int = 0
    # Where the last write began.
    synced: int = 0
    journal_id: str = ""
    damaged: bool = False
    # The last seq that the store knows this journal to have had.
    known_seq: int = 0

    def fault(self, files: SessionFiles) -> ReplayReadError | None:
        """What a reader gets in place of the end, and a writer in place of the lease."""
        if self.damaged:
            return damage(files.session_id, self.seq + 1, self.end)
        return truncation(files, self.seq, self.known_seq) if self.known_seq > self.seq else None


def truncation(files: SessionFiles, seq: int, known_seq: int) -> JournalTruncatedError:
    return JournalTruncatedError(
        f"the journal of session {files.session_id!r} reached seq {known_seq} and now ends at "
        f"{seq}: it was cut, or restored from a backup. Put the whole file back or, to go on "
        f"from what is left, delete cache/{files.name}.* in the store",
        session_id=files.session_id,
        seq=seq + 1,
    )


def read_tail(fd: int, files: SessionFiles, saved: cache.SavedStates) -> Tail:
    """Safe without the lease. Raises a ReplayError if the header is bad."""
    while True:
        before = os.fstat(fd)
        try:
            tail = _classify(JournalFile(fd, before.st_size), files, saved)
            if not tail.damaged or unchanged(fd, before):
                return tail._replace(known_seq=saved.last_seq(tail.journal_id))
        except ReplayReadError:
            if unchanged(fd, before):
                raise


def unchanged(fd: int, before: os.stat_result) -> bool:
    """Otherwise a new writer may have cut an unfinished write while we were reading it."""
    after = os.fstat(fd)
    return (after.st_size, after.st_mtime_ns) == (before.st_size, before.st_mtime_ns)


def _classify(file: JournalFile, files: SessionFiles, saved: cache.SavedStates) -> Tail:
    found = file.header(files.session_id)
    if found is None:
        return Tail()
    header, start = found
    if header.session != files.session_id:
        raise ReplayReadError(
            f"the file of session {files.session_id!r} holds session {header.session!r}; "
            "give it back its name, and use export and import to rename a session",
            session_id=files.session_id,
            seq=1,
        )
    synced = _synced_offset(file, start)
    intact = file.intact_until(synced)
    if intact == file.size or _is_unfinished(file, intact, saved.synced(header.journal, file.size)):
        ends = file.line_ends_before(intact, start)
        end = next((offset for offset, last in ends if lines.trailer(last)[0]), start)
        if (seq := _seq_before(file, end, start)) is not None:
            return Tail(start, end, seq, min(synced, end), header.journal)
    intact = file.intact_until(start)
    seq = _seq_before(file, intact, start)
    if seq is None:
        raise damage(files.session_id, 1, start)
    return Tail(start, intact, seq, intact, header.journal, damaged=True)


def _synced_offset(file: JournalFile, start: int) -> int:
    for end, last_bytes in file.line_ends_before(file.size, start):
        synced = lines.trailer(last_bytes)[1]
        if synced is not None:
            if end < file.size:
                return end  # A write starts only when the one before it is synced.
            return synced if start <= synced < end else start
    return start


def _is_unfinished(file: JournalFile, offset: int, known_synced: int) -> bool:
    seed = file.seed_at(offset)
    if seed is None:
        return False
    line = file.line(offset)
    for zeros in _ZEROS.finditer(line):
        first, end = offset + zeros.start(), offset + zeros.end()
        starts_a_sector = first == offset or first % SECTOR_BYTES == 0
        if starts_a_sector and (end == file.size or end % SECTOR_BYTES == 0):
            return first >= known_synced
    is_a_fragment = offset + len(line) == file.size and not line.endswith(b"\n")
    return is_a_fragment and not lines.starts_with_whole_record(line, seed)


def _seq_before(file: JournalFile, end: int, start: int) -> int | None:
    """The seq of the line that ends here, if that line is intact."""
    if end == start:
        return 0
    offset = next((offset for offset, _ in file.line_ends_before(end - 1, start)), start)
    return lines.seq_at(file.intact_lines(offset, end - offset))
