"""Proving that a journal still begins as it did when something was worked out from it."""

from harness_replay.journal.backend import Snapshot
from harness_replay.journal.records import Unfetched
from harness_replay.journal.shelf import Bookmark
from harness_replay.journal.store import Journals


async def is_in_place(
    journals: Journals, session_id: str, bookmark: Bookmark, edition: object, snapshot: Snapshot
) -> bool:
    """A redaction makes a new edition. A restored backup lacks the record or has all before it."""
    if edition is None or edition != bookmark.edition or snapshot.tip < bookmark.seq:
        return False
    found = await anext(journals.sparse(session_id, bookmark.seq, bookmark.seq, snapshot))
    return bookmark.record_id == (found.id if isinstance(found, Unfetched) else found.record.id)
