"""The events that every side stores, and the proof that a side read all of them."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import harness_replay as hr
from benchmarks.measure import Bench, check

SESSION = "long"
TEXT_CHARS = 1024
BATCH = 500

_WORDS = (
    "the order was refunded after a customer wrote to ask why parcel had not arrived and our "
    "records show that it left warehouse on Monday with tracking number delayed by weather"
)
_TURN_ID = "5f0c2a7e-3b1d-4c8a-9e64-7d2b8f1a0c35"


def _texts() -> list[str]:
    """Prose with a few line breaks, which JSON must escape."""
    chance, words = random.Random(0), _WORDS.split()
    return [
        "\n".join(" ".join(chance.choices(words, k=60)) for _ in range(6))[:TEXT_CHARS]
        for _ in range(251)
    ]


_TEXTS = _texts()


def event_id(number: int) -> str:
    return f"00000000-0000-4000-8000-{number:012d}"


def step(number: int, session_id: str = SESSION, *, kib: int = 1) -> hr.StepDone:
    return hr.StepDone(
        event_id=event_id(number),
        session_id=session_id,
        loop_id="main",
        turn_id=_TURN_ID,
        step_id=event_id(number),
        messages=[hr.Message.assistant(_TEXTS[number % len(_TEXTS)] * kib)],
    )


def batches(count: int) -> Iterator[list[hr.StepDone]]:
    for start in range(0, count, BATCH):
        yield [step(number) for number in range(start, min(start + BATCH, count))]


class Read(NamedTuple):
    """What a side read back: the ids in order, and the total length of the texts."""

    ids: list[str]
    chars: int

    def check(self, side: str, numbers: range) -> None:
        check(f"{side}'s events", self.ids, [event_id(number) for number in numbers])
        check(f"{side}'s characters", self.chars, len(numbers) * TEXT_CHARS)


def session_events(bench: Bench) -> int:
    return bench.size(100_000, 300)


async def long_session(bench: Bench, count: int) -> Path:
    """A store with one closed session of `count` steps. Groups share it, so they only read it."""
    path = bench.directory / f"session-of-{count}"
    if not path.exists():
        async with hr.connect(path) as harness, harness.session(SESSION) as session:
            for batch in batches(count):
                await session.publish(*batch)
    return path
