"""A kill at any moment of a turn."""

import harness_replay as hr
from tests.support.kills import check_kills

REPLIES = [["lookup", "search"], ["refund"], []]


def plain_loop(inside):
    async def tool(name):
        inside(name)
        return f"{name} ok"

    async def agent(turn):
        async def model(history):
            n = sum(message.role == "assistant" for message in history)
            turn.delta("Step ")
            inside(f"model {n}")
            turn.delta(f"{n}.")
            calls = [hr.ToolCallBlock(name, name, {}) for name in REPLIES[n]]
            return hr.Message("assistant", [hr.TextBlock(f"Step {n}."), *calls])

        for n in range(len(REPLIES)):
            reply = await turn.model(f"reply-{n}", model, await turn.history())
            for call in reply.blocks[1:]:
                if call.name == "refund":
                    assert (await turn.ask("ask", "Refund?", tool_call_id=call.id)).approved
                run = turn.repeatable if call.name == "lookup" else turn.once
                result = await run(
                    call.id, tool, call.name, tool_name=call.name, tool_call_id=call.id
                )
                await turn.step(hr.Message.tool_result(call.id, result), key=f"result-{call.id}")

    return agent


def delegating_loop(inside):
    async def credit():
        inside("credit")
        return "credited"

    async def agent(turn):
        async def delegate():
            async with turn.subagent("billing", "Credit the customer") as billing:
                await billing.step("Asking.", key="asking")
                assert (await billing.ask("ask", "Credit?")).approved
                return await billing.once("credit", credit)

        await turn.step(await turn.repeatable("delegate", delegate), key="reply")

    return agent


async def test_a_plain_loop_ends_as_if_it_had_not_been_killed(shared_target, tmp_path):
    whole = await check_kills(shared_target, tmp_path, plain_loop, once={"search", "refund"})
    assert [call.state for call in whole.turns[0].tool_calls] == ["done"] * 3


async def test_an_approval_in_a_sub_agent_of_a_tool_survives_every_kill(tmp_path):
    whole = await check_kills(str(tmp_path / "store"), tmp_path, delegating_loop, once={"credit"})
    assert whole.messages()[-1].text == "credited"
