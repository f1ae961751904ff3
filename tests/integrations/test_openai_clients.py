"""OpenAI agents with the real client against a strict mock, and with a real MCP server."""

import asyncio
import contextlib
import sys
from pathlib import Path

import pydantic
import pytest
from agents import Agent, OpenAIProvider, RunConfig, Runner, SQLiteSession, function_tool
from agents.mcp import MCPServerStdio
from openai import AsyncOpenAI

import harness_replay as hr
from harness_replay.integrations.openai_agents import run
from harness_replay.testing import Recording
from tests.integrations import openai_desks as desks
from tests.integrations.shops import approve_all
from tests.integrations.test_openai_turns import approved, states, stored_text
from tests.support.providers import KEY, Provider, Refusal, shop_model


@contextlib.asynccontextmanager
async def configured(provider, *, responses=True):
    async with AsyncOpenAI(**provider.openai) as client:
        yield RunConfig(
            model_provider=OpenAIProvider(openai_client=client, use_responses=responses)
        )


def shop(ran):
    tools = [
        desks.tool("lookup", ran.append),
        desks.tool("refund", ran.append, needs_approval=True),
    ]
    return Agent(name="shop", instructions="Be kind.", model="gpt-5", tools=tools)


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("responses", [True, False], ids=["responses", "chat"])
async def test_the_provider_gets_the_same_bodies(harness, session, responses, stream, monkeypatch):
    prompts = ["lookup:1 refund:2", "thanks"]
    async with (
        Provider(shop_model) as provider,
        configured(provider, responses=responses) as config,
    ):
        with contextlib.closing(SQLiteSession("chat")) as sqlite:
            options, agent = {"session": sqlite, "run_config": config}, shop([])
            for given in prompts:
                while given is not None:
                    if stream:
                        result = Runner.run_streamed(agent, given, **options)
                        async for _ in result.stream_events():
                            pass
                    else:
                        result = await Runner.run(agent, given, **options)
                    given = result.to_state() if result.interruptions else None
                    for interruption in result.interruptions:
                        given.approve(interruption)
        theirs, provider.requests = provider.requests, []
        for prompt in prompts:
            await approved(agent, session, prompt, run_config=config, stream=stream)
        assert provider.requests == theirs
    assert KEY not in await stored_text(harness)

    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    agent = shop(ran := [])
    recording = await Recording.capture(harness, "chat")
    await recording.rerun(lambda turn: run(agent, session=turn, stream=stream))
    assert ran == []


async def test_a_retry_after_an_overload_neither_asks_nor_pays_again(harness):
    overloads = [Refusal(529, "overloaded")]

    async def model(history):
        if history[-1].role == "tool" and overloads:
            raise overloads.pop()
        return await shop_model(history)

    agent = shop(ran := [])
    async with Provider(model) as provider, configured(provider) as config:

        async def reply(turn):
            await run(agent, session=turn, run_config=config)

        async with hr.Worker(harness, reply):
            first = await harness.send("chat", "refund:7")
            await harness.wait("chat", first)
            (gate,) = await harness.open_gates("chat")
            await harness.answer("chat", gate.id, "approve")
            assert (await harness.wait("chat", first)).status == "failed"
            assert (await harness.wait("chat", await harness.retry("chat", first))).status == "done"
    assert (ran, len(provider.requests)) == (["refund"], 3)
    assert provider.requests[2] == provider.requests[1]
    await (await Recording.capture(harness, "chat")).rerun(reply)
    assert ran == ["refund"]


@pytest.mark.parametrize("inner", [False, True], ids=["outermost", "in an agent tool"])
async def test_an_mcp_servers_tool_is_gated_and_runs_once(session, tmp_path, inner):
    ledger, script = tmp_path / "ledger", str(Path(__file__).with_name("mcp_till.py"))
    command = {"command": sys.executable, "args": [script, str(ledger)]}
    server = MCPServerStdio(command, require_approval="always", client_session_timeout_seconds=60)
    async with server:
        agent = desks.cashier().clone(tools=[], mcp_servers=[server])
        agent = desks.desk(clerk=agent) if inner else agent
        options = {} if inner else {"gate": lambda call: {"editable": ["order"]}}
        await run(agent, "go", session=session, **options)
        (gate,) = session.open_gates
        await session.answer(gate.id, "approve", arguments=None if inner else {"order": 8})
        with pytest.raises(asyncio.CancelledError):
            async with session.resume() as turn:
                await run(agent, session=turn, **options)
                raise asyncio.CancelledError
        assert "refunded" in (await run(agent, session=session, **options)).final_output
    assert ledger.read_text() == ("7 10\n" if inner else "8 10\n")
    assert (await states(session))[-1] == ("refund", "done")


async def test_a_tool_with_an_output_schema_can_be_reported_as_unknown(harness, session):
    class Receipt(pydantic.BaseModel):
        paid: int

    reached = asyncio.Event()

    @function_tool(needs_approval=True, output_type=Receipt)
    async def refund(order: int) -> Receipt:
        reached.set()
        await asyncio.Event().wait()

    agent = desks.cashier().clone(tools=[refund])
    await run(agent, "go", session=session)
    await approve_all(session)
    task = asyncio.create_task(run(agent, session=session))
    await reached.wait()
    task.cancel()
    await asyncio.wait([task])
    assert "Outcome unknown" in (await run(agent, session=session)).final_output
    await (await Recording.capture(harness, "chat")).rerun(lambda turn: run(agent, session=turn))


async def test_a_closing_worker_lets_a_tool_end_and_another_goes_on(harness):
    ran, reached, may_end = [], asyncio.Event(), asyncio.Event()

    @function_tool
    async def refund(order: int) -> str:
        ran.append(order)
        reached.set()
        await may_end.wait()
        return "paid"

    agent = desks.desk(clerk=desks.cashier().clone(tools=[refund]))
    async with hr.Worker(harness, lambda turn: run(agent, session=turn)):
        turn_id = await harness.send("chat", "go")
        await reached.wait()
        asyncio.get_running_loop().call_soon(may_end.set)
    assert (await harness.transcript("chat")).turns[0].status == "paused"
    async with hr.Worker(harness, lambda turn: run(agent, session=turn)):
        turn = await harness.wait("chat", turn_id)
    assert (turn.status, ran) == ("done", [7])
    assert [call.state for call in turn.tool_calls] == ["done", "done"]
    assert "paid" in turn.messages[-1].text
    await (await Recording.capture(harness, "chat")).rerun(lambda turn: run(agent, session=turn))
