import io
import subprocess
from pathlib import Path

import pytest

import harness_replay as hr
from harness_replay.operations import delete_session, import_session
from tests.operations.helpers import converse, exported, ids_in
from tests.operations.test_import import SAMPLE, finish_the_paused_turn
from tests.support.events import EVENTS, Note, collect

# Written by release 0.1.0. Never change it: every later release must open it.
VERSION_1 = Path(__file__).with_name("schema-version-1.sql")


async def test_schema_version_1_opens_and_goes_on(postgres_server, postgres_url):
    postgres_server.sql(VERSION_1.read_text(), postgres_url)
    async with hr.connect(postgres_url, events=EVENTS) as harness:
        assert await ids_in(harness) == ["chat"]
        assert await exported(harness) == SAMPLE
        await finish_the_paused_turn(harness, "chat")
        event, seq = next(d for d in await collect(harness.history("chat")) if type(d[0]) is Note)
        async with harness.session("chat") as session:
            assert await session.publish(event) == seq
        with pytest.raises(hr.SessionDeletedError):
            await harness.session("gone")
        await import_session(harness, io.BytesIO(SAMPLE), session_id="new")


async def test_a_dump_taken_beside_a_writer_restores(postgres_server, postgres_url):
    limits = hr.Limits(lease_seconds=1)
    async with hr.connect(postgres_url, events=EVENTS, limits=limits) as harness:
        await converse(harness)
        await converse(harness, "gone")
        await delete_session(harness, "gone")
        async with harness.session("chat"):
            command = [postgres_server.bin / "pg_dump", "--schema=harness_replay", postgres_url]
            dump = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
        original = await exported(harness)
    restored = postgres_server.create_database()
    postgres_server.sql(dump, restored)
    async with hr.connect(restored, events=EVENTS) as harness:
        assert (await ids_in(harness), await exported(harness)) == (["chat"], original)
        await finish_the_paused_turn(harness, "chat")
