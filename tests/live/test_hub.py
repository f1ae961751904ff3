import asyncio

import pytest

import harness_replay as hr
from tests.support.events import Note, Ping, cancel_after, collect, read_to_error, take, texts


@pytest.fixture
def target():
    return "memory:"


@pytest.fixture
async def small(connect):
    return await (await connect("memory:", subscriber_events=4)).session("chat")


async def test_nothing_internal_is_delivered(session):
    subscription = session.subscribe()
    await session.publish(Note(text="hidden", visibility="internal"), Note(text="shown"))
    session.emit(Ping(text="hidden", visibility="internal"))
    session.emit(Ping(text="live"))
    await session.aclose()
    assert [(e.text, seq) for e, seq in await collect(subscription)] == [
        ("shown", 3),
        ("live", None),
    ]


async def test_emit_takes_ephemeral_events_only(session):
    with pytest.raises(hr.InvalidEventError, match="publish"):
        session.emit(Note())


async def test_a_filter_picks_loops_for_each_kind(session):
    subscription = session.subscribe(hr.EventFilter(loops=["a"], ephemeral_loops=["b"]))
    for loop_id in ("a", "b", None):
        await session.publish(Note(text=f"note {loop_id}", loop_id=loop_id))
        session.emit(Ping(text=f"ping {loop_id}", loop_id=loop_id))
    await session.aclose()
    assert texts(await collect(subscription)) == ["note a", "ping b", "note None", "ping None"]


async def test_ephemeral_events_go_first(small):
    subscription = small.subscribe()
    for n in range(4):
        small.emit(Ping())
        small.emit(Ping())
        await small.publish(Note(text=str(n)))
    await small.aclose()
    assert texts(await collect(subscription)) == ["0", "1", "2", "3"]


async def test_a_slow_reader_is_cut_off_alone(small):
    slow, quick = small.subscribe(), small.subscribe()
    for n in range(6):
        await small.publish(Note(text=str(n)))
        assert texts(await take(quick, 1)) == [str(n)]
    await small.aclose()
    seen, error = await read_to_error(slow)
    assert (texts(seen), type(error)) == (["0", "1", "2", "3"], hr.SubscriptionLossError)
    with pytest.raises(hr.SubscriptionLossError):
        await anext(slow)


async def test_bytes_count_too(connect):
    session = await (await connect("memory:", subscriber_bytes=5000)).session("chat")
    subscription = session.subscribe()
    for _ in range(3):
        await session.publish(Note(text="x" * 2000))
    seen, error = await read_to_error(subscription)
    assert (len(seen), type(error)) == (2, hr.SubscriptionLossError)


async def test_an_empty_buffer_takes_any_one_batch(small):
    subscription = small.subscribe()
    await small.publish(*(Note() for _ in range(50)))
    await small.aclose()
    assert len(await collect(subscription)) == 50


async def test_many_publishers_do_not_drop_a_reader_that_keeps_up(harness, session):
    reading = asyncio.create_task(take(session.subscribe(), 5000))
    await asyncio.gather(*(session.publish(Note()) for _ in range(5000)))
    assert len(await reading) == 5000


async def test_a_joiner_gets_the_text_so_far(session):
    async with session.turn("hi") as turn:
        turn.delta("one ")
        turn.delta("two ")
        subscription = session.subscribe()
        turn.delta("three")
        seen = await take(subscription, 2)
    assert [(e.text, e.offset) for e, _ in seen] == [("one two ", 0), ("three", 8)]


async def test_dropped_tokens_come_back_as_the_draft(small):
    async with small.turn("hi") as turn:
        subscription = small.subscribe()
        for letter in "abcdefgh":
            turn.delta(letter)
        assert texts(await take(subscription, 5)) == ["a", "b", "c", "d", "abcdefgh"]


async def test_a_cancel_that_races_a_delivery_loses_nothing(session):
    subscription = session.subscribe()
    for turns in range(4):
        waiting = asyncio.ensure_future(anext(subscription))
        await asyncio.sleep(0)
        session.emit(Ping(text=str(turns)))
        seen = await cancel_after(turns, waiting) or await take(subscription, 1)
        assert texts(seen) == [str(turns)]


async def test_closing_wakes_a_waiting_reader(session):
    subscription = session.subscribe()
    reading = asyncio.create_task(collect(subscription))
    await asyncio.sleep(0)
    await subscription.aclose()
    assert await reading == []
