import asyncio
import io
import json
from datetime import timedelta
from pathlib import Path

import pytest

import harness_replay as hr
from harness_replay.operations import delete_session, import_session, prune_sessions
from tests.operations import helpers
from tests.operations.helpers import AWKWARD_TEXT, CARD, add_batches, converse, exported, ids_in
from tests.support.events import Note, collect, records

# Written by release 0.1.0. Never change it: every later release must import it.
SAMPLE_PATH = Path(__file__).with_name("export-format-1.jsonl")
SAMPLE = SAMPLE_PATH.read_bytes()
LINES = SAMPLE.splitlines()


def line_of(marker):
    return next(number for number, line in enumerate(LINES, 1) if marker in line)


NOTE = line_of(b'"test.note"')


def edited(number, old, new):
    assert old in LINES[number - 1]
    return b"\n".join([*LINES[: number - 1], LINES[number - 1].replace(old, new), *LINES[number:]])


def respelled(**options):
    return "\n".join(json.dumps(json.loads(line), **options) for line in LINES).encode()


async def finish_the_paused_turn(harness, session_id):
    [gate] = await harness.open_gates(session_id)
    assert (gate.session_id, gate.title) == (session_id, "Refund $40?")
    await harness.answer(session_id, gate.id, "approve")
    async with harness.session(session_id) as session, session.resume() as turn:
        assert turn.private == {"refund": {"card": CARD}}
        assert turn.gates["refund"].session_id == session_id
    transcript = await harness.transcript(session_id)
    assert [turn.status for turn in transcript.turns] == ["done", "done"]
    assert transcript.turns[0].messages[1].text == AWKWARD_TEXT


async def test_format_1_imports_and_the_session_goes_on(harness):
    assert await import_session(harness, SAMPLE_PATH) == "chat"
    assert await exported(harness) == SAMPLE
    await finish_the_paused_turn(harness, "chat")


async def test_a_round_trip_keeps_blobs_batches_and_idempotence(memory, harness):
    await converse(memory)
    await import_session(harness, io.BytesIO(await exported(memory)))
    assert await records(harness, "chat") == await records(memory, "chat")
    assert await exported(harness) == await exported(memory)
    event, seq = next(d for d in await collect(memory.history("chat")) if type(d.event) is Note)
    async with harness.session("chat") as session:
        assert await session.publish(event) == seq


async def test_a_new_id_reaches_every_event_and_gate(harness):
    name = 'Ünï "x"/../' + "long" * 50
    assert await import_session(harness, SAMPLE_PATH, session_id=name) == name
    assert b'"chat"' not in await exported(harness, name)
    assert await ids_in(harness) == [name]
    await finish_the_paused_turn(harness, name)


SAVED = {
    "CRLF": SAMPLE.replace(b"\n", b"\r\n"),
    "CR": SAMPLE.replace(b"\n", b"\r"),
    "BOM": b"\xef\xbb\xbf" + SAMPLE,
    "blank lines": b"\n \t\n" + SAMPLE.replace(b"\n", b"\n\n") + b"\n\n",
    "no final newline": SAMPLE.rstrip(),
    "padded lines": SAMPLE.replace(b"\n", b" \t\n  "),
    "sorted keys and escapes": respelled(sort_keys=True),
    "spaces": respelled(separators=(" ,\t", " : "), ensure_ascii=False),
    "needless escapes": SAMPLE.replace(b"$", b"\\u0024"),
}


@pytest.mark.parametrize("name", SAVED)
async def test_a_file_is_taken_as_editors_save_it(connect, memory, tmp_path, name):
    await import_session(memory, SAMPLE_PATH)
    harness = await connect(tmp_path)
    await import_session(harness, io.BytesIO(SAVED[name]))
    assert await records(harness, "chat") == await records(memory, "chat")
    assert await helpers.batch_ends(harness) == await helpers.batch_ends(memory)
    await finish_the_paused_turn(harness, "chat")


