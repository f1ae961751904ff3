from datetime import timedelta

import pytest

import harness_replay as hr
from harness_replay.operations import export_session
from harness_replay.testing import Recording
from tests.support.events import EVENTS, Note


async def refund(order):
    return f"refunded {order}"


@pytest.fixture
async def export(connect, tmp_path):
    """Two leases, with thinking, a sub-agent, a tool, an answered gate and an open one."""
    harness = await connect("memory:")
    async with harness.session("chat") as session, session.turn("Refund order 7") as turn:
        blocks = [hr.ThinkingBlock("Look it up."), hr.TextBlock("Let me check. 🙂")]
        await turn.step(hr.Message("assistant", blocks))
        await turn.open_gate("refund", "Refund $40?", private="4242", deadline=timedelta(hours=1))
    [gate] = await harness.open_gates()
    async with harness.session("chat") as session:
        await session.answer(gate.id, "approve", by="ops")
        async with session.resume() as turn:
            await turn.once("refund", refund, 7)
            async with turn.subagent("mail", "Tell the customer") as mailer:
                await mailer.step("Mail sent.")
            await turn.step("Refunded.", events=[Note(text="booked")])
        await session.open_gate("survey", "Send a survey?")
    await export_session(harness, "chat", tmp_path / "chat.jsonl")
    return tmp_path / "chat.jsonl"


@pytest.fixture
async def recording(export):
    return await Recording.load(export, events=EVENTS)


def seq_of(recording, kind):
    return next(seq for event, seq in recording.deliveries if isinstance(event, kind))
