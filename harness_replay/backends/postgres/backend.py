"""The backend itself: heads, listings, the inbox and deletion."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection

import asyncpg

from harness_replay import _tasks
from harness_replay.backends.postgres.address import Address, read_address
from harness_replay.backends.postgres.appends import Fence
from harness_replay.backends.postgres.database import DURABLY, Database
from harness_replay.backends.postgres.garbage import collect_garbage, finish_rewrites
from harness_replay.backends.postgres.index import PostgresIndex
from harness_replay.backends.postgres.lease import (
    HELD,
    KEEP_CHECKPOINT,
    Leases,
    PostgresLease,
    checkpoint_args,
    new_holder,
)
from harness_replay.backends.postgres.relay import PostgresRelay
from harness_replay.backends.postgres.rewriting import PostgresRewrite
from harness_replay.backends.postgres.schema import (
    WRITTEN_AT,
    checked_schema_name,
    checksums,
    id_key,
    prepare_schema,
    split_schema,
)
from harness_replay.backends.postgres.snapshot import PostgresSnapshot
from harness_replay.backends.postgres.staging import PostgresStaging, stage_head
from harness_replay.backends.postgres.tombstones import (
    HIDE_IDS,
    RETIRE,
    RETIRED_NAMES,
    head_named,
    is_free,
    tombstone_of,
)
from harness_replay.errors import LeaseHeldError, SessionDeletedError, StoreError
from harness_replay.journal.backend import BlobPointer, Checkpoint, SessionStat
from harness_replay.journal.dialect import NATIVE
from harness_replay.limits import MAX_SEQ, Limits

HEADS_PER_STATEMENT = 1000

# Journals are numbered anew in a table that was emptied or made again, and on another server.
_NUMBERING = "pg_relation_filenode(s.tableoid), pg_postmaster_start_time()"

_HEADS = f"""
SELECT wanted, s.state, s.tip, s.size_bytes, {HELD}, c.seq, c.crc, c.idle,
    CASE WHEN $3 THEN c.state END, s.journal, {_NUMBERING}, {WRITTEN_AT}
FROM unnest($2::text[]) wanted
    CROSS JOIN LATERAL (SELECT *, tableoid FROM $schema.sessions WHERE {head_named("wanted")}) s
    LEFT JOIN LATERAL (SELECT * FROM $schema.checkpoints WHERE journal = s.journal LIMIT 1) c
        ON true
"""

_IDS = """
SELECT id FROM $schema.sessions WHERE id > $1 AND state = 'live' ORDER BY id LIMIT $2
"""

# An index on written_at would cost every append. So a released session is found by listed_at,
# a copy of it, and only those that have a holder are sorted.
_RECENT_IDS = f"""
WITH start AS (
    SELECT coalesce(
        (SELECT written_at FROM $schema.sessions WHERE {head_named("$1")}), 'infinity') AS at
)
SELECT id FROM (
    (SELECT id, written_at FROM $schema.sessions
     WHERE state = 'live' AND listed_at IS NULL AND written_at <= (SELECT at FROM start)
        AND (written_at < (SELECT at FROM start) OR id > $1))
    UNION ALL
    (SELECT id, listed_at FROM $schema.sessions
     WHERE state = 'live' AND listed_at <= (SELECT at FROM start)
        AND (listed_at < (SELECT at FROM start) OR id > $1)
     ORDER BY listed_at DESC, id LIMIT $2)
) candidates ORDER BY written_at DESC, id LIMIT $2
"""

_UNSETTLED_IDS = "SELECT id FROM $schema.sessions WHERE state = 'live' AND NOT idle ORDER BY id"

_ACTIVE_IDS = """
SELECT id FROM $schema.sessions WHERE state = 'live' AND NOT idle
    AND (holder IS NOT NULL OR written_at > now() - make_interval(secs => $1))
