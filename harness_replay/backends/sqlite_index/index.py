"""The index itself: it works out which sessions it is behind on, and takes updates."""

import heapq
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, TypeVar

from harness_replay.backends.sqlite_index.tables import Row, Tables, tokens_of
from harness_replay.errors import StoreError
from harness_replay.journal.index import (
    Backlog,
    IndexUnusableError,
    IndexUpdate,
    Known,
    Place,
    Selection,
)

T = TypeVar("T")

# For more sessions than this, reading all rows is quicker than looking each one up.
_MAX_LOOKUPS = 2000


class Version(NamedTuple):
    # Differs whenever the journal has changed.
    mark: bytes
    written_at: int


class Source(Protocol):
    """The journals of a store. Blocking."""

    @property
    def versions(self) -> dict[str, Version]:
        """Of every session, as of the last call of `changed`."""

    def changed(self) -> set[str]:
        """The sessions that were made, written or deleted since the last call."""

    def version(self, session_id: str) -> Version | None:
        """As it is now. None for a session that is deleted."""

    def tip(self, session_id: str) -> tuple[int, bytes] | None:
        """The last seq, and a stamp of the history up to it. None if they cannot be read."""

    def has_history(self, session_id: str, stamp: bytes) -> bool: ...


class Database(Protocol):
    """Where the tables are. Raises IndexUnusableError."""

    async def run(self, work: Callable[[], T]) -> T:
        """Call a blocking function, away from the event loop."""

    def exists(self) -> bool: ...

    def reading(self) -> AbstractContextManager[Tables | None]:
        """None if there are no tables that can be trusted."""

    def writing(self) -> AbstractContextManager[Tables]:
        """With nobody else reading or writing. Makes the tables if need be."""

    def discard(self) -> None:
        """Raises OSError."""


class _Token(NamedTuple):
    generation: bytes
    version: Version
    stamp: bytes | None


def _is_current(row: Row | None, version: Version | None, text: bool) -> bool:
    if row is None or version is None:
        return row is None and version is None
    return version.mark == (row.text_version if text else row.labels_version)


