"""Journals that other programs have copied, restored, cut or spoiled beside their caches."""

import asyncio
import json
import shutil
import subprocess
import sys

import pytest

import harness_replay as hr
from harness_replay import operations
from harness_replay.backends.files import catalog
from tests.operations.helpers import files_under
from tests.support.events import Note, history, read_to_error, texts


def copy_over(source, target):
    target.mkdir(exist_ok=True)
    subprocess.run(["cp", "-a", f"{source}/.", target], check=True)


async def chat(harness, *, gate=False):
    async with harness.session("chat") as session, session.turn("Hello") as turn:
        return await turn.open_gate("refund", "Refund?") if gate else await turn.step("Hi")


async def state(harness):
    (info,) = await harness.sessions()
    return info.state


@pytest.mark.parametrize("answered", [False, True])
async def test_a_second_copy_to_one_place_hides_nothing(connect, tmp_path, answered):
    live = await connect(tmp_path / "live")
    await chat(live)
    copy_over(tmp_path / "live", tmp_path / "copy")
    running = await connect(tmp_path / "copy", read_only=True)
    assert await running.open_gates() == []
    gate = await chat(live, gate=True)
    if answered:
        await live.answer("chat", gate.id, "approve")
    copy_over(tmp_path / "live", tmp_path / "copy")
    for copy in (running, await connect(tmp_path / "copy")):
        assert await copy.open_gates() == ([] if answered else [gate])
        assert len(await copy.resumable_turns()) == answered
    await copy.interrupt("chat")
    assert await state(copy) == "idle"


async def test_a_mark_is_checked_once_for_all_harnesses_until_its_journal_changes(
    connect, tmp_path, monkeypatch
):
    monkeypatch.setattr(catalog, "_MIN_CHECKS_TO_SAVE", 1)
    ours, theirs = await connect(tmp_path / "ours"), await connect(tmp_path / "theirs")
    await chat(ours)
    before = files_under(tmp_path)
    await (await connect(tmp_path / "ours", read_only=True)).open_gates()
    assert files_under(tmp_path) == before
    await ours.open_gates()
    with monkeypatch.context() as patch:
        patch.delattr(catalog.IdleMarks, "_mark_fits")
        assert await (await connect(tmp_path / "ours")).open_gates() == []
    gate = await chat(theirs, gate=True)
    copy_over(tmp_path / "theirs/sessions", tmp_path / "ours/sessions")
    assert await (await connect(tmp_path / "ours")).open_gates() == [gate]


async def test_the_mark_of_another_journal_with_the_same_id_hides_nothing(connect, tmp_path):
    ours, theirs = await connect(tmp_path / "ours"), await connect(tmp_path / "theirs")
    for _ in range(3):
        await chat(ours)
    gate = await chat(theirs, gate=True)
    copy_over(tmp_path / "theirs/sessions", tmp_path / "ours/sessions")
    assert await ours.open_gates() == [gate]
    assert await state(ours) == "waiting"


async def test_a_restore_shows_its_gates_and_goes_on_once_the_cache_is_deleted(connect, tmp_path):
    harness = await connect(root := tmp_path / "live")
    gate = await chat(harness, gate=True)
    copy_over(root / "sessions", tmp_path / "backup")
    await harness.interrupt("chat")
    await (await harness.session("later")).aclose()
    shutil.rmtree(root / "sessions")
    copy_over(tmp_path / "backup", root / "sessions")

    assert await harness.open_gates() == await harness.open_gates("chat") == [gate]
    assert await state(harness) == "damaged"
    with pytest.raises(hr.JournalTruncatedError, match=r"delete cache/chat\.\*"):
        await harness.answer("chat", gate.id, "approve")
    # The backup did not have this one, so its id is free.
    async with harness.session("later") as later:
        assert later.last_seq == 1
    for path in (root / "cache").glob("chat.*"):
        path.unlink()
    await harness.answer("chat", gate.id, "approve")
    assert (await harness.session_info("chat")).state == "ready"


