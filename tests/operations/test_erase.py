"""Deleting all of an owner's sessions, and ids that are retired and cannot be read."""

import shutil
from datetime import timedelta
from pathlib import Path

import asyncpg
import pytest

import harness_replay as hr
from harness_replay import operations
from harness_replay.backends.files import catalog
from tests.cli.conftest import cli, objects
from tests.operations.helpers import add_batches, converse, files_under, holds, ids_in, query
from tests.worker.shop import Shop

ADA = "ada-lovelace@example.com"
TESTS = Path(__file__).parents[1]


async def is_retired(harness, session_id):
    for use in (harness.session, harness.transcript, lambda id_: harness.send(id_, "Hello")):
        with pytest.raises(hr.SessionDeletedError):
            await use(session_id)
    return not await operations.delete_session(harness, session_id)


async def test_an_owners_sessions_go_and_running_turns_end_first(target, connect):
    harness, shop = await connect(target), Shop()
    other = harness if target == "memory:" else await connect(target)
    for session_id, owner in {"idle": ADA, "waiting": ADA, "running": ADA, "kept": "bob"}.items():
        await harness.update_session(session_id, owner=owner)
    await converse(harness, "waiting", blob_chars=1)
    await operations.fork_session(harness, "waiting", "fork", at_seq=1)
    shop.hold("model 0")
    async with hr.Worker(other, shop):
        await harness.send("running", "refund")
        await shop.reached["model 0"].wait()
        report = await operations.delete_sessions(harness, owner=ADA)
    assert report == operations.DeleteReport(deleted=["fork", "idle", "running", "waiting"])
    assert await ids_in(harness) == ["kept"] and shop.calls == ["model 0"]
    assert target == "memory:" or not await holds(target, ADA)


async def test_a_session_that_stays_open_is_reported(memory):
    for session_id in ("held", "idle"):
        await memory.update_session(session_id, owner=ADA)
    await add_batches(memory, 1, session_id="unowned")
    await memory.session("held")
    report = await operations.delete_sessions(memory, owner=ADA, wait=0.01)
    assert report.deleted == ["idle"] and isinstance(report.failed["held"], hr.LeaseHeldError)
    with pytest.raises(TypeError):
        await operations.delete_sessions(memory, owner=None)
    assert (await operations.delete_sessions(memory, owner="")).deleted == []
    assert await ids_in(memory) == ["held", "unowned"]


async def test_the_command_deletes_by_owner(tmp_path, connect):
    harness = await connect(tmp_path)
    await harness.update_session("chat", owner=ADA)
    assert (await cli("rm", tmp_path, "chat", "--owner", ADA)).exit_code == 2
    result = await cli("rm", tmp_path, "--owner", ADA, "--json")
    assert objects(result.stdout) == [{"session_id": "chat", "outcome": "deleted"}]


@pytest.mark.parametrize("session_id", [ADA, ADA + "é" * 200], ids=["short", "long"])
async def test_a_deleted_id_cannot_be_read(shared_target, connect, monkeypatch, session_id):
    monkeypatch.setattr(catalog, "_MIN_CHECKS_TO_SAVE", 1)
    harness = await connect(shared_target)
    for name in (session_id, "other"):
        await add_batches(harness, 1, size=1, chars=600_000, session_id=name)
    assert await harness.search("lovelace") and await harness.open_gates() == []
    assert await holds(shared_target, "lovelace")
    await operations.delete_session(harness, session_id)
    assert not await holds(shared_target, "lovelace")
    assert await is_retired(await connect(shared_target), session_id)
    with pytest.raises(hr.SessionDeletedError):
        await operations.fork_session(harness, "other", session_id)
    assert not await holds(shared_target, "lovelace")


async def test_the_ids_that_the_release_deleted_in_a_directory_are_hidden(tmp_path, connect):
    store = shutil.copytree(TESTS / "formats/files-v1", tmp_path / "store")
    copy = await connect("memory:")
    await operations.copy_store(await connect(store, read_only=True, unknown="keep"), copy)
    assert await is_retired(copy, "gone") and (store / "deleted/gone").exists()
    harness = await connect(store)
    ((path, content),) = files_under(store / "deleted").items()
    assert content == b""
    assert path.name == "~7103353a33b306adee1523c01d74505d37752c98f9271d3532cd6d3a7fd42eb2"
    assert await is_retired(harness, "gone")


async def test_the_ids_that_the_release_deleted_in_postgres_are_hidden(postgres_url, connect):
    connection = await asyncpg.connect(postgres_url)
    await connection.execute((TESTS / "postgres/schema-version-1.sql").read_text())
    await connection.close()
    copy = await connect("memory:")
    await operations.copy_store(await connect(postgres_url, read_only=True, unknown="keep"), copy)
    assert await is_retired(copy, "gone")
    harness = await connect(postgres_url)
    assert not await query(postgres_url, "SELECT FROM sessions WHERE id = 'gone'")
    assert await is_retired(harness, "gone")
    # As the release does while it still runs: it knows no hashed tombstone.
    insert = "INSERT INTO sessions (id, state) VALUES ('gone', 'deleted'), ('later', 'deleted')"
    await query(postgres_url, insert)
    await operations.prune_sessions(harness, older_than=timedelta(days=99_999))
    assert not await query(postgres_url, "SELECT FROM sessions WHERE id IN ('gone', 'later')")
    assert await is_retired(harness, "gone") and await is_retired(harness, "later")
