import contextlib

import pytest

from tests.processes.children import Child


@pytest.fixture
def spawn():
    """`spawn(program, ...)` gives a child that does not outlive the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Child(*args, **options))


@pytest.fixture
def ledger(tmp_path):
    """The outside world: the tool adds a line to this file each time it starts."""
    path = tmp_path / "ledger"
    path.touch()
    return path


@pytest.fixture
async def onlooker(shared_target, connect):
    """A harness that cannot take a lease, so it never helps the processes under test."""
    await connect(shared_target)  # Creates the store.
    return await connect(shared_target, read_only=True)
