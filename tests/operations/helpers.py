import asyncio
import io
import json
import signal
import sys
from pathlib import Path

import asyncpg

from harness_replay.operations import export_session
from tests.support.events import Note

AWKWARD_TEXT = 'NUL \0, line\u2028separator, \r\n, "quotes", é and 😀'
CARD = "4242-secret"


async def refund(order):
    return {"refunded": order}


async def converse(harness, session_id="chat", blob_chars=600_000):
    """Every kind of record, a batch, a blob, and a turn that is paused at a gate."""
    async with harness.session(session_id) as session:
        async with session.turn("Hello") as turn:
            await turn.step(AWKWARD_TEXT)
            await turn.once("first", refund, 1)
        await session.publish(
            Note(text="a", data={"big": 2**70, "small": 1e-7, "z": [None], "a": {}}),
            Note(text="x" * blob_chars),
            Note(text="hidden", visibility="internal"),
        )
        async with session.turn("Refund order 7") as turn:
            return await turn.open_gate("refund", "Refund $40?", private={"card": CARD})


async def add_batches(harness, batches, size=3, chars=0, session_id="chat"):
    async with harness.session(session_id) as session:
        for _ in range(batches):
            await session.publish(*(Note(text="x" * chars, data=n) for n in range(size)))


async def exported(harness, session_id="chat"):
    file = io.BytesIO()
    await export_session(harness, session_id, file)
    return file.getvalue()


async def batch_ends(harness, session_id="chat"):
    lines = map(json.loads, (await exported(harness, session_id)).splitlines())
    return [line["seq"] for line in lines if line.get("end")]


async def ids_in(harness):
    return [info.id for info in await harness.sessions()]


def files_under(root):
    return {path: path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


async def query(url, statement, *args):
    connection = await asyncpg.connect(url, server_settings={"search_path": "harness_replay"})
    try:
        return await connection.fetch(statement, *args)
    finally:
        await connection.close()


async def holds(store, text):
    """Whether the store keeps this text anywhere, in use or not."""
    if not store.startswith("postgresql://"):
        files = files_under(store)
        return any(text.encode() in data or text in path.name for path, data in files.items())
    everything = """SELECT line FROM records UNION ALL SELECT data FROM blobs
        UNION ALL SELECT state FROM checkpoints UNION ALL SELECT request FROM requests
        UNION ALL SELECT convert_to(concat(id), 'UTF8') FROM sessions
        UNION ALL SELECT convert_to(id, 'UTF8') FROM index_labels
        UNION ALL SELECT convert_to(concat(text), 'UTF8') FROM index_passages"""
    return any(text.encode() in row[0] for row in await query(store, everything))


async def run_until_killed(*args):
    """See victim.py."""
    words = [sys.executable, "-m", "tests.operations.victim", *map(str, args)]
    process = await asyncio.create_subprocess_exec(*words, cwd=Path(__file__).parents[2])
    assert await process.wait() == -signal.SIGKILL


async def cancelled_at_each_step(operation):
    """Yields after each cancelled run, each cut off later than the last, until one ends."""
    for turns in (2**n for n in range(40)):
        task = asyncio.create_task(operation())
        for _ in range(turns):
            await asyncio.sleep(0)
            if task.done():
                task.result()
                return
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()
        yield
