"""Real pytest runs in empty projects, which find the fixtures through the entry point."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "tested_app"

USES_THE_FIXTURES = """
import pytest
import harness_replay as hr

pytestmark = pytest.mark.{runner}
sessions = []

class Note(hr.Event, tag="my.note"):
    pass

@pytest.fixture
def harness_replay_options():
    return {{"events": [Note]}}

@pytest.fixture
def anyio_backend():
    return "asyncio"

@pytest.mark.parametrize("again", [False, True])
async def test_each_is_new(harness_replay_session, harness_replay_store, again):
    assert await harness_replay_session.publish(Note()) == 2
    async with hr.connect(harness_replay_store, events=[Note]) as other:
        assert len(await other.latest("test")) == 1
    if again:
        with pytest.raises(hr.SessionClosedError):
            await sessions[0].publish(Note())
    sessions.append(harness_replay_session)
"""

SHARES_THE_LOOP = """
import asyncio
import pytest

@pytest.fixture
def harness_replay_store():
    return {url!r}

@pytest.mark.asyncio({marker})
async def test_it(harness_replay_session):
    async with asyncio.timeout(20), harness_replay_session.turn("Hello") as turn:
        await turn.step("Hi.")
"""

IGNORES_THEM = """
import sys

def test_nothing_was_loaded(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("harness_replay")
    assert "harness_replay" not in sys.modules
"""

WITHOUT_PYTEST_ASYNCIO = """
sys.modules["pytest_asyncio"] = None
sys.argv += ["-p", "no:asyncio", "--assert=plain"]
"""


@pytest.fixture(autouse=True)
def without_a_slow_plugin(monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:langsmith_plugin")


def run_pytest(project, source, set_up="pass"):
    (project / "test_it.py").write_text(source)
    program = f"import sys\n{set_up}\nimport pytest\nsys.exit(pytest.main())"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=project, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("runner", "set_up"),
    [
        ("asyncio", "pass"),
        ("anyio", "sys.argv += ['-p', 'anyio', '-p', 'asyncio']"),
        ("anyio", "sys.argv += ['-p', 'asyncio', '-p', 'anyio']"),
        ("anyio", WITHOUT_PYTEST_ASYNCIO),
    ],
    ids=["pytest-asyncio", "anyio before it", "anyio after it", "anyio alone"],
)
def test_the_fixtures_give_a_throwaway_harness(tmp_path, runner, set_up):
    assert "2 passed" in run_pytest(tmp_path, USES_THE_FIXTURES.format(runner=runner), set_up)


@pytest.mark.parametrize(
    ("marker", "option"),
    [
        ("", "asyncio_default_fixture_loop_scope=session"),
        ("", "asyncio_default_test_loop_scope=session"),
        ("loop_scope='module'", "asyncio_mode=auto"),
    ],
)
def test_the_fixtures_run_in_the_tests_own_loop(tmp_path, postgres_url, marker, option):
    source = SHARES_THE_LOOP.format(url=postgres_url, marker=marker)
    assert "1 passed" in run_pytest(tmp_path, source, f"sys.argv += ['-o', {option!r}]")


@pytest.mark.parametrize("set_up", ["pass", WITHOUT_PYTEST_ASYNCIO], ids=["with", "without"])
def test_other_projects_never_import_the_library(tmp_path, set_up):
    assert "1 passed" in run_pytest(tmp_path, IGNORES_THEM, set_up)


def test_the_example_project_passes_its_own_nox_sessions(tmp_path, monkeypatch):
    """In this environment, so nothing is downloaded. First with the stored export, then a new."""
    project = shutil.copytree(EXAMPLE, tmp_path / "app", ignore=shutil.ignore_patterns(".*"))
    export = project / "tests" / "refund.jsonl"
    stored = export.read_bytes()
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    nox = [sys.executable, "-m", "nox", "--no-venv", "--no-install"]
    for sessions in ([], ["-s", "record", "tests"]):
        done = subprocess.run([*nox, *sessions], cwd=project, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "4 passed" in done.stdout
    assert export.read_bytes() != stored


def test_a_changed_prompt_fails_with_a_diff_until_it_is_accepted(tmp_path):
    project = shutil.copytree(EXAMPLE, tmp_path / "app", ignore=shutil.ignore_patterns(".*"))
    source = project / "support.py"
    source.write_text(source.read_text().replace("Refund what arrived broken", "Never refund"))

    def run(*options):
        command = [sys.executable, "-m", "pytest", "tests/test_sessions.py", *options]
        return subprocess.run(command, cwd=project, capture_output=True, text=True).stdout

    new_line = "+ 'You help with orders. Never refund.'"
    failed = run()
    assert all(text in failed for text in ("2 failed", "[denied]", new_line, "--accept-requests"))
    accepted = run("--accept-requests")
    assert "2 passed" in accepted
    assert new_line in accepted
    assert "2 passed" in run()

    shutil.rmtree(project / "tests" / "sessions")
    assert "holds no .jsonl file" in run()


FORGETS_TO_AWAIT = """
import asyncio
import pytest
import support
from harness_replay.testing import DivergenceError

pytestmark = pytest.mark.recordings("sessions")

async def idle(turn):
    pass

async def test_no_await(harness_replay_rerun):
    harness_replay_rerun(support.agent)

def test_not_async(harness_replay_rerun):
    harness_replay_rerun(support.agent)

async def test_no_call(harness_replay_rerun):
    pass

async def test_left_in_a_task(harness_replay_rerun):
    asyncio.create_task(harness_replay_rerun(support.agent))

async def test_an_expected_difference_passes(harness_replay_rerun):
    with pytest.raises(DivergenceError):
        await harness_replay_rerun(idle)
"""


def test_a_test_that_never_awaits_its_rerun_fails(tmp_path):
    project = shutil.copytree(EXAMPLE, tmp_path / "app", ignore=shutil.ignore_patterns(".*"))
    (project / "tests" / "test_mine.py").write_text(FORGETS_TO_AWAIT)
    command = [sys.executable, "-m", "pytest", "tests/test_mine.py", "-k", "denied", "-rN"]
    said = subprocess.run(command, cwd=project, capture_output=True, text=True).stdout
    assert "4 failed, 1 passed" in said
    assert said.count("write `await harness_replay_rerun(agent)`") == 4
