"""Making a new session of another's records up to some seq."""

import msgspec

from harness_replay._ids import Id, checked_seq, session_id_text
from harness_replay.errors import ReplayError, SeqOutOfRangeError, is_transient
from harness_replay.harness import Harness, journals_of
from harness_replay.journal.backend import Entry, Reader, Snapshot, Staging
from harness_replay.journal.encoding import Encoder
from harness_replay.journal.records import StoredRecord
from harness_replay.operations.arguments import check_callbacks
from harness_replay.operations.fork_point import ForkPoint
from harness_replay.operations.progress import Meter, Progress
from harness_replay.operations.renaming import moved_to
from harness_replay.operations.sink import Sink, new_session
from harness_replay.operations.source import entry_of, existing_head, native_backend, read_stored


class ForkResult(msgspec.Struct, frozen=True, kw_only=True):
    """The fork `session_id` has the original's records up to `seq`.

    `paused_turns` are the ids of the turns that `Session.resume` can go on with, and `open_gates`
    those of the gates that wait for an answer.
    """

    session_id: str
    seq: int
    paused_turns: list[str]
    open_gates: list[str]


async def fork_session(
    harness: Harness,
    session_id: Id,
    new_id: Id,
    *,
    at_seq: int | None = None,
    target: Harness | None = None,
    progress: Progress | None = None,
) -> ForkResult:
    """Make the session `new_id` of the records up to `at_seq`, or of all, in `target` if given.

    The cut moves back to the end of a whole batch, and the original is only read. A turn that was
    open at the cut is paused: `Session.resume` goes on with it, a new prompt abandons it, and no
    worker takes it. An approval that had not been used is asked again, and nothing is allowed
    always. If this is cancelled or killed, the fork is whole or absent.
    """
    session_id, fork_id = session_id_text(session_id), session_id_text(new_id)
    if at_seq is not None:
        checked_seq(at_seq, "at_seq")
    check_callbacks(progress)
    reader, journals = native_backend(journals_of(harness)), journals_of(target or harness)
    await existing_head(reader, session_id)
    snapshot = await reader.snapshot(session_id)
    last = _last_seq(session_id, snapshot, at_seq)
    point, meter = ForkPoint(), Meter(progress, snapshot.tip)
    async with new_session(journals, fork_id) as sink:
        batch: list[StoredRecord] = []
        async with read_stored(reader, session_id, snapshot, 1, last) as records:
            async for stored in records:
                batch.append(stored)
                if stored.end:
                    await _copy(batch, fork_id, sink, point)
                    batch = []
                meter.advance()
        cut = point.state.seq
        await _look_ahead(reader, session_id, snapshot, point, meter)
        encoder = Encoder(journals.registry, journals.limits, fork_id)
        ending = [encoder.record(item) for item in point.ending(session_id, fork_id)]
        for seq, added in enumerate(ending, cut + 1):
            await sink.add(Entry(added.kind, added.id, added.body, added is ending[-1]))
            point.state.apply(added.record, seq)
        await sink.flush()
    meter.finish()
    paused = [turn.id for turn in point.state.roots()]
    return ForkResult(
        session_id=fork_id, seq=cut, paused_turns=paused, open_gates=list(point.state.gates)
    )


def _last_seq(session_id: str, snapshot: Snapshot, at_seq: int | None) -> int:
    """A session that is damaged at its end can be forked before the damage."""
    if at_seq is not None and at_seq <= snapshot.tip:
        return at_seq
    if snapshot.fault is not None:
        raise snapshot.fault
    if at_seq is not None:
        raise SeqOutOfRangeError(
            f"session {session_id!r} ends at seq {snapshot.tip}, so it cannot be forked at "
            f"{at_seq}; `harness-replay show` prints its seqs",
            session_id=session_id,
            seq=at_seq,
        )
    return snapshot.tip


async def _copy(
    batch: list[StoredRecord], fork_id: str, sink: Sink[Staging], point: ForkPoint
) -> None:
    for stored in batch:
        await sink.add(moved_to(fork_id, entry_of(stored), stored.record))
        point.follow(stored.record, stored.seq)
    if sink.is_full:
        await sink.flush()


async def _look_ahead(
    reader: Reader, session_id: str, snapshot: Snapshot, point: ForkPoint, meter: Meter
) -> None:
    try:
        first = point.state.seq + 1
        async with read_stored(reader, session_id, snapshot, first, snapshot.tip) as records:
            async for stored in records:
                point.look_ahead(stored.record, stored.seq)
                meter.advance()
    except ReplayError as error:
        if is_transient(error):
            raise
