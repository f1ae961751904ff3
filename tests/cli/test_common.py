"""What holds for every command."""

import json
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import harness_replay as hr
from harness_replay.cli import main
from harness_replay.cli.common import inert, json_line, without_passwords
from tests.cli.conftest import Note, cli, objects
from tests.looprig.stores import FENCE, GoStore
from tests.postgres.helpers import PATIENCE_SECONDS

ON_A_SESSION = [
    ["replay", "chat"],
    ["show", "chat"],
    ["verify", "chat"],
    ["tail", "chat"],
    ["tail", "chat", "--recover"],
    ["gates", "chat"],
    ["answer", "chat", "gate", "approve"],
    ["interrupt", "chat"],
]
EVERY = [*ON_A_SESSION, ["ls"], ["verify"], ["gates"]]
HOSTILE = "[bold]x[/red]\x1b]0;t\x07\x9b2J\u202e\r:smile:"
ACTIVE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")


def tree(root):
    return {path: path.is_file() and path.read_bytes() for path in Path(root).rglob("*")}


async def refusal(command, target, *more):
    result = await cli(command[0], target, *command[1:], *more)
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.parametrize("command", EVERY, ids=" ".join)
async def test_a_wrong_path_gets_one_line_and_creates_nothing(tmp_path, command):
    GoStore(tmp_path / "go").write(FENCE)
    before = tree(tmp_path)
    assert "typo" in await refusal(command, tmp_path / "typo")
    assert "typo" in await refusal(command, f"looprig:{tmp_path}/typo")
    assert "looprig:" in await refusal(command, tmp_path / "go")
    assert "redis" in await refusal(command, "redis://localhost")
    assert json.loads(await refusal(command, tmp_path / "typo", "--json"))["error"] == "StoreError"
    assert tree(tmp_path) == before


@pytest.mark.parametrize("command", ON_A_SESSION, ids=" ".join)
async def test_an_unknown_session_gets_one_line_and_creates_nothing(tmp_path, command):
    assert "no session 'chat'" in await refusal(command, tmp_path)
    assert tree(tmp_path) == {}


async def test_reading_changes_nothing_and_needs_no_lease(store, harness, gate):
    async with harness.session("chat"):
        before = tree(store)
        for command in (["ls"], ["gates"], ["verify"], ["show", "chat"], ["replay", "chat"]):
            assert (await cli(command[0], store, *command[1:])).exit_code == 0
        assert tree(store) == before


@pytest.mark.parametrize("terminal", [False, True])
async def test_stored_text_is_inert(store, harness, monkeypatch, terminal):
    session_id = "[bold]s[/red]\u202e"
    async with harness.session(session_id) as session:
        await session.publish(Note(text=HOSTILE), hr.SessionStarted(title=HOSTILE))
        async with session.turn(HOSTILE) as turn:
            await turn.step(HOSTILE)
            await turn.open_gate("k", HOSTILE, body=HOSTILE, actions=[HOSTILE])
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("COLUMNS", "200")
    for command in (["ls"], ["gates"], ["verify"], ["show", session_id], ["replay", session_id]):
        for options in ([], ["--json"]):
            output = (await cli(command[0], store, *command[1:], *options)).stdout
            assert "[bold]" in output and "[/red]" in output
            assert not ACTIVE.search(re.sub("\x1b\\[[0-9;]*m", "", output)), command
    for args in (
        ["show", f"{store}{HOSTILE}", "s"],
        ["show", store, HOSTILE],
        ["ls", store, HOSTILE],
    ):
        result = await cli(*args)
        assert result.exit_code and "[bold]" in result.stderr and not ACTIVE.search(result.stderr)


def test_escapes_keep_the_meaning_and_leave_ordinary_text_alone():
    text = "é🍲👩\u200d🍳\\" + HOSTILE + "\x7f\u2028"
    assert json.loads(json_line([text])) == [text]
    assert inert("é👩\u200d🍳\n\x1b\u202e\udcff") == "é👩\u200d🍳\\n\\x1b\\u202e\\udcff"


@pytest.mark.parametrize(
    "url",
    ["postgresql://me:hunter2@db/x", "mysql://me:a@hunter2 b@db", "postgres:///x?password=hunter2"],
)
async def test_no_password_is_printed(tmp_path, url):
    assert "hunter2" not in without_passwords(f"cannot reach {url}")
    for args in (["ls", tmp_path, url], ["show", tmp_path, url], ["ls", f" {url}"], [url]):
        result = await cli(*args)
        assert result.exit_code and "hunter2" not in result.output


async def test_a_usage_error_has_status_two():
    result = await cli("replay", "x", "y", "--from", "-1", "--json")
    assert (result.exit_code, objects(result.stderr)[0]["error"]) == (2, "BadParameter")


async def test_version_and_help():
    assert version("harness-replay") in (await cli("--version")).stdout
    page = (Path(__file__).parents[2] / "docs/command-line.md").read_text()
    for name in main.commands:
        assert (await cli(name, "--help")).exit_code == 0
        assert f"`{name} " in page


def test_starting_loads_no_heavy_library():
    code = "import sys, harness_replay.cli; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"rich", "asyncpg", "starlette", "uvicorn"} & set(loaded.stdout.split())


INTERRUPTED_ASLEEP = """
import asyncio, signal, sys, threading
from harness_replay.cli.common import run_async

def interrupt():
    while sys._current_frames()[threading.main_thread().ident].f_code.co_name != "select":
        pass
    signal.pthread_kill(threading.get_ident(), signal.SIGINT)

@run_async
async def command():
    threading.Thread(target=interrupt).start()
    await asyncio.Event().wait()

try:
    command()
except KeyboardInterrupt:
    print("interrupted")
"""


def test_ctrl_c_wakes_a_command_though_it_interrupts_no_call_of_the_main_thread():
    words = [sys.executable, "-c", INTERRUPTED_ASLEEP]
    run = subprocess.run(words, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert (run.stdout, run.stderr) == ("interrupted\n", "")
