"""Real standbys: addresses that lead to one, and a promotion under load."""

import asyncio
import contextlib
import os
import signal

import asyncpg
import pytest

import harness_replay as hr
from tests.postgres import workers
from tests.postgres.helpers import entry, read_ids, soon, until, write
from tests.postgres.proxy import Proxy
from tests.postgres.test_processes import stop_and_compare
from tests.postgres.test_relay import listening
from tests.support import programs
from tests.support.events import EVENTS
from tests.support.postgres import PostgresServer, free_port


@contextlib.contextmanager
def primary_and_standby(**settings):
    programs.require("postgres")
    with (
        PostgresServer(fsync="off", **settings) as primary,
        PostgresServer(standby_of=primary, fsync="off") as standby,
    ):
        yield primary, standby


async def says(server, query):
    """Wait until a query gives a true value."""

    async def is_true():
        return await asyncio.to_thread(server.sql, query) == "t"

    await until(is_true)


def url_of(*ports, database="postgres"):
    return f"postgresql://postgres@{','.join(f'127.0.0.1:{port}' for port in ports)}/{database}"


@pytest.fixture(scope="module")
def pair():
    with primary_and_standby() as servers:
        yield servers


@pytest.fixture
def postgres_url(pair):
    return pair[0].create_database()


@pytest.fixture
async def stale_url(pair, postgres_url, connect):
    """The standby's URL. It has one record of session "s", and the primary has two."""
    primary, standby = pair
    backend = await connect()
    lease = await backend.acquire("s")
    await lease.append([entry("r1")])
    position = primary.sql("SELECT pg_current_wal_lsn()")
    await says(standby, f"SELECT pg_last_wal_replay_lsn() >= '{position}'")
    standby.sql("SELECT pg_wal_replay_pause()")
    await says(standby, "SELECT pg_get_wal_replay_pause_state() = 'paused'")
    await lease.append([entry("r2")])
    await lease.release(None)
    yield standby.url(postgres_url.rpartition("/")[2])
    standby.sql("SELECT pg_wal_replay_resume()")


async def met_no_primary(backend):
    async def noticed():
        return backend._database.uptime_seconds < 60

    await until(noticed)


@pytest.mark.parametrize("own_pool", [False, True])
async def test_calls_wait_while_the_address_leads_to_a_standby(
    connect, proxy, postgres_url, stale_url, own_pool
):
    async with asyncpg.create_pool(proxy.url, min_size=0, max_size=3) as pool:
        backend = await connect(pool if own_pool else proxy.url)
        lease = await backend.acquire("t")
        heard = await listening(backend, "t")
        proxy.point_at(stale_url)
        calls = asyncio.gather(lease.append([entry("a")]), read_ids(backend, "s"))
        await met_no_primary(backend)
        assert not calls.done()
        # As when a name resolves anew: the connections that exist stay where they are.
        proxy.point_at(postgres_url, cut=False)
        assert await soon(calls) == [None, ["r1", "r2"]]
        assert await read_ids(backend, "t") == ["a"]
        assert await soon(heard.get()) is None
        await backend.aclose()


@pytest.mark.parametrize("own_pool", [False, True])
async def test_a_writer_that_starts_at_a_standby_moves_to_the_primary(
    connect, proxy, postgres_url, stale_url, own_pool, caplog
):
    proxy.point_at(stale_url)
    async with asyncpg.create_pool(proxy.url, min_size=3, max_size=3) as pool:
        backend = await connect(pool if own_pool else proxy.url)
        assert "leads to a standby" in caplog.text
        proxy.point_at(postgres_url, cut=False)
        await soon(write(backend, "t", 1))
        reads = await asyncio.gather(*(read_ids(backend, "s") for _ in range(5)))
        assert reads == [["r1", "r2"]] * 5


