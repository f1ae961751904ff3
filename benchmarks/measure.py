"""What every group uses. A group is a module with `async def run(bench)`, which yields rows."""

import asyncio
import gc
import os
import pickle
import sys
import tempfile
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

T = TypeVar("T")
K = TypeVar("K")

ROOT = Path(__file__).resolve().parent.parent
MIB = 2**20
# "No slower at ten times the size", with a fifth allowed for noise and processor caches.
LEVEL = 0.8


class IncompleteError(Exception):
    """A side did not do all of the work, so its time means nothing."""


def check(what: str, got: object, expected: object) -> None:
    if got == expected:
        return
    if isinstance(got, list) and isinstance(expected, list):
        pairs = enumerate(zip(got, expected, strict=False))
        at = next((n for n, (a, b) in pairs if a != b), min(len(got), len(expected)))
        raise IncompleteError(
            f"{what}: {len(got):,} items for {len(expected):,}, first different at {at:,}"
        )
    raise IncompleteError(f"{what}: got {got!r}, expected {expected!r}")


@dataclass(frozen=True)
class Row:
    """One figure, as a sample a round. More is better if the unit ends in "/s", else less is.

    The target is `times` the peer, or at most `cost` times the peer's cost, or `under` a value,
    or a `rule` in words with its verdict.
    """

    label: str
    unit: str
    ours: Sequence[float]
    peer: str = ""
    theirs: Sequence[float] = ()
    times: float | None = None
    under: float | None = None
    rule: tuple[str, bool] | None = None
    cost: float | None = None

    @property
    def ratio(self) -> float | None:
        """Above 1 when we are ahead."""
        if not self.theirs:
            return None
        ours, theirs = median(self.ours), median(self.theirs)
        over, below = (ours, theirs) if self.unit.endswith("/s") else (theirs, ours)
        return over / below if below > 0 else None

    @property
    def met(self) -> bool | None:
        if self.times is not None:
            return self.ratio is not None and self.ratio >= self.times
        if self.cost is not None:
            return self.ratio is not None and self.ratio * self.cost >= 1
        if self.under is not None:
            return median(self.ours) < self.under
        return self.rule[1] if self.rule else None


@dataclass(frozen=True)
class Bench:
    """One run. All its groups share `directory`, which is removed at the end."""

    directory: Path
    rounds: int
    quick: bool

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def scratch(self) -> Path:
        """A new, empty directory."""
        return Path(tempfile.mkdtemp(dir=self.directory))

    async def interleave(
        self, sides: Mapping[K, Callable[[], Awaitable[T]]], *, at_most: int | None = None
    ) -> dict[K, list[T]]:
        """Call each side once a round. Who goes first rotates, so drift favours none."""
        names = list(sides)
        samples: dict[K, list[T]] = {name: [] for name in names}
        for number in range(min(self.rounds, at_most or self.rounds)):
            first = number % len(names)
            for name in names[first:] + names[:first]:
                # The loop holds the last side's result until it turns. Freeing that takes time.
                await asyncio.sleep(0)
                gc.collect()
                samples[name].append(await sides[name]())
        return samples


async def in_process(
    function: Callable[..., Awaitable[T]], *args: Any, env: Mapping[str, str] | None = None
) -> T:
    """Await a module-level function in a fresh interpreter. Arguments and result are pickled."""
    with tempfile.NamedTemporaryFile() as file:
        path = Path(file.name)
        path.write_bytes(pickle.dumps((function, args)))
        child = await asyncio.create_subprocess_exec(
            sys.executable,
            "-m",
            "benchmarks.child",
            path,
            cwd=ROOT,
            env=os.environ | dict(env or {}),
        )
        try:
            status = await child.wait()
        finally:
            if child.returncode is None:
                child.terminate()
                await child.wait()
        if status:
            raise ChildProcessError(f"{function.__name__} ended with status {status}")
        result: T = pickle.loads(path.read_bytes())
    if isinstance(result, IncompleteError):
        raise result
    return result
