import itertools
import tracemalloc

import pytest

import harness_replay as hr
from harness_replay import operations
from harness_replay.backends import memory as memory_backend
from harness_replay.journal import catalog
from harness_replay.limits import MIB
from harness_replay.operations import copy_session, copy_store, delete_session, sink
from tests.operations import helpers
from tests.operations.helpers import add_batches, batch_ends, converse, exported, ids_in
from tests.support.events import Note, records

KINDS = ["memory", "files", "postgres"]
BOTH_WAYS = [("files", "postgres"), ("postgres", "files")]


@pytest.fixture(params=BOTH_WAYS, ids="-to-".join)
def stores(request, store_of):
    return [store_of(kind, name) for kind, name in zip(request.param, "ab", strict=True)]


@pytest.fixture
async def pair(stores, connect):
    return [await connect(store) for store in stores]


@pytest.mark.parametrize("kinds", list(itertools.product(KINDS, KINDS)), ids="-to-".join)
async def test_a_copy_is_equal_and_can_be_extended(connect, store_of, kinds):
    source = await connect(store_of(kinds[0], "a"))
    target = await connect(store_of(kinds[1], "b"), offload_bytes=300)
    gate = await converse(source)
    tip, shares = await source.store.tip("chat"), []
    first = await copy_session(source, target, "chat", progress=shares.append)
    assert (first.outcome, first.records, first.last_seq) == ("copied", tip, tip)
    assert shares == sorted(shares) and shares[0] < 0.1 and shares[-1] == 1
    assert await records(target, "chat") == await records(source, "chat")
    assert await target.open_gates() == [gate]

    again = await copy_session(source, target, "chat")
    assert (again.outcome, again.records) == ("unchanged", 0)

    await add_batches(source, 2)
    more = await copy_session(source, target, "chat")
    assert (more.outcome, more.records) == ("extended", 7)
    assert await exported(target) == await exported(source)
    assert (await batch_ends(target))[-3:] == [tip + 1, tip + 4, tip + 7]

    await target.answer("chat", gate.id, "approve")
    assert (await copy_session(source, target, "chat")).outcome == "ahead"


async def test_a_session_that_went_its_own_way_is_left_alone(pair):
    source, target = pair
    await add_batches(source, 1)
    await copy_session(source, target, "chat")
    await add_batches(source, 2)
    await add_batches(target, 1)
    before = await exported(target)
    with pytest.raises(hr.SessionExistsError, match="differs from seq 5") as caught:
        await copy_session(source, target, "chat")
    assert caught.value.seq == 5
    assert await exported(target) == before


async def test_a_source_in_use_is_copied_without_its_lease(pair):
    source, target = pair
    async with source.session("chat") as session:
        for _ in range(3):
            seq = await session.publish(Note(), Note())
            assert (await copy_session(source, target, "chat")).last_seq == seq
    assert await exported(target) == await exported(source)


async def test_a_copy_that_reads_back_wrong_is_an_error(connect, memory, monkeypatch):
    await converse(memory)
    line_of = memory_backend.whole_line
    monkeypatch.setattr(
        memory_backend, "whole_line", lambda *args: line_of(*args).replace(b"Hello", b"Jello")
    )
    with pytest.raises(hr.WriteError, match="differs from its source at seq 3"):
        await copy_session(memory, await connect("memory:"), "chat")


async def test_killed_copies_are_finished_by_running_again(stores, pair):
    source, target = pair
    await add_batches(source, 8, size=7, chars=60_000)
    await helpers.run_until_killed("copy", stores[1], stores[0], 0.4)
    assert await ids_in(target) == []

    await add_batches(source, 1)
    first = await copy_session(source, target, "chat")
    await add_batches(source, 20, size=7, chars=60_000)
    await helpers.run_until_killed("copy", stores[1], stores[0], 0.5)
    tip = await target.store.tip("chat")
    assert tip in (await batch_ends(source))[:-1] and tip > first.last_seq

    await add_batches(source, 1, chars=600_000)
    assert (await copy_session(source, target, "chat")).outcome == "extended"
    assert await exported(target) == await exported(source)


