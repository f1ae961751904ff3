"""A LangGraph graph that keeps its own saver, with a journal beside it.

python examples/langgraph_refund.py [DIRECTORY] [--model PROVIDER:NAME]

The saver holds the graph's state. The journal holds what people see, the approvals, and the
record that keeps a refund from starting twice. Copy the functions down to `call_once`.
"""

import argparse
import asyncio
import json
import os
import re
import tempfile
import uuid
from pathlib import Path

os.environ.setdefault("LANGSMITH_TRACING", "false")

from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessageChunk, BaseMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGenerationChunk
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import Command, Send, interrupt

import harness_replay as hr

SESSION = "chat-1"
UNKNOWN = "Outcome unknown: the tool may or may not have run. Do not assume that it succeeded."


async def journal_graph(graph, turn: hr.Turn) -> None:
    """Run a new or a resumed turn. It is left paused while an interrupt has no answer."""
    config = {"configurable": {"thread_id": turn.session_id}}
    given, shown = None, set()
    if not turn.resumed:
        before = (await graph.aget_state(config)).values.get("messages", [])
        given = {"messages": [*missing_results(before), HumanMessage(turn.prompt, id=turn.id)]}
    while True:
        if given is not None or not (await graph.aget_state(config)).interrupts:
            await stream(graph, given, config, turn, shown)
        # With durability="sync" the saver has the interrupt by now, so a gate can be resumed.
        state = await graph.aget_state(config)
        await show_messages(turn, state.values["messages"], shown)
        if not state.interrupts:
            return
        for pending in state.interrupts:
            await turn.open_gate(pending.id, **pending.value)
        if any(pending.id not in turn.answers for pending in state.interrupts):
            return
        # A gate that expired has no action.
        answers = {p.id: turn.answers[p.id].action or "deny" for p in state.interrupts}
        given = Command(resume=answers)


async def stream(graph, given, config, turn: hr.Turn, shown: set[str]) -> None:
    parts = graph.astream(
        given, config, context=turn, stream_mode=["messages", "values"], durability="sync"
    )
    async for mode, data in parts:
        if mode == "messages" and isinstance(data[0], AIMessageChunk):
            turn.delta(str(data[0].text))
        elif mode == "values" and "__interrupt__" not in data:
            await show_messages(turn, data["messages"], shown)


async def show_messages(turn: hr.Turn, messages: list[BaseMessage], shown: set[str]) -> None:
    """Store this turn's messages. Their ids are keys, so none is stored twice."""
    start = [message.id for message in messages].index(turn.id) + 1
    for message in messages[start:]:
        if message.id in shown:
            continue
        shown.add(message.id)
        if isinstance(message, ToolMessage):
            failed = message.status == "error"
            ours = hr.Message.tool_result(message.tool_call_id, str(message.text), is_error=failed)
        else:
            text = [hr.TextBlock(str(message.text))] if message.text else []
            calls = [hr.ToolCallBlock(c["id"], c["name"], c["args"]) for c in message.tool_calls]
            ours = hr.Message("assistant", [*text, *calls])
        await turn.step(ours, key=message.id)


def missing_results(messages: list[BaseMessage]) -> list[ToolMessage]:
    """A turn that was interrupted can leave calls unanswered, which models refuse."""
    answered = set()
    for message in reversed(messages):
        if not isinstance(message, ToolMessage):
            ids = [call["id"] for call in getattr(message, "tool_calls", [])]
            return [
                ToolMessage(UNKNOWN, tool_call_id=i, status="error")
                for i in ids
                if i not in answered
            ]
        answered.add(message.tool_call_id)
    return []


async def call_once(turn: hr.Turn, key: str, tool, call) -> ToolMessage:
    """LangGraph runs a node again after a crash. This does not run the tool again."""
    try:
        text = await turn.once(
            key,
            lambda arguments: tool(**arguments),
            call["args"],
            tool_name=call["name"],
            tool_call_id=call["id"],
        )
    except hr.OutcomeUnknownError:
        return ToolMessage(UNKNOWN, tool_call_id=call["id"], status="error", id=key)
    return ToolMessage(text, tool_call_id=call["id"], id=key)


