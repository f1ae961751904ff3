import asyncio

import pytest

import harness_replay as hr
from tests.support.events import Note, Ping, history, read_to_error, take, texts, types, until


async def test_it_starts_before_the_session_and_outlives_its_leases(harness):
    async with harness.watch("chat") as stream:
        for text in "abc":
            async with harness.session("chat") as session:
                await session.publish(Note(text=text))
                session.emit(Ping(text=text.upper()))
        assert texts(await take(stream, 6)) == list("aAbBcC")


async def test_it_resumes_from_every_position(harness, session):
    await session.publish(Note(), Note(visibility="internal"), Note(), Note(visibility="internal"))
    streams = [await harness.watch("chat", after).__aenter__() for after in range(6)]
    await session.publish(hr.SessionStopped())
    for after, stream in enumerate(streams):
        assert await until(stream, hr.SessionStopped) == await history(harness, after=after)


async def test_none_starts_at_the_tip(harness, session):
    await session.publish(Note(text="old"))
    async with harness.watch("chat", None) as stream:
        await session.publish(Note(text="new"))
        assert texts(await take(stream, 1)) == ["new"]


async def test_a_position_past_the_tip_is_a_gap(harness, session):
    for session_id, after in (("chat", 2), ("nobody", 1)):
        async with harness.watch(session_id, after) as stream:
            with pytest.raises(hr.ReplayGapError):
                await anext(stream)


async def test_a_stalled_watcher_is_repaired(target, connect):
    harness = await connect(target, subscriber_events=2)
    session = await harness.session("chat")
    async with harness.watch("chat") as stream:
        for _ in range(30):
            await session.publish(Note())
        assert await take(stream, 30) == await history(harness)


async def test_closing_the_harness_is_an_error_and_no_end(harness, session):
    async with harness.watch("chat") as stream:
        await session.publish(Note())
        reading = asyncio.create_task(read_to_error(stream))
        await harness.aclose()
        seen, error = await reading
    assert (len(seen), type(error)) == (1, hr.StoreClosedError)


async def test_a_filter_holds_for_history_too(harness, session):
    await session.publish(
        Note(text="a", loop_id="a"), Note(text="b", loop_id="b"), Note(text="all")
    )
    async with harness.watch("chat", filter=hr.EventFilter(loops=["b"])) as stream:
        assert texts(await take(stream, 2)) == ["b", "all"]


async def test_a_batch_holds_what_is_ready(harness, session):
    async with harness.watch("chat") as stream:
        await session.publish(Note(), Note(), Note())
        assert len(await stream.next_batch()) == 3
    assert await stream.next_batch() == []


async def test_another_harness_gets_the_text_so_far_and_the_rest(shared_target, connect):
    session = await (await connect(shared_target)).session("chat")
    watcher = await connect(shared_target, read_only=True)
    async with session.turn("hi") as turn:
        turn.delta("so far, ")
        async with watcher.watch("chat") as stream:
            transcript = hr.Transcript(await until(stream, hr.TokenDelta))
            rest = "😀" * 20_000  # More than one NOTIFY holds.
            turn.delta(rest)
            while transcript.turns[0].draft != "so far, " + rest:
                transcript.apply(await anext(stream))
            await turn.step()
            assert types(await take(stream, 1)) == ["StepDone"]


async def test_another_harness_reads_the_journal_once_for_all_watchers(shared_target, connect):
    session = await (await connect(shared_target)).session("chat")
    watcher = await connect(shared_target)
    streams = [await watcher.watch("chat").__aenter__() for _ in range(20)]
    await session.publish(Note())
    assert len({id((await anext(stream)).event) for stream in streams}) == 1


async def test_none_starts_at_the_tip_when_other_watchers_lag(shared_target, connect, monkeypatch):
    writer, reader = await connect(shared_target), await connect(shared_target, poll_seconds=3600)
    monkeypatch.setattr(writer._journals.reader.relay, "send", lambda *args: None)
    async with writer.session("chat") as session, reader.watch("chat") as lagging:
        await session.publish(Note(text="old"))
        async with reader.watch("chat", None) as stream:
            await session.aclose()
            async with reader.session("chat") as local:
                await local.publish(Note(text="new"))
            assert texts(await take(stream, 1)) == ["new"]
        assert texts(await take(lagging, 2)) == ["old", "new"]
