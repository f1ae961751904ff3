"""A playback leaves only journals that the real session could have left."""

import asyncio
import io
import json

import pytest

import harness_replay as hr
from harness_replay.operations import export_session
from harness_replay.testing import ConsumerCheckError, Recording, check_consumer
from tests.support.events import Note
from tests.testing.test_checker import Right

# The fence, then the batches below.
ENDS = [1, 3, 6, 9, 10]


async def record(harness, padding=""):
    async with harness.session("chat") as session, session.turn("Hello") as turn:
        await turn.step("The reply.", events=[Note(text="a"), Note(text=padding)])
        hidden = Note(text=padding, visibility="internal")
        step = hr.StepDone(turn_id=turn.id, messages=[hr.Message.assistant("Another.")])
        await session.publish(hidden, step, Note(text="b"))
    return await Recording.capture(harness, "chat")


async def batch_ends(harness):
    file = io.BytesIO()
    await export_session(harness, "chat", file)
    return [line["seq"] for line in map(json.loads, file.getvalue().splitlines()) if "end" in line]


@pytest.mark.parametrize("padding", ["", "x" * 2000], ids=["inline", "offloaded"])
async def test_batches_survive_every_store_an_export_and_a_playback(target, connect, padding):
    source = await connect(target, offload_bytes=1024)
    captured, file = await record(source, padding), io.BytesIO()
    assert await batch_ends(source) == ENDS
    await export_session(source, "chat", file)
    loaded = await Recording.load(io.BytesIO(file.getvalue()), events=[Note])
    for recording in (captured, loaded):
        harness = await connect("memory:")
        async with recording.play(harness) as playback:
            await playback.advance()
        assert await batch_ends(harness) == ENDS


async def test_it_plays_on_to_the_end_of_a_batch(connect):
    recording = await record(await connect("memory:"))
    async with recording.play(await connect("memory:")) as stepping:
        for seq in range(1, recording.last_seq + 1):
            end, harness = min(end for end in ENDS if end >= seq), await connect("memory:")
            async with recording.play(harness) as playback:
                await playback.advance(seq)
            await stepping.advance(seq)
            assert await harness.store.tip("chat") == playback.seq == stepping.seq == end


async def test_a_draft_holds_back_the_batch_of_its_step(connect):
    recording = await record(await connect("memory:"))
    async with recording.play(await connect("memory:")) as playback:
        await playback.advance(7, draft=True)
        assert playback.seq == 6
        assert (await anext(playback.session.subscribe())).event.text == "Another."
        await playback.advance(7)
        assert playback.seq == 9


async def test_cancelling_or_closing_at_any_moment_leaves_whole_batches(connect):
    recording, tips = await record(await connect("memory:")), set()
    for ticks in range(150):
        harness = await connect("memory:")
        async with recording.play(harness, tokens=False) as playback:
            advancing = asyncio.create_task(playback.advance())
            for _ in range(ticks):
                await asyncio.sleep(0)
            if ticks % 2:
                advancing.cancel()
        await asyncio.gather(advancing, return_exceptions=True)
        tips.add(await harness.store.tip("chat"))
    assert sorted(tips) == ENDS


async def test_a_batch_that_cannot_be_played_leaves_nothing(connect):
    recording = await record(await connect("memory:"))
    async with recording.play(await connect("memory:", events=[])) as playback:
        with pytest.raises(hr.InvalidEventError):
            await playback.advance()
        assert playback.seq == playback.session.last_seq == 3


async def test_a_check_cuts_connections_inside_a_batch_but_compares_only_at_its_end(connect):
    recording, compared_at = await record(await connect("memory:")), set()

    class Telling(Right):
        def snapshot(self):
            compared_at.add(self.last_seq)
            return super().snapshot()

    class ForgetsInsideABatch(Right):
        async def consume(self, stream):
            if self.last_seq == 5:
                self.lines.clear()
            await super().consume(stream)

    await check_consumer(recording, Telling)
    assert compared_at <= {0, *ENDS}
    with pytest.raises(ConsumerCheckError, match="reconnect after seq 5 "):
        await check_consumer(recording, ForgetsInsideABatch)
