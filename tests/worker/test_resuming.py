"""Stopping a worker, and going on with its turns."""

import asyncio
from pathlib import Path

import pytest

import harness_replay as hr
from harness_replay import operations
from harness_replay.worker import crew
from tests.worker.shop import WHOLE_REFUND, approve, statuses, texts, types, until


@pytest.mark.parametrize("running", WHOLE_REFUND[:-1])
async def test_a_closing_worker_finishes_the_running_call_and_begins_no_other(
    harness, shop, running
):
    finish = shop.hold(running)
    turn_id = await harness.send("chat", "refund", by="ada", context={"tenant": 7})
    later = await harness.send("chat", "hi")
    approving = asyncio.create_task(approve(harness, turn_id))
    async with hr.Worker(harness, shop) as worker:
        await shop.reached[running].wait()
        closing = asyncio.create_task(worker.aclose())
        await asyncio.sleep(0.01)
        finish.set()
        await closing
    assert (shop.calls[-1], await statuses(harness)) == (running, ["paused", "queued"])
    async with hr.Worker(harness, shop):
        await approving
        await harness.wait("chat", later)
    assert shop.calls == [*WHOLE_REFUND, "model 0"]
    assert shop.seen[:2] == [("refund", "ada", {"tenant": 7})] * 2


async def test_a_model_call_that_outlasts_the_drain_is_made_again_and_shown_once(harness, shop):
    finish = shop.hold("model 0")
    async with hr.Worker(harness, shop, drain_seconds=0.01):
        turn_id = await harness.send("chat", "hi")
        await shop.reached["model 0"].wait()
    finish.set()
    async with hr.Worker(harness, shop):
        assert (await harness.wait("chat", turn_id)).status == "done"
    assert (shop.calls, await texts(harness)) == (["model 0"] * 2, ["hi", "Step 0."])


@pytest.mark.parametrize("policy", ["once", "repeatable"])
async def test_a_drain_stops_inside_a_tool_only_if_that_can_be_called_again(memory, shop, policy):
    finish = shop.hold("first")

    async def agent(turn):
        async def delegate():
            async with turn.subagent("helper", "help") as helper:
                for name in ("first", "second"):
                    await helper.once(name, shop._call, name)

        await getattr(turn, policy)("delegate", delegate)
        await turn.once("third", shop._call, "third")

    async with hr.Worker(memory, agent):
        turn_id = await memory.send("chat", "hi")
        await shop.reached["first"].wait()
        asyncio.get_running_loop().call_later(0.01, finish.set)
    stopped = (["first", "second"], "done") if policy == "once" else (["first"], "paused")
    assert (shop.calls, (await statuses(memory))[1]) == stopped
    async with hr.Worker(memory, agent):
        turn = await memory.wait("chat", turn_id)
    assert (shop.calls, await statuses(memory)) == (["first", "second", "third"], ["done"] * 2)
    assert [call.state for call in turn.tool_calls] == ["done"] * 2


async def test_a_worker_goes_on_with_a_resumable_turn_that_was_run_by_hand(harness, shop):
    async def by_hand():
        async with (
            harness.session("chat") as session,
            session.turn("hi", turn_id="t", resumable=True, by="ada", context={"n": 1}) as turn,
        ):
            await shop(turn)

    finish, task = shop.hold("model 0"), asyncio.create_task(by_hand())
    await shop.reached["model 0"].wait()
    task.cancel()
    await until(harness, hr.TurnPaused)
    finish.set()
    async with hr.Worker(harness, shop):
        assert (await harness.wait("chat", "t")).status == "done"
    assert shop.seen == [("hi", "ada", {"n": 1})] * 2


async def test_each_worker_takes_only_its_own_turns_and_the_order_holds(memory):
    ran = []

    def agent(name):
        async def run(turn):
            ran.append((name, turn.prompt))

        return run

    async with (
        hr.Worker(memory, agent("billing"), agent_name="billing"),
        hr.Worker(memory, agent("plain"), takes=lambda turn: turn.session_id == "chat"),
    ):
        await memory.send("batch", "left alone")
        for prompt, name in [("a", "billing"), ("b", None), ("c", "billing")]:
            last = await memory.send("chat", prompt, agent_name=name)
        await memory.wait("chat", last)
    assert ran == [("billing", "a"), ("plain", "b"), ("billing", "c")]
    assert await statuses(memory, "batch") == ["queued"]


async def test_a_stored_session_with_a_paused_turn_and_a_queue_goes_on(memory, shop):
    await operations.import_session(memory, Path(__file__).with_name("paused-and-queued.v1.jsonl"))
    async with hr.Worker(memory, shop, agent_name="shop"):
        await approve(memory, "first")
        await memory.wait("chat", "second")
    assert shop.calls == ["refund", "model 2", "model 0"]
    assert shop.seen == [("refund", "ada", {"tenant": 7}), ("hi", None, {"tenant": 8})]


@pytest.mark.parametrize("pause", ["long wait", "drain"])
@pytest.mark.parametrize("clean_up", ["tool", "gate"])
async def test_a_pause_does_not_set_off_the_work_in_a_finally_block(
    memory, monkeypatch, pause, clean_up
):
    monkeypatch.setattr(crew, "_HOLD_SECONDS", 0 if pause == "long wait" else 3600)

    async def agent(turn):
        try:
            await turn.ask("book", "Book the seat?")
        finally:
            if clean_up == "gate":
                await turn.ask("release", "Release the hold?")
            await turn.once("release", lambda: None)

    async with asyncio.timeout(20), hr.Worker(memory, agent, drain_seconds=3600):
        turn_id = await memory.send("chat", "hi")
        await until(memory, hr.TurnPaused if pause == "long wait" else hr.GateOpened)
    assert (await types(memory))[-2:] == ["GateOpened", "TurnPaused"]
    async with hr.Worker(memory, agent):
        for _ in range(1 + (clean_up == "gate")):
            await approve(memory, turn_id)
        turn = await memory.wait("chat", turn_id)
    assert (turn.status, [call.state for call in turn.tool_calls]) == ("done", ["done"])


async def test_a_tool_that_outlives_its_failed_turn_is_there_for_the_retry(harness):
    paying, may_end, outages = asyncio.Event(), asyncio.Event(), [ConnectionError("529")]

    async def pay():
        paying.set()
        await may_end.wait()
        return "Paid."

    async def model(_):
        await paying.wait()
        if outages:
            raise outages.pop()
        return hr.Message.assistant("Hello.")

    async def agent(turn):
        await asyncio.gather(turn.once("pay", pay), turn.model("reply", model, None))

    async with hr.Worker(harness, agent):
        failed = await harness.wait("chat", await harness.send("chat", "hi"))
        retry_id = await harness.retry("chat", failed.id)
        may_end.set()
        assert (await harness.wait("chat", retry_id)).status == "done"


@pytest.mark.parametrize("blocks", [[], [hr.TextBlock("Hello.")]])
async def test_a_stored_reply_comes_back_whole(memory, blocks):
    reply = hr.Message("assistant", blocks, {"route": "billing"}, (hr.DataPart("chart", [1]),))

    async def model(_):
        return reply

    async with memory.session("chat") as session, session.turn("hi") as turn:
        assert [await turn.model("reply", model, None) for _ in range(2)] == [reply, reply]
        assert all(message.blocks for message in await turn.history())
