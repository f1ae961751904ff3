"""What an integration works out from all of a loop's notes, kept from one use to the next."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Protocol, TypeVar

from harness_replay.journal.backwards import newest_first
from harness_replay.journal.bookmarks import is_in_place
from harness_replay.journal.shelf import Bookmark, Shelved, stored_size
from harness_replay.journal.store import Journals
from harness_replay.seam.history import HistoryEntry
from harness_replay.seam.notes import Note, NoteReader

_NOTES_AT_A_TIME = 128


class Fold(Protocol):
    def read(self, entries: Sequence[HistoryEntry]) -> bool:
        """Take the next notes, oldest first. False asks for a new fold of all of them."""


F = TypeVar("F", bound=Fold)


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

    async def notes_after(seq: int) -> tuple[list[HistoryEntry], int]:
        entries, size = [], 0
        found = newest_first(journals, session_id, snapshot.tip, needs, after=seq)
        async with contextlib.aclosing(found):
            async for event, at in found:
                entries.append(HistoryEntry(event, at or 0, reader.decode(event, at)))
                size += stored_size(event)
        return entries[::-1], size

    if kept and await is_in_place(journals, session_id, kept.bookmark, edition, snapshot):
        entries, size = await notes_after(kept.bookmark.seq)
        kept = kept._replace(size=kept.size + size) if kept.value.read(entries) else None
    else:
        kept = None
    if kept is None:
        entries, size = await notes_after(0)
        kept = Shelved(new(session_id), Bookmark(edition, 0, ""), size)
        for first in range(0, len(entries), _NOTES_AT_A_TIME):
            kept.value.read(entries[first : first + _NOTES_AT_A_TIME])
            await asyncio.sleep(0)
    if entries:
        kept = kept._replace(
            bookmark=Bookmark(edition, entries[-1].seq, entries[-1].event.event_id)
        )
    yield kept.value
    if kept.bookmark.seq and not journals.closed:
        journals.shelf.put(session_id, kind, kept)
