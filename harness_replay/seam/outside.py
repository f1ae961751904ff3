"""Reading and writing notes for a framework's store, which is called outside any turn."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from weakref import WeakKeyDictionary, WeakValueDictionary

from harness_replay._ids import session_id_text
from harness_replay.events import types as ev
from harness_replay.harness import Harness, journals_of, leases_of
from harness_replay.seam.conversation import Conversation
from harness_replay.seam.folds import F, kept_fold
from harness_replay.seam.notes import Note


def fold_notes(
    harness: Harness, session_id: str, new: Callable[[str], F], *notes: type[Note]
) -> AbstractAsyncContextManager[F]:
    """`Conversation.fold` for a session's main loop. It takes no lease."""
    return kept_fold(journals_of(harness), session_id_text(session_id), ev.MAIN_LOOP, new, notes)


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
