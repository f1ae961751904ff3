"""Reading a long session from a freshly opened store: all of it, and its end."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

import harness_replay as hr
from benchmarks import logs, workload
from benchmarks.measure import LEVEL, Bench, Row
from benchmarks.workload import SESSION, Read

_LATEST = 100
_LATEST_REPEATS = 15


async def rate(side: str, count: int, replay: Callable[[], Awaitable[Read]]) -> float:
    started = perf_counter()
    read = await replay()
    seconds = perf_counter() - started
    read.check(side, range(count))
    return count / seconds


async def replay_ours(target: Path) -> Read:
    async with hr.connect(target) as harness:
        return await logs.replay_history(harness, SESSION)


async def _replay_sqlite(directory: Path) -> Read:
    async with logs.open_sqlite(directory, write=False) as log:
        return await log.replay(0)


async def _decode_only(bodies: list[bytes]) -> Read:
    ids, chars = [], 0
    for event in map(logs.decode, bodies):
        ids.append(event.event_id)
        chars += len(event.messages[0].blocks[0].text)
    return Read(ids, chars)


async def _latest_ours(store: Path) -> tuple[float, list[hr.Event]]:
    async with hr.connect(store) as harness:
        events = [event for event, _ in await harness.latest(SESSION, _LATEST)]
        return perf_counter(), events


async def _latest_sqlite(directory: Path) -> tuple[float, list[hr.StepDone]]:
    async with logs.open_sqlite(directory, write=False) as log:
        events = await log.latest(0, _LATEST)
        return perf_counter(), events


async def _latest_ms(
    side: str, count: int, latest: Callable[[], Awaitable[tuple[float, Sequence[hr.StepDone]]]]
) -> float:
    """From before opening until the events are decoded. Closing is left out."""
    times = []
    for _ in range(_LATEST_REPEATS):
        started = perf_counter()
        finished, events = await latest()
        times.append((finished - started) * 1000)
        read = Read([e.event_id for e in events], sum(len(e.messages[0].text) for e in events))
        read.check(side, range(count - _LATEST, count))
    return median(times)


async def run(bench: Bench) -> AsyncIterator[Row]:
    from benchmarks import frameworks  # Slow to import, and other groups use this module.

    count, peers = workload.session_events(bench), bench.scratch()
    store = await workload.long_session(bench, count)
    bodies: list[bytes] = []
    async with logs.open_sqlite(peers, write=True) as log:
        for batch in workload.batches(count):
            await log.extend(0, batch)
            bodies += map(logs.encode, batch)
    await frameworks.fill_agents(peers, count)
    frameworks.fill_eventsourcing(peers, count)

    targets = {"aiosqlite": 1.5, "openai-agents": 3, "eventsourcing": 6, "bare msgspec": 0.5}
    readers = {
        "ours": partial(replay_ours, store),
        "aiosqlite": partial(_replay_sqlite, peers),
        "openai-agents": partial(frameworks.replay_agents, peers),
        "eventsourcing": partial(frameworks.replay_eventsourcing, peers),
        "bare msgspec": partial(_decode_only, bodies),
    }
    rates = await bench.interleave(
        {side: partial(rate, side, count, replay) for side, replay in readers.items()}
    )
    bodies.clear()
    for peer, times in targets.items():
        yield Row(
            f"Replay of {count:,} events", "events/s", rates["ours"], peer, rates[peer], times
        )

    latest = {"ours": partial(_latest_ours, store), "aiosqlite": partial(_latest_sqlite, peers)}
    ms = await bench.interleave(
        {side: partial(_latest_ms, side, count, read) for side, read in latest.items()}
    )
    label = f"Last {_LATEST} events, fresh open"
    yield Row(label, "ms", ms["ours"], "aiosqlite", ms["aiosqlite"], times=1)
    yield Row(label, "ms", ms["ours"], under=10)

    stores = {count: store, 10 * count: await workload.long_session(bench, 10 * count)}
    scaled = await bench.interleave(
        {n: partial(rate, "ours", n, partial(replay_ours, at)) for n, at in stores.items()},
        at_most=3,
    )
    label = f"Replay of {10 * count:,} events"
    yield Row(label, "events/s", scaled[10 * count], f"itself at {count:,}", scaled[count], LEVEL)
