"""What can befall a reader, and what a real `Harness.watch` then delivers.

A place is a number of cues played, so that a fault can fall between two tokens. The writer is never
inside a batch, but a reader whose connection breaks can be.
"""

import bisect
import contextlib
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from harness_replay.adapter.stream import EventStream
from harness_replay.events.base import Delivery
from harness_replay.events.types import TokenDelta
from harness_replay.harness import Harness, connect
from harness_replay.session.session import controller_of
from harness_replay.testing.playback import Player, start_player
from harness_replay.testing.recording import Recording, contents_of
from harness_replay.testing.script import Cue, public_event

# One fits in the reader's buffer, the next overflows it, and the third finds it gone.
_BATCHES_MISSED = 3


class Fault(NamedTuple):
    kind: Literal["hub loss", "reconnect"]
    # The last public seq that the reader got, and where it stopped and started again.
    seq: int
    away: int
    back: int
    description: str


def faults_in(script: Sequence[Cue]) -> Iterator[Fault]:
    marks = [(0, 0, "the start")]
    for place, cue in enumerate(script, 1):
        if cue.token is None:
            marks += (
                (place, stored.seq, f"seq {stored.seq} ({stored.type})")
                for stored in cue.batch
                if public_event(stored.record)
            )
    last_seq_at = {place: seq for place, seq, _ in marks}
    places = list(last_seq_at)
    for place, seq, name in marks:
        number = bisect.bisect_left(places, place)
        ahead = places[number : number + _BATCHES_MISSED + 1]
        back = ahead[-1]
        yield Fault("reconnect", seq, place, back, f"a reconnect after {name}")
        if back == place:
            continue
        yield Fault("hub loss", seq, place, back, f"a hub loss after {name}")
        tokens = [n + 1 for n in range(place, ahead[1]) if script[n].token is not None]
        if len(tokens) > 1 and seq == last_seq_at[place]:
            middle, within = tokens[-2], f"in the step after {name}"
            yield Fault("reconnect", seq, middle, middle + 1, f"a reconnect {within}")
            yield Fault("hub loss", seq, middle, back, f"a hub loss {within}")
    yield Fault("reconnect", 0, 0, len(script), "connecting when the session was over")


class Stage:
    """One playback, and the reads of one reader."""

    def __init__(self, harness: Harness, player: Player) -> None:
        self._harness = harness
        self._player = player
        self._position = 0

    async def read(self, after: int, end: int, stall: Fault | None = None) -> list[Delivery]:
        """Watch from a seq while the playback goes on to `end`, keeping up except in a stall."""
        deliveries: list[Delivery] = []
        self._position = after
        async with self._harness.watch(self._player.session.id, after) as stream:
            if after > self._player.session.last_seq:
                await anext(stream)  # Raises what a server would have to tell its client.
            await self._catch_up(stream, deliveries)
            while (place := self._player.played) < end:
                stalled = stall is not None and stall.away <= place < stall.back
                await self.skip_to(stall.back if stall and stalled else place + 1)
                await self._catch_up(stream, deliveries)
        return deliveries

    async def skip_to(self, place: int) -> None:
        while self._player.played < place:
            await self._player.play_next()

    async def _catch_up(self, stream: EventStream, deliveries: list[Delivery]) -> None:
        while self._position < controller_of(self._player.session).state.head:
            deliveries.append(await anext(stream))
            self._position = deliveries[-1].seq or self._position
        if (cue := self._player.last_cue) and (token := cue.token):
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
    _, _, classes, limits = contents_of(recording)
    limits = replace(limits, subscriber_bytes=1, draft_chars=sys.maxsize)
    async with connect("memory:", events=classes, unknown="keep", limits=limits) as harness:
        # Every run must deliver equal events.
        player = await start_player(harness, recording.session_id, script, renew_deadlines=False)
        yield Stage(harness, player)
