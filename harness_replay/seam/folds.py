"""What an integration works out from all of a loop's notes, kept from one use to the next."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from typing import Protocol, TypeVar

from harness_replay.events.base import Delivery
from harness_replay.journal.backend import Snapshot
from harness_replay.journal.backwards import Needs, if_needed, may_be_needed
from harness_replay.journal.bookmarks import is_in_place
from harness_replay.journal.cursor import take_slice
from harness_replay.journal.records import Unfetched
from harness_replay.journal.shelf import Bookmark, Shelved, stored_size
from harness_replay.journal.store import Journals
from harness_replay.seam.history import HistoryEntry
from harness_replay.seam.notes import Note, NoteReader


class Fold(Protocol):
    def read(self, entries: Sequence[HistoryEntry]) -> bool:
        """Take the next notes, oldest first. False asks for a new fold of all of them."""


F = TypeVar("F", bound=Fold)


async def _slices(
    journals: Journals, session_id: str, after: int, snapshot: Snapshot, needs: Needs
) -> AsyncGenerator[list[Delivery], None]:
    async with journals.sparse(session_id, after + 1, snapshot.tip, snapshot) as cursor:
        while records := await take_slice(cursor):
            needed = []
            for found in records:
                if isinstance(found, Unfetched):
                    if not may_be_needed(found, needs):
                        continue
                    found = await journals.record_at(session_id, found.seq, snapshot)
                needed.append(if_needed(found, needs))
            yield [*filter(None, needed)]


@contextlib.asynccontextmanager
async def kept_fold(
    journals: Journals,
    session_id: str,
    loop_id: str | None,
    new: Callable[[str], F],
    notes: tuple[type[Note], ...],
) -> AsyncIterator[F]:
    reader, kind = NoteReader(notes), (new, loop_id, notes)
    kept = journals.shelf.take(session_id, kind)
    # The edition comes first, so that a redaction meanwhile outdates what is read.
    head = (await journals.reader.heads([session_id], checkpoints=True)).get(session_id)
    edition = head and head.edition
    snapshot = await journals.reader.snapshot(session_id)
    if snapshot.fault is not None:
        raise snapshot.fault

    def needs(event_type: str, in_loop: str | None, topic: str | None) -> bool:
        return in_loop == loop_id and topic is not None and topic.startswith(reader.prefixes)

    def after_reading(kept: Shelved, notes: list[Delivery]) -> Shelved | None:
        entries = [HistoryEntry(event, seq or 0, reader.decode(event, seq)) for event, seq in notes]
        if not kept.value.read(entries):
            return None
        if not entries:
            return kept
        bookmark = Bookmark(edition, entries[-1].seq, entries[-1].event.event_id)
        return Shelved(kept.value, bookmark, kept.size + stored_size(notes))

    if kept and await is_in_place(journals, session_id, kept.bookmark, edition, snapshot):
        newer = _slices(journals, session_id, kept.bookmark.seq, snapshot, needs)
        kept = after_reading(kept, [note async for some in newer for note in some])
    else:
        kept = None
    if kept is None:
        kept = Shelved(new(session_id), Bookmark(edition, 0, ""), 0)
        # A slice at a time: all of them at once would keep the collector busy for seconds.
        async with contextlib.aclosing(_slices(journals, session_id, 0, snapshot, needs)) as slices:
            async for some in slices:
                kept = after_reading(kept, some) or kept
    yield kept.value
    if kept.bookmark.seq and not journals.closed:
        journals.shelf.put(session_id, kind, kept)
