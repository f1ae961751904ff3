import contextlib
import io
import shutil
from pathlib import Path

import pytest

import harness_replay as hr
from harness_replay.operations import import_session, salvage_session
from tests.operations import helpers
from tests.operations.helpers import add_batches, converse, exported, refund
from tests.support.events import Note, records


async def damage(store, *seqs, session_id="chat"):
    """Change one byte of each of these records."""
    if store.startswith("postgresql"):
        statement = """UPDATE records SET line = set_byte(line, 12, 63) WHERE seq = ANY($1)
            AND journal = (SELECT journal FROM sessions WHERE id = $2)"""
        await helpers.query(store, statement, seqs, session_id)
        return
    path = Path(store, "sessions", f"{session_id}.jsonl")
    lines = path.read_bytes().split(b"\n")
    for seq in seqs:
        lines[seq] = lines[seq][:12] + b"?" + lines[seq][13:]
    path.write_bytes(b"\n".join(lines))


async def ids_of(harness, session_id):
    return [record.id for record, _ in await records(harness, session_id)]


async def seqs_where(harness, test):
    found = await records(harness, "chat")
    return [seq for record, seq in found if test(getattr(record, "event", record))]


def spans(report):
    return [(hole.first, hole.last) for hole in report.missing]


async def test_a_sound_session_comes_out_whole_and_resumable(harness):
    await converse(harness)
    report = await salvage_session(harness, "chat", "new")
    assert (report.missing, report.doubtful_turns, report.closed_gates) == ([], [], [])
    assert report.records == await harness.store.tip("chat")
    assert (await exported(harness, "new")).replace(b'"new"', b'"chat"') == await exported(harness)
    assert len(await harness.open_gates("new")) == 1


async def test_whichever_record_is_lost_the_rest_is_kept(shared_target, connect, memory):
    await converse(memory, blob_chars=1)
    data, ids = await exported(memory), await ids_of(memory, "chat")
    harness = await connect(shared_target)
    for seq in range(1, len(ids) + 1):
        await import_session(harness, io.BytesIO(data), session_id=f"old{seq}")
        await damage(shared_target, seq, session_id=f"old{seq}")
        report = await salvage_session(harness, f"old{seq}", f"new{seq}", target=memory)
        assert (
            spans(report) in ([(seq, seq)], [(len(ids), None)]) and report.missing[0].first == seq
        )
        assert report.records == len(ids) - 1
        kept = ids[: seq - 1] + ids[seq:]
        assert [id_ for id_ in await ids_of(memory, f"new{seq}") if id_ in kept] == kept
        statuses = {turn.status for turn in (await memory.transcript(f"new{seq}")).turns}
        assert "running" not in statuses
        async with memory.session(f"new{seq}") as session, session.turn(abandon=True):
            pass
        assert await exported(memory, f"new{seq}")


async def test_the_original_is_only_read(connect, memory, tmp_path):
    await converse(await connect(tmp_path))
    await damage(str(tmp_path), 4)
    with (tmp_path / "sessions/chat.jsonl").open("ab") as journal:
        journal.write(b'{"seq":99,"kind":"ev')
    before = helpers.files_under(tmp_path)
    await salvage_session(await connect(tmp_path, read_only=True), "chat", "new", target=memory)
    assert helpers.files_under(tmp_path) == before
    report = await salvage_session(await connect(tmp_path), "chat", "new")
    assert before.items() < helpers.files_under(tmp_path).items()
    assert spans(report) == [(4, 4)]


async def test_holes_are_reported_and_noted_in_the_journal(shared_target, connect):
    harness = await connect(shared_target)
    await add_batches(harness, 4)
    await damage(shared_target, 2, 6, 7, 8, 13)
    report = await salvage_session(harness, "chat", "new")
    assert [(hole.first, hole.splits_batch) for hole in report.missing] == [
        (2, False),
        (6, True),
        (13, True),
    ]
    assert spans(report)[:2] == [(2, 2), (6, 8)]
    events = [getattr(record, "event", None) for record, _ in await records(harness, "new")]
    notes = [event.data for event in events if isinstance(event, hr.InternalNote)]
    assert [(note["first"], note["last"]) for note in notes] == spans(report)
    assert len([delivery async for delivery in harness.history("new")]) == 12 - 5


async def test_an_unfinished_write_is_no_part_of_the_session(connect, tmp_path):
    harness = await connect(tmp_path)
    await add_batches(harness, 2)
    journal = tmp_path / "sessions/chat.jsonl"
    journal.write_bytes(journal.read_bytes()[:-40])
    cut = await salvage_session(harness, "chat", "cut")
    assert [(hole.first, hole.last) for hole in cut.missing] == [(7, None)]
    shutil.rmtree(tmp_path / "cache")  # A writer that died would not have saved its checkpoint.
    report = await salvage_session(harness, "chat", "new")
    assert (report.records, report.missing) == (4, [])


async def test_a_damaged_header_costs_no_record(connect, tmp_path):
    harness = await connect(tmp_path)
    await add_batches(harness, 2)
    await damage(str(tmp_path), 0)
    report = await salvage_session(harness, "chat", "new")
    assert (report.records, report.missing) == (7, [])


async def test_a_stretch_that_the_file_repeats_is_kept_once(connect, tmp_path):
    harness = await connect(tmp_path)
    await add_batches(harness, 3)
    ids = await ids_of(harness, "chat")
    journal = tmp_path / "sessions/chat.jsonl"
    lines = journal.read_bytes().splitlines(keepends=True)
    journal.write_bytes(b"".join(lines[:6] + lines[2:]))
    report = await salvage_session(harness, "chat", "new")
    assert (report.missing, report.records, await ids_of(harness, "new")) == ([], 10, ids)