@pytest.mark.parametrize(("lines", "bytes_more"), [(0, 0), (1, 0), (3, 0), (3, 20), (4, 0)])
async def test_a_cut_journal_is_told_to_everyone_and_left_alone(sample, connect, lines, bytes_more):
    harness = await connect(sample.root, poll_seconds=0.01)
    await chat(harness)
    whole, tip = sample.journal.read_bytes(), await harness.store.tip("chat")
    events = await history(harness)
    cut = whole[: len(b"".join(whole.splitlines(True)[:lines])) + bytes_more]
    sample.journal.write_bytes(cut)

    async with harness.watch("chat") as stream:
        for reader in (harness.history("chat"), stream):
            seen, error = await read_to_error(reader)
            assert isinstance(error, hr.JournalTruncatedError)
            assert error.seq in (max(1, lines - 1), max(1, lines))  # Whole batches only.
            assert seen == [delivery for delivery in events if delivery.seq < error.seq]
            assert f"reached seq {tip}" in str(error)
    for refused in (
        lambda: harness.session("chat"),
        lambda: harness.latest("chat"),
        lambda: operations.export_session(harness, "chat", sample.root.parent / "export"),
    ):
        with pytest.raises(hr.JournalTruncatedError):
            await refused()
    assert await state(harness) == "damaged"
    report = await operations.salvage_session(harness, "chat", "rest")
    assert [(hole.first, hole.last) for hole in report.missing] == [(max(1, lines), None)]
    assert sample.journal.read_bytes() == cut

    sample.journal.write_bytes(whole)
    assert (await harness.session_info("chat")).state == "idle"


async def test_verify_reports_a_cut(sample):
    whole = await sample.write(["a"], ["b"])
    sample.journal.write_bytes(whole[: sample.sizes[0]])
    command = [sys.executable, "-m", "harness_replay", "verify", "--json", sample.root]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True)
    (fault,) = json.loads(done.stdout)["faults"]
    assert (done.returncode, fault["error"], fault["seq"]) == (1, "JournalTruncatedError", 3)


@pytest.mark.parametrize("how", ["in place", "by a rename"])
async def test_a_writer_whose_journal_is_cut_stops_and_the_store_remembers(sample, connect, how):
    harness = await connect(sample.root)
    async with harness.session("chat") as session:
        await session.publish(Note(text="a"))
        short = sample.journal.read_bytes()
        await session.publish(Note(text="b"))
        if how == "by a rename":
            sample.journal.unlink()
        sample.journal.write_bytes(short)
        with pytest.raises(hr.LeaseLostError):
            await session.publish(Note(text="c"))
    seen, error = await sample.read()
    assert (seen, type(error)) == (["a"], hr.JournalTruncatedError)


def spoil_a_line(root):
    return root / "sessions/chat.jsonl", b"early", b"EARLY"


def spoil_the_last_line(root):
    return root / "sessions/chat.jsonl", b"last", b"LAST"


def spoil_a_blob(root):
    return next((root / "blobs/chat").iterdir()), b"xxx", b"xyx"


@pytest.mark.parametrize("spoil", [spoil_a_line, spoil_the_last_line, spoil_a_blob])
@pytest.mark.parametrize("read_only", [False, True])
async def test_damage_that_was_met_is_listed_until_it_is_mended(sample, connect, spoil, read_only):
    await sample.write(["early"], ["x" * 5000], ["last"], limits=hr.Limits(offload_bytes=4096))
    path, good, bad = spoil(sample.root)
    whole = path.read_bytes()
    path.write_bytes(whole.replace(good, bad, 1))
    before = files_under(sample.root)
    harness = await connect(sample.root, read_only=read_only)
    assert await state(harness) == "idle"

    with pytest.raises(hr.ReplayError):
        await history(harness)
    assert await state(harness) == "damaged"
    if read_only:
        assert files_under(sample.root) == before
    else:
        assert await state(await connect(sample.root, read_only=True)) == "damaged"

    path.write_bytes(whole)
    assert await state(harness) == "idle"
    assert files_under(sample.root).keys() == before.keys()
    assert texts(await history(harness))[0] == "early"


async def test_damage_that_a_writer_met_is_listed(sample, connect):
    sample.journal.write_bytes((await sample.write(["last"])).replace(b"last", b"LAST"))
    with pytest.raises(hr.ReplayReadError):
        await sample.write()
    assert await state(await connect(sample.root, read_only=True)) == "damaged"


async def test_old_damage_hides_no_gate_and_an_unknown_type_is_no_damage(sample, connect):
    await sample.write(["early"])
    harness = await connect(sample.root, events=[])
    gate = await chat(harness, gate=True)
    with pytest.raises(hr.ReplayDecodeError):
        await history(harness)
    assert await state(harness) == "waiting"
    sample.journal.write_bytes(sample.journal.read_bytes().replace(b"early", b"EARLY"))
    with pytest.raises(hr.ReplayReadError):
        await history(harness)
    assert (await state(harness), await harness.open_gates()) == ("damaged", [gate])
