import asyncio
import itertools

import asyncpg
import pytest

import harness_replay as hr
from harness_replay import operations
from harness_replay.backends.postgres import database
from harness_replay.errors import LeaseLostError, ReplayReadError, StoreError, WriteError
from harness_replay.journal.backend import BlobPointer, Checkpoint
from tests.postgres.helpers import entry, expire_leases, read_ids, soon, until, write
from tests.postgres.proxy import Cut


@pytest.fixture
def short_attempts(monkeypatch):
    """Call it once the test is set up."""

    def shorten(backend):
        monkeypatch.setattr(database, "MIN_ATTEMPT_SECONDS", 0.2)
        backend._database.attempt_seconds = 0.2

    return shorten


@pytest.mark.parametrize("cut", Cut)
async def test_an_append_whose_connection_is_cut_is_stored_once(connect, proxy, cut):
    backend = await connect(proxy.url)
    leases = [await backend.acquire(name) for name in "st"]
    proxy.cut_once(b"doubtful", cut)
    await asyncio.gather(*(lease.append([entry("doubtful"), entry("b")]) for lease in leases))
    await proxy.deliver_delayed()
    assert proxy.cuts == 1
    for name, lease in zip("st", leases, strict=True):
        await lease.append([entry("c")])
        assert await read_ids(backend, name) == ["doubtful", "b", "c"]


async def test_a_late_statement_cannot_commit_once_it_was_settled(connect, proxy):
    backend = await connect(proxy.url, outage_seconds=0.3)
    lease = await backend.acquire("s")
    cuts = itertools.chain([Cut.DELAYED], itertools.repeat(Cut.REQUEST))
    proxy.decide = lambda data: next(cuts) if b"doubtful" in data else None
    with pytest.raises(WriteError):
        await lease.append([entry("doubtful")])
    await proxy.deliver_delayed()
    assert await read_ids(await connect(), "s") == []


@pytest.mark.parametrize("cut", [Cut.ANSWER, Cut.REQUEST])
async def test_an_append_in_doubt_is_settled_even_after_a_takeover(connect, proxy, sql, cut):
    other = await connect()
    lease = await (await connect(proxy.url, lease_seconds=600)).acquire("s")
    was_cut = asyncio.Event()

    def decide(data):
        if was_cut.is_set():
            return Cut.REQUEST
        was_cut.set()
        return cut

    proxy.decide = decide
    appending = asyncio.create_task(lease.append([entry("doubtful")]))

    async def retrying():
        return proxy.cuts > 1

    await until(retrying)
    await expire_leases(sql)
    await (await other.acquire("s")).append([entry("successor")])
    proxy.decide = lambda data: None
    if cut is Cut.ANSWER:
        await soon(appending)
        assert await read_ids(other, "s") == ["doubtful", "successor"]
    else:
        with pytest.raises(LeaseLostError):
            await soon(appending)
        assert await read_ids(other, "s") == ["successor"]


async def test_an_append_that_cannot_be_settled_is_maybe_written(connect, proxy):
    lease = await (await connect(proxy.url, outage_seconds=0.2)).acquire("s")
    proxy.cut_once(b"doubtful", Cut.ANSWER, then=proxy.refuse)
    with pytest.raises(WriteError, match="maybe written"):
        await soon(lease.append([entry("doubtful")]))
    await soon(lease.save(Checkpoint(0, b"{}", True)))
    await soon(lease.release(None))


async def test_a_writer_stops_when_the_database_has_gone_back_in_time(connect, sql):
    lease = await (await connect()).acquire("s")
    await lease.append([entry("a")])
    await sql.execute("DELETE FROM records; UPDATE sessions SET tip = 0")
    with pytest.raises(WriteError, match="restore or a failover"):
        await lease.append([entry("b")])


async def test_every_statement_may_lose_its_answer(connect, sql, monkeypatch):
    backend = await connect(lease_seconds=600)
    attempt, attempts = backend._database.attempt, itertools.count()

    async def lose_every_other_answer(*args, **options):
        rows = await attempt(*args, **options)
        if next(attempts) % 2 == 0:
            raise database.DatabaseError("the answer was lost", transient=True)
        return rows

    monkeypatch.setattr(backend._database, "attempt", lose_every_other_answer)
    lease = await backend.acquire("s")
    await lease.append([entry("a")])
    await lease.put_blob("k", b"blob")
    await backend.post("s", "request", b"{}")
    assert await backend.inbox("s") == {"request": b"{}"}
    assert await backend.get_blob("s", BlobPointer("k", 4, "k")) == b"blob"
    await lease.release(Checkpoint(1, b"{}", True))
    assert await backend.unsettled_ids() == []
    staging = await backend.stage("t")
    await staging.append([entry("b")])
    await staging.commit()
    await staging.discard()
    assert [await read_ids(backend, name) for name in "st"] == [["a"], ["b"]]
    assert await backend.delete("s")
    assert await sql.fetchval("SELECT count(*) FROM records") == 1
    assert next(attempts) > 40


