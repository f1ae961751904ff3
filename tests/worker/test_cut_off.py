"""Work that is cancelled, and sessions that a worker meets at an awkward moment."""

import asyncio

import pytest

import harness_replay as hr
from harness_replay.harness import journals_of, leases_of
from harness_replay.journal.state import SessionState
from tests.events.journal import at
from tests.worker.shop import statuses

pytestmark = pytest.mark.usefixtures("clock")


async def test_a_cancelled_tool_is_unknown_at_once_and_holds_up_no_drain(memory):
    async def agent(turn):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(turn.once("slow", asyncio.sleep, 99), 1)
        await asyncio.sleep(2)
        await turn.once("next", asyncio.sleep, 0)

    loop = asyncio.get_running_loop()
    async with hr.Worker(memory, agent):
        await memory.send("chat", "hi")
        await asyncio.sleep(2)
        [turn] = (await memory.transcript("chat")).turns
        assert (turn.status, [call.state for call in turn.tool_calls]) == ("running", ["unknown"])
        closing_began = loop.time()
    assert loop.time() - closing_began < 2
    assert await statuses(memory) == ["paused"]


async def test_of_two_paused_turns_the_one_that_is_ours_is_resumed(memory):
    async def agent(turn):
        await turn.step("Done.")

    async def cut_off(session):
        async with session.turn("hi", loop_id="side", resumable=True):
            raise asyncio.CancelledError

    async with memory.session("chat") as session:
        await session.publish(hr.TurnStarted(**at(), agent_name="billing"), hr.TurnPaused(**at()))
        await asyncio.wait([asyncio.create_task(cut_off(session))])
    async with hr.Worker(memory, agent):
        await asyncio.sleep(5)
    assert await statuses(memory) == ["paused", "done"]


async def test_closing_does_not_wait_for_a_lease_that_is_slow_to_come(memory, clock, monkeypatch):
    await memory.send("chat", "hi")
    monkeypatch.setattr(leases_of(memory), "try_open", lambda session_id: asyncio.sleep(99))
    async with hr.Worker(memory, asyncio.sleep, drain_seconds=0):
        await asyncio.sleep(1)
    assert clock.elapsed < 2


@pytest.mark.parametrize("checkpoint", ["current", "stale", "missing"])
async def test_a_look_reads_the_journal_only_if_it_must(memory, monkeypatch, checkpoint):
    reader, reads = journals_of(memory).reader, []
    await memory.send("chat", "hi", agent_name="billing")
    earlier = (await reader.heads(["chat"], checkpoints=True))["chat"].checkpoint
    await memory.send("chat", "hi", agent_name="billing")
    changes = {"stale": {"checkpoint": earlier, "current": False}, "missing": {"checkpoint": None}}

    async def heads(session_ids, real=reader.heads, **options):
        found = await real(session_ids, **options)
        return {name: head._replace(**changes.get(checkpoint, {})) for name, head in found.items()}

    async def catch_up(state, *args, real=SessionState.catch_up):
        await real(state, *args)
        reads.append(len(state.queue))

    monkeypatch.setattr(reader, "heads", heads)
    monkeypatch.setattr(SessionState, "catch_up", catch_up)
    async with hr.Worker(memory, asyncio.sleep):
        await asyncio.sleep(0.5)
    assert reads == ([] if checkpoint == "current" else [2])


@pytest.mark.parametrize(("looks", "says"), [(0, "the search for turns"), (1, "session 'chat'")])
async def test_the_first_failure_to_read_is_logged(memory, monkeypatch, caplog, looks, says):
    await memory.send("chat", "hi")
    reader = journals_of(memory).reader
    errors = [*[None] * looks, hr.StoreError("away")]

    async def heads(*args, real=reader.heads, **options):
        if errors and (error := errors.pop(0)):
            raise error
        return await real(*args, **options)

    monkeypatch.setattr(reader, "heads", heads)
    async with hr.Worker(memory, lambda turn: turn.step("Done.")):
        await asyncio.sleep(2)
    [message] = caplog.messages
    assert message.startswith(says) and "away" in message
    assert await statuses(memory) == ["done"]


async def test_a_turn_that_is_slow_to_pause_counts_as_room_to_come(memory):
    async def agent(turn):
        try:
            await turn.ask("ask", "Go on?")
        finally:
            await asyncio.sleep(1.05)

    async with hr.Worker(memory, agent, max_running_turns=3):
        for session_id in "abcd":
            await memory.send(session_id, "hi")
            await asyncio.sleep(0.01)
        await asyncio.sleep(3)
        found = [(await statuses(memory, session_id))[0] for session_id in "abcd"]
    assert found == ["paused", "running", "running", "running"]
