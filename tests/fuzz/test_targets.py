import json
import random

import msgspec
import pytest

from harness_replay.journal.dialect import NativeDialect
from tests.fuzz.mutations import mutate
from tests.fuzz.targets import SEAL, TARGETS

ROUNDS = 150


@pytest.fixture
async def make_target(tmp_path):
    made = []
    yield lambda name: made.append(TARGETS[name](tmp_path)) or made[-1]
    await made[0].closing.aclose()


@pytest.mark.parametrize("name", TARGETS)
async def test_the_first_inputs_are_valid(make_target, name):
    target = make_target(name)
    inputs = await target.setup()
    for data in inputs:
        await target.feed(data)
    assert target.outcomes["read whole"] >= len(inputs) - (name == "relay")


@pytest.mark.parametrize("name", TARGETS)
async def test_only_typed_errors_come_out(make_target, name):
    target, rng = make_target(name), random.Random(name)
    inputs = await target.setup()
    for _ in range(ROUNDS):
        await target.feed(mutate(rng.choice(inputs), rng))
    assert 0 < target.outcomes["read whole"] < ROUNDS
    if name in ("journal", "looprig"):
        assert target.outcomes["ReplayReadError"]
        assert target.outcomes["ReplayDecodeError"]  # So inputs get past the checksums.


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
