import asyncio
import errno
import io
import json
import os
import stat

import pytest

import harness_replay as hr
from harness_replay.operations import copy_store, export_session, import_session, salvage_session
from tests.operations.helpers import CARD, add_batches, converse, exported, run_until_killed
from tests.support.events import Note, records


async def test_an_export_has_every_record_and_only_its_owner_can_read_it(harness, tmp_path):
    await converse(harness)
    path = tmp_path / "chat.jsonl"
    path.write_text("older")
    path.chmod(0o644)
    shares = []
    count = await export_session(harness, "chat", path, progress=shares.append)
    header, *lines, last = map(json.loads, path.read_bytes().splitlines())
    assert (header["session"], last) == ("chat", {"records": count})
    assert "private payloads" in header["notice"]
    stored = await records(harness, "chat")
    assert [(line["seq"], line["id"]) for line in lines] == [(seq, r.id) for r, seq in stored]
    assert CARD in path.read_text() and "x" * 600_000 in path.read_text()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert shares == sorted(shares) and len(shares) > 2 and shares[-1] == 1


async def test_a_session_in_use_is_exported_up_to_its_tip(harness, session, memory):
    seq = await session.publish(Note(text="a"))
    await import_session(memory, io.BytesIO(await exported(harness)))
    assert await memory.store.tip("chat") == seq


async def test_fields_that_no_class_knows_are_kept(connect, tmp_path):
    class Older(hr.Event, tag="test.note", kw_only=True):
        text: int

    await converse(await connect(tmp_path))
    data = await exported(await connect(tmp_path, events=[Older], read_only=True))
    assert b'"big":1180591620717411303424' in data


async def test_an_unknown_session_makes_no_file(memory, tmp_path):
    with pytest.raises(hr.SessionNotFoundError):
        await export_session(memory, "typo", tmp_path / "out")
    assert os.listdir(tmp_path) == []


async def test_damage_leaves_the_older_export_in_place(connect, tmp_path):
    harness = await connect(tmp_path / "store")
    await converse(harness)
    await export_session(harness, "chat", tmp_path / "out")
    before = (tmp_path / "out").read_bytes()
    next((tmp_path / "store/blobs/chat").iterdir()).unlink()
    with pytest.raises(hr.BlobUnavailableError):
        await export_session(harness, "chat", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == before
    assert sorted(os.listdir(tmp_path)) == ["out", "store"]


async def test_a_killed_export_leaves_nothing_under_its_name(connect, tmp_path):
    await add_batches(await connect(tmp_path / "store"), 10, chars=100_000)
    await run_until_killed("export", tmp_path / "store", tmp_path / "out", 0.9)
    assert not (tmp_path / "out").exists()


async def test_a_path_that_cannot_be_written_is_a_typed_error(memory, tmp_path):
    await converse(memory)
    for path in (tmp_path, tmp_path / "absent" / "out"):
        with pytest.raises(hr.StoreError, match="cannot be written"):
            await export_session(memory, "chat", path)


async def test_a_journal_is_never_replaced(connect, tmp_path):
    harness = await connect(tmp_path)
    await add_batches(harness, 1)
    with pytest.raises(hr.StoreError, match="a session's journal"):
        await export_session(harness, "chat", tmp_path / "sessions/chat.jsonl")
    assert await harness.store.tip("chat") == 4


async def test_a_pipe_and_a_link_are_written_through(memory, tmp_path):
    await converse(memory)
    os.mkfifo(pipe := tmp_path / "pipe")
    data, _ = await asyncio.gather(
        asyncio.to_thread(pipe.read_bytes), export_session(memory, "chat", pipe)
    )
    (tmp_path / "link").symlink_to("real")
    await export_session(memory, "chat", tmp_path / "link")
    assert data == (tmp_path / "real").read_bytes() == await exported(memory)
    assert pipe.is_fifo()


async def test_a_looprig_store_is_refused_with_the_way_out(connect, memory, tmp_path):
    (tmp_path / "streams").mkdir()
    go = await connect(f"looprig:{tmp_path}")
    for work in (exported(go), copy_store(go, memory), salvage_session(go, "a", "b")):
        with pytest.raises(hr.StoreError, match="replay --view records"):
            await work


class Trickle(io.RawIOBase):
    """Takes 100 bytes a call, and calls `when_full` once it has `room`."""

    def __init__(self, room=10**9, when_full=None):
        self.data, self._room, self._when_full = bytearray(), room, when_full

    def write(self, data):
        if len(self.data) >= self._room:
            return self._when_full()
        self.data += data[:100]
        return len(data[:100])


async def test_short_writes_lose_nothing(memory):
    await add_batches(memory, 3)
    await export_session(memory, "chat", file := Trickle())
    assert file.data == await exported(memory)


async def test_a_file_that_takes_no_more_is_an_error(memory):
    def full_disk():
        raise OSError(errno.ENOSPC, "No space left on device")

    await add_batches(memory, 3)
    for when_full in (full_disk, lambda: None, lambda: 0):
        with pytest.raises(hr.StoreError, match="cannot be written"):
            await export_session(memory, "chat", Trickle(200, when_full))
