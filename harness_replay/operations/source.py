"""Reading a journal as it is stored, with no need of an application's classes."""

import asyncio
from collections.abc import AsyncIterator
from typing import NamedTuple, cast

import msgspec

from harness_replay.errors import (
    ReplayDecodeError,
    ReplayReadError,
    SessionDeletedError,
    SessionNotFoundError,
    StoreError,
)
from harness_replay.events.registry import Registry
from harness_replay.journal.backend import Backend, Entry, Reader, SessionStat, Snapshot
from harness_replay.journal.blobs import resolve_blob
from harness_replay.journal.cursor import SLICE_BYTES
from harness_replay.journal.dialect import NATIVE
from harness_replay.journal.encoding import CODEC_ERRORS
from harness_replay.journal.records import Record
from harness_replay.journal.store import Journals

_BUILT_IN_ONLY = Registry()


class Stored(NamedTuple):
    """One checked record. An offloaded one has its blob's body."""

    seq: int
    entry: Entry
    record: Record


class _Place(msgspec.Struct):
    seq: int
    end: bool = False


_place_decoder = msgspec.json.Decoder(_Place)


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


async def decode_line(reader: Reader, session_id: str, line: bytes, expected_seq: int) -> Stored:
    """Raises a ReplayError. `expected_seq` names a line that does not tell its own."""
    seq = expected_seq
    try:
        place = _place_decoder.decode(line)
        seq, envelope = place.seq, NATIVE.envelope(line)
        if envelope.kind == "blob":
            envelope = await resolve_blob(reader, session_id, seq, envelope)
        envelope.body.decode()  # A decoder skips an unknown field without checking its text.
        record = NATIVE.record(envelope, _BUILT_IN_ONLY, keep_unknown=True)
    except CODEC_ERRORS as error:
        raise ReplayDecodeError(
            f"seq {seq} of session {session_id!r} cannot be decoded: {error}",
            session_id=session_id,
            seq=seq,
        ) from error
    return Stored(seq, Entry(envelope.kind, envelope.id, envelope.body, place.end), record)


class Pacer:
    """Lets the event loop turn during long runs of decoding."""

    def __init__(self) -> None:
        self._bytes = 0

    async def after(self, line: bytes) -> None:
        self._bytes += len(line)
        if self._bytes > SLICE_BYTES:
            self._bytes = 0
            await asyncio.sleep(0)


async def read_stored(
    reader: Reader, session_id: str, snapshot: Snapshot, first: int, last: int
) -> AsyncIterator[Stored]:
    """Every record of the range, or a ReplayError. It holds nothing that needs closing."""
    seq, pacer = first, Pacer()
    while seq <= last:
        page = await snapshot.read(seq, last)
        lines = page.removesuffix(b"\n").split(b"\n") if isinstance(page, bytes) else page
        for line in lines[: last - seq + 1]:
            stored = await decode_line(reader, session_id, line, seq)
            if stored.seq != seq:
                raise ReplayReadError(
                    f"seq {seq} of session {session_id!r} is out of place (seq {stored.seq})",
                    session_id=session_id,
                    seq=seq,
                )
            yield stored
            seq += 1
            await pacer.after(line)
