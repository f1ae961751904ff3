"""The sessions in a `SQLiteSession` database, as sessions of a journal."""

import contextlib
import itertools
import json
import os
import sqlite3
from collections.abc import Generator, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from anyio.to_thread import run_sync

from harness_replay import Harness, InvalidExportError, Message
from harness_replay.integrations.openai_agents import items
from harness_replay.integrations.openai_agents.items import Item
from harness_replay.integrations.openai_agents.notes import ItemsNote
from harness_replay.integrations.openai_agents.shown import shown
from harness_replay.seam import PastMessage, import_turns

DEFAULT_TABLE = "agent_messages"

_ROLES = ("user", "assistant", "system", "developer")
_COLUMNS = {"id", "session_id", "message_data", "created_at"}
# `AdvancedSQLiteSession` keeps the items of every branch in the one table.
_MAIN_BRANCH = """
    AND id NOT IN (
        SELECT message_id FROM message_structure WHERE session_id = :id
        EXCEPT
        SELECT message_id FROM message_structure WHERE session_id = :id AND branch_id = 'main'
    )"""


async def sqlite_session_ids(
    path: str | os.PathLike[str], *, table: str = DEFAULT_TABLE
) -> list[str]:
    """The ids of the sessions that have items in a `SQLiteSession` database, oldest first.

    `table` is the session's `messages_table`. Raises `InvalidExportError` for any other file.
    """

    def read() -> list[str]:
        with _database(path, table) as (connection, quoted):
            query = f"SELECT CAST(session_id AS TEXT) FROM {quoted} GROUP BY 1 ORDER BY min(id)"
            return [name or "" for (name,) in connection.execute(query)]

    return await run_sync(read)


async def import_sqlite_session(
    harness: Harness,
    path: str | os.PathLike[str],
    source_id: str,
    *,
    session_id: str | None = None,
    table: str = DEFAULT_TABLE,
) -> str:
    """Make a new session of one in a `SQLiteSession` database, and give its id.

    Each user message begins a turn, and every item keeps its time. The id is `source_id` unless
    `session_id` gives another. The database is only read. Raises `InvalidExportError`, which names
    the row, if an item cannot be read. If this is cancelled or fails, the session is whole or
    absent.
    """
    with contextlib.closing(_past(path, table, source_id)) as past:
        try:
            return await import_turns(
                harness, source_id if session_id is None else session_id, past
            )
        except ValueError as error:
            if session_id is not None:
                raise
            raise InvalidExportError(f"{error}; import it under another id") from error


class _Row(NamedTuple):
    name: str
    item: Item
    at: datetime | None
    shown: list[Message]


def _past(
    path: str | os.PathLike[str], table: str, source_id: str
) -> Generator[PastMessage, None, None]:
    # A response is several items, and readers see it as one message.
    for is_response, group in itertools.groupby(_rows(path, table, source_id), _is_from_the_model):
        for rows in [list(group)] if is_response else ([row] for row in group):
            listed = [row.item for row in rows]
            note = ItemsNote(items=[items.dump(item) for item in listed])
            messages = shown(listed) if is_response else rows[0].shown
            yield PastMessage(messages, note, rows[0].at, rows[0].name)


def _is_from_the_model(row: _Row) -> bool:
    return any(message.role == "assistant" for message in row.shown) or (
        items.kind_of(row.item) in ("reasoning", "tool_search_output")
    )


def _rows(path: str | os.PathLike[str], table: str, source_id: str) -> Iterator[_Row]:
    with _database(path, table) as (connection, quoted):
        branch = _MAIN_BRANCH if _columns(connection, "message_structure") else ""
        query = f"""SELECT id, CAST(message_data AS BLOB), created_at FROM {quoted}
            WHERE session_id = :id {branch} ORDER BY id"""
        number = None
        for number, data, stored_at in connection.execute(query, {"id": source_id}):
            name = f"row {number} of {table}"
            item = _item(name, data)
            yield _Row(name, item, _time(name, stored_at), shown([item]))
        if number is None:
            raise InvalidExportError(f"the database has no items of a session {source_id!r}")


def _item(name: str, data: bytes | None) -> Item:
    try:
        item = json.loads(items.dump(json.loads(data or b"")))
    except (ValueError, RecursionError) as error:
        raise _fault(name, f"it is not JSON ({error}); correct or delete that row") from None
    if not isinstance(item, dict):
        raise _fault(name, "it is no JSON object, as an item is; correct or delete that row")
    if "__enc__" in item:
        raise _fault(name, "it is encrypted; copy the session to a plain SQLiteSession first")
    if items.kind_of(item) == "message" and item.get("role") not in _ROLES:
        problem = f"its role {str(item.get('role'))[:40]!r} is none of {', '.join(_ROLES)}"
        raise _fault(name, f"{problem}; correct or delete that row")
    return item


def _time(name: str, value: Any) -> datetime | None:
    try:
        if isinstance(value, (int, float)):
            return datetime.fromtimestamp(value, UTC)
        return None if value in (None, "") else datetime.fromisoformat(value)
    except (ValueError, TypeError, OverflowError, OSError):
        problem = f"its created_at {str(value)[:40]!r} is no time like 2025-01-31 12:00:00"
        raise _fault(name, f"{problem}; correct it, or set it to NULL") from None


def _fault(name: str, problem: str) -> InvalidExportError:
    return InvalidExportError(f"{name}: {problem}. Nothing of its session was imported")


@contextlib.contextmanager
def _database(path: str | os.PathLike[str], table: str) -> Iterator[tuple[sqlite3.Connection, str]]:
    """A read-only connection, and the table's name as SQL."""
    address = f"{Path(path).absolute().as_uri()}?mode=ro"
    try:
        # A session is read in chunks, each in whichever thread is free.
        connection = sqlite3.connect(address, uri=True, check_same_thread=False)
        with contextlib.closing(connection):
            if not _columns(connection, table) >= _COLUMNS:
                tables = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
                like = [n for (n,) in tables.fetchall() if _columns(connection, n) >= _COLUMNS]
                advice = f"name the table {like[0]!r}" if like else "SQLiteSession did not write it"
                raise InvalidExportError(f"the database has no items in {table!r}; {advice}")
            yield connection, '"{}"'.format(table.replace('"', '""'))
    except (sqlite3.Error, UnicodeError) as error:
        raise InvalidExportError(
            f"{os.fspath(path)!r} cannot be read as a SQLite database ({error}); "
            "copy it again, with its -wal file if it has one"
        ) from error


def _columns(connection: sqlite3.Connection, table: str) -> set[str]:
    found = connection.execute("SELECT name FROM pragma_table_info(?)", (table,))
    return {name for (name,) in found}
