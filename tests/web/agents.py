"""A scripted agent. The first word of a prompt picks the script.

It meets its test through files, so that it works the same in any process.
"""

import asyncio
import json
import os
from pathlib import Path

import harness_replay as hr
from tests.support.events import Note

FIRST_HALF, SECOND_HALF = "The quick brown fox 🦊 ", "jumps over the lazy dog."
SENTENCE = FIRST_HALF + SECOND_HALF
SECRET = "4111-secret"


def calling(text, *calls):
    return hr.Message("assistant", [*([hr.TextBlock(text)] if text else []), *calls])


class Agent:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)

    def release(self, name="go"):
        (self.folder / name).touch()

    def noted(self, what):
        """The id of the process, for each time that this happened."""
        path = self.folder / f"{what}.log"
        return [int(pid) for pid in path.read_text().split()] if path.exists() else []

    async def __call__(self, turn):
        self._note("run")
        await getattr(self, turn.prompt.split()[0])(turn)

    def _note(self, what):
        with open(self.folder / f"{what}.log", "a") as log:
            print(os.getpid(), file=log)

    async def _until(self, name="go"):
        while not (self.folder / name).exists():
            await asyncio.sleep(0.01)

    async def _say(self, turn, key, text, *calls):
        for word in text.split(" "):
            turn.delta(word if text.startswith(word) else f" {word}")
            await asyncio.sleep(0.005)
        await turn.step(calling(text, *calls), key=key)

    async def _pay(self, order):
        self._note("refund")
        return {"refunded": 40, "card": SECRET}

    async def echo(self, turn):
        await turn.step(f"{turn.prompt} ({len(await turn.history())})")

    async def slow(self, turn):
        await turn.step("One moment.")
        turn.delta(FIRST_HALF)
        await self._until()
        turn.delta(SECOND_HALF)
        await self._until("finish")
        await turn.step()

    async def fail(self, turn):
        turn.delta("So far")
        raise RuntimeError(SECRET)

    async def refund(self, turn, *, pause=False):
        call = hr.ToolCallBlock("c1", "refund", {"order": 7})
        await self._say(turn, "intro", "Let me check.", call)
        question = {"private": {"card": SECRET}, "tool_call_id": "c1"}
        if pause and not turn.resumed:
            await turn.open_gate("refund", "Refund $40?", "Order 7", **question)
            return
        answer = await turn.ask("refund", "Refund $40?", "Order 7", **question)
        if answer.action == "approve":
            await turn.once("refund", self._pay, 7, tool_name="refund", tool_call_id="c1")
            await turn.step(hr.Message.tool_result("c1", json.dumps({"refunded": 40})), key="paid")
        await self._say(turn, "end", "Refunded." if answer.action == "approve" else "Declined.")

    async def pause(self, turn):
        await self.refund(turn, pause=True)

    async def unstored(self, turn):
        """A draft that is open across a gate, which belongs to no tool call."""
        turn.delta("Before. ")
        answer = await turn.ask("name", "Your name?", actions=["answer"])
        turn.delta(f"Hello, {answer.text}.")

    async def sequence(self, turn):
        """Two calls in one step, asked about one after the other. Both reuse one id."""
        for round_ in range(2):
            calls = [hr.ToolCallBlock(name, name, {"round": round_}) for name in ("a", "b")]
            await turn.step(calling(f"Round {round_}.", *calls))
            for call in calls:
                await turn.ask(f"{call.id}{round_}", f"Run {call.id}?", tool_call_id=call.id)
                await turn.step(hr.Message.tool_result(call.id, f"{call.id}{round_}"))

    async def inside(self, turn):
        """Tools that start and only then ask, beside one that does not. Results come last."""
        calls = [hr.ToolCallBlock(name, name, {"__proto__": 1}) for name in ("a", "b", "free")]
        await turn.step(calling("", *calls), key="calls")
        for call in calls:
            await turn.once(f"try {call.id}", asyncio.sleep, 0, tool_call_id=call.id)
        if not turn.resumed:
            for name in ("a", "b"):
                await turn.open_gate(name, f"Run {name}?", tool_call_id=name)
            return
        for name in ("a", "b"):
            await turn.once(f"run {name}", asyncio.sleep, 0, tool_call_id=name)
        await turn.step([hr.Message.tool_result(call.id, f"{call.id}!") for call in calls])
        await turn.step("All done.")

    async def delegate(self, turn):
        async def research():
            async with turn.subagent("r", "Find it.", name="researcher", tool_call_id="c1") as sub:
                await sub.step(calling("Searching.", hr.ToolCallBlock("c1", "search", {"q": "x"})))
                await sub.ask("web", "Search the web?", tool_call_id="c1")
                await sub.step([hr.Message.tool_result("c1", "3 hits"), calling("Found it.")])

        thought = hr.Message(
            "assistant", [hr.ThinkingBlock("Hand it over."), hr.ToolCallBlock("c1", "research")]
        )
        await turn.step(thought)
        await turn.once("research", research, tool_call_id="c1")
        await turn.publish(Note(text="noted"))
        await turn.step([hr.Message.tool_result("c1", "Found it."), calling("Here it is.")])
