import asyncio
import time

import pytest

from harness_replay.backends.postgres.database import POOL_CONNECTIONS
from harness_replay.backends.postgres.lease import new_holder
from harness_replay.errors import LeaseLostError
from harness_replay.journal.backend import Checkpoint
from tests.postgres.helpers import entry, expire_leases, read_ids, soon, until


async def test_of_racing_writers_one_gets_the_lease(connect, sql):
    backends = [await connect() for _ in range(4)]
    for _ in range(10):
        leases = await asyncio.gather(*(backend.acquire("s") for backend in backends))
        [lease] = [lease for lease in leases if lease is not None]
        await lease.release(None)


async def test_one_statement_renews_every_lease(connect, sql):
    backend = await connect(lease_seconds=0.3)
    for n in range(20):
        await backend.acquire(f"s{n}")

    async def renewed_together():
        return await sql.fetchval("SELECT count(DISTINCT xmin::text) = 1 FROM sessions")

    await until(renewed_together)


async def test_an_expired_lease_that_nobody_took_goes_on(connect, sql):
    backend = await connect(lease_seconds=600)
    lease = await backend.acquire("s")
    await expire_leases(sql)
    await backend.remember("s", Checkpoint(0, b"{}", True))
    assert await backend.unsettled_ids() == []
    await lease.append([entry("a")])
    assert await read_ids(backend, "s") == ["a"]
    assert await backend.unsettled_ids() == ["s"]


@pytest.mark.parametrize("first_try", ["append", "put_blob"])
async def test_a_deposed_writer_changes_nothing(connect, sql, first_try):
    backend = await connect(lease_seconds=600)
    old = await backend.acquire("s")
    await expire_leases(sql)
    new = await backend.acquire("s")
    with pytest.raises(LeaseLostError):
        await (old.append([entry("old")]) if first_try == "append" else old.put_blob("k", b"x"))
    await old.save(Checkpoint(0, b"{}", True))
    await old.release(Checkpoint(0, b"{}", True))
    head = (await backend.heads(["s"], checkpoints=True))["s"]
    assert (head.held, head.checkpoint) == (True, None)
    await new.append([entry("new")])
    assert await read_ids(backend, "s") == ["new"]
    assert await sql.fetchval("SELECT count(*) FROM blobs") == 0


async def test_a_deposed_writer_is_not_credited_with_its_successors_append(connect, sql):
    backend = await connect(lease_seconds=600)
    old = await backend.acquire("s")
    await expire_leases(sql)
    new = await backend.acquire("s")
    results = await asyncio.gather(
        old.append([entry("old")]), new.append([entry("new")]), return_exceptions=True
    )
    assert [type(result) for result in results] == [LeaseLostError, type(None)]


async def test_a_renewal_that_finds_the_lease_taken_says_so(connect, sql):
    backend = await connect(lease_seconds=0.3)
    taken, kept = await backend.acquire("taken"), await backend.acquire("kept")
    lost = asyncio.Queue()
    kept.on_lost(lambda: lost.put_nowait("kept"))
    taken.on_lost(lambda: lost.put_nowait("taken"))
    await sql.execute("UPDATE sessions SET holder = $1 WHERE id = 'taken'", new_holder())
    assert await soon(lost.get()) == "taken"
    await kept.append([entry("a")])
    assert lost.empty()


async def test_a_lease_runs_anew_from_a_restart(connect, crashable_server):
    url = crashable_server.create_database()
    dead = await connect(url, lease_seconds=600)
    await dead.acquire("s")
    await dead.aclose()
    age = "UPDATE harness_replay.sessions SET renewed_at = now() - interval '1 day'"
    crashable_server.sql(f"{age}; CHECKPOINT", url)
    crashable_server.restart()
    backend = await connect(url)
    assert await backend.acquire("s") is None
    crashable_server.sql("UPDATE harness_replay.sessions SET lease = '0.2 seconds'", url)
    await until(lambda: backend.acquire("s"))


async def test_a_lease_runs_anew_from_the_end_of_a_long_recovery(connect, proxy, sql):
    await (await connect(lease_seconds=600)).acquire("s")
    watcher, unaware = await connect(proxy.url), await connect()
    proxy.refuse()
    # The server's own start lies a lease and more back, as after a recovery that took that long.
    await sql.execute(
        "UPDATE sessions SET renewed_at = '2000-01-01', lease = now() - pg_postmaster_start_time()"
    )
    asking = asyncio.create_task(watcher.heads(["s"]))

    async def seen_down():
        return watcher._database.uptime_seconds < 60

    await until(seen_down)
    await proxy.accept()
    assert (await soon(asking))["s"].held
    assert not (await unaware.heads(["s"]))["s"].held


async def test_a_refused_listening_connection_prolongs_no_lease(connect, proxy, sql):
    await (await connect(lease_seconds=600)).acquire("s")
    backend = await connect(listen_url=proxy.url)
    proxy.refuse()
    await backend.relay.start()
    await sql.execute(
        "UPDATE sessions SET renewed_at = '2000-01-01', lease = now() - pg_postmaster_start_time()"
    )
    assert await backend.acquire("s") is not None


async def test_renewals_do_not_queue_behind_slow_reads(connect, sql):
    backend = await connect(lease_seconds=0.3, outage_seconds=600)
    await backend.acquire("s")
    backend._database.attempt_seconds = 600
    waiting = (
        "SELECT count(*) >= $1 FROM pg_locks WHERE relation = 'records'::regclass AND NOT granted"
    )
    async with sql.transaction():
        await sql.execute("LOCK TABLE records")
        reads = asyncio.gather(*(backend.snapshot("s") for _ in range(2 * POOL_CONNECTIONS)))
        await until(lambda: sql.fetchval(waiting, POOL_CONNECTIONS - 1))
        then = await sql.fetchval("SELECT clock_timestamp()")
        await until(lambda: sql.fetchval("SELECT renewed_at > $1 FROM sessions", then))
    await reads


@pytest.mark.parametrize("then", ["wait", "release"])
async def test_a_loop_that_is_blocked_past_the_lease_is_named(connect, caplog, then):
    lease = await (await connect(lease_seconds=0.3)).acquire("s")
    time.sleep(0.35)
    await (lease.release(None) if then == "release" else asyncio.sleep(0.01))
    assert "event loop was blocked" in caplog.text
    assert "asyncio.to_thread" in caplog.text and "lease_seconds" in caplog.text


async def test_the_loop_is_not_blamed_for_an_outage_or_without_a_lease(connect, proxy, caplog):
    backend = await connect(proxy.url, lease_seconds=1)
    await (await backend.acquire("s")).release(None)
    time.sleep(1.1)
    await backend.acquire("s")
    proxy.silent = True

    async def renewal_failed():
        return "cannot renew" in caplog.text

    await until(renewal_failed)
    proxy.refuse()
    assert "event loop" not in caplog.text
