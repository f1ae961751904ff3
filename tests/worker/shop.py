"""A plain agent loop whose model and tools a test can count, hold up and break."""

import asyncio
import itertools
from collections import defaultdict

import harness_replay as hr


class Shop:
    """The model asks for `lookup`, then for `refund`, which needs approval, and then replies."""

    def __init__(self):
        self.calls = []
        self.seen = []
        self.failures = {}
        self._held = {}
        self.reached = defaultdict(asyncio.Event)

    def hold(self, name):
        """Calls of this name wait until the event that this gives is set."""
        return self._held.setdefault(name, asyncio.Event())

    async def _call(self, name):
        self.calls.append(name)
        self.reached[name].set()
        if name in self._held:
            await self._held[name].wait()
        if name in self.failures:
            raise self.failures.pop(name)
        return f"{name} ok"

    async def __call__(self, turn):
        self.seen.append((turn.prompt, turn.by, turn.context))
        for n in itertools.count():

            async def model(request, n=n):
                turn.delta(f"Step {n}.")
                await self._call(f"model {n}")
                tools = ["lookup", "refund"][n : n + 1] if turn.prompt == "refund" else []
                calls = [hr.ToolCallBlock(name, name, {}) for name in tools]
                return hr.Message("assistant", [hr.TextBlock(f"Step {n}."), *calls])

            reply = await turn.model(f"reply-{n}", model, await turn.history())
            if not (calls := [b for b in reply.blocks if isinstance(b, hr.ToolCallBlock)]):
                return
            (call,), result = calls, "Denied."
            if call.name == "lookup":
                result = await turn.repeatable("lookup", self._call, "lookup", tool_call_id=call.id)
            elif (await turn.ask("ask", "Refund?", tool_call_id=call.id)).approved:
                result = await turn.once("refund", self._call, "refund", tool_call_id=call.id)
            await turn.step(hr.Message.tool_result(call.id, result), key=f"result-{n}")


WHOLE_REFUND = ["model 0", "lookup", "model 1", "refund", "model 2"]


async def approve(harness, turn_id, session_id="chat"):
    await harness.wait(session_id, turn_id)
    (gate,) = await harness.open_gates(session_id)
    await harness.answer(session_id, gate.id, "approve")


async def statuses(harness, session_id="chat"):
    return [turn.status for turn in (await harness.transcript(session_id)).turns]


async def texts(harness, session_id="chat"):
    messages = (await harness.transcript(session_id)).messages()
    return [message.text for message in messages if message.role != "tool"]


async def types(harness, session_id="chat"):
    return [event.type async for event, _ in harness.history(session_id)]


async def until(harness, kind, session_id="chat", times=1):
    async with harness.watch(session_id) as stream:
        async for event, _ in stream:
            if isinstance(event, kind) and not (times := times - 1):
                return event
    raise AssertionError(f"the stream ended before {kind.__name__}")
