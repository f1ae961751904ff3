"""pytest fixtures for a throwaway harness. docs/testing.md is the manual.

pytest loads this in every project that has the library installed. It stands outside the package so
that a run which uses none of the fixtures never imports the library.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from harness_replay import Harness, Session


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
