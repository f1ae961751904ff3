"""A LangChain model over a function of the journal's messages, and an agent with three tools."""

import json
import re
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.tools import StructuredTool

import harness_replay as hr
from harness_replay.integrations.langgraph import JournalMiddleware, run
from harness_replay.integrations.langgraph.messages import native, public
from harness_replay.testing import Recording
from tests.support.providers.shop import shop_model


class Model(BaseChatModel):
    reply: Any = shop_model
    _llm_type = "scripted"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, *args, **kwargs):
        raise NotImplementedError

    async def _agenerate(self, messages, *args, **kwargs):
        (reply,) = native(await self.reply([public(message) for message in messages]))
        return ChatResult(generations=[ChatGeneration(message=reply)])

    async def _astream(self, messages, *args, **kwargs):
        reply = await self.reply([public(message) for message in messages])
        for word in re.findall(r"\S+\s*", reply.text):
            yield ChatGenerationChunk(message=AIMessageChunk(word))
        calls = [
            {"id": b.id, "name": b.name, "args": json.dumps(b.arguments), "index": index}
            for index, b in enumerate(reply.blocks)
            if isinstance(b, hr.ToolCallBlock)
        ]
        yield ChatGenerationChunk(message=AIMessageChunk("", tool_call_chunks=calls))


def tools(body):
    def tool(name):
        async def call(order: int) -> str:
            return await body(name, order)

        return StructuredTool.from_function(coroutine=call, name=name, description=f"{name} it")

    return [tool(name) for name in ("refund", "lookup", "search")]


def noting(ran):
    async def body(name, order):
        ran(name)
        return f"{name} {order} ok"

    return body


def shop(model, body, *, mode="batched", before=(), after=(), journal=True, more=(), **options):
    middleware = [*before, HumanInTheLoopMiddleware({"refund": True}, interrupt_mode=mode), *after]
    middleware += [JournalMiddleware(repeatable={"search"}, agents={"clerk"})] * journal
    return create_agent(model, [*tools(body), *more], middleware=middleware, **options)


class Chat:
    def __init__(self, harness):
        self.harness, self.ran = harness, []
        self.body = noting(self.ran.append)

    async def say(self, graph, prompt, *args, **options):
        async with self.harness.session("chat") as session, session.turn(prompt) as turn:
            return await run(graph, turn, *args, **options)

    async def answer(self, graph, action="approve", **answer):
        for gate in await self.harness.open_gates("chat"):
            await self.harness.answer("chat", gate.id, action, **answer)
        async with self.harness.session("chat") as session, session.resume() as turn:
            return await run(graph, turn)

    async def shown(self):
        messages = (await self.harness.transcript("chat")).messages()
        return [message.text or message.blocks[0].text for message in messages]

    async def rerun(self, graph, **options):
        recording = await Recording.capture(self.harness, "chat")
        await recording.rerun(lambda turn: run(graph, turn), **options)
