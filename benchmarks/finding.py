"""Filters and search among many sessions, and what the index costs appends."""

import asyncio
import contextlib
import itertools
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from statistics import median

import harness_replay as hr
from benchmarks.measure import LEVEL, Bench, Row, check
from harness_replay.events.details import DetailsChange
from harness_replay.session import indexer
from tests.support.postgres import PostgresServer

SESSIONS_PER_OWNER = 25
PAGE = 20
RARE_WORD, RARE_SESSIONS = "quarantine", 5
CALLS_PER_SAMPLE = 9

# Words of English letters in English proportions, whose frequencies follow Zipf's law. So every
# run of three letters in the rare word is also in many other sessions.
_dice = random.Random(0)
_LETTERS = "eeeeeeeeeeeetttttttttaaaaaaaaoooooooiiiiiiinnnnnnnsssssshhhhhhrrrrrrddddlllluuucccmmwwffggyyppbvkjxqz"  # noqa: E501
_WORDS = ["".join(_dice.choices(_LETTERS, k=_dice.randint(2, 10))) for _ in range(20_000)]
_WORDS[300:303] = ["quarter", "guarantee", "routine"]
_WEIGHTS = list(itertools.accumulate(1 / rank for rank in range(1, len(_WORDS) + 1)))


def _text(words: int) -> str:
    return " ".join(_dice.choices(_WORDS, cum_weights=_WEIGHTS, k=words))


async def _chat(harness: hr.Harness, session_id: str, owner: str, rare: str = "") -> None:
    async with harness.session(session_id) as session:
        await session.publish(
            DetailsChange(title=_text(5), owner=owner).note("details"),
            hr.TurnStarted(turn_id="t", message=hr.Message.user(f"{_text(15)} {rare}")),
            hr.StepDone(turn_id="t", messages=[hr.Message.assistant(_text(60))]),
            hr.TurnDone(turn_id="t"),
        )


async def _fill(harness: hr.Harness, sessions: int) -> None:
    owners, numbers = sessions // SESSIONS_PER_OWNER, iter(range(sessions))

    async def write() -> None:
        for n in numbers:
            rare = "" if n % (sessions // RARE_SESSIONS) else RARE_WORD
            await _chat(harness, f"chat-{n:06}", f"owner-{n % owners}", rare)

    await asyncio.gather(*(write() for _ in range(16)))


async def _milliseconds(call: Callable[[], Awaitable[None]], calls: int = 1) -> float:
    samples = []
    for _ in range(calls):
        started = time.perf_counter()
        await call()
        samples.append(1000 * (time.perf_counter() - started))
    return median(samples)


async def _list(harness: hr.Harness) -> None:
    found = await harness.sessions(owner="owner-1", order="recent", limit=PAGE)
    check("an owner's sessions", [info.owner for info in found], ["owner-1"] * PAGE)


async def _search(harness: hr.Harness) -> None:
    check("hits", len(await harness.search(RARE_WORD)), RARE_SESSIONS)


async def _list_after_a_write(harness: hr.Harness) -> float:
    samples = []
    for _ in range(CALLS_PER_SAMPLE):
        await harness.update_session("chat-000001", title=_text(5))
        samples.append(await _milliseconds(partial(_list, harness)))
    return median(samples)


async def _append_rate(harness: hr.Harness, seconds: float) -> float:
    """Short sessions, one after another, since it is closed sessions that start the upkeep."""
    appends, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        async with harness.session(f"more-{_dice.getrandbits(64)}") as session:
            for _ in range(20):
                await session.publish(hr.StepDone(messages=[hr.Message.assistant(_text(60))]))
        appends += 20
    return appends / elapsed


async def _appends_row(bench: Bench, name: str, new_store: Callable[[], str]) -> Row:
    async def rate(indexed: bool) -> float:
        async with hr.connect(new_store()) as harness:
            await _fill(harness, bench.size(250, SESSIONS_PER_OWNER))
            if indexed:
                await _search(harness)
            return await _append_rate(harness, bench.size(4.0, 0.05))

    delay, indexer.UPKEEP_DELAY_SECONDS = indexer.UPKEEP_DELAY_SECONDS, 0.1
    try:
        rates = await bench.interleave({on: partial(rate, on) for on in (True, False)}, at_most=5)
    finally:
        indexer.UPKEEP_DELAY_SECONDS = delay
    label = f"{name}: appends while the index is kept up"
    return Row(label, "events/s", rates[True], "no index", rates[False], times=0.9)


async def _store_rows(bench: Bench, name: str, new_store: Callable[[], str]) -> AsyncIterator[Row]:
    many, few = bench.size((50_000, 5_000), (100, 50))
    async with contextlib.AsyncExitStack() as stack:
        stores = {n: await stack.enter_async_context(hr.connect(new_store())) for n in (many, few)}
        for sessions, harness in stores.items():
            await _fill(harness, sessions)
            for what, call in (("listing", _list), ("search", _search)):
                seconds = await _milliseconds(partial(call, harness)) / 1000
                if sessions == many:
                    yield Row(f"{name}: the first {what}, which indexes {many:,}", "s", [seconds])
        for what, call, bound in (
            (f"an owner's newest {PAGE}", _list, 10),
            ("a search for a rare word", _search, 50),
        ):
            timed = await bench.interleave(
                {
                    sessions: partial(_milliseconds, partial(call, harness), CALLS_PER_SAMPLE)
                    for sessions, harness in stores.items()
                }
            )
            label = f"{name}: {what} among {many:,} sessions"
            yield Row(label, "ms", timed[many], under=bound)
            yield Row(f"{label}, by size", "ms", timed[many], f"{few:,}", timed[few], LEVEL)
        written = await bench.interleave({many: partial(_list_after_a_write, stores[many])})
        yield Row(f"{name}: that listing, directly after a write", "ms", written[many], under=10)
    yield await _appends_row(bench, name, new_store)


async def run(bench: Bench) -> AsyncIterator[Row]:
    async for row in _store_rows(bench, "Memory", lambda: "memory:"):
        yield row
    async for row in _store_rows(bench, "Files", lambda: str(bench.scratch())):
        yield row
    with PostgresServer() as server:
        async for row in _store_rows(bench, "PostgreSQL", server.create_database):
            yield row
