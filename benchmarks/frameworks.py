"""The same events in the stores that two frameworks ship, used as their manuals show."""

import contextlib
import uuid
from pathlib import Path
from typing import Any

import msgspec
from agents import SQLiteSession, set_tracing_disabled
from eventsourcing import persistence
from eventsourcing.domain import DomainEvent
from eventsourcing.sqlite import SQLiteAggregateRecorder, SQLiteDatastore

from benchmarks.workload import SESSION, Read, batches

set_tracing_disabled(True)

_AGGREGATE = uuid.UUID(int=1)
# Faster than one query for everything, which keeps the garbage collector busy.
_PAGE_EVENTS = 1000


async def fill_agents(directory: Path, count: int) -> None:
    with contextlib.closing(SQLiteSession(SESSION, directory / "agents.db")) as session:
        for batch in batches(count):
            await session.add_items(msgspec.to_builtins(batch))


async def replay_agents(directory: Path) -> Read:
    ids, chars = [], 0
    with contextlib.closing(SQLiteSession(SESSION, directory / "agents.db")) as session:
        for item in await session.get_items():
            ids.append(item["event_id"])
            chars += len(item["messages"][0]["blocks"][0]["text"])
    return Read(ids, chars)


class Step(DomainEvent):
    body: dict[str, Any]


def _event_store(datastore: SQLiteDatastore) -> persistence.EventStore:
    transcoder = persistence.JSONTranscoder()
    transcoder.register(persistence.UUIDAsHex())
    transcoder.register(persistence.DatetimeAsISO())
    recorder = SQLiteAggregateRecorder(datastore)
    recorder.create_table()
    return persistence.EventStore(persistence.Mapper(transcoder), recorder)


def fill_eventsourcing(directory: Path, count: int) -> None:
    versions = iter(range(1, count + 1))
    with contextlib.closing(SQLiteDatastore(str(directory / "events.db"))) as datastore:
        store = _event_store(datastore)
        for batch in batches(count):
            store.put(
                [
                    Step(_AGGREGATE, next(versions), event.created_at, msgspec.to_builtins(event))
                    for event in batch
                ]
            )


async def replay_eventsourcing(directory: Path) -> Read:
    """It has no async interface, so this blocks the loop and pays for no thread."""
    ids, chars = [], 0
    with contextlib.closing(SQLiteDatastore(str(directory / "events.db"))) as datastore:
        store = _event_store(datastore)
        while page := list(store.get(_AGGREGATE, gt=len(ids), limit=_PAGE_EVENTS)):
            for event in page:
                ids.append(event.body["event_id"])
                chars += len(event.body["messages"][0]["blocks"][0]["text"])
    return Read(ids, chars)
