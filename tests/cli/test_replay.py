import asyncio
import json
import os

import pytest

from tests.cli.conftest import Note, cli, objects
from tests.looprig.stores import FENCE, SESSION, GoStore, body, envelope, event


async def replayed(*args):
    result = await cli("replay", *args, "--json")
    assert (result.exit_code, result.stderr) == (0, "")
    return objects(result.stdout)


async def test_each_view_shows_its_own_records(store, gate):
    public = await replayed(store, "chat")
    internal = await replayed(store, "chat", "--view", "internal")
    records = await replayed(store, "chat", "--view", "records")
    assert [item["seq"] for item in records] == list(range(1, len(records) + 1))
    assert all(list(item) == ["seq", "kind", "type", "id", "body"] for item in records)
    assert internal == [item for item in records if item["kind"] == "event"]
    assert public == [item for item in internal if item["body"]["visibility"] == "public"]
    assert [item["body"]["text"] for item in public if item["type"] == "acme.note"] == ["a note"]
    assert "4242-secret" in json.dumps(records)
    assert "4242-secret" not in json.dumps(internal)
    assert len((await cli("replay", store, "chat")).stdout.splitlines()) == len(public)


async def test_from_and_loop_narrow(store, harness):
    async with harness.session("s") as session:
        last = await session.publish(*(Note(text=str(n), loop_id=n) for n in ("a", "b", None)))

    async def texts(*options):
        items = await replayed(store, "s", *options)
        return [item["body"]["text"] for item in items if item["type"] == "acme.note"]

    assert await texts("--loop", "b") == ["b", "None"]
    assert await texts("--from", last) == ["None"]
    assert await texts("--from", last + 1) == []


async def test_a_foreign_body_is_as_stored_and_on_one_line(tmp_path):
    stored = body("SessionIdle", text="a\u2028b\x9b\ud83d", big=2**70)
    pretty = json.dumps(stored, indent=2).replace("\n", "\r\n").replace("\\u2028", "\u2028")
    go = GoStore(tmp_path).write(envelope("event", "id", pretty.encode()))
    assert [item["body"] for item in await replayed(go.target, SESSION)] == [stored]


async def test_damage_comes_after_the_intact_items(tmp_path):
    go = GoStore(tmp_path).write(FENCE, event("Future"), b"{", event())
    result = await cli("replay", go.target, SESSION, "--json")
    assert [(item["seq"], item["type"]) for item in objects(result.stdout)] == [(2, "Future")]
    error = objects(result.stderr)[-1]
    assert (result.exit_code, list(error)) == (1, ["error", "seq", "message"])
    assert (error["error"], error["seq"]) == ("ReplayDecodeError", 3)


@pytest.mark.parametrize("command", [["replay"], ["replay", "--json"], ["show", "--full"]])
async def test_a_closed_pipe_ends_quietly(store, harness, spawn, command):
    async with harness.session("s") as session:
        await session.publish(*(Note(text="x" * 1000) for _ in range(300)))
    reading, writing = os.pipe()
    process = await spawn(*command, store, "s", stdout=writing)
    os.close(writing)
    assert await asyncio.to_thread(os.read, reading, 10)
    os.close(reading)
    assert (await process.stderr.read(), await process.wait()) == (b"", 141)
