"""The index of a PostgreSQL store: B-trees over labels, and a GIN index over the grams of text.

Rows hang from an entry, which is made before a journal is read. Forgetting a session deletes the
entry, so what a slow reader brings later has nothing to hang from.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import asyncpg

from harness_replay.backends.grams import grams_of, wanted_grams
from harness_replay.backends.postgres.database import Database, DatabaseError, Rows, numbers
from harness_replay.backends.postgres.index_schema import (
    CLEAR,
    DUE_MARK,
    OWN_CHANGE,
    Migration,
    is_unmarked,
)
from harness_replay.backends.postgres.schema import WRITTEN_AT
from harness_replay.journal.index import (
    MAX_RARE_PASSAGES,
    Backlog,
    IndexUnusableError,
    IndexUpdate,
    Known,
    Passage,
    Place,
    Selection,
)
from harness_replay.limits import KIB

CHARS_PER_STATEMENT = 256 * KIB
PASSAGES_PER_DELETE = 2000
DELETED_PER_STATEMENT = 1000
MIN_UPDATES_TO_VACUUM = 2000

_IS_MISSING = (asyncpg.UndefinedTableError, asyncpg.UndefinedColumnError)
_IS_UNUSABLE = (asyncpg.SyntaxOrAccessError, asyncpg.InternalServerError)

# Spelled so that no planner, misled by the statistics of a small table, takes the index by time.
_IS_LIVE = "state || '' = 'live'"

_MARKS = {False: "labels_mark", True: "text_mark"}
# Whether the entry `e` has all of the head `s`. Text counts only with labels, by which it is found.
_HAS_ALL = {
    False: "e.labels_seq = s.tip",
    True: "e.labels_seq = s.tip AND e.text_seq = s.tip AND s.tip > 0",
}

_BEHIND = f"""
SELECT id, -rank FROM (
    SELECT id, -{WRITTEN_AT} AS rank FROM $schema.sessions s WHERE {{unmarked}} AND {_IS_LIVE}
        AND (listed_at IS NOT NULL OR (
            SELECT {{has_all}} FROM $schema.index_entries e WHERE journal = s.journal) IS NOT TRUE)
) behind WHERE {{after}} ORDER BY {{order}} LIMIT $3
"""

# An earlier release deletes a session without its entry.
_DELETED = f"""
SELECT journal FROM $schema.sessions WHERE {is_unmarked("labels_mark")} AND state = 'deleted'
ORDER BY id LIMIT {DELETED_PER_STATEMENT}
"""

_RARE = f"""
SELECT entry, strpos(text, $2) > 0 FROM $schema.index_passages
WHERE grams @> $1::text::smallint[] LIMIT (SELECT {MAX_RARE_PASSAGES + 1})
"""

_AMONG = """unnest({entries}::text::bigint[]) AS rare(number), LATERAL (
    SELECT * FROM $schema.index_labels WHERE entry = number AND label = {label} LIMIT 1) l"""

_HOLDS = """(SELECT true FROM $schema.index_passages
    WHERE entry = l.entry AND strpos(text, {needle}) > 0 ORDER BY seq LIMIT 1)"""

_KNOWN = """
SELECT s.id, e.text_seq, p.seq, p.key, CASE WHEN p.text IS NOT NULL THEN '' END
FROM $schema.sessions s JOIN $schema.index_entries e USING (journal) LEFT JOIN LATERAL (
    SELECT * FROM $schema.index_passages
    WHERE entry = e.entry AND seq <= e.text_seq AND (text IS NULL OR strpos(text, $2) > 0)
    ORDER BY seq, part
) p ON true WHERE s.id = ANY($1::text[]) AND e.text_seq > 0 ORDER BY p.seq
"""

_ADD_ENTRIES = f"""
INSERT INTO $schema.index_entries (journal)
SELECT journal FROM $schema.sessions WHERE id = ANY($1::text[]) AND {_IS_LIVE} ORDER BY journal
ON CONFLICT DO NOTHING
"""

_BACKLOGS = f"""
SELECT s.id, e.text_seq, s.tip, e.entry, {WRITTEN_AT}, {{has_all}}
FROM $schema.sessions s JOIN $schema.index_entries e USING (journal)
WHERE s.id = ANY($1::text[]) AND {_IS_LIVE}
"""

_ADD_PASSAGES = """
INSERT INTO $schema.index_passages (entry, seq, key, part, text, grams)
SELECT entry, seq, key, part, text, grams::smallint[]
FROM unnest($1::text::bigint[], $2::text::bigint[], $3::text::bigint[], $4::text::bigint[],
    $5::text[], $6::text[]) AS sent(entry, seq, key, part, text, grams)
