"""An agent that waits for an approval, is killed, and finishes in a new process.

    python examples/resumed_agent.py [STORE]

It needs no API key: `ask_model` stands in for a provider.
"""

import asyncio
import itertools
import sys
import tempfile
import uuid

import harness_replay as hr

SYSTEM = "You are a support agent. You may refund orders."


async def ask_model(request):
    print("  the model is called", flush=True)
    last = request["messages"][-1]
    if last.role == "user":
        # As with a real model, a second call would give another id.
        call = hr.ToolCallBlock(f"call-{uuid.uuid4().hex[:8]}", "refund", {"order": 7})
        return hr.Message("assistant", [hr.TextBlock("Let me refund that."), call])
    return hr.Message.assistant(f"Done: {last.blocks[0].text}")


async def refund(arguments):
    print("  the refund is paid", flush=True)
    return f"$40 refunded on order {arguments['order']}."


TOOLS = {"refund": refund}


async def agent(turn):
    for n in itertools.count():
        request = {"system": SYSTEM, "messages": await turn.history()}
        reply = await turn.model(f"reply-{n}", ask_model, request)
        calls = [block for block in reply.blocks if isinstance(block, hr.ToolCallBlock)]
        if not calls:
            return
        for call in calls:
            key = f"{n}-{call.id}"
            answer = await turn.ask(f"ask-{key}", f"Run {call.name}?", tool_call_id=call.id)
            result = "Denied."
            if answer.approved:
                tool = TOOLS[call.name]
                result = await turn.once(f"run-{key}", tool, call.arguments, tool_call_id=call.id)
            await turn.step(hr.Message.tool_result(call.id, result), key=f"result-{key}")


async def run_agent(store, session_id, how):
    """What each of the two child processes does."""
    async with (
        hr.connect(store) as harness,
        harness.session(session_id) as session,
        session.turn("Refund order 7") if how == "start" else session.resume() as turn,
    ):
        await agent(turn)


async def main(store):
    session_id = f"chat-{uuid.uuid4().hex[:8]}"

    def spawn(how):
        return asyncio.create_subprocess_exec(sys.executable, __file__, store, session_id, how)

    async with hr.connect(store) as harness:
        print("A process starts the turn.", flush=True)
        async with harness.watch(session_id) as stream:
            first = await spawn("start")
            gate = await anext(e.gate async for e, _ in stream if isinstance(e, hr.GateOpened))
        first.kill()
        await first.wait()
        print(f"It asked {gate.title!r} and was killed. A person approves.", flush=True)
        await harness.answer(session_id, gate.id, "approve", by="ops")

        print("A new process resumes the turn.", flush=True)
        await (await spawn("resume")).wait()
        transcript = await harness.transcript(session_id)
        print(f"The turn is {transcript.turns[0].status}. {transcript.messages()[-1].text}")


if __name__ == "__main__":
    if len(sys.argv) == 4:
        asyncio.run(run_agent(*sys.argv[1:]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else scratch))
