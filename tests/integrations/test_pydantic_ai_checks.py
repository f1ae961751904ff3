"""The Pydantic AI integration passes the seam's checks."""

import json

import pytest
from pydantic_ai import Agent, DeferredToolRequests, Tool
from pydantic_ai import messages as ai
from pydantic_ai.models.function import DeltaThinkingPart, DeltaToolCall, FunctionModel

import harness_replay as hr
from harness_replay.integrations.pydantic_ai import Journal
from harness_replay.testing.checks import CHECKS


def as_block(part):
    if isinstance(part, ai.ToolCallPart):
        return hr.ToolCallBlock(part.tool_call_id, part.tool_name, part.args_as_dict())
    if isinstance(part, ai.ToolReturnPart):
        return hr.ToolResultBlock(part.tool_call_id, [hr.TextBlock(part.model_response_str())])
    kind = hr.ThinkingBlock if isinstance(part, ai.ThinkingPart) else hr.TextBlock
    return kind(str(part.content))


def as_part(block):
    if isinstance(block, hr.ToolCallBlock):
        return ai.ToolCallPart(block.name, block.arguments, block.id)
    return (ai.TextPart if isinstance(block, hr.TextBlock) else ai.ThinkingPart)(block.text)


def agent_for(script):
    async def reply(messages):
        roles = {"request": "user", "response": "assistant"}
        history = [hr.Message(roles[m.kind], [as_block(p) for p in m.parts]) for m in messages]
        return (await script.reply(history)).blocks

    async def respond(messages, info):
        return ai.ModelResponse([as_part(block) for block in await reply(messages)])

    async def stream(messages, info):
        for place, block in enumerate(await reply(messages)):
            if isinstance(block, hr.ToolCallBlock):
                arguments = json.dumps(block.arguments)
                yield {place: DeltaToolCall(block.name, arguments, tool_call_id=block.id)}
            elif isinstance(block, hr.ThinkingBlock):
                yield {place: DeltaThinkingPart(content=block.text)}
            else:
                yield block.text

    def tool(name):
        async def body(order: int) -> str:
            return await script.tool(name, order)

        return Tool(body, name=name, requires_approval=name == "refund")

    return Agent(
        FunctionModel(respond, stream_function=stream),
        output_type=[str, DeferredToolRequests],
        tools=[tool(name) for name in ("refund", "lookup", "search")],
    )


@pytest.mark.parametrize(
    "options", [{}, {"stream": False, "wait": True}], ids=["streams and pauses", "waits"]
)
@pytest.mark.parametrize("check", CHECKS)
async def test_check(check, options):
    async def run(turn, script):
        journal = Journal(turn, repeatable={"search"}, gate=script.gate, **options)
        await agent_for(script).run(capabilities=[journal])

    await check(run)
