"""What a LangGraph agent's conversation takes on disk, beside LangGraph's SQLite saver."""

import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

import harness_replay as hr
from benchmarks.measure import Bench, Row, check
from harness_replay.integrations.langgraph import JournalMiddleware, JournalSaver
from harness_replay.integrations.langgraph import run as run_graph

_THREAD: Any = {"configurable": {"thread_id": "chat"}}


async def lookup(order: int) -> str:
    """Say where an order is."""
    return f"Order {order} left the warehouse this morning."


class _Model(BaseChatModel):
    """One tool call and one answer in each turn. No two messages are equal."""

    _llm_type = "scripted"

    def bind_tools(self, tools: Any, **kwargs: Any) -> Any:
        return self

    def _generate(self, messages: Any, *args: Any, **kwargs: Any) -> ChatResult:
        if isinstance(last := messages[-1], ToolMessage):
            reply = AIMessage(f"I looked it up. {last.text} It should be with you tomorrow.")
        else:
            call = {
                "id": f"call_{len(messages)}",
                "name": "lookup",
                "args": {"order": len(messages)},
            }
            reply = AIMessage("", tool_calls=[call])
        return ChatResult(generations=[ChatGeneration(message=reply)])


def _kilobytes(directory: Path) -> float:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file()) / 1000


async def _with_saver(saver: Any, prompts: list[str]) -> None:
    agent = create_agent(_Model(), [lookup], checkpointer=saver)
    for prompt in prompts:
        state = await agent.ainvoke({"messages": prompt}, _THREAD)
    check("the messages", len(state["messages"]), 4 * len(prompts))


async def _with_run(harness: hr.Harness, prompts: list[str]) -> None:
    agent = create_agent(_Model(), [lookup], middleware=[JournalMiddleware()])
    for prompt in prompts:
        async with harness.session("chat") as session, session.turn(prompt) as turn:
            state = await run_graph(agent, turn)
    check("the messages", state and len(state["messages"]), 4 * len(prompts))


async def run(bench: Bench) -> AsyncIterator[Row]:
    os.environ["LANGSMITH_TRACING"] = "false"
    prompts = [f"Where is my order number {n}?" for n in range(bench.size(200, 3))]
    theirs, whole, alone = bench.scratch(), bench.scratch(), bench.scratch()
    async with AsyncSqliteSaver.from_conn_string(str(theirs / "graph.sqlite")) as saver:
        await _with_saver(saver, prompts)
    async with hr.connect(whole) as harness:
        await _with_run(harness, prompts)
    async with hr.connect(alone) as harness:
        await _with_saver(JournalSaver(harness), prompts)
    for how, ours in (("with its transcript and requests", whole), ("`JournalSaver` alone", alone)):
        label = f"A LangGraph agent's {len(prompts)} turns, {how}"
        yield Row(label, "kB", [_kilobytes(ours)], "AsyncSqliteSaver", [_kilobytes(theirs)], 10)
