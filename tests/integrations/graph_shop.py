"""The LangGraph example, dressed as a shop."""

from pathlib import Path

from langchain_core.outputs import ChatGenerationChunk
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

import harness_replay as hr
from examples import langgraph_refund as example
from tests.integrations.shops import Shop


class GraphShop(Shop):
    def __init__(self, folder):
        super().__init__()
        self._saved = str(Path(folder) / "graph.sqlite")
        shop = self

        class Model(example.FakeModel):
            async def _astream(self, messages, stop=None, run_manager=None, **kwargs):
                reply = shop.reply([entry for message in messages for entry in _seen(message)])
                async for word in shop.words(reply):
                    yield ChatGenerationChunk(message=example.AIMessageChunk(word))
                calls = [
                    {"id": call_id, "name": name, "args": f'{{"order": {order}}}', "index": place}
                    for place, (call_id, name, order) in enumerate(reply.calls)
                ]
                yield ChatGenerationChunk(
                    message=example.AIMessageChunk("", tool_call_chunks=calls)
                )

        self._model = Model()

    async def run(self, session, prompt=None, *, abandon=False, **ignored):
        if isinstance(session, hr.Turn):
            return await self._run(session)
        async with session.turn(prompt, abandon=abandon) if prompt else session.resume() as turn:
            return await self._run(turn)

    async def _run(self, turn):
        async with AsyncSqliteSaver.from_conn_string(self._saved) as saver:
            graph = example.build_graph(
                self._model, saver, lambda order: self.tool("refund", order)
            )
            await example.journal_graph(graph, turn)
            state = await graph.aget_state({"configurable": {"thread_id": turn.session_id}})
        return None if state.interrupts else state.values["messages"][-1].content


def _seen(message):
    if message.type == "tool":
        return [("result", message.tool_call_id, message.content)]
    if message.type == "human":
        return [("user", None, message.content)]
    calls = [("call", call["id"], call["name"]) for call in message.tool_calls]
    return [("text", None, message.content), *calls]
