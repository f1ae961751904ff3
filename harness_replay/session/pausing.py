"""Pausing a turn from inside its own work, without cutting off the work that runs beside it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from harness_replay._tasks import Doorbell


class Work(Protocol):
    """A model call or a tool call."""

    # The tool call in whose body this one was begun.
    @property
    def outer(self) -> "Work | None": ...

    @property
    def policy(self) -> str: ...


class Wait:
    """Code that waits for the answer to a gate. It loses nothing if the turn pauses."""

    policy = "repeatable"

    def __init__(self, outer: Work | None, is_open: Callable[[], bool]) -> None:
        self.outer = outer
        self.is_open = is_open


def _with_outer(works: Iterable[Work]) -> set[Work]:
    """A tool that waits for other work cannot finish before that does."""
    found: set[Work] = set()
    for innermost in works:
        work: Work | None = innermost
        while work is not None:
            found.add(work)
            work = work.outer
    return found


class WorkInFlight:
    """The work of a turn and its sub-agents. `pause` is called once all that is left is parked."""

    def __init__(self, pause: Callable[[], object]) -> None:
        self._pause = pause
        self._working: set[Work] = set()
        self._parked: set[Work] = set()
        self._waits: set[Wait] = set()
        # Text has been streamed since a wait began, so some other task is at work.
        self._streaming = False
        self._draining = False
        self._ended = Doorbell()

    def __bool__(self) -> bool:
        return bool(self._working)

    def begin(self, work: Work) -> None:
        self._working.add(work)

    def end(self, work: Work) -> None:
        self._working.discard(work)
        self._parked.discard(work)
        self._ended.ring()
        self._pause_if_still()

    async def side_effects_ended(self) -> None:
        """Wait until no tool runs that could not be called again."""
        while not self._can_be_repeated(self._working):
            await self._ended.wait()

    def park(self, work: Work) -> None:
        self._parked.add(work)
        self._pause_if_still()

    @contextlib.contextmanager
    def waiting(self, wait: Wait) -> Iterator[None]:
        self._streaming = self._streaming and bool(self._waits)
        self._waits.add(wait)
        try:
            self._pause_if_still()
            yield
        finally:
            self._waits.remove(wait)

    def streamed(self) -> None:
        self._streaming = not self._working

    def stopped_streaming(self) -> None:
        self._streaming = False

    def drain(self) -> None:
        """Let running work finish, begin no more, and then pause."""
        self._draining = True
        self._pause_if_still()

    def should_stop_before(self, work: Work) -> bool:
        return self._draining and self._can_be_repeated(_with_outer([work]))

    @property
    def only_waits(self) -> bool:
        """Whether a pause would cut off nothing but waits for a person."""
        waits = [wait for wait in self._waits if wait.is_open()]
        if not waits or len(waits) < len(self._waits) or self._streaming:
            return False
        held_up = _with_outer([*waits, *self._parked])
        return self._working <= held_up and self._can_be_repeated(held_up)

    def _can_be_repeated(self, works: set[Work]) -> bool:
        return all(work.policy != "at most once" for work in works & self._working)

    def _pause_if_still(self) -> None:
        all_parked = self._parked and self._working <= _with_outer(self._parked)
        if all_parked or ((self._draining or self._parked) and self.only_waits):
            self._pause()
