"""The end of `asyncio.run` cancels every task, the library's too, even before its first step."""

import asyncio
import contextlib
import subprocess
import sys

import asyncpg
import pytest

from tests.postgres.helpers import PATIENCE_SECONDS, entry, soon, until
from tests.postgres.test_relay import listening

ABANDONING_PROGRAM = """
import asyncio, sys
import harness_replay as hr

async def slow_to_end():
    try:
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(float(sys.argv[2]))

async def main():
    global harness, session, task
    harness = await hr.connect(sys.argv[1])
    session = await harness.session("chat")
    task = asyncio.create_task(slow_to_end())
    await asyncio.sleep(0)

asyncio.run(main())
"""


@contextlib.contextmanager
def then_cancel_new_tasks():
    before = asyncio.all_tasks()
    yield
    for task in asyncio.all_tasks() - before:
        task.cancel()


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


@pytest.mark.parametrize("steps", range(1, 5))
async def test_appends_go_on_after_their_sender_was_cancelled(connect, steps):
    backend = await connect()
    cut_off, later = await backend.acquire("a"), await backend.acquire("b")
    with then_cancel_new_tasks():
        doomed = asyncio.create_task(cut_off.append([entry("x")]))
        await turns(steps)
    await asyncio.wait([doomed])
    await soon(later.append([entry("y")]))
    assert later.tip == 1


async def test_a_cancelled_statement_gives_its_connection_back(connect, postgres_url):
    pool = await asyncpg.create_pool(postgres_url, min_size=1, max_size=1)
    try:
        backend = await connect(pool)
        for steps in range(1, 12):
            with then_cancel_new_tasks():
                doomed = asyncio.create_task(backend.heads(["s"]))
                await turns(steps)
            await asyncio.wait([doomed])
            assert await soon(pool.fetchval("SELECT 1")) == 1
    finally:
        pool.terminate()


async def test_a_lease_is_renewed_after_every_task_was_cancelled(connect, sql):
    backend = await connect(lease_seconds=0.3)
    with then_cancel_new_tasks():
        await backend.acquire("s")
    then = await sql.fetchval("SELECT clock_timestamp()")
    await until(lambda: sql.fetchval("SELECT renewed_at > $1 FROM sessions", then))


async def test_the_relay_listens_again_after_every_task_was_cancelled(connect):
    backend, other = await connect(), await connect()
    await other.relay.start()
    with then_cancel_new_tasks():
        heard = await listening(backend, "s")
    assert await soon(heard.get()) is None
    other.relay.send("s", b"1")
    assert await soon(heard.get()) == b"1"


@pytest.mark.parametrize("cleanup_seconds", ["0", "1"])
def test_a_program_that_closes_nothing_exits_quietly(postgres_url, cleanup_seconds):
    words = [sys.executable, "-c", ABANDONING_PROGRAM, postgres_url, cleanup_seconds]
    result = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert (result.returncode, result.stderr) == (0, "")
