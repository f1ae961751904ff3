import asyncio
import errno
import os
import resource
import signal
import subprocess
import sys
import threading

import msgspec
import pytest

import harness_replay as hr
from harness_replay.backends.files import disk
from tests.support.events import Note, history, read_to_error, texts


async def test_a_store_is_for_its_owner_alone(sample):
    previous = os.umask(0)
    try:
        await sample.write(["x" * 2000], limits=hr.Limits(offload_bytes=1000))
    finally:
        os.umask(previous)
    paths = [sample.root, *sample.root.rglob("*")]
    assert [path for path in paths if path.stat().st_mode & 0o077] == []


async def test_a_journal_is_json_lines(sample):
    header, *lines = map(msgspec.json.decode, (await sample.write(["a", "b"])).splitlines())
    assert (header["format"], header["version"], header["session"]) == ("harness-replay", 1, "chat")
    assert [(line["seq"], line["kind"], "end" in line) for line in lines] == [
        (1, "fence", True),
        (2, "event", False),
        (3, "event", True),
    ]


async def test_reading_only_creates_and_changes_nothing(sample):
    with pytest.raises(hr.StoreError, match="check the path"):
        await sample.read()
    assert not sample.root.exists()
    await sample.write(["a"])
    sample.drop_caches()
    before = {path: path.stat().st_mtime_ns for path in sample.root.rglob("*")}
    async with sample.connect(read_only=True) as harness, harness.watch("chat") as stream:
        await anext(stream)
        await harness.sessions()
        await harness.open_gates()
    assert {path: path.stat().st_mtime_ns for path in sample.root.rglob("*")} == before


async def test_a_file_is_no_store(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(hr.StoreError):
        await hr.connect(tmp_path / "file")


async def test_nobody_sees_a_record_before_its_sync(sample, monkeypatch):
    real_sync, entered, allowed = disk.sync, threading.Event(), threading.Event()

    def held_sync(fd):
        entered.set()
        allowed.wait()
        real_sync(fd)

    async with sample.connect() as harness, harness.session("chat") as session:
        subscription = session.subscribe()
        monkeypatch.setattr(disk, "sync", held_sync)
        waiting = [
            asyncio.create_task(session.publish(Note())),
            asyncio.create_task(anext(subscription)),
        ]
        try:
            await asyncio.to_thread(entered.wait)
            assert await history(harness) == []
            assert not any(task.done() for task in waiting)
        finally:
            allowed.set()
        await asyncio.gather(*waiting)


async def test_waiting_publishers_share_a_sync(sample, monkeypatch):
    syncs = []
    async with sample.connect() as harness, harness.session("chat") as session:
        monkeypatch.setattr(disk, "sync", syncs.append)
        await asyncio.gather(*(session.publish(Note()) for _ in range(64)))
        assert len(syncs) == 1


async def test_a_failed_sync_ends_the_writer_and_a_retry_lands_once(sample, monkeypatch):
    def fail(fd):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    note = Note(text="b")
    async with sample.connect() as harness:
        session = await harness.session("chat")
        subscription = session.subscribe()
        await session.publish(Note(text="a"))
        with monkeypatch.context() as patch:
            patch.setattr(disk, "sync", fail)
            with pytest.raises(hr.WriteError, match="maybe written"):
                await session.publish(note)
        with pytest.raises(hr.WriteError):
            await session.publish(Note())
        seen, error = await read_to_error(subscription)
        assert (texts(seen), type(error)) == (["a"], hr.WriteError)
        await (await harness.session("chat")).publish(note)
    assert await sample.read() == (["a", "b"], None)


FILL_THE_DISK = """
import asyncio, sys
import harness_replay as hr
from tests.support.events import Note

async def main():
    async with hr.connect(sys.argv[1], events=[Note]) as harness:
        session = await harness.session("chat")
        try:
            while True:
                await session.publish(Note(text="x" * 3000), Note(text="y" * 3000))
                print("stored")
        except hr.WriteError as error:
            print(error, file=sys.stderr)

asyncio.run(main())
"""


async def test_a_full_disk_is_a_typed_error_and_the_journal_stays_whole(sample):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    command = [sys.executable, "-B", "-c", FILL_THE_DISK, sample.root]
    run = subprocess.run(
        command, preexec_fn=limit_file_size, capture_output=True, text=True, check=True
    )
    assert "File too large" in run.stderr
    await sample.write(["after"])
    seen, error = await sample.read()
    assert (len(seen), seen[-1], error) == (2 * run.stdout.count("stored") + 1, "after", None)


OPEN_MANY = """
import asyncio, resource, sys
import harness_replay as hr

async def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    async with hr.connect(sys.argv[1]) as harness:
        try:
            for n in range(100):
                await harness.session(str(n))
        except hr.StoreError as error:
            print(error)

asyncio.run(main())
"""


def test_running_out_of_descriptors_says_what_to_raise(sample):
    command = [sys.executable, "-c", OPEN_MANY, sample.root]
    assert "ulimit -n" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


async def test_a_cursor_holds_no_descriptor(sample):
    await sample.write(["x" * 100_000] * 30)
    async with sample.connect(read_only=True) as harness:
        before = len(os.listdir("/dev/fd"))
        cursors = [harness.history("chat") for _ in range(20)]
        for cursor in cursors:
            await anext(cursor)
        assert len(os.listdir("/dev/fd")) <= before + 2


async def test_every_position_of_a_journal_with_uneven_lines(sample):
    texts_ = [str(n) * (1 + 997 * (n % 7) ** 2) for n in range(60)]
    await sample.write(texts_)
    async with sample.connect(read_only=True) as harness:
        for n, text in enumerate(texts_):
            assert (await anext(harness.history("chat", n + 1))).event.text == text
