"""Lets the calls of a re-run end in the order in which the recorded ones did.

Code that runs calls side by side may store their results as they come, so the order shows in its
next request. Changed code need not keep that order, which is why no wait here lasts.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from itertools import pairwise

from harness_replay import _tasks
from harness_replay.testing.recorded import Attempt, ModelAttempt, RecordedTurn

# If nothing has begun or ended for this long, what is waited for is taken not to come.
IDLE_SECONDS = 0.5


def ran_side_by_side(turn: RecordedTurn) -> bool:
    return any(
        later.seq < (earlier.end_seq or turn.last_seq)
        # The start of a model call has no record, only a time.
        or (isinstance(later, ModelAttempt) and later.note.started_at < earlier.time)
        for earlier, later in pairwise(turn.attempts)
    )


class Pacing:
    def __init__(self, turn: RecordedTurn, required: Iterable[Attempt]) -> None:
        ending = (attempt for attempt in required if attempt.has_outcome)
        self._due = deque(sorted(ending, key=lambda attempt: attempt.end_seq or 0))
        self._ended: set[Attempt] = set()
        self._keeps_order = ran_side_by_side(turn)
        self._changed = _tasks.Doorbell()
        self.real_tools = 0

    def note_progress(self) -> None:
        self._changed.ring()

    def end(self, attempt: Attempt) -> None:
        self._ended.add(attempt)
        self._changed.ring()

    async def wait_for_turn_of(self, attempt: Attempt) -> None:
        def is_next() -> bool:
            first = self._first_due()
            is_due = first is None or (first.end_seq or 0) >= (attempt.end_seq or 0)
            return is_due or not self._keeps_order

        self._ended.discard(attempt)
        if not await self._until(is_next):
            self._keeps_order = False
            self._changed.ring()

    async def wait_for_the_rest(self) -> None:
        await self._until(lambda: self._first_due() is None)

    async def wait_until_idle(self) -> None:
        await self._until(lambda: False)

    def _first_due(self) -> Attempt | None:
        while self._due and self._due[0] in self._ended:
            self._due.popleft()
        return self._due[0] if self._due else None

    async def _until(self, is_done: Callable[[], bool]) -> bool:
        while not is_done():
            try:
                async with asyncio.timeout(IDLE_SECONDS):
                    await self._changed.wait()
            except TimeoutError:
                if not self.real_tools:
                    return False
        return True
