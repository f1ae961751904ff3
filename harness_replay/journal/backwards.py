"""Reading a journal from its end, and no further back than a reader needs."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Generic, TypeVar

from harness_replay.errors import ReplayReadError
from harness_replay.events.base import Delivery
from harness_replay.events.history import HistoryKind, Lookback
from harness_replay.journal.backend import Snapshot
from harness_replay.journal.cursor import Cursor, take_slice
from harness_replay.journal.records import EventRecord, RecordDelivery, Unfetched
from harness_replay.journal.store import Journals

T = TypeVar("T")

# Takes an event's type, its loop and, if it is a note, its topic.
Needs = Callable[[str, str | None, str | None], bool]

_FIRST_WINDOW_RECORDS = 128
_MAX_WINDOW_RECORDS = 4096


class Windows(Generic[T]):
    """Ranges of a journal, each one directly before the last. A cursor reads each forwards."""

    def __init__(self, open_range: Callable[[int, int], Cursor[T]], last: int) -> None:
        self._open_range = open_range
        # How many records lie before the windows that were taken.
        self.left = last

    async def take(self, records: int) -> list[T]:
        first = max(1, self.left - min(records, _MAX_WINDOW_RECORDS) + 1)
        items: list[T] = []
        async with self._open_range(first, self.left) as cursor:
            while more := await take_slice(cursor):
                items += more
        self.left = first - 1
        return items


async def snapshot_through(journals: Journals, session_id: str, last: int) -> Snapshot:
    """For a reader that knows seq `last` to be stored."""
    snapshot = await journals.reader.snapshot(session_id)
    if snapshot.tip < last:
        raise snapshot.fault or ReplayReadError(
            f"session {session_id!r} ends at seq {snapshot.tip}, but seq {last} was written; "
            "check the store with `harness-replay verify`",
            session_id=session_id,
            seq=snapshot.tip + 1,
        )
    return snapshot


async def newest_first(
    journals: Journals, session_id: str, last: int, needs: Needs
) -> AsyncGenerator[Delivery, None]:
    """The needed events, internal ones too. A blob is fetched only when its turn has come."""
    snapshot = await snapshot_through(journals, session_id, last)
    windows = Windows(lambda a, b: journals.sparse(session_id, a, b, snapshot), last)
    records = _FIRST_WINDOW_RECORDS
    while windows.left:
        for found in reversed(await windows.take(records)):
            if isinstance(found, Unfetched):
                if not may_be_needed(found, needs):
                    continue
                found = await journals.record_at(session_id, found.seq, snapshot)
            if (delivery := if_needed(found, needs)) is not None:
                yield delivery
        records *= 2


def may_be_needed(found: Unfetched, needs: Needs) -> bool:
    label = found.label
    return label is None or needs(label.type, label.loop_id, label.topic)


def if_needed(found: RecordDelivery, needs: Needs) -> Delivery | None:
    if type(found.record) is not EventRecord:
        return None
    event = found.record.event
    topic = getattr(event, "topic", None) if event.type == "InternalNote" else None
    # A model reads only what people can, apart from notes.
    if (topic is not None or event.visibility == "public") and needs(
        event.type, event.loop_id, topic
    ):
        return Delivery(event, found.seq)
    return None


async def read_model_events(
    journals: Journals, session_id: str, last: int, kind: HistoryKind, limit: int | None
) -> list[Delivery]:
    lookback, deliveries = Lookback(kind, limit), []
    async with aclosing(newest_first(journals, session_id, last, kind.needs)) as events:
        async for delivery in events:
            deliveries.append(delivery)
            if lookback.is_far_enough(delivery.event):
                break
    return deliveries[::-1]
