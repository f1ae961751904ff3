"""A coding agent's session, with a scripted model. `pace` is how long its unit of work takes."""

import asyncio
import contextlib
import struct
import zlib

import harness_replay as hr
from tests.web.agents import calling

SYSTEM = "You are a careful coding agent.\nRun the tests before you say that you are done."
PROMPT = "Orders with a coupon are a cent off. Find out why, and fix it."
OLD = "def total(lines, coupon):\n    return sum(round(x.price * coupon.rate, 2) for x in lines)"
NEW = (
    "def total(lines, coupon):\n"
    "    gross = sum(line.price for line in lines)\n"
    "    return (gross * coupon.rate).quantize(CENT, ROUND_HALF_UP)"
)
ANSWER = f"""Each line was **rounded before** the sum, so the errors added up. `total` now rounds once:

```python
{NEW}  # 19.995 -> 20.00
```

| Order | Before | After |
|---|--:|--:|
| 3 × 6.665 | 20.01 | 20.00 |
| 7 × 1.005 | 7.07 | 7.04 |
"""  # noqa: E501, RUF001
TEST_LOG = "\n".join(f"tests/test_checkout.py::test_case_{n} PASSED" for n in range(2000))


def png(width, height, pixels):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    rows = b"".join(b"\0" + pixels[y * width : (y + 1) * width] for y in range(height))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


class Coder:
    def __init__(self, pace=0):
        self._pace = pace

    async def reply(self, turn, key, text, *calls, work=1):
        async def model(request):
            await asyncio.sleep(self._pace * work)
            sent = 1800 + 410 * len(request["messages"])
            usage = hr.Usage(input_tokens=sent, output_tokens=40 + len(text) // 3)
            return hr.ModelReply(calling(text, *calls), "coder-large", usage)

        await turn.model(key, model, {"system": SYSTEM, "messages": await turn.history()})

    async def use(self, turn, call, result, work=0.3):
        async def tool(**arguments):
            await asyncio.sleep(self._pace * work)
            if isinstance(result, Exception):
                raise result
            return result

        told = hr.Message.tool_result(call.id, "The command failed.", is_error=True)
        with contextlib.suppress(OSError):
            names = {"tool_name": call.name, "tool_call_id": call.id}
            given = await turn.once(call.id, tool, **call.arguments, **names)
            told = hr.Message.tool_result(call.id, given)
        await turn.step(told)

    async def fix(self, harness, session):
        async with session.turn(PROMPT, by="ada") as turn:
            failing = hr.ToolCallBlock("c1", "bash", {"command": "pytest -k coupon"})
            await self.reply(turn, "r1", "I will reproduce it first.", failing)
            await self.use(turn, failing, OSError("exit 1: assert 20.01 == 20.00"), 1.2)
            async with turn.subagent("explore", name="explorer") as sub:
                read = hr.ToolCallBlock("c2", "read_file", {"path": "shop/checkout.py"})
                await self.reply(sub, "r1", "", read, work=0.6)
                await self.use(sub, read, OLD)
            arguments = {"path": "shop/checkout.py", "old": OLD, "new": NEW}
            edit = hr.ToolCallBlock("c3", "edit_file", arguments)
            tests = hr.ToolCallBlock("c4", "bash", {"command": "pytest -v"})
            await self.reply(turn, "r2", "", edit, tests, work=1.8)
            gate = await turn.open_gate("edit", "Edit shop/checkout.py?", tool_call_id="c3")
            await asyncio.sleep(self._pace * 2)
            await harness.answer(session.id, gate.id, "approve", by="ada")
            await self.use(turn, edit, "Edited.")
            await self.use(turn, tests, TEST_LOG, 1.5)
            await self.reply(turn, "r3", ANSWER, work=1.4)

    async def push(self, session):
        async with session.turn("Push it.", by="ada") as turn:
            arguments = {"remote": "origin", "branch": "fix/coupon-rounding"}
            await self.reply(turn, "r1", "", hr.ToolCallBlock("c1", "git_push", arguments))
            terms = {"arguments": arguments, "editable": ["branch"], "tool_call_id": "c1"}
            await turn.open_gate("push", "Push the fix?", **terms)

    async def fail(self, session):
        async def refuse(request):
            raise RuntimeError("400: the prompt has 212,004 tokens, and the model takes 200,000")

        with contextlib.suppress(RuntimeError):
            async with session.turn("Summarise the release.", by="viewer") as turn:
                await turn.model("r1", refuse, {"system": SYSTEM, "messages": await turn.history()})
