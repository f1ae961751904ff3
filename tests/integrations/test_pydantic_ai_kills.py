"""A Pydantic AI turn under a worker that is killed around every commit and inside every call."""

import pytest
from pydantic_ai import Agent, DeferredToolRequests, ModelRetry, TextPart, Tool

import harness_replay as hr
from harness_replay.integrations.pydantic_ai import Journal
from tests.integrations.pydantic_models import call, model_of
from tests.support.kills import check_kills

PAUSES = [str, DeferredToolRequests]


def scripted(inside, who, replies):
    def respond(messages, info):
        n = sum(message.kind == "response" for message in messages)
        inside(f"{who} {n}")
        return [TextPart(f"Step {n}."), *map(call, replies[n])]

    return model_of(respond)


def tool(inside, name, **options):
    async def body():
        inside(name)
        if name == "search":
            raise ModelRetry("Nothing found.")
        return f"{name} ok"

    return Tool(body, name=name, sequential=True, **options)


def function_of(agent, repeatable):
    async def run(turn):
        await agent.run(capabilities=[Journal(turn, repeatable={repeatable})])

    run.pauses = True
    return run


def three_replies(inside):
    agent = Agent(
        scripted(inside, "model", [["lookup", "search"], ["refund"], []]),
        output_type=PAUSES,
        tools=[
            tool(inside, "lookup"),
            tool(inside, "search"),
            tool(inside, "refund", requires_approval=True),
        ],
    )
    return function_of(agent, "lookup")


def delegating(inside):
    credit = tool(inside, "credit", requires_approval=True)
    child = Agent(scripted(inside, "child", [["credit"], []]), output_type=PAUSES, tools=[credit])

    async def delegate():
        async with hr.current_turn().subagent("billing", "Credit the customer") as billing:
            return str((await child.run(capabilities=[Journal(billing)])).output)

    agent = Agent(scripted(inside, "parent", [["delegate"], []]), tools=[delegate])
    return function_of(agent, "delegate")


@pytest.fixture
def target(shared_target):
    return shared_target


async def test_a_turn_ends_as_if_it_had_not_been_killed(target, tmp_path):
    whole = await check_kills(target, tmp_path, three_replies, once={"search", "refund"})
    assert [call.state for call in whole.turns[0].tool_calls] == ["done", "failed", "done"]


async def test_an_approval_in_a_sub_agent_survives_every_kill(tmp_path):
    whole = await check_kills(str(tmp_path / "store"), tmp_path, delegating, once={"credit"})
    assert [message.text for message in whole.messages()][-1] == "Step 1."
