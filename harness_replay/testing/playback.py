"""Writing a recording into a live session, a record at a time."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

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
from harness_replay.events.base import Event, now
from harness_replay.events.messages import TextBlock, ThinkingBlock
from harness_replay.harness import Harness
from harness_replay.journal.backend import Envelope
from harness_replay.journal.dialect import NATIVE
from harness_replay.journal.encoding import CODEC_ERRORS, Encoded
from harness_replay.journal.records import (
    CommandRecord,
    EventRecord,
    FenceRecord,
    Record,
    StoredRecord,
)
from harness_replay.session.session import Session

TOKENS_PER_TEXT = 4


class Cue(NamedTuple):
    """The record at `seq`, or one of the tokens that lead up to it."""

    seq: int
    what: StoredRecord | ev.TokenDelta


def public_event(record: Record) -> Event | None:
    if isinstance(record, EventRecord) and record.event.visibility == "public":
        return record.event
    return None


def script_of(records: Sequence[StoredRecord], *, tokens: bool) -> list[Cue]:
    script: list[Cue] = []
    for stored in records:
        event = public_event(stored.record)
        if tokens and isinstance(event, ev.StepDone) and event.turn_id is not None:
            script += (Cue(stored.seq, token) for token in _tokens_of(event))
        script.append(Cue(stored.seq, stored))
    return script


def _tokens_of(step: ev.StepDone) -> Iterator[ev.TokenDelta]:
    """Tokens are never stored, so they are cut from the step's text."""
    blocks = [b for message in step.messages if message.role == "assistant" for b in message.blocks]
    texts: dict[ev.Channel, str] = {
        "thinking": "".join(block.text for block in blocks if isinstance(block, ThinkingBlock)),
        "text": "".join(block.text for block in blocks if isinstance(block, TextBlock)),
    }
    for channel, text in texts.items():
        size = len(text) // TOKENS_PER_TEXT + 1
        for offset in range(0, len(text), size):
            yield ev.TokenDelta(
                loop_id=step.loop_id,
                turn_id=step.turn_id,
                step_id=step.step_id,
                text=text[offset : offset + size],
                channel=channel,
                offset=offset,
            )


async def start_playback(
    harness: Harness, session_id: str, script: list[Cue], *, renew_deadlines: bool = True
) -> "Playback":
    if await harness.store.tip(session_id):
        raise SessionExistsError.naming(session_id)
    try:
        # To wait would be to write after whoever is making the session now.
        session = await harness.session(session_id, wait=0)
    except LeaseHeldError:
        raise SessionExistsError.naming(session_id) from None
    # Whether and when a gate expired is in the recording.
    session._deadlines.cancel()
    return Playback(session, script, renew_deadlines)


class Playback:
    """A real session that a recording writes. Get one from `Recording.play`."""

    def __init__(self, session: Session, script: list[Cue], renew_deadlines: bool) -> None:
        self.session = session
        self._control = session._control
        self._script = script
        self._renew_deadlines = renew_deadlines
        self._order = asyncio.Lock()
        first = script[0].what
        # Opening the session wrote a fence, which stands for the recording's first.
        self._played = int(
            isinstance(first, StoredRecord) and isinstance(first.record, FenceRecord)
        )
        self._seq = self._played

    @property
    def seq(self) -> int:
        """The recording's seq of the last record that was played."""
        return self._seq

    async def advance(self, to_seq: int | None = None, *, draft: bool = False) -> None:
        """Play up to a seq, by default the last. `draft` adds the tokens of the record after it.

        If cancelled, it stops between two records and can be called again.
        """
        last = self._script[-1].seq
        to_seq = last if to_seq is None else checked_seq(to_seq, "to_seq")
        if to_seq > last:
            raise ValueError(f"to_seq is {to_seq}, but the recording ends at seq {last}")
        if max(to_seq, 1) < self._seq:
            raise ValueError(f"to_seq is {to_seq}, but seq {self._seq} is played; start anew")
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
        async with self._order:
            if self._played == len(self._script):
                return False
            seq, what = self._script[self._played]
            due = seq <= to_seq + (draft and isinstance(what, ev.TokenDelta))
            if due:
                await self._play_next()
            return due

    async def _play_next(self) -> None:
        seq, what = self._script[self._played]
        if isinstance(what, ev.TokenDelta):
            self.session.emit(what)
        else:
            self._control.check_open()
            await self._control.ordered(lambda: self._write(what))
            self._seq = seq
        self._played += 1

    async def _write(self, stored: StoredRecord) -> None:
        record = self._decoded(stored)
        if await self._was_answered_live(record):
            return
        event = public_event(record)
        if self._renew_deadlines and isinstance(event, ev.GateOpened) and event.gate.deadline:
            # Or a test would pass on the day of the recording and fail ever after.
            deadline = now() + (event.gate.deadline - event.created_at)
            await self._control.commit(
                [replace(event, gate=replace(event.gate, deadline=deadline))]
            )
        else:
            # The stored bytes, so that types which the harness keeps as unknown are played too.
            await self._control.writer.submit(
                [Encoded(stored.kind, stored.id, stored.body, record)]
            )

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
