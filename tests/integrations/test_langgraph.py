"""The LangGraph example. It is killed in test_kills.py and served in test_views.py."""

import pytest

import harness_replay as hr
from tests.integrations.shops import approve_all, told


@pytest.fixture
def framework():
    return "langgraph"


async def test_tokens_messages_and_the_gate_come_in_order(shop, session):
    live = session.subscribe()
    await shop.run(session, "refund:7")
    await approve_all(session)
    await shop.run(session)
    await session.aclose()
    seen = [e.text if isinstance(e, hr.TokenDelta) else e.type async for e, _ in live]
    assert seen == [
        *("TurnStarted", "Let ", "me ", "check. ", "StepDone", "GateOpened", "TurnPaused"),
        *("GateResolved", "TurnResumed", "ToolStarted", "ToolFinished", "StepDone"),
        *("All ", "done. ", "StepDone", "TurnDone"),
    ]


async def test_parallel_and_repeated_calls_each_need_an_answer(shop, session):
    await shop.run(session, "refund:1 refund:2 / refund:1")
    gates = {gate.body: gate.id for gate in session.open_gates}
    await session.answer(gates['{"order": 2}'], "deny")
    assert (await shop.run(session), shop.ran) == (None, [])
    await approve_all(session)
    assert (await shop.run(session), shop.ran) == (None, ["refund:1"])
    await approve_all(session)
    assert await shop.run(session) == "All done. "
    assert told(shop) == ["refund 1 ok", "Not run: the call was not approved.", "refund 1 ok"]
    calls = (await session.transcript()).turns[0].tool_calls
    assert [call.status for call in calls] == ["done", "failed", "done"]


async def test_a_turn_that_was_abandoned_leaves_a_history_that_models_accept(shop, session):
    await shop.run(session, "refund:1 refund:2")
    assert await shop.run(session, "hello", abandon=True) == "Hello there. "
    assert (shop.ran, len(told(shop))) == ([], 2)
