import asyncio
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

import harness_replay as hr
from tests.support.events import Note, cancel_after, history, records, texts

AWKWARD_IDS = ["a", "A", "a/b", "../up", "a.b", "%61", " ", "é", "e\u0301", "😀" * 256, "x" * 256]


async def test_awkward_ids_stay_apart(harness):
    for session_id in AWKWARD_IDS:
        async with harness.session(session_id) as session:
            await session.publish(Note(text=session_id))
    for session_id in AWKWARD_IDS:
        assert texts(await history(harness, session_id)) == [session_id]
    assert [info.id for info in await harness.sessions()] == sorted(AWKWARD_IDS)


@pytest.mark.parametrize("session_id", ["", ".", "..", "a\n", "\0", "\x85", "\ud800", "x" * 257])
async def test_bad_ids_are_refused(connect, session_id):
    harness = await connect("memory:")
    for call in (harness.session, harness.history, harness.watch):
        with pytest.raises(ValueError):
            call(session_id)


async def test_a_uuid_is_its_text(harness):
    session_id = uuid.uuid4()
    await (await harness.session(session_id)).publish(Note())
    assert len(await history(harness, str(session_id))) == 1


async def test_one_writer_at_a_time(harness, session):
    with pytest.raises(hr.LeaseHeldError):
        await harness.session("chat", wait=0.02)
    waiting = asyncio.ensure_future(harness.session("chat", wait=60))
    await session.aclose()
    await waiting
    assert [record.epoch for record, _ in await records(harness, "chat")] == [1, 2]


async def test_another_harness_is_kept_out(shared_target, connect):
    await (await connect(shared_target)).session("chat")
    with pytest.raises(hr.LeaseHeldError):
        await (await connect(shared_target)).session("chat", wait=0)


async def test_a_cancelled_open_or_close_frees_the_lease(harness):
    for turns in range(0, 60, 3):
        for session in await cancel_after(turns, harness.session("chat", wait=60)):
            await session.aclose()
        session = await harness.session("chat", wait=60)
        await cancel_after(1 + turns % 4, session.aclose())
    await harness.session("chat", wait=60)


async def test_read_only_refuses_every_change(shared_target, connect):
    async with (await connect(shared_target)).session("chat") as session:
        gate = await session.open_gate("k", "Go?")
    reader = await connect(shared_target, read_only=True)
    assert await reader.open_gates() == [gate]
    for change in (reader.session("chat"), reader.answer("chat", gate.id, "deny")):
        with pytest.raises(hr.ReadOnlyError):
            await change


async def test_closing_a_harness_leaves_no_task(target):
    before = asyncio.all_tasks()
    async with hr.connect(target) as harness:
        session = await harness.session("chat")
        stream = await harness.watch("chat").__aenter__()
        await session.publish(hr.SessionStarted())
        await anext(stream)
    await asyncio.sleep(0)
    assert asyncio.all_tasks() == before
    with pytest.raises(hr.StoreClosedError):
        await harness.session("chat")


@pytest.mark.parametrize("target", ["redis://user:secret@127.0.0.1", "", "memory:name"])
def test_a_wrong_target_is_named_without_its_password(target):
    with pytest.raises(ValueError) as caught:
        hr.connect(target)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "target",
    [
        " postgresql://u:secret@127.0.0.1/db",
        '"postgresql://u:secret@127.0.0.1/db"',
        "postgresql:/u:secret@127.0.0.1/db",
        "postgresql//u:secret@127.0.0.1/db",
        "postgresql:u:secret@127.0.0.1/db",
        "u:secret@127.0.0.1/db",
        "jdbc:postgresql://127.0.0.1/secret",
        "host=127.0.0.1 password=secret",
        "host=127.0.0.1 dbname=secret",
        Path("postgresql://u:secret@127.0.0.1/db"),
        Path("/srv/postgres://127.0.0.1/secret"),
        Path("redis://u:secret@127.0.0.1"),
    ],
)
def test_a_miswritten_url_is_not_taken_for_a_directory(target):
    with pytest.raises(ValueError, match="postgresql://") as caught:
        hr.connect(target)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "name", ["./postgres", "postgresql/data", "data:1", "a@b", "host=web1", "a//b", "x/12:30@utc"]
)
async def test_odd_names_are_still_directories(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for target in (name, Path(name)):
        async with hr.connect(target) as harness, harness.session("chat"):
            assert (tmp_path / name / "sessions").is_dir()


def test_wrong_settings_are_refused_at_once():
    for name in ("listen_url", "schema"):
        with pytest.raises(TypeError, match=name):
            hr.connect("postgresql://127.0.0.1/db", **{name: 5})
    with pytest.raises(ValueError, match="lease_seconds"):
        hr.Limits(lease_seconds=float("inf"))


def test_importing_loads_no_optional_part():
    heavy = {"asyncpg", "starlette", "pydantic_ai", "agents", "click", "rich", "pytest"}
    code = f"import sys, harness_replay; sys.exit(str({heavy} & set(sys.modules) or '') or None)"
    subprocess.run([sys.executable, "-c", code], check=True)
