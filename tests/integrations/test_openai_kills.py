"""SIGKILL around every commit and inside every call of an OpenAI agent's turn."""

import pytest
from agents.extensions.handoff_filters import remove_all_tools

from harness_replay.integrations.openai_agents import run
from tests.integrations import openai_desks as desks
from tests.support.kills import check_kills


def pausing(agent, **options):
    async def reply(turn):
        await run(agent, session=turn, **options)

    reply.pauses = True
    return reply


def streamed_shop(inside):
    agent = desks.shop(inside)
    return pausing(agent, repeatable={"search"})


def filtered_handoff(inside):
    agent = desks.triage(inside, to=desks.cashier(inside), input_filter=remove_all_tools)
    return pausing(agent, stream=False, repeatable={"note"})


def agent_as_a_tool(inside):
    agent = desks.desk(inside, clerk=desks.cashier(inside))
    return pausing(agent, repeatable={"clerk"})


async def test_a_turn_ends_as_if_it_had_not_been_killed(shared_target, tmp_path):
    whole = await check_kills(shared_target, tmp_path, streamed_shop, once={"lookup", "refund"})
    assert [call.state for call in whole.turns[0].tool_calls] == ["done"] * 3


@pytest.mark.parametrize("make_agent", [filtered_handoff, agent_as_a_tool])
async def test_so_does_a_turn_of_several_agents(tmp_path, make_agent):
    target = str(tmp_path / "store")
    whole = await check_kills(target, tmp_path, make_agent, once={"refund"})
    assert "refund 7 10" in whole.messages()[-1].text
