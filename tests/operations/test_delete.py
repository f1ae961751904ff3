from datetime import UTC, datetime, timedelta

import pytest

import harness_replay as hr
from harness_replay.operations import PruneReport, delete_session, prune_sessions
from harness_replay.session import listing
from tests.operations import helpers
from tests.operations.helpers import CARD, converse, holds, ids_in
from tests.support.events import Note, collect

MONTH = timedelta(days=30)


def note_aged(days):
    return Note(created_at=datetime.now(UTC) - timedelta(days=days))


async def last_written(harness, session_id, days):
    async with harness.session(session_id) as session:
        await session.publish(note_aged(days))


async def outcomes(harness, **options):
    results = []
    await prune_sessions(harness, older_than=MONTH, on_session=results.append, **options)
    return {result.session_id: result.outcome for result in results}


async def test_a_deleted_session_is_gone_and_its_id_is_retired(harness):
    await converse(harness)
    await converse(harness, "other")
    assert await delete_session(harness, "chat") is True
    assert await ids_in(harness) == ["other"]
    assert [gate.session_id for gate in await harness.open_gates()] == ["other"]
    assert await helpers.exported(harness, "other")
    for work in (harness.session("chat"), collect(harness.history("chat"))):
        with pytest.raises(hr.SessionDeletedError):
            await work
    assert await delete_session(harness, "chat") is False


async def test_nothing_of_it_stays_in_the_store(shared_target, connect):
    harness = await connect(shared_target)
    await converse(harness)
    await harness._journals.backend.post("chat", "request", b"an answer")
    traces = (CARD, "xxxx", "Refund $40?", "an answer")
    assert [await holds(shared_target, text) for text in traces] == [True] * 4
    await delete_session(harness, "chat")
    assert [await holds(shared_target, text) for text in traces] == [False] * 4


async def test_an_unknown_id_is_refused_and_stays_free(harness):
    with pytest.raises(hr.SessionNotFoundError):
        await delete_session(harness, "typo")
    await harness.session("typo")


async def test_a_session_in_use_is_refused(harness, session):
    with pytest.raises(hr.LeaseHeldError):
        await delete_session(harness, "chat")
    assert await session.publish(Note()) == 2


@pytest.mark.parametrize("read_only", [False, True])
async def test_watchers_are_told(target, connect, read_only):
    harness = await connect(target, poll_seconds=0.02)
    await last_written(harness, "chat", 0)
    watcher = harness
    if target != "memory:":
        watcher = await connect(target, read_only=read_only, poll_seconds=0.02)
    async with watcher.watch("chat") as stream:
        await anext(stream)
        await delete_session(harness, "chat")
        with pytest.raises(hr.SessionDeletedError):
            await anext(stream)


async def test_an_open_cursor_never_ends_early_in_silence(harness):
    await helpers.add_batches(harness, 12, chars=100_000)
    cursor = harness.history("chat")
    await anext(cursor)
    await delete_session(harness, "chat")
    with pytest.raises(hr.SessionDeletedError):
        await collect(cursor)


@pytest.mark.parametrize("by", ["delete", "prune"])
async def test_a_killed_delete_is_finished_by_the_next(shared_target, connect, by):
    harness = await connect(shared_target)
    await converse(harness)
    await helpers.run_until_killed("delete", shared_target)
    assert await ids_in(harness) == [] and await holds(shared_target, CARD)
    if by == "delete":
        assert await delete_session(harness, "chat") is False
    else:
        assert await outcomes(harness) == {}
    assert not await holds(shared_target, CARD) and not await holds(shared_target, "xxxx")


async def test_prune_deletes_only_what_is_old_finished_and_free(harness):
    async with harness.session("waiting") as session:
        await session.publish(hr.TurnStarted(turn_id="t", created_at=note_aged(31).created_at))
    for name, days in {"old": 31, "young": 29, "held": 31, "revived": 99}.items():
        await last_written(harness, name, days)
    await last_written(harness, "revived", 0)
    await harness.session("held")
    await helpers.add_batches(harness, 0, session_id="eventless")
    expected = {"old": "deleted", "waiting": "unfinished", "held": "in_use"}
    assert await outcomes(harness, dry_run=True) == expected
    size = (await harness.session_info("old")).size_bytes
    report = await prune_sessions(harness, older_than=MONTH)
    assert report == PruneReport(deleted=1, kept=2, size_bytes=size)
    assert await outcomes(harness, unfinished=True) == {"waiting": "deleted", "held": "in_use"}
    assert await ids_in(harness) == ["eventless", "held", "revived", "young"]


@pytest.mark.parametrize("still_open", [False, True])
async def test_prune_spares_a_session_that_wakes_up_meanwhile(harness, monkeypatch, still_open):
    async def describe_and_then_write(*args):
        infos = await describe(*args)
        session = await harness.session("chat")
        await session.publish(Note())
        if not still_open:
            await session.aclose()
        return infos

    await last_written(harness, "chat", 31)
    describe = listing.describe
    monkeypatch.setattr(listing, "describe", describe_and_then_write)
    assert await outcomes(harness) == {"chat": "in_use"}
    assert await harness.store.tip("chat") == 4


async def test_a_dry_run_changes_no_file_and_damage_is_kept(connect, tmp_path):
    harness = await connect(tmp_path)
    for name in ("old", "damaged"):
        await last_written(harness, name, 31)
    for cached in (tmp_path / "cache").iterdir():
        cached.unlink()
    journal = tmp_path / "sessions/damaged.jsonl"
    journal.write_bytes(journal.read_bytes().replace(b"test.note", b"test.nope"))
    before = helpers.files_under(tmp_path)
    assert await outcomes(harness, dry_run=True) == {"old": "deleted", "damaged": "damaged"}
    assert helpers.files_under(tmp_path) == before
    assert await outcomes(harness, unfinished=True) == {"old": "deleted", "damaged": "damaged"}
    assert await delete_session(harness, "damaged")


async def test_the_age_is_checked(memory):
    await last_written(memory, "chat", 31)
    with pytest.raises(ValueError, match="negative"):
        await prune_sessions(memory, older_than=-MONTH)
    with pytest.raises(TypeError, match="timedelta"):
        await prune_sessions(memory, older_than=30)
    assert await prune_sessions(memory, older_than=timedelta.max) == PruneReport()


async def test_a_backdated_last_event_does_not_make_a_session_old(harness):
    for name, ages in {"fresh": (99, 0, 99), "old": (31, 99)}.items():
        for days in ages:
            await last_written(harness, name, days)
    assert await outcomes(harness) == {"old": "deleted"}
    assert await ids_in(harness) == ["fresh"]


@pytest.mark.parametrize("seq", [1, 2])
async def test_damage_behind_a_current_checkpoint_is_kept(connect, postgres_url, seq):
    harness = await connect(postgres_url)
    await last_written(harness, "chat", 31)
    await helpers.query(postgres_url, "UPDATE records SET crc = crc # 1 WHERE seq = $1", seq)
    assert await outcomes(harness) == {"chat": "damaged"}
    assert await ids_in(harness) == ["chat"]
