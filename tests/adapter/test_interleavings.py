"""Every order of a small set of moves, on the real hub, repair machine and stream."""

import asyncio
import itertools

import pytest

import harness_replay as hr
from harness_replay import _tasks
from harness_replay.adapter.stream import EventStream
from harness_replay.journal.writer import Committed
from harness_replay.live.hub import Hub
from tests.support.events import Note

MOVES = ("public", "private", "token", "read", "unblock")
DEPTH = 6


class World:
    """A journal and a hub with room for one event. A repair stops at each await until unblocked."""

    def __init__(self):
        self.hub = Hub("chat", hr.Limits(subscriber_events=1))
        self.journal, self.seen, self.losses, self.reads = [], [], 0, 0
        self.blocked, self.free_running = [], False
        self.first = self.hub.subscribe()
        self.stream = EventStream("chat", self, _tasks.Host(), self, 0, None)

    async def pause(self):
        if not self.free_running:
            self.blocked.append(asyncio.get_running_loop().create_future())
            await self.blocked[-1]

    async def subscribe(self, stream):
        first, self.first = self.first, None
        if first is None:
            self.losses += 1
            await self.pause()
        return first or self.hub.subscribe()

    def release(self, stream):
        pass

    def open_event_replayer(self, session_id, request):
        self.reads += 1
        self.from_seq = request.from_seq
        return self

    async def open(self, request):
        await self.pause()
        self.pinned = [d for d in self.journal if d.seq >= self.from_seq]
        await self.pause()
        return self

    async def __anext__(self):
        if not self.pinned:
            raise StopAsyncIteration
        return self.pinned.pop(0)

    async def aclose(self):
        pass

    def step_id(self):
        return str(len(self.journal))

    def write(self, event):
        seq = self.hub.tip + 1
        if event.visibility == "public":
            self.journal.append(hr.Delivery(event, seq))
        self.hub.publish([Committed(hr.EventRecord(event), seq, 1)])

    async def move(self, name):
        if name == "public":
            self.write(hr.StepDone(step_id=self.step_id()))
        elif name == "private":
            self.write(Note(visibility="internal"))
        elif name == "token":
            offset = self.hub.draft_chars(hr.TokenDelta(text="", step_id=self.step_id()))
            self.hub.emit(hr.TokenDelta(text=str(offset), offset=offset, step_id=self.step_id()), 1)
        elif name == "read":
            reading = asyncio.ensure_future(anext(self.stream))
            await settle()
            if not reading.cancel():
                self.seen.append(reading.result())
            await asyncio.wait([reading])
        elif self.blocked:
            self.blocked.pop().set_result(None)
            await settle()

    async def finish(self):
        self.free_running = True
        await self.move("unblock")
        await self.move("public")
        self.hub.close()
        self.seen += [delivery async for delivery in self.stream]

    def check(self):
        assert [d for d in self.seen if d.seq] == self.journal
        assert self.reads <= self.losses
        steps, draft = 0, ""
        for event, seq in self.seen:
            if seq:
                steps, draft = steps + 1, ""
            else:
                assert (event.step_id, event.offset) == (str(steps), len(draft))
                draft += event.text
                assert "0123456789".startswith(draft)


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


# The second start has a repair under way, so that six moves can reach its far end and beyond.
@pytest.mark.parametrize("start", [(), ("public", "public", "read", "read")], ids=["live", "lost"])
async def test_every_interleaving(start):
    repaired = 0
    for moves in itertools.product(MOVES, repeat=DEPTH):
        world = World()
        for move in start + moves:
            await world.move(move)
        await world.finish()
        try:
            world.check()
        except AssertionError as error:
            error.add_note(f"after {start + moves}")
            raise
        repaired += world.reads > 0
    assert repaired > len(MOVES) ** DEPTH / 4