async def refund(order: int) -> str:
    """Pay an order's price back."""
    print(f"   refunding order {order}")
    return f"order {order} refunded"


def build_graph(model, saver, refund=refund):
    async def think(state: MessagesState):
        reply = await model.ainvoke(state["messages"])
        # The id goes into keys, and providers may repeat theirs.
        return {"messages": [reply.model_copy(update={"id": str(uuid.uuid4())})]}

    async def act(state: dict, runtime: Runtime[hr.Turn]):
        call, key = state["call"], state["key"]
        question = {"title": "Run refund?", "body": json.dumps(call["args"])}
        if interrupt({**question, "tool_call_id": call["id"]}) == "approve":
            return {"messages": [await call_once(runtime.context, key, refund, call)]}
        denied = "Not run: the call was not approved."
        return {"messages": [ToolMessage(denied, tool_call_id=call["id"], status="error", id=key)]}

    def each_call(state: MessagesState):
        reply = state["messages"][-1]
        calls = enumerate(reply.tool_calls)
        return [Send("act", {"call": call, "key": f"{reply.id}/{n}"}) for n, call in calls] or END

    builder = StateGraph(MessagesState, context_schema=hr.Turn)
    builder.add_node(think).add_node(act)
    builder.add_edge(START, "think").add_conditional_edges("think", each_call)
    return builder.add_edge("act", "think").compile(checkpointer=saver)


class FakeModel(BaseChatModel):
    """Asks to refund each number in the prompt, then reports."""

    @property
    def _llm_type(self) -> str:
        return "fake"

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        return generate_from_stream(self._stream(messages))

    def _stream(self, messages, stop=None, run_manager=None, **kwargs):
        last = messages[-1]
        reports = isinstance(last, ToolMessage)
        text = f"The till says: {last.text}" if reports else "Let me refund that."
        for word in re.findall(r"\S+ ?", text):
            yield ChatGenerationChunk(message=AIMessageChunk(word))
        for n, order in enumerate([] if reports else re.findall(r"\d+", last.text)):
            call = {
                "name": "refund",
                "args": f'{{"order": {order}}}',
                "id": f"call_{n}",
                "index": n,
            }
            yield ChatGenerationChunk(message=AIMessageChunk("", tool_call_chunks=[call]))


def real_model(name: str):
    from langchain.chat_models import init_chat_model  # Needs `langchain` and the provider's own.

    return init_chat_model(name).bind_tools([refund])


async def main(directory: Path, model) -> None:
    saved, store = str(directory / "graph.sqlite"), directory / "sessions"

    print("1. The graph stops at its interrupt")
    async with (
        AsyncSqliteSaver.from_conn_string(saved) as saver,
        hr.connect(store) as harness,
        harness.session(SESSION) as session,
        session.turn("Refund order 7", abandon=True) as turn,
    ):
        await journal_graph(build_graph(model, saver), turn)

    print("2. After a restart, the gate is there to approve")
    async with AsyncSqliteSaver.from_conn_string(saved) as saver, hr.connect(store) as harness:
        while gates := await harness.open_gates(SESSION):
            for gate in gates:
                print(f"   {gate.title} {gate.body}")
                await harness.answer(SESSION, gate.id, "approve", by="example")
            async with harness.session(SESSION) as session, session.resume() as turn:
                await journal_graph(build_graph(model, saver), turn)

        print("3. The transcript")
        for message in (await harness.transcript(SESSION)).messages():
            if message.text:
                print(f"   {message.role}: {message.text}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", nargs="?", help="where to keep both (default: nowhere)")
    parser.add_argument("--model", help="a real model, as PROVIDER:NAME (default: a fake)")
    arguments = parser.parse_args()
    model = real_model(arguments.model) if arguments.model else FakeModel()
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(arguments.directory or scratch)
        directory.mkdir(parents=True, exist_ok=True)
        asyncio.run(main(directory, model))
