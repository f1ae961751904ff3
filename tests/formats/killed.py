"""A process that dies with turns in every state. It uses only what release 0.1.0 has.

With that release on the path, `python tests/formats/killed.py STORE` wrote `killed-files-v1` and
the database that `killed-postgres-v1.sql` is a dump of. Never write those again.
"""

import asyncio
import os
import signal
import sys

import harness_replay as hr

KILLED = ("waiting", "delegated", "paying", "thinking")


async def agent(turn, tool):
    order = await turn.once("look", tool, "look", {"order": 7, "note": "é😀"})
    await turn.step("Found it.", key="found")
    if turn.session_id == "thinking":
        await tool("think", order)
    elif turn.session_id == "delegated":
        async with turn.subagent("clerk", "Refund it") as clerk:
            await refund(clerk, tool, order)
    else:
        await refund(turn, tool, order)
    await turn.step("Done.", key="done")


async def refund(turn, tool, order):
    answer = await turn.ask("ask", "Refund?", "Order 7", private={"card": "4242"})
    if answer.action == "approve":
        await turn.once("pay", tool, "pay", order)


async def main(store):
    stalled = asyncio.Semaphore(0)

    async def tool(name, order):
        if name != "look":
            stalled.release()
            await asyncio.Event().wait()
        return order

    async def run(session_id):
        session = await harness.session(session_id)
        async with session, session.turn("Refund order 7", turn_id="turn") as turn:
            await agent(turn, tool)

    async def gate_of(session_id):
        async with harness.watch(session_id) as stream:
            async for event, _ in stream:
                if isinstance(event, hr.GateOpened):
                    return event.gate.id
        raise AssertionError("no gate opened")

    harness = await hr.connect(store)
    runs = {name: asyncio.create_task(run(name)) for name in (*KILLED, "approved")}
    gates = {name: await gate_of(name) for name in runs if name != "thinking"}
    runs["approved"].cancel()
    await asyncio.wait([runs["approved"]])
    for name in ("approved", "paying"):
        await harness.answer(name, gates[name], "approve", by="ops")
    for _ in ("paying", "thinking"):
        await stalled.acquire()
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
