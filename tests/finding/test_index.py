"""Whatever happens to the index, listings and searches equal a full scan."""

import asyncio
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import pytest

from harness_replay.backends.files import changes, disk, index_file
from harness_replay.backends.postgres import index as postgres_index
from harness_replay.backends.sqlite_index import tables
from harness_replay.harness import journals_of
from harness_replay.operations import delete_session
from tests.finding.stores import (
    assert_equals_full_scan,
    assert_index_is_whole,
    change_something,
    chat,
)


@pytest.fixture(autouse=True)
def watch_even_a_small_store(monkeypatch):
    monkeypatch.setattr(changes, "MIN_JOURNALS_TO_WATCH", 0)


async def change(harness, seed, times=40):
    dice = random.Random(seed)
    for _ in range(times):
        await change_something(harness, dice)


async def ids_holding(harness, query):
    return sorted({hit.session_id for hit in await harness.search(query)})


def bytes_in(directory):
    return b"".join(path.read_bytes() for path in Path(directory).rglob("*") if path.is_file())


async def test_random_histories(harness, monkeypatch):
    await change(harness, 1, 60)
    await assert_equals_full_scan(harness)
    await change(harness, 2)
    for module in (tables, postgres_index):  # Now every word counts as common.
        monkeypatch.setattr(module, "MAX_RARE_PASSAGES", 0)
    await assert_equals_full_scan(harness)
    await assert_index_is_whole(harness)