WHERE entry IN (
    SELECT entry FROM $schema.index_entries WHERE entry = ANY($1::text::bigint[]) FOR KEY SHARE)
ORDER BY entry, seq, part ON CONFLICT DO NOTHING
"""

_ADVANCE_TEXT = f"""
WITH sent AS (
    SELECT * FROM unnest($1::text::bigint[], $2::text::bigint[], $3::text::bigint[])
        AS sent(entry, first, last)
), advanced AS (
    UPDATE $schema.index_entries e SET text_seq = last FROM sent
    WHERE e.entry = sent.entry AND text_seq BETWEEN first - 1 AND last AND e.entry = ANY(ARRAY(
        SELECT entry FROM $schema.index_entries WHERE entry = ANY($1::text::bigint[])
        ORDER BY entry FOR NO KEY UPDATE))
) SELECT {OWN_CHANGE}
"""

# Only while the journal is as it was, so older labels never replace newer ones. A label that a
# rival has just added may stay, which only makes one candidate more.
_SET_LABELS = f"""
WITH heads AS (
    SELECT * FROM unnest($1::text::bigint[], $2::text::bigint[], $3::text::bigint[], $4::text[])
        AS heads(entry, tip, rank, id)
), sent AS (
    SELECT * FROM unnest($5::text::bigint[], $6::text::bigint[]) AS sent(entry, label)
), advanced AS (
    UPDATE $schema.index_entries e SET labels_seq = heads.tip FROM heads
    WHERE e.entry = heads.entry AND labels_seq < heads.tip
        AND heads.tip = (SELECT tip FROM $schema.sessions WHERE journal = e.journal)
        AND e.entry = ANY(ARRAY(
            SELECT entry FROM $schema.index_entries WHERE entry = ANY($1::text::bigint[])
            ORDER BY entry FOR NO KEY UPDATE))
    RETURNING heads.*
), dropped AS (
    DELETE FROM $schema.index_labels WHERE entry = ANY(ARRAY(SELECT entry FROM advanced))
        AND (entry, label) NOT IN (SELECT * FROM sent)
), added AS (
    INSERT INTO $schema.index_labels
    SELECT entry, label, rank, id FROM sent JOIN advanced USING (entry)
    ON CONFLICT (entry, label) DO UPDATE SET rank = excluded.rank
) SELECT {OWN_CHANGE}
"""

# It passes over a head that is held or locked, so no writer waits for it.
_MARK = f"""
WITH done AS MATERIALIZED (
    SELECT e.journal, e.text_seq = s.tip AND s.tip > 0 AS has_text FROM (
        SELECT * FROM $schema.index_entries WHERE entry = ANY($1::text::bigint[])
        FOR KEY SHARE SKIP LOCKED
    ) e, LATERAL (
        SELECT tip FROM $schema.sessions
        WHERE journal = e.journal AND {_IS_LIVE} AND num_nulls(listed_at) = 0
        FOR NO KEY UPDATE SKIP LOCKED
    ) s WHERE {_HAS_ALL[False]}
)
UPDATE $schema.sessions SET labels_mark = listed_at, text_mark = CASE
    WHEN journal IN (SELECT journal FROM done WHERE has_text) THEN listed_at ELSE text_mark END
WHERE journal = ANY(ARRAY(SELECT journal FROM done))
"""

# After much indexing, queries would step over dead rows, by old statistics, until autovacuum came.
_VACUUM = """
VACUUM (ANALYZE, SKIP_LOCKED, TRUNCATE false)
    $schema.sessions, $schema.index_entries, $schema.index_labels, $schema.index_passages
"""

_JOURNALS = "SELECT journal FROM $schema.sessions WHERE id = ANY($1::text[])"

# The entry is taken off its journal first, and its rows go a few at a time. Until they have all
# gone its journal is below zero, so that whoever comes next finishes the work.
_DETACH = f"""
WITH detached AS (
    UPDATE $schema.index_entries SET journal = -entry WHERE journal = ANY($1::text::bigint[])
) SELECT {OWN_CHANGE}
"""

_UNMARK = f"""
UPDATE $schema.sessions
SET labels_mark = CASE WHEN state <> 'live' THEN {DUE_MARK} END,
    text_mark = CASE WHEN state <> 'live' THEN {DUE_MARK} END
