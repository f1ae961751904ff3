"""Reads that are built on cursors: a transcript, and history from the end."""

from harness_replay.events.base import Delivery
from harness_replay.events.transcript import Transcript
from harness_replay.journal.backwards import Windows
from harness_replay.journal.store import Journals
from harness_replay.limits import MAX_SEQ


async def read_transcript(journals: Journals, session_id: str, last: int = MAX_SEQ) -> Transcript:
    transcript = Transcript()
    async with journals.events(session_id, 1, last) as cursor:
        async for delivery in cursor:
            transcript.apply(delivery)
    return transcript


async def read_latest(
    journals: Journals, session_id: str, before: int, limit: int, loop_id: str | None
) -> list[Delivery]:
    snapshot = await journals.reader.snapshot(session_id)
    if snapshot.fault is not None and before > snapshot.tip + 1:
        raise snapshot.fault
    windows = Windows(
        lambda a, b: journals.events(session_id, a, b, loop_id=loop_id, snapshot=snapshot),
        max(0, min(before - 1, snapshot.tip)),
    )
    found: list[Delivery] = []
    records = limit
    while windows.left and len(found) < limit:
        found[:0] = events = await windows.take(records)
        # Only as far back as is likely to be needed, and faster where few records are wanted.
        records = 2 * max(limit - len(found), 0 if events else records)
    return found[-limit:]
