"""When connections are scarce: a role's limit, and an application's exhausted pool."""

import asyncio

import asyncpg
import pytest

from tests.postgres.helpers import entry, read_ids, soon, until


@pytest.fixture
def limited_url(sql, role):
    async def limit_to(connections):
        name, url = role
        await sql.execute(
            f"CREATE SCHEMA harness_replay AUTHORIZATION {name};"
            f"ALTER ROLE {name} CONNECTION LIMIT {connections}"
        )
        return url

    return limit_to


async def is_renewed(sql):
    then = await sql.fetchval("SELECT clock_timestamp()")
    await until(lambda: sql.fetchval("SELECT renewed_at > $1 FROM sessions", then))


@pytest.mark.parametrize("limit", [2, 4])
async def test_a_harness_makes_do_with_a_roles_connections(connect, limited_url, limit):
    backend = await connect(await limited_url(limit), outage_seconds=60)
    await backend.relay.start()
    ids = [f"r{n}" for n in range(5)]

    async def converse(name):
        lease = await backend.acquire(name)
        for record_id in ids:
            await lease.append([entry(record_id)])
        # An append that fails, even for want of a connection, is settled in a new epoch.
        return lease.fence.epoch, await read_ids(backend, name)

    assert await soon(asyncio.gather(*(converse(f"s{n}") for n in range(30)))) == [(1, ids)] * 30


async def test_one_of_a_roles_connections_is_kept_for_renewals(connect, limited_url, sql):
    backend = await connect(await limited_url(3), lease_seconds=0.3, outage_seconds=600)
    await backend.acquire("s")
    await asyncio.gather(*(backend.snapshot("s") for _ in range(200)))  # It meets the limit.
    backend._database.attempt_seconds = 600
    waiting = "SELECT count(*) FROM pg_locks WHERE relation = 'records'::regclass AND NOT granted"
    async with sql.transaction():
        await sql.execute("LOCK TABLE records")
        reads = asyncio.gather(*(backend.snapshot("s") for _ in range(20)))
        await until(lambda: sql.fetchval(waiting))
        await is_renewed(sql)
    await reads


async def test_a_lease_is_renewed_past_an_exhausted_pool(connect, postgres_url, sql, caplog):
    async with asyncpg.create_pool(postgres_url, min_size=1, max_size=1) as pool:
        backend = await connect(pool, lease_seconds=0.6)
        lease = await backend.acquire("s")
        async with pool.acquire():
            for _ in range(3):
                await is_renewed(sql)
        await lease.append([entry("a")])
        await backend.aclose()
    assert "cannot renew" not in caplog.text


async def test_a_renewal_queues_in_the_pool_if_the_server_has_no_room(
    connect, limited_url, sql, caplog
):
    async with asyncpg.create_pool(await limited_url(1), min_size=1, max_size=1) as pool:
        backend = await connect(pool, lease_seconds=0.3)
        await backend.acquire("s")
        renewed = asyncio.create_task(is_renewed(sql))

        async def keep_busy():
            while not renewed.done():
                await pool.execute("SELECT pg_sleep(0.01)")

        await asyncio.gather(renewed, keep_busy(), keep_busy())
        await backend.aclose()
    assert "cannot renew" not in caplog.text
