"""Reading a journal in checked pages."""

import asyncio
from collections.abc import AsyncIterator

from harness_replay import _tasks
from harness_replay.backends.postgres.database import Database, DatabaseError, Rows
from harness_replay.backends.postgres.schema import checksums
from harness_replay.backends.postgres.tombstones import head_named
from harness_replay.errors import ReplayError, ReplayReadError, SessionDeletedError
from harness_replay.journal.backend import PAGE_BYTES
from harness_replay.limits import MAX_SEQ

MAX_PAGE_ROWS = 4096

_HEAD = f"""
SELECT journal, state, tip, size_bytes,
    coalesce((SELECT seq FROM $schema.records r WHERE r.journal = s.journal
              ORDER BY seq DESC LIMIT 1), 0)
FROM $schema.sessions s WHERE {head_named("$1")}
"""

# octet_length does not fetch a value that is stored out of line, so rows past the page are cheap.
_PAGE = f"""
SELECT seq, crc, line FROM (
    SELECT seq, crc, line,
        sum(octet_length(line)) OVER (ORDER BY seq ROWS UNBOUNDED PRECEDING) AS reach
    FROM $schema.records WHERE journal = $1 AND seq BETWEEN $2 AND $3
) page WHERE reach - octet_length(line) < {PAGE_BYTES} ORDER BY seq
"""

_NEXT_SEQ = """
SELECT seq FROM $schema.records WHERE journal = $1 AND seq >= $2 ORDER BY seq LIMIT 1
"""


def _damage(session_id: str, seq: int, problem: str) -> ReplayReadError:
    return ReplayReadError(
        f"seq {seq} of session {session_id!r} {problem}; "
        "restore the database from a backup, or salvage the session",
        session_id=session_id,
        seq=seq,
    )


async def _fetch(
    database: Database, session_id: str, seq: int, statement: str, *args: object
) -> Rows:
    try:
        return await database.fetch(statement, *args)
    except DatabaseError as error:
        raise ReplayReadError(
            f"session {session_id!r} cannot be read: {error}", session_id=session_id, seq=seq
        ) from error  # A StoreError as the cause tells an outage from damage.


class PostgresSnapshot:
    def __init__(self, database: Database, session_id: str) -> None:
        self._database = database
        self._session_id = session_id
        self._journal = 0
        self._page_rows = MAX_PAGE_ROWS
        # The last seq that either the head or a row lays claim to.
        self._last_claimed = 0
        # The page after the last one, by its first seq: the server works while the caller decodes.
        self._ahead: dict[int, asyncio.Task[Rows]] = {}
        self.tip = 0
        self.fault: ReplayError | None = None

    @classmethod
    async def take(cls, database: Database, session_id: str) -> "PostgresSnapshot":
        snapshot = cls(database, session_id)
        if rows := await _fetch(database, session_id, 1, _HEAD, session_id):
            snapshot._journal, state, tip, size_bytes, last_row = rows[0]
            if state != "live":
                raise SessionDeletedError.naming(session_id)
            snapshot.tip = max(0, min(tip, last_row))
            snapshot._last_claimed = max(tip, last_row)
            snapshot._expect(tip, size_bytes)
            if tip != last_row:
                problem = "is missing" if tip > last_row else "lies past the session's head"
                snapshot.fault = _damage(session_id, snapshot.tip + 1, problem)
        return snapshot

    def read_at_once(self, first: int, last: int) -> bytes:
        return b""

    async def read(self, first: int, last: int) -> bytes:
        last = min(last, self.tip)
        ahead, self._ahead = self._ahead.get(first), {}
        rows = await self._rows(first, last, ahead)
        if not rows or rows[0][0] != first:
            present = await self.take(self._database, self._session_id)
            if present._journal != self._journal and present.tip >= self.tip:  # It was rewritten.
                self._journal = present._journal
                return await self.read(first, last)
            raise _damage(self._session_id, first, "is missing")
        _, stored, lines = zip(*rows, strict=True)
        # A row that follows a hole fails this too: it is checked against the hole's seq.
        computed = tuple(checksums(self._session_id, first, lines))
        if computed != stored:
            lines = lines[: next(i for i, crc in enumerate(stored) if crc != computed[i])]
            if not lines:
                raise _damage(self._session_id, first, "fails its checksum")
        page = b"".join(lines)
        self._expect(len(lines), len(page))
        if (following := first + len(lines)) <= last:
            self._ahead[following] = _tasks.start(
                self._database.attempt(_PAGE, *self._range(following, last))
            )
        return page

    async def scavenge(self) -> AsyncIterator[bytes]:
        """Trusts neither the head nor any row's neighbours."""
        database, session_id, seq = self._database, self._session_id, 1
        last_intact = 0
        while found := await _fetch(database, session_id, seq, _NEXT_SEQ, self._journal, seq):
            seq = found[0][0]
            rows = await self._rows(seq, MAX_SEQ)
            for seq, crc, line in rows:
                if checksums(session_id, seq, [line]) == [crc]:
                    last_intact = seq
                    yield line
            self._expect(len(rows), sum(len(row[2]) for row in rows))
            if (seq := seq + 1) > MAX_SEQ:
                break
        await self._check_not_deleted()
        if last_intact < self._last_claimed:
            yield b""

    async def _rows(self, first: int, last: int, ahead: asyncio.Task[Rows] | None = None) -> Rows:
        if ahead is not None:
            await asyncio.wait((ahead,))
            if not ahead.cancelled() and ahead.exception() is None:
                return ahead.result()
        args = self._range(first, last)
        return await _fetch(self._database, self._session_id, first, _PAGE, *args)

    def _range(self, first: int, last: int) -> tuple[int, int, int]:
        return self._journal, first, min(last, first + self._page_rows - 1)

    def _expect(self, rows: int, size_bytes: int) -> None:
        """Ask for about as many rows as fill a page, so that the server scans few in vain."""
        self._page_rows = max(16, min(rows * PAGE_BYTES // max(size_bytes, 1), MAX_PAGE_ROWS))

    async def _check_not_deleted(self) -> None:
        await self.take(self._database, self._session_id)