@pytest.mark.parametrize("extending", [False, True])
async def test_a_cancelled_copy_shows_whole_batches_and_gives_its_lease_back(
    harness, memory, monkeypatch, extending
):
    monkeypatch.setattr(sink, "CHUNK_RECORDS", 2)
    if extending:
        await add_batches(memory, 1)
        await copy_session(memory, harness, "chat")
    await add_batches(memory, 10)
    ends = [0, *await batch_ends(memory)]
    async for _ in helpers.cancelled_at_each_step(lambda: copy_session(memory, harness, "chat")):
        assert await harness.store.tip("chat") in ends
    assert await exported(harness) == await exported(memory)
    await harness.session("chat")


async def test_a_store_is_copied_with_its_retired_ids(pair, monkeypatch):
    monkeypatch.setattr(catalog, "IDS_PER_PAGE", 3)
    monkeypatch.setattr(catalog, "HEADS_PER_CALL", 2)
    source, target = pair
    kept, retired = [f"s{n}" for n in range(7)], ["Gone", "é" * 256]
    for name in kept + retired:
        await add_batches(source, 1, session_id=name)
    for name in retired:
        await delete_session(source, name)
    results, shares = [], []
    report = await copy_store(source, target, on_session=results.append, progress=shares.append)
    assert report == operations.CopyReport(sessions=7, records=28)
    assert sorted(result.session_id for result in results) == await ids_in(target) == kept
    assert shares == sorted(shares) and shares[-1] == 1
    for name in retired:
        with pytest.raises(hr.SessionDeletedError):
            await target.session(name)
    assert await target._journals.reader.unsettled_ids() == []
    assert await copy_store(source, target) == operations.CopyReport(sessions=7)


async def test_one_sessions_trouble_does_not_stop_the_rest(connect, tmp_path, harness):
    source = await connect(tmp_path / "source")
    for name in ("damaged", "good", "other", "retired here", "retired there"):
        await converse(source, name)
    for name in ("other", "retired here", "retired there"):
        await add_batches(harness, 1, session_id=name)
    await delete_session(source, "retired here")
    await delete_session(harness, "retired there")
    next((tmp_path / "source/blobs/damaged").iterdir()).write_bytes(b"x")
    report = await copy_store(source, harness)
    assert {name: type(error) for name, error in report.failed.items()} == {
        "damaged": hr.BlobIntegrityError,
        "other": hr.SessionExistsError,
        "retired here": hr.SessionExistsError,
        "retired there": hr.SessionDeletedError,
    }
    assert await ids_in(harness) == ["good", "other", "retired here"]


async def test_named_sessions_must_exist(connect, memory):
    for name in "ab":
        await add_batches(memory, 1, session_id=name)
    target = await connect("memory:")
    report = await copy_store(memory, target, only=["a", "typo", "a"])
    assert (report.sessions, await ids_in(target)) == (1, ["a"])
    assert isinstance(report.failed["typo"], hr.SessionNotFoundError)


async def test_a_failing_target_stops_the_copy_with_a_bare_error(connect, memory, monkeypatch):
    async def fail(*args):
        raise hr.WriteError("the disk is full")

    for name in "abcdef":
        await add_batches(memory, 1, session_id=name)
    monkeypatch.setattr(memory_backend._Staging, "append", fail)
    with pytest.raises(hr.WriteError, match="disk is full"):
        await copy_store(memory, await connect("memory:"))


async def test_no_operation_holds_a_session_in_memory(pair, tmp_path):
    source, target = pair
    await add_batches(source, 120, size=8, chars=50_000)
    path = tmp_path / "export"
    tracemalloc.start()
    try:
        await copy_session(source, target, "chat")
        await operations.export_session(source, "chat", path)
        await operations.import_session(target, path, session_id="imported")
        await operations.salvage_session(source, "chat", "salvaged", target=target)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20 * MIB < path.stat().st_size / 2
