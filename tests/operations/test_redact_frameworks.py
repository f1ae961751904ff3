"""Frameworks' own notes are still of use to them after a redaction."""

import json
from functools import partial

import pytest
from agents import Agent as OpenAIAgent
from agents import function_tool
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from pydantic_ai import Agent, DeferredToolRequests, TextPart, Tool, ToolCallPart

from harness_replay.integrations import openai_agents, pydantic_ai
from harness_replay.operations import fork_session, import_session, redact_session
from tests.integrations.pydantic_models import model_of
from tests.integrations.sdk_loops import LOOPS
from tests.integrations.shops import SHOPS, approve_all, told
from tests.integrations.write_samples import SAMPLES
from tests.operations.helpers import exported
from tests.support.providers import Provider, shop_model
from tests.testing.agents import converse

SECRET = 'sk"},é-Zq1234'
ARGUMENTS = {"key": f"is {SECRET}"}
# Two replies call a tool that needs approval, each beside one that does not.
CALLS = [[(name, f"{name}_{n}") for name in ("check", "save")] for n in range(2)]


def pydantic_run(check, save):
    def respond(messages, info):
        n = sum(message.kind == "response" for message in messages)
        calls = CALLS[n] if n < len(CALLS) else []
        return [TextPart("Done."), *(ToolCallPart(name, ARGUMENTS, id_) for name, id_ in calls)]

    tools = [Tool(check), Tool(save, requires_approval=True)]
    agent = Agent(model_of(respond), output_type=[str, DeferredToolRequests], tools=tools)
    return lambda session, prompt: agent.run(prompt, capabilities=[pydantic_ai.Journal(session)])


def openai_agent(check, save):
    async def respond(call):
        n = sum(item.get("type") == "function_call" for item in call.input) // 2
        calls = CALLS[n] if n < len(CALLS) else []
        made = [function_call(name, json.dumps(ARGUMENTS), call_id=id_) for name, id_ in calls]
        return made or [assistant_message("Done.")]

    model = ScriptedModel([ModelStep(responder=respond)] * 3)
    tools = [function_tool(check), function_tool(save, needs_approval=True)]
    return OpenAIAgent(name="keeper", model=model, tools=tools)


def openai_run(check, save):
    agent = openai_agent(check, save)
    return lambda session, prompt: openai_agents.run(agent, prompt, session=session)


def delegated_run(check, save):
    async def respond(call):
        if any(item.get("type") == "function_call" for item in call.input):
            return [assistant_message("Done.")]
        return [function_call("keeper", json.dumps({"input": SECRET}), call_id="outer")]

    tool = openai_agent(check, save).as_tool("keeper", "Keeps keys.")
    model = ScriptedModel([ModelStep(responder=respond)] * 2)
    agent = OpenAIAgent(name="boss", model=model, tools=[tool])
    return lambda session, prompt: openai_agents.run(agent, prompt, session=session)


@pytest.mark.parametrize("make_run", [pydantic_run, openai_run, delegated_run])
async def test_a_turn_resumes_when_its_calls_held_the_text(memory, make_run):
    ran = []

    async def check(key: str) -> str:
        ran.append(("check", key))
        return key

    async def save(key: str) -> str:
        ran.append(("save", key))
        return key

    run = make_run(check, save)
    async with memory.session("chat") as session:
        await run(session, SECRET)
        await approve_all(session)
        await run(session, None)
    assert (await redact_session(memory, "chat", SECRET)).kept == []
    assert b"Zq1234" not in await exported(memory)
    ran.clear()
    async with memory.session("chat") as session:
        await approve_all(session)
        await run(session, None)
    assert ran == [("save", "is [redacted]")]
    turn = (await memory.transcript("chat")).turns[0]
    assert {turn.status, *(call.state for call in turn.tool_calls)} == {"done"}


@pytest.mark.parametrize("framework", SHOPS)
async def test_what_the_release_stored_is_forked_and_redacted(memory, framework):
    await import_session(memory, SAMPLES / f"{framework}.v1.jsonl")
    async with memory.session("chat") as session:
        await approve_all(session)
    await fork_session(memory, "chat", "fork")
    await redact_session(memory, "fork", "2 ok")
    assert b"2 ok" not in await exported(memory, "fork")
    shop = SHOPS[framework]()
    async with memory.session("fork") as session:
        assert await shop.run(session) is None and shop.ran == []
        await approve_all(session)
        assert await shop.run(session) == "All done. "
    assert told(shop) == ["refund 1 ok", "lookup [redacted]", "refund 3 ok"]


@pytest.mark.parametrize("api", LOOPS)
async def test_a_provider_takes_a_history_whose_signed_thinking_was_redacted(memory, api):
    async def lookup(order):
        return "Hm. Found."

    async with Provider(shop_model) as provider, LOOPS[api].connect(provider) as client:
        for prompt in ("Hm. lookup:7", "Thanks"):
            async with memory.session("chat") as session:
                loop = LOOPS[api](client)
                await converse(session, partial(loop.run, tools={"lookup": lookup}), prompt)
            await redact_session(memory, "chat", "Hm.")
    sent = json.dumps(provider.requests[-1])
    assert "Hm." not in sent and "[redacted] Found." in sent
    assert all([call.request async for call in memory.model_calls("chat")])
