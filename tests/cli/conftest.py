import asyncio
import json
import sys

import pytest
from click.testing import CliRunner

import harness_replay as hr
from harness_replay.cli import main

PROGRAM = (sys.executable, "-m", "harness_replay")


class Note(hr.Event, tag="acme.note", kw_only=True):
    text: str


async def cli(*args):
    """Run a command in a thread, so that the test's own writer goes on meanwhile."""
    words = [str(arg) for arg in args]
    return await asyncio.to_thread(CliRunner().invoke, main, words, catch_exceptions=False)


def objects(output):
    return [json.loads(line) for line in output.splitlines()]


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "sessions")


@pytest.fixture
async def harness(store):
    async with hr.connect(store, events=[Note]) as harness:
        yield harness


@pytest.fixture
async def gate(harness):
    """Session "chat" has one finished turn, and one paused at this gate."""
    async with harness.session("chat") as session:
        async with session.turn("Hello") as turn:
            await turn.step("Hi there.")
        await session.publish(Note(text="a note"), Note(text="hidden", visibility="internal"))
        async with session.turn("Refund order 7") as turn:
            await turn.open_gate("refund", "Refund $40?", private={"card": "4242-secret"})
    (gate,) = await harness.open_gates()
    return gate


@pytest.fixture
async def spawn():
    """Start the real program. Whatever still runs at the end is killed."""
    started = []

    async def spawn(*args, **options):
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
        started.append(await asyncio.create_subprocess_exec(*PROGRAM, *args, **pipes | options))
        return started[-1]

    yield spawn
    for process in started:
        if process.returncode is None:
            process.kill()
        await process.communicate()
