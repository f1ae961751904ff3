import os
import signal

import pytest

import harness_replay as hr
from tests.processes import programs
from tests.processes.children import PATIENCE_SECONDS
from tests.processes.programs import SESSION, order
from tests.support.events import Note, collect, texts


async def test_a_forked_child_does_not_free_the_lease(shared_target, spawn, connect):
    harness = await connect(shared_target)
    writer = spawn(programs.obey, shared_target)
    await order(writer, "fork", 0)

    with pytest.raises(hr.LeaseHeldError):
        await harness.session(SESSION, wait=0)
    assert await order(writer, "publish", "still mine") == 2


@pytest.mark.parametrize("parent", ["closes", "is killed"])
async def test_a_forked_child_does_not_keep_the_lease(shared_target, spawn, connect, parent):
    harness = await connect(shared_target)
    writer = spawn(programs.obey, shared_target, SESSION, programs.UNCONTESTED_LEASE_SECONDS)
    forked = await order(writer, "fork", PATIENCE_SECONDS)
    try:
        await (order(writer, "close") if parent == "closes" else writer.kill())
        async with harness.session(SESSION, wait=20) as session:
            assert await session.publish(Note()) == 3
    finally:
        os.kill(forked, signal.SIGKILL)  # It raises if the child was not alive all along.


async def test_a_frozen_writer_keeps_its_lease_on_files(tmp_path, spawn, connect):
    harness = await connect(tmp_path / "store")
    writer = spawn(programs.obey, str(tmp_path / "store"), SESSION, 0.01)
    await order(writer, "publish", "before")
    writer.signal(signal.SIGSTOP)

    with pytest.raises(hr.LeaseHeldError):
        await harness.session(SESSION, wait=0.2)
    writer.signal(signal.SIGCONT)
    assert await order(writer, "publish", "after") == 3


async def test_a_frozen_writer_is_deposed_on_postgresql(postgres_url, spawn, connect):
    harness = await connect(postgres_url)
    writer = spawn(programs.obey, postgres_url, SESSION, programs.UNCONTESTED_LEASE_SECONDS)
    await order(writer, "publish", "before")
    writer.signal(signal.SIGSTOP)

    async with harness.session(SESSION, wait=PATIENCE_SECONDS) as session:
        await session.publish(Note(text="successor"))
    writer.signal(signal.SIGCONT)

    assert await order(writer, "publish", "too late") is hr.LeaseLostError
    assert texts(await collect(harness.history(SESSION))) == ["before", "successor"]
