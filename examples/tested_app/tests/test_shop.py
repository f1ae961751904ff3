from pathlib import Path

import pytest
import shop

import harness_replay as hr
from harness_replay.testing import Recording, check_consumer


@pytest.fixture
def harness_replay_options():
    return {"events": shop.EVENTS}


@pytest.fixture
async def recording():
    return await Recording.load(Path(__file__).with_name("refund.jsonl"), events=shop.EVENTS)


def first_seq(recording, kind):
    return next(seq for event, seq in recording.deliveries if isinstance(event, kind))


async def test_a_denied_refund_does_not_run(harness_replay_session):
    await shop.converse(harness_replay_session, 9, "deny")

    [turn] = (await harness_replay_session.transcript()).turns
    assert turn.tool_calls == []
    assert turn.messages[-1].text == "I left the order as it is."


async def test_the_refund_waits_for_its_approval(recording):
    asked = first_seq(recording, hr.GateOpened)

    assert [gate.title for gate in recording.open_gates(asked)] == ["Refund order 7?"]
    assert recording.transcript(asked).turns[0].tool_calls == []
    assert [call.status for call in recording.transcript().turns[0].tool_calls] == ["done"]


async def test_the_view_can_answer_a_live_session(recording, harness_replay_harness):
    view = shop.ChatView()
    async with recording.play(harness_replay_harness) as playback:
        stream = hr.Adapter.new(playback.session).subscribe()
        await playback.advance(first_seq(recording, hr.GateOpened))
        [gate] = await harness_replay_harness.open_gates()
        await harness_replay_harness.answer(gate.session_id, gate.id, "approve")
        await playback.advance()
    await view.consume(stream)

    assert "(refund of order 7 booked)" in view.lines
    assert view.questions == {}


async def test_the_view_survives_a_fault_at_every_seq(recording):
    await check_consumer(recording, shop.ChatView)
