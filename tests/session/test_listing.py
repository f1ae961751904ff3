import asyncio
import errno

import pytest

import harness_replay as hr
from tests.support.events import Note


async def test_each_state(harness):
    await (await harness.session("idle")).aclose()
    for name in ("waiting", "ready"):
        async with harness.session(name) as session, session.turn("hi") as turn:
            gate = await turn.open_gate("k", "Go?")
    await harness.answer("ready", gate.id, "deny")
    async with harness.session("stuck") as session:
        await session.publish(hr.TurnStarted(turn_id="t"))
    async with harness.session("running") as session, session.turn("hi"):
        infos = await harness.sessions()
    assert [info.state for info in infos] == [info.id for info in infos]
    assert [info.id for info in infos if info.open_gates] == ["waiting"]
    assert len(infos) == 5


async def test_size_and_activity(harness, session):
    note = Note(text="x" * 5000)
    await session.publish(note)
    info = await harness.session_info("chat")
    assert (info.last_seq, info.last_activity) == (2, note.created_at)
    assert 5000 < info.size_bytes < 6000
    assert await harness.session_info("nobody") is None


async def test_pages_cover_every_session_once(harness):
    ids = [f"s{n}" for n in range(7)]
    for session_id in ids:
        await (await harness.session(session_id)).aclose()
    for order in ("id", "recent"):
        seen = []
        while page := await harness.sessions(
            after=seen[-1] if seen else None, limit=3, order=order
        ):
            seen += [info.id for info in page]
        assert (seen if order == "id" else sorted(seen)) == ids


async def test_a_gate_in_a_once_idle_session_is_found(shared_target, connect):
    writer, reader = await connect(shared_target), await connect(shared_target)
    await (await writer.session("chat")).aclose()
    assert await reader.open_gates() == []
    gate = await (await writer.session("chat")).open_gate("k", "Go?")
    assert await reader.open_gates() == [gate]


async def test_a_later_page_has_sessions_that_were_made_since(shared_target, connect):
    writer, reader = await connect(shared_target), await connect(shared_target)
    await (await writer.session("a")).aclose()
    await asyncio.sleep(0.06)  # Until a listing of the directory may be kept.
    assert [info.id for info in await reader.sessions()] == ["a"]
    await (await writer.session("b")).aclose()
    assert [info.id for info in await reader.sessions(after="a")] == ["b"]


@pytest.mark.parametrize(
    ("cause", "is_damage"),
    [(hr.StoreError(), False), (OSError(errno.EMFILE, ""), False), (OSError(errno.EIO, ""), True)],
)
async def test_passing_trouble_is_not_taken_for_damage(
    connect, tmp_path, monkeypatch, cause, is_damage
):
    async def fail(session_id):
        raise hr.ReplayReadError("cannot be read") from cause

    await (await (await connect(tmp_path)).session("chat")).open_gate("k", "Go?")
    harness = await connect(tmp_path)
    monkeypatch.setattr(harness._journals.reader, "snapshot", fail)
    if is_damage:
        assert [info.state for info in await harness.sessions()] == ["damaged"]
        return
    for listing in (harness.sessions, harness.open_gates, harness.resumable_turns):
        with pytest.raises(hr.ReplayReadError):
            await listing()
