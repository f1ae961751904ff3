"""files-v1 was written by the first release. Never regenerate it: add a store for a new version."""

import shutil
from pathlib import Path

import msgspec
import pytest

import harness_replay as hr
from tests.support.events import Note, history, records, texts, types

SESSION = "Chat/1"


@pytest.fixture(params=["with its caches", "without"])
def root(request, tmp_path):
    root = shutil.copytree(Path(__file__).with_name("files-v1"), tmp_path / "store")
    if request.param == "without":
        shutil.rmtree(root / "cache")
    return root


@pytest.fixture
async def harness(root, connect):
    return await connect(root)


def holds(decoded, stored):
    """A later release may add fields, and may lose none."""
    if isinstance(stored, dict):
        return all(key in decoded and holds(decoded[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(decoded) == len(stored) and all(map(holds, decoded, stored))
    return decoded == stored


async def test_every_stored_field_is_read(root, harness):
    lines = (root / "sessions" / "%43hat%2f1.jsonl").read_bytes().splitlines()[1:]
    for line, (record, seq) in zip(lines, await records(harness, SESSION), strict=True):
        stored = msgspec.json.decode(line)
        if stored["kind"] == "blob":
            blob = root / "blobs" / "%43hat%2f1" / stored["body"]["sha256"]
            stored |= msgspec.json.decode(blob.read_bytes())
        decoded = msgspec.json.decode(msgspec.json.encode(getattr(record, "event", record)))
        assert (seq, record.id) == (stored["seq"], stored["id"])
        assert holds(decoded, stored["body"]), seq


async def test_it_means_what_it_meant(harness):
    listed = [(info.id, info.state) for info in await harness.sessions()]
    assert listed == [(SESSION, "waiting"), ("é" * 100, "idle")]
    assert texts((await history(harness, SESSION))[1:3]) == ["é\0😀", "x" * 2000]
    transcript = await harness.transcript(SESSION)
    statuses = [turn.status for turn in transcript.turns[1:]]
    assert statuses == ["done", "failed", "interrupted", "paused", "done"]
    with pytest.raises(hr.SessionDeletedError):
        await harness.session("gone")


async def test_its_ids_and_keys_still_hold(harness):
    async def never(order):
        raise AssertionError("the stored outcome was not found")

    (gate,) = await harness.open_gates()
    await harness.answer(SESSION, gate.id, "approve")
    session = await harness.session(SESSION)
    tip = session.last_seq
    assert await session.publish(Note(event_id="known", text="é\0😀")) == 3
    with pytest.raises(hr.TurnExistsError):
        await session.turn("again", turn_id="done").__aenter__()
    async with session.resume() as turn:
        assert await turn.step("Checking.", key="intro") < tip
        assert await turn.once("look", never, 7) == {"order": 7, "paid": 40}
        async with turn.subagent("clerk", "Find it") as child:
            assert await child.step("Found.", key="found") < tip
        assert (await turn.ask("first", "Sure?")).by == "ops"
        assert (await turn.ask("refund", gate.title, private={"card": "4242"})).action == "approve"
    assert set(types(await history(harness, SESSION, tip))) == {"TurnResumed", "TurnDone"}
