"""A whole session, held in memory for tests to look at."""

import os
from collections.abc import Iterable, Sequence
from typing import BinaryIO, Literal, NamedTuple, Self

from harness_replay._ids import Id, checked_seq, session_id_text
from harness_replay._tasks import Opening
from harness_replay.events.base import Delivery, Event
from harness_replay.events.transcript import Transcript
from harness_replay.events.types import Gate
from harness_replay.harness import Harness, connect, journals_of
from harness_replay.journal.records import EventRecord, StoredRecord
from harness_replay.limits import Limits
from harness_replay.operations import import_session
from harness_replay.operations.source import native_backend, not_found
from harness_replay.testing.playback import Playback, start_player
from harness_replay.testing.script import script_of


class Recording:
    """Make one with `load` or `capture`. It needs no closing, and belongs to no event loop."""

    def __init__(self, session_id: str, records: list[StoredRecord], source: Harness) -> None:
        self.session_id = session_id
        self.last_seq = len(records)
        self.deliveries: Sequence[Delivery] = tuple(
            Delivery(stored.record.event, stored.seq)
            for stored in records
            if isinstance(stored.record, EventRecord) and stored.record.event.visibility == "public"
        )
        self._records = records
        self._classes = journals_of(source).registry.classes
        self._limits = journals_of(source).limits

    @classmethod
    async def load(
        cls,
        path: str | os.PathLike[str] | BinaryIO,
        *,
        events: Iterable[type[Event]] = (),
        unknown: Literal["raise", "keep"] = "raise",
        limits: Limits | None = None,
        session_id: Id | None = None,
    ) -> Self:
        """Read an export, under its own id or `session_id`. Cancelling this changes nothing."""
        async with connect("memory:", events=events, unknown=unknown, limits=limits) as harness:
            imported = await import_session(harness, path, session_id=session_id)
            return await cls.capture(harness, imported)

    @classmethod
    async def capture(cls, harness: Harness, session_id: Id) -> Self:
        """Read a session up to its tip. Cancelling this changes nothing."""
        session_id = session_id_text(session_id)
        native_backend(journals_of(harness))  # Go's records could not be played back.
        async with journals_of(harness).stored(session_id) as cursor:
            records = [stored async for stored in cursor]
        if not records:
            raise not_found(session_id)
        return cls(session_id, records, harness)

    def transcript(self, at_seq: int | None = None) -> Transcript:
        """A new transcript, as it was when `at_seq` was the last record. By default, at the end."""
        last = self.last_seq if at_seq is None else known_seq(self, at_seq, "at_seq")
        return Transcript(delivery for delivery in self.deliveries if (delivery.seq or 0) <= last)

    def open_gates(self, at_seq: int | None = None) -> list[Gate]:
        """The gates that were open then, whether or not their deadlines have passed since."""
        return list(self.transcript(at_seq).open_gates.values())

    def play(self, harness: Harness, *, tokens: bool = True) -> Opening[Playback]:
        """Start a new session with this one's id, to which `Playback.advance` adds its records."""
        journals_of(harness)  # Refuses anything but a harness.
        script = script_of(self._records, tokens=tokens)

        async def start() -> Playback:
            return Playback(await start_player(harness, self.session_id, script))

        return Opening(start)


class Contents(NamedTuple):
    """What it takes to play a recording in a harness like the one that it came from."""

    records: list[StoredRecord]
    classes: Iterable[type[Event]]
    limits: Limits


def contents_of(recording: Recording) -> Contents:
    return Contents(recording._records, recording._classes, recording._limits)  # noqa: SLF001


def known_seq(recording: Recording, seq: int, name: str) -> int:
    if checked_seq(seq, name) > recording.last_seq:
        raise ValueError(f"{name} is {seq}, but the recording ends at seq {recording.last_seq}")
    return seq
