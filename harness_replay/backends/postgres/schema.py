"""The stored format: the tables, their version, and the recipes for keys and checksums."""

import functools
import hashlib
import itertools
import re
import zlib
from collections.abc import Iterable
from urllib.parse import unquote

from harness_replay.backends.postgres.database import DURABLY, Database, DatabaseError
from harness_replay.errors import StoreError

VERSION = 1
ID_KEY_BYTES = 24
DEFAULT_SCHEMA = "harness_replay"

# `SessionStat.written_at` of the head `s`.
WRITTEN_AT = "(extract(epoch FROM s.written_at) * 1000000)::bigint"

_TABLES = """
CREATE TABLE $schema.harness_replay_version (version integer PRIMARY KEY);
INSERT INTO $schema.harness_replay_version VALUES (1);

CREATE TABLE $schema.sessions (
    journal bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    id text COLLATE "C" UNIQUE,
    state text NOT NULL,
    tip bigint NOT NULL DEFAULT 0,
    size_bytes bigint NOT NULL DEFAULT 0,
    epoch bigint NOT NULL DEFAULT 1,
    holder bigint,
    renewed_at timestamptz,
    lease interval,
    idle boolean NOT NULL DEFAULT false,
    written_at timestamptz NOT NULL DEFAULT now(),
    listed_at timestamptz
) WITH (fillfactor = 70);
CREATE INDEX sessions_unsettled ON $schema.sessions (id) WHERE state = 'live' AND NOT idle;
CREATE INDEX sessions_recent ON $schema.sessions (listed_at, journal) WHERE state = 'live';
CREATE INDEX sessions_garbage ON $schema.sessions (state) WHERE state IN ('staged', 'deleting');

CREATE TABLE $schema.records (
    journal bigint NOT NULL REFERENCES $schema.sessions,
    seq bigint NOT NULL,
    crc bigint NOT NULL,
    id_key bytea NOT NULL UNIQUE,
    line bytea NOT NULL,
    PRIMARY KEY (journal, seq)
);

CREATE TABLE $schema.blobs (
    journal bigint NOT NULL REFERENCES $schema.sessions,
    sha256 text COLLATE "C" NOT NULL,
    part integer NOT NULL,
    data bytea NOT NULL,
    PRIMARY KEY (journal, sha256, part)
);
ALTER TABLE $schema.blobs ALTER data SET STORAGE EXTERNAL;

CREATE TABLE $schema.checkpoints (
    journal bigint PRIMARY KEY REFERENCES $schema.sessions,
    seq bigint NOT NULL,
    crc bigint NOT NULL,
    idle boolean NOT NULL,
    state bytea NOT NULL
);

CREATE TABLE $schema.requests (
    journal bigint NOT NULL REFERENCES $schema.sessions,
    id text COLLATE "C" NOT NULL,
    arrival bigint GENERATED ALWAYS AS IDENTITY,
    request bytea NOT NULL,
    PRIMARY KEY (journal, id)
);
"""

_EXISTS = """SELECT FROM pg_catalog.pg_tables
    WHERE schemaname = {name} AND tablename = 'harness_replay_version'"""

_ANY_TABLE = """SELECT FROM pg_catalog.pg_tables
    WHERE schemaname NOT IN ('pg_catalog', 'information_schema') LIMIT 1"""

# CREATE SCHEMA IF NOT EXISTS would need the right to create one even where it exists.
_CREATE = f"""
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SELECT pg_advisory_xact_lock({{lock}}), {DURABLY};
DO $$ BEGIN
    IF NOT EXISTS (SELECT FROM pg_catalog.pg_namespace WHERE nspname = {{name}}) THEN
        CREATE SCHEMA $schema;
    END IF;
    IF NOT EXISTS ({_EXISTS}) THEN {_TABLES} END IF;
END $$
"""


def checked_schema_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"schema must be text, not {type(name).__name__}")
    if not re.fullmatch(r"(?!pg_)[A-Za-z0-9_-]{1,63}", name):
        raise ValueError(
            "schema must be 1 to 63 ASCII letters, digits, '_' or '-', and not begin with 'pg_'"
        )
    return name


def split_schema(url: str, given: str) -> tuple[str, str]:
    """Take `schema=` out of a URL's query, so that one string can name any store."""
    address, _, query = url.partition("?")
    parameters = query.split("&")
    named = {unquote(p.removeprefix("schema=")) for p in parameters if p.startswith("schema=")}
    if not named:
        return url, given
    if len(named | ({given} - {DEFAULT_SCHEMA})) > 1:
        raise ValueError("two schemas are named; give it either in the URL or as schema=")
    rest = "&".join(p for p in parameters if not p.startswith("schema="))
    return f"{address}?{rest}" if rest else address, named.pop()


async def prepare_schema(database: Database, *, read_only: bool) -> None:
    """To a reader, a database with no tables at all is a store that nobody has written yet."""
    if await _has_tables(database):
        return
    if not read_only:
        await _create(database)
        await _has_tables(database)
    elif not await database.fetch(_ANY_TABLE):
        database.has_tables = functools.partial(_has_tables, database)
    elif not await _has_tables(database):
        raise StoreError(
            f"the database has no store in schema {database.schema!r}; check the URL and the "
            "schema, or connect once without read_only=True to create it"
        )


async def _has_tables(database: Database) -> bool:
    fetch = functools.partial(database.fetch, needs_tables=False)
    if not await fetch(_EXISTS.format(name="$1"), database.schema):
        return False
    [(version,)] = await fetch("SELECT max(version) FROM $schema.harness_replay_version")
    if version != VERSION:
        raise StoreError(
            f"schema {database.schema!r} has format version {version}, and this release reads "
            f"version {VERSION}; upgrade harness-replay"
        )
    database.has_tables = None
    return True


def creation_lock(database: Database) -> int:
    """The advisory lock under which a schema's tables are made."""
    return zlib.crc32(f"harness_replay:{database.schema}".encode())


async def _create(database: Database) -> None:
    try:
        await database.script(
            _CREATE.format(lock=creation_lock(database), name=f"'{database.schema}'")
        )
    except DatabaseError as error:
        raise StoreError(
            f"cannot create the tables of schema {database.schema!r} in {error}; "
            "connect once as a role that may, to a schema of its own"
        ) from None


def id_key(journal: int, record_id: str) -> bytes:
    """Fits an index whatever the id holds. A journal's keys lie together, to spare the cache."""
    digest = hashlib.sha256(record_id.encode("utf-8", "surrogatepass")).digest()
    return journal.to_bytes(8, "big") + digest[:16]


def checksums(session_id: str, first: int, lines: Iterable[bytes]) -> list[int]:
    """CRC-32s that begin from the session and the seq, so a line is valid in one place only."""
    return list(map(zlib.crc32, lines, itertools.count(zlib.crc32(session_id.encode()) + first)))
