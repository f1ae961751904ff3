"""pytest fixtures for a throwaway harness and for re-runs. docs/testing.md is the manual.

pytest loads this in every project that has the library installed. It stands outside the package so
that a run which uses none of the fixtures never imports the library.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Coroutine
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from harness_replay import Harness, Session

_ACCEPTED = "harness_replay_accepted"
# For each call of a test's `harness_replay_rerun`, whether it has come to a verdict.
_VERDICTS = pytest.StashKey[list[bool]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("harness-replay").addoption(
        "--accept-requests",
        action="store_true",
        help="rewrite recordings with the requests that the agent makes now",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "recordings(folder): one test for each export, with harness_replay_rerun"
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("recordings")
    if marker is None or "harness_replay_rerun" not in metafunc.fixturenames:
        return
    if len(marker.args) != 1:
        pytest.fail('name one folder, as in @pytest.mark.recordings("sessions")', pytrace=False)
    folder = metafunc.definition.path.parent / marker.args[0]
    # Not a copy's "._name.jsonl", which macOS leaves beside a file.
    paths = sorted(path for path in folder.rglob("*.jsonl") if not path.name.startswith("."))
    if not paths:
        pytest.fail(f"{folder} holds no .jsonl file; export a session into it", pytrace=False)
    ids = [path.relative_to(folder).with_suffix("").as_posix() for path in paths]
    metafunc.parametrize("harness_replay_rerun", paths, indirect=True, ids=ids)


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """This comes after the test's own code, and only if that passed."""
    verdicts = item.stash.get(_VERDICTS, [True])
    if not (verdicts and all(verdicts)):
        advice = "write `await harness_replay_rerun(agent)` in an async test"
        pytest.fail(f"the test ended before its recording was re-run; {advice}", pytrace=False)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    for report in terminalreporter.stats.get("passed", []):
        for name, text in report.user_properties:
            if name == _ACCEPTED:
                terminalreporter.section(f"accepted in {report.nodeid}")
                terminalreporter.line(text)


@pytest.fixture
def harness_replay_rerun(
    request: pytest.FixtureRequest, harness_replay_options: dict[str, Any]
) -> Callable[..., Coroutine[Any, Any, None]]:
    """`Recording.rerun` for each export in the folder of the test's `recordings` mark."""
    from harness_replay.testing import DivergenceError, Recording

    if not hasattr(request, "param"):
        pytest.fail('mark the test, as in @pytest.mark.recordings("sessions")', pytrace=False)
    names = harness_replay_options.keys() & {"events", "unknown", "limits"}
    verdicts = request.node.stash[_VERDICTS] = []

    def rerun(agent: Any, **options: Any) -> Coroutine[Any, Any, None]:
        verdicts.append(False)
        return to_a_verdict(len(verdicts) - 1, agent, options)

    async def to_a_verdict(number: int, agent: Any, options: dict[str, Any]) -> None:
        __tracebackhide__ = True
        try:
            await compare(agent, **options)
        except Exception:  # The test may expect it.
            verdicts[number] = True
            raise
        verdicts[number] = True

    async def compare(agent: Any, *, all_differences: bool = True, **options: Any) -> None:
        __tracebackhide__ = True
        loading = {name: harness_replay_options[name] for name in names}
        recording = await Recording.load(request.param, **loading)
        try:
            if not request.config.getoption("accept_requests"):
                await recording.rerun(agent, all_differences=all_differences, **options)
            elif accepted := await recording.accept_requests(agent, request.param, **options):
                _, *diff = str(DivergenceError(accepted)).splitlines()
                request.node.user_properties.append((_ACCEPTED, "\n".join(diff)))
        except DivergenceError as error:
            if all(difference.path.startswith("request") for difference in error.differences):
                error.add_note("If that is what you meant, run pytest with --accept-requests.")
            raise error.with_traceback(None) from error.__cause__

    return rerun


@pytest.fixture
def harness_replay_store(tmp_path_factory: pytest.TempPathFactory) -> str:
    """An empty directory store. Override it to test on "memory:" or PostgreSQL."""
    return str(tmp_path_factory.mktemp("harness-replay"))


@pytest.fixture
def harness_replay_options() -> dict[str, Any]:
    """The keyword arguments of `connect`. Override it to pass your `events` or `limits`."""
    return {}


@pytest.fixture
def harness_replay_harness(
    request: pytest.FixtureRequest,
    harness_replay_store: str,
    harness_replay_options: dict[str, Any],
) -> Harness:
    """A harness on `harness_replay_store`, closed after the test."""
    harness: Harness = request.getfixturevalue(f"_harness_replay_harness_{_loop_scope(request)}")
    return harness


@pytest.fixture
def harness_replay_session(
    request: pytest.FixtureRequest, harness_replay_harness: Harness
) -> Session:
    """The session "test" of `harness_replay_harness`, open for writing."""
    session: Session = request.getfixturevalue(f"_harness_replay_session_{_loop_scope(request)}")
    return session


def _loop_scope(request: pytest.FixtureRequest) -> str:
    """That of the test. A harness that was opened in another event loop would hang it."""
    marker = request.node.get_closest_marker("asyncio")
    if marker is None or not request.config.pluginmanager.has_plugin("asyncio"):
        return "function"
    default = request.config.getini("asyncio_default_test_loop_scope")
    return str(marker.kwargs.get("loop_scope") or default)


def _define_openers(loop_scope: Any) -> None:
    """pytest-asyncio fixes a fixture's loop where it is defined, so each scope has its own."""

    async def harness(
        harness_replay_store: str, harness_replay_options: dict[str, Any]
    ) -> AsyncIterator[Harness]:
        from harness_replay import connect

        async with connect(harness_replay_store, **harness_replay_options) as opened:
            yield opened

    async def session(harness_replay_harness: Harness) -> Session:
        return await harness_replay_harness.session("test")

    try:
        import pytest_asyncio

        fixture: Any = pytest_asyncio.fixture(loop_scope=loop_scope)
    except ImportError:  # anyio's plugin runs plain fixtures.
        fixture = pytest.fixture
    globals()[f"_harness_replay_harness_{loop_scope}"] = fixture(harness)
    globals()[f"_harness_replay_session_{loop_scope}"] = fixture(session)


for _scope in ("function", "class", "module", "package", "session"):
    _define_openers(_scope)
