"""Telling a store of the damage that a read has met, for its listings."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Protocol, runtime_checkable

from harness_replay.errors import (
    JournalTruncatedError,
    ReplayDecodeError,
    ReplayError,
    StoreError,
    is_transient,
)

_saving = ContextVar("saving_damage_notes", default=True)


@runtime_checkable
class KeepsDamageNotes(Protocol):
    """A reader whose bytes other programs can spoil. It fills `SessionStat.damage_met_at`."""

    async def set_damaged(self, session_id: str, seq: int, *, damaged: bool, save: bool) -> None:
        """Without `save`, only this harness learns of it."""


@contextlib.contextmanager
def notes_unsaved() -> Iterator[None]:
    """For a dry run, which changes no file even on a harness that may write."""
    token = _saving.set(False)
    try:
        yield
    finally:
        _saving.reset(token)


async def note_damage(reader: object, error: BaseException | None) -> None:
    # An unknown type is no damage, and a cut journal shows in listings by itself.
    if isinstance(error, (ReplayDecodeError, JournalTruncatedError)) or is_transient(error):
        return
    if isinstance(error, ReplayError) and error.session_id and error.seq:
        await _set(reader, error.session_id, error.seq, damaged=True)


async def note_mended(reader: object, session_id: str, seq: int) -> None:
    await _set(reader, session_id, seq, damaged=False)


async def _set(reader: object, session_id: str, seq: int, *, damaged: bool) -> None:
    if isinstance(reader, KeepsDamageNotes):
        with contextlib.suppress(StoreError):  # The caller has a better error to tell.
            await reader.set_damaged(session_id, seq, damaged=damaged, save=_saving.get())
