"""SIGKILL around every commit and inside every call of a LangGraph agent's turn."""

from harness_replay.integrations.langgraph import run
from tests.integrations.langgraph_shop import Model, noting, shop
from tests.support.kills import check_kills
from tests.support.providers.shop import shop_model


def make_agent(inside):
    async def reply(history):
        inside("model")
        return await shop_model(history)

    graph = shop(Model(reply=reply), noting(inside))

    async def agent(turn):
        await run(graph, turn)

    agent.pauses = True
    return agent


async def test_a_turn_ends_as_if_it_had_not_been_killed(shared_target, tmp_path):
    prompt, once = "search:7 refund:7", {"refund"}
    whole = await check_kills(
        shared_target, tmp_path, make_agent, once=once, prompt=prompt, parallel=2
    )
    assert [call.state for call in whole.turns[0].tool_calls] == ["done"] * 2
