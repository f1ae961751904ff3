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

try:
    from pytest_asyncio import fixture as _async_fixture
except ImportError:  # anyio's plugin runs plain fixtures.
    _async_fixture = pytest.fixture  # type: ignore[assignment]


@pytest.fixture
def harness_replay_store(tmp_path_factory: pytest.TempPathFactory) -> str:
    """An empty directory store. Override it to test on "memory:" or PostgreSQL."""
    return str(tmp_path_factory.mktemp("harness-replay"))


@pytest.fixture
def harness_replay_options() -> dict[str, Any]:
    """The keyword arguments of `connect`. Override it to pass your `events` or `limits`."""
    return {}


@_async_fixture
async def harness_replay_harness(
    harness_replay_store: str, harness_replay_options: dict[str, Any]
) -> AsyncIterator[Harness]:
    """A harness on `harness_replay_store`, closed after the test."""
    from harness_replay import connect

    async with connect(harness_replay_store, **harness_replay_options) as harness:
        yield harness


@_async_fixture
async def harness_replay_session(harness_replay_harness: Harness) -> Session:
    """The session "test" of `harness_replay_harness`, open for writing."""
    return await harness_replay_harness.session("test")