"""

# The first condition spares a waiting writer the row lock that a conflict takes.
_ACQUIRE = f"""
INSERT INTO $schema.sessions AS s (id, state, holder, renewed_at, lease)
SELECT $2::text, 'live', $3::bigint, clock_timestamp(), make_interval(secs => $4)
WHERE NOT EXISTS (SELECT FROM $schema.sessions s WHERE id = $2 AND holder <> $3 AND {HELD})
    AND {is_free("$2")} AND {DURABLY}
ON CONFLICT (id) DO UPDATE
SET epoch = s.epoch + (s.holder IS DISTINCT FROM $3)::integer, holder = $3,
    renewed_at = clock_timestamp(), lease = excluded.lease, idle = false, listed_at = NULL
WHERE s.state = 'live' AND (s.holder = $3 OR NOT {HELD})
RETURNING journal, holder, epoch, tip
"""

_JOURNAL = "(SELECT journal FROM $schema.sessions WHERE id = $1)"

_BLOB_PART = f"""
SELECT data FROM $schema.blobs WHERE journal = {_JOURNAL} AND sha256 = $2 AND part = $3
"""

# The suffixes are id keys without their journal.
_FIND = f"""
SELECT s.state, wanted.place,
    (SELECT seq FROM $schema.records
     WHERE id_key = int8send(s.journal) || decode(wanted.suffix, 'hex'))
FROM (SELECT journal, state FROM $schema.sessions WHERE {head_named("$1")}) s,
    unnest($2::text[]) WITH ORDINALITY AS wanted(suffix, place)
"""

_REMEMBER = f"""
WITH head AS (
    UPDATE $schema.sessions s SET idle = $4::boolean
    WHERE id = $6 AND state = 'live' AND tip = $2::bigint AND NOT {HELD}
        AND journal = coalesce($7, journal)
    RETURNING journal
) {KEEP_CHECKPOINT}"""

# The lock keeps a request from arriving after a delete has emptied the inbox.
_POST = f"""
WITH head AS (
    SELECT journal, state FROM $schema.sessions WHERE {head_named("$1")} FOR SHARE
), posted AS (
    INSERT INTO $schema.requests (journal, id, request)
    SELECT journal, $2, $3 FROM head WHERE state = 'live'
    ON CONFLICT (journal, id) DO UPDATE SET request = excluded.request
)
SELECT state FROM head
"""

_INBOX = f"SELECT id, request FROM $schema.requests WHERE journal = {_JOURNAL} ORDER BY arrival"

_WITHDRAW = f"DELETE FROM $schema.requests WHERE journal = {_JOURNAL} AND id = $2"

_WITH_REQUESTS = """
SELECT id FROM $schema.sessions s
WHERE id = ANY($1::text[]) AND EXISTS (SELECT FROM $schema.requests WHERE journal = s.journal)
"""

# The holder stays on the tombstone, so that a repeated attempt still reports its own success.
_DELETE = f"""
UPDATE $schema.sessions s SET state = CASE state WHEN 'live' THEN 'deleting' ELSE state END,
    holder = $3, renewed_at = NULL
WHERE id IN ($2, {tombstone_of("$2")}) AND {DURABLY}
    AND (holder = $3 OR (state = 'live' AND tip = coalesce($4, tip) AND NOT {HELD}))
