"""A store that belongs to an application's user, and an operator who is root."""

import importlib
import os
import tempfile
from datetime import timedelta
from pathlib import Path

import pytest

import harness_replay as hr
from harness_replay import operations
from tests.processes.children import Child
from tests.support.events import EVENTS, Note, read_to_error

APP = 65534

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")


@pytest.fixture
def root():
    """Not under pytest's own directory, which no other user may enter."""
    with tempfile.TemporaryDirectory() as directory:
        os.chown(directory, APP, APP)
        yield Path(directory)


async def as_the_app(link, root, work):
    # What is imported late must be imported now: this user may be unable to read Python's files.
    async with hr.connect("memory:") as harness, harness.session("warm") as session:
        await session.open_gate("g", "Go?")
    importlib.import_module("harness_replay.backends.files")
    os.setgid(APP)
    os.setuid(APP)
    async with hr.connect(root, events=EVENTS, limits=hr.Limits(poll_seconds=0.02)) as harness:
        link.tell(await work(harness, link))


async def app(root, work):
    with Child(as_the_app, root, work) as child:
        return (await child.hear_the_rest())[-1]


async def seed(harness, link):
    for session_id in ("a", "b", "old"):
        async with harness.session(session_id) as session:
            await session.open_gate("g", "Go?")


async def look(harness, link):
    """By id, the state in the listing and the class of the error that opening gives."""
    states, found = {info.id: info.state for info in await harness.sessions(order="recent")}, {}
    for session_id in ("a", "b", "old"):
        try:
            await (await harness.session(session_id)).aclose()
            found[session_id] = states.get(session_id), None
        except hr.HarnessError as error:
            found[session_id] = states.get(session_id), type(error)
    return found


def strays(root):
    return [
        path for path in root.rglob("*") if (path.stat().st_uid, path.stat().st_gid) != (APP, APP)
    ]


async def test_all_that_root_creates_belongs_to_the_owner(root, connect, tmp_path):
    await app(root, seed)
    harness = await connect(root, offload_bytes=4096)
    async with harness.session("new") as session:
        await session.publish(Note(text="x" * 5000))
    await operations.salvage_session(harness, "new", "salvaged")
    await operations.export_session(harness, "new", tmp_path / "export")
    await operations.import_session(harness, tmp_path / "export", session_id="imported")
    await operations.delete_session(harness, "old")
    await harness.answer("a", (await harness.open_gates("a"))[0].id, "approve")
    assert strays(root) == []
    assert await app(root, look) == {
        "a": ("idle", None),
        "b": ("waiting", None),
        "old": (None, hr.SessionDeletedError),
    }


async def test_a_store_that_root_starts_in_a_users_directory_is_that_users(root, connect):
    await seed(await connect(root), None)
    assert strays(root) == []


async def ask(harness, link):
    async with harness.session("a") as session, session.turn("Hello") as turn:
        link.tell((await turn.open_gate("g", "Go?")).id)
        return (await turn.ask("g", "Go?")).action


async def test_roots_answer_reaches_a_running_turn(root, connect):
    with Child(as_the_app, root, ask) as child:
        gate_id = await child.hear()
        await (await connect(root)).answer("a", gate_id, "approve")
        assert await child.hear_the_rest() == ["approve"]
    assert strays(root) == []


async def work_on_all(harness, link):
    gates = [gate.session_id for gate in await harness.open_gates()]
    error = (await read_to_error(harness.history("a")))[1]
    async with hr.connect("memory:") as backup:
        failed = list((await operations.copy_store(harness, backup)).failed)
    report = await operations.prune_sessions(harness, older_than=timedelta(0), unfinished=True)
    return gates, str(error), failed, (report.deleted, report.kept)


async def test_a_forbidden_journal_is_not_absent_and_spares_the_others(root):
    await app(root, seed)
    os.chown(root / "sessions/a.jsonl", 0, 0)
    for name in ("inbox", "staging"):
        (root / name).mkdir(0o700, parents=True)
    assert await app(root, look) == {
        "a": ("damaged", hr.WriteError),
        "b": ("waiting", None),
        "old": ("waiting", None),
    }
    gates, error, failed, pruned = await app(root, work_on_all)
    assert (gates, failed, pruned) == (["b", "old"], ["a"], (2, 1))
    assert "Permission denied for 'sessions/a.jsonl'" in error


async def test_a_forbidden_tombstone_does_not_free_its_id(root, connect):
    await app(root, seed)
    await operations.delete_session(await connect(root), "old")
    os.chown(root / "deleted", 0, 0)
    assert (await app(root, look))["old"] == (None, hr.WriteError)
    assert not (root / "sessions/old.jsonl").exists()
