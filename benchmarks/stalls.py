"""How long other tasks are kept waiting while a long session is read or recovered."""

import asyncio
import contextlib
import logging
import os
import shutil
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path
from time import perf_counter

import harness_replay as hr
from benchmarks import workload
from benchmarks.measure import Bench, Row, check, in_process
from benchmarks.workload import SESSION

_TICK_SECONDS = 0.001
# An idle loop's worst tick grows with the time it is watched, so this cap cannot flatter us.
_MAX_IDLE_SECONDS = 0.5


async def _longest_tick(work: Awaitable[object]) -> tuple[float, float]:
    """The longest wait of a task that wakes every millisecond, and how long the work took."""
    task = asyncio.ensure_future(work)
    started = last = perf_counter()
    longest = 0.0
    while not task.done():
        await asyncio.sleep(_TICK_SECONDS)
        now = perf_counter()
        longest, last = max(longest, now - last), now
    task.result()
    return longest, last - started


async def stall_ms(work: Awaitable[object]) -> float:
    busy, seconds = await _longest_tick(work)
    idle, _ = await _longest_tick(asyncio.sleep(min(seconds, _MAX_IDLE_SECONDS)))
    return max(busy - idle, 0.0) * 1000


async def _read_all(open_: Callable[[], AsyncIterator[hr.Delivery]], count: int) -> float:
    ids: list[str] = []

    async def read() -> None:
        async for event, _ in open_():
            ids.append(event.event_id)
            if len(ids) == count:
                return

    stall = await stall_ms(read())
    check("the events read", ids, [workload.event_id(number) for number in range(count)])
    return stall


async def _was_dropped(subscription: hr.Subscription, count: int) -> bool:
    try:
        for _ in range(count):
            await anext(subscription)
    except hr.SubscriptionLossError:
        return True
    return False


async def _restore(harness: hr.Harness, session: hr.Session, count: int) -> float:
    restoring = asyncio.ensure_future(hr.Adapter.restore(session, harness.store))
    stall = await stall_ms(restoring)
    async with restoring.result() as adapter:
        check("the backlog's length", len(adapter.backlog), count)
    return stall


async def _die_mid_turn(store: Path, ready: Path) -> None:
    harness = await hr.connect(store)
    async with (await harness.session(SESSION)).turn("Go on."):
        ready.touch()
        os.kill(os.getpid(), signal.SIGKILL)


async def _recover(bench: Bench, store: Path, *, caches: bool) -> float:
    ready = bench.scratch() / "mid-turn"
    with contextlib.suppress(ChildProcessError):
        await in_process(_die_mid_turn, store, ready)
    check("that the writer died mid-turn", ready.exists(), True)
    if not caches:
        shutil.rmtree(store / "cache")
    async with hr.connect(store) as harness:
        stall = await stall_ms(harness.session(SESSION))
        [(last, _)] = await harness.latest(SESSION, 1)
    check("the event after recovery", last.type, "TurnInterrupted")
    return stall


async def run(bench: Bench) -> AsyncIterator[Row]:
    logging.getLogger("harness_replay").setLevel(logging.ERROR)  # Each recovery warns.
    count, store = workload.session_events(bench), bench.scratch()
    # A quick run's session would fit in the default buffer, and nothing would be repaired.
    limits = bench.size(hr.Limits(), hr.Limits(subscriber_events=16))
    async with hr.connect(store, limits=limits) as harness, contextlib.AsyncExitStack() as stack:
        session = await harness.session(SESSION)
        watches = [harness.watch(SESSION) for _ in range(bench.rounds)]
        for stream in watches:
            await stack.enter_async_context(stream)
        # Nobody reads meanwhile, so the hub drops every one of them.
        witness = session.subscribe()
        await session.publish(workload.step(0))
        for start in range(1, count, workload.BATCH):
            await session.publish(
                *map(workload.step, range(start, min(start + workload.BATCH, count)))
            )
        check("that the hub dropped its readers", await _was_dropped(witness, count), True)
        stalls = await bench.interleave(
            {
                "a replay": partial(_read_all, partial(harness.history, SESSION), count),
                "a repair": partial(_read_all, watches.pop, count),
            }
        )

    async def restore() -> float:
        async with hr.connect(store) as harness:
            return await _restore(harness, await harness.session(SESSION), count)

    stalls |= await bench.interleave({"`Adapter.restore`": restore}, at_most=3)
    stalls |= await bench.interleave(
        {
            "recovery after a kill": partial(_recover, bench, store, caches=True),
            "recovery with no caches": partial(_recover, bench, store, caches=False),
        },
        at_most=3,
    )
    for work, samples in stalls.items():
        yield Row(f"Longest stall in {work}, {count:,} events", "ms", samples, under=10)
