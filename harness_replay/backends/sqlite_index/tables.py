"""The index's tables and statements. Blocking.

When SQLite moves a row between pages, it can leave a copy behind, even with `secure_delete`. So
ids and text are only in tables that grow at their end, whose rows never move, and are erased by
writing zeros over them. Everything else holds numbers and hashes.
"""

import hashlib
import os
import sqlite3
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from harness_replay.backends.grams import grams_of, wanted_grams
from harness_replay.journal.index import MAX_RARE_PASSAGES, Passage, Place, Selection

# An index of another version is thrown away.
VERSION = 1
_MIN_ERASED_TO_COMPACT = 1000

_SCHEMA = f"""
BEGIN;
CREATE TABLE state (generation BLOB, writes INTEGER, erased INTEGER, kept INTEGER);
INSERT INTO state VALUES (randomblob(16), 0, 0, 0);
CREATE TABLE names (entry INTEGER PRIMARY KEY AUTOINCREMENT, id BLOB);
CREATE TABLE sessions (
    entry INTEGER PRIMARY KEY, id_hash BLOB UNIQUE,
    labels_version BLOB, text_version BLOB, text_seq INTEGER DEFAULT 0, stamp BLOB
);
CREATE TABLE labels (
    entry INTEGER, label INTEGER, rank INTEGER, PRIMARY KEY (entry, label)
) WITHOUT ROWID;
CREATE INDEX labels_by_time ON labels (label, rank);
CREATE TABLE passages (
    passage INTEGER PRIMARY KEY AUTOINCREMENT, entry INTEGER, seq INTEGER, key INTEGER, text BLOB
);
CREATE INDEX passages_by_entry ON passages (entry);
CREATE VIRTUAL TABLE grams USING fts5(
    tokens, content='', detail=none, columnsize=0, tokenize=ascii
);
PRAGMA user_version = {VERSION};
COMMIT;
"""

_ROW = "entry, labels_version, text_version, text_seq, stamp"


class Row(NamedTuple):
    entry: int
    labels_version: bytes | None = None
    text_version: bytes | None = None
    text_seq: int = 0
    # Identifies the history that the text came from. None while there is no text.
    stamp: bytes | None = None


def tokens_of(text: str | None) -> str:
    return _tokens(grams_of(text or ""))


def _tokens(grams: Iterable[int]) -> str:
    return array("h", grams).tobytes().hex(" ", 2)


def _hash(session_id: str) -> bytes:
    return hashlib.blake2b(session_id.encode(), digest_size=16).digest()


def _json(numbers: Iterable[int]) -> str:
    return msgspec.json.encode(list(numbers)).decode()