async def test_a_standby_that_stays_is_named_as_the_cause(connect, stale_url):
    backend = await connect(stale_url, outage_seconds=0.2)
    with pytest.raises(hr.StoreError, match=r"gave up.*a standby"):
        await soon(backend.acquire("t"))


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize(
    "form",
    [
        "postgresql://postgres@127.0.0.1:{0},127.0.0.1:{1},127.0.0.1:{2}/{db}",
        "postgresql://postgres@/{db}?host=127.0.0.1,127.0.0.1,127.0.0.1&port={0},{1},{2}",
        "postgresql://postgres@/{db}?host=127.0.0.1:{0}&host=127.0.0.1:{2}&host=127.0.0.1:{1}",
        "postgresql://postgres@127.0.0.1:{1},127.0.0.1:{2}/{db}?target_session_attrs=read-write",
    ],
)
async def test_the_primary_is_found_among_several_hosts(connect, pair, stale_url, form, read_only):
    ports = free_port(), pair[1].port, pair[0].port
    url = form.format(*ports, db=stale_url.rpartition("/")[2])
    assert await read_ids(await connect(url, read_only=read_only), "s") == ["r1", "r2"]


async def test_hosts_from_the_environment_are_searched_too(connect, pair, stale_url, monkeypatch):
    monkeypatch.setenv("PGHOST", f"127.0.0.1:{pair[1].port},127.0.0.1:{pair[0].port}")
    backend = await connect(f"postgresql:///{stale_url.rpartition('/')[2]}?user=postgres")
    assert await read_ids(backend, "s") == ["r1", "r2"]


async def test_a_silent_host_does_not_hide_the_next(connect, pair, proxy):
    proxy.silent = True
    url = proxy.url.replace("/db", f",127.0.0.1:{pair[0].port}/db")
    backend = await soon(connect(f"{url}?connect_timeout=1", outage_seconds=3600))
    await soon(write(backend, "s", 1))
    assert proxy.accepted == 1


async def test_a_reader_may_choose_a_standby(connect, pair, stale_url):
    both = url_of(pair[0].port, pair[1].port, database=stale_url.rpartition("/")[2])
    for url in (stale_url, f"{both}?target_session_attrs=standby"):
        assert await read_ids(await connect(url, read_only=True), "s") == ["r1"]


async def test_a_primary_that_is_read_only_for_a_while_is_waited_for(connect, proxy, sql):
    backend = await connect(proxy.url)
    lease = await backend.acquire("s")
    alter = f"ALTER DATABASE {proxy.url.rpartition('/')[2]} SET default_transaction_read_only"
    await sql.execute(f"{alter} = on")
    proxy.cut_all()
    appending = asyncio.create_task(lease.append([entry("a")]))
    await met_no_primary(backend)
    await sql.execute(f"{alter} = off")
    await soon(appending)
    assert await read_ids(backend, "s") == ["a"]


async def test_a_failover_loses_and_doubles_no_acknowledged_record(spawn):
    """Half of the processes name both hosts, and half use one address that is moved."""
    names = ["a", "b", "c"]
    # Left to itself, this primary would acknowledge commits before the standby had them.
    settings = {"synchronous_standby_names": "*", "synchronous_commit": "off"}
    with primary_and_standby(**settings) as (primary, standby):
        await says(primary, "SELECT sync_state = 'sync' FROM pg_stat_replication")
        both = url_of(standby.port, primary.port)
        async with hr.connect(both, events=EVENTS) as harness, Proxy(primary.url()) as address:

            async def more_work():
                tips = {name: await harness.store.tip(name) for name in names}

                async def is_done():
                    return all([await harness.store.tip(n) > tips[n] + 60 for n in names])

                await until(is_done)

            urls = (both, address.url)
            watchers = [spawn(workers.watch_through_trouble, url, names) for url in urls]
            for watcher in watchers:
                await watcher.hear()
            writers = [
                spawn(workers.write_through_trouble, url, own, seed)
                for seed, (url, own) in enumerate([(both, "ab"), (urls[1], "bc"), (both, "ca")])
            ]
            await more_work()

            # The primary dies with commits that the standby never got.
            os.kill(int(primary.sql("SELECT pid FROM pg_stat_replication")), signal.SIGSTOP)
            try:
                waiting = "SELECT count(*) > 0 FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
                await says(primary, waiting)
            finally:
                await asyncio.to_thread(primary.kill)
            address.point_at(standby.url())
            reading = asyncio.create_task(harness.store.tip("a"))
            accepted = address.accepted

            async def standby_was_tried():
                return address.accepted > accepted + 5

            await until(standby_was_tried)
            assert not reading.done()
            await asyncio.to_thread(standby.promote)
            await soon(reading)

            await more_work()
            await stop_and_compare(harness, names, writers, watchers)
