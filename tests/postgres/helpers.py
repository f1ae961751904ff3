import asyncio

import msgspec

from harness_replay.journal.backend import Entry

PATIENCE_SECONDS = 60
SECRET = "hunter2"


def entry(record_id, size=0):
    return Entry("event", record_id, b'"%b"' % (b"x" * size))


async def write(backend, session_id, count, size=0):
    """A released session with the records r1, r2 and so on."""
    lease = await backend.acquire(session_id)
    await lease.append([entry(f"r{seq}", size) for seq in range(1, count + 1)])
    await lease.release(None)


async def read_ids(backend, session_id, into=None):
    """As a cursor reads: `into` keeps what came before an error."""
    ids = [] if into is None else into
    snapshot = await backend.snapshot(session_id)
    while len(ids) < snapshot.tip:
        page = await snapshot.read(len(ids) + 1, snapshot.tip)
        ids += [msgspec.json.decode(line)["id"] for line in page.splitlines()]
    if snapshot.fault is not None:
        raise snapshot.fault
    return ids


async def until(probe):
    """Poll for what gives no signal, such as the database's clock. Gives the true value."""
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not (value := await probe()):
            await asyncio.sleep(0.02)
    return value


async def soon(awaitable):
    async with asyncio.timeout(PATIENCE_SECONDS):
        return await awaitable


async def expire_leases(sql):
    """As if their holders had been silent for long."""
    await sql.execute("UPDATE sessions SET lease = '0'")