FAULTS = {
    "empty": (b"\n\n", 1, "empty"),
    "no header": (b"\n".join(LINES[1:]), 1, "not the header"),
    "not JSON": (b"hello", 1, "not the header"),
    "a journal": (edited(1, b"-export", b""), 1, "not the header"),
    "later version": (edited(1, b'"version":1', b'"version":2'), 1, "upgrade"),
    "version as text": (edited(1, b'"version":1', b'"version":"1"'), 1, "no plain integer"),
    "bad session id": (edited(1, b'"chat"', b'".."'), 1, "session id"),
    "edited session id": (edited(1, b'"chat"', b'"other"'), 4, "new id"),
    "UTF-16": (SAMPLE.decode().encode("utf-16"), 1, "UTF-8"),
    "Latin-1": (edited(NOTE, b'"text":"a"', b'"text":"\xe9"'), NOTE, "UTF-8"),
    "pretty-printed": (respelled(indent=2), 1, "one line"),
    "lost line": (b"\n".join(LINES[:4] + LINES[5:]), 5, "4 is due"),
    "repeated line": (b"\n".join(LINES[:5] + LINES[4:]), 6, "5 is due"),
    "lost last record": (b"\n".join(LINES[:-2] + LINES[-1:]), len(LINES) - 1, "counts"),
    "two exports": (SAMPLE + SAMPLE, len(LINES) + 1, "one session"),
    "merge conflict": (edited(3, b'{"seq"', b'<<<<<<< HEAD\n{"seq"'), 3, "JSON"),
    "after blank lines": (edited(3, b'{"seq"', b"\r\n\n[]\n"), 5, "object"),
    "half a batch": (edited(len(LINES) - 1, b',"end":true', b""), len(LINES), "batch"),
    "pointer": (edited(NOTE, b'"kind":"event"', b'"kind":"blob"'), NOTE, "kind"),
    "no body": (edited(NOTE, b'"body"', b'"other"'), NOTE, "needs"),
    "two ids": (edited(NOTE, b'"event_id":"', b'"event_id":"x'), NOTE, "its body's"),
    "wrong field type": (edited(NOTE, b'"text":"a"', b'"text":1'), NOTE, r"\$\.text"),
    "no time zone": (edited(NOTE, b'Z"', b'"'), NOTE, "created_at"),
    "unregistered type": (edited(NOTE, b"test.note", b"test.other"), NOTE, "not registered"),
    "ephemeral type": (edited(NOTE, b"test.note", b"test.ping"), NOTE, "ephemeral"),
    "lone surrogate": (edited(NOTE, b'"text":"a"', b'"unread":"\\ud800"'), NOTE, "JSON"),
    "NaN": (edited(NOTE, b"null]", b"NaN]"), NOTE, "JSON"),
    "infinite": (edited(NOTE, b'"text":"a"', b'"unread":1e999'), NOTE, "range"),
    "deep": (edited(NOTE, b"[null]", b"[" * 99 + b"]" * 99), NOTE, "nests"),
    "very deep": (edited(NOTE, b"[null]", b"[" * 10**5 + b"]" * 10**5), NOTE, "nests"),
}


@pytest.mark.parametrize("name", FAULTS)
async def test_a_fault_is_refused_by_its_line(memory, name):
    data, line, problem = FAULTS[name]
    with pytest.raises(hr.InvalidExportError, match=f"^line {line}: .*{problem}") as caught:
        await import_session(memory, io.BytesIO(data))
    assert caught.value.line == line
    assert await ids_in(memory) == []


async def test_no_shortened_export_is_taken_for_whole(memory):
    ends = [n + 1 for n, byte in enumerate(SAMPLE[:-1]) if byte == ord("\n")]
    for length in {*ends, *range(0, len(SAMPLE) - 1, 53), *range(ends[-1], len(SAMPLE) - 1)}:
        with pytest.raises(hr.InvalidExportError):
            await import_session(memory, io.BytesIO(SAMPLE[:length]))


async def test_only_an_applications_types_may_be_unknown(connect):
    harness = await connect("memory:", events=[], unknown="keep")
    with pytest.raises(hr.InvalidExportError, match="line 4: 'TurnStartd'"):
        await import_session(harness, io.BytesIO(edited(4, b"TurnStarted", b"TurnStartd")))
    await import_session(harness, SAMPLE_PATH)
    assert await exported(harness) == SAMPLE


async def test_the_record_limit_counts_a_record_as_it_was_stored(connect, memory):
    async with memory.session("chat") as session:
        await session.publish(Note(text="é" * 1000))
    lines = [json.loads(line) for line in (await exported(memory)).splitlines()]
    size = len(json.dumps(lines[2]["body"], separators=(",", ":"), ensure_ascii=False).encode())
    escaped = "\n".join(map(json.dumps, lines)).encode()
    await import_session(await connect("memory:", record_bytes=size), io.BytesIO(escaped))
    small = await connect("memory:", record_bytes=size - 1)
    with pytest.raises(hr.InvalidExportError, match=r"line 3: .*record_bytes"):
        await import_session(small, io.BytesIO(escaped))
    with pytest.raises(hr.InvalidExportError, match="line 2: it is longer"):
        await import_session(small, io.BytesIO(LINES[0] + b"\n" + b"x" * 10**6))