async def test_a_lost_blob_is_a_hole_but_an_outage_is_not(connect, tmp_path, monkeypatch):
    async def unreachable(*args):
        raise hr.StoreError("no answer in time")

    harness = await connect(tmp_path)
    await converse(harness)
    [seq] = await seqs_where(harness, lambda e: isinstance(e, Note) and len(e.text) > 99)
    with monkeypatch.context() as patch, pytest.raises(hr.BlobUnavailableError):
        patch.setattr(harness._journals.reader, "get_blob", unreachable)
        await salvage_session(harness, "chat", "new")
    shutil.rmtree(tmp_path / "blobs")
    report = await salvage_session(harness, "chat", "new")
    assert [(h.first, h.last, h.reason) for h in report.missing] == [
        (seq, seq, "BlobUnavailableError")
    ]
    # The turn at the gate began after the hole, so nothing of it can be lost.
    assert report.doubtful_turns == [] and len(await harness.open_gates("new")) == 1


@pytest.mark.parametrize("in_turn", [True, False])
async def test_a_lost_denial_cannot_become_an_approval(shared_target, connect, in_turn):
    harness = await connect(shared_target)
    async with harness.session("chat") as session:
        async with session.turn("Refund") if in_turn else contextlib.nullcontext(session) as asker:
            gate = await asker.open_gate("refund", "Refund $40?")
        await session.answer(gate.id, "deny")
        await session.publish(Note())
    await damage(shared_target, *await seqs_where(harness, lambda e: type(e) is hr.GateResolved))
    report = await salvage_session(harness, "chat", "new")
    assert report.closed_gates == [gate.id]
    assert report.closed_turns == report.doubtful_turns == [gate.turn_id] * in_turn
    assert await harness.resumable_turns("new") == []
    with pytest.raises(hr.GateNotOpenError, match="abandoned"):
        await harness.answer("new", gate.id, "approve")


@pytest.mark.parametrize("lost", [[0], [0, 1], [0, 1, 2], [0, 1, 3], [1], [2], [2, 3], [1, 2, 3]])
async def test_a_retry_never_calls_a_tool_that_left_any_trace(connect, tmp_path, lost):
    async def never(order):
        pytest.fail("the tool was called again")

    harness = await connect(tmp_path)
    async with harness.session("chat") as session, session.turn("Refund") as turn:
        await turn.once("refund", refund, 7)
    [started] = await seqs_where(harness, lambda e: type(e) is hr.ToolStarted)
    # Its four records: the arguments, the start, the outcome and the finish.
    await damage(str(tmp_path), *(started - 1 + n for n in lost))
    report = await salvage_session(harness, "chat", "new")
    assert (report.doubtful_turns, report.closed_turns) == ([turn.id], [])
    async with harness.session("new") as session, session.turn(retry_of=turn.id) as retry:
        if lost == [1]:
            assert await retry.once("refund", never, 7) == {"refunded": 7}
        else:
            refusal = hr.IdempotencyCollisionError if 0 in lost else hr.OutcomeUnknownError
            with pytest.raises(refusal):
                await retry.once("refund", never, 7)


@pytest.mark.parametrize("lost", [[0], [0, 1]])
async def test_an_approval_whose_question_is_lost_covers_nothing(connect, tmp_path, lost):
    harness = await connect(tmp_path)
    async with harness.session("chat") as session, session.turn("Refund") as turn:
        gate = await turn.open_gate("refund", "Refund $40?", private={"order": 7})
        await session.answer(gate.id, "approve")
    [prepared] = await seqs_where(harness, lambda r: type(r) is hr.GatePreparedRecord)
    await damage(str(tmp_path), *(prepared + n for n in lost))
    await salvage_session(harness, "chat", "new")
    async with harness.session("new") as session, session.turn(retry_of=turn.id) as retry:
        with pytest.raises(hr.IdempotencyCollisionError):
            await retry.open_gate("refund", "Refund $40?", private={"order": 8})


async def test_a_paused_retry_of_a_doubtful_turn_is_not_resumed(connect, tmp_path):
    harness = await connect(tmp_path)
    async with harness.session("chat") as session:
        async with session.turn("Refund") as turn:
            await turn.once("refund", refund, 7)
        async with session.turn(retry_of=turn.id) as retry:
            await retry.open_gate("more", "Go on?")
    [started] = await seqs_where(harness, lambda e: type(e) is hr.ToolStarted)
    await damage(str(tmp_path), *range(started - 1, started + 3))
    report = await salvage_session(harness, "chat", "new")
    assert (report.doubtful_turns, report.closed_turns) == ([turn.id, retry.id], [retry.id])


async def test_a_turn_that_lost_its_start_and_its_end_is_closed(connect, tmp_path):
    harness = await connect(tmp_path)
    async with harness.session("chat") as session:
        async with session.turn("Hello") as turn:
            await turn.step("Hi")
        await session.publish(Note())
    bounds = await seqs_where(harness, lambda e: type(e) in (hr.TurnStarted, hr.TurnDone))
    await damage(str(tmp_path), *bounds)
    assert (await salvage_session(harness, "chat", "new")).closed_turns == [turn.id]
    [salvaged] = (await harness.transcript("new")).turns
    assert (salvaged.status, salvaged.messages[0].text) == ("interrupted", "Hi")


async def test_the_new_id_must_be_new(memory):
    await add_batches(memory, 1)
    await add_batches(memory, 1, session_id="taken")
    with pytest.raises(ValueError, match="id of its own"):
        await salvage_session(memory, "chat", "chat")
    with pytest.raises(hr.SessionExistsError):
        await salvage_session(memory, "chat", "taken")
    with pytest.raises(hr.SessionNotFoundError):
        await salvage_session(memory, "typo", "new")
