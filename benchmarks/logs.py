"""Our store and its closest peers behind one interface. Every append is synced before it returns.

Each `replay` spells its loop out, so that no side pays for a shared callback.
"""

import asyncio
import contextlib
import subprocess
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import aiosqlite
import msgspec
import redis.asyncio

import harness_replay as hr
from benchmarks.measure import check
from benchmarks.workload import Read
from tests.support import programs
from tests.support.postgres import free_port

PAGE_ROWS = 1000

encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(hr.StepDone).decode


class Log(Protocol):
    """Sessions are numbered, and an event's `session_id` names the same one."""

    async def append(self, session: int, event: hr.StepDone) -> None: ...

    async def replay(self, session: int) -> Read: ...


async def replay_history(harness: hr.Harness, session_id: str) -> Read:
    ids, chars = [], 0
    async for event, _ in harness.history(session_id):
        ids.append(event.event_id)
        chars += len(event.messages[0].blocks[0].text)
    return Read(ids, chars)


class Ours:
    def __init__(self, harness: hr.Harness, sessions: Sequence[hr.Session]) -> None:
        self._harness = harness
        self._sessions = sessions

    async def append(self, session: int, event: hr.StepDone) -> None:
        await self._sessions[session].publish(event)

    async def replay(self, session: int) -> Read:
        return await replay_history(self._harness, str(session))


@contextlib.asynccontextmanager
async def open_ours(target: Path | str, sessions: int) -> AsyncIterator[Ours]:
    async with hr.connect(target) as harness:
        yield Ours(
            harness, await asyncio.gather(*(harness.session(str(n)) for n in range(sessions)))
        )


class Sqlite:
    """Session and position are packed into the rowid, so there is one B-tree and no index."""

    _INSERT = "INSERT INTO events VALUES (?, ?)"
    _SELECT = "SELECT body FROM events WHERE place BETWEEN ? AND ? ORDER BY place"

    def __init__(self, database: aiosqlite.Connection) -> None:
        self._database = database
        self._appended = 0

    def _row(self, session: int, event: hr.StepDone) -> tuple[int, bytes]:
        self._appended += 1
        return session << 32 | self._appended, encode(event)

    @staticmethod
    def _span(session: int) -> tuple[int, int]:
        return session << 32, (session + 1 << 32) - 1

    async def append(self, session: int, event: hr.StepDone) -> None:
        # In autocommit mode: one hop to the connection's thread, not two.
        await self._database.execute(self._INSERT, self._row(session, event))

    async def extend(self, session: int, events: Sequence[hr.StepDone]) -> None:
        await self._database.execute("BEGIN")
        await self._database.executemany(self._INSERT, [self._row(session, e) for e in events])
        await self._database.commit()

    async def replay(self, session: int) -> Read:
        ids, chars = [], 0
        async with self._database.execute(self._SELECT, self._span(session)) as cursor:
            while rows := await cursor.fetchmany(PAGE_ROWS):
                for (body,) in rows:
                    event = decode(body)
                    ids.append(event.event_id)
                    chars += len(event.messages[0].blocks[0].text)
        return Read(ids, chars)

    async def latest(self, session: int, limit: int) -> list[hr.StepDone]:
        query = f"{self._SELECT} DESC LIMIT ?"
        rows = await self._database.execute_fetchall(query, (*self._span(session), limit))
        return [decode(body) for (body,) in rows][::-1]


class GroupedSqlite(Sqlite):
    """With a group commit of its own: appends that wait together share one statement."""

    def __init__(self, database: aiosqlite.Connection) -> None:
        super().__init__(database)
        self._waiting: list[tuple[tuple[int, bytes], asyncio.Future[None]]] = []
        self._flushing: asyncio.Task[None] | None = None

    async def append(self, session: int, event: hr.StepDone) -> None:
        stored = asyncio.get_running_loop().create_future()
        self._waiting.append((self._row(session, event), stored))
        if self._flushing is None or self._flushing.done():
            self._flushing = asyncio.create_task(self._flush())
        await stored

    async def _flush(self) -> None:
        while self._waiting:
            group, self._waiting = self._waiting, []
            values = [value for row, _ in group for value in row]
            try:
                await self._database.execute(self._INSERT + ", (?, ?)" * (len(group) - 1), values)
            except aiosqlite.Error as error:
                for _, stored in group:
                    stored.set_exception(error)
            else:
                for _, stored in group:
                    stored.set_result(None)


@contextlib.asynccontextmanager
async def open_sqlite(
    directory: Path, *, write: bool, kind: type[Sqlite] = Sqlite
) -> AsyncIterator[Sqlite]:
    async with aiosqlite.connect(directory / "log.db", isolation_level=None) as database:
        if write:
            await database.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
                "CREATE TABLE events (place INTEGER PRIMARY KEY, body BLOB NOT NULL)"
            )
        yield kind(database)


class RedisStreams:
    def __init__(self, client: redis.asyncio.Redis) -> None:
        self._client = client

    async def append(self, session: int, event: hr.StepDone) -> None:
        await self._client.xadd(str(session), {b"e": encode(event)})

    async def replay(self, session: int) -> Read:
        ids, chars, start = [], 0, b"-"
        while rows := await self._client.xrange(str(session), start, count=PAGE_ROWS):
            for _, fields in rows:
                event = decode(fields[b"e"])
                ids.append(event.event_id)
                chars += len(event.messages[0].blocks[0].text)
            start = b"(" + rows[-1][0]
        return Read(ids, chars)


@contextlib.asynccontextmanager
async def open_redis(port: int, connections: int) -> AsyncIterator[RedisStreams]:
    """An emptied server, and a connection for each task, made in advance."""
    async with redis.asyncio.Redis(host="127.0.0.1", port=port) as client:
        await client.flushall()
        await asyncio.gather(*(client.ping() for _ in range(connections)))
        settings = await client.config_get("appendonly", "appendfsync")
        check("Redis's durability", settings, {"appendonly": "yes", "appendfsync": "always"})
        yield RedisStreams(client)


@contextlib.contextmanager
def redis_server(directory: Path) -> Iterator[int]:
    """A server on loopback that syncs before each reply. Yields its port."""
    program, port = programs.find("redis-server"), free_port()
    if program is None:
        raise SystemExit(programs.advice("redis-server"))
    settings = {
        "bind": "127.0.0.1",
        "port": port,
        "dir": directory,
        "appendonly": "yes",
        "appendfsync": "always",
        "auto-aof-rewrite-percentage": 0,
        "save": "",
    }
    options = [part for name, value in settings.items() for part in (f"--{name}", str(value))]
    with subprocess.Popen([program, *options], stdout=subprocess.PIPE, text=True) as server:
        try:
            # Its log says when it listens, and ends if it cannot.
            if not any("Ready to accept connections" in line for line in server.stdout):
                raise SystemExit("redis-server did not start")
            yield port
        finally:
            server.kill()
