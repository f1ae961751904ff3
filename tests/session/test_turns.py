import asyncio

import anyio
import pytest

import harness_replay as hr
from tests.support.events import Note, cancel_after, history, records, types, until


async def last_turn(session):
    return (await session.transcript()).turns[-1]


async def test_a_turn_stores_steps_and_no_tokens(harness, session):
    async with session.turn("hi") as turn:
        turn.delta("hm", channel="thinking")
        turn.delta("Hel")
        turn.delta("lo")
        await turn.step()
        await turn.publish(Note())
        assert [message.text for message in await turn.history()] == ["hi", "Hello"]
    stored = await history(harness)
    assert types(stored) == ["TurnStarted", "StepDone", "test.note", "TurnDone"]
    assert stored[1].event.messages[0].blocks == [hr.ThinkingBlock("hm"), hr.TextBlock("Hello")]
    assert {(event.turn_id, event.loop_id) for event, _ in stored} == {(turn.id, "main")}
    assert (await records(harness, "chat"))[1].record.type == "Prompt"


async def test_a_failure_is_raised_and_its_text_is_private(harness, session):
    with pytest.raises(KeyError):
        async with session.turn("hi"):
            raise KeyError("secret")
    turn = await last_turn(session)
    assert (turn.status, turn.error) == ("failed", "KeyError")
    assert "secret" not in repr(await history(harness))
    assert "secret" in repr(await records(harness, "chat"))


@pytest.mark.parametrize("by", ["asyncio", "anyio"])
async def test_a_cancelled_turn_keeps_its_partial_text(harness, session, by):
    async def run():
        async with session.turn("hi") as turn:
            turn.delta("half a sen")
            task.cancel() if by == "asyncio" else scope.cancel()
            await asyncio.Event().wait()

    async def in_scope():
        with scope:
            await run()

    scope = anyio.CancelScope()
    task = asyncio.create_task(in_scope())
    await asyncio.wait([task])
    turn = await last_turn(session)
    assert (turn.status, turn.messages[-1].text) == ("interrupted", "half a sen")


async def test_cancelling_at_any_await_leaves_no_turn_running(harness, session):
    async def run():
        async with session.turn("hi") as turn:
            await turn.step("one")
            await turn.once("k", asyncio.sleep, 0)

    for turns in range(60):
        await cancel_after(turns, run())
        async with session.turn("next"):
            pass
    turns = (await session.transcript()).turns
    assert {turn.status for turn in turns} <= {"done", "interrupted"}
    assert not [call for turn in turns for call in turn.tool_calls if call.status == "running"]


async def test_one_turn_at_a_time_in_a_loop(session):
    async with session.turn("first", turn_id="t"):
        with pytest.raises(hr.TurnInProgressError):
            await session.turn("second").__aenter__()
        async with session.turn("beside", loop_id="other"):
            pass
    with pytest.raises(hr.TurnExistsError):
        await session.turn("again", turn_id="t").__aenter__()


async def test_a_turn_refuses_calls_outside_its_block(session):
    turn = session.turn("hi")
    with pytest.raises(hr.TurnStateError):
        turn.delta("early")
    async with turn:
        pass
    with pytest.raises(hr.TurnStateError):
        await turn.step("late")


async def test_an_interrupt_cancels_the_block_and_closes_its_gates(harness, session):
    async def run():
        with pytest.raises(hr.TurnInterruptedError):
            async with session.turn("hi") as turn:
                turn.delta("so far")
                await turn.ask("k", "Go?")
        await asyncio.sleep(0)
        return asyncio.current_task().cancelling()

    stream = session.subscribe()
    task = asyncio.create_task(run())
    await until(stream, hr.GateOpened)
    assert await harness.interrupt("chat", by="ops")
    assert await task == 0
    transcript = await session.transcript()
    assert (transcript.turns[0].status, transcript.open_gates) == ("interrupted", {})
    assert transcript.messages()[-1].text == "so far"
    assert not await harness.interrupt("chat")


async def test_a_paused_turn_must_be_resumed_or_abandoned(harness, session):
    with pytest.raises(hr.NothingToResumeError):
        await session.resume().__aenter__()
    async with session.turn("first") as turn:
        await turn.open_gate("k", "Go?")
    with pytest.raises(hr.TurnPausedError):
        await session.turn("second").__aenter__()
    async with session.turn("second", abandon=True):
        pass
    assert [turn.status for turn in (await session.transcript()).turns] == ["interrupted", "done"]
    assert await harness.open_gates() == []