async def test_a_read_gives_up_with_a_typed_error(connect, proxy):
    backend = await connect(proxy.url, outage_seconds=0.2)
    await write(backend, "s", 3)
    snapshot = await backend.snapshot("s")
    proxy.refuse()
    with pytest.raises(ReplayReadError, match="outage_seconds") as caught:
        await soon(snapshot.read(2, 3))
    assert (caught.value.session_id, caught.value.seq) == ("s", 2)
    assert isinstance(caught.value.__cause__, StoreError)
    with pytest.raises(StoreError, match="outage_seconds"):
        await soon(backend.heads(["s"]))
    await proxy.accept()
    assert await read_ids(backend, "s") == ["r1", "r2", "r3"]


async def test_silent_connections_are_replaced(connect, proxy, short_attempts):
    backend = await connect(proxy.url)
    lease = await backend.acquire("s")
    await asyncio.gather(*(backend.heads(["s"]) for _ in range(10)))
    short_attempts(backend)
    proxy.silence_open_connections()
    await soon(lease.append([entry("a")]))
    assert await soon(read_ids(backend, "s")) == ["a"]


@pytest.mark.parametrize("own_pool", [False, True])
async def test_no_call_hangs_on_a_silent_server(connect, proxy, short_attempts, own_pool):
    pool = await asyncpg.create_pool(proxy.url, min_size=1, max_size=2)
    backend = await connect(pool if own_pool else proxy.url, outage_seconds=0.3)
    lease = await backend.acquire("s")
    await backend.relay.start()
    short_attempts(backend)
    proxy.silent = True
    backend.relay.send("s", b"1")
    calls = [lease.append([entry("a")]), backend.snapshot("s"), backend.acquire("t")]
    errors = await soon(asyncio.gather(*calls, return_exceptions=True))
    for error, kind in zip(errors, (WriteError, ReplayReadError, StoreError), strict=True):
        assert isinstance(error, kind) and "no answer in time" in str(error)
    await soon(lease.release(None))
    await soon(backend.aclose())
    with pytest.raises(StoreError, match="no answer in time"):
        await soon(connect(proxy.url, outage_seconds=0.3))
    pool.terminate()


async def test_cancelled_reads_cost_a_pool_no_connection(connect, postgres_url):
    async with asyncpg.create_pool(postgres_url, min_size=1, max_size=1) as pool:
        backend = await connect(pool)
        pid = await pool.fetchval("SELECT pg_backend_pid()")
        for turns in range(30):
            reading = asyncio.create_task(backend.snapshot("s"))
            for _ in range(turns):
                await asyncio.sleep(0)
            reading.cancel()
            await asyncio.wait([reading])
        assert await soon(pool.fetchval("SELECT pg_backend_pid()")) == pid


async def test_commits_are_synchronous_whatever_the_server_says(connect, crashable_server):
    backend = await connect(crashable_server.create_database())
    lease = await backend.acquire("s")
    await lease.append([entry("a")])
    crashable_server.kill()
    reading = asyncio.create_task(read_ids(backend, "s"))
    await asyncio.to_thread(crashable_server.start)
    assert await soon(reading) == ["a"]
    await lease.put_blob("k", b"blob")
    crashable_server.restart()
    await lease.append([entry("b")])
    assert await backend.get_blob("s", BlobPointer("k", 4, "k")) == b"blob"


async def test_patience_for_outages_does_not_slow_recovery_from_silence(
    connect, proxy, monkeypatch
):
    monkeypatch.setattr(database, "MAX_FIRST_ATTEMPT_SECONDS", 1.0, raising=False)
    lease = await (await connect(proxy.url, outage_seconds=3600, lease_seconds=600)).acquire("s")
    proxy.silence_open_connections()
    await soon(lease.append([entry("a")]))
    assert lease.tip == 1


async def test_a_copy_stops_at_an_outage(proxy):
    limits = hr.Limits(outage_seconds=0.1)
    async with hr.connect("memory:") as source, hr.connect(proxy.url, limits=limits) as target:
        for n in range(8):
            await (await source.session(f"s{n}")).aclose()
        proxy.refuse()
        with pytest.raises(ReplayReadError, match=r"in the target.*gave up"):
            await operations.copy_store(source, target)
