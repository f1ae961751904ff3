"""Writing what is intact of a damaged session to a new one."""

import asyncio
from collections.abc import Iterable
from typing import cast

import msgspec

from harness_replay._ids import Id, session_id_text
from harness_replay.errors import (
    ReplayDecodeError,
    ReplayError,
    ReplayReadError,
    is_transient,
)
from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.harness import Harness, journals_of
from harness_replay.journal.backend import Backend, Entry, Staging
from harness_replay.journal.blobs import resolve_blob
from harness_replay.journal.cursor import SLICE_BYTES
from harness_replay.journal.encoding import CODEC_ERRORS, Encoder
from harness_replay.journal.records import Record, StoredRecord
from harness_replay.journal.store import Journals
from harness_replay.journal.views import VerbatimView
from harness_replay.limits import MAX_SEQ
from harness_replay.operations.arguments import check_callbacks
from harness_replay.operations.mending import Mender
from harness_replay.operations.progress import Meter, Progress
from harness_replay.operations.renaming import moved_to
from harness_replay.operations.sink import Sink, new_session
from harness_replay.operations.source import entry_of, existing_head, native_backend

HOLE_TOPIC = "salvage.hole"

_UNREADABLE = "missing, or fails its checksum"


class Hole(msgspec.Struct, frozen=True, kw_only=True):
    """Lost seqs of the original. `last` is None where its end is lost, and its length with it."""

    first: int
    last: int | None
    reason: str
    # The record before it is known to be from the same atomic batch.
    splits_batch: bool = False


class SalvageReport(msgspec.Struct, frozen=True, kw_only=True):
    """`doubtful_turns` were open across a hole: they may have called tools that left no trace."""

    session_id: str
    records: int
    missing: list[Hole]
    doubtful_turns: list[str]
    closed_turns: list[str]
    closed_gates: list[str]


async def salvage_session(
    harness: Harness,
    session_id: Id,
    new_id: Id,
    *,
    target: Harness | None = None,
    progress: Progress | None = None,
) -> SalvageReport:
    """Write every intact record to a new session, in this store or in `target`.

    The original is only read. If this is cancelled, the new session is either whole or absent.
    """
    session_id, new_id = session_id_text(session_id), session_id_text(new_id)
    if new_id == session_id:
        raise ValueError("a salvaged session has other seqs, so it needs an id of its own")
    check_callbacks(progress)
    reader = native_backend(journals_of(harness))
    journals = journals_of(harness if target is None else target)
    meter = Meter(progress, (await existing_head(reader, session_id)).size_bytes)
    tip, sound_end = await _end_of(reader, session_id)
    async with new_session(journals, new_id) as sink:
        salvage, unpaced_bytes = _Salvage(journals, sink, session_id, new_id), 0
        view = VerbatimView(reader.dialect)
        async for line in reader.scavenge(session_id):
            meter.advance(len(line))
            if (unpaced_bytes := unpaced_bytes + len(line)) > SLICE_BYTES:
                unpaced_bytes = 0
                await asyncio.sleep(0)
            if not line:
                if not sound_end:
                    await salvage.lose(None, _UNREADABLE)
                break
            try:
                stored = await _decode(reader, view, session_id, line, salvage.next_seq)
            except ReplayError as error:
                if is_transient(error):
                    raise
                if error.seq is not None and salvage.next_seq <= error.seq <= tip:
                    await salvage.lose(error.seq - 1, _UNREADABLE)
                    await salvage.lose(error.seq, type(error).__name__)
                continue
            if stored.seq > tip:
                break  # Written since we began, or never finished: nobody has seen it.
            await salvage.keep(stored)
        if sound_end or salvage.in_batch:
            await salvage.lose(tip if sound_end else None, _UNREADABLE)
        report = await salvage.finish()
    meter.finish()
    return report


class _Place(msgspec.Struct):
    seq: int


async def _decode(
    reader: Backend, view: VerbatimView, session_id: str, line: bytes, expected_seq: int
) -> StoredRecord:
    """A line that no cursor can reach. `expected_seq` names one that does not tell its own."""
    seq = expected_seq
    try:
        seq = msgspec.json.decode(line, type=_Place).seq
        envelope = reader.dialect.envelope(line)
        if envelope.kind == "blob":
            envelope = await resolve_blob(reader, session_id, seq, envelope)
        return cast(StoredRecord, view.from_envelope(envelope, seq))  # This view hides nothing.
    except CODEC_ERRORS as error:
        raise ReplayDecodeError(str(error), session_id=session_id, seq=seq) from error


async def _end_of(reader: Backend, session_id: str) -> tuple[int, bool]:
    """The last seq that counts, and whether that is known."""
    try:
        snapshot = await reader.snapshot(session_id)
    except ReplayReadError as error:
        if is_transient(error):
            raise
        return MAX_SEQ, False  # A damaged header.
    return (snapshot.tip, True) if snapshot.fault is None else (MAX_SEQ, False)


class _Salvage:
    def __init__(self, journals: Journals, sink: Sink[Staging], old_id: str, new_id: str) -> None:
        self._sink = sink
        self._old_id = old_id
        self._new_id = new_id
        self._encoder = Encoder(journals.registry, journals.limits, new_id)
        self._mender = Mender(new_id)
        self._holes: list[Hole] = []
        self.in_batch = False
        self._kept = 0
        self.next_seq = 1

    async def keep(self, stored: StoredRecord) -> None:
        if stored.seq < self.next_seq:  # A repeated stretch of the file.
            return
        await self.lose(stored.seq - 1, _UNREADABLE)
        await self._add_own(self._mender.follow(stored.record), end=False)
        await self._add(moved_to(self._new_id, entry_of(stored), stored.record))
        self._kept += 1
        self.next_seq, self.in_batch = stored.seq + 1, not stored.end

    async def lose(self, last: int | None, reason: str) -> None:
        """Everything from `next_seq` to `last`, which may be nothing."""
        if last is not None and last < self.next_seq:
            return
        hole = Hole(first=self.next_seq, last=last, reason=reason, splits_batch=self.in_batch)
        self._holes.append(hole)
        self._mender.hole()
        self.in_batch = False
        self.next_seq = self.next_seq if last is None else last + 1
        data = {"session": self._old_id, **msgspec.structs.asdict(hole)}
        await self._add_own([ev.InternalNote(topic=HOLE_TOPIC, data=data)], end=True)

    async def finish(self) -> SalvageReport:
        closing = self._mender.closing_events()
        await self._add_own(closing, end=True)
        await self._sink.flush(skip_known=True)
        return SalvageReport(
            session_id=self._new_id,
            records=self._kept,
            missing=self._holes,
            doubtful_turns=list(self._mender.doubtful_turns),
            closed_turns=[e.turn_id or "" for e in closing if isinstance(e, ev.TurnInterrupted)],
            closed_gates=[e.gate_id for e in closing if isinstance(e, ev.GateResolved)],
        )

    async def _add_own(self, items: Iterable[Event | Record], *, end: bool) -> None:
        for item in items:
            encoded = self._encoder.record(item)
            await self._add(Entry(encoded.kind, encoded.id, encoded.body, end))

    async def _add(self, entry: Entry) -> None:
        await self._sink.add(entry)
        if self._sink.is_full:
            await self._sink.flush(skip_known=True)
