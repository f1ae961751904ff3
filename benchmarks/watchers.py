"""Tokens to many readers in the writer's process, and a commit to a reader in another."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import quantiles

from broadcaster import Broadcast

import harness_replay as hr
from benchmarks import workload
from benchmarks.measure import LEVEL, Bench, IncompleteError, Row, check, in_process
from benchmarks.workload import SESSION

PATIENCE_SECONDS = 60.0
_COMMIT_PAUSE_SECONDS = 0.005


class Audience:
    """What each reader has received. A burst is sent only when all have the one before it."""

    def __init__(self, readers: int, burst: int, bursts: int) -> None:
        self.tokens = [f"word{n} " for n in range(burst * bursts)]
        self.burst = burst
        self._readers = readers
        self._behind = readers
        self._caught_up = asyncio.Event()

    def arrive(self) -> None:
        self._behind -= 1
        if not self._behind:
            self._caught_up.set()

    async def rate(
        self,
        side: str,
        readers: Sequence[Callable[[list[str]], Awaitable[None]]],
        send: Callable[[list[str]], Awaitable[None]],
    ) -> float:
        received: list[list[str]] = [[] for _ in readers]
        tasks = [
            asyncio.ensure_future(read(texts))
            for read, texts in zip(readers, received, strict=True)
        ]
        await asyncio.sleep(0)
        started = time.perf_counter()
        with contextlib.suppress(TimeoutError):  # The check below says what is missing.
            async with asyncio.timeout(PATIENCE_SECONDS):
                for start in range(0, len(self.tokens), self.burst):
                    self._behind = self._readers
                    self._caught_up.clear()
                    await send(self.tokens[start : start + self.burst])
                    await self._caught_up.wait()
        seconds = time.perf_counter() - started
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        for texts in received:
            check(f"the tokens of a reader of {side}", texts, self.tokens)
        return self._readers * len(self.tokens) / seconds


async def _ours(bench: Bench, through: str, readers: int, burst: int, bursts: int) -> float:
    audience = Audience(readers, burst, bursts)

    async def read(stream: hr.EventStream, texts: list[str]) -> None:
        async for event, _ in stream:
            texts.append(event.text)
            if not len(texts) % burst:
                audience.arrive()

    async def send(tokens: list[str]) -> None:
        for token in tokens:
            turn.delta(token)

    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        harness = await enter(hr.connect(bench.scratch()))
        session = await enter(harness.session(SESSION))
        turn = await enter(session.turn("Go on."))
        if through == "adapter":
            subscribe = (await hr.Adapter.restore(session, harness.store)).subscribe
        else:
            subscribe = partial(harness.watch, SESSION, session.last_seq)
        streams = [await enter(subscribe()) for _ in range(readers)]
        return await audience.rate(through, [partial(read, stream) for stream in streams], send)


async def _broadcaster(readers: int, burst: int, bursts: int) -> float:
    audience = Audience(readers, burst, bursts)

    async def read(get: Callable[[], Awaitable[object]], texts: list[str]) -> None:
        while True:  # Faster than its `async for`, which is a generator around this call.
            texts.append((await get()).message)
            if not len(texts) % burst:
                audience.arrive()

    async def send(tokens: list[str]) -> None:
        for token in tokens:
            await hub.publish(SESSION, token)

    async with Broadcast("memory://") as hub, contextlib.AsyncExitStack() as stack:
        gets = [
            (await stack.enter_async_context(hub.subscribe(SESSION))).get for _ in range(readers)
        ]
        return await audience.rate("broadcaster", [partial(read, get) for get in gets], send)


async def _commit_slowly(store: Path, count: int) -> list[float]:
    """When each `publish` was called, on the clock that all processes share."""
    times = []
    async with hr.connect(store) as harness, harness.session(SESSION) as session:
        for number in range(count):
            await asyncio.sleep(_COMMIT_PAUSE_SECONDS)
            event = workload.step(number)
            times.append(time.monotonic())
            await session.publish(event)
    return times


async def _p99_ms(bench: Bench) -> float:
    store, count = bench.scratch(), bench.size(400, 20)
    ids, arrivals = [], []

    async def read() -> None:
        while len(ids) < count:
            event, _ = await anext(stream)
            arrivals.append(time.monotonic())
            ids.append(event.event_id)

    async with hr.connect(store) as harness, harness.watch(SESSION) as stream:
        reading = asyncio.create_task(read())
        sent = await in_process(_commit_slowly, store, count)
        try:
            await asyncio.wait_for(reading, PATIENCE_SECONDS)
        except TimeoutError:
            raise IncompleteError(f"the watcher got {len(ids)} of {count} events") from None
    check("the watcher's events", ids, [workload.event_id(number) for number in range(count)])
    delays = [(end - start) * 1000 for start, end in zip(sent, arrivals, strict=True)]
    return quantiles(delays, n=100, method="inclusive")[-1]


async def run(bench: Bench) -> AsyncIterator[Row]:
    readers, unit = bench.size(1000, 10), "deliveries/s"
    cases = [("singly", 1, bench.size(60, 10), 1), ("in bursts of 64", 64, bench.size(10, 2), 2)]
    for manner, burst, bursts, times in cases:
        rates = await bench.interleave(
            {
                "adapter": partial(_ours, bench, "adapter", readers, burst, bursts),
                "watch": partial(_ours, bench, "watch", readers, burst, bursts),
                "broadcaster": partial(_broadcaster, readers, burst, bursts),
            }
        )
        label, peer = f"Tokens to {readers:,} watchers, {manner}", rates["broadcaster"]
        yield Row(label, unit, rates["adapter"], "broadcaster", peer, times)
        yield Row(f"{label}, through `watch`", unit, rates["watch"], "broadcaster", peer)

        many, fewer = 10 * readers, max(bursts // 4, 1)
        rates = await bench.interleave(
            {
                "few": partial(_ours, bench, "adapter", readers, burst, bursts),
                "many": partial(_ours, bench, "adapter", many, burst, fewer),
                "broadcaster": partial(_broadcaster, many, burst, fewer),
            },
            at_most=3,
        )
        label = f"Tokens to {many:,} watchers, {manner}"
        yield Row(label, unit, rates["many"], f"itself at {readers:,}", rates["few"], LEVEL)
        yield Row(label, unit, rates["many"], "broadcaster", rates["broadcaster"])

    delays = await bench.interleave({"ours": partial(_p99_ms, bench)}, at_most=3)
    yield Row("From `publish` to a watcher in another process, p99", "ms", delays["ours"], under=20)