@pytest.mark.parametrize("chars", [0, 300_000])
async def test_an_id_is_refused_the_second_time_near_or_far(harness, memory, chars):
    await add_batches(memory, 4, chars=chars)
    lines = (await exported(memory)).splitlines()
    first, last = (json.loads(lines[n])["id"].encode() for n in (2, -2))
    with pytest.raises(hr.InvalidExportError, match="line 14: an earlier record"):
        await import_session(harness, io.BytesIO(b"\n".join(lines).replace(last, first)))
    assert await ids_in(harness) == []


async def test_a_late_fault_leaves_nothing_behind(shared_target, connect, memory):
    await converse(memory, blob_chars=2_000_000)
    data, harness = await exported(memory), await connect(shared_target)
    with pytest.raises(hr.InvalidExportError, match="cut short"):
        await import_session(harness, io.BytesIO(data[:-5]))
    assert await ids_in(harness) == []
    assert not await helpers.holds(shared_target, "Hello")
    assert not await helpers.holds(shared_target, "xxxx")
    await import_session(harness, io.BytesIO(data))
    assert await helpers.holds(shared_target, "xxxx")


async def test_an_id_that_is_taken_or_retired_is_refused(harness):
    await add_batches(harness, 1)
    before = await exported(harness)
    with pytest.raises(hr.SessionExistsError):
        await import_session(harness, SAMPLE_PATH)
    assert await exported(harness) == before
    await delete_session(harness, "chat")
    with pytest.raises(hr.SessionDeletedError):
        await import_session(harness, SAMPLE_PATH)


@pytest.mark.parametrize("old", [b'"format"', b'"epoch"'])
async def test_a_damaged_session_is_never_replaced(connect, tmp_path, old):
    harness = await connect(tmp_path)
    await add_batches(harness, 0)
    journal = tmp_path / "sessions/chat.jsonl"
    journal.write_bytes(damaged := journal.read_bytes().replace(old, old.upper()))
    with pytest.raises(hr.SessionExistsError):
        await import_session(harness, SAMPLE_PATH)
    assert journal.read_bytes() == damaged


async def test_a_writer_that_starts_meanwhile_wins(harness):
    class Slow(io.BytesIO):
        def read1(self, size):
            if not (data := super().read1(size)) and not opened:
                opened.append(asyncio.run_coroutine_threadsafe(open_session(), loop).result())
            return data

    async def open_session():
        return await harness.session("chat")

    loop, opened = asyncio.get_running_loop(), []
    with pytest.raises(hr.SessionExistsError):
        await import_session(harness, Slow(SAMPLE))
    assert await opened[0].publish(Note()) == 2


async def test_of_racing_imports_one_wins(harness):
    imports = [import_session(harness, SAMPLE_PATH) for _ in range(6)]
    results = await asyncio.gather(*imports, return_exceptions=True)
    assert sorted(type(r).__name__ for r in results) == ["SessionExistsError"] * 5 + ["str"]
    assert await exported(harness) == SAMPLE


async def test_a_watcher_that_came_first_gets_the_import(target, connect):
    harness = await connect(target, poll_seconds=0.02)
    async with harness.watch("chat") as stream:
        await import_session(harness, SAMPLE_PATH)
        expected = await collect(harness.history("chat"))
        assert [await anext(stream) for _ in expected] == expected


async def test_a_cancelled_import_is_whole_or_absent(harness):
    names = []

    def attempt():
        names.append(f"s{len(names)}")
        return import_session(harness, SAMPLE_PATH, session_id=names[-1])

    async for _ in helpers.cancelled_at_each_step(attempt):
        assert await harness.store.tip(names[-1]) in (0, len(LINES) - 2)
    assert len(names) > 3


async def test_a_killed_import_is_unseen_and_then_freed(shared_target, connect, memory, tmp_path):
    await add_batches(memory, 10, chars=100_000)
    (path := tmp_path / "export").write_bytes(await exported(memory))
    await helpers.run_until_killed("import", shared_target, path, 0.5)
    harness = await connect(shared_target)
    assert await ids_in(harness) == []
    assert await helpers.holds(shared_target, "xxxx")
    if shared_target.startswith("postgresql"):
        await helpers.query(
            shared_target, "UPDATE sessions SET renewed_at = '2000-01-01', lease = '0'"
        )
    await prune_sessions(harness, older_than=timedelta(days=1))
    assert not await helpers.holds(shared_target, "xxxx")
    await import_session(harness, path)
    assert await exported(harness) == path.read_bytes()


async def test_a_missing_file_and_a_read_only_store_are_typed_errors(connect, memory, tmp_path):
    with pytest.raises(hr.StoreError, match=r"absent.*cannot be read"):
        await import_session(memory, tmp_path / "absent")
    with pytest.raises(hr.ReadOnlyError):
        await import_session(await connect(tmp_path, read_only=True), SAMPLE_PATH)