RETURNING journal
"""


class PostgresBackend:
    dialect = NATIVE

    def __init__(self, database: Database, limits: Limits, index: PostgresIndex) -> None:
        self._database = database
        self.index = index
        self._leases = Leases(database, limits.lease_seconds)
        self.relay = PostgresRelay(database)
        # By session id, the seqs at which this harness's reads have met damage.
        self._damage: dict[str, set[int]] = {}

    @classmethod
    async def open(
        cls,
        target: "str | asyncpg.Pool",
        limits: Limits,
        *,
        read_only: bool,
        schema: str,
        listen_url: str | None,
    ) -> "PostgresBackend":
        if not isinstance(target, (str, asyncpg.Pool)):
            raise TypeError(f"expected a URL or an asyncpg.Pool, not {type(target).__name__}")
        source: Address | asyncpg.Pool
        if isinstance(target, str):
            url, schema = split_schema(target, schema)
            source = await asyncio.to_thread(read_address, url)
        else:
            source = target
        listen_address = None
        if listen_url is not None:
            url, _ = split_schema(listen_url, schema)
            listen_address = await asyncio.to_thread(read_address, url)
        schema = checked_schema_name(schema)
        database = Database(source, schema, limits.outage_seconds, listen_address)
        index = PostgresIndex(database, read_only=read_only)
        try:
            await database.open(read_only=read_only)
            await prepare_schema(database, read_only=read_only)
            if not read_only:
                await index.migration.run()
                with contextlib.suppress(StoreError):  # The next writer, or a prune, tries again.
                    await finish_rewrites(database)
        except BaseException:
            await _tasks.result_of(_tasks.start(database.aclose()))
            raise
        return cls(database, limits, index)

    async def aclose(self) -> None:
        await self._leases.aclose()
        await self.relay.aclose()
        await self._database.aclose()

    async def snapshot(self, session_id: str) -> PostgresSnapshot:
        return await PostgresSnapshot.take(self._database, session_id)

    async def get_blob(self, session_id: str, pointer: BlobPointer) -> bytes:
        parts: list[bytes] = []
        size = 0
        # One part more than the size calls for, so that a blob that has grown is noticed.
        while size <= pointer.size and (
            rows := await self._database.fetch(_BLOB_PART, session_id, pointer.key, len(parts))
        ):
            parts.append(rows[0][0])
            size += len(parts[-1])
        if not parts:
            await self.snapshot(session_id)  # Says so if the session was deleted meanwhile.
            raise LookupError("the database has no such blob")
        return b"".join(parts)

    async def session_ids(self, *, after: str | None, limit: int, recent: bool) -> list[str]:
        statement = _RECENT_IDS if recent else _IDS
        rows = await self._database.fetch(statement, after or "", min(limit, MAX_SEQ))
        return [row[0] for row in rows]

    async def retired_names(self, *, after: str | None, limit: int) -> list[str]:
        return [row[0] for row in await self._database.fetch(RETIRED_NAMES, after or "", limit)]

    async def retire(self, names: Collection[str]) -> None:
        await self._database.fetch(RETIRE, list(names))

    async def unsettled_ids(self) -> list[str]:
        return [row[0] for row in await self._database.fetch(_UNSETTLED_IDS)]

    async def active_ids(self, seconds: float) -> list[str]:
        return [row[0] for row in await self._database.fetch(_ACTIVE_IDS, seconds)]

    async def heads(
        self, session_ids: Collection[str], *, checkpoints: bool = False
    ) -> dict[str, SessionStat]:
        names = list(session_ids)
        heads = {}
        for start in range(0, len(names), HEADS_PER_STATEMENT):
            some = names[start : start + HEADS_PER_STATEMENT]
            for row in await self._database.fetch(_HEADS, some, checkpoints, uptime=True):
                damage = tuple(sorted(self._damage.get(row[0], ())))
                heads[row[0]] = _head(row)._replace(
                    edition=row[-4:-1], written_at=row[-1], damage_met_at=damage
                )
        return heads

    async def set_damaged(self, session_id: str, seq: int, *, damaged: bool, save: bool) -> None:
        """The database has no place for it, so only this harness's listings learn of it."""
        seqs = self._damage.pop(session_id, set())
        if seqs := (seqs | {seq} if damaged else seqs - {seq}):
            self._damage[session_id] = seqs

    async def acquire(self, session_id: str) -> PostgresLease | None:
        args = (session_id, new_holder(), self._leases.seconds)
        rows = await self._database.fetch(_ACQUIRE, *args, uptime=True)
        if not rows:
            await self.snapshot(session_id)  # Says so if it is deleted, not held.
            return None
        lease = PostgresLease(self._leases, session_id, Fence(*rows[0]))
        try:
            snapshot = await self.snapshot(session_id)
            if snapshot.fault is not None:
                raise snapshot.fault
            if snapshot.tip:
                await snapshot.read(snapshot.tip, snapshot.tip)
        except Exception as error:
            await lease.release(None)
            if isinstance(error, SessionDeletedError):  # Just now, so this head is a second one.
                await self.delete(session_id)
            raise
        return lease

    async def find(self, session_id: str, record_ids: Collection[str]) -> dict[str, int]:
        ids = list(record_ids)
        suffixes = [id_key(0, record_id)[8:].hex() for record_id in ids]
        rows = await self._database.fetch(_FIND, session_id, suffixes)
        if rows and rows[0][0] != "live":
            raise SessionDeletedError.naming(session_id)
        return {ids[place - 1]: seq for _, place, seq in rows if seq is not None}

    async def remember(
        self, session_id: str, checkpoint: Checkpoint, edition: object = None
    ) -> None:
        journal = edition[0] if isinstance(edition, tuple) else None
        args = (*checkpoint_args(session_id, checkpoint), session_id, journal)
        with contextlib.suppress(StoreError):
            await self._database.attempt(_REMEMBER, self._database.uptime_seconds, *args)

    async def post(self, session_id: str, request_id: str, request: bytes) -> None:
        args = (session_id, request_id, request)
        rows = await self._database.fetch(_POST, *args, sent_bytes=len(request))
        if rows and rows[0][0] != "live":
            raise SessionDeletedError.naming(session_id)

    async def inbox(self, session_id: str) -> dict[str, bytes]:
        return {row[0]: row[1] for row in await self._database.fetch(_INBOX, session_id)}

    async def withdraw(self, session_id: str, request_id: str) -> None:
        await self._database.fetch(_WITHDRAW, session_id, request_id)

    async def ids_with_requests(self, session_ids: Collection[str]) -> list[str]:
        found = {row[0] for row in await self._database.fetch(_WITH_REQUESTS, list(session_ids))}
        return [session_id for session_id in session_ids if session_id in found]

    async def stage(self, session_id: str) -> PostgresStaging:
        return await PostgresStaging.begin(self._leases, session_id)

    async def rewrite(self, session_id: str) -> PostgresRewrite | None:
        if (old := await self.acquire(session_id)) is None:
            return None
        try:
            return PostgresRewrite(self._leases, session_id, await stage_head(self._leases), old)
        except StoreError:
            await old.release(None)
            raise

    async def delete(self, session_id: str, *, if_version: object = None) -> bool:
        # A version of another type is nobody's.
        tip = if_version if if_version is None or isinstance(if_version, int) else -1
        while not (
            rows := await self._database.fetch(_DELETE, session_id, new_holder(), tip, uptime=True)
        ):
            head = (await self.heads([session_id])).get(session_id)
            if head is not None and head.held:
                raise LeaseHeldError.naming(session_id)
            if head is None or head.deleted or tip not in (None, head.version):
                break
        await collect_garbage(self._database)
        return bool(rows)

    async def sweep(self) -> None:
        await collect_garbage(self._database)
        await self._database.script(HIDE_IDS)

    async def scavenge(self, session_id: str) -> AsyncIterator[bytes]:
        snapshot = await self.snapshot(session_id)
        async for line in snapshot.scavenge():
            yield line


def _head(row: asyncpg.Record) -> SessionStat:
    session_id, state, tip, size_bytes, held, seq, crc, idle, folded, *_ = row
    if state != "live":
        return SessionStat(0, None, held=False, deleted=True)
    if folded is None:
        return SessionStat(size_bytes, tip, held, current=seq == tip)
    if seq > tip or checksums(session_id, seq, [folded]) != [crc]:
        return SessionStat(size_bytes, tip, held)
    return SessionStat(size_bytes, tip, held, False, Checkpoint(seq, folded, idle), seq == tip)