class SqliteIndex:
    """Several processes can share the tables. Each finds out for itself what has changed."""

    def __init__(
        self,
        database: Database,
        source: Source,
        is_mid_write: Callable[[str], bool] = lambda session_id: False,
    ) -> None:
        self._is_mid_write = is_mid_write
        self._database = database
        self._source = source
        self._lock = threading.Lock()
        self._state: tuple[bytes, int] | None = None
        # For labels and for text, the sessions that changed and have not been found current since.
        self._suspects: dict[bool, set[str]] = {False: set(), True: set()}
        # Those that `behind` last found to have a row and no journal.
        self._gone: list[str] = []

    async def is_in_use(self) -> bool:
        def has_text() -> bool:
            with self._database.reading() as tables:
                return tables is not None and tables.has_text()

        return await self._database.run(has_text)

    async def behind(
        self, *, text: bool, after: Place | None, recent: bool, limit: int
    ) -> list[Place]:
        def page() -> list[Place]:
            places = self._behind(text)
            if after is not None:
                places = [place for place in places if place.key(recent) > after.key(recent)]
            return heapq.nsmallest(limit, places, key=lambda place: place.key(recent))

        return await self._database.run(page)

    def _behind(self, text: bool) -> list[Place]:
        with self._lock:
            changed, versions = self._source.changed(), self._source.versions
            for suspects in self._suspects.values():
                suspects |= changed
            with self._database.reading() as tables:
                rows = self._rows_of_suspects(tables, text)
            self._suspects[text] = suspects = {
                id_
                for id_ in self._suspects[text]
                if not _is_current(rows.get(id_), versions.get(id_), text)
            }
            self._gone = [id_ for id_ in suspects if id_ not in versions]
            return [Place(id_, versions[id_].written_at) for id_ in suspects if id_ in versions]

    async def tidy(self) -> None:
        if gone := self._gone:
            self._gone = []
            await self._database.run(lambda: self.drop(gone))

    def _rows_of_suspects(self, tables: Tables | None, text: bool) -> dict[str, Row]:
        earlier, state = self._state, tables.state() if tables else None
        self._state = None  # Until the rows have been read.
        rows: dict[str, Row] = {}
        if not (earlier and state and state[0] == earlier[0] and state[1] >= earlier[1]):
            rows = tables.rows() if tables else {}
            everything = self._source.versions.keys() | rows.keys()
            self._suspects = {False: everything, True: set(everything)}
        elif tables and len(self._suspects[text]) > _MAX_LOOKUPS:
            rows = tables.rows()
        elif tables:
            rows = {id_: row for id_ in self._suspects[text] if (row := tables.row(id_))}
        self._state = state
        return rows

    async def places(
        self,
        selection: Selection,
        needle: str | None,
        *,
        after: Place | None,
        recent: bool,
        limit: int,
    ) -> list[Place]:
        expected = self._state

        def page() -> list[Place]:
            with self._database.reading() as tables:
                # Sessions that `behind` left out must still be in the tables.
                if expected and (tables is None or tables.state()[0] != expected[0]):
                    raise IndexUnusableError("it is being rebuilt")
                return tables.places(selection, needle, after, recent, limit) if tables else []

        return await self._database.run(page)

    async def known(self, session_ids: Sequence[str], needle: str) -> dict[str, Known]:
        def read() -> dict[str, Known]:
            with self._database.reading() as tables:
                return {
                    id_: Known(row.text_seq, tables.passages(row.entry, needle))
                    for id_ in session_ids
                    if tables and (row := tables.row(id_)) and self._text_seq(id_, row)
                }

        return await self._database.run(read)

    def _text_seq(self, session_id: str, row: Row | None) -> int:
        """How far the row has the text of the journal that is there now."""
        has_text = row and row.stamp and self._source.has_history(session_id, row.stamp)
        return row.text_seq if row and has_text else 0

    async def backlogs(self, session_ids: Sequence[str], *, text: bool) -> list[Backlog]:
        def read() -> list[Backlog]:
            with self._database.writing() as tables:
                generation, _ = tables.state()
                rows = [tables.row(session_id) for session_id in session_ids]
            found = []
            for session_id, row in zip(session_ids, rows, strict=True):
                version = self._source.version(session_id)
                if version is None or _is_current(row, version, text):
                    continue
                tip = self._source.tip(session_id) if text else (0, None)
                # Reads would stop short of this version, so the session stays behind for now.
                if tip and not self._is_mid_write(session_id):
                    seq = self._text_seq(session_id, row) if text else 0
                    found.append(
                        Backlog(session_id, seq, tip[0], _Token(generation, version, tip[1]))
                    )
            return found

        return await self._database.run(read)

    async def store(self, updates: Sequence[IndexUpdate]) -> None:
        def write() -> None:
            tokens = [[tokens_of(text) for *_, text in update.passages] for update in updates]
            with self._database.writing() as tables:
                tables.begin()
                generation, _ = tables.state()
                for update, its_tokens in zip(updates, tokens, strict=True):
                    if update.backlog.token.generation == generation:
                        self._store(tables, update, its_tokens)
                tables.commit()

        await self._database.run(write)

    def _store(self, tables: Tables, update: IndexUpdate, tokens: list[str]) -> None:
        session_id, (_, version, stamp) = update.backlog.session_id, update.backlog.token
        present = self._source.version(session_id)
        if present is None or (stamp and not self._source.has_history(session_id, stamp)):
            return
        row = tables.row(session_id)
        if row and row.stamp and not self._source.has_history(session_id, row.stamp):
            tables.erase(row.entry)  # The journal was replaced, as by a restore.
            row = None
        row = row or tables.add(session_id)
        if update.last and update.first - 1 <= row.text_seq < update.last:
            for passage, its_tokens in zip(update.passages, tokens, strict=True):
                if passage.seq > row.text_seq or not row.text_seq:
                    tables.add_passage(row.entry, passage, its_tokens)
            row = row._replace(text_seq=update.last, stamp=stamp)
        # Older labels must not replace those that another process has stored meanwhile.
        if update.labels is not None and present == version:
            tables.set_labels(row.entry, update.labels, version.written_at)
            row = row._replace(labels_version=version.mark)
            if update.last and row.text_seq == update.last:
                row = row._replace(text_version=version.mark)
        tables.save(row)

    async def forget(self, session_ids: Sequence[str] | None) -> None:
        await self._database.run(lambda: self.scrub(session_ids))

    def scrub(self, session_ids: Sequence[str] | None) -> None:
        """Blocking. Leave no trace of these sessions' text, or of anyone's."""

        def erase(tables: Tables) -> None:
            self._erase(tables, session_ids or (), new_generation=True)
            tables.compact()

        self._or_discard(None if session_ids is None else erase)

    def drop(self, session_ids: Sequence[str]) -> None:
        """Blocking. Overwrite the ids and text of deleted sessions, without reading others."""

        def erase(tables: Tables) -> None:
            gone = [id_ for id_ in session_ids if self._source.version(id_) is None]
            self._erase(tables, gone, new_generation=False)
            if tables.is_wasteful():
                tables.compact()

        self._or_discard(erase)

    def _erase(self, tables: Tables, session_ids: Sequence[str], *, new_generation: bool) -> None:
        rows = [row for session_id in set(session_ids) if (row := tables.row(session_id))]
        if rows or new_generation:
            tables.begin()
            for row in rows:
                tables.erase(row.entry)
            if new_generation:
                tables.begin_generation()
            tables.commit()

    def _or_discard(self, erase: Callable[[Tables], None] | None) -> None:
        """What cannot be erased from the tables, as on a full disk, goes with all of them."""
        try:
            if erase is not None and self._database.exists():
                with self._database.writing() as tables:
                    return erase(tables)
        except IndexUnusableError:
            pass
        try:
            if erase is None or self._database.exists():
                self._database.discard()
        except OSError as error:
            raise StoreError(
                f"the index may still hold text that had to go ({error.strerror}); delete "
                "cache/index.sqlite* in the store"
            ) from error
