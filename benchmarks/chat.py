"""Loading the last messages of a chat must cost the same however long the chat is."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from statistics import median
from time import perf_counter

import httpx

import harness_replay as hr
from benchmarks import workload
from benchmarks.measure import LEVEL, Bench, Row, check
from harness_replay.web import create_app

_LOADS = 9


async def _anyone(*_: object) -> bool:
    return True


async def _converse(harness: hr.Harness, turns: int) -> None:
    call = hr.Message("assistant", [hr.ToolCallBlock("c", "refund", {"order": 7})])
    async with harness.session(f"chat-{turns}") as session:
        for number in range(turns):
            async with session.turn("Refund it", turn_id=str(number)) as turn:
                await turn.step(call)
                gate = await turn.open_gate("refund", "Refund $40?", tool_call_id="c")
                await session.answer(gate.id, "approve")
                await turn.once("refund", asyncio.sleep, 0, tool_call_id="c")
                await turn.step([hr.Message.tool_result("c", "ok"), *workload.step(0).messages])


async def _load_ms(client: httpx.AsyncClient, turns: int, limit: int) -> float:
    samples = []
    for _ in range(_LOADS):
        started = perf_counter()
        response = await client.get(f"/chat/chat-{turns}/messages", params={"limit": limit})
        samples.append((perf_counter() - started) * 1000)
        prompts = [message["id"] for message in response.json()[::2]]
        check("the prompts", prompts, [str(n) for n in range(turns - limit // 2, turns)])
    return median(samples)


async def run(bench: Bench) -> AsyncIterator[Row]:
    few, limit = bench.size((200, 50), (4, 4))
    many = 10 * few
    async with hr.connect(bench.scratch()) as harness:
        for turns in (few, many):
            await _converse(harness, turns)
        transport = httpx.ASGITransport(create_app(harness, authorize=_anyone))
        async with httpx.AsyncClient(transport=transport, base_url="http://chat") as client:
            ms = await bench.interleave(
                {turns: partial(_load_ms, client, turns, limit) for turns in (few, many)}
            )
    label = f"Load the last {limit} messages of {many:,} turns"
    yield Row(label, "ms", ms[many], f"itself at {few:,}", ms[few], LEVEL)
