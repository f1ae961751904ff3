"""A Pydantic AI agent whose refund waits for approval, and survives a restart meanwhile.

python examples/pydantic_ai_refund.py [DIRECTORY] [--model PROVIDER:NAME]
"""

import argparse
import asyncio
import os
import tempfile

os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")
os.environ.setdefault("PYDANTIC_AI_NO_BANNER", "1")

from pydantic_ai import Agent, DeferredToolRequests, ToolReturnPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

import harness_replay as hr
from harness_replay.integrations.pydantic_ai import Journal

SESSION = "chat-1"


async def fake_model(messages, info):
    last = messages[-1].parts[-1]
    if isinstance(last, ToolReturnPart):
        yield f"The till says: {last.content}"
        return
    for word in ("Let ", "me ", "refund ", "that."):
        yield word
    yield {0: DeltaToolCall("refund", '{"order": 7}', tool_call_id="call_1")}


def make_agent(model: str | None) -> Agent:
    agent = Agent(
        model or FunctionModel(stream_function=fake_model),
        instructions="You work in a shop. Refund an order when you are asked to.",
        output_type=[str, DeferredToolRequests],
    )

    @agent.tool_plain(requires_approval=True)
    async def refund(order: int) -> str:
        """Pay an order's price back."""
        print(f"   refunding order {order}")
        return f"order {order} refunded"

    return agent


async def main(store: str, model: str | None) -> None:
    agent = make_agent(model)

    print("1. The run stops at the approval")
    async with hr.connect(store) as harness, harness.session(SESSION) as session:
        await agent.run("Refund order 7", capabilities=[Journal(session, abandon=True)])

    print("2. After a restart, the gate is there to approve")
    async with hr.connect(store) as harness:
        while gates := await harness.open_gates(SESSION):
            for gate in gates:
                print(f"   {gate.title} {gate.body}")
                await harness.answer(SESSION, gate.id, "approve", by="example")
            async with harness.session(SESSION) as session:
                await agent.run(capabilities=[Journal(session)])  # No prompt: resume.

        print("3. The transcript")
        for message in (await harness.transcript(SESSION)).messages():
            if message.text:
                print(f"   {message.role}: {message.text}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store", nargs="?", help="where to keep the session (default: nowhere)")
    parser.add_argument("--model", help="a real model, as PROVIDER:NAME (default: a fake)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(arguments.store or scratch, arguments.model))
