import contextlib
import gc
import os
import signal
from pathlib import Path

import pytest

import harness_replay as hr
from tests.support.events import EVENTS

pytest_plugins = ["tests.support.postgres", "tests.support.virtual_time"]

# A run that was started in the background ignores Ctrl-C, and so would the commands that it tests.
signal.signal(signal.SIGINT, signal.default_int_handler)

_PATHS = [str(Path(__file__).parent / "support" / "startup"), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATHS))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The frameworks bring a million lasting objects, which each full collection would visit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)
        gc.enable()


def _target(request):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    if request.param == "files":
        return str(request.getfixturevalue("tmp_path") / "store")
    return "memory:"


@pytest.fixture(params=["memory", "files", "postgres"])
def target(request):
    """An empty store of each kind."""
    return _target(request)


@pytest.fixture(params=["files", "postgres"])
def shared_target(request):
    """An empty store of each kind that several harnesses or processes can open."""
    return _target(request)


@pytest.fixture
async def connect():
    """`await connect(target, limit=value, ...)` gives a harness that is closed after the test."""
    async with contextlib.AsyncExitStack() as stack:

        async def open_harness(where, *, events=EVENTS, unknown="raise", read_only=False, **limits):
            return await stack.enter_async_context(
                hr.connect(
                    where,
                    events=events,
                    unknown=unknown,
                    read_only=read_only,
                    limits=hr.Limits(**limits),
                )
            )

        yield open_harness


@pytest.fixture
async def harness(target, connect):
    return await connect(target)


@pytest.fixture
async def session(harness):
    return await harness.session("chat")
