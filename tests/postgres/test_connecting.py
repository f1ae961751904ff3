import asyncio
import logging
import sys
import traceback

import asyncpg
import pytest

import harness_replay as hr
from harness_replay.errors import MissingExtraError, StoreClosedError, StoreError
from tests.cli.conftest import cli
from tests.postgres.helpers import SECRET, entry, read_ids, soon, until, write
from tests.support.postgres import free_port


async def other_connections(sql):
    return await sql.fetchval(
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() "
        "AND pid <> pg_backend_pid() AND backend_type = 'client backend'"
    )


async def test_a_missing_driver_names_the_extra(connect, monkeypatch):
    monkeypatch.setitem(sys.modules, "asyncpg", None)
    with pytest.raises(MissingExtraError, match=r"\[postgres\]"):
        await connect()


@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
async def test_many_workers_make_the_schema_at_once(connect, sql, postgres_url, isolation):
    database = postgres_url.rpartition("/")[2]
    await sql.execute(f"ALTER DATABASE {database} SET default_transaction_isolation='{isolation}'")
    backends = await asyncio.gather(*(connect() for _ in range(12)))
    await asyncio.gather(*(write(backend, f"s{n}", 2) for n, backend in enumerate(backends)))
    assert len(await backends[0].session_ids(after=None, limit=99, recent=False)) == 12
    assert await sql.fetch("SELECT * FROM harness_replay_version") == [(1,)]


@pytest.mark.parametrize("read_only", [False, True])
async def test_a_newer_schema_is_refused(connect, sql, read_only):
    await connect()
    await sql.execute("UPDATE harness_replay_version SET version = 2")
    with pytest.raises(StoreError, match=r"version 2.*upgrade"):
        await connect(read_only=read_only)


async def test_schemas_are_separate_stores(connect):
    await write(await connect(schema="Tenant-1"), "s", 2)
    assert await read_ids(await connect(schema="t" * 63), "s") == []
    assert await read_ids(await connect(schema="Tenant-1"), "s") == ["r1", "r2"]


async def test_a_url_can_name_the_schema(connect, postgres_url):
    await write(await connect(f"{postgres_url}?schema=eu&application_name=a"), "s", 1)
    assert await read_ids(await connect(schema="eu"), "s") == ["r1"]
    assert await read_ids(await connect(f"{postgres_url}?schema=eu", schema="eu"), "s") == ["r1"]
    assert await read_ids(await connect(), "s") == []
    with pytest.raises(ValueError, match="two schemas"):
        await connect(f"{postgres_url}?schema=eu", schema="us")


@pytest.mark.parametrize("name", ["", "t" * 64, 'a"b', "a$$", "pg_x", "a\n"])
async def test_a_bad_schema_name_is_refused(connect, name):
    with pytest.raises(ValueError, match="schema must"):
        await connect(schema=name)


async def test_an_applications_table_is_never_taken_for_ours(connect, sql):
    await sql.execute("CREATE TABLE public.sessions (id int)")
    with pytest.raises(StoreError, match=r"already exists.*schema of its own"):
        await connect(schema="public")
    assert await sql.fetchval("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'") == 1


