"""Today's worker takes over the turns that release 0.1.0 left behind when it was killed."""

import asyncio
import shutil
from pathlib import Path

import pytest

import harness_replay as hr
from harness_replay.operations import copy_store
from tests.formats import killed

HERE = Path(__file__).parent
ORDER = {"order": 7, "note": "é😀"}


@pytest.fixture(params=["files", "postgres", "files to postgres", "postgres to files"])
async def harness(request, tmp_path, postgres_server, postgres_url, connect):
    stores = {"files": tmp_path / "store", "postgres": postgres_url}
    written, _, moved = request.param.partition(" to ")
    if written == "files":
        shutil.copytree(HERE / "killed-files-v1", stores["files"])
    else:
        dump = (HERE / "killed-postgres-v1.sql").read_text()
        # Whatever this machine's clock says, the dead writer's leases have run out.
        aged = "UPDATE harness_replay.sessions SET renewed_at = '2000-01-01' WHERE holder <> 0;"
        postgres_server.sql(dump + aged, postgres_url)
    if not moved:
        return await connect(stores[written])
    target = await connect(stores[moved])
    report = await copy_store(await connect(stores[written], read_only=True), target)
    assert (report.sessions, report.failed) == (5, {})
    return target


async def ending(harness, session_id):
    async with harness.watch(session_id) as stream:
        async for event, _ in stream:
            is_end = isinstance(event, hr.TurnDone | hr.TurnFailed | hr.TurnInterrupted)
            if is_end and event.turn_id == "turn":
                return event
    raise AssertionError("the turn did not end")


async def test_every_turn_goes_on_and_no_tool_runs_twice(harness):
    ran = []

    async def tool(name, order):
        assert order == ORDER
        ran.append((hr.current_turn().session_id, name))

    async def retried(session_id):
        return await harness.wait(session_id, await harness.retry(session_id, "turn"))

    states = {info.id: info.state for info in await harness.sessions()}
    assert states.pop("approved") == "ready" and set(states) == set(killed.KILLED)
    gates = await harness.open_gates()
    assert [gate.session_id for gate in gates] == ["delegated", "waiting"]

    async with asyncio.timeout(60), hr.Worker(harness, lambda turn: killed.agent(turn, tool)):
        assert isinstance(await ending(harness, "approved"), hr.TurnDone)
        for gate in gates:
            await harness.answer(gate.session_id, gate.id, "approve")
            assert isinstance(await ending(harness, gate.session_id), hr.TurnDone)

        assert (await ending(harness, "paying")).error == "OutcomeUnknownError"
        async with harness.session("paying") as session:
            await session.settle("turn", "pay", result="It was paid.")
        assert (await retried("paying")).status == "done"

        # It had opened no gate, and the release had no other way to make a turn resumable.
        assert (await ending(harness, "thinking")).reason == "crashed"
        assert (await retried("thinking")).status == "done"

    paid = [(name, "pay") for name in ("approved", "delegated", "waiting")]
    assert ran == [*paid, ("thinking", "think")]
    for info in await harness.sessions():
        texts = [message.text for message in (await harness.transcript(info.id)).messages("main")]
        assert (info.state, texts.count("Found it."), texts[-1]) == ("idle", 1, "Done.")
