"""Durable appends of one event each, from one task or many, to one session or many."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from time import perf_counter
from typing import NamedTuple

import harness_replay as hr
from benchmarks import logs, workload
from benchmarks.measure import Bench, Row, check

SQLITE, GROUPED, REDIS = "aiosqlite", "aiosqlite with group commit", "Redis Streams"


class Shape(NamedTuple):
    tasks: int
    sessions: int
    events_per_task: int

    @property
    def label(self) -> str:
        if self.sessions > 1:
            return f"{self.sessions} sessions"
        return "one task" if self.tasks == 1 else f"{self.tasks} tasks in one session"


async def rate(
    side: str, shape: Shape, open_log: Callable[[], AbstractAsyncContextManager[logs.Log]]
) -> float:
    """Each task waits for one append before it makes the next. Then everything is read back."""
    each = shape.events_per_task
    work = [
        [workload.step(task * each + n, str(task % shape.sessions)) for n in range(each)]
        for task in range(shape.tasks)
    ]

    async def append_all(session: int, events: list[hr.StepDone]) -> None:
        for event in events:
            await log.append(session, event)

    async with open_log() as log:
        started = perf_counter()
        await asyncio.gather(*(append_all(n % shape.sessions, own) for n, own in enumerate(work)))
        seconds = perf_counter() - started
        for session in range(shape.sessions):
            _check_stored(side, await log.replay(session), work[session :: shape.sessions])
    return shape.tasks * each / seconds


def _check_stored(side: str, read: workload.Read, work: list[list[hr.StepDone]]) -> None:
    """Tasks may interleave, but each one's events are all there, once and in its order."""
    tasks = {event.event_id: task for task, events in enumerate(work) for event in events}
    check(f"{side}'s events", sorted(read.ids, key=lambda id_: tasks.get(id_, -1)), list(tasks))
    check(f"{side}'s characters", read.chars, len(tasks) * workload.TEXT_CHARS)


async def compare(bench: Bench, shape: Shape, redis_port: int) -> dict[str, list[float]]:
    openers = {
        "ours": lambda: logs.open_ours(bench.scratch(), shape.sessions),
        SQLITE: lambda: logs.open_sqlite(bench.scratch(), write=True),
        REDIS: lambda: logs.open_redis(redis_port, shape.tasks),
    }
    if shape.tasks > 1:
        kind = logs.GroupedSqlite
        openers[GROUPED] = lambda: logs.open_sqlite(bench.scratch(), write=True, kind=kind)
    return await bench.interleave(
        {side: partial(rate, side, shape, opener) for side, opener in openers.items()}
    )


def rows(label: str, rates: dict[str, list[float]], targets: dict[str, float]) -> list[Row]:
    return [
        Row(label, "appends/s", rates["ours"], peer, theirs, targets.get(peer))
        for peer, theirs in rates.items()
        if peer != "ours"
    ]


async def run(bench: Bench) -> AsyncIterator[Row]:
    cases = {
        Shape(1, 1, bench.size(1500, 20)): {SQLITE: 0.85},
        Shape(64, 1, bench.size(80, 2)): {SQLITE: 4, REDIS: 4, GROUPED: 0.85},
        Shape(64, 64, bench.size(60, 2)): {SQLITE: 1.2},
    }
    with logs.redis_server(bench.scratch()) as port:
        for shape, targets in cases.items():
            for row in rows(f"Appends, {shape.label}", await compare(bench, shape, port), targets):
                yield row
