"""Keeps the tests that need only memory, and runs them in virtual time.

So a mutant that hangs fails at once, and a busy machine cannot fail a test for it.
"""

import gc
import inspect
import os

import pytest

OUTSIDE_MEMORY = {"tmp_path", "postgres_url", "shared_target"}
# Nearly every test passes through these parts. Each must be held by its own, which is quicker too.
OWN_TESTS = {"harness_replay.events.": "tests/events/", "harness_replay.worker.": "tests/worker/"}


def pytest_configure(config):
    gc.freeze()  # A mutant runs in a fork, where a collection would copy every page.
    for package, folder in OWN_TESTS.items():
        if os.environ.get("MUTANT_UNDER_TEST", "").startswith(package):
            config.args = [test for test in config.args if test.startswith(folder)] or config.args


def _needs_only_memory(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    in_memory = parameters.get("target", "memory") == "memory"
    return in_memory and OUTSIDE_MEMORY.isdisjoint(item.fixturenames)


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _needs_only_memory(item)])
    items[:] = filter(_needs_only_memory, items)


@pytest.fixture(autouse=True)
def _virtual_time(request):
    if inspect.iscoroutinefunction(request.function):
        request.getfixturevalue("clock")
