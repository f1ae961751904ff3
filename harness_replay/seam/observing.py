"""Following the turns that a harness runs."""

from collections.abc import Callable

from harness_replay.harness import Harness, journals_of
from harness_replay.session.observing import MakeObserver


def observe(harness: Harness, make_observer: MakeObserver) -> Callable[[], None]:
    """Call `make_observer(earlier_events)` whenever this harness starts or resumes a turn.

    Gives a function that stops this for later turns.
    """
    makers = journals_of(harness).observers
    makers[handle := object()] = make_observer

    def stop() -> None:
        makers.pop(handle, None)

    return stop
