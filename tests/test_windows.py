"""All but a directory store works without what Windows lacks. This is simulated."""

import asyncio
import subprocess
import sys
from pathlib import Path

import httpx

from tests.looprig.stores import GoStore, event
from tests.support.events import Note, history, texts

COMMAND = [sys.executable, "-m", "tests.support.like_windows"]
PROJECT = Path(__file__).parents[1]


async def run(*args, status=0):
    done = await asyncio.to_thread(
        subprocess.run, [*COMMAND, *args], cwd=PROJECT, capture_output=True, text=True
    )
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


async def test_every_module_imports():
    await run("import-all")


async def test_a_directory_store_is_refused_with_the_alternatives(tmp_path):
    output = await run("ls", "--json", tmp_path, status=1)
    assert all(word in output for word in ("StoreError", "postgresql://", "memory:", "WSL"))


async def test_a_looprig_store_can_be_read(tmp_path):
    go = GoStore(tmp_path)
    go.write(event())
    assert "1 intact record" in await run("verify", go.target)


async def test_commands_work_on_postgresql(postgres_url, connect, tmp_path):
    harness = await connect(postgres_url)
    async with harness.session("chat") as session:
        await session.publish(Note(text="a"))
    await run("export", postgres_url, "chat", tmp_path / "export")
    await run("import", postgres_url, tmp_path / "export", "--as", "again")
    assert texts(await history(harness, "again")) == ["a"]

    serve = [*COMMAND, "serve", postgres_url, "--port=0", "--token=t"]
    with subprocess.Popen(serve, cwd=PROJECT, stdout=subprocess.PIPE, text=True) as server:
        try:
            link = await asyncio.to_thread(server.stdout.readline)
            async with httpx.AsyncClient(follow_redirects=True, trust_env=False) as client:
                assert (await client.get(link.strip())).status_code == 200
        finally:
            server.kill()
