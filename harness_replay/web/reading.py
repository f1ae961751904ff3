"""Reading a journal from its end."""

from collections.abc import AsyncGenerator

from harness_replay.errors import ReplayError, is_transient
from harness_replay.events.base import Delivery
from harness_replay.harness import Harness

# Small enough that a run of huge events is not all in memory at once.
_EVENTS_PER_READ = 64


async def backwards(
    harness: Harness, session_id: str, before: int | None, wanted: int = _EVENTS_PER_READ
) -> AsyncGenerator[Delivery, None]:
    """Public events before a seq, newest first. On damage, those after it and then the error."""
    size = min(wanted, _EVENTS_PER_READ)
    while True:
        try:
            page = await harness.latest(session_id, size, before=before)
        except ReplayError as error:
            if size == 1 or is_transient(error):
                raise
            size //= 2
            continue
        for delivery in reversed(page):
            yield delivery
        if len(page) < size:
            return
        before = page[0].seq
