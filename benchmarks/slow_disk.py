"""The appends again, with a delay in every side's `fsync` and `fdatasync`. Linux only."""

import shutil
import subprocess
from collections.abc import AsyncIterator
from pathlib import Path

from benchmarks import appends, logs
from benchmarks.appends import Shape
from benchmarks.measure import Bench, IncompleteError, Row, in_process

DELAY_MS = 5
# Sessions that queued behind one another would reach 1. The processor is the limit well before 64.
_SIDE_BY_SIDE = 10


def check_synced(side: str, rate: float) -> None:
    """One task cannot append faster than the disk syncs, unless it skips syncs."""
    if rate > 1000 / DELAY_MS:
        raise IncompleteError(f"{side} made {rate:,.0f} appends a second: it did not sync each one")


async def _measure(bench: Bench) -> list[Row]:
    shapes = [
        Shape(1, 1, bench.size(60, 10)),
        Shape(64, 1, bench.size(5, 1)),
        Shape(64, 64, bench.size(5, 1)),
    ]
    with logs.redis_server(bench.scratch()) as port:
        rates = [await appends.compare(bench, shape, port) for shape in shapes]
    for side, samples in rates[0].items():
        check_synced(side, max(samples))
    labels = [f"Appends at +{DELAY_MS} ms a sync, {shape.label}" for shape in shapes]
    rows = [row for pair in zip(labels, rates, strict=True) for row in appends.rows(*pair, {})]
    alone, together = rates[0]["ours"], rates[-1]["ours"]
    return [*rows, Row(labels[-1], "appends/s", together, "itself at one", alone, _SIDE_BY_SIDE)]


async def run(bench: Bench) -> AsyncIterator[Row]:
    if shutil.which("cc") is None:
        raise SystemExit("the slow disk needs a C compiler; install one, or name the other groups")
    source, library = Path(__file__).with_name("slow_sync.c"), bench.scratch() / "slow_sync.so"
    command = ["cc", "-shared", "-fPIC", f"-DDELAY_MS={DELAY_MS}", "-o", library, source]
    subprocess.run(command, check=True)
    # Redis inherits it.
    for row in await in_process(_measure, bench, env={"LD_PRELOAD": str(library)}):
        yield row
