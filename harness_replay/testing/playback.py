"""Writing a recording into a live session, an atomic batch at a time."""

import asyncio
from typing import Self

from msgspec.structs import replace

from harness_replay import _tasks
from harness_replay._ids import checked_seq
from harness_replay.errors import (
    GateNotOpenError,
    InvalidEventError,
    LeaseHeldError,
    SessionExistsError,
)
from harness_replay.events import types as ev
from harness_replay.events.base import now
from harness_replay.harness import Harness
from harness_replay.journal.backend import Envelope
from harness_replay.journal.dialect import NATIVE
from harness_replay.journal.encoding import CODEC_ERRORS, Encoded
from harness_replay.journal.records import (
    CommandRecord,
    Record,
    StoredRecord,
)
from harness_replay.session.session import Session, controller_of, stop_deadlines
from harness_replay.testing.script import Batch, Cue, is_first_fence, public_event


async def start_player(
    harness: Harness, session_id: str, script: list[Cue], *, renew_deadlines: bool = True
) -> "Player":
    if await harness.store.tip(session_id):
        raise SessionExistsError.naming(session_id)
    try:
        # To wait would be to write after whoever is making the session now.
        session = await harness.session(session_id, wait=0)
    except LeaseHeldError:
        raise SessionExistsError.naming(session_id) from None
    # Whether and when a gate expired is in the recording.
    stop_deadlines(session)
    return Player(session, script, renew_deadlines)


class Playback:
    """A real session that a recording writes. Get one from `Recording.play`."""

    def __init__(self, player: "Player") -> None:
        self.session = player.session
        self._player = player
        self._order = asyncio.Lock()
        # The last seq that was both asked for and played.
        self._reached = 0

    @property
    def seq(self) -> int:
        """The recording's seq of the last record that was played."""
        return self._player.seq

    async def advance(self, to_seq: int | None = None, *, draft: bool = False) -> None:
        """Play up to a seq, by default the last. `draft` adds the tokens of the record after it.

        Records that were stored together are played together, so `seq` may end up past `to_seq`.
        If cancelled, it stops between two such batches and can be called again.
        """
        last = self._player.script[-1].batch[-1].seq
        to_seq = last if to_seq is None else checked_seq(to_seq, "to_seq")
        if to_seq > last:
            raise ValueError(f"to_seq is {to_seq}, but the recording ends at seq {last}")
        if max(to_seq, 1) < self._reached:
            raise ValueError(f"to_seq is {to_seq}, but seq {self.seq} is played; start anew")
        while await _tasks.result_of(_tasks.start(self._play_if_due(to_seq, draft))):
            pass

    async def aclose(self) -> None:
        """Close the session. A turn in progress is left as by a crash. If cancelled, it goes on."""
        await self.session.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _play_if_due(self, to_seq: int, draft: bool) -> bool:
        player = self._player
        async with self._order:
            self._reached = max(self._reached, min(to_seq, player.seq))
            if player.played == len(player.script):
                return False
            cue, before = player.script[player.played], player.last_cue
            if cue.token is not None:
                due = cue.batch[0].seq <= to_seq + draft
            else:
                # The step whose draft was asked for holds its whole batch back.
                drafting = draft and before is not None and before.step_seq > to_seq
                due = cue.batch[0].seq <= to_seq and not drafting
            if due:
                await player.play_next()
            return due


class Player:
    """Plays a script into a new session, one cue at a time."""

    def __init__(self, session: Session, script: list[Cue], renew_deadlines: bool) -> None:
        self.session = session
        self.script = script
        self._control = controller_of(session)
        self._renew_deadlines = renew_deadlines
        # The number of cues played.
        self.played = int(is_first_fence(script[0].batch[0]))
        self.seq = self.played

    @property
    def last_cue(self) -> Cue | None:
        return self.script[self.played - 1] if self.played else None

    async def play_next(self) -> None:
        cue = self.script[self.played]
        if cue.token is not None:
            self.session.emit(cue.token)
        else:
            self._control.check_open()
            await self._control.ordered(lambda: self._write(cue.batch))
            self.seq = cue.batch[-1].seq
        self.played += 1

    async def _write(self, batch: Batch) -> None:
        records: list[Encoded] = []
        for stored in batch:
            record = self._decoded(stored)
            if not await self._was_answered_live(record):
                records.append(self._encoded(stored, record))
        if records:
            await self._control.writer.submit(records)

    def _encoded(self, stored: StoredRecord, record: Record) -> Encoded:
        event = public_event(record)
        if self._renew_deadlines and isinstance(event, ev.GateOpened) and event.gate.deadline:
            # Or a test would pass on the day of the recording and fail ever after.
            deadline = now() + (event.gate.deadline - event.created_at)
            renewed = replace(event, gate=replace(event.gate, deadline=deadline))
            return self._control.encoder.record(renewed)
        # The stored bytes, so that types which the harness keeps as unknown are played too.
        return Encoded(stored.kind, stored.id, stored.body, record)

    def _decoded(self, stored: StoredRecord) -> Record:
        """With the classes of the harness that plays it, as its own replay would."""
        journals, envelope = self._control.journals, Envelope(stored.kind, stored.id, stored.body)
        try:
            return NATIVE.record(envelope, journals.registry, keep_unknown=journals.keep_unknown)
        except CODEC_ERRORS as error:
            raise InvalidEventError(
                f"seq {stored.seq} of the recording cannot be played: {error}",
                session_id=self.session.id,
                seq=stored.seq,
            ) from error

    async def _was_answered_live(self, record: Record) -> bool:
        """The code under test may answer a gate. Its answer then stands for the recorded one."""
        control = self._control
        if isinstance(record, CommandRecord) and record.type == "Answer":
            return record.data.get("gate_id") not in control.state.gates
        recorded = public_event(record)
        if not isinstance(recorded, ev.GateResolved):
            return False
        live = await control.journals.find_event(self.session.id, record.id, ev.GateResolved)
        if live is not None and live.action != recorded.action:
            raise GateNotOpenError(
                f"gate {live.gate_id!r} was closed with {live.action!r}, but the recording goes "
                f"on from {recorded.action!r}; stop here, or record a session with that answer",
                session_id=self.session.id,
                action=live.action,
                by=live.by,
            )
        return live is not None
