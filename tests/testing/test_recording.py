import pytest

import harness_replay as hr
from harness_replay.operations import import_session
from harness_replay.testing import Recording
from tests.support.events import EVENTS, collect
from tests.testing.conftest import seq_of


async def test_it_agrees_with_a_store_at_every_seq(recording, export, harness):
    await import_session(harness, export)
    assert list(recording.deliveries) == await collect(harness.history("chat"))
    assert recording.last_seq == await harness.store.tip("chat")
    for seq in range(recording.last_seq + 1):
        stored = await harness.transcript("chat", at_seq=seq)
        assert recording.transcript(seq).turns == stored.turns
        assert recording.open_gates(seq) == list(stored.open_gates.values())
    assert (await Recording.capture(harness, "chat")).deliveries == recording.deliveries


def test_gates_open_and_close_at_their_seqs(recording):
    opened, closed = seq_of(recording, hr.GateOpened), seq_of(recording, hr.GateResolved)
    seqs = (opened - 1, opened, closed - 1, closed, None)
    keys = [[gate.key for gate in recording.open_gates(seq)] for seq in seqs]
    assert keys == [[], ["refund"], ["refund"], [], ["survey"]]


def test_a_seq_outside_it_is_refused(recording):
    with pytest.raises(ValueError, match=f"ends at seq {recording.last_seq}"):
        recording.transcript(recording.last_seq + 1)
    with pytest.raises(ValueError, match="at_seq"):
        recording.open_gates(-1)


async def test_it_can_be_renamed_and_read_from_an_open_file(export):
    with export.open("rb") as file:
        recording = await Recording.load(file, events=EVENTS, session_id="other")
    assert {event.session_id for event, _ in recording.deliveries} == {"other"}
    assert recording.open_gates()[0].session_id == recording.session_id == "other"


async def test_bad_sources_get_typed_errors(export, connect):
    with pytest.raises(hr.InvalidExportError, match=r"test\.note"):
        await Recording.load(export)
    with pytest.raises(hr.StoreError, match="cannot be read"):
        await Recording.load(export.with_name("absent"))
    with pytest.raises(hr.SessionNotFoundError):
        await Recording.capture(await connect("memory:"), "absent")


async def test_it_is_loaded_under_the_given_limits(export):
    with pytest.raises(hr.InvalidExportError, match="record_bytes"):
        await Recording.load(export, events=EVENTS, limits=hr.Limits(record_bytes=200))


async def test_a_target_is_no_harness(recording):
    with pytest.raises(TypeError, match="connect"):
        await Recording.capture("memory:", "chat")
    with pytest.raises(TypeError, match="connect"):
        recording.play("memory:")
