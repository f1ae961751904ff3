"""A run survives a kill, a page survives a refresh, and the session becomes a test.

    python examples/demo.py [DIRECTORY]

The model is a stand-in, so no key is needed. The workers are real processes.
"""

import asyncio
import contextlib
import itertools
import sys
import tempfile
import uuid
from pathlib import Path

import harness_replay as hr
from harness_replay.testing import DivergenceError, Recording

SYSTEM = "You help with orders. Ask before you refund."
ANSWER = "Order 7 is refunded, and the money will be back on your card in three days."


async def ask_model(request: dict) -> hr.Message:
    if request["messages"][-1].role == "user":
        return hr.Message("assistant", [hr.ToolCallBlock("call_0", "refund", {"order": 7})])
    for word in ANSWER.split():
        hr.current_turn().delta(word + " ")
        await asyncio.sleep(0.15)
    return hr.Message.assistant(ANSWER)


async def refund(order: int) -> str:
    print(f"   (the refund of order {order} is paid)", flush=True)
    return "Paid."


async def agent(turn: hr.Turn, system: str = SYSTEM) -> None:
    for n in itertools.count():
        request = {"system": system, "messages": await turn.history()}
        reply = await turn.model(f"reply-{n}", ask_model, request)
        calls = [block for block in reply.blocks if isinstance(block, hr.ToolCallBlock)]
        if not calls:
            return
        for call in calls:
            key, result = f"{n}-{call.id}", "Denied."
            if (await turn.ask(f"ask-{key}", "Refund order 7?", tool_call_id=call.id)).approved:
                result = await turn.once(
                    f"run-{key}", refund, tool_call_id=call.id, **call.arguments
                )
            await turn.step(hr.Message.tool_result(call.id, result), key=f"result-{key}")


@contextlib.asynccontextmanager
async def worker_that_gets_killed(store: str):
    command = ["-m", "harness_replay", "work", store, "--agent", "demo:agent"]
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-B", *command, cwd=Path(__file__).parent, stderr=asyncio.subprocess.DEVNULL
    )
    try:
        yield
    finally:
        process.kill()
        await process.wait()


async def open_page(harness: hr.Harness, chat: str, *, leave_after: str | None = None) -> str:
    """Follow the chat as a browser would. Gives the reply as it stands on leaving."""
    page = hr.Transcript()
    async with asyncio.timeout(60), harness.watch(chat) as stream:
        async for delivery in stream:
            page.apply(delivery)
            [turn] = page.turns
            for gate in await harness.open_gates(chat) if page.open_gates else ():
                print(f"   {gate.title} Approved.", flush=True)
                await harness.answer(chat, gate.id, "approve")
            if leave_after and leave_after in turn.draft:
                return turn.draft + "…"
            if turn.status == "done":
                break
    return turn.messages[-1].text


async def main(store: str) -> None:
    chat = f"demo-{uuid.uuid4().hex[:4]}"
    async with hr.connect(store) as harness:
        print("1. A run survives a deploy", flush=True)
        await harness.send(chat, "Refund order 7")
        async with worker_that_gets_killed(store):
            print("   agent:", await open_page(harness, chat, leave_after="refunded"))
        print("   The worker is killed mid-reply. A new one goes on, and does not pay again.")

        async with worker_that_gets_killed(store):
            print("2. A page survives a refresh", flush=True)
            print("   before:", await open_page(harness, chat, leave_after="money"))
            print("   after: ", await open_page(harness, chat))

        print("3. Any session becomes a test")
        recording = await Recording.capture(harness, chat)
    result = await recording.rerun(agent)
    print(f"   The same code passes: {result.model_calls} requests compared, with no model.")
    try:
        await recording.rerun(lambda turn: agent(turn, "Never refund anything."))
    except DivergenceError as error:
        print("   A changed prompt fails:", str(error.differences[0]).replace("\n", "\n   "))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(str(Path(sys.argv[1]).resolve()) if len(sys.argv) > 1 else scratch))
