"""The session that an operation reads, as it is stored."""

from typing import cast

from harness_replay.errors import SessionDeletedError, SessionNotFoundError, StoreError
from harness_replay.journal.backend import Backend, Entry, Reader, SessionStat, Snapshot
from harness_replay.journal.cursor import Cursor
from harness_replay.journal.dialect import NATIVE
from harness_replay.journal.records import StoredRecord
from harness_replay.journal.store import Journals
from harness_replay.journal.views import VerbatimView


def native_backend(journals: Journals) -> Backend:
    """To read with, even where the harness is read-only."""
    if journals.reader.dialect is not NATIVE:
        raise StoreError(
            "a looprig store holds Go's JSON, which no other store can keep unchanged; read it "
            "where it is, or save its records with `harness-replay replay --view records --json`"
        )
    return cast(Backend, journals.reader)


def not_found(session_id: str) -> SessionNotFoundError:
    return SessionNotFoundError(
        f"the store has no session {session_id!r}; check the id against its listing",
        session_id=session_id,
    )


async def existing_head(reader: Reader, session_id: str) -> SessionStat:
    head = (await reader.heads([session_id])).get(session_id)
    if head is None:
        raise not_found(session_id)
    if head.deleted:
        raise SessionDeletedError.naming(session_id)
    return head


async def whole_snapshot(reader: Reader, session_id: str) -> Snapshot:
    """A damaged end is raised at once, before any work is spent on what precedes it."""
    snapshot = await reader.snapshot(session_id)
    if snapshot.fault is not None:
        raise snapshot.fault
    return snapshot


def read_stored(
    reader: Reader, session_id: str, snapshot: Snapshot, first: int, last: int
) -> Cursor[StoredRecord]:
    """Every record of the range, with no need of an application's classes."""
    return Cursor(reader, session_id, VerbatimView(reader.dialect), first, last, snapshot)


def entry_of(stored: StoredRecord) -> Entry:
    return Entry(stored.kind, stored.id, stored.body, stored.end)
