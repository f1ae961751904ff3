"""A LangChain agent whose checkpoints, transcript and approvals are in one journal.

python examples/langgraph_agent_refund.py [DIRECTORY]
"""

import asyncio
import os
import sys
import tempfile

os.environ.setdefault("LANGSMITH_TRACING", "false")

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult

import harness_replay as hr
from harness_replay.integrations.langgraph import JournalMiddleware, run


async def refund(order: int) -> str:
    """Pay an order's price back."""
    print(f"   refunding order {order}")
    return f"order {order} refunded"


class FakeModel(BaseChatModel):
    """Asks for a refund, then reports. Put a real model in its place."""

    _llm_type = "fake"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, *args, **kwargs):
        if isinstance(last := messages[-1], ToolMessage):
            reply = AIMessage(f"The till says: {last.text}")
        else:
            call = {"id": f"call_{len(messages)}", "name": "refund", "args": {"order": 7}}
            reply = AIMessage("Let me refund that.", tool_calls=[call])
        return ChatResult(generations=[ChatGeneration(message=reply)])


middleware = [HumanInTheLoopMiddleware({"refund": True}), JournalMiddleware()]
agent = create_agent(FakeModel(), [refund], middleware=middleware)


async def main(store: str) -> None:
    print("1. The agent stops for an approval")
    async with (
        hr.connect(store) as harness,
        harness.session("chat-1") as session,
        session.turn("Refund order 7", abandon=True) as turn,
    ):
        await run(agent, turn)

    print("2. After a restart, the gate is there to approve")
    async with hr.connect(store) as harness, harness.session("chat-1") as session:
        for gate in session.open_gates:
            print(f"   {gate.title} {gate.arguments}")
            await session.answer(gate.id, "approve")
        async with session.resume() as turn:
            await run(agent, turn)

        print("3. The transcript")
        for message in (await session.transcript()).messages():
            if message.text:
                print(f"   {message.role}: {message.text}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(sys.argv[1] if sys.argv[1:] else scratch))
