import asyncio
import os
import sys

import pytest

import harness_replay as hr
from harness_replay.backends.looprig import reader
from tests.looprig.stores import FENCE, LOOP, SESSION, GoStore, envelope, event, frame, outcome


@pytest.mark.parametrize("blob_suffix", ["", "@blob"])
@pytest.mark.parametrize("ledger_suffix", [".log", "@log"])
async def test_each_generation_of_names_is_probed_on_its_own(tmp_path, ledger_suffix, blob_suffix):
    go = GoStore(tmp_path, ledger_suffix)
    go.write(go.offload(FENCE, blob_suffix), go.offload(event(), blob_suffix))
    assert await outcome(go.target) == ([1, 2], None)


@pytest.mark.parametrize("view", ["public", "records"])
@pytest.mark.parametrize(
    ("pointer", "error"),
    [
        ({"size": "big"}, hr.ReplayDecodeError),
        ({"key": None}, hr.ReplayDecodeError),
        ({"key": "sessions/none"}, hr.BlobUnavailableError),
        ({"key": "sessions"}, hr.BlobUnavailableError),
        ({"key": "a\0b"}, hr.BlobUnavailableError),
        ({"size": -5}, hr.BlobIntegrityError),
        ({"size": 3}, hr.BlobIntegrityError),
        ({"size": 2**62}, hr.BlobIntegrityError),
        ({"sha256": "0" * 64}, hr.BlobIntegrityError),
        ({"outer_id": "2"}, hr.BlobPointerIDMismatchError),
    ],
)
async def test_a_bad_pointer_fails_even_a_view_that_hides_its_record(go, view, pointer, error):
    go.write(event(), go.offload(FENCE, **pointer))
    assert await outcome(go.target, view=view) == ([1], (error, 2))


async def test_a_blob_may_not_hold_a_pointer(go):
    go.write(go.offload(go.offload(FENCE)))
    assert await outcome(go.target) == ([], (hr.ReplayDecodeError, 1))


@pytest.mark.parametrize(("room", "error"), [(0, None), (-1, (hr.BlobUnavailableError, 1))])
async def test_the_limit_on_blobs(go, monkeypatch, room, error):
    monkeypatch.setattr(reader, "MAX_BLOB_BYTES", len(FENCE) + room)
    assert (await outcome(go.write(go.offload(FENCE)).target))[1] == error


@pytest.mark.parametrize("way", ["dots", "absolute", "link", "pipe"])
async def test_a_blob_is_only_ever_a_regular_file_inside_the_store(go, tmp_path, way):
    outside = tmp_path / "outside"
    outside.write_bytes(FENCE)
    key = {"dots": "../../outside", "absolute": str(outside)}.get(way, "odd")
    go.write(go.offload(FENCE, key=key))
    if way == "link":
        (go.root / "blobs/odd").symlink_to(outside)
    elif way == "pipe":
        os.mkfifo(go.root / "blobs/odd")
    assert await outcome(go.target) == ([], (hr.BlobUnavailableError, 1))


async def test_a_session_id_is_no_path(go, tmp_path):
    (tmp_path / "x.log").write_bytes(frame(1, FENCE))
    (go.root / "x.log").write_bytes(frame(1, FENCE))
    for session in ("../../x", "../../../x", str(tmp_path / "x"), "x" * 256, LOOP):
        assert await outcome(go.target, session) == ([], None)


async def test_listing_skips_other_files_and_changes_nothing(go):
    go.write(FENCE)
    GoStore(go.root, "@log", LOOP).write(FENCE)
    GoStore(go.root, "@log").write(FENCE, event())
    (go.ledger.parent / ".fsstore-tmp-1.log").touch()
    before = {path: path.stat().st_mtime_ns for path in go.root.rglob("*")}
    async with hr.connect(go.target) as harness:
        assert {info.id for info in await harness.sessions()} == {SESSION, LOOP}
        assert await harness.store.tip(SESSION) == 2
        with pytest.raises(hr.ReadOnlyError):
            await harness.session(SESSION)
    assert {path: path.stat().st_mtime_ns for path in go.root.rglob("*")} == before


async def test_a_store_with_no_session_is_fine_and_another_path_is_not(tmp_path):
    (tmp_path / "kv").mkdir()
    async with hr.connect(f"looprig:{tmp_path}") as harness:
        assert await harness.sessions() == []
    (tmp_path / "notes.txt").touch()
    for path in (tmp_path, tmp_path / "notes.txt", tmp_path / "none", ""):
        with pytest.raises((hr.StoreError, ValueError), match="looprig"):
            await hr.connect(f"looprig:{path}")
    assert not (tmp_path / "none").exists()


async def test_the_missing_extra_is_named(go, monkeypatch):
    monkeypatch.setitem(sys.modules, "google_crc32c", None)
    with pytest.raises(hr.MissingExtraError, match=r"\[looprig\]"):
        await hr.connect(go.target)


async def test_watch_follows_a_running_writer(go):
    go.write(FENCE, event())
    limits = hr.Limits(poll_seconds=0.02)
    async with (
        asyncio.timeout(30),
        hr.connect(go.target, limits=limits) as harness,
        harness.watch(SESSION) as stream,
    ):
        assert (await anext(stream)).seq == 2
        fifth = frame(5, event())
        go.append(frame(3, envelope("fence", "2", {"epoch": 2})) + frame(4, event()) + fifth[:40])
        assert (await anext(stream)).seq == 4
        go.append(fifth[40:])
        assert (await anext(stream)).seq == 5
