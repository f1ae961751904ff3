"""Walking through a journal in either direction, as far as it is intact."""

from collections.abc import AsyncGenerator, Callable

from harness_replay.errors import ReplayError, is_transient
from harness_replay.events.base import Delivery
from harness_replay.events.types import InternalNote
from harness_replay.journal.backend import Snapshot
from harness_replay.journal.backwards import Windows
from harness_replay.journal.cursor import take_slice
from harness_replay.journal.records import EventRecord, Label, RecordDelivery, Unfetched
from harness_replay.journal.store import Journals
from harness_replay.web.viewer.slimming import TOPICS

# Whether a large record is worth fetching.
Wants = Callable[[Label], bool]

_FIRST_RECORDS = 256


class Walks:
    """A walk ends at damage, and leaves the error in `damage`."""

    def __init__(
        self, journals: Journals, session_id: str, snapshot: Snapshot, *, internal: bool
    ) -> None:
        self._journals = journals
        self._session_id = session_id
        self._snapshot = snapshot
        self._internal = internal
        self.damage: ReplayError | None = None

    async def forwards(
        self, first: int, last: int, wants: Wants = lambda _: True
    ) -> AsyncGenerator[Delivery, None]:
        try:
            async with self._journals.sparse(self._session_id, first, last, self._snapshot) as read:
                while records := await take_slice(read):
                    for found in records:
                        if isinstance(found, Unfetched):
                            if not self._needs(found.label, wants):
                                continue
                            found = await self._fetch(found)
                        if delivery := self._shown(found):
                            yield delivery
        except ReplayError as error:
            self._meet(error)

    async def backwards(
        self, last: int, wants: Wants = lambda _: True
    ) -> AsyncGenerator[Delivery, None]:
        floor, count, failed = 0, _FIRST_RECORDS, False
        windows = Windows(
            lambda a, b: self._journals.sparse(
                self._session_id, max(a, floor + 1), b, self._snapshot
            ),
            last,
        )
        while windows.left > floor:
            try:
                for found in reversed(await windows.take(count)):
                    if isinstance(found, Unfetched):
                        if not self._needs(found.label, wants):
                            continue
                        found = await self._fetch(found)
                    if delivery := self._shown(found):
                        yield delivery
                count *= 1 if failed else 2
            except ReplayError as error:
                # What lies after the damage is read again. A store that must pass through the
                # damage to get there is asked for less and less.
                if (seq := self._meet(error)) > floor:
                    floor = seq
                elif (count := min(count, windows.left - floor) // 2) == 0:
                    return
                failed = True

    def _meet(self, error: ReplayError) -> int:
        if is_transient(error) or not error.seq:
            raise error
        self.damage = error
        return error.seq

    def _needs(self, label: Label | None, wants: Wants) -> bool:
        if label is not None and label.topic in TOPICS and not self._internal:
            return False
        return label is None or wants(label)

    async def _fetch(self, pointer: Unfetched) -> RecordDelivery:
        return await self._journals.record_at(self._session_id, pointer.seq, self._snapshot)

    def _shown(self, found: RecordDelivery) -> Delivery | None:
        record = found.record
        if type(record) is not EventRecord:
            return None
        event = record.event
        if event.visibility == "public" or (self._internal and type(event) is InternalNote):
            return Delivery(event, found.seq)
        return None
