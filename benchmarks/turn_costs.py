"""What the groups that time one turn of a long conversation share. The model takes no time."""

import gc
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import harness_replay as hr
from benchmarks.measure import Bench, Row

WINDOW = 20
# Some work falls on one turn in many, so a sample is the mean of this many.
_TURNS = 20
_WHOLE_TURNS = 6
_HELD, _OPENED = "the session kept open", "the session opened for it"
_UNCACHED = "with nothing in memory"
_numbers = itertools.count(10_000)

Turn = Callable[[hr.Session], Awaitable[object]]
Side = Callable[[], Awaitable[object]]


def prompt() -> str:
    """No two are equal. Equal windows would make a recorded request too cheap."""
    return f"Where is my order number {next(_numbers)}? " * 3


def answer() -> str:
    return f"Parcel {next(_numbers)} left the warehouse this morning. " * 6


def lengths(bench: Bench) -> tuple[int, int]:
    return bench.size((200, 2000), (12, 24))


async def opened_for(harness: hr.Harness, session_id: str, turn: Turn) -> None:
    async with harness.session(session_id) as session:
        await turn(session)


async def _alternating(
    bench: Bench, sides: Mapping[str, Side], turns: int
) -> dict[str, list[float]]:
    """Milliseconds a turn. Sides take turns, so that a busy moment falls on all of them."""
    samples: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(min(bench.rounds, 5)):
        totals = dict.fromkeys(sides, 0.0)
        for _ in range(turns):
            for name, side in sides.items():
                started = perf_counter()
                await side()
                totals[name] += perf_counter() - started
        for name, total in totals.items():
            samples[name].append(total * 1000 / turns)
    return samples


async def windowed(
    bench: Bench, store: Path, kind: str, turn: Turn, *, uncached_turns: int = _TURNS // 2
) -> AsyncIterator[Row]:
    """Leaves the sessions "short" and "long" in the store."""
    (short, long), turns = lengths(bench), bench.size(_TURNS, 2)

    def row(how: str, samples: dict[str, list[float]]) -> Row:
        label = f"{kind} with a window after {long:,} turns, {how}"
        return Row(label, "ms", samples["long"], f"itself at {short:,}", samples["short"], cost=1.3)

    async with hr.connect(store) as harness:
        async with harness.session("short") as few, harness.session("long") as many:
            for session in [many] * long + [few] * short:
                await turn(session)
            sides = {"short": partial(turn, few), "long": partial(turn, many)}
            yield row(_HELD, await _alternating(bench, sides, turns))
        opened = {name: partial(opened_for, harness, name, turn) for name in sides}
        yield row(_OPENED, await _alternating(bench, opened, turns // 2))
    async with hr.connect(store, limits=hr.Limits(history_bytes=1)) as harness:
        opened = {name: partial(opened_for, harness, name, turn) for name in sides}
        samples = await _alternating(bench, opened, bench.size(uncached_turns, 1))
        yield row(_UNCACHED, samples)


class Peer(NamedTuple):
    name: str
    # Sets it up, and gives a function that takes one turn.
    start: Callable[[], Side]


async def _mean_ms(side: Side, turns: int) -> float:
    gc.collect()
    started = perf_counter()
    for _ in range(turns):
        await side()
    return (perf_counter() - started) * 1000 / turns


async def whole(
    bench: Bench, store: Path, label: str, turn: Turn, *, in_memory: Peer, stored: Peer
) -> AsyncIterator[Row]:
    """On the session "long". A side runs alone, or the collector would go through both heaps."""
    turns = bench.size(_WHOLE_TURNS, 1)

    async def ours() -> dict[str, float]:
        async with hr.connect(store) as harness:
            opened = partial(opened_for, harness, "long", turn)
            first, later = await _mean_ms(opened, 1), await _mean_ms(opened, turns)
            async with harness.session("long") as session:
                held = await _mean_ms(partial(turn, session), turns)
        return {_HELD: held, _OPENED: later, _UNCACHED: first}

    async def theirs() -> dict[str, float]:
        return {
            p.name: await _mean_ms(p.start(), turns) for p in dict.fromkeys((in_memory, stored))
        }

    rounds = await bench.interleave({"ours": ours, "theirs": theirs}, at_most=5)
    for how, peer in ((_HELD, in_memory), (_OPENED, stored), (_UNCACHED, stored)):
        our_ms = [found[how] for found in rounds["ours"]]
        their_ms = [found[peer.name] for found in rounds["theirs"]]
        yield Row(f"{label}, {how}", "ms", our_ms, peer.name, their_ms, cost=1.2)
