import asyncio
import shutil
import uuid

import pytest

import harness_replay as hr
from tests.support.events import Note, cancel_after, collect, history, read_to_error, texts


@pytest.fixture
async def store(harness, session):
    """Seq 1 is the fence; 6 and 7 are a gate's preparation and opening."""
    await session.publish(
        Note(text="all"),
        Note(text="a", loop_id="a"),
        Note(text="b", loop_id="b"),
        Note(text="hidden", loop_id="a", visibility="internal"),
    )
    await session.open_gate("k", "Go?", private={"card": "my card"})
    return harness.store


async def seqs(replayer, **request):
    return [seq for _, seq in await collect(await replayer.open(hr.ReplayRequest(**request)))]


async def test_the_three_views(store):
    assert await seqs(store.open_event_replayer("chat")) == [2, 3, 4, 7]
    assert await seqs(store.open_internal_event_replayer("chat")) == [2, 3, 4, 5, 7]
    stored = await collect(await store.open_internal_record_replayer("chat").open())
    assert [type(record) for record, _ in stored] == [
        hr.FenceRecord,
        *[hr.EventRecord] * 4,
        hr.GatePreparedRecord,
        hr.EventRecord,
    ]
    assert stored[5].record.private == {"card": "my card"}
    assert "my card" not in repr(
        await collect(await store.open_internal_event_replayer("chat").open())
    )


async def test_a_loop_narrows_event_views_only(store):
    assert await seqs(store.open_event_replayer("chat"), loop_id="a") == [2, 3, 7]
    assert await seqs(store.open_internal_event_replayer("chat"), loop_id="a") == [2, 3, 5, 7]
    assert await seqs(store.open_event_replayer("chat"), loop_id=uuid.UUID(int=0)) == [2, 3, 4, 7]
    assert len(await seqs(store.open_internal_record_replayer("chat"), loop_id="a")) == 7


async def test_reading_starts_at_the_later_position(store):
    for outer in range(10):
        for inner in range(10):
            replayer = store.open_internal_record_replayer("chat", hr.StoreReplayRequest(outer))
            found = await seqs(replayer, start=hr.StartPos.from_seq(inner))
            assert found == list(range(max(outer, inner, 1), 8))


async def test_history_is_exclusive(harness, store):
    assert [seq for _, seq in await history(harness, after=3)] == [4, 7]
    assert await history(harness, after=2**63 - 1) == []


async def test_an_unknown_session_is_empty_and_stays_unknown(harness):
    assert await history(harness, "nobody") == []
    assert await harness.store.tip("nobody") == 0
    assert await harness.sessions() == []


async def test_wrong_requests(store):
    replayer = store.open_event_replayer("chat")
    with pytest.raises(ValueError, match="names session"):
        await replayer.open(hr.ReplayRequest(session_id="other"))
    with pytest.raises(hr.FollowUnsupportedError, match="watch"):
        await replayer.open(hr.ReplayRequest(follow=True))
    with pytest.raises(ValueError):
        hr.StartPos.from_seq(-1)
    with pytest.raises(TypeError):
        hr.StoreReplayRequest(from_seq="1")


async def test_the_tip_is_pinned_at_opening(store, session):
    cursor = await store.open_event_replayer("chat").open()
    await session.publish(Note())
    assert (await collect(cursor))[-1].seq == 7
    assert await collect(cursor) == []


async def test_a_closed_cursor_ends(store):
    cursor = await store.open_event_replayer("chat").open()
    await anext(cursor)
    await cursor.aclose()
    await cursor.aclose()
    assert await collect(cursor) == []


async def test_a_closed_harness_is_no_end_of_history(harness, session):
    await session.publish(*(Note(text="x" * 100_000) for _ in range(40)))
    cursor = harness.history("chat")
    await anext(cursor)
    await harness.aclose()
    rest, error = await read_to_error(cursor)
    assert error is not None or len(rest) == 39


async def test_cancelling_a_read_loses_and_repeats_nothing(target, connect):
    harness = await connect(target, offload_bytes=50_000)
    session = await harness.session("chat")
    await session.publish(*(Note(text="x" * (60_000 if n % 9 else 40_000)) for n in range(20)))
    await session.publish(*(Note(text="x" * 30_000) for _ in range(60)))
    cursor, seen, attempts = harness.history("chat"), [], 0
    while len(seen) < 80:
        attempts += 1
        seen += await cancel_after(attempts % 5, anext(cursor))
    assert seen == await history(harness)
    assert await collect(cursor) == []


async def test_a_long_replay_lets_other_tasks_run(harness, session):
    await session.publish(*(Note(text="x" * 1000, visibility="internal") for _ in range(2000)))
    reading, turns = asyncio.create_task(history(harness)), 0
    while not reading.done():
        turns += 1
        await asyncio.sleep(0)
    assert turns > 10


async def test_an_unregistered_type_raises_or_is_kept(shared_target, connect):
    async with (await connect(shared_target)).session("chat") as session:
        await session.publish(hr.SessionStarted(), Note(text="mine"), hr.SessionStopped())
    strict = await connect(shared_target, events=())
    cursor = strict.history("chat")
    before, error = await read_to_error(cursor)
    assert (len(before), type(error), error.seq) == (1, hr.ReplayDecodeError, 3)
    assert "test.note" in str(error)
    assert await read_to_error(cursor) == ([], error)
    await (await strict.session("chat")).aclose()  # Writing does not need the class.

    _, (kept, _), _ = await history(await connect(shared_target, events=(), unknown="keep"))
    assert (type(kept), kept.type, kept.body["text"]) == (hr.UnknownEvent, "test.note", "mine")


async def test_history_pages_backwards(harness, session):
    await session.publish(
        *(Note(text=str(n), visibility="internal" if n % 3 else "public") for n in range(300))
    )
    pages = [await harness.latest("chat", 7)]
    while len(pages[0]) == 7:
        pages.insert(0, await harness.latest("chat", 7, before=pages[0][0].seq))
    assert [delivery for page in pages for delivery in page] == await history(harness)
    assert texts(pages[-1])[-1] == "297"


class ChangedNote(hr.Event, tag="test.note", kw_only=True):
    added_since: int


async def test_a_changed_class_stops_only_the_readers_of_its_events(tmp_path, connect):
    async with (await connect(tmp_path)).session("chat") as session:
        await session.publish(Note(visibility="internal"))
        gate = await session.open_gate("k", "Go?")
        await session.publish(Note())
    shutil.rmtree(tmp_path / "cache")
    harness = await connect(tmp_path, events=[ChangedNote])
    assert await harness.open_gates() == [gate]
    await harness.answer("chat", gate.id, "approve")
    async with harness.watch("chat") as stream:
        for reader in (harness.history("chat"), stream):
            seen, error = await read_to_error(reader)
            assert (len(seen), type(error), error.seq) == (1, hr.ReplayDecodeError, 5)
    _, error = await read_to_error(await harness.store.open_internal_event_replayer("chat").open())
    assert error.seq == 2
