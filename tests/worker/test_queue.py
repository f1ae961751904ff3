"""`send`, `wait` and `retry`."""

import asyncio

import pytest

import harness_replay as hr
from tests.worker.shop import WHOLE_REFUND, approve, statuses, texts, types


async def test_a_sent_prompt_runs_with_its_sender_and_a_private_context(harness, shop):
    turn_id = await harness.send("chat", "hi", by="ada", context={"tenant": (7, "s3cret")})
    assert (await harness.session_info("chat")).state == "ready"
    assert (await statuses(harness), await texts(harness)) == (["queued"], ["hi"])
    async with hr.Worker(harness, shop):
        turn = await harness.wait("chat", turn_id)
    assert (turn.status, turn.by) == ("done", "ada")
    assert [message.text for message in turn.messages] == ["hi", "Step 0."]
    assert shop.seen == [("hi", "ada", {"tenant": [7, "s3cret"]})]
    assert "s3cret" not in repr([event async for event, _ in harness.history("chat")])
    assert (await harness.session_info("chat")).state == "idle"


async def test_prompts_wait_behind_an_approval_and_then_run_in_order(shared_target, connect, shop):
    here, there = await connect(shared_target), await connect(shared_target)
    async with hr.Worker(there, shop, poll_seconds=3600):
        first = await here.send("chat", "refund")
        await here.wait("chat", first)
        ids = [await here.send("chat", prompt) for prompt in ("a", "b", "c")]
        assert await here.interrupt("chat", ids[1])
        assert await statuses(here) == ["running", "interrupted", "queued", "queued"]
        await approve(here, first)
        assert (await here.wait("chat", ids[2])).status == "done"
    assert [prompt for prompt, _, _ in shop.seen] == ["refund", "a", "c"]
    assert (await texts(here))[4:] == ["a", "Step 0.", "c", "Step 0."]
    assert shop.calls[:5] == WHOLE_REFUND


async def test_a_queued_prompt_is_not_in_the_running_turns_history(memory):
    seen, sent = [], asyncio.Event()

    async def agent(turn):
        await sent.wait()
        seen.append([message.text for message in await turn.history()])
        await turn.step("ok", key="reply")

    async with hr.Worker(memory, agent):
        ids = [await memory.send("chat", prompt, context={"n": 1}) for prompt in "abc"]
        await memory.interrupt("chat", ids[1])
        sent.set()
        await memory.wait("chat", ids[2])
    assert seen == [["a"], ["a", "ok", "c"]]


async def test_a_known_id_stores_nothing(harness):
    sends = (harness.send("chat", "hi", turn_id="t") for _ in range(5))
    assert await asyncio.gather(*sends) == ["t"] * 5
    tip = await harness.store.tip("chat")
    assert await harness.send("chat", "hi", turn_id="t") == "t"
    with pytest.raises(hr.IdempotencyCollisionError):
        await harness.send("chat", "other", turn_id="t")
    assert (await harness.store.tip("chat"), await types(harness)) == (tip, ["TurnQueued"])
    async with harness.session("chat") as session:
        with pytest.raises(hr.TurnExistsError):
            await session.turn("hi", turn_id="t").__aenter__()


async def test_an_interrupt_of_all_empties_the_queue(memory):
    ids = [await memory.send("chat", prompt) for prompt in "ab"]
    assert await memory.interrupt("chat")
    assert [(await memory.wait("chat", id_)).status for id_ in ids] == ["interrupted"] * 2
    assert (await texts(memory), (await memory.session_info("chat")).state) == ([], "idle")


