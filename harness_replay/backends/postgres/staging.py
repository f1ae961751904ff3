"""A new journal, written under a head with no id. Giving it the id makes it the session."""

import contextlib
from collections.abc import Iterator, Sequence

import asyncpg

from harness_replay import _tasks
from harness_replay.backends.postgres.appends import Fence
from harness_replay.backends.postgres.database import DURABLY, Database, DatabaseError
from harness_replay.backends.postgres.garbage import collect_garbage
from harness_replay.backends.postgres.lease import HELD, Leases, PostgresLease, new_holder
from harness_replay.backends.postgres.tombstones import head_named, is_free
from harness_replay.errors import (
    LeaseLostError,
    SessionDeletedError,
    SessionExistsError,
    StoreError,
    WriteError,
)
from harness_replay.journal.backend import Entry

_VACANT = f"""(s.tip = 0 AND NOT {HELD}
    AND NOT EXISTS (SELECT FROM $schema.records r WHERE r.journal = s.journal))"""

_OCCUPANT = f"SELECT state, {_VACANT} FROM $schema.sessions s WHERE {head_named('$2')}"

_EVICT_VACANT = f"""
UPDATE $schema.sessions s SET id = NULL, state = 'deleting', holder = NULL, renewed_at = NULL
WHERE id = $2 AND state = 'live' AND {_VACANT}
"""

_BEGIN = f"""
INSERT INTO $schema.sessions (state, holder, renewed_at, lease)
SELECT 'staged', $1, clock_timestamp(), make_interval(secs => $2) WHERE {DURABLY}
RETURNING journal, holder, epoch, tip
"""

_COMMIT = f"""
UPDATE $schema.sessions
SET id = $2, state = 'live', holder = NULL, renewed_at = NULL, listed_at = written_at
WHERE journal = $1 AND state = 'staged' AND {is_free("$2")} AND {DURABLY} RETURNING journal
"""

_IS_NAMED = "SELECT FROM $schema.sessions WHERE journal = $1 AND id = $2"

_DISCARD = """
UPDATE $schema.sessions SET state = 'deleting', holder = NULL, renewed_at = NULL
WHERE journal = $1 AND state = 'staged'
"""


async def _check_vacant(database: Database, session_id: str) -> None:
    for state, vacant in await database.fetch(_OCCUPANT, session_id, uptime=True):
        if state != "live":
            raise SessionDeletedError.naming(session_id)
        if not vacant:
            raise SessionExistsError.naming(session_id)


async def stage_head(leases: Leases) -> Fence:
    [head] = await leases.database.fetch(_BEGIN, new_holder(), leases.seconds)
    return Fence(*head)


class PostgresStaging:
    def __init__(self, leases: Leases, session_id: str, fence: Fence) -> None:
        self._leases = leases
        self._database = leases.database
        self._session_id = session_id
        self._journal = fence.journal
        self._lease = PostgresLease(leases, session_id, fence)

    @classmethod
    async def begin(cls, leases: Leases, session_id: str) -> "PostgresStaging":
        await _check_vacant(leases.database, session_id)
        return cls(leases, session_id, await stage_head(leases))

    async def append(self, entries: Sequence[Entry]) -> None:
        with self._unless_abandoned():
            await self._lease.append(entries)

    async def put_blob(self, sha256: str, data: bytes) -> None:
        with self._unless_abandoned():
            await self._lease.put_blob(sha256, data)

    async def commit(self) -> None:
        fetch, session_id = self._database.fetch, self._session_id
        await fetch(_EVICT_VACANT, session_id, uptime=True)
        try:
            named = await fetch(_COMMIT, self._journal, session_id)
            # An attempt whose answer was lost may have done it.
            named = named or await fetch(_IS_NAMED, self._journal, session_id)
        except DatabaseError as error:
            if error.kind is not asyncpg.UniqueViolationError:
                raise WriteError(
                    f"session {session_id!r} is maybe written, whole or not at all: {error}",
                    session_id=session_id,
                ) from None
            named = None
        if named is None:
            await _check_vacant(self._database, session_id)
            raise SessionExistsError.naming(session_id)
        if not named:
            await _check_vacant(self._database, session_id)
            raise self._abandoned()

    async def discard(self) -> None:
        self._leases.forget(self._lease)
        try:
            await self._database.fetch(_DISCARD, self._journal)
            await collect_garbage(self._database)
        except StoreError as error:
            _tasks.log.warning("unused rows are left for the next import or delete: %s", error)

    @contextlib.contextmanager
    def _unless_abandoned(self) -> Iterator[None]:
        try:
            yield
        except LeaseLostError:
            raise self._abandoned() from None

    def _abandoned(self) -> WriteError:
        return WriteError(
            f"writing session {self._session_id!r} stalled for so long that it was taken for "
            "abandoned; nothing was written. Run it again",
            session_id=self._session_id,
        )
