"""How an operation says how far it has come."""

from collections.abc import Callable

# Gets the share of the work that is done, from 0 to 1.
Progress = Callable[[float], object]


class Meter:
    """Reports at most a thousand times, and never goes back."""

    def __init__(self, progress: Progress | None, total: float) -> None:
        self._progress = progress
        self._total = total
        self._done = 0.0
        self._reported = 0.0

    def advance(self, amount: float = 1) -> None:
        self._done += amount
        if self._progress is not None and self._reported + self._total / 1000 < self._done:
            self._reported = self._done
            self._progress(self._done / max(self._total, self._done))

    def part(self, amount: float) -> Progress:
        """For a piece of the work that reports its own share."""
        last = 0.0

        def report(share: float) -> None:
            nonlocal last
            self.advance(amount * (share - last))
            last = share

        return report

    def finish(self) -> None:
        if self._progress is not None:
            self._progress(1.0)
