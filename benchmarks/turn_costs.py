"""What the groups that time one turn of a long conversation share. The model takes no time."""

import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path
from time import perf_counter

import harness_replay as hr
from benchmarks.measure import Bench, Row

WINDOW = 20
# Some work falls on one turn in many, so a sample is the mean of this many.
_TURNS = 20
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


async def alternating(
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
            yield row("the session kept open", await alternating(bench, sides, turns))
        opened = {name: partial(opened_for, harness, name, turn) for name in sides}
        yield row("the session opened for it", await alternating(bench, opened, turns // 2))
    async with hr.connect(store, limits=hr.Limits(history_bytes=1)) as harness:
        opened = {name: partial(opened_for, harness, name, turn) for name in sides}
        samples = await alternating(bench, opened, bench.size(uncached_turns, 1))
        yield row("with nothing in memory", samples)


async def whole(
    bench: Bench, store: Path, label: str, turn: Turn, peers: Mapping[str, tuple[str, Side]]
) -> AsyncIterator[Row]:
    """The session "long". `peers` has a name and a side for "kept open" and for "opened for it"."""

    async def row(how: str, ours: Side, like: str, turns: int) -> Row:
        peer, theirs = peers[like]
        samples = await alternating(bench, {"ours": ours, "theirs": theirs}, bench.size(turns, 1))
        return Row(f"{label}, {how}", "ms", samples["ours"], peer, samples["theirs"], cost=1.2)

    async with hr.connect(store) as harness:
        async with harness.session("long") as session:
            await turn(session)
            yield await row("the session kept open", partial(turn, session), "kept open", 5)
        opened = partial(opened_for, harness, "long", turn)
        yield await row("the session opened for it", opened, "opened for it", 5)
    async with hr.connect(store, limits=hr.Limits(history_bytes=1)) as harness:
        opened = partial(opened_for, harness, "long", turn)
        yield await row("with nothing in memory", opened, "opened for it", 1)
