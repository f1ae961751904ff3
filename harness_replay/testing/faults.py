"""What can befall a reader, and what a real `Harness.watch` then delivers.

A place is a number of cues played, so that a fault can fall between two tokens.
"""

import contextlib
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from harness_replay.adapter.stream import EventStream
from harness_replay.events.base import Delivery
from harness_replay.events.types import TokenDelta
from harness_replay.harness import Harness, connect
from harness_replay.testing.playback import Cue, Playback, public_event, start_playback
from harness_replay.testing.recording import Recording

# One fits in the reader's buffer, the next overflows it, and the third finds it gone.
_EVENTS_MISSED = 3


class Fault(NamedTuple):
    kind: Literal["hub loss", "reconnect"]
    # The last public seq that the reader got, and where it stopped and started again.
    seq: int
    away: int
    back: int
    description: str


def faults_in(script: Sequence[Cue]) -> Iterator[Fault]:
    marks = [(0, 0, "the start")]
    for place, (seq, what) in enumerate(script, 1):
        if not isinstance(what, TokenDelta) and public_event(what.record):
            marks.append((place, seq, f"seq {seq} ({what.type})"))
    for number, (place, seq, name) in enumerate(marks):
        ahead = [mark[0] for mark in marks[number : number + _EVENTS_MISSED + 1]]
        back = ahead[-1]
        yield Fault("reconnect", seq, place, back, f"a reconnect after {name}")
        if back == place:
            continue
        yield Fault("hub loss", seq, place, back, f"a hub loss after {name}")
        tokens = [n + 1 for n in range(place, ahead[1]) if isinstance(script[n].what, TokenDelta)]
        if len(tokens) > 1:
            middle, within = tokens[-2], f"in the step after {name}"
            yield Fault("reconnect", seq, middle, middle + 1, f"a reconnect {within}")
            yield Fault("hub loss", seq, middle, back, f"a hub loss {within}")
    yield Fault("reconnect", 0, 0, len(script), "connecting when the session was over")


class Stage:
    """One playback, and the reads of one reader."""

    def __init__(self, harness: Harness, playback: Playback) -> None:
        self._harness = harness
        self._playback = playback
        self._position = 0

    async def read(self, after: int, end: int, stall: Fault | None = None) -> list[Delivery]:
        """Watch from a seq while the playback goes on to `end`, keeping up except in a stall."""
        deliveries: list[Delivery] = []
        self._position = after
        async with self._harness.watch(self._playback.session.id, after) as stream:
            if after > self._playback.session.last_seq:
                await anext(stream)  # Raises what a server would have to tell its client.
            await self._catch_up(stream, deliveries)
            while (place := self._playback._played) < end:
                stalled = stall is not None and stall.away <= place < stall.back
                await self.skip_to(stall.back if stall and stalled else place + 1)
                await self._catch_up(stream, deliveries)
        return deliveries

    async def skip_to(self, place: int) -> None:
        while self._playback._played < place:
            await self._playback._play_next()

    async def _catch_up(self, stream: EventStream, deliveries: list[Delivery]) -> None:
        playback = self._playback
        while self._position < playback.session._control.state.head:
            deliveries.append(await anext(stream))
            self._position = deliveries[-1].seq or self._position
        token = playback._script[playback._played - 1].what if playback._played else None
        if isinstance(token, TokenDelta):
            while not (deliveries and _ends_with(deliveries[-1], token)):
                deliveries.append(await anext(stream))


def _ends_with(delivery: Delivery, token: TokenDelta) -> bool:
    got = delivery.event
    return (
        isinstance(got, TokenDelta)
        and got.channel == token.channel
        and got.offset + len(got.text) == token.offset + len(token.text)
    )


@contextlib.asynccontextmanager
async def open_stage(recording: Recording, script: list[Cue]) -> AsyncIterator[Stage]:
    # The buffer holds one delivery, so the hub really drops a reader that stalls.
    # A draft is never cut short: a reader that joins mid-step waits for all of it.
    limits = replace(recording._limits, subscriber_bytes=1, draft_chars=sys.maxsize)
    opening = connect("memory:", events=recording._classes, unknown="keep", limits=limits)
    async with opening as harness:
        # Every run must deliver equal events.
        playback = await start_playback(
            harness, recording.session_id, script, renew_deadlines=False
        )
        yield Stage(harness, playback)
