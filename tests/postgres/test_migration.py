"""Adding the index to a store that the first release wrote, and may still be writing."""

import asyncio
import sys
from pathlib import Path

import asyncpg

import harness_replay as hr
from harness_replay.backends.postgres import garbage, index_schema
from harness_replay.operations import delete_session
from tests.finding.stores import assert_index_is_whole, chat
from tests.operations.helpers import exported
from tests.operations.test_import import SAMPLE, finish_the_paused_turn
from tests.postgres.test_stored_format import VERSION_1
from tests.support.events import EVENTS

# Never change it: every later release must open it.
WITH_INDEX = Path(__file__).with_name("schema-version-1-indexed.sql")

WORKER = """
import asyncio, sys
import harness_replay as hr

async def work(name):
    async with hr.connect(sys.argv[1], unknown="keep") as harness:
        await harness.update_session(name, owner="ada")
        assert name in [info.id for info in await harness.sessions(owner="ada")]
        assert [hit.session_id for hit in await harness.search("order 7")] == ["chat"]

async def main():
    await asyncio.gather(*(work(f"{sys.argv[2]}-{n}") for n in range(4)))

print(flush=True)
input()
asyncio.run(main())
"""


async def test_many_workers_start_at_once(postgres_server, postgres_url):
    postgres_server.sql(VERSION_1.read_text(), postgres_url)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    workers = [
        await asyncio.create_subprocess_exec(
            sys.executable, "-c", WORKER, postgres_url, name, **pipes
        )
        for name in "abcd"
    ]
    for worker in workers:
        await worker.stdout.readline()
    outputs = await asyncio.gather(*(worker.communicate(b"\n") for worker in workers))
    assert [errors.decode() for _, errors in outputs] == [""] * 4
    async with hr.connect(postgres_url, events=EVENTS) as harness:
        assert len(await harness.sessions(owner="ada")) == 16
        assert await exported(harness) == SAMPLE
        await finish_the_paused_turn(harness, "chat")
        assert len(await harness.search("order 7")) == 1
        await assert_index_is_whole(harness)
    # What the first release checks before it starts.
    version = "SELECT max(version) FROM harness_replay.harness_replay_version"
    assert postgres_server.sql(version, postgres_url) == "1"


async def test_a_reader_and_a_blocked_migration_do_without_the_index(
    postgres_server, postgres_url, monkeypatch, caplog
):
    postgres_server.sql(VERSION_1.read_text(), postgres_url)
    monkeypatch.setattr(index_schema, "ATTEMPTS", 1)
    dump = await asyncpg.connect(postgres_url)
    await dump.execute("BEGIN; SELECT FROM harness_replay.sessions")
    async with (
        hr.connect(postgres_url, read_only=True) as reader,
        hr.connect(postgres_url) as writer,
    ):
        assert "the index was not added" in caplog.text
        for session_id in ("new", "doomed"):
            await chat(writer, session_id, "Refund order 7")
        await delete_session(writer, "doomed")
        for harness in (reader, writer):
            assert [hit.session_id for hit in await harness.search("order 7")] == ["new", "chat"]
            assert [info.id for info in await harness.sessions(state="waiting")] == ["chat"]
        await dump.close()
        monkeypatch.setattr(index_schema, "RETRY_SECONDS", 0)
        assert len(await writer.search("order 7")) == len(await writer.search("order 7")) == 2
        await assert_index_is_whole(reader)


async def test_roles_that_may_use_the_store_may_use_its_index(
    postgres_server, postgres_url, caplog
):
    role = f"app_{postgres_url.rpartition('/')[2]}"
    grants = f"""CREATE ROLE {role} LOGIN PASSWORD 'p';
        GRANT USAGE ON SCHEMA harness_replay TO {role};
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA harness_replay TO {role}"""
    postgres_server.sql(VERSION_1.read_text() + grants, postgres_url)
    await (await hr.connect(postgres_url)).aclose()
    async with hr.connect(postgres_url.replace("postgres@", f"{role}:p@")) as harness:
        assert len(await harness.search("order 7")) == 1
        await assert_index_is_whole(harness)
        assert await delete_session(harness, "chat")
    assert "index" not in caplog.text


async def test_a_delete_empties_the_index_even_if_the_first_release_made_it(
    postgres_server, postgres_url, monkeypatch
):
    def indexed():
        rows = "SELECT text FROM harness_replay.index_passages WHERE text LIKE 'secret%'"
        return postgres_server.sql(rows, postgres_url)

    async def leave_the_index(database, journals):
        pass

    async with hr.connect(postgres_url) as harness:
        for session_id in "ab":
            await chat(harness, session_id, f"secret {session_id}")
        await harness.search("secret")
        await delete_session(harness, "a")
        assert indexed() == "secret b"
        monkeypatch.setattr(garbage, "drop_entries", leave_the_index)
        await delete_session(harness, "b")
        assert await harness.search("secret") == []
        assert indexed() == ""


async def test_a_store_with_an_index_opens_and_goes_on(postgres_server, postgres_url):
    postgres_server.sql(WITH_INDEX.read_text(), postgres_url)
    async with hr.connect(postgres_url, read_only=True) as reader:
        await assert_index_is_whole(reader)
        [info] = await reader.sessions(owner="ada", metadata={"team": "billing"}, state="waiting")
        assert (info.id, info.title) == ("chat", "退款申请")
        assert [hit.snippet for hit in await reader.search("退款")] == ["退款申请"]
        assert [hit.snippet for hit in await reader.search("ORDER")] == ["Refund order 7"]
    async with hr.connect(postgres_url) as harness:
        await chat(harness, "new", "Another order")
        assert [hit.session_id for hit in await harness.search("order")] == ["new", "chat"]
