import shutil
import signal

import pytest

import harness_replay as hr
from tests.processes import programs
from tests.processes.kills import finish_turns, survive_kills
from tests.processes.programs import SESSION, order
from tests.support.events import collect

# For a kill at each stage: the listing's state, what a restart finds, and the tool's starts.
STAGES = {
    "before fence": (None, "not begun", 0),
    "after fence": ("idle", "not begun", 0),
    "before TurnStarted": ("idle", "not begun", 0),
    "after TurnStarted": ("stuck", "interrupted", 0),
    "before StepDone intro": ("stuck", "interrupted", 0),
    "after StepDone intro": ("stuck", "interrupted", 0),
    "before GateOpened": ("stuck", "interrupted", 0),
    "after GateOpened": ("waiting", "resumed", 1),
    "before GateResolved": ("waiting", "resumed", 1),
    "after GateResolved": ("stuck", "resumed", 1),
    "before ToolStarted": ("stuck", "resumed", 1),
    "after ToolStarted": ("stuck", "resumed, outcome unknown", 0),
    "inside the tool": ("stuck", "resumed, outcome unknown", 1),
    "before ToolFinished": ("stuck", "resumed, outcome unknown", 1),
    "after ToolFinished": ("stuck", "resumed", 1),
    "before StepDone outro": ("stuck", "resumed", 1),
    "after StepDone outro": ("stuck", "resumed", 1),
    "before TurnDone": ("stuck", "resumed", 1),
    "after TurnDone": ("idle", "done", 1),
}


async def states_once_no_lease_is_held(harness):
    await programs.no_lease_is_held(harness)
    return {info.id: info.state for info in await harness.sessions() if info.last_seq}


async def test_a_killed_writer_loses_nothing_that_it_acknowledged(shared_target, ledger):
    tally = await survive_kills(shared_target, ledger, seed=1, kills=5)
    assert tally["acknowledged events"] >= 5


async def test_the_table_names_every_stage_of_a_turn(shared_target, spawn, ledger):
    child = spawn(programs.die_at, shared_target, ledger, None)
    assert await child.hear_the_rest() == list(STAGES)
    assert await child.exit_code() == 0


@pytest.mark.parametrize("stage", STAGES)
async def test_a_kill_leaves_a_turn_that_resumes_or_is_closed(
    shared_target, spawn, connect, ledger, stage
):
    state, found, starts = STAGES[stage]
    child = spawn(programs.die_at, shared_target, ledger, stage)
    assert await child.exit_code() == -signal.SIGKILL

    harness = await connect(shared_target)
    assert (await states_once_no_lease_is_held(harness)).get(SESSION) == state
    assert len(await harness.open_gates()) == (state == "waiting")
    ready = state == "stuck" and found.startswith("resumed")
    assert len(await harness.resumable_turns()) == ready

    assert await finish_turns(harness, ledger) == found
    assert len(ledger.read_text().split()) == starts
    assert (await harness.session_info(SESSION)).state == "idle"
    events = [event for event, _ in await collect(harness.history(SESSION))]
    outcomes = [event.outcome for event in events if isinstance(event, hr.ToolFinished)]
    assert outcomes == (["unknown"] if "unknown" in found else ["done"] * starts)
    if found in ("resumed", "done"):
        assert [e.key for e in events if isinstance(e, hr.StepDone)] == ["intro", "outro"]


async def test_listings_are_right_after_crashes_and_without_caches(
    shared_target, spawn, connect, request
):
    scripts = {
        "idle": [("publish", "hi")],
        "stuck": [("turn",)],
        "waiting": [("turn",), ("gate", "a")],
        "ready": [("turn",), ("gate", "a"), ("leave",)],
    }
    harness, gates = await connect(shared_target), {}
    for name, script in scripts.items():
        async with harness.session(name):  # It is marked idle, and the next writer must undo that.
            pass
        child = spawn(programs.obey, shared_target, name, programs.UNCONTESTED_LEASE_SECONDS)
        results = [await order(child, *command) for command in script]
        gates[name] = results[1:2]
        await child.kill()
    await harness.answer("ready", *gates["ready"], "approve")

    async def check(**options):
        fresh = await connect(shared_target, **options)
        assert await states_once_no_lease_is_held(fresh) == {name: name for name in scripts}
        for info in await fresh.sessions():
            assert info.last_seq == await fresh.store.tip(info.id)
        assert [gate.id for gate in await fresh.open_gates()] == gates["waiting"]
        assert [turn.session_id for turn in await fresh.resumable_turns()] == ["ready"]

    for _ in range(2):
        await check(read_only=True)
        await check()  # This one saves what it has worked out,
        await check()  # and this one believes it.
        if shared_target.startswith("postgresql:"):
            server = request.getfixturevalue("postgres_server")
            server.sql("DELETE FROM harness_replay.checkpoints", shared_target)
        else:
            shutil.rmtree(f"{shared_target}/cache")
