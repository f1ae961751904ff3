"""Turns that version 1 of the format left paused in the middle of their work."""

import pytest
from agents import Agent, handoff
from agents.testing import ScriptedModel, assistant_message

from harness_replay.integrations.openai_agents import run
from harness_replay.operations import import_session
from tests.integrations.shops import OpenAIShop, approve_all, told
from tests.integrations.write_samples import SAMPLES


@pytest.fixture
def target(shared_target):
    return shared_target


async def resumed(harness, name, agent):
    await import_session(harness, SAMPLES / f"openai_agents.v1.{name}.jsonl")
    async with harness.session("chat") as session:
        await approve_all(session)
        result = await run(agent, session=session)
        (turn,) = (await session.transcript()).turns
    assert turn.status == "done"
    return result, turn


async def test_one_cut_off_in_a_tool_goes_on_with_the_agent_that_it_was_handed_to(harness):
    shop = OpenAIShop()
    triage = Agent(name="triage", model=ScriptedModel(), handoffs=[handoff(shop.agent)])
    result, turn = await resumed(harness, "handed", triage)
    assert (result.last_agent, shop.ran) == (shop.agent, [])
    assert [text[:11] for text in told(shop)[1:]] == ["refund 7 ok", "Outcome unk"]
    assert [call.state for call in turn.tool_calls] == ["done", "done", "unknown"]


async def test_one_with_its_answer_stored_asks_no_model(harness):
    shop = OpenAIShop()
    result, turn = await resumed(harness, "answered", shop.agent)
    assert (result.final_output, shop.requests) == ("All done. ", [])
    assert [message.text for message in turn.messages].count("All done. ") == 1


async def test_one_that_waits_inside_an_agent_tool_runs_the_approved_call(harness):
    shop, model = OpenAIShop(), ScriptedModel([[assistant_message("Ok")]])
    desk = Agent(name="desk", model=model, tools=[shop.agent.as_tool("clerk", "")])
    result, _ = await resumed(harness, "inner", desk)
    assert (result.final_output, shop.ran, told(shop)) == ("Ok", ["refund:7"], ["refund 7 ok"])
    assert model.last_call.input[-1]["output"] == "All done. "
