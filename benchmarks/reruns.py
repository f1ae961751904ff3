"""What recording a model's requests costs in bytes, and how fast a session is re-run."""

from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from time import perf_counter

import harness_replay as hr
from benchmarks.measure import Bench, Row, check
from benchmarks.workload import SESSION
from harness_replay.testing import Recording

_WINDOW = 20
_SYSTEM = "You help with orders. Be brief, and check before you promise anything. " * 20
_TOOLS = [
    {
        "name": f"tool_{n}",
        "description": f"Does task number {n} for one order, and says what came of it. " * 3,
        "input_schema": {"type": "object", "properties": {f"order_{n}": {"type": "integer"}}},
    }
    for n in range(20)
]


async def _ask_model(request: dict) -> hr.ModelReply:
    last = request["messages"][-1]
    if last.role == "user":
        order = int(last.text.split()[1])
        blocks = [hr.ToolCallBlock(f"call_{order}", "tool_0", {"order": order})]
    else:
        blocks = [hr.TextBlock(f"Good news, and sorry for the wait. {last.blocks[0].text} " * 2)]
    usage = hr.Usage(input_tokens=4000, output_tokens=50)
    return hr.ModelReply(hr.Message("assistant", blocks), "small-1", usage)


async def _lookup(order: int) -> str:
    return f"Order {order} left the warehouse this morning, and should arrive on Thursday."


async def _agent(turn: hr.Turn, limit: int | None) -> None:
    for n in range(2):
        request = {"system": _SYSTEM, "tools": _TOOLS, "messages": await turn.history(limit=limit)}
        call = (await turn.model(f"reply-{n}", _ask_model, request)).blocks[0]
        if isinstance(call, hr.ToolCallBlock):
            result = await turn.once("run", _lookup, tool_call_id=call.id, **call.arguments)
            await turn.step(hr.Message.tool_result(call.id, result), key="result")


async def _record(store: Path, turns: int, limit: int | None, *, requests: bool = True) -> float:
    """Gives the KiB of the journal and its blobs."""
    async with hr.connect(store, record_requests=requests) as harness:
        async with harness.session(SESSION) as session:
            for order in range(turns):
                async with session.turn(f"Order {order} has not come. Where is it?") as turn:
                    await _agent(turn, limit)
        calls = [call async for call in harness.model_calls(SESSION)]
    check("the recorded calls", len(calls), 2 * turns)
    check("the last request", (calls[-1].request or {}).get("tools"), _TOOLS if requests else None)
    files = (path for path in store.rglob("*") if "cache" not in path.relative_to(store).parts)
    return sum(path.stat().st_size for path in files if path.is_file()) / 1024


async def _rerun_rate(recording: Recording, calls: int) -> float:
    started = perf_counter()
    result = await recording.rerun(partial(_agent, limit=_WINDOW))
    seconds = perf_counter() - started
    check("the requests compared", result.model_calls, calls)
    return calls / seconds


async def run(bench: Bench) -> AsyncIterator[Row]:
    turns = bench.size(200, 5)
    for name, limit in [("whole history", None), (f"window of {_WINDOW}", _WINDOW)]:
        bare = await _record(bench.scratch(), turns, limit, requests=False)
        recorded = await _record(store := bench.scratch(), turns, limit)
        label, rule = f"{turns} turns, {name}", ("at most 30% more", recorded <= 1.3 * bare)
        yield Row(label, "KiB", [recorded], "itself with no requests", [bare], rule=rule)
        longer = await _record(bench.scratch(), 10 * turns, limit)
        label, rule = f"{10 * turns:,} turns, {name}", ("at most 11 times", longer <= 11 * recorded)
        yield Row(label, "KiB", [longer], f"itself at {turns}", [recorded], rule=rule)

    async with hr.connect(store) as harness:
        recording = await Recording.capture(harness, SESSION)
    [rates] = (
        await bench.interleave({"ours": partial(_rerun_rate, recording, 2 * turns)})
    ).values()
    rule = ("500 calls/s", sorted(rates)[len(rates) // 2] >= 500)
    yield Row(f"Re-run of {turns} turns, window of {_WINDOW}", "calls/s", rates, rule=rule)
