"""A support agent whose recorded sessions are its regression tests.

`python support.py FOLDER` holds two conversations and exports each into the folder.
"""

import asyncio
import itertools
import sys
from datetime import date
from pathlib import Path

import harness_replay as hr
from harness_replay.operations import export_session

SYSTEM = "You help with orders. Refund what arrived broken.\nToday is {today}."
TOOLS = [{"name": "refund", "description": "Pay an order back."}]


async def ask_model(request: dict) -> hr.Message:
    """Stands for a provider's client, so that the example needs no key."""
    last = request["messages"][-1]
    if last.role == "tool":
        return hr.Message.assistant("That is settled.")
    order = int(last.text.split()[1])
    return hr.Message("assistant", [hr.ToolCallBlock("call_0", "refund", {"order": order})])


async def refund(order: int) -> str:
    return f"Order {order} is refunded."


async def agent(turn: hr.Turn) -> None:
    system = SYSTEM.format(today=date.today())
    for n in itertools.count():
        request = {"system": system, "tools": TOOLS, "messages": await turn.history()}
        reply = await turn.model(f"reply-{n}", ask_model, request)
        calls = [block for block in reply.blocks if isinstance(block, hr.ToolCallBlock)]
        if not calls:
            return
        for call in calls:
            key, result = f"{n}-{call.id}", "Denied."
            answer = await turn.ask(
                f"ask-{key}", "Refund it?", tool_call_id=call.id, arguments=call.arguments
            )
            if answer.approved:
                result = await turn.once(
                    f"run-{key}", refund, tool_call_id=call.id, **answer.arguments
                )
            await turn.step(hr.Message.tool_result(call.id, result), key=f"result-{key}")


async def record(folder: Path) -> None:
    async def answer(name: str, action: str) -> None:
        async with harness.watch(name) as stream:
            async for event, _ in stream:
                if isinstance(event, hr.GateOpened):
                    await harness.answer(name, event.gate.id, action)
                    return

    async with hr.connect("memory:") as harness:
        for name, action in [("approved", "approve"), ("denied", "deny")]:
            async with harness.session(name) as session, asyncio.TaskGroup() as tasks:
                tasks.create_task(answer(name, action))
                async with session.turn("Order 7 arrived broken.") as turn:
                    await agent(turn)
            await export_session(harness, name, folder / f"{name}.jsonl")


if __name__ == "__main__":
    asyncio.run(record(Path(sys.argv[1])))
