"""Reading and writing notes for a framework's store, which is called outside any turn."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from weakref import WeakKeyDictionary, WeakValueDictionary

from harness_replay._ids import session_id_text
from harness_replay.events import types as ev
from harness_replay.harness import Harness, journals_of, leases_of
from harness_replay.journal.records import EventRecord
from harness_replay.seam.conversation import Conversation
from harness_replay.seam.history import HistoryEntry
from harness_replay.seam.notes import Note, NoteReader


async def read_notes(
    harness: Harness, session_id: str, *notes: type[Note], after: int = 0
) -> list[HistoryEntry]:
    """The main loop's notes of these classes after a seq, oldest first. It takes no lease.

    No rule of a history applies. Cancelling it changes nothing.
    """
    reader, found = NoteReader(notes), []
    async with journals_of(harness).records(session_id_text(session_id), after + 1) as records:
        async for record, seq in records:
            if isinstance(record, EventRecord) and record.event.loop_id == ev.MAIN_LOOP:
                note = reader.decode(record.event, seq)
                if note is not None:
                    found.append(HistoryEntry(record.event, seq, note))
    return found


_borrowed: WeakKeyDictionary[Harness, WeakValueDictionary[str, asyncio.Lock]] = WeakKeyDictionary()


@contextlib.asynccontextmanager
async def borrow(harness: Harness, session_id: str) -> AsyncIterator[Conversation]:
    """A session's main loop, to write to. Unless this harness has it open, the block opens it.

    The blocks for one session run one at a time, so each can build on what it has read.
    """
    session_id = session_id_text(session_id)
    locks = _borrowed.setdefault(harness, WeakValueDictionary())
    async with locks.setdefault(session_id, asyncio.Lock()):
        if (held := leases_of(harness).held(session_id)) is not None:
            yield Conversation(held)
        else:
            async with harness.session(session_id) as session:
                yield Conversation(session)