WHERE journal = ANY($1::text::bigint[])
"""

_FREE_PASSAGES = f"""
WITH doomed AS (
    SELECT entry, seq, part FROM $schema.index_passages
    WHERE entry = ANY(ARRAY(SELECT entry FROM $schema.index_entries WHERE journal < 0))
    LIMIT {PASSAGES_PER_DELETE}
), freed AS (
    DELETE FROM $schema.index_passages WHERE (entry, seq, part) IN (SELECT * FROM doomed)
) SELECT count(*), {OWN_CHANGE} FROM doomed
"""

_FREE_ENTRIES = f"""
WITH freed AS (DELETE FROM $schema.index_entries WHERE journal < 0) SELECT {OWN_CHANGE}
"""


def detaching(journals: str) -> str:
    """A script that takes the sessions of a query's `journal`s out of the index, as one change.

    A transaction that rewrites journals in place must run it. `drop_entries` then frees the rows.
    """
    return ";".join(
        statement.replace("$1::text::bigint[]", f"ARRAY({journals})")
        for statement in (_DETACH, _UNMARK)
    )


async def drop_entries(database: Database, journals: Sequence[int]) -> None:
    """Also finishes what a killed process began. A store that has no index has nothing to drop."""
    try:
        if journals:
            await database.script(detaching(f"SELECT unnest('{numbers(journals)}'::bigint[])"))
        while (await database.fetch(_FREE_PASSAGES))[0][0] == PASSAGES_PER_DELETE:
            pass
        await database.fetch(_FREE_ENTRIES)
    except DatabaseError as error:
        if not issubclass(error.kind, _IS_MISSING):
            raise


class _Token(NamedTuple):
    entry: int
    written_at: int


def _after(after: Place | None, recent: bool) -> tuple[str, int, str]:
    """A condition on $1 and $2, and their values."""
    rank = -after.written_at if after and recent else -(2**63)
    condition = "(rank, id) > ($1, $2)" if recent else "id > $2 AND $1::bigint IS NOT NULL"
    return condition, rank, after.session_id if after else ""


def _order(recent: bool) -> str:
    return "rank, id" if recent else "id"


def _statements_for(updates: Sequence[IndexUpdate]) -> Iterator[list[tuple[int, int, Passage]]]:
    """Entries, part numbers and passages, in groups that one statement takes."""
    group, chars = [], 0
    for update in updates:
        for _, passages in itertools.groupby(update.passages, lambda passage: passage.seq):
            for part, passage in enumerate(passages):
                group.append((update.backlog.token.entry, part, passage))
                chars += len(passage.text or "") + 100
                if chars > CHARS_PER_STATEMENT:
                    yield group
                    group, chars = [], 0
    if group:
        yield group


def _columns(group: list[tuple[int, int, Passage]]) -> list[object]:
    entries, parts, passages = zip(*group, strict=True)
    seqs, keys, texts = zip(*passages, strict=True)
    grams = [numbers(grams_of(text or "")) for text in texts]
    return [*map(numbers, (entries, seqs, keys, parts)), texts, grams]


class PostgresIndex:
    def __init__(self, database: Database, *, read_only: bool) -> None:
        self._database = database
        self._read_only = read_only
        self.migration = Migration(database)
        self._updates = 0

    async def _read(self, statement: str, *args: object) -> Rows:
        try:
            return await self._database.fetch(statement, *args)
        except DatabaseError as error:
            if issubclass(error.kind, _IS_UNUSABLE):
                raise await self._unusable(error) from None
            raise

    async def _write(self, statement: str, *args: object, seconds: float | None = None) -> Rows:
        """One attempt: a query can do without it, and must not wait for a primary."""
        try:
            return await self._database.attempt(statement, *args, seconds=seconds)
        except DatabaseError as error:
            raise await self._unusable(error) from None

    async def _unusable(self, error: DatabaseError) -> IndexUnusableError:
        if issubclass(error.kind, _IS_MISSING) and not self._read_only:
            await self.migration.run()
        return IndexUnusableError(str(error))

    async def is_in_use(self) -> bool:
        return bool(await self._read("SELECT FROM $schema.index_passages ORDER BY entry LIMIT 1"))

    async def behind(
        self, *, text: bool, after: Place | None, recent: bool, limit: int
    ) -> list[Place]:
        condition, *start = _after(after, recent)
        statement = _BEHIND.format(
            unmarked=is_unmarked(_MARKS[text]),
            has_all=_HAS_ALL[text],
            after=condition,
            order=_order(recent),
        )
        return [Place(*row) for row in await self._read(statement, *start, limit)]

    async def tidy(self) -> None:
        updates, self._updates = self._updates, 0
        if updates >= MIN_UPDATES_TO_VACUUM:
            with contextlib.suppress(DatabaseError):
                await self._database.run_script(_VACUUM)
        while deleted := await self._read(_DELETED):
            try:
                await drop_entries(self._database, [row[0] for row in deleted])
            except DatabaseError as error:
                raise IndexUnusableError(str(error)) from None
            if len(deleted) < DELETED_PER_STATEMENT:
                return

    async def places(
        self,
        selection: Selection,
        needle: str | None,
        *,
        after: Place | None,
        recent: bool,
        limit: int,
    ) -> list[Place]:
        condition, *start = _after(after, recent)
        values: list[object] = [*start, limit]

        def value(given: object) -> str:
            values.append(given)
            return f"${len(values)}"

        first, *others = selection.labels
        source, conditions = "$schema.index_labels l", [condition]
        label = value(first)
        conditions += [
            f"(SELECT true FROM $schema.index_labels WHERE entry = l.entry AND label = {value(n)})"
            for n in others
        ]
        if selection.prefix:
            conditions.append(
                f"id >= {value(selection.prefix)} AND id < {value(selection.id_limit)}"
            )
        if needle is not None and (entries := await self._entries_holding(needle)) is not None:
            if not entries:
                return []
            source = _AMONG.format(entries=value(numbers(entries)), label=label)
        elif needle is not None:
            conditions.append(_HOLDS.format(needle=value(needle)))
        rows = await self._read(
            f"SELECT id, -rank FROM {source} WHERE label = {label} AND {' AND '.join(conditions)} "
            f"ORDER BY {_order(recent)} LIMIT $3",
            *values,
        )
        return [Place(*row) for row in rows]

    async def _entries_holding(self, needle: str) -> set[int] | None:
        """None if the grams do not narrow it down."""
        if not (grams := wanted_grams(needle)):
            return None
        rows = await self._read(_RARE, numbers(grams), needle)
        return None if len(rows) > MAX_RARE_PASSAGES else {row[0] for row in rows if row[1]}

    async def known(self, session_ids: Sequence[str], needle: str) -> dict[str, Known]:
        known: dict[str, Known] = {}
        for session_id, text_seq, *passage in await self._read(_KNOWN, session_ids, needle):
            passages = known.setdefault(session_id, Known(text_seq, [])).passages
            if passage[0] is not None:
                passages.append(Passage(*passage))
        return known

    async def backlogs(self, session_ids: Sequence[str], *, text: bool) -> list[Backlog]:
        await self._write(_ADD_ENTRIES, session_ids)
        rows = await self._read(_BACKLOGS.format(has_all=_HAS_ALL[text]), session_ids)
        if done := [row[3] for row in rows if row[5]]:
            await self._write(_MARK, numbers(done))
        return [
            Backlog(row[0], row[1], row[2], _Token(row[3], row[4])) for row in rows if not row[5]
        ]

    async def store(self, updates: Sequence[IndexUpdate]) -> None:
        self._updates += len(updates)
        for group in _statements_for(updates):
            columns = await asyncio.to_thread(_columns, group)
            await self._write(_ADD_PASSAGES, *columns, seconds=self._database.outage_seconds)
        if read := [(u.backlog.token.entry, u.first, u.last) for u in updates if u.last]:
            await self._write(_ADVANCE_TEXT, *map(numbers, zip(*read, strict=True)))
        if whole := [(u.backlog, u.labels) for u in updates if u.labels is not None]:
            entries = numbers(backlog.token.entry for backlog, _ in whole)
            await self._write(
                _SET_LABELS,
                entries,
                numbers(backlog.tip for backlog, _ in whole),
                numbers(-backlog.token.written_at for backlog, _ in whole),
                [backlog.session_id for backlog, _ in whole],
                numbers(backlog.token.entry for backlog, labels in whole for _ in labels),
                numbers(label for _, labels in whole for label in labels),
            )
            await self._write(_MARK, entries)

    async def forget(self, session_ids: Sequence[str] | None) -> None:
        if session_ids is not None:
            journals = await self._database.fetch(_JOURNALS, session_ids)
            await drop_entries(self._database, [row[0] for row in journals])
        elif await self.migration.run():
            await self._database.script(CLEAR)
