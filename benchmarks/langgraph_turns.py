"""What one turn of a LangGraph agent costs in a long thread. The model takes no time."""

import os
from collections.abc import AsyncIterator
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, RemoveMessage
from langchain_core.outputs import ChatGeneration, ChatResult

import harness_replay as hr
from benchmarks.measure import Bench, Row, check
from benchmarks.turn_costs import WINDOW, answer, prompt, windowed
from harness_replay.integrations.langgraph import JournalMiddleware
from harness_replay.integrations.langgraph import run as run_graph


class _Model(BaseChatModel):
    _llm_type = "scripted"

    sent: int = 0

    def _generate(self, messages: Any, *args: Any, **kwargs: Any) -> ChatResult:
        self.sent = len(messages)
        return ChatResult(generations=[ChatGeneration(message=AIMessage(answer()))])


class _Window(AgentMiddleware):
    async def abefore_model(self, state: Any, runtime: Any) -> dict[str, Any]:
        return {"messages": [RemoveMessage(old.id) for old in state["messages"][: -WINDOW - 1]]}


async def run(bench: Bench) -> AsyncIterator[Row]:
    os.environ["LANGSMITH_TRACING"] = "false"
    model = _Model()
    agent = create_agent(model, middleware=[_Window(), JournalMiddleware()])

    async def take_turn(session: hr.Session) -> None:
        async with session.turn(prompt()) as turn:
            await run_graph(agent, turn, stream=False)

    kind = "A LangGraph agent's turn"
    async for row in windowed(bench, bench.scratch(), kind, take_turn, uncached_turns=1):
        yield row
    check("the messages sent", model.sent, WINDOW + 1)