class Tables:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._run = connection.execute

    def has_this_version(self) -> bool:
        return bool(self._run("PRAGMA user_version").fetchone()[0] == VERSION)

    def is_intact(self) -> bool:
        return self._run("PRAGMA quick_check(1)").fetchall() == [("ok",)]

    def create(self) -> None:
        self._connection.executescript(_SCHEMA)

    def begin(self) -> None:
        self._run("BEGIN IMMEDIATE")
        self._run("UPDATE state SET writes = writes + 1")

    def commit(self) -> None:
        self._connection.commit()

    def state(self) -> tuple[bytes, int]:
        """The generation, which changes when rows go though their journals stay, and the writes."""
        [state] = self._run("SELECT generation, writes FROM state")
        return state[0], state[1]

    def has_text(self) -> bool:
        return bool(self._run("SELECT 1 FROM passages LIMIT 1").fetchall())

    def row(self, session_id: str) -> Row | None:
        found = self._run(f"SELECT {_ROW} FROM sessions WHERE id_hash = ?", [_hash(session_id)])
        return next((Row(*row) for row in found.fetchall()), None)

    def rows(self) -> dict[str, Row]:
        found = self._run(f"SELECT id, {_ROW} FROM sessions JOIN names USING (entry)")
        return {row[0].decode(): Row(*row[1:]) for row in found}

    def places(
        self,
        selection: Selection,
        needle: str | None,
        after: Place | None,
        recent: bool,
        limit: int,
    ) -> list[Place]:
        first, *others = selection.labels
        source, conditions = "labels l INDEXED BY labels_by_time", ["l.label = :label"]
        values: dict[str, object] = {"label": first, "limit": limit}
        for label in others:
            conditions.append(
                f"EXISTS (SELECT 1 FROM labels WHERE entry = l.entry AND label = {label:d})"
            )
        if selection.prefix:
            conditions.append("n.id >= :prefix AND n.id < :id_limit")
            values |= {"prefix": selection.prefix.encode(), "id_limit": selection.id_limit.encode()}
        if after is not None:
            after_place = "rank >= :rank AND (rank > :rank OR n.id > :id)"
            conditions.append(after_place if recent else "n.id > :id")
            values |= {"rank": -after.written_at, "id": after.session_id.encode()}
        if needle is not None and (entries := self._entries_holding(needle)) is not None:
            source = "json_each(:entries) e CROSS JOIN labels l ON l.entry = e.value"
            values["entries"] = _json(entries)
        elif needle is not None:
            conditions.append(
                "EXISTS (SELECT 1 FROM passages WHERE entry = l.entry AND instr(text, :needle))"
            )
            values["needle"] = needle.encode()
        found = self._run(
            f"SELECT n.id, rank FROM {source} CROSS JOIN names n ON n.entry = l.entry "
            f"WHERE {' AND '.join(conditions)} "
            f"ORDER BY {'rank, ' if recent else ''}n.id LIMIT :limit",
            values,
        )
        return [Place(session_id.decode(), -rank) for session_id, rank in found]

    def _entries_holding(self, needle: str) -> set[int] | None:
        """None if the grams do not narrow it down."""
        if not (grams := wanted_grams(needle)):
            return None
        rare = "SELECT rowid FROM grams WHERE grams MATCH ? LIMIT ?"
        passages = [row[0] for row in self._run(rare, [_tokens(grams), MAX_RARE_PASSAGES + 1])]
        if len(passages) > MAX_RARE_PASSAGES:
            return None
        found = self._run(
            "SELECT entry FROM json_each(?) CROSS JOIN passages ON passage = value "
            "WHERE instr(text, ?)",
            [_json(passages), needle.encode()],
        )
        return {row[0] for row in found}

    def passages(self, entry: int, needle: str) -> list[Passage]:
        found = self._run(
            "SELECT seq, key, CASE WHEN text NOT NULL THEN '' END FROM passages "
            "WHERE entry = ? AND (text IS NULL OR instr(text, ?)) ORDER BY passage",
            [entry, needle.encode()],
        )
        return [Passage(*row) for row in found]

    def add(self, session_id: str) -> Row:
        entry = self._run("INSERT INTO names (id) VALUES (?)", [session_id.encode()]).lastrowid
        self._run("INSERT INTO sessions (entry, id_hash) VALUES (?, ?)", [entry, _hash(session_id)])
        self._run("UPDATE state SET kept = kept + 1")
        return Row(entry or 0)

    def save(self, row: Row) -> None:
        self._run(
            "UPDATE sessions SET labels_version = ?, text_version = ?, text_seq = ?, stamp = ? "
            "WHERE entry = ?",
            [*row[1:], row.entry],
        )

    def set_labels(self, entry: int, labels: Sequence[int], written_at: int) -> None:
        self._run("DELETE FROM labels WHERE entry = ?", [entry])
        rows = [(entry, label, -written_at) for label in labels]
        self._connection.executemany("INSERT INTO labels VALUES (?, ?, ?)", rows)

    def add_passage(self, entry: int, passage: Passage, tokens: str) -> None:
        seq, key, text = passage
        number = self._run(
            "INSERT INTO passages (entry, seq, key, text) VALUES (?, ?, ?, ?)",
            [entry, seq, key, None if text is None else text.encode()],
        ).lastrowid
        if tokens:
            self._run("INSERT INTO grams (rowid, tokens) VALUES (?, ?)", [number, tokens])

    def erase(self, entry: int) -> None:
        """Hashes of its grams stay in the file until `compact`."""
        for number, text in self._run(
            "SELECT passage, text FROM passages WHERE entry = ? AND text NOT NULL", [entry]
        ):
            if tokens := tokens_of(text.decode()):
                delete = "INSERT INTO grams (grams, rowid, tokens) VALUES ('delete', ?, ?)"
                self._run(delete, [number, tokens])
        for statement in (
            "UPDATE passages SET text = zeroblob(length(text)) WHERE entry = ? AND text NOT NULL",
            "UPDATE names SET id = zeroblob(length(id)) WHERE entry = ?",
            "DELETE FROM labels WHERE entry = ?",
            "DELETE FROM sessions WHERE entry = ?",
        ):
            self._run(statement, [entry])
        self._run("UPDATE state SET erased = erased + 1, kept = kept - 1")

    def begin_generation(self) -> None:
        self._run("UPDATE state SET generation = ?", [os.urandom(16)])

    def is_wasteful(self) -> bool:
        wasteful = "SELECT 1 FROM state WHERE erased > max(kept, ?)"
        return bool(self._run(wasteful, [_MIN_ERASED_TO_COMPACT]).fetchall())

    def compact(self) -> None:
        """Write the file anew without what was erased. Killed halfway, it has no version."""
        if self._run("SELECT erased FROM state").fetchone()[0]:
            self._connection.executescript(f"""
                BEGIN;
                PRAGMA user_version = 0;
                DELETE FROM passages WHERE entry NOT IN (SELECT entry FROM sessions);
                DELETE FROM names WHERE entry NOT IN (SELECT entry FROM sessions);
                INSERT INTO grams (grams) VALUES ('optimize');
                UPDATE state SET erased = 0;
                COMMIT;
                VACUUM;
                PRAGMA user_version = {VERSION};
            """)
