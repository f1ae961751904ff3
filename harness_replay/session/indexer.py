"""Bringing a store's index up to date with its journals."""

from harness_replay._tasks import log
from harness_replay.journal.index import IndexUnusableError
from harness_replay.journal.store import Journals


class Indexer:
    def __init__(self, journals: Journals) -> None:
        self._journals = journals

    async def catch_up(self, *, text: bool) -> None:
        pass

    def report(self, error: IndexUnusableError) -> None:
        log.warning("every session is read, since the index cannot be used: %s", error)
