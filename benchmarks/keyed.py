"""Durable tool calls beside DBOS's steps, and going through them again in a resumed turn."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import psutil
from dbos import DBOS

import harness_replay as hr
from benchmarks.measure import MIB, Bench, Row, check
from benchmarks.workload import SESSION


async def _double(number: int) -> int:
    return 2 * number


_double_step = DBOS.step()(_double)


@DBOS.workflow()
async def _workflow(count: int) -> list[int]:
    return [await _double_step(number) for number in range(count)]


async def _dbos_rate(count: int) -> float:
    started = perf_counter()
    results = await _workflow(count)
    seconds = perf_counter() - started
    check("DBOS's results", results, list(range(0, 2 * count, 2)))
    return count / seconds


async def _timed_calls(turn: hr.Turn, count: int, tool: object) -> float:
    """From before the turn is entered, since a resumed one reads its records then."""
    started = perf_counter()
    async with turn:
        results = [await turn.once(f"call-{n}", tool, n) for n in range(count)]
        seconds = perf_counter() - started
        await turn.open_gate("pause", "Go on?")
    check("our results", results, list(range(0, 2 * count, 2)))
    return seconds


async def _our_rate(bench: Bench, count: int) -> float:
    async with hr.connect(bench.scratch()) as harness, harness.session(SESSION) as session:
        return count / await _timed_calls(session.turn("Go"), count, _double)


class _Resumed(NamedTuple):
    first_ms: float
    again_ms: float
    read_mib: float
    journal_mib: float


async def _resume(bench: Bench, count: int) -> _Resumed:
    store: Path = bench.scratch()
    async with hr.connect(store) as harness, harness.session(SESSION) as session:
        first = await _timed_calls(session.turn("Go"), count, _double)
    [journal] = store.rglob("*.jsonl")
    read_before = psutil.Process().io_counters().read_chars
    async with hr.connect(store) as harness, harness.session(SESSION) as session:
        again = await _timed_calls(session.resume(), count, lambda number: "called again")
        read = psutil.Process().io_counters().read_chars - read_before
    return _Resumed(first * 1000, again * 1000, read / MIB, journal.stat().st_size / MIB)


async def run(bench: Bench) -> AsyncIterator[Row]:
    count = bench.size(1000, 10)
    [samples] = (await bench.interleave({"ours": partial(_resume, bench, count)})).values()
    first, again, read, journal = zip(*samples, strict=True)
    label = f"Resuming a turn of {count:,} calls"
    yield Row(label, "ms", again, "itself, running them", first, times=5)
    yield Row(f"{label}: read", "MiB", read, "itself, the journal's size", journal, times=0.5)

    count, database = bench.size(300, 5), f"sqlite:///{bench.scratch() / 'dbos.sqlite'}"
    DBOS(config={"name": "bench", "system_database_url": database, "log_level": "ERROR"})
    await asyncio.to_thread(DBOS.launch)
    try:
        sides = {"ours": partial(_our_rate, bench, count), "DBOS": partial(_dbos_rate, count)}
        rates = await bench.interleave(sides)
    finally:
        await asyncio.to_thread(DBOS.destroy)
    yield Row("Calls of `once`", "calls/s", rates["ours"], "DBOS", rates["DBOS"], times=3.5)
