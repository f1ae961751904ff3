"""A clock that jumps to the next timer, for tests that use no file or socket.

Minutes pass at once, a busy machine changes nothing, and a test that would hang fails instead.
"""

import asyncio
import time
from datetime import timedelta

import pytest

from harness_replay.events.base import now

TICK_SECONDS = 1e-6
MOST_TICKS = 20_000


class Clock:
    def __init__(self):
        self._began = time.monotonic()
        self._ticks = 0
        self.elapsed = 0.0

    def time(self):
        return self._began + self.elapsed

    def select(self, timeout):
        self._ticks += 1
        if timeout is None:
            raise RuntimeError("every task waits, and no timer is set")
        if self._ticks > MOST_TICKS:
            raise RuntimeError(f"the test has not ended after {MOST_TICKS:,} turns of the loop")
        self.elapsed += max(timeout, TICK_SECONDS)
        return []


async def _without_a_thread(function, *args, **options):
    """Time would jump while a thread worked."""
    await asyncio.sleep(0)
    return function(*args)


@pytest.fixture
def wall_clock():
    """Event classes hold `now` as a default factory, so it is changed in place."""
    real = now.__reduce__()[2]
    yield lambda function: now.__setstate__((function, (), {}, None))
    now.__setstate__(real)


@pytest.fixture
async def clock(monkeypatch, wall_clock):
    loop, clock, began = asyncio.get_running_loop(), Clock(), now()
    # The loop ends with the test, and its timers need this clock until then.
    loop.time, loop._selector.select = clock.time, clock.select
    monkeypatch.setattr(time, "monotonic", clock.time)
    monkeypatch.setattr("anyio.to_thread.run_sync", _without_a_thread)
    wall_clock(lambda: began + timedelta(seconds=clock.elapsed))
    return clock
