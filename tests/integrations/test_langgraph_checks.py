"""The seam's check suite, for both ways in which LangChain asks for approval."""

import pytest

from harness_replay.integrations.langgraph import run
from harness_replay.testing.checks import CHECKS
from tests.integrations.langgraph_shop import Model, shop


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(("mode", "wait"), [("batched", False), ("per_call", True)])
async def test_a_promise_holds(check, mode, wait):
    async def once(turn, script):
        agent = shop(Model(reply=script.reply), script.tool, mode=mode)
        await run(agent, turn, gate=script.gate, wait=wait, stream=not wait)

    await check(once)
