"""Faults that the simulation found in rare seeds, each forced directly."""

import asyncio
import os
import shutil
import threading
from pathlib import Path

import pytest

from harness_replay import operations
from harness_replay.backends.files import cache, disk, inbox
from harness_replay.backends.files.layout import Layout, SessionFiles
from tests.support.events import Note, collect, texts


@pytest.fixture
def store(tmp_path):
    return tmp_path.resolve() / "store"


@pytest.fixture
def calls(monkeypatch):
    """The directories that were synced, the bytes of each write, and "sync" for each of a file."""
    made = []

    def record(name, describe):
        call = getattr(disk, name)
        monkeypatch.setattr(disk, name, lambda *args: (made.append(describe(*args)), call(*args)))

    record("sync_directory", lambda path: path)
    record("sync", lambda fd: "sync")
    record("write_at", lambda fd, data, offset: bytes(data))
    return made


async def test_a_position_from_another_process_is_good_on_the_writers_harness(
    store, connect, monkeypatch
):
    harness, other = await connect(store), await connect(store)
    session = await harness.session("chat")
    synced, go_on, sync = threading.Event(), threading.Event(), disk.sync

    def slow_to_return(fd):
        sync(fd)
        if not synced.is_set():
            synced.set()
            go_on.wait(60)

    monkeypatch.setattr(disk, "sync", slow_to_return)
    publishing = asyncio.create_task(session.publish(Note(text="first")))
    await asyncio.to_thread(synced.wait, 60)
    [(_, position)] = await collect(other.history("chat"))

    async with harness.watch("chat", after=position - 1):  # The feed is loaded, and one behind.
        stream = harness.watch("chat", after=position)
        reading = asyncio.create_task(anext(stream))
        await asyncio.wait([reading], timeout=0.2)  # Time enough to fail.
        go_on.set()
        await publishing
        await session.publish(Note(text="second"))
        assert texts([await reading]) == ["second"]
        await stream.aclose()


async def test_directories_that_another_process_made_are_synced(store, connect, calls):
    (store / "sessions").mkdir(parents=True)
    await (await connect(store)).session("chat")
    assert {str(store), str(store.parent)} <= set(calls)


async def test_the_deletion_of_caches_is_synced_before_an_append(store, connect, calls):
    harness = await connect(store)
    async with harness.session("chat"):
        pass
    shutil.rmtree(store / "cache")
    calls.clear()

    await harness.session("chat")

    assert str(store) in calls[: calls.index("sync")]


@pytest.mark.parametrize("lost", [slice(0, 512), slice(512, None)])
async def test_a_torn_header_is_an_unfinished_write(store, connect, lost):
    harness, session_id = await connect(store), "語" * 256
    async with harness.session(session_id):
        pass
    [journal] = (store / "sessions").iterdir()
    header = bytearray(journal.read_bytes().splitlines(keepends=True)[0])
    header[lost] = bytes(len(header[lost]))
    journal.write_bytes(header)
    shutil.rmtree(store / "cache")

    assert await collect(harness.history(session_id)) == []
    async with harness.session(session_id) as session:
        assert await session.publish(Note()) == 2


async def test_a_listing_writes_the_last_write_again_before_it_trusts_it(store, connect, calls):
    harness, journal = await connect(store), store / "sessions" / "chat.jsonl"
    async with harness.session("chat") as session:
        await session.publish(Note())
    shutil.rmtree(store / "cache")
    os.utime(journal, ns=(0, 0))
    calls.clear()

    await harness.sessions()

    last_write = journal.read_bytes().splitlines(keepends=True)[-1]
    assert calls[calls.index(last_write) + 1] == "sync"
    assert journal.stat().st_mtime_ns == 0


@pytest.mark.parametrize("use", ["read", "write"])
async def test_the_name_of_a_fork_is_synced_before_it_is_used(store, connect, calls, use):
    harness = await connect(store)
    async with harness.session("chat") as session:
        await session.publish(Note())
    await operations.fork_session(harness, "chat", "fork")
    shutil.rmtree(store / "cache")  # As if the fork's maker had died just after the rename.
    calls.clear()

    if use == "read":
        await collect(harness.history("fork"))
    else:
        await (await harness._journals.backend.acquire("fork")).release(None)

    assert str(store / "sessions") in calls


