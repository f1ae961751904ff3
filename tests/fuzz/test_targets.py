import json
import random

import msgspec
import pytest

from harness_replay.journal.dialect import NativeDialect
from tests.fuzz.catalog import TARGETS, load
from tests.fuzz.mutations import mutate
from tests.fuzz.targets import SEAL

ROUNDS = 150
# Each of their inputs runs an app or a framework.
FEWER_ROUNDS = {name: 40 for name in TARGETS if name in ("chat", "ag-ui") or "notes" in name}


@pytest.fixture
async def make_target(tmp_path):
    made = []
    yield lambda name: made.append(load(name)(tmp_path)) or made[-1]
    await made[0].closing.aclose()


@pytest.mark.parametrize("name", TARGETS)
async def test_the_first_inputs_are_valid(make_target, name):
    target = make_target(name)
    inputs = await target.setup()
    for data in inputs:
        await target.feed(data)
    assert target.outcomes["read whole"] >= len(inputs) - (name == "relay")
    assert target.outcomes["went on"] == len(inputs) * name.endswith("notes")


@pytest.mark.parametrize("name", TARGETS)
async def test_only_typed_errors_come_out(make_target, name):
    target, rng = make_target(name), random.Random(name)
    inputs, rounds = await target.setup(), FEWER_ROUNDS.get(name, ROUNDS)
    for _ in range(rounds):
        await target.feed(mutate(rng.choice(inputs), rng))
    assert 0 < target.outcomes["read whole"] < rounds
    if name in ("journal", "looprig"):
        assert target.outcomes["ReplayReadError"]
        assert target.outcomes["ReplayDecodeError"]  # So inputs get past the checksums.


async def test_queries_on_postgresql(make_target, postgres_url):
    target, rng = make_target("queries"), random.Random(0)
    inputs = await target.setup(postgres_url)
    for _ in range(ROUNDS):
        await target.feed(mutate(rng.choice(inputs), rng))
    assert 0 < target.outcomes["read whole"] < ROUNDS


async def test_a_bug_inside_a_typed_error_is_noticed(make_target, monkeypatch):
    target = make_target("journal")
    offloaded = (await target.setup())[-1]
    assert offloaded[0] & SEAL
    monkeypatch.setattr(NativeDialect, "pointer", lambda *args: {}["missing"])
    with pytest.raises(Exception, match="KeyError"):
        await target.feed(offloaded)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("import", b'"arguments":', b'"redacted":'),
        ("import", b'"result":', b'"redacted":'),
        ("import", b'"data":{"key":"lookup","result":{"order":7},"error":null}', b'"data":"gone"'),
        ("journal", b'"step_id":', b'"step\xffid":'),
    ],
)
async def test_inputs_that_once_let_another_error_out(make_target, name, old, new):
    target = make_target(name)
    whole = (await target.setup())[-1]
    assert old in whole
    await target.feed(whole.replace(old, new))


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("openai-agents-notes", b"$schemaVersion", rb"\""),
        ("pydantic-ai-notes", rb"{\"parts\":", rb"{\"parts\":" + b"[" * 3000),
        ("sdk-notes", b'"choices":', b'"gone":'),
        ("sdk-notes", b'"call_id":', b'"gone":'),
        ("sdk-notes", b'"name":', b'"gone":'),
        ("langgraph-notes", b'"map":[', b'"map":null,"gone":['),
        ("langgraph-notes", b'{"at":1', b'{"at":991'),
        ("langgraph-notes", b'"messages":[', b'"messages":[7,'),
    ],
    ids=lambda value: value[:20],
)
async def test_a_note_of_the_wrong_shape_gets_a_typed_error(make_target, name, old, new):
    target = make_target(name)
    for data in await target.setup():
        await target.feed(data.replace(old, new))
    assert target.outcomes["ReplayDecodeError"]


def _with_wrong_types(value, depth=2):
    yield from (wrong for wrong in (None, "text", [[]]) if type(wrong) is not type(value))
    for name in value if isinstance(value, dict) and depth else ():
        yield from (value | {name: inner} for inner in _with_wrong_types(value[name], depth - 1))


async def test_notes_whose_fields_have_the_wrong_type(make_target):
    """An export can be edited by hand, and nothing checks a note's data on its way in."""
    target = make_target("recorded")
    whole = (await target.setup())[2]
    lines, seen = whole[1:].splitlines(), set()
    for place, line in enumerate(lines):
        body = (record := json.loads(line)).get("body", {})
        if "topic" not in body or (kind := (body["topic"], *body["data"])) in seen:
            continue
        seen.add(kind)
        for data in _with_wrong_types(body["data"]):
            edited = msgspec.json.encode(record | {"body": body | {"data": data}})
            await target.feed(whole[:1] + b"\n".join([*lines[:place], edited, *lines[place + 1 :]]))
    assert len(seen) >= 6
    assert target.outcomes["read whole"] > 50