async def test_bad_requests_are_refused_before_anything_is_stored(connect):
    harness = await connect("memory:", queued_prompts=1)
    for error, prompt, options in [
        (TypeError, None, {}),
        (TypeError, 7, {}),
        (TypeError, "hi", {"by": 7}),
        (TypeError, "hi", {"context": [1]}),
        (hr.InvalidEventError, "hi", {"context": {"open": object()}}),
        (ValueError, "hi", {"turn_id": ""}),
        (ValueError, "hi", {"agent_name": ""}),
    ]:
        with pytest.raises(error):
            await harness.send("chat", prompt, **options)
    for call in (harness.wait, harness.retry):
        with pytest.raises(hr.TurnStateError, match="has no turn"):
            await call("chat", "nothing")
    assert await harness.sessions() == []
    turn_id = await harness.send("chat", "one")
    with pytest.raises(hr.QueueFullError):
        await harness.send("chat", "two")
    with pytest.raises(hr.TurnStateError, match="is queued"):
        await harness.retry("chat", turn_id)


async def test_a_retry_uses_the_replies_the_answer_and_the_results_again(harness, shop):
    shop.failures["model 2"] = ConnectionError("529")
    async with hr.Worker(harness, shop):
        failed = await harness.send("chat", "refund", by="ada", context={"tenant": 7})
        await approve(harness, failed)
        assert (await harness.wait("chat", failed)).error == "ConnectionError"
        shop.failures["model 2"] = ConnectionError("529")
        once, twice = await asyncio.gather(*(harness.retry("chat", failed) for _ in range(2)))
        assert (once, (await harness.wait("chat", once)).status) == (twice, "failed")
        last = await harness.retry("chat", failed)
        turn = await harness.wait("chat", last)
        assert (turn.status, turn.retry_of) == ("done", once)
        assert await harness.retry("chat", failed) == last
        with pytest.raises(hr.TurnStateError, match="is done"):
            await harness.retry("chat", last)
    assert shop.calls == [*WHOLE_REFUND, "model 2", "model 2"]
    assert shop.seen == [("refund", "ada", {"tenant": 7})] * 3
    assert await texts(harness) == ["refund", "Step 0.", "Step 1.", "Step 2."]


async def test_a_withdrawn_prompt_can_be_retried(memory, shop):
    withdrawn = await memory.send("chat", "hi", context={"tenant": 7})
    await memory.interrupt("chat", withdrawn)
    async with hr.Worker(memory, shop):
        await memory.wait("chat", await memory.retry("chat", withdrawn))
    assert (await texts(memory), shop.seen) == (["hi", "Step 0."], [("hi", None, {"tenant": 7})])


async def test_wait_passes_over_a_gate_that_needs_no_person(memory):
    async def agent(turn):
        await turn.ask("ask", "Go?", remember_as="go")
        await asyncio.sleep(0.01)

    async with hr.Worker(memory, agent):
        await memory.wait("chat", await memory.send("chat", "one"))
        (gate,) = await memory.open_gates()
        await memory.answer("chat", gate.id, "approve", always=True)
        assert (await memory.wait("chat", await memory.send("chat", "two"))).status == "done"


async def test_a_retry_asks_again_what_nobody_had_answered(harness, shop):
    async with hr.Worker(harness, shop):
        turn_id = await harness.send("chat", "refund")
        for _ in range(2):
            assert (await harness.wait("chat", turn_id)).status == "running"
            await harness.interrupt("chat")
            turn_id = await harness.retry("chat", turn_id)
        await harness.wait("chat", turn_id)
    async with hr.Worker(harness, shop):
        await approve(harness, turn_id)
        assert (await harness.wait("chat", turn_id)).status == "done"
    calls = (await harness.transcript("chat")).turns[0].tool_calls
    assert (shop.calls, [call.state for call in calls]) == (WHOLE_REFUND, ["done"] * 2)


async def test_a_burst_of_prompts_keeps_its_order_and_the_limit(shared_target, connect):
    harness = await connect(shared_target, queued_prompts=5)
    sends = (harness.send("chat", "hi", turn_id=str(n)) for n in range(8))
    sent = await asyncio.gather(*sends, return_exceptions=True)
    assert [type(refusal) for refusal in sent[5:]] == [hr.QueueFullError] * 3
    assert [turn.id for turn in (await harness.transcript("chat")).turns] == list("01234")