async def test_harnesses_that_write_and_index_at_once(shared_target, connect, caplog):
    async def work(harness, seed):
        for n in range(6):
            await chat(harness, f"cust-{seed}{n % 2}", "refund")
            await harness.update_session(f"cust-{seed}{n % 2}", owner=["ada", "bob"][n // 3])
            assert f"cust-{seed}{n % 2}" in await ids_holding(harness, "refund")

    harnesses = [await connect(shared_target) for _ in range(3)]
    await asyncio.gather(*(work(harness, n) for n, harness in enumerate(harnesses)))
    await change(harnesses[0], 3, 15)
    await assert_equals_full_scan(await connect(shared_target, read_only=True))
    assert "index" not in caplog.text


async def test_kills_while_indexing(shared_target, connect):
    harness = await connect(shared_target)
    await change(harness, 4, 20)
    for step in (3, 14, 33):
        victim = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "tests.finding.victim", shared_target, str(step)
        )
        assert await victim.wait() == -signal.SIGKILL
    await assert_equals_full_scan(harness)
    await assert_index_is_whole(harness)


def flip_a_letter(path):
    path.write_bytes(path.read_bytes().replace(b"refund", b"refunk"))


def zero_pages_unnoticed(path):
    status, data = path.stat(), path.read_bytes()
    path.write_bytes(data[:8192] + bytes(len(data) - 8192))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def replace_with_a_directory(path):
    path.unlink()
    path.mkdir()


async def test_a_spoiled_index_file(tmp_path, connect):
    harness, path = await connect(tmp_path / "store"), tmp_path / "store/cache/index.sqlite"
    reader = await connect(tmp_path / "store", read_only=True)
    await change(harness, 5, 10)
    await harness.search("refund")
    shutil.copy2(path, tmp_path / "old")
    await change(harness, 6, 30)
    await assert_equals_full_scan(harness)

    async def answers(harness):
        return await harness.search("refund"), await harness.sessions(owner="ada")

    expected = await answers(harness)
    assert all(expected)
    for spoil in (
        Path.unlink,
        flip_a_letter,
        zero_pages_unnoticed,
        lambda path: path.write_bytes(b"junk" * 5000),
        lambda path: os.truncate(path, 10_000),
        lambda path: shutil.copy2(tmp_path / "old", path),
        lambda path: shutil.rmtree(path.parent),
    ):
        assert await answers(reader) == expected
        spoil(path)
        for who in (reader, harness, harness):
            assert await answers(who) == expected
        await assert_index_is_whole(harness)
    replace_with_a_directory(path)
    assert await answers(harness) == expected


async def test_spoiled_index_tables(postgres_server, postgres_url, connect):
    harness, reader = await connect(postgres_url), await connect(postgres_url, read_only=True)
    await change(harness, 7)

    async def answers(harness):
        return await harness.search("refund"), await harness.sessions(owner="ada")

    expected = await answers(harness)
    assert all(expected)
    for spoil in (
        "TRUNCATE index_passages",
        "TRUNCATE index_entries CASCADE",
        "DELETE FROM index_labels WHERE entry % 2 = 0",
        "DELETE FROM index_entries",
        "UPDATE index_passages SET text = 'junk'",
        "DROP TABLE index_passages",
        "DROP TABLE index_entries CASCADE",
    ):
        postgres_server.sql(f"SET search_path = harness_replay; {spoil}", postgres_url)
        for who in (reader, harness, harness):
            assert await answers(who) == expected, spoil
        await assert_index_is_whole(harness)


@pytest.mark.parametrize("watched", [True, False])
async def test_journals_that_another_program_changes(tmp_path, connect, monkeypatch, watched):
    monkeypatch.setattr(changes, "MIN_JOURNALS_TO_WATCH", 0 if watched else 99)
    harness, other = await connect(tmp_path / "a"), await connect(tmp_path / "b")
    long_id = "é" * 100
    for session_id in ("replaced", "removed", long_id):
        await chat(harness, session_id, "old words")
    for session_id in ("replaced", "added", "linked"):
        await chat(other, session_id, "new words", "and a longer reply")
    assert await ids_holding(harness, "old words") == ["removed", "replaced", long_id]
    for path in (tmp_path / "a/sessions").glob("[r%]*"):
        path.unlink()
    for name in ("replaced.jsonl", "added.jsonl"):
        shutil.copy2(tmp_path / "b/sessions" / name, tmp_path / "a/sessions")
    (tmp_path / "a/sessions/linked.jsonl").symlink_to(tmp_path / "b/sessions/linked.jsonl")
    assert await ids_holding(harness, "new words") == ["added", "linked", "replaced"]
    await chat(other, "linked", "later")
    assert await ids_holding(harness, "later") == ["linked"]
    assert await ids_holding(harness, "old words") == []
    assert b"old words" not in bytes_in(tmp_path / "a/cache")


async def test_damage_hides_no_other_session_and_no_earlier_text(tmp_path, connect):
    harness = await connect(tmp_path)
    for session_id in ("broken", "whole"):
        await chat(harness, session_id, "needle", "spoil me")
        await chat(harness, session_id, "pin")
    journal = tmp_path / "sessions/broken.jsonl"
    data = journal.read_bytes()
    journal.write_bytes(data.replace(b"spoil me", b"spoiled!"))
    assert await ids_holding(harness, "needle") == ["broken", "whole"]
    assert [info.id for info in await harness.sessions(state="damaged")] == ["broken"]
    journal.write_bytes(data)
    assert await ids_holding(harness, "pin") == ["broken", "whole"]


async def test_much_indexing_ends_with_a_vacuum(
    postgres_server, postgres_url, connect, monkeypatch
):
    monkeypatch.setattr(postgres_index, "MIN_UPDATES_TO_VACUUM", 1)
    harness = await connect(postgres_url)
    await chat(harness, "chat", "needle")
    await harness.search("needle")
    counted = "SELECT reltuples FROM pg_class WHERE relname = 'index_entries'"
    assert postgres_server.sql(counted, postgres_url) == "1"


async def test_a_locked_index_holds_up_no_write_and_fails_no_query(tmp_path, connect, monkeypatch):
    monkeypatch.setattr(index_file, "LOCK_WAIT_SECONDS", 0)
    harness = await connect(tmp_path)
    await chat(harness, "a", "needle")
    await harness.search("needle")
    with disk.opened(str(tmp_path / "cache")) as fd:
        assert disk.try_lock(fd, exclusive=True)
        await chat(harness, "b", "needle")
        assert await ids_holding(harness, "needle") == ["a", "b"]


async def test_a_delete_leaves_no_text_or_id_in_the_index_file(tmp_path, connect):
    harness, dice = await connect(tmp_path), random.Random(8)
    for n in range(60):
        await chat(harness, f"mail{n}x", f"secret{n}x " + "filler " * dice.randrange(200))
    await harness.search("secret")
    gone = dice.sample(range(60), 45)
    for n in gone:
        await delete_session(harness, f"mail{n}x")
    data = (tmp_path / "cache/index.sqlite").read_bytes()
    for word in (b"secret%dx", b"mail%dx"):
        assert {n for n in range(60) if word % n not in data} == set(gone)


async def test_what_was_read_before_forgetting_is_not_stored_after(harness, monkeypatch):
    index = journals_of(harness).reader.index
    await chat(harness, "chat", "needle")
    store = index.store

    async def forget_first(updates):
        await index.forget(["chat"])
        await store(updates)

    with monkeypatch.context() as patch:
        patch.setattr(index, "store", forget_first)
        assert await ids_holding(harness, "needle") == ["chat"]
    assert await index.known(["chat"], "needle") == {}
    for forgotten in (["chat"], None):
        assert await ids_holding(harness, "needle") == ["chat"]
        assert await index.known(["chat"], "needle")
        await index.forget(forgotten)
        assert not await index.is_in_use()
