"""Peak resident memory above that of a connected process. A fresh process each; Linux only."""

import re
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

import harness_replay as hr
from benchmarks import workload
from benchmarks.measure import MIB, Bench, Row, check, in_process
from benchmarks.workload import SESSION

_ALLOWED_MIB = 10
# Large enough that a stalled watcher's buffer fills by bytes before it does by count.
_EVENT_KIB = 16
_EVENTS_PER_BATCH = 16


class Peak:
    """The kernel's own high-water mark, which misses no short spike."""

    def __init__(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")
        self._start = self._mib()

    @staticmethod
    def _mib() -> float:
        return (
            int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024
        )

    def added_mib(self) -> float:
        return self._mib() - self._start


async def read_in_order(deliveries: AsyncIterator[hr.Delivery], count: int) -> None:
    """Checks as it goes, since a list of ids would itself take memory."""
    number = 0
    async for event, _ in deliveries:
        check("the next event", event.event_id, workload.event_id(number))
        number += 1
        if number == count:
            break
    check("the number of events", number, count)


async def _replay(store: Path, count: int) -> float:
    async with hr.connect(store) as harness:
        peak = Peak()
        await read_in_order(harness.history(SESSION), count)
        return peak.added_mib()


async def _stall_a_watcher(store: Path, count: int) -> float:
    """The writer is in the same process, and what it adds is counted too."""
    async with hr.connect(store) as harness, harness.session(SESSION) as session:
        peak = Peak()
        async with harness.watch(SESSION) as stream:
            for start in range(0, count, _EVENTS_PER_BATCH):
                numbers = range(start, min(start + _EVENTS_PER_BATCH, count))
                await session.publish(*(workload.step(n, kib=_EVENT_KIB) for n in numbers))
            await read_in_order(stream, count)
        return peak.added_mib()


async def run(bench: Bench) -> AsyncIterator[Row]:
    few = workload.session_events(bench)
    many = 10 * few
    stores = {count: await workload.long_session(bench, count) for count in (few, many)}
    added = await bench.interleave(
        {count: partial(in_process, _replay, store, count) for count, store in stores.items()},
        at_most=3,
    )
    for count, samples in added.items():
        yield Row(f"Added by a replay of {count:,} events", "MiB", samples, under=_ALLOWED_MIB)
    growth = [max(large - small, 0.0) for small, large in zip(added[few], added[many], strict=True)]
    yield Row("Growth from the one to the other", "MiB", growth, under=1)

    count = bench.size(10**9, 10**7) // (_EVENT_KIB * 1024)
    stalled = await in_process(_stall_a_watcher, bench.scratch(), count)
    yield Row(
        f"Added by a watcher stalled under {bench.size('1 GB', '10 MB')} of events, and its writer",
        "MiB",
        [stalled],
        under=hr.Limits().subscriber_bytes / MIB + _ALLOWED_MIB,
    )
