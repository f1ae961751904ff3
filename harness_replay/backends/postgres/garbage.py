"""Freeing the rows of deleted sessions and of abandoned imports, a little at a time."""

from harness_replay.backends.postgres.database import Database
from harness_replay.backends.postgres.index import drop_entries
from harness_replay.backends.postgres.lease import HELD
from harness_replay.backends.postgres.tombstones import is_free, tombstone_of
from harness_replay.limits import MAX_SEQ

RECORDS_PER_STATEMENT = 5000
BLOB_PARTS_PER_STATEMENT = 16
# An import that was only held up should not lose its work to another.
ABANDONED_AFTER_SECONDS = 600

_CLAIM = f"""
WITH abandoned AS (
    UPDATE $schema.sessions s SET state = 'deleting', holder = NULL, renewed_at = NULL
    WHERE state = 'staged' AND NOT {HELD}
        AND renewed_at < now() - interval '{ABANDONED_AFTER_SECONDS} seconds'
    RETURNING journal
)
SELECT journal FROM abandoned
UNION ALL SELECT journal FROM $schema.sessions WHERE state = 'deleting'
"""

_REPLACED = "SELECT journal FROM $schema.sessions WHERE state = 'deleting' AND id IS NULL"

# From the last record down, each statement beginning below the one before: starting from one end
# every time would pass over all the dead rows again.
_FREE_RECORDS = f"""
WITH doomed AS (
    SELECT min(seq) AS low FROM (
        SELECT seq FROM $schema.records WHERE journal = $1 AND seq <= $2
        ORDER BY seq DESC LIMIT {RECORDS_PER_STATEMENT}) last_rows
), freed AS (
    DELETE FROM $schema.records WHERE journal = $1 AND seq BETWEEN (SELECT low FROM doomed) AND $2
)
SELECT low FROM doomed WHERE low IS NOT NULL
"""

# Gives what it found, not what it freed: another collector may have freed just those rows.
_FREE_BLOBS = f"""
WITH doomed AS (
    SELECT sha256, part FROM $schema.blobs WHERE journal = $1 LIMIT {BLOB_PARTS_PER_STATEMENT}
), freed AS (
    DELETE FROM $schema.blobs WHERE journal = $1 AND (sha256, part) IN (SELECT * FROM doomed)
)
SELECT part FROM doomed
"""

# A head with an id stays as its tombstone, unless the id has one.
_FINISH = f"""
WITH checkpoint AS (DELETE FROM $schema.checkpoints WHERE journal = $1),
    inbox AS (DELETE FROM $schema.requests WHERE journal = $1),
    needless AS (
        DELETE FROM $schema.sessions s
        WHERE journal = $1 AND state = 'deleting' AND (id IS NULL OR NOT {is_free("s.id")}))
UPDATE $schema.sessions s SET state = 'deleted', id = {tombstone_of("s.id")}
WHERE journal = $1 AND state = 'deleting' AND id IS NOT NULL AND {is_free("s.id")}
"""


async def collect_garbage(database: Database) -> None:
    """Also finishes what a killed process began. Safe for several to run at once."""
    for (journal,) in await database.fetch(_CLAIM, uptime=True):
        await _free(database, journal)


async def finish_rewrites(database: Database) -> None:
    """Free the journals that were replaced by a process which died before it had freed them."""
    for (journal,) in await database.fetch(_REPLACED):
        await _free(database, journal)


async def _free(database: Database, journal: int) -> None:
    await drop_entries(database, [journal])
    top = MAX_SEQ
    while freed := await database.fetch(_FREE_RECORDS, journal, top):
        top = freed[0][0] - 1
    while await database.fetch(_FREE_BLOBS, journal):
        pass
    await database.fetch(_FINISH, journal)
