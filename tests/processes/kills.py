"""SIGKILL a busy writer at random moments and check what it leaves. The soak starts here."""

import asyncio
import contextlib
import random
import tempfile
from collections import Counter
from pathlib import Path

import asyncpg

import harness_replay as hr
from tests.processes import programs
from tests.processes.archive_kills import survive_archive_kills
from tests.processes.children import PATIENCE_SECONDS, Child
from tests.processes.programs import SESSION
from tests.processes.worker_kills import survive_worker_kills
from tests.support.events import EVENTS, Note, collect, records

KILLS_PER_RUN = 4


async def finish_turns(harness, ledger):
    """What an application does after a crash. Gives the state that the last turn was found in."""
    async with harness.session(SESSION, wait=PATIENCE_SECONDS) as session:
        turns = (await session.transcript()).turns
        if not turns or turns[-1].status != "paused":
            return turns[-1].status if turns else "not begun"
        for gate in session.open_gates:
            await session.answer(gate.id, "approve")
        try:
            async with session.resume() as turn:
                assert turn.private == {"refund": programs.CARD}
                await programs.refund_flow(turn, ledger)
        except hr.OutcomeUnknownError:
            return "resumed, outcome unknown"
        return "resumed"


async def survive_kills(target, ledger, seed, kills):
    rng, acknowledged, watched, tally = random.Random(seed), {}, [], Counter()

    async def watch(stream):
        async for event, seq in stream:
            watched.extend([(event, seq)] if seq else [])
            if isinstance(event, Note) and event.text == "the end":
                return

    async with (
        hr.connect(target, events=EVENTS) as harness,
        hr.connect(target, events=EVENTS, read_only=True) as onlooker,
        onlooker.watch(SESSION) as stream,
        asyncio.timeout(PATIENCE_SECONDS * kills),
        asyncio.TaskGroup() as tasks,
    ):
        tasks.create_task(watch(stream))
        for _ in range(kills):
            with Child(programs.work_until_killed, target, ledger, rng.random()) as writer:
                for batch in await writer.kill_after(rng.randrange(1, 40), rng.random() * 0.003):
                    acknowledged |= batch
            tally["unfinished writes left"] += _is_torn(target)
        tally[f"last turn: {await finish_turns(harness, ledger)}"] += 1
        async with harness.session(SESSION) as session:
            await session.publish(Note(text="the end", data=[0, 1]))
        stored = await records(harness, SESSION)
        history = await collect(harness.history(SESSION))
        listing = await harness.sessions()

    ids = {seq: record.id for record, seq in stored}
    assert list(ids) == list(range(1, len(stored) + 1))
    assert len(set(ids.values())) == len(ids)
    assert acknowledged.items() <= ids.items()
    assert watched == history
    places = {seq: event.data for event, seq in history if isinstance(event, Note)}
    for seq, (place, size) in places.items():
        assert places.get(seq - place) == [0, size]
        assert places.get(seq - place + size - 1) == [size - 1, size]
    starts = ledger.read_text().split()
    assert len(starts) == len(set(starts))
    assert set(starts) <= {e.turn_id for e, _ in history if isinstance(e, hr.ToolStarted)}
    assert [(info.state, info.last_seq) for info in listing] == [("idle", len(stored))]
    return tally + Counter({"acknowledged events": len(acknowledged), "tool starts": len(starts)})


def _is_torn(target):
    with contextlib.suppress(OSError):  # Not a directory store.
        return not Path(target, "sessions", f"{SESSION}.jsonl").read_bytes().endswith(b"\n")
    return False


_VICTIMS = {
    "a writer": survive_kills,
    "a worker": survive_worker_kills,
    "forks and redactions": survive_archive_kills,
}


@contextlib.asynccontextmanager
async def _database(server_url, name):
    connection = await asyncpg.connect(server_url)
    try:
        await connection.execute(f"CREATE DATABASE {name}")
        yield f"{server_url.rpartition('/')[0]}/{name}"
        await connection.execute(f"DROP DATABASE {name} WITH (FORCE)")
    finally:
        await connection.close()


def kill_at_random(server_url, seed):
    """Six seeds in a row kill each victim on each store."""
    victim, store = list(_VICTIMS)[seed % 3], ("files", "PostgreSQL")[seed % 2]

    async def run(directory):
        ledger = Path(directory, "ledger")
        ledger.touch()
        on_files = contextlib.nullcontext(f"{directory}/store")
        async with on_files if store == "files" else _database(server_url, f"s{seed}") as target:
            return await _VICTIMS[victim](target, ledger, seed, KILLS_PER_RUN)

    with tempfile.TemporaryDirectory() as directory:
        return asyncio.run(run(directory)) + Counter(
            {f"kills of {victim} on {store}": KILLS_PER_RUN}
        )
