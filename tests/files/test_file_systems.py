"""File systems whose locks exclude nobody, that lack a kind of sync, or that are full."""

import contextlib
import errno
import fcntl
import os
import shutil
import stat
import sys
from datetime import timedelta

import pytest

import harness_replay as hr
from harness_replay import operations
from harness_replay.backends.files import disk
from tests.operations.helpers import files_under
from tests.processes.children import Child
from tests.support.events import EVENTS, Note, history, texts


def refusal(code):
    return OSError(code, os.strerror(code))


@pytest.fixture
def no_locks(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda fd, mode: None)


async def test_without_locks_the_writer_that_is_behind_is_refused(
    sample, connect, no_locks, caplog
):
    first = await (await connect(sample.root)).session("chat")
    await first.publish(Note(text="a"))
    second = await (await connect(sample.root)).session("chat")
    await second.publish(Note(text="b"))
    with pytest.raises(hr.LeaseLostError, match="locks do not work"):
        await first.publish(Note(text="lost"))
    await first.aclose()
    await second.publish(Note(text="c"))
    assert await sample.read() == (["a", "b", "c"], None)
    assert "file locks exclude nobody" in caplog.text


async def test_without_locks_one_harness_still_keeps_its_writers_apart(sample, connect, no_locks):
    harness = await connect(sample.root)
    async with harness.session("chat"):
        with pytest.raises(hr.LeaseHeldError):
            await harness.session("chat", wait=0)
        with pytest.raises(hr.LeaseHeldError):
            await operations.delete_session(harness, "chat")


async def write_without_locks(link, root):
    fcntl.flock = lambda fd, mode: None
    async with hr.connect(root, events=EVENTS) as harness, harness.session("chat") as session:
        write = os.pwrite

        def write_when_told(*args):
            os.pwrite = write
            link.tell("checked")
            link._connection.recv()
            return write(*args)

        os.pwrite = write_when_told
        try:
            await session.publish(Note(text="late"))
        except hr.HarnessError as error:
            link.tell(type(error))


async def test_without_locks_a_process_that_loses_a_race_overwrites_nothing(
    sample, connect, no_locks
):
    with Child(write_without_locks, sample.root) as late:
        assert await late.hear() == "checked"
        session = await (await connect(sample.root)).session("chat")
        await session.publish(Note(text="a"))
        late.tell()
        assert await late.hear_the_rest() == [hr.WriteError]
    await session.publish(Note(text="b"))
    assert await sample.read() == (["a", "b"], None)


def fail_directory_syncs(monkeypatch, code):
    fsync = os.fsync

    def sync(fd):
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            raise refusal(code)
        fsync(fd)

    monkeypatch.setattr(os, "fsync", sync)


@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP, errno.EBADF])
async def test_a_directory_that_cannot_be_synced_stops_nothing(sample, connect, monkeypatch, code):
    fail_directory_syncs(monkeypatch, code)
    await sample.write(["x" * 5000], limits=hr.Limits(offload_bytes=4096))
    harness, export = await connect(sample.root), sample.root.parent / "export"
    await operations.export_session(harness, "chat", export)
    await operations.delete_session(harness, "chat")
    await operations.import_session(harness, export, session_id="again")
    assert texts(await history(harness, "again")) == ["x" * 5000]


async def test_a_directory_sync_that_fails_is_still_an_error(sample, monkeypatch):
    fail_directory_syncs(monkeypatch, errno.EIO)
    with pytest.raises(hr.WriteError):
        await sample.write()


@pytest.mark.parametrize("code", [errno.ENOTSUP, errno.EINVAL, errno.ENOTTY, errno.EIO])
def test_without_a_full_sync_macos_gets_a_plain_one(monkeypatch, code):
    def full_sync(fd, command):
        raise refusal(code)

    synced = []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", full_sync)
        patch.setattr(os, "fsync", synced.append)
        with (
            pytest.raises(OSError, match="Input") if code == errno.EIO else contextlib.nullcontext()
        ):
            disk.sync(7)
    assert synced == ([] if code == errno.EIO else [7])


def leave_no_room(monkeypatch, root, code):
    """No new file, directory or byte fits until something has been freed."""

    def used():
        return sum(4096 + path.lstat().st_size for path in root.rglob("*"))

    quota = used()

    def limit(name, grows):
        call = getattr(os, name)

        def limited(*args, **options):
            if grows(*args) and used() >= quota:
                raise refusal(code)
            return call(*args, **options)

        monkeypatch.setattr(os, name, limited)

    limit("open", lambda path, flags, *_: flags & os.O_CREAT)
    limit("mkdir", lambda path, *_: not os.path.exists(path))
    limit("pwrite", lambda fd, data, offset: offset + len(data) > os.fstat(fd).st_size)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
@pytest.mark.parametrize("absent", ["nothing", "cache", "deleted"])
@pytest.mark.parametrize("command", ["rm", "prune"])
async def test_a_full_disk_can_be_freed(connect, tmp_path, monkeypatch, code, absent, command):
    harness, long_id = await connect(tmp_path, offload_bytes=4096), "Long" * 50
    for session_id in (long_id, "chat"):
        async with harness.session(session_id) as session:
            await session.publish(Note(text="secret"), Note(text="secret" * 1000))
    if absent != "nothing":
        shutil.rmtree(tmp_path / absent)
    for session_id in (long_id, "chat"):
        with monkeypatch.context() as patch:
            leave_no_room(patch, tmp_path, code)
            if command == "rm":
                assert await operations.delete_session(harness, session_id)
            else:
                await operations.prune_sessions(harness, older_than=timedelta(0))
        with pytest.raises(hr.SessionDeletedError):
            await harness.session(session_id)
    assert not any(b"secret" in data for data in files_under(tmp_path).values())
    backup = await connect("memory:")
    await operations.copy_store(harness, backup)
    with pytest.raises(hr.SessionDeletedError):
        await backup.session(long_id)


async def test_a_delete_that_died_on_a_full_disk_is_finished_by_prune(sample, connect):
    await sample.write(["secret"])
    sample.journal.rename(sample.root / "deleted/chat")
    await operations.prune_sessions(await connect(sample.root), older_than=timedelta(days=1))
    assert list(files_under(sample.root).values()) == [b""]
