import asyncio
from datetime import datetime, timedelta

import pytest

import harness_replay as hr
from tests.support.events import eventually, history, records, types, until


async def test_the_first_answer_wins_and_the_others_learn_who(harness, session):
    gate = await session.open_gate("k", "Go?")
    assert gate.id != gate.key
    results = await asyncio.gather(
        *(harness.answer("chat", gate.id, "approve", by=str(n)) for n in range(8)),
        return_exceptions=True,
    )
    (winner,) = [result for result in results if isinstance(result, hr.GateResolved)]
    results.remove(winner)
    assert [(type(error), error.by) for error in results] == [(hr.GateNotOpenError, winner.by)] * 7
    assert (await records(harness, "chat"))[-2].record.type == "Answer"


@pytest.mark.parametrize("held", [True, False])
async def test_an_answer_is_safe_to_retry_under_its_id(harness, session, held):
    gate = await session.open_gate("k", "Go?")
    if not held:
        await session.aclose()
    first = await harness.answer("chat", gate.id, "approve", answer_id="a")
    assert await harness.answer("chat", gate.id, "approve", answer_id="a") == first
    with pytest.raises(hr.IdempotencyCollisionError):
        await harness.answer("chat", gate.id, "deny", answer_id="a")
    assert types(await history(harness)) == ["GateOpened", "GateResolved"]


async def test_a_wrong_answer_leaves_the_gate_open(harness, session):
    approval = await session.open_gate("a", "Go?")
    question = await session.open_gate("q", "Where?", actions=["answer"])
    for gate, action in ((approval, "maybe"), (question, "answer")):
        with pytest.raises(hr.InvalidAnswerError):
            await harness.answer("chat", gate.id, action)
    for session_id in ("chat", "nobody"):
        with pytest.raises(hr.GateNotOpenError):
            await harness.answer(session_id, "no such gate", "approve")
    assert (await harness.answer("chat", question.id, "answer", text="Oslo")).text == "Oslo"
    assert await harness.open_gates() == [approval]
    assert [info.id for info in await harness.sessions()] == ["chat"]


@pytest.mark.parametrize(
    "change", [{"title": "Refund $400?"}, {"body": "!"}, {"private": 2}, {"actions": ["approve"]}]
)
async def test_an_approval_never_covers_another_question(session, change):
    question = {"key": "k", "title": "Refund $40?", "private": 1}
    async with session.turn("hi") as turn:
        gate = await turn.open_gate(**question)
        assert await turn.open_gate(**question) == gate
        with pytest.raises(hr.IdempotencyCollisionError):
            await turn.open_gate(**{**question, **change})


async def test_keys_belong_to_a_turn_and_its_retries(session):
    async def gate_in(**options):
        async with session.turn("hi", **options) as turn:
            gate = await turn.open_gate("k", "Go?")
            if gate in session.open_gates:
                await session.answer(gate.id, "approve")
        return gate.id

    first = await gate_in(turn_id="1")
    assert await gate_in(turn_id="2", retry_of="1") == first
    assert await gate_in(retry_of="2") == first
    assert await gate_in() != first


async def test_several_gates_are_answered_in_any_order(session):
    async def answer_backwards():
        gates = [(await until(stream, hr.GateOpened))[-1].event.gate for _ in range(3)]
        for gate in reversed(gates):
            await session.answer(gate.id, "answer", text=gate.key)

    stream = session.subscribe()
    approver = asyncio.create_task(answer_backwards())
    async with session.turn("hi") as turn:
        answers = await asyncio.gather(*(turn.ask(k, "?", actions=["answer"]) for k in "abc"))
    await approver
    assert [answer.text for answer in answers] == list("abc")
    assert (await session.transcript()).turns[0].status == "done"


async def test_an_answer_that_the_block_never_saw_is_not_lost(harness, session):
    async with session.turn("hi") as turn:
        gate = await turn.open_gate("k", "Go?")
        await asyncio.create_task(harness.answer("chat", gate.id, "approve"))
    async with session.resume() as turn:
        assert turn.answers["k"].action == "approve"


async def test_a_deadline_closes_the_gate(session):
    async with session.turn("hi") as turn:
        answer = await turn.ask("k", "Go?", deadline=timedelta(milliseconds=10))
        assert (answer.action, answer.reason) == (None, "expired")
        with pytest.raises(ValueError, match="time zone"):
            await turn.ask("naive", "Go?", deadline=datetime(2030, 1, 1))


async def test_a_deadline_holds_with_no_writer(harness, session):
    async with session.turn("hi") as turn:
        gate = await turn.open_gate("k", "Go?", deadline=timedelta(milliseconds=300))
    await session.aclose()
    await eventually(harness.resumable_turns)
    assert await harness.open_gates() == []
    with pytest.raises(hr.GateNotOpenError, match="expired"):
        await harness.answer("chat", gate.id, "approve")


async def test_another_harness_answers_and_interrupts(shared_target, connect):
    session = await (await connect(shared_target)).session("chat")
    other = await connect(shared_target)

    async def run():
        async with session.turn("hi") as turn:
            await turn.step((await turn.ask("k", "Go?")).by)
            await asyncio.Event().wait()

    async with other.watch("chat") as stream:
        task = asyncio.create_task(run())
        gate = (await until(stream, hr.GateOpened))[-1].event.gate
        await other.answer("chat", gate.id, "approve", by="ops")
        assert (await until(stream, hr.StepDone))[-1].event.messages[0].text == "ops"
    assert await other.interrupt("chat")
    with pytest.raises(hr.TurnInterruptedError):
        await task


async def test_a_closed_gates_id_cannot_be_published_again(harness, session):
    opened = hr.GateOpened(gate=hr.Gate(id="g", key="k", session_id="chat"))
    seq = await session.publish(opened)
    await session.answer("g", "approve")
    assert await session.publish(opened) == seq
    with pytest.raises(hr.IdempotencyCollisionError):
        await session.publish(hr.GateOpened(gate=opened.gate))
