"""What both integrations promise, through each framework's own runner."""

import asyncio
import json
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import msgspec
import pytest

import harness_replay as hr
from harness_replay.operations import export_session, import_session
from tests.integrations.shops import approve_all, next_gate, prompts, told

streams = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


def outline(messages):
    return [
        (message.role, getattr(block, "name", None) or block.text)
        for message in messages
        for block in message.blocks
    ]


async def statuses(session):
    return [turn.status for turn in (await session.transcript()).turns]


async def calls(session):
    return [(c.name, c.status) for t in (await session.transcript()).turns for c in t.tool_calls]


async def cancelled(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@streams
async def test_an_approval_pauses_the_turn_and_resumes_it(shop, session, stream):
    assert await shop.run(session, "refund:7", stream=stream) is None
    (gate,) = session.open_gates
    assert (gate.title, gate.body, gate.tool_call_id) == ("Run refund?", '{"order": 7}', "call_0")
    assert (await statuses(session), shop.ran) == (["paused"], [])

    await session.answer(gate.id, "approve")
    assert await shop.run(session, stream=stream) == "All done. "
    assert (await statuses(session), shop.ran) == (["done"], ["refund:7"])
    assert await calls(session) == [("refund", "done")]
    assert outline((await session.transcript()).turns[0].messages) == [
        ("user", "refund:7"),
        ("assistant", "Let me check. "),
        ("assistant", "refund"),
        ("tool", "refund 7 ok"),
        ("assistant", "All done. "),
    ]

    await shop.run(session, "thanks", stream=stream)
    assert shop.requests[-1] == [
        ("user", "refund:7"),
        ("text", "Let me check. "),
        ("call", "refund"),
        ("result", "refund 7 ok"),
        ("text", "All done. "),
        ("user", "thanks"),
    ]


async def test_tokens_come_before_their_step_and_the_call_before_its_tool(shop, session):
    live = session.subscribe()
    await shop.run(session, "lookup:7")
    await session.aclose()
    seen = [e.text if isinstance(e, hr.TokenDelta) else e.type async for e, _ in live]
    assert seen == [
        *("TurnStarted", "Let ", "me ", "check. ", "StepDone", "ToolStarted", "ToolFinished"),
        *("StepDone", "All ", "done. ", "StepDone", "TurnDone"),
    ]


async def test_public_events_hold_no_instructions_or_provider_ids(shop, harness, session):
    await shop.run(session, "refund:7")
    public = msgspec.json.encode([event async for event, _ in harness.history("chat")])
    assert b"Let me check" in public
    assert b"SECRET" not in public and b"PROVIDER" not in public and b".v1" not in public


@streams
async def test_wait_keeps_the_run_going_until_the_answer(shop, harness, session, stream):
    live = session.subscribe()
    run = asyncio.create_task(shop.run(session, "refund:7", wait=True, stream=stream))
    await harness.answer("chat", (await next_gate(live)).id, "approve")
    assert await run == "All done. "
    assert (await statuses(session), shop.ran) == (["done"], ["refund:7"])


@streams
async def test_parallel_calls_each_get_their_own_answer(shop, session, stream):
    await shop.run(session, "refund:1 lookup:2 refund:3", stream=stream)
    first, second = session.open_gates
    await session.answer(second.id, "deny", text="too old")
    assert await shop.run(session, stream=stream) is None  # One gate is still open.
    assert (await statuses(session), shop.ran) == (["paused"], ["lookup:2"])

    await session.answer(first.id, "approve")
    assert await shop.run(session, stream=stream) == "All done. "
    assert shop.ran == ["lookup:2", "refund:1"]
    assert sorted(told(shop)) == [
        "Not run: the call was denied. Reason: too old",
        "lookup 2 ok",
        "refund 1 ok",
    ]
    assert await calls(session) == [("refund", "done"), ("lookup", "done"), ("refund", "failed")]
    assert len((await session.transcript()).turns[0].messages) == 6


async def test_an_approval_covers_one_call_though_the_next_is_the_same(shop, session):
    shop.repeats_ids = True
    for prompt, approvals in [("refund:7 / refund:7", 2), ("refund:7", 1), ("refund:8", 1)]:
        result = await shop.run(session, prompt)
        for _ in range(approvals):
            before = len(shop.ran)
            assert result is None and len(session.open_gates) == 1
            await approve_all(session)
            result = await shop.run(session)
            assert len(shop.ran) == before + 1
        assert result == "All done. "
    assert shop.ran == ["refund:7", "refund:7", "refund:7", "refund:8"]
    assert await calls(session) == [("refund", "done")] * 4


async def test_a_gate_that_expires_refuses_the_call(shop, session):
    await shop.run(session, "refund:7", wait=True, deadline=timedelta(milliseconds=20))
    assert (shop.ran, told(shop)) == ([], ["Not run: nobody approved the call (expired)."])


async def test_a_prompt_while_paused_is_refused_unless_it_abandons(shop, session):
    await shop.run(session, "refund:7 lookup:8")
    with pytest.raises(hr.TurnPausedError):
        await shop.run(session, "hello")
    assert await shop.run(session, "hello", abandon=True) == "Hello there. "
    assert sorted(text[:8] for text in told(shop)) == ["Not run:", "lookup 8"]
    assert (await statuses(session), shop.ran) == (["interrupted", "done"], ["lookup:8"])


async def test_no_prompt_and_nothing_paused_is_refused(shop, session):
    await shop.run(session, "hello")
    with pytest.raises(hr.NothingToResumeError):
        await shop.run(session)
    assert await statuses(session) == ["done"]


@streams
async def test_a_failing_tool_is_never_reported_as_a_success(shop, framework, session, stream):
    async def fail():
        raise RuntimeError("SECRET outage")

    shop.hooks["lookup"] = fail
    if framework == "pydantic_ai":  # It ends the run; the OpenAI SDK tells the model.
        with pytest.raises(RuntimeError):
            await shop.run(session, "lookup:7", stream=stream)
        assert await statuses(session) == ["failed"]
    else:
        await shop.run(session, "lookup:7", stream=stream)
    assert await calls(session) == [("lookup", "failed")]
    await shop.run(session, "hello", stream=stream)
    assert told(shop) in (
        ["The tool ran and failed."],
        ["An error occurred while running the tool."],
    )


@streams
async def test_a_failing_model_keeps_the_prompt_if_it_had_begun_to_reply(shop, session, stream):
    async def fail():
        del shop.hooks["text"]
        raise ConnectionError

    shop.hooks["text"] = fail
    with pytest.raises(ConnectionError):
        await shop.run(session, "first", stream=stream)
    await shop.run(session, "second", stream=stream)
    sent = ["first"] * stream + ["second"]
    assert (await statuses(session), prompts(shop)) == (["failed", "done"], sent)


@streams
@pytest.mark.parametrize("point", ["text", "lookup"])
@pytest.mark.parametrize("how", ["cancel", "interrupt"])
async def test_a_stopped_run_ends_its_turn_and_the_next_goes_on(
    shop, harness, session, stream, point, how
):
    reached = shop.stall(point)
    before = asyncio.all_tasks()

    async def run():
        try:
            await shop.run(session, "lookup:7", stream=stream)
        except hr.TurnInterruptedError:
            return asyncio.current_task().cancelling()

    task = asyncio.create_task(run())
    await reached.wait()
    if how == "cancel":
        await cancelled(task)
    else:
        await harness.interrupt("chat")
        assert await task == 0
    assert await statuses(session) == ["interrupted"]
    assert await calls(session) == [("lookup", "unknown")] * (point == "lookup")

    assert await shop.run(session, "hello", stream=stream) == "Hello there. "
    assert prompts(shop) == ["lookup:7", "hello"]
    assert [text[:15] for text in told(shop)] == ["Outcome unknown"] * (point == "lookup")
    await session.aclose()
    if left := asyncio.all_tasks() - before:
        assert not (await asyncio.wait(left, timeout=30))[1]


async def test_an_interrupt_ends_a_run_that_waits_at_a_gate(shop, harness, session):
    live = session.subscribe()
    run = asyncio.create_task(shop.run(session, "refund:7", wait=True))
    await next_gate(live)
    await harness.interrupt("chat")
    with pytest.raises(hr.TurnInterruptedError):
        await run
    await shop.run(session, "hello")
    assert (shop.ran, session.open_gates, told(shop)[0][:8]) == ([], [], "Not run:")


async def test_a_run_cancelled_at_a_gate_resumes_without_repeating_a_tool(shop, session):
    live = session.subscribe()
    run = asyncio.create_task(shop.run(session, "lookup:6 refund:7", wait=True))
    await next_gate(live)
    await cancelled(run)
    await approve_all(session)
    assert await shop.run(session) == "All done. "
    assert (shop.ran, sorted(told(shop))) == (
        ["lookup:6", "refund:7"],
        ["lookup 6 ok", "refund 7 ok"],
    )


@streams
@pytest.mark.parametrize("settled", [False, True])
async def test_a_tool_cut_off_after_approval_is_unknown_until_settled(
    shop, session, stream, settled
):
    await shop.run(session, "refund:7", stream=stream)
    await approve_all(session)
    reached = shop.stall("refund")
    run = asyncio.create_task(shop.run(session, stream=stream))
    await reached.wait()
    await cancelled(run)
    (turn,) = (await session.transcript()).turns
    assert (turn.status, turn.tool_calls[0].status) == ("paused", "unknown")
    if settled:
        await session.settle(turn.id, turn.tool_calls[0].key, result="the bank says yes")

    assert await shop.run(session, stream=stream) == "All done. "
    assert shop.ran == ["refund:7"]
    assert told(shop)[0].startswith("the bank says yes" if settled else "Outcome unknown")
    (call,) = (await session.transcript()).turns[0].tool_calls
    assert (call.status, call.result.is_error) == (
        ("done", False) if settled else ("unknown", True)
    )


async def test_an_outcome_settled_after_its_turn_ended_reaches_the_model(shop, session):
    reached = shop.stall("lookup")
    run = asyncio.create_task(shop.run(session, "lookup:7"))
    await reached.wait()
    await cancelled(run)
    (turn,) = (await session.transcript()).turns
    await session.settle(turn.id, turn.tool_calls[0].key, result="found by hand")
    await shop.run(session, "well?")
    assert told(shop) == ["found by hand"]


async def test_a_later_tool_of_an_approved_turn_is_not_repeated_either(shop, session):
    await shop.run(session, "refund:7 / lookup:8")
    await approve_all(session)
    reached = shop.stall("lookup")
    run = asyncio.create_task(shop.run(session))
    await reached.wait()
    await cancelled(run)
    assert await shop.run(session) == "All done. "
    assert shop.ran == ["refund:7", "lookup:8"]
    assert [text[:11] for text in told(shop)] == ["refund 7 ok", "Outcome unk"]


@streams
async def test_one_function_serves_new_and_resumed_turns(shop, session, stream):
    async def agent(turn):
        return await shop.run(turn, turn.prompt, stream=stream)

    async with session.turn("refund:7") as turn:
        assert await agent(turn) is None
    await approve_all(session)
    async with session.resume() as turn:
        assert await agent(turn) == "All done. "
        with pytest.raises(hr.TurnStateError, match="one run"):
            await shop.run(turn, "another")
    async with session.turn("thanks") as turn:
        await shop.run(turn, stream=stream)  # With no prompt, the turn's own.
        with pytest.raises(hr.TurnStateError, match="one run"):
            await shop.run(turn, "another")
    assert (prompts(shop), await statuses(session)) == (["refund:7", "thanks"], ["done", "done"])
    users = [m.text for m in (await session.transcript()).messages() if m.role == "user"]
    assert users == ["refund:7", "thanks"]


async def test_a_run_that_failed_can_be_tried_again_in_its_turn(shop, session):
    async def fail():
        del shop.hooks["after tools"]
        raise ConnectionError

    shop.hooks["after tools"] = fail
    async with session.turn("lookup:7") as turn:
        with pytest.raises(ConnectionError):
            await shop.run(turn, "lookup:7")
        assert await shop.run(turn, "lookup:7") == "All done. "
    assert (shop.ran, prompts(shop)) == (["lookup:7"], ["lookup:7"])


async def test_a_stored_final_answer_is_given_again_with_no_request(shop, session):
    await shop.run(session, "refund:7")
    await approve_all(session)
    with pytest.raises(asyncio.CancelledError):
        async with session.resume() as turn:
            await shop.run(turn)
            raise asyncio.CancelledError
    requests, messages = len(shop.requests), (await session.transcript()).messages()
    assert await shop.run(session) == "All done. "
    assert (len(shop.requests), await statuses(session)) == (requests, ["done"])
    assert (await session.transcript()).messages() == messages


async def test_the_prompt_of_a_turn_that_died_before_its_run_reaches_the_model(shop, session):
    with pytest.raises(asyncio.CancelledError):
        async with session.turn("first"):
            raise asyncio.CancelledError
    await shop.run(session, "second")
    await shop.run(session, "third")
    assert prompts(shop) == ["first", "second", "third"]


async def test_a_retry_does_not_repeat_an_approved_call(shop, session):
    async def fail():
        del shop.hooks["after tools"]
        raise ConnectionError

    shop.hooks["after tools"] = fail
    await shop.run(session, "refund:7")
    await approve_all(session)
    with pytest.raises(ConnectionError):
        await shop.run(session)
    failed = (await session.transcript()).turns[0]
    async with session.turn("refund:7", retry_of=failed.id) as turn:
        assert await shop.run(turn) == "All done. "
    assert (shop.ran, told(shop)) == (["refund:7"], ["refund 7 ok"])


async def test_a_sub_agent_has_a_history_of_its_own(shop, session):
    await shop.run(session, "outer")
    async with session.turn("delegate") as turn, turn.subagent("clerk", "inner") as inner:
        await shop.run(inner)
    assert prompts(shop) == ["inner"]
    await shop.run(session, "again")
    assert prompts(shop) == ["outer", "again"]


async def test_turns_that_are_taken_back_leave_the_models_history(shop, session):
    async def replace(first, prompt):
        turns = (await session.transcript()).turns[first:]
        taken = hr.MessagesRetracted(event_ids=[e.event_id for t in turns for e in t.events])
        async with session.turn(prompt, abandon=True, events=[taken]) as turn:
            await shop.run(turn)

    for prompt in ("lookup:1", "two", "refund:3"):
        await shop.run(session, prompt)
    await replace(1, "edited")
    await replace(3, "edited again")
    await shop.run(session, "next")
    assert (prompts(shop), told(shop)) == (["lookup:1", "edited again", "next"], ["lookup 1 ok"])
    await replace(0, "afresh")
    assert shop.requests[-1] == [("user", "afresh")]


async def test_text_of_another_class_is_text(shop, session):
    class Markup(str):
        pass

    async def tool(name, order):
        return Markup("marked")

    shop.tool = tool
    await shop.run(session, Markup("lookup:7"))
    assert (told(shop), await calls(session)) == (["marked"], [("lookup", "done")])


async def test_any_text_is_kept(shop, session):
    await shop.run(session, "nul \0 line \u2028 half \ud800 },")
    await shop.run(session, "hello")
    assert prompts(shop)[0] in [f"nul \0 line \u2028 half {c} }}," for c in "\ud800\ufffd"]


@pytest.mark.parametrize("repeats_ids", [False, True])
async def test_storage_grows_in_line_with_the_conversation(shop, session, target, repeats_ids):
    shop.repeats_ids = repeats_ids
    sizes = [0]
    for order in range(24):
        await shop.run(session, f"refund:{order} " + f"word{order:02} " * 300)
        await approve_all(session)
        await shop.run(session)
        sizes.append(sum(file.stat().st_size for file in Path(target).rglob("*.jsonl")))
    early, late = sizes[5] - sizes[1], sizes[24] - sizes[20]
    assert len(shop.ran) == 24
    assert 4 * 2100 < late < early * 1.03
    assert late < 4 * 25_000


async def test_a_note_from_a_later_version_is_refused(shop, framework, session):
    seq = await session.publish(hr.InternalNote(loop_id="main", topic=f"{framework}.v2.history"))
    with pytest.raises(hr.ReplayDecodeError, match="upgrade") as raised:
        await shop.run(session, "hello")
    assert (raised.value.seq, shop.requests) == (seq, [])


@pytest.mark.parametrize("data", ["gone", {"key": "k"}])
async def test_a_redacted_outcome_is_a_typed_error(shop, harness, connect, tmp_path, data):
    async with harness.session("chat") as session:
        live = session.subscribe()
        run = asyncio.create_task(shop.run(session, "lookup:6 refund:7", wait=True))
        async for event, _ in live:
            if isinstance(event, hr.ToolFinished):
                break
        await cancelled(run)
    await export_session(harness, "chat", path := tmp_path / "chat.jsonl")
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    for body in (line.get("body", {}) for line in lines):
        if body.get("topic") == "tool.outcome":
            body["data"] = data
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    await import_session(other := await connect("memory:"), path)
    async with other.session("chat") as session:
        with pytest.raises(hr.ReplayDecodeError):
            await shop.run(session, "hello", abandon=True)


async def test_damage_raises_before_the_model_is_asked(shop, connect, target):
    async with (await connect(target)).session("chat") as session:
        await shop.run(session, "first")
    (journal,) = Path(target).rglob("*.jsonl")
    journal.write_bytes(journal.read_bytes().replace(b"first", b"f1rst"))
    with pytest.raises(hr.ReplayReadError):
        async with (await connect(target)).session("chat") as session:
            await shop.run(session, "second")
    assert len(shop.requests) == 1


async def test_something_that_is_no_session_is_refused(shop, harness):
    with pytest.raises(TypeError, match=r"harness\.session"):
        await shop.run(harness.session("chat"), "hello")


async def test_a_deadline_in_seconds_is_refused_before_the_turn_starts(shop, session):
    with pytest.raises(TypeError, match="timedelta"):
        await shop.run(session, "refund:7", deadline=30)
    assert await statuses(session) == []


def test_no_framework_is_loaded_and_a_missing_one_is_named():
    program = """
import sys, importlib, harness_replay as hr, harness_replay.integrations
assert not {"pydantic_ai", "agents", "langgraph", "pydantic"} & sys.modules.keys()
sys.modules["pydantic_ai"] = sys.modules["agents"] = None
for name in ("pydantic_ai", "openai_agents"):
    try:
        importlib.import_module("harness_replay.integrations." + name)
    except hr.MissingExtraError as error:
        print(error)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert "harness-replay[pydantic-ai]" in done.stdout
    assert "harness-replay[openai-agents]" in done.stdout
