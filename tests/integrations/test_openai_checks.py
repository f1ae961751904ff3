"""The seam's checks, through the OpenAI Agents SDK's own runner."""

import json

import pytest
from agents import Agent, function_tool
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseReasoningItem

import harness_replay as hr
from harness_replay.integrations.openai_agents import run
from harness_replay.testing.checks import CHECKS


def as_messages(items):
    messages = []
    for item in items:
        kind, content = item.get("type", "message"), item.get("content")
        if kind == "function_call":
            role = "assistant"
            block = hr.ToolCallBlock(item["call_id"], item["name"], json.loads(item["arguments"]))
        elif kind == "function_call_output":
            role, block = (
                "tool",
                hr.ToolResultBlock(item["call_id"], [hr.TextBlock(item["output"])]),
            )
        elif kind == "reasoning":
            role, block = "assistant", hr.ThinkingBlock(item["summary"][0]["text"])
        else:
            text = content if isinstance(content, str) else content[0]["text"]
            role, block = item["role"], hr.TextBlock(text)
        if messages and messages[-1].role == role == "assistant":
            messages[-1].blocks.append(block)
        else:
            messages.append(hr.Message(role, [block]))
    return messages


def as_item(block):
    if isinstance(block, hr.ToolCallBlock):
        return function_call(block.name, block.arguments, call_id=block.id)
    if isinstance(block, hr.TextBlock):
        return assistant_message(block.text)
    summary = [{"type": "summary_text", "text": block.text}]
    return ResponseReasoningItem(id="rs", type="reasoning", summary=summary)


def agent_for(script):
    async def respond(call):
        reply = await script.reply(as_messages(call.input))
        output = [as_item(block) for block in reply.blocks]
        # After a response with no message and no call, the SDK would ask again for ever.
        return output if reply.text else [*output, assistant_message("")]

    def tool(name, **options):
        async def call(order: int) -> str:
            return await script.tool(name, order)

        return function_tool(call, name_override=name, **options)

    return Agent(
        name="shop",
        model=ScriptedModel([ModelStep.respond(respond)] * 20),
        tools=[tool("refund", needs_approval=True), tool("lookup"), tool("search")],
    )


@pytest.mark.parametrize(
    "options", [{}, {"stream": False, "wait": True}], ids=["streams and pauses", "waits"]
)
@pytest.mark.parametrize("check", CHECKS)
async def test_it_passes(check, options):
    async def one_run(turn, script):
        agent = agent_for(script)
        await run(agent, session=turn, gate=script.gate, repeatable={"search"}, **options)

    await check(one_run)
