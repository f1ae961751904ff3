"""Following a pointer to an offloaded record."""

from harness_replay.errors import (
    BlobIntegrityError,
    BlobPointerIDMismatchError,
    BlobUnavailableError,
    StoreError,
)
from harness_replay.journal.backend import Envelope, Reader
from harness_replay.journal.encoding import sha256_of


async def resolve_blob(reader: Reader, session_id: str, seq: int, outer: Envelope) -> Envelope:
    """The record behind a pointer, checked. Bad bytes raise what the dialect raises."""
    pointer = reader.dialect.pointer(outer)
    place = f"blob {pointer.sha256[:64]!r} of seq {seq} in session {session_id!r}"
    advice = "restore it from a backup, or salvage the session"
    try:
        data = await reader.get_blob(session_id, pointer)
    except (OSError, LookupError, StoreError) as error:
        cause = getattr(error, "strerror", None) or error
        raise BlobUnavailableError(
            f"{place} cannot be fetched ({cause}); {advice}", session_id=session_id, seq=seq
        ) from error
    if len(data) != pointer.size or await sha256_of(data) != pointer.sha256:
        raise BlobIntegrityError(
            f"{place} has the wrong size or hash; {advice}", session_id=session_id, seq=seq
        )
    inner = reader.dialect.envelope(data)
    if inner.kind == "blob":
        raise ValueError("its blob holds another pointer")
    if inner.id != outer.id:
        raise BlobPointerIDMismatchError(
            f"{place} holds record {inner.id!r}, not {outer.id!r}; {advice}",
            session_id=session_id,
            seq=seq,
        )
    return inner._replace(end=outer.end)