async def test_a_database_that_cannot_hold_every_id_is_refused(connect, postgres_server):
    postgres_server.sql("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
    with pytest.raises(StoreError, match="LATIN1"):
        await connect(postgres_server.url("latin"))


async def test_a_reader_of_an_empty_database_creates_nothing_and_sees_later_writes(connect, sql):
    reader = await connect(read_only=True)
    assert await read_ids(reader, "s") == []
    assert await reader.heads(["s"]) == {}
    assert await sql.fetchval("SELECT to_regnamespace('harness_replay')") is None
    await write(await connect(), "s", 1)
    assert await read_ids(reader, "s") == ["r1"]


async def test_a_reader_of_the_wrong_schema_is_told(connect):
    await connect()
    with pytest.raises(StoreError, match="no store in schema 'typo'"):
        await connect(schema="typo", read_only=True)


async def test_a_role_that_may_only_select_can_read(connect, sql, role):
    name, url = role
    await write(await connect(), "s", 2)
    await sql.execute(
        f"GRANT USAGE ON SCHEMA harness_replay TO {name};"
        f"GRANT SELECT ON ALL TABLES IN SCHEMA harness_replay TO {name};"
        f"ALTER ROLE {name} SET default_transaction_read_only = on"
    )
    reader = await connect(url, read_only=True)
    assert await read_ids(reader, "s") == ["r1", "r2"]
    assert (await reader.heads(["s"], checkpoints=True))["s"].version == 2
    assert await reader.unsettled_ids() == ["s"]
    assert await reader.session_ids(after=None, limit=9, recent=True) == ["s"]


async def test_a_role_needs_only_a_schema_of_its_own(connect, sql, role):
    name, url = role
    with pytest.raises(StoreError, match="permission denied"):
        await connect(url)
    await sql.execute(f"CREATE SCHEMA harness_replay AUTHORIZATION {name}")
    backend = await connect(url)
    await write(backend, "s", 1)
    assert await read_ids(backend, "s") == ["r1"]


async def test_a_writer_needs_no_right_but_to_change_rows(connect, sql, role):
    name, url = role
    await connect()
    await sql.execute(
        f"GRANT USAGE ON SCHEMA harness_replay TO {name};"
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA harness_replay TO {name}"
    )
    backend = await connect(url)
    await write(backend, "s", 1)
    await backend.post("s", "request", b"{}")
    assert await backend.delete("s")


async def test_a_pool_of_one_is_shared_and_stays_open(connect, postgres_url):
    async with asyncpg.create_pool(postgres_url, min_size=1, max_size=1) as pool:
        first, second = await connect(pool), await connect(pool)
        heard = asyncio.Queue()
        second.relay.listen("s0", heard.put_nowait)
        await first.relay.start()
        await second.relay.start()
        assert await soon(heard.get()) is None
        leases = [await first.acquire(f"s{n}") for n in range(8)]
        staging = await second.stage("staged")
        await asyncio.gather(*(sink.append([entry("a")]) for sink in [*leases, staging]))
        first.relay.send("s0", b"1")
        assert await soon(heard.get()) == b"1"
        assert await soon(pool.fetchval("SELECT 7")) == 7
        await first.aclose()
        await second.aclose()
        assert await soon(pool.fetchval("SHOW lock_timeout")) == "0"


async def test_closing_leaves_no_connection_and_no_task(connect, sql):
    tasks = asyncio.all_tasks()
    backend = await connect()
    await backend.relay.start()
    await write(backend, "s", 40, size=100_000)
    await (await backend.snapshot("s")).read(1, 40)
    await backend.aclose()

    async def all_gone():
        return await other_connections(sql) == 0

    await until(all_gone)
    assert asyncio.all_tasks() <= tasks
    with pytest.raises(StoreClosedError):
        await backend.heads(["s"])


async def test_leases_hold_no_connection(connect, sql):
    backend = await connect()
    for n in range(50):
        await backend.acquire(f"s{n}")
    assert await other_connections(sql) <= 3


async def test_no_password_reaches_an_error_or_a_log(connect, postgres_server, caplog):
    caplog.set_level(logging.DEBUG)
    host = f"127.0.0.1:{postgres_server.port}"
    urls = [
        f"postgresql://nobody:{SECRET}@{host}/postgres",
        f"postgresql://{SECRET}:{SECRET}@{host}/postgres",
        f"postgresql://postgres:{SECRET}@{host}/absent",
        f"postgresql://postgres:{SECRET}@127.0.0.1:{free_port()}/postgres",
        f"postgresql://{host}/postgres?user=nobody&password={SECRET}",
        f"postgresql://{host}/postgres?user=nobody;password={SECRET}",
        f"postgresql://{host}/postgres?sslmode=prefer?password={SECRET}",
        f"postgresql://{host}/postgres?password=a&{SECRET}",
        f"postgresql://{host}/postgres&password={SECRET}",
        f"postgresql://127.0.0.1:{SECRET}",
        f"postgresql://127.0.0.1:{SECRET}/x@{host}/postgres",
        f"postgresql://{host}/{SECRET}@{host}/postgres",
        f"postgresql://127.0.0.1:{SECRET}?x@{host}/postgres",
        f"postgresql://127.0.0.1:{SECRET}#x@{host}/postgres",
        f"postgresql://postgres:x@{SECRET}@{host}/postgres",
        f"postgresql://postgres:[{SECRET}]@{host}/postgres",
        f"postgresql://postgres:{SECRET}\N{ACCOUNT OF}@{host}/postgres",
        f"postgresql://postgres:{SECRET}@127.0.0.1:99999/postgres",
        f"mysql://postgres:{SECRET}@{host}/postgres",
    ]
    for url in urls:
        with pytest.raises(StoreError) as caught:
            await connect(url)
        error = caught.value
        assert SECRET not in "".join(traceback.format_exception(error)), url
        while error is not None:  # Error trackers follow even a suppressed context.
            assert SECRET not in repr(error), url
            error = error.__cause__ or error.__context__
    backend = await connect(listen_url=urls[1])
    await backend.relay.start()

    async def warned():
        return "cannot listen" in caplog.text

    await until(warned)
    assert SECRET not in caplog.text


async def test_no_password_is_logged_through_an_outage(proxy, caplog):
    caplog.set_level(logging.DEBUG)
    url = proxy.url.replace("@", f":{SECRET}@")
    limits = hr.Limits(outage_seconds=0.2, lease_seconds=0.3, poll_seconds=0.02)
    async with hr.connect(url, limits=limits) as harness, harness.watch("other") as stream:
        session = await harness.session("chat")
        proxy.refuse()
        for work in (anext(stream), session.publish(hr.SessionStopped()), harness.sessions()):
            with pytest.raises(hr.HarnessError) as caught:
                await soon(work)
            assert SECRET not in "".join(traceback.format_exception(caught.value))
    assert "cannot renew" in caplog.text and SECRET not in caplog.text


@pytest.mark.parametrize("json", [[], ["--json"]])
async def test_no_command_prints_a_password(postgres_server, tmp_path, json):
    url = postgres_server.url().replace("postgres@", f"nobody:{SECRET}@")
    for words in (
        ["copy", url, tmp_path],
        ["copy", tmp_path, url],
        ["import", tmp_path, url],
        ["prune", url, url, "--older-than=1d"],
        ["rm", url.replace("postgresql", "postgress"), "s"],
        ["rm", tmp_path, url],
    ):
        result = await cli(*words, *json)
        assert result.exit_code and SECRET not in result.output, words


async def test_an_unknown_parameter_is_named_as_the_cause(connect, postgres_url):
    with pytest.raises(StoreError, match=r'"pool_colour".*remove that parameter'):
        await connect(f"{postgres_url}?pool_colour=10")
