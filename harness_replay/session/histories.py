"""The model histories that a writer has read, kept current as it commits."""

import asyncio
from collections.abc import Sequence

from harness_replay.events.base import Delivery
from harness_replay.events.history import HistoryKind, ModelHistory
from harness_replay.journal.backwards import if_needed, read_model_events
from harness_replay.journal.records import RecordDelivery
from harness_replay.journal.shelf import stored_size
from harness_replay.journal.store import Journals

_KEPT_HISTORIES = 16
# So many new events make it cheaper to read a window again than to go on folding it.
_WINDOW_GROWTH = 256


class _Kept:
    def __init__(self, kind: HistoryKind, limit: int | None) -> None:
        self.kind = kind
        self.limit = limit
        # How many events were committed since the history was read.
        self.growth = 0
        self.history: ModelHistory | None = None
        # What was committed after the history's last event.
        self.newer: list[Delivery] = []
        self.reading = asyncio.Lock()
        # The stored size of the history's events.
        self.size = 0

    @property
    def has_outgrown_its_limit(self) -> bool:
        return self.limit is not None and self.growth > _WINDOW_GROWTH + 8 * self.limit


class Histories:
    def __init__(self, journals: Journals, session_id: str, seq: int) -> None:
        self._journals = journals
        self._session_id = session_id
        self._seq = seq
        # The one that was used last comes last.
        self._kept: dict[tuple[HistoryKind, int | None], _Kept] = {}

    async def get(self, kind: HistoryKind, limit: int | None = None) -> ModelHistory:
        """Up to the last commit. Use it before the next await: later calls change it."""
        while True:
            kept = self._kept.pop((kind, limit), None) or _Kept(kind, limit)
            self._kept[kind, limit] = kept
            if len(self._kept) > _KEPT_HISTORIES:
                del self._kept[next(iter(self._kept))]
            async with kept.reading:
                if self._kept.get((kind, limit)) is kept:  # Or else it has missed commits.
                    return await self._current(kept)

    async def _current(self, kept: _Kept) -> ModelHistory:
        history, newer = kept.history, kept.newer
        kept.history, kept.newer = None, []
        if history is None or not history.extend(newer):
            kept.growth = kept.size = 0
            newer = await read_model_events(
                self._journals, self._session_id, self._seq, kept.kind, kept.limit
            )
            history = ModelHistory(kept.kind, newer)
        kept.size += stored_size(newer)
        kept.history = history
        return history

    def size(self) -> int:
        return sum(kept.size + stored_size(kept.newer) for kept in self._kept.values())

    def committed(self, records: Sequence[RecordDelivery]) -> None:
        self._seq = records[-1].seq
        for name, kept in list(self._kept.items()):
            needed = [*filter(None, (if_needed(found, kept.kind.needs) for found in records))]
            kept.newer += needed
            kept.growth += len(needed)
            if kept.has_outgrown_its_limit:
                del self._kept[name]
