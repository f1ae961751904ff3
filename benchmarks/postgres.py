"""The PostgreSQL backend beside bare asyncpg, on one server with its default durability."""

import contextlib
from collections.abc import AsyncIterator
from functools import partial

import asyncpg

import harness_replay as hr
from benchmarks import appends, logs, replay, workload
from benchmarks.measure import Bench, Row
from benchmarks.workload import SESSION, Read
from tests.support.postgres import PostgresServer

BARE = "bare asyncpg"
# As many as our own pool has.
_CONNECTIONS = 10

_TABLE = """CREATE TABLE events (
    session integer, seq bigint, body bytea NOT NULL, PRIMARY KEY (session, seq))"""
_INSERT = "INSERT INTO events VALUES ($1, $2, $3)"
_PAGE = "SELECT seq, body FROM events WHERE session = $1 AND seq > $2 ORDER BY seq LIMIT $3"


class Bare:
    def __init__(self, pool: asyncpg.Pool) -> None:
        self._pool = pool
        self._appended = 0

    def _row(self, session: int, event: hr.StepDone) -> tuple[int, int, bytes]:
        self._appended += 1
        return session, self._appended, logs.encode(event)

    async def append(self, session: int, event: hr.StepDone) -> None:
        await self._pool.execute(_INSERT, *self._row(session, event))

    async def extend(self, session: int, events: list[hr.StepDone]) -> None:
        await self._pool.executemany(_INSERT, [self._row(session, event) for event in events])

    async def replay(self, session: int) -> Read:
        ids, chars, after = [], 0, 0
        async with self._pool.acquire() as connection:
            while rows := await connection.fetch(_PAGE, session, after, logs.PAGE_ROWS):
                for _, body in rows:
                    event = logs.decode(body)
                    ids.append(event.event_id)
                    chars += len(event.messages[0].blocks[0].text)
                after = rows[-1][0]
        return Read(ids, chars)


async def _keep_state(connection: asyncpg.Connection) -> None:
    """In place of the query that the pool would send after each use."""


@contextlib.asynccontextmanager
async def _open_bare(url: str) -> AsyncIterator[Bare]:
    async with asyncpg.create_pool(
        url, min_size=_CONNECTIONS, max_size=_CONNECTIONS, reset=_keep_state
    ) as pool:
        await pool.execute(_TABLE)
        yield Bare(pool)


async def _replay_row(bench: Bench, server: PostgresServer) -> Row:
    count, url = workload.session_events(bench), server.create_database()
    async with hr.connect(url) as harness, _open_bare(url) as bare:
        async with harness.session(SESSION) as session:
            for batch in workload.batches(count):
                await session.publish(*batch)
                await bare.extend(0, batch)
        # Or the server would do this in the middle of one side's round.
        server.sql("VACUUM ANALYZE; CHECKPOINT", url)
        readers = {
            "ours": partial(logs.replay_history, harness, SESSION),
            BARE: partial(bare.replay, 0),
        }
        rates = await bench.interleave(
            {side: partial(replay.rate, side, count, read) for side, read in readers.items()}
        )
    label = f"PostgreSQL replay of {count:,} events"
    return Row(label, "events/s", rates["ours"], BARE, rates[BARE], times=0.8)


async def _appends_row(bench: Bench, server: PostgresServer) -> Row:
    shape = appends.Shape(64, 64, bench.size(80, 2))
    openers = {
        "ours": lambda: logs.open_ours(server.create_database(), shape.sessions),
        BARE: lambda: _open_bare(server.create_database()),
    }
    rates = await bench.interleave(
        {side: partial(appends.rate, side, shape, opener) for side, opener in openers.items()}
    )
    label = f"PostgreSQL appends, {shape.label}"
    return Row(label, "appends/s", rates["ours"], BARE, rates[BARE], times=1)


async def run(bench: Bench) -> AsyncIterator[Row]:
    with PostgresServer() as server:
        yield await _replay_row(bench, server)
        yield await _appends_row(bench, server)
