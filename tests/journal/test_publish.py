import asyncio
import datetime
import uuid

import anyio.to_thread
import msgspec
import pytest

import harness_replay as hr
from tests.support.events import EVENTS, Note, Ping, cancel_after, history, records, take, texts


class Measure(hr.Event, tag="test.measure", kw_only=True):
    value: float = 0.0


class Stranger(hr.Event, tag="test.stranger"): ...


def nested(levels):
    value = []
    for _ in range(levels - 1):
        value = [value]
    return value


async def test_a_batch_gives_its_last_seq_and_a_fence_comes_first(harness, session):
    assert await session.publish(Note(text="a")) == 2
    assert await session.publish(Note(text="b"), Note(text="c")) == 4
    stored = await records(harness, "chat")
    assert [seq for _, seq in stored] == [1, 2, 3, 4]
    assert isinstance(stored[0].record, hr.FenceRecord)
    assert {event.session_id for event, _ in await history(harness)} == {"chat"}


async def test_concurrent_publishers_get_their_own_seqs(harness, session):
    seqs = await asyncio.gather(*(session.publish(Note(text=str(n))) for n in range(200)))
    assert {seq: event.text for event, seq in await history(harness)} == {
        seq: str(n) for n, seq in enumerate(seqs)
    }
    assert sorted(seqs) == list(range(2, 202))


async def test_a_repeat_neither_writes_nor_broadcasts(harness, session):
    note = Note(text="once", data={"a": 1, "b": 2})
    first = await session.publish(note)
    await session.aclose()
    session = await harness.session("chat")
    subscription = session.subscribe()
    later = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=1)
    again = msgspec.structs.replace(note, created_at=later, data={"b": 2, "a": 1})
    assert await session.publish(again) == first
    await session.publish(Note(text="next"))
    assert texts(await take(subscription, 1)) == ["next"]
    assert texts(await history(harness)) == ["once", "next"]


async def test_twins_in_flight_share_one_seq(harness, session):
    note = Note()
    assert set(await asyncio.gather(*(session.publish(note) for _ in range(8)))) == {2}
    assert len(await history(harness)) == 1


async def test_collisions_write_nothing(harness, session):
    a, b, fresh = Note(text="a"), Note(text="b"), Note(text="fresh")
    last = await session.publish(a, b)
    assert await session.publish(a, b) == last
    for batch in ([msgspec.structs.replace(a, text="other")], [a, fresh], [fresh, fresh]):
        with pytest.raises(hr.IdempotencyCollisionError):
            await session.publish(*batch)
    assert await session.publish(fresh) == last + 1


async def test_a_collision_spares_the_batches_beside_it(session):
    known = Note()
    await session.publish(known)
    clash = msgspec.structs.replace(known, text="other")
    results = await asyncio.gather(
        *map(session.publish, (Note(), clash, known, Note())), return_exceptions=True
    )
    assert isinstance(results.pop(1), hr.IdempotencyCollisionError)
    assert results == [3, 2, 4]


@pytest.mark.parametrize(
    "event",
    [
        Stranger(),
        Ping(),
        Note(text=7),
        Note(data=object()),
        Note(data=nested(100)),
        Note(data=nested(5000)),
        Note(data=10**5000),
        Note(event_id=""),
        Note(session_id="another"),
        Note(visibility="secret"),
        Note(created_at=datetime.datetime(2026, 1, 1)),
        Measure(value=float("nan")),
        "text",
    ],
    ids=lambda _: "",
)
async def test_what_cannot_be_replayed_is_refused_with_its_batch(target, connect, event):
    harness = await connect(target, events=[*EVENTS, Measure])
    session = await harness.session("chat")
    with pytest.raises(hr.InvalidEventError):
        await session.publish(Note(), event)
    assert await session.publish(Note(data=nested(99))) == 2
    assert len(await history(harness)) == 1


async def test_the_size_limit_is_exact(connect):
    note = Note(session_id="chat", text="x" * 1000)
    size = len(msgspec.json.encode(note))
    session = await (await connect("memory:", record_bytes=size)).session("chat")
    await session.publish(note)
    with pytest.raises(hr.InvalidEventError, match="record_bytes"):
        await session.publish(msgspec.structs.replace(note, text="x" * 1001, event_id="e" * 36))


async def test_live_readers_get_what_a_replay_gets(harness, session):
    subscription = session.subscribe()
    data = {"bytes": b"\x00\xff", "tuple": (1, 2), "big": 2**70, "\ud800": ["\udfff"]}
    loop = uuid.uuid4()
    await session.publish(Note(text="nul\0 \u2028 \r\n \ud83d 😀", data=data, loop_id=loop))
    data["later"] = True
    (live,) = await take(subscription, 1)
    assert [live] == await history(harness)
    assert live.event.text == "nul\0 \u2028 \r\n \ufffd 😀"
    assert live.event.loop_id == str(loop)
    assert live.event.data["\ufffd"] == ["\ufffd"]


async def test_large_records_of_every_kind_come_back_whole(target, connect):
    harness = await connect(target, offload_bytes=1000)
    session = await harness.session("chat")
    large = Note(text="é" * 5000)
    seq = await session.publish(Note(text="before"), large, Note(text="after"))
    await session.open_gate("k", "Go?", private="p" * 5000)
    assert await session.publish(large) == seq - 1
    assert texts((await history(harness))[:3]) == ["before", large.text, "after"]
    assert (await records(harness, "chat"))[seq].record.private == "p" * 5000


async def test_a_cancelled_publish_can_be_repeated(harness, session):
    subscription = session.subscribe()
    notes = [Note(text=str(turns)) for turns in range(25)]
    for turns, note in enumerate(notes):
        await cancel_after(turns, session.publish(note))
        assert await session.publish(note) == turns + 2
    stored = await history(harness)
    assert texts(stored) == [note.text for note in notes]
    assert await take(subscription, len(notes)) == stored


async def test_closing_finishes_queued_writes(harness, session):
    writes = [asyncio.create_task(session.publish(Note())) for _ in range(20)]
    await asyncio.sleep(0)
    await session.aclose()
    assert sorted(await asyncio.gather(*writes)) == [seq for _, seq in await history(harness)]
    with pytest.raises(hr.SessionClosedError):
        await session.publish(Note())
    with pytest.raises(hr.SessionClosedError):
        session.emit(Ping())


class Tally(hr.Event, tag="test.tally", kw_only=True):
    counts: dict[int, str]


async def test_a_repeat_whose_keys_are_no_text(target, connect):
    session = await (await connect(target, events=[Tally])).session("chat")
    seq = await session.publish(Tally(event_id="e", counts={1: "a", 2: "b"}))
    assert await session.publish(Tally(event_id="e", counts={2: "b", 1: "a"})) == seq
    with pytest.raises(hr.IdempotencyCollisionError):
        await session.publish(Tally(event_id="e", counts={}))


async def test_offload_needs_none_of_the_applications_threads(harness, session):
    limiter = anyio.to_thread.current_default_thread_limiter()
    limiter.total_tokens = 1
    async with limiter:
        await session.publish(Note(text="x" * 600_000))
        assert len(await history(harness)) == 1
