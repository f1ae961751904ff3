"""How soon a worker in another process hears of a prompt or an answer, and its cost when idle."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from statistics import quantiles

import harness_replay as hr
from benchmarks.measure import LEVEL, Bench, Row, check, in_process
from tests.support.postgres import PostgresServer

_STOP = "stop"
_SESSIONS_AT_ONCE = 16


async def _serve(target: str) -> None:
    """A turn's output is the time at which it got its prompt or its answer."""
    stop = asyncio.Event()

    async def agent(turn: hr.Turn) -> None:
        now = time.monotonic()  # One clock for all the processes of a machine.
        if turn.prompt == _STOP:
            stop.set()
        elif turn.prompt == "paused" and not turn.resumed:
            await turn.open_gate("ask", "Go on?")
        elif turn.prompt != "send":
            await turn.ask("ask", "Go on?")
            now = time.monotonic()
        turn.set_output(now)

    async with hr.connect(target) as harness, hr.Worker(harness, agent):
        await stop.wait()


async def _delay(harness: hr.Harness, session_id: str, kind: str) -> float:
    began = time.monotonic()
    turn_id = await harness.send(session_id, kind)
    if kind != "send":
        await harness.wait(session_id, turn_id)
        while kind == "paused" and (await harness.wait(session_id, turn_id)).status != "paused":
            await asyncio.sleep(0.002)
        (gate,) = await harness.open_gates(session_id)
        began = time.monotonic()
        await harness.answer(session_id, gate.id, "approve")
    turn = await harness.wait(session_id, turn_id)
    check("a turn's status", turn.status, "done")
    return 1000 * (float(turn.output) - began)


async def _p99s(target: str, count: int) -> dict[str, float]:
    async with hr.connect(target) as harness, asyncio.TaskGroup() as tasks:
        tasks.create_task(in_process(_serve, target))
        await _delay(harness, "warm-up", "send")
        found = {}
        for kind in ("send", "waiting", "paused"):
            delays = [await _delay(harness, f"{kind}-{n % 20}", kind) for n in range(count)]
            found[kind] = quantiles(delays, n=100, method="inclusive")[-1]
        await harness.send(_STOP, _STOP)
    return found


async def _fill(target: str, count: int) -> None:
    async def wait_at_gates(harness: hr.Harness, first: int) -> None:
        for n in range(first, count, _SESSIONS_AT_ONCE):
            async with (
                harness.session(f"chat-{n}") as session,
                session.turn("Refund", resumable=True) as turn,
            ):
                await turn.open_gate("ask", "Go on?")

    async with hr.connect(target) as harness:
        await asyncio.gather(*(wait_at_gates(harness, n) for n in range(_SESSIONS_AT_ONCE)))
        check("waiting sessions", len(await harness.open_gates()), count)


async def _idle_cost(target: str, settle: float, seconds: float) -> float:
    """Milliseconds of processor time a second, once the search at the start is over."""
    ran: asyncio.Queue[hr.Turn] = asyncio.Queue()
    async with hr.connect(target) as harness, hr.Worker(harness, ran.put):
        await asyncio.sleep(settle)
        before = time.process_time()
        await asyncio.sleep(seconds)
        used = time.process_time() - before
    check("turns run", ran.qsize(), 0)
    return 1000 * used / seconds


async def _rows(bench: Bench, store: str, fresh: Callable[[], str]) -> AsyncIterator[Row]:
    count = bench.size(300, 3)
    rounds = (await bench.interleave({store: lambda: _p99s(fresh(), count)}, at_most=3))[store]
    for kind, label in [
        ("send", "`send`"),
        ("waiting", "`answer` to a turn that waits"),
        ("paused", "`answer` to a paused turn"),
    ]:
        samples = [found[kind] for found in rounds]
        yield Row(f"{label}, until the agent has it, p99, {store}", "ms", samples, under=50)

    few, many = bench.size((200, 2000), (2, 20))
    targets = {few: fresh(), many: fresh()}
    for size, target in targets.items():
        await _fill(target, size)
    times = bench.size((8, 15), (0.05, 0.05))
    costs = await bench.interleave(
        {size: partial(in_process, _idle_cost, target, *times) for size, target in targets.items()},
        at_most=3,
    )
    label = f"Processor time a second of an idle worker, {many:,} waiting sessions, {store}"
    yield Row(label, "ms", costs[many], f"itself with {few:,}", costs[few], times=LEVEL)


async def run(bench: Bench) -> AsyncIterator[Row]:
    async for row in _rows(bench, "files", lambda: str(bench.scratch())):
        yield row
    with PostgresServer() as server:
        async for row in _rows(bench, "PostgreSQL", server.create_database):
            yield row