async def test_a_resumed_turn_repeats_nothing(harness):
    calls = []

    async def refund(order):
        calls.append(order)

    async def agent(turn):
        await turn.step("Checking.", key="intro")
        await turn.once("look", refund, "look")
        if (await turn.ask("k", "Go?", private={"card": 1})).action == "approve":
            await turn.once("refund", refund, 7)

    async def first_run():
        async with harness.session("chat") as session, session.turn("hi") as turn:
            await agent(turn)

    async with harness.watch("chat") as stream:
        task = asyncio.create_task(first_run())
        gate = (await until(stream, hr.GateOpened))[-1].event.gate
        task.cancel()
        await until(stream, hr.TurnPaused)
    assert await harness.resumable_turns() == []
    await harness.answer("chat", gate.id, "approve")
    assert [ready.turn_id for ready in await harness.resumable_turns()] == [gate.turn_id]
    async with harness.session("chat") as session, session.resume() as turn:
        assert (turn.resumed, turn.prompt, turn.private) == (True, "hi", {"k": {"card": 1}})
        await agent(turn)
    assert calls == ["look", 7]
    assert types(await history(harness)).count("StepDone") == 1


async def test_closing_the_session_ends_a_running_turn(harness, session):
    with pytest.raises(hr.SessionClosedError):
        async with session.turn("hi") as turn:
            turn.delta("so far")
            await session.aclose()
    (turn,) = (await harness.transcript("chat")).turns
    assert (turn.status, turn.messages[-1].text) == ("interrupted", "so far")


async def test_a_subagent_pauses_and_resumes_with_its_parent(harness, session):
    async def agent(turn):
        async with turn.subagent("dig", "Find it") as child:
            await child.step("Digging.", key="a")
            gate = await child.open_gate("k", "Deeper?")
            if "k" in child.answers:
                await child.step("Found.", key="b")
        return gate

    async with session.turn("hi") as turn:
        gate = await agent(turn)
    assert [turn.status for turn in (await session.transcript()).turns] == ["paused", "paused"]
    await session.answer(gate.id, "approve")
    async with session.resume() as turn:
        await agent(turn)
    transcript = await session.transcript()
    parent, child = transcript.turns
    assert (parent.status, child.status, child.parent_turn_id) == ("done", "done", parent.id)
    assert [m.text for m in transcript.messages(child.loop_id)] == ["Find it", "Digging.", "Found."]


async def test_recovery_closes_a_plain_turn_and_pauses_a_gated_one(harness, session):
    """Published by hand, these are the records that a killed writer leaves."""
    plain, gated = {"loop_id": "a", "turn_id": "plain"}, {"loop_id": "b", "turn_id": "gated"}
    gate = hr.Gate(id="g", key="k", session_id="chat", **gated)
    await session.publish(
        hr.TurnStarted(**plain),
        hr.ToolStarted(key="k", name="refund", **plain),
        hr.TurnStarted(**gated),
        hr.GateOpened(gate=gate, **gated),
    )
    await session.aclose()
    transcript = await (await harness.session("chat")).transcript()
    assert [turn.status for turn in transcript.turns] == ["interrupted", "paused"]
    assert transcript.turns[0].tool_calls[0].status == "unknown"
    assert list(transcript.open_gates) == ["g"]


@pytest.mark.parametrize("group", [anyio.create_task_group, asyncio.TaskGroup])
async def test_an_interrupt_comes_out_of_a_task_group_bare(harness, session, group):
    async def run():
        async with session.turn("hi") as turn, group() as tasks:
            for key in "ab":
                if group is asyncio.TaskGroup:
                    tasks.create_task(turn.ask(key, "Go?"))
                else:
                    tasks.start_soon(turn.ask, key, "Go?")

    stream = session.subscribe()
    task = asyncio.create_task(run())
    await until(stream, hr.GateOpened)
    await until(stream, hr.GateOpened)
    await harness.interrupt("chat")
    with pytest.raises(hr.TurnInterruptedError):
        await task


async def test_wrong_arguments_spare_the_turn_and_the_writer(harness, session):
    async with session.turn("hi", events=iter([Note()])) as turn:
        for call in (turn.delta, session.subscribe, lambda x: harness.watch("chat", filter=x)):
            with pytest.raises(TypeError):
                call(b"main")
        await turn.step("done", events=iter([Note()]))
    assert types(await history(harness)).count("test.note") == 2
