"""Reads that are built on cursors: a transcript, and history from the end."""

from harness_replay.events.base import Delivery
from harness_replay.events.transcript import Transcript
from harness_replay.journal.cursor import take_slice
from harness_replay.journal.store import Journals
from harness_replay.limits import MAX_SEQ

_MAX_WINDOW_RECORDS = 4096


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
    found: list[Delivery] = []
    last, window = min(before - 1, snapshot.tip), min(limit, _MAX_WINDOW_RECORDS)
    while last >= 1 and len(found) < limit:
        first = max(1, last - window + 1)
        events: list[Delivery] = []
        async with journals.events(
            session_id, first, last, loop_id=loop_id, snapshot=snapshot
        ) as cursor:
            while more := await take_slice(cursor):
                events += more
        found[:0] = events
        # Only as far back as is likely to be needed, and faster where few records are wanted.
        window = min(2 * max(limit - len(found), 0 if events else window), _MAX_WINDOW_RECORDS)
        last = first - 1
    return found[-limit:]
