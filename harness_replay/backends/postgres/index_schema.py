"""The index's tables, and the migration that adds them to a store.

It only adds, and the store's version stays 1, so the first release goes on working beside it.
That release knows nothing of the index, but it clears `listed_at` when it takes a lease and sets
it when it gives one back. So a head's marks, copies of `listed_at`, tell what is not indexed, and
an append changes no column that an index of PostgreSQL's covers.
"""

import asyncio
import time

import asyncpg

from harness_replay._tasks import log
from harness_replay.backends.postgres.database import Database, DatabaseError
from harness_replay.backends.postgres.schema import creation_lock
from harness_replay.backends.postgres.tombstones import HIDE_IDS

TABLES = ("index_entries", "index_labels", "index_passages")
# While the migration waits for `sessions`, appends wait behind it.
LOCK_MILLISECONDS = 500
ATTEMPTS = 3
RETRY_SECONDS = 60.0

# Tells the trigger that a change to the tables is the library's own.
OWN_CHANGE = "set_config('harness_replay.indexing', 'on', true)"
# What a head's marks are while the index has nothing to do for it. No mark equals a held one's.
DUE_MARK = "CASE WHEN state = 'live' THEN coalesce(listed_at, '-infinity') ELSE 'infinity' END"


def is_unmarked(mark: str) -> str:
    """Spelled so that the planner takes it for rare, and uses the partial index."""
    return f"nullif({mark} IS DISTINCT FROM {DUE_MARK}, true) IS NULL"


_IS_WHOLE = f"""(SELECT count(*) = {len(TABLES)} FROM pg_catalog.pg_tables
    WHERE schemaname = {{name}} AND tablename IN {TABLES})"""

_CLEAR_MARKS = """UPDATE $schema.sessions SET labels_mark = NULL, text_mark = NULL
    WHERE labels_mark IS NOT NULL OR text_mark IS NOT NULL"""

CLEAR = f"""
SELECT {OWN_CHANGE};
TRUNCATE {", ".join(f"$schema.{table}" for table in TABLES)};
{_CLEAR_MARKS}
"""

_TRIGGERS = "".join(
    f"CREATE TRIGGER spoiled AFTER UPDATE OR DELETE OR TRUNCATE ON $schema.{table} "
    "EXECUTE FUNCTION $schema.index_spoiled();\n"
    for table in TABLES
)

_STATEMENTS = f"""
ALTER TABLE $schema.sessions
    ADD COLUMN IF NOT EXISTS labels_mark timestamptz,
    ADD COLUMN IF NOT EXISTS text_mark timestamptz;
DROP TABLE IF EXISTS {", ".join(f"$schema.{table}" for table in TABLES)};
{_CLEAR_MARKS};
{HIDE_IDS};
CREATE INDEX IF NOT EXISTS sessions_labels_due ON $schema.sessions (id)
    WHERE {is_unmarked("labels_mark")};
CREATE INDEX IF NOT EXISTS sessions_text_due ON $schema.sessions (id)
    WHERE {is_unmarked("text_mark")};

CREATE TABLE $schema.index_entries (
    entry bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    journal bigint NOT NULL UNIQUE,
    labels_seq bigint NOT NULL DEFAULT -1,
    text_seq bigint NOT NULL DEFAULT 0
);
CREATE TABLE $schema.index_labels (
    entry bigint NOT NULL REFERENCES $schema.index_entries ON DELETE CASCADE,
    label bigint NOT NULL,
    rank bigint NOT NULL,
    id text COLLATE "C" NOT NULL,
    PRIMARY KEY (entry, label)
);
CREATE INDEX index_labels_by_time ON $schema.index_labels (label, rank, id);
CREATE INDEX index_labels_by_id ON $schema.index_labels (label, id);
CREATE TABLE $schema.index_passages (
    entry bigint NOT NULL REFERENCES $schema.index_entries ON DELETE CASCADE,
    seq bigint NOT NULL,
    key bigint NOT NULL,
    part integer NOT NULL,
    text text COLLATE "C",
    grams smallint[] NOT NULL,
    PRIMARY KEY (entry, seq, part)
);
CREATE INDEX index_passages_by_gram ON $schema.index_passages USING gin (grams)
    WITH (gin_pending_list_limit = 1024);

CREATE OR REPLACE FUNCTION $schema.index_spoiled() RETURNS trigger LANGUAGE plpgsql AS $body$
BEGIN
    IF current_setting('harness_replay.indexing', true) IS DISTINCT FROM 'on' THEN
        PERFORM {OWN_CHANGE};
        DELETE FROM $schema.index_entries;
        {_CLEAR_MARKS};
    END IF;
    RETURN NULL;
END $body$;
{_TRIGGERS}
FOR granted IN
    SELECT privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
    FROM pg_catalog.pg_class, aclexplode(relacl) WHERE oid = '$schema.sessions'::regclass
LOOP
    EXECUTE format('GRANT %s ON {", ".join(f"$schema.{table}" for table in TABLES)} TO %s',
        granted.privilege_type, granted.role);
END LOOP;
"""

_MIGRATE = f"""
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SELECT pg_advisory_xact_lock({{lock}});
SET LOCAL lock_timeout = {LOCK_MILLISECONDS};
DO $$ DECLARE granted record; BEGIN IF NOT {_IS_WHOLE} THEN {_STATEMENTS} END IF; END $$
"""


class Migration:
    """A store works without its index, so a migration that fails is only tried again later."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._failed_at: float | None = None

    async def run(self) -> bool:
        if self._failed_at is not None and time.monotonic() - self._failed_at < RETRY_SECONDS:
            return False
        database = self._database
        [(is_whole,)] = await database.fetch(
            f"SELECT {_IS_WHOLE}".format(name="$1"), database.schema
        )
        script = _MIGRATE.format(lock=creation_lock(database), name=f"'{database.schema}'")
        for attempts_left in reversed(range(0 if is_whole else ATTEMPTS)):
            try:
                await database.run_script(script)
                break
            except DatabaseError as error:
                if error.kind is asyncpg.LockNotAvailableError and attempts_left:
                    await asyncio.sleep(LOCK_MILLISECONDS / 1000)
                    continue
                self._failed_at = time.monotonic()
                log.warning(
                    "the index was not added to schema %r, so filters and searches read every "
                    "session: %s; run `harness-replay index` as the role that owns the tables",
                    database.schema,
                    error,
                )
                return False
        return True
