import asyncio
import random

import anyio
import pytest

import harness_replay as hr
from tests.adapter.openers import Spy
from tests.support.events import Note, cancel_after, collect, history, read_to_error, take, texts


@pytest.fixture
async def harness(target, connect):
    return await connect(target, subscriber_events=4)


@pytest.fixture
def spy(harness):
    return Spy(harness.store)


async def flood(session, count=10):
    for _ in range(count):
        await session.publish(Note(text=str(session.last_seq + 1)))


@pytest.mark.parametrize("make", [hr.Adapter.restore, hr.Adapter.new_with_replay])
async def test_the_stream_follows_the_backlog(harness, session, make):
    async with session.turn("hi") as turn:
        gate = await turn.open_gate("k", "Go?")
    adapter = await make(session, harness.store)
    assert list(adapter.backlog) == await history(harness)
    assert adapter.last_seq == adapter.backlog[-1].seq
    assert dict(adapter.pending_gates) == {gate.id: gate}
    assert adapter.transcript.turns[0].status == "paused"

    await adapter.answer(gate.id, "approve")  # Before there is a stream.
    async with adapter.subscribe() as stream:
        event, seq = await anext(stream)
        assert (event.action, adapter.last_seq, dict(adapter.pending_gates)) == ("approve", seq, {})


async def test_new_starts_at_the_tip_and_cannot_repair(session):
    await flood(session, 2)
    adapter = hr.Adapter.new(session)
    assert not adapter.backlog
    await flood(session)
    seen, error = await read_to_error(adapter.subscribe())
    assert (texts(seen), type(error)) == (["4", "5", "6", "7"], hr.SubscriptionLossError)


async def test_a_gap_is_read_once_from_the_last_delivered_seq(harness, session, spy):
    adapter = await hr.Adapter.restore(session, spy)
    stream = adapter.subscribe()
    await flood(session)
    seen = await take(stream, 10)
    await flood(session, 1)
    assert seen + await take(stream, 1) == await history(harness)
    assert (spy.opened_at, spy.open_cursors) == ([1, 6], 0)


async def test_private_records_cause_no_read(session, spy):
    adapter = await hr.Adapter.restore(session, spy)
    async with adapter.subscribe() as stream:
        for n in range(3):
            await session.publish(Note(visibility="internal"))
            await session.open_gate(str(n), "Go?")
            await anext(stream)
    assert spy.opened_at == [1]


@pytest.mark.parametrize("during", [1, 10])
async def test_events_published_during_the_replay_are_not_missed(harness, session, spy, during):
    adapter = await hr.Adapter.restore(session, spy)
    await flood(session)

    async def publish_behind_the_cursor():
        spy.on_open = None
        await flood(session, during)

    spy.on_open = publish_behind_the_cursor
    assert await take(adapter.subscribe(), 10 + during) == await history(harness)


async def test_no_stale_token_follows_its_step(session, spy):
    adapter = await hr.Adapter.restore(session, spy)
    async with session.turn("hi") as turn:
        turn.delta("stale")
        await flood(session)
        await turn.step()
        turn.delta("fresh")
        seen = await take(adapter.subscribe(), 13)
        assert [e.text for e, seq in seen if seq is None] == ["fresh"]
        assert adapter.transcript.turns[0].draft == "fresh"


@pytest.mark.parametrize(
    ("failure", "expected"),
    [
        (hr.BlobIntegrityError("bad"), hr.BlobIntegrityError),
        (StopAsyncIteration(), hr.ReplayGapError),
        (OSError("disk"), hr.ReplayReadError),
    ],
)
async def test_a_failed_repair_raises_bare_after_what_it_could_read(
    session, spy, failure, expected
):
    adapter = await hr.Adapter.restore(session, spy)
    await flood(session)

    async def fail(delivery):
        if delivery.seq == 8:
            raise failure

    spy.on_item = fail
    stream = adapter.subscribe()
    seen, error = await read_to_error(stream)
    assert (texts(seen), type(error)) == (["2", "3", "4", "5", "6", "7"], expected)
    assert await read_to_error(stream) == ([], error)
    assert spy.open_cursors == 0


async def test_a_replay_error_in_a_constructor_closes_the_session(harness, session, spy):
    async def fail():
        raise hr.ReplayReadError("bad")

    spy.on_open = fail
    with pytest.raises(hr.ReplayReadError):
        await hr.Adapter.restore(session, spy)
    await harness.session("chat", wait=0)


async def test_a_closed_session_still_delivers_what_is_durable(harness, session):
    adapter = await hr.Adapter.restore(session, harness.store)
    stream = adapter.subscribe()
    await flood(session)
    await session.aclose()
    assert await collect(stream) == await history(harness)


async def test_two_streams_fold_each_event_once(harness, session):
    adapter = await hr.Adapter.restore(session, harness.store)
    streams = [adapter.subscribe(), adapter.subscribe()]
    async with session.turn("hi") as turn:
        await turn.step("one")
    await session.aclose()
    assert await collect(streams[0]) == await collect(streams[1])
    assert [message.text for message in adapter.transcript.messages()] == ["hi", "one"]


async def test_it_is_made_used_and_closed_in_different_tasks(harness, session):
    async def make():
        with anyio.fail_after(60):
            return await hr.Adapter.restore(session, harness.store)

    adapter = await asyncio.create_task(make())
    stream = await asyncio.create_task(adapter.subscribe().__aenter__())
    await flood(session)
    assert len(await asyncio.create_task(take(stream, 10))) == 10
    waiting = asyncio.create_task(collect(stream))
    await asyncio.gather(adapter.aclose(), adapter.aclose())
    assert await waiting == []
    with pytest.raises(hr.SessionClosedError):
        await session.publish(Note())


async def test_closing_ends_a_repair_that_hangs(session, spy):
    adapter = await hr.Adapter.restore(session, spy)
    await flood(session)
    spy.cursor_opened.clear()
    spy.on_item = lambda _: asyncio.Event().wait()
    reading = asyncio.create_task(collect(adapter.subscribe()))
    await spy.cursor_opened.wait()
    await adapter.aclose()
    assert (len(await reading), spy.open_cursors) == (4, 0)


async def test_cancelling_reads_amid_repairs_loses_and_repeats_nothing(harness, session, spy):
    stream = (await hr.Adapter.restore(session, spy)).subscribe()
    chance, seen = random.Random(1), []
    for _ in range(12):
        await flood(session, chance.randrange(12))
        for _ in range(chance.randrange(20)):
            seen += await cancel_after(chance.randrange(4), anext(stream))
    await session.aclose()
    assert seen + await collect(stream) == await history(harness)
    assert len(spy.opened_at) > 2


async def test_a_slow_streams_tokens_do_not_reopen_a_finished_step(session):
    adapter = hr.Adapter.new(session)
    fast, slow = adapter.subscribe(), adapter.subscribe()
    async with session.turn("hi") as turn:
        turn.delta("Hello.")
        await turn.step()
        await take(fast, 3)
        [_, (token, _)] = await take(slow, 2)
        assert (token.text, adapter.transcript.turns[0].draft) == ("Hello.", "")