async def test_a_redaction_removes_a_request_that_was_half_posted_just_now(store, connect):
    harness = await connect(store)
    async with harness.session("chat") as session:
        await session.publish(Note(text="4111"))
    (store / "inbox").mkdir(exist_ok=True)
    (left := store / "inbox" / ".killed.tmp").write_text("4111")

    await operations.redact_session(harness, "chat", "4111")

    assert not left.exists()


def test_a_request_that_is_taken_for_a_leftover_is_posted_again(tmp_path, monkeypatch):
    files, write_at = SessionFiles(Layout(str(tmp_path)), "chat"), disk.write_at

    def sweep_once(*args):
        monkeypatch.setattr(disk, "write_at", write_at)
        files.layout.remove_leftovers()

    monkeypatch.setattr(disk, "write_at", sweep_once)
    inbox.post(files, "first", b"hello")
    assert inbox.read(files) == {"first": b"hello"}


@pytest.mark.parametrize("ask", ["search", "filter"])
async def test_the_index_does_not_pass_over_a_write_that_is_being_synced(
    store, connect, monkeypatch, ask
):
    harness = await connect(store)
    session = await harness.session("chat")
    await session.publish(Note(text="first"))
    written, go_on, sync = threading.Event(), threading.Event(), disk.sync

    def slow(fd):
        if not written.is_set():
            written.set()
            go_on.wait(60)
        sync(fd)

    def find():
        return harness.search("tulips") if ask == "search" else harness.sessions(owner="ann")

    monkeypatch.setattr(disk, "sync", slow)
    naming = asyncio.create_task(harness.update_session("chat", title="tulips", owner="ann"))
    await asyncio.to_thread(written.wait, 60)
    await find()
    go_on.set()
    await naming

    assert len(await find()) == 1


async def test_a_redaction_sweeps_a_staging_whose_journal_was_moved_out(store, connect):
    """Its directory was not synced, so a power loss could bring a copy of that journal back."""
    harness = await connect(store)
    async with harness.session("chat") as session:
        await session.publish(Note(text="4111"))
    for name in ("sessions", "active"):
        (store / "staging" / "killed" / name).mkdir(parents=True)

    await operations.redact_session(harness, "chat", "4111")

    assert not (store / "staging" / "killed").exists()


def test_caches_may_be_deleted_while_they_are_forgotten(tmp_path, monkeypatch):
    files, unlink = SessionFiles(Layout(str(tmp_path)), "chat"), os.unlink
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "chat.idle").touch()
    monkeypatch.setattr(os, "unlink", lambda path: (unlink(path), os.rmdir(tmp_path / "cache")))

    cache.forget_contents(files)

    assert not (tmp_path / "cache").exists()


async def test_a_redactions_note_that_comes_back_takes_no_blob_that_is_used_again(
    store, connect, monkeypatch
):
    harness, large = await connect(store, offload_bytes=2000), Note(text="x" * 3000)
    async with harness.session("chat") as session:
        await session.publish(Note(text="4111"))
        before = (journal := store / "sessions" / "chat.jsonl").read_bytes()
        await session.publish(large)
    journal.write_bytes(before)  # As if the blob had been stored, and the append had failed.
    shutil.rmtree(store / "cache")
    notes, remove = {}, disk.remove

    def keep_notes(path):
        if "/rewrites/" in path:
            notes[path] = Path(path).read_bytes()
        remove(path)

    monkeypatch.setattr(disk, "remove", keep_notes)
    await operations.redact_session(harness, "chat", "4111")
    async with harness.session("chat") as session:
        await session.publish(large)
    [(path, note)] = notes.items()
    Path(path).write_bytes(note)

    fresh = await connect(store)

    assert texts(await collect(fresh.history("chat"))) == ["[redacted]", large.text]
