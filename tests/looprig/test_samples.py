"""Stores that Go wrote, against what Go's own replayer yields."""

import json

import pytest

import harness_replay as hr
from tests.looprig.stores import SAMPLES, needs_samples, outcome, read

pytestmark = needs_samples

VIEWS = sorted(p for p in SAMPLES.glob("**/expected/*.jsonl") if not p.stem.endswith(".live"))
DAMAGED_SESSION = "01dcd9dc-c926-49ce-acce-8e72b2826a01"
REAL_SESSION = "2c2c853a-1cab-426c-8d56-8e601015fe70"
# The last intact seq, and the error after it.
DAMAGE = {
    "intact": (10, None),
    "missing-blob": (5, hr.BlobUnavailableError),
    "flipped-blob-byte": (5, hr.BlobIntegrityError),
    "pointer-id-mismatch": (5, hr.BlobPointerIDMismatchError),
    "undecodable-body": (6, hr.ReplayDecodeError),
    "unknown-envelope-version": (6, hr.ReplayDecodeError),
    "empty-body": (6, hr.ReplayDecodeError),
    "unknown-event-type": (6, hr.ReplayDecodeError),
    "bad-crc": (6, hr.ReplayReadError),
    "bad-crc-last-frame": (9, hr.ReplayReadError),
    "length-field-oversize": (4, hr.ReplayReadError),
    "length-field-past-eof": (4, hr.ReplayReadError),
    "torn-header": (9, None),
    "torn-tail": (9, None),
    "zero-tail": (10, None),
}


def items_in(path):
    return [json.loads(line) for line in path.read_bytes().split(b"\n") if line]


@pytest.mark.parametrize("path", VIEWS, ids=lambda p: f"{p.parents[1].name}-{p.stem[32:50]}")
async def test_a_view_equals_what_go_yields(path):
    session, view = path.stem.split(".")
    expected, loop = items_in(path), None
    if view.startswith("loop-"):
        view, loop = "public", view.removeprefix("loop-")
        # Go drops gates that have no loop; we keep them, as session-scoped.
        expected += [
            item
            for item in items_in(path.with_name(f"{session}.public.jsonl"))
            if item["type"].startswith("Gate") and "loop_id" not in item["body"]
        ]
        expected.sort(key=lambda item: item["seq"])
    target = f"looprig:{path.parents[1]}"
    async with hr.connect(target) as harness:
        stored = [
            {"seq": r.seq, "kind": r.kind, "type": r.type, "id": r.id, "body": json.loads(r.body)}
            async for r in harness._journals.stored(session, view=view, loop_id=loop)
        ]
    assert stored == expected
    items, error = await read(target, session, view, loop=loop)
    assert error is None
    ids = [(item.id if view == "records" else item.event_id, seq) for item, seq in items]
    assert ids == [(item["id"], item["seq"]) for item in expected]


def test_every_damaged_store_has_a_verdict():
    assert {path.name for path in (SAMPLES / "damaged").iterdir()} == set(DAMAGE)


@pytest.mark.parametrize("view", ["public", "internal", "records"])
@pytest.mark.parametrize("name", DAMAGE)
async def test_a_damaged_store_gives_its_intact_records_and_then_its_fault(name, view):
    intact, error = DAMAGE[name]
    whole = items_in(SAMPLES / "damaged/intact/expected" / f"{DAMAGED_SESSION}.{view}.jsonl")
    assert await outcome(f"looprig:{SAMPLES}/damaged/{name}", DAMAGED_SESSION, view) == (
        [item["seq"] for item in whole if item["seq"] <= intact],
        error and (error, intact + 1),
    )


async def test_the_real_run_folds_to_its_conversation():
    items, _ = await read(f"looprig:{SAMPLES}/real-run", REAL_SESSION, "public")
    transcript = hr.Transcript(items)
    statuses = [turn.status for turn in transcript.turns]
    assert statuses == [*["done"] * 4, "failed", "interrupted", "done", "running"]
    assert [message.text for message in transcript.turns[0].messages] == [
        "What can I cook?",
        "Checking the pantry.",
        "",
        "Lentil soup it is 🍲",
    ]
    calls = [(call.name, call.status) for turn in transcript.turns for call in turn.tool_calls]
    assert calls[-2:] == [("StartAgent", "done"), ("WriteFile", "failed")]
    (gate,) = transcript.open_gates.values()
    assert gate.actions == ("Approve", "Approve always for this workspace", "Deny")
    async with hr.connect(f"looprig:{SAMPLES}/real-run") as harness:
        assert await harness.open_gates() == [gate]
