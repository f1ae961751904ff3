"""An OpenAI Agents run whose refund waits for approval, and survives a restart meanwhile.

python examples/openai_agents_refund.py [DIRECTORY] [--model NAME]
"""

import argparse
import asyncio
import tempfile

from agents import Agent, function_tool, set_tracing_disabled
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

import harness_replay as hr
from harness_replay.integrations.openai_agents import run

SESSION = "chat-1"


def fake_model() -> ScriptedModel:
    def ask_for_a_refund(call):
        refund = function_call("refund", {"order": 7}, call_id=f"call_{len(call.input)}")
        return [assistant_message("Let me refund that."), refund]

    def report(call):
        return [assistant_message(f"The till says: {call.input[-1]['output']}")]

    return ScriptedModel([ModelStep.respond(ask_for_a_refund), ModelStep.respond(report)])


@function_tool(needs_approval=True)
async def refund(order: int) -> str:
    """Pay an order's price back."""
    print(f"   refunding order {order}")
    return f"order {order} refunded"


async def main(store: str, model: str | None) -> None:
    agent = Agent(
        name="shop",
        instructions="You work in a shop. Refund an order when you are asked to.",
        model=model or fake_model(),
        tools=[refund],
    )

    print("1. The run stops at the approval")
    async with hr.connect(store) as harness, harness.session(SESSION) as session:
        await run(agent, "Refund order 7", session=session, abandon=True)

    print("2. After a restart, the gate is there to approve")
    async with hr.connect(store) as harness:
        while gates := await harness.open_gates(SESSION):
            for gate in gates:
                print(f"   {gate.title} {gate.body}")
                await harness.answer(SESSION, gate.id, "approve", by="example")
            async with harness.session(SESSION) as session:
                await run(agent, session=session)  # No input: resume.

        print("3. The transcript")
        for message in (await harness.transcript(SESSION)).messages():
            if message.text:
                print(f"   {message.role}: {message.text}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store", nargs="?", help="where to keep the session (default: nowhere)")
    parser.add_argument("--model", help="a real model's name (default: a fake)")
    arguments = parser.parse_args()
    set_tracing_disabled(True)
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(arguments.store or scratch, arguments.model))
