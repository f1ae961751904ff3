"""Costs that must not grow with a session's length or with the number of sessions."""

import asyncio
import itertools
import os
import resource
import shutil
from collections.abc import AsyncIterator, Iterator
from functools import partial
from pathlib import Path
from time import perf_counter

import harness_replay as hr
from benchmarks import workload
from benchmarks.measure import LEVEL, Bench, Row, check, in_process
from benchmarks.workload import SESSION

_GATES = 3
_CREATORS = 8


async def _open_and_append_ms(store: Path, numbers: Iterator[int]) -> float:
    event = workload.step(next(numbers))
    started = perf_counter()
    async with hr.connect(store) as harness, harness.session(SESSION) as session:
        seq = await session.publish(event)
        seconds = perf_counter() - started
        check("the last event", await harness.latest(SESSION, 1), [(event, seq)])
    return seconds * 1000


def _ids(count: int) -> list[str]:
    return [f"s{number:06d}" for number in range(count)]


def _gated(count: int) -> list[str]:
    return _ids(count)[:: count // _GATES][:_GATES]


async def _create(store: Path, count: int) -> float:
    """Sessions a second, each opened, given one turn and closed."""
    waiting, gated = iter(_ids(count)), _gated(count)

    async def create_some() -> None:
        for session_id in waiting:
            async with harness.session(session_id) as session, session.turn("Hello") as turn:
                await turn.step(workload.step(0).messages)
                if session_id in gated:
                    await turn.open_gate("refund", "Refund $40?")

    async with hr.connect(store) as harness:
        started = perf_counter()
        await asyncio.gather(*(create_some() for _ in range(_CREATORS)))
        return count / (perf_counter() - started)


async def _find_gates_ms(store: Path, count: int) -> float:
    started = perf_counter()
    async with hr.connect(store) as harness:
        gates = await harness.open_gates()
        seconds = perf_counter() - started
    check("the gates", sorted(gate.session_id for gate in gates), _gated(count))
    return seconds * 1000


async def _list(store: Path, count: int) -> float:
    """Sessions a second, in pages of the default size."""
    ids: list[str] = []
    started = perf_counter()
    async with hr.connect(store) as harness:
        while page := await harness.sessions(after=ids[-1] if ids else None):
            ids += [info.id for info in page]
        seconds = perf_counter() - started
    check("the listing", ids, _ids(count))
    return count / seconds


async def _refund(order: int) -> str:
    return f"refunded {order}"


async def _converse(bench: Bench, turns: int) -> tuple[float, float]:
    """Milliseconds and bytes a turn. As in a web server, each turn takes the lease anew."""
    store = bench.scratch()
    async with hr.connect(store) as harness:
        started = perf_counter()
        for number in range(turns):
            async with harness.session(SESSION) as session, session.turn("Refund it") as turn:
                gate = await turn.open_gate("refund", "Refund $40?")
                await session.answer(gate.id, "approve")
                await turn.once("refund", _refund, number)
                await turn.step(workload.step(number).messages)
        seconds = perf_counter() - started
        transcript = await harness.transcript(SESSION)
    check("the turns", [turn.status for turn in transcript.turns], ["done"] * turns)
    size = sum(file.stat().st_size for file in store.rglob("*") if file.is_file())
    return seconds * 1000 / turns, size / turns


async def _hold_open(store: Path, wanted: int, descriptors: int) -> tuple[int, str]:
    """How many sessions could be open and written at once, and the refusal if there was one."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    written, refusal = [], ""
    async with hr.connect(store) as harness:
        try:
            for session_id in _ids(wanted):
                session = await harness.session(session_id)
                await session.publish(workload.step(0, session_id))
                written.append(session_id)
        except hr.HarnessError as error:
            refusal = str(error)
    async with hr.connect(store) as harness:
        for session_id in written:
            ids = [event.event_id async for event, _ in harness.history(session_id)]
            check(f"session {session_id}", ids, [workload.event_id(0)])
    return len(written), refusal


async def _long_session_rows(bench: Bench) -> AsyncIterator[Row]:
    count, store = workload.session_events(bench), bench.scratch() / "copy"
    shutil.copytree(await workload.long_session(bench, count), store)
    os.sync()  # Or the first append would wait for the whole copy.
    numbers = itertools.count(count)
    ms = await bench.interleave({"ours": partial(_open_and_append_ms, store, numbers)})
    yield Row(f"Open a closed session of {count:,} events and append", "ms", ms["ours"], under=50)

    few = bench.size(100, 3)
    many = 10 * few
    costs = await bench.interleave(
        {n: partial(_converse, bench, n) for n in (few, many)}, at_most=3
    )
    (few_ms, few_bytes), (many_ms, many_bytes) = (zip(*costs[n], strict=True) for n in (few, many))
    label, itself = f"each of {many:,} turns with an approval", f"itself at {few:,}"
    yield Row(f"Time for {label}", "ms", many_ms, itself, few_ms, LEVEL)
    yield Row(f"Storage for {label}", "bytes", many_bytes, itself, few_bytes, times=0.9)


async def _many_sessions_rows(bench: Bench) -> AsyncIterator[Row]:
    few = bench.size(1000, 6)
    many, itself = 10 * few, f"itself at {few:,}"
    stores = {few: bench.scratch(), many: bench.scratch()}
    made = {count: [await _create(store, count)] for count, store in stores.items()}
    yield Row(f"Create {many:,} sessions", "sessions/s", made[many], itself, made[few], LEVEL)
    listed = await bench.interleave(
        {n: partial(_list, store, n) for n, store in stores.items()}, at_most=3
    )
    yield Row(f"List {many:,} sessions", "sessions/s", listed[many], itself, listed[few], LEVEL)
    ms = await bench.interleave({"ours": partial(_find_gates_ms, stores[many], many)})
    yield Row(f"Find {_GATES} open gates among {many:,} sessions", "ms", ms["ours"], under=100)

    wanted, descriptors = bench.size((2000, 1024), (100, 64))
    opened, refusal = await in_process(_hold_open, bench.scratch(), wanted, descriptors)
    yield Row(
        f"Hold {wanted:,} sessions open under a limit of {descriptors:,} descriptors",
        "open",
        [opened],
        rule=("all, or a refusal that names `ulimit -n`", not refusal or "ulimit -n" in refusal),
    )


async def run(bench: Bench) -> AsyncIterator[Row]:
    for rows in (_long_session_rows, _many_sessions_rows):
        async for row in rows(bench):
            yield row
