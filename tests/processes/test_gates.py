import pytest

import harness_replay as hr
from tests.processes import programs
from tests.processes.programs import SESSION, order
from tests.support.events import collect, until


async def start_refund(spawn, harness, target, ledger):
    """A writer that waits at its gate, and the gate."""
    writer = spawn(programs.refund, target, ledger)
    await writer.hear()
    writer.tell()
    async with harness.watch(SESSION) as stream:
        return writer, (await until(stream, hr.GateOpened))[-1].event.gate


@pytest.mark.parametrize("writer_is", ["alive", "dead"])
async def test_of_eight_answers_one_wins(shared_target, spawn, onlooker, ledger, writer_is):
    names = [f"approver {number}" for number in range(8)]
    approvers = [spawn(programs.approve, shared_target, ledger, n, "approve") for n in names]
    for approver in approvers:
        await approver.hear()
    writer, gate = await start_refund(spawn, onlooker, shared_target, ledger)
    if writer_is == "dead":
        await writer.kill()

    for approver in approvers:
        approver.tell(gate.id)
    verdicts = {name: await child.hear() for name, child in zip(names, approvers, strict=True)}

    [winner] = [name for name, (won, _, _) in verdicts.items() if won]
    assert {verdict[1:] for verdict in verdicts.values()} == {(winner, "approve")}
    assert [await approver.exit_code() for approver in approvers] == [0] * 8
    events = [event for event, _ in await collect(onlooker.history(SESSION))]
    assert [event.by for event in events if isinstance(event, hr.GateResolved)] == [winner]
    assert sum(isinstance(event, hr.TurnResumed) for event in events) == (writer_is == "dead")
    assert isinstance(events[-1], hr.TurnDone)
    assert ledger.read_text().split() == [gate.turn_id]


async def test_a_restart_keeps_the_unanswered_gates(shared_target, spawn, connect):
    harness = await connect(shared_target)
    first = spawn(programs.obey, shared_target)
    await order(first, "turn")
    ids = {key: await order(first, "gate", key) for key in "abc"}
    await harness.answer(SESSION, ids["b"], "deny", by="ops")
    await first.kill()

    second = spawn(programs.obey, shared_target)
    assert await order(second, "resume") == ids
    assert {key: await order(second, "gate", key) for key in "abc"} == ids

    assert [gate.id for gate in await harness.open_gates()] == [ids["a"], ids["c"]]
    with pytest.raises(hr.GateNotOpenError) as late:
        await harness.answer(SESSION, ids["b"], "approve")
    assert (late.value.action, late.value.by) == ("deny", "ops")
    await harness.answer(SESSION, ids["c"], "approve")
    assert [gate.id for gate in await harness.open_gates()] == [ids["a"]]


@pytest.mark.parametrize("writer_is", ["alive", "dead"])
async def test_another_process_interrupts(
    shared_target, spawn, connect, onlooker, ledger, writer_is
):
    writer, gate = await start_refund(spawn, onlooker, shared_target, ledger)
    if writer_is == "dead":
        await writer.kill()

    harness = await connect(shared_target)
    assert await harness.interrupt(SESSION, by="ops")

    closed, ended = [event for event, _ in await harness.latest(SESSION, 2)]
    assert (closed.gate_id, closed.reason, closed.action) == (gate.id, "interrupted", None)
    assert (type(ended), ended.reason, ended.by) == (hr.TurnInterrupted, "interrupted", "ops")
    assert await writer.hear_the_rest() == (["interrupted"] if writer_is == "alive" else [])
    assert not await harness.interrupt(SESSION)
    assert not ledger.read_text()
