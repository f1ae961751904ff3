"""An application's own pool, and PgBouncer in transaction mode."""

import asyncio
import contextlib
import json
import shutil
import socket
import subprocess
import time

import asyncpg
import pytest

import harness_replay as hr
from harness_replay import operations
from tests.operations.helpers import add_batches, converse, exported
from tests.postgres.helpers import expire_leases, soon
from tests.support import programs
from tests.support.events import EVENTS, Note, collect, take, until
from tests.support.postgres import START_SECONDS, free_port, server_directory, unprivileged

SETTINGS = """
[databases]
* = host=127.0.0.1 port={server_port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = plain
auth_file = users
pool_mode = transaction
default_pool_size = 3
min_pool_size = 3
; Each transaction goes to another server connection, so nothing can rely on the last one.
server_round_robin = 1
"""


class PgBouncer:
    def __init__(self, server, url):
        self._program = programs.require("pgbouncer")
        self._port = free_port()
        self._directory = server_directory()
        self.url = url.replace(f":{server.port}/", f":{self._port}/").replace("@", ":hunter2@")
        settings = SETTINGS.format(server_port=server.port, port=self._port)
        (self._directory / "pgbouncer.ini").write_text(settings)
        (self._directory / "users").write_text('"postgres" "hunter2"\n')

    def start(self):
        self._process = subprocess.Popen(
            [self._program, "-q", "pgbouncer.ini"], cwd=self._directory, **unprivileged()
        )
        deadline = time.monotonic() + START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._port)):
                return
            time.sleep(0.01)
        raise RuntimeError("PgBouncer did not start")

    def kill(self):
        self._process.kill()
        self._process.wait()

    def remove(self):
        self.kill()
        shutil.rmtree(self._directory)


@pytest.fixture
def bouncer(postgres_server, postgres_url):
    bouncer = PgBouncer(postgres_server, postgres_url)
    try:
        bouncer.start()
        yield bouncer
    finally:
        bouncer.remove()


def open_harness(target, listen_url=None, **limits):
    return hr.connect(target, events=EVENTS, listen_url=listen_url, limits=hr.Limits(**limits))


async def approval_crosses(writer, other, *, tokens):
    """A turn in one harness is watched, and its gate answered, from another."""

    async def answer(stream):
        seen = await until(stream, hr.GateOpened)
        await other.answer("live", seen[-1].event.gate.id, "approve")
        return seen + await until(stream, hr.TurnDone)

    async with other.watch("live") as stream, writer.session("live") as session:
        async with session.turn("Refund") as turn:
            first = await soon(take(stream, 1))
            turn.delta("Let me ask.")
            if tokens:
                assert (await soon(anext(stream))).event.text == "Let me ask."
            answering = asyncio.create_task(answer(stream))
            assert (await soon(turn.ask("refund", "Refund?"))).action == "approve"
        seen = first + await soon(answering)
    assert [item for item in seen if item.seq] == await collect(other.history("live"))


async def everything_else_works(harness):
    await asyncio.gather(*(add_batches(harness, 5, session_id=f"s{n}") for n in range(12)))
    assert [await harness.store.tip(f"s{n}") for n in range(12)] == [16] * 12
    async with open_harness("memory:") as memory:
        await converse(memory)
        await operations.copy_store(memory, harness)
        assert await exported(harness) == await exported(memory)
    assert len(await harness.open_gates()) == 1
    assert await operations.delete_session(harness, "chat")


async def test_an_applications_pool_keeps_its_settings_and_outlives_the_harness(postgres_url):
    class Row(asyncpg.Record):
        pass

    async def init(connection):
        codec = {"encoder": json.dumps, "decoder": json.loads, "schema": "pg_catalog"}
        await connection.set_type_codec("jsonb", **codec)

    settings = {"search_path": "app", "synchronous_commit": "off", "timezone": "Asia/Kolkata"}
    async with asyncpg.create_pool(
        postgres_url, min_size=1, max_size=2, init=init, record_class=Row, server_settings=settings
    ) as pool:
        async with open_harness(pool) as writer, open_harness(pool) as other:
            await approval_crosses(writer, other, tokens=True)
            await everything_else_works(writer)
        assert {name: await pool.fetchval(f"SHOW {name}") for name in settings} == settings


async def test_a_pool_that_is_closed_too_early_gives_typed_errors(postgres_url):
    pool = await asyncpg.create_pool(postgres_url, min_size=1, max_size=2)
    async with open_harness(pool) as harness, harness.session("chat") as session:
        await soon(pool.close())
        with pytest.raises(hr.WriteError, match="pool is closed"):
            await soon(session.publish(Note()))
        with pytest.raises(hr.ReplayReadError):
            await soon(collect(harness.history("chat")))


async def test_behind_pgbouncer_everything_but_tokens_works(bouncer, sql, caplog):
    writer, other = await asyncio.gather(*(open_harness(bouncer.url) for _ in range(2)))
    async with writer, other:
        await approval_crosses(writer, other, tokens=False)
        await everything_else_works(writer)
        assert "without listen_url" in caplog.text
    # The server connections are shared with other clients, which must find them as they were.
    state = """SELECT pg_backend_pid(), current_setting('lock_timeout'), current_setting('jit'),
        (SELECT count(*) FROM pg_listening_channels()),
        (SELECT count(*) FROM pg_prepared_statements)"""
    client = await asyncpg.connect(bouncer.url, statement_cache_size=0)
    found = {tuple(await client.fetchrow(state)) for _ in range(9)}
    await client.close()
    assert len(found) > 1
    assert {row[1:] for row in found} == {("0", await sql.fetchval("SHOW jit"), 0, 0)}


@pytest.mark.parametrize("own_pool", [False, True])
async def test_a_listen_url_brings_tokens_past_pgbouncer(bouncer, postgres_url, own_pool):
    async with asyncpg.create_pool(bouncer.url, min_size=0, statement_cache_size=0) as pool:
        target = pool if own_pool else bouncer.url
        async with open_harness(target) as writer, open_harness(target, postgres_url) as other:
            await approval_crosses(writer, other, tokens=True)


async def test_fencing_and_a_restart_of_pgbouncer(bouncer, sql, caplog):
    async with open_harness(bouncer.url, lease_seconds=600) as first:
        old = await first.session("chat")
        bouncer.kill()
        publishing = asyncio.create_task(old.publish(Note()))
        await asyncio.to_thread(bouncer.start)
        assert await soon(publishing) == 2
        await expire_leases(sql)
        async with open_harness(bouncer.url) as second, second.session("chat") as new:
            with pytest.raises(hr.LeaseLostError):
                await old.publish(Note())
            assert await new.publish(Note()) == 4
    assert "hunter2" not in caplog.text


async def test_a_password_that_pgbouncer_refuses_fails_at_once_and_unsaid(bouncer):
    with pytest.raises(hr.StoreError, match="authentication failed") as caught:
        await soon(open_harness(bouncer.url.replace("hunter2", "hunter3"), outage_seconds=600))
    assert "hunter3" not in str(caught.value)
