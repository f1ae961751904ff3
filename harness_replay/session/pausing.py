"""Pausing a turn from inside its own work, without cutting off the work that runs beside it."""

from collections.abc import Callable
from typing import Protocol


class Work(Protocol):
    """A model call or a tool call."""

    # The tool call in whose body this one was begun.
    @property
    def outer(self) -> "Work | None": ...


class WorkInFlight:
    """The work of a turn and its sub-agents. `pause` is called once all that is left is parked."""

    def __init__(self, pause: Callable[[], object]) -> None:
        self._pause = pause
        self._working: set[Work] = set()
        self._parked: set[Work] = set()

    def __bool__(self) -> bool:
        return bool(self._working)

    def begin(self, work: Work) -> None:
        self._working.add(work)

    def end(self, work: Work) -> None:
        self._working.discard(work)
        self._parked.discard(work)
        self._pause_if_still()

    def park(self, work: Work) -> None:
        self._parked.add(work)
        self._pause_if_still()

    def _pause_if_still(self) -> None:
        if not self._parked:
            return
        # A tool that waits for parked work cannot finish either.
        held_up: set[Work] = set()
        for parked in self._parked:
            work: Work | None = parked
            while work is not None:
                held_up.add(work)
                work = work.outer
        if self._working <= held_up:
            self._pause()
