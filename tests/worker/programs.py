"""Agents for workers in processes of their own. They note each call in the file `$LEDGER`."""

import asyncio
import os
import signal
import sys

import harness_replay as hr


def note(*words):
    with open(os.environ["LEDGER"], "a") as ledger:
        ledger.write(" ".join(map(str, words)) + "\n")


async def conversation(turn):
    """Three model calls and two tools. A tool ends once the test has made its prompt's file."""

    async def model(request):
        turn.delta("Thinking.")
        await asyncio.sleep(0.01)
        return hr.Message.assistant(f"{turn.prompt}.{request}")

    async def tool(n):
        note(turn.session_id, turn.prompt, n, os.getpid())
        while not os.path.exists(f"{os.environ['LEDGER']}.{turn.prompt}"):
            await asyncio.sleep(0.05)

    for n in range(2):
        await turn.model(f"reply-{n}", model, n)
        await turn.once(f"tool-{n}", tool, n)
    await turn.model("reply-2", model, 2)


async def poisoned(turn):
    """The turn of the session "poison" kills its process, in less time than the others need."""

    async def model(request):
        note(turn.session_id)
        await asyncio.sleep(0.2 if turn.session_id == "poison" else 0.8)
        if turn.session_id == "poison":
            if turn.prompt == "exit":
                sys.exit(1)
            os.kill(os.getpid(), signal.SIGKILL)
        return hr.Message.assistant("Done.")

    await turn.model("reply", model, None)


async def echo(turn):
    if turn.prompt == "ask":
        await turn.ask("ask", "Go on?")
    if turn.prompt == "fail" and not os.path.exists(os.environ["LEDGER"]):
        note("failed")
        raise ConnectionError("529")
    await turn.step(f"{turn.prompt} from {turn.by} with {turn.context}", key="reply")
