import asyncio

import msgspec
import pytest

import harness_replay as hr
from harness_replay.session.answering import Answer
from tests.support.events import eventually, history

ASKED = {"order": 7, "amount": 40.0, "reason": None}


def calls(*ids, name="refund"):
    return hr.Message("assistant", [hr.ToolCallBlock(id_, name, {"order": 7}) for id_ in ids])


async def open_refund(turn, key="refund", **options):
    return await turn.open_gate(
        key, "Refund?", arguments=ASKED, editable=["amount", "reason"], **options
    )


async def test_an_approver_edits_from_another_process(shared_target, connect):
    writer, approver = await connect(shared_target), await connect(shared_target)
    async with writer.session("chat") as session, session.turn("Refund") as turn:
        await turn.step(calls("c"))
        gate = await open_refund(turn, tool_call_id="c")
        assert (await approver.open_gates())[0].arguments == ASKED
        await approver.answer("chat", gate.id, "approve", arguments={"amount": 25}, text="Half.")
        answer = await turn.ask("refund", "Refund?", arguments=ASKED)
        assert answer.arguments == {"order": 7, "amount": 25, "reason": None}
        await turn.step(hr.Message.tool_result("c", "refunded"))
        told = "".join(part.text for part in (await turn.history())[-1].blocks[0].content)
    assert told.startswith("refunded") and '{"amount":25}' in told and "Half." in told
    transcript = await approver.transcript("chat")
    (call,) = transcript.turns[0].tool_calls
    assert (call.gate.arguments["amount"], call.edits) == (40.0, {"amount": 25})
    assert transcript.messages()[-1] == hr.Message.tool_result("c", "refunded")


@pytest.mark.parametrize(
    ("action", "options", "cause"),
    [
        ("approve", {"arguments": {"order": 8}}, "change 'order'"),
        ("approve", {"arguments": {"account": 1}}, "change 'account'"),
        ("approve", {"arguments": {"amount": "25"}}, "needs a number"),
        ("approve", {"arguments": {"amount": True}}, "needs a number"),
        ("approve", {"arguments": {"amount": object()}}, "cannot be stored"),
        ("approve", {"always": True}, "each time"),
        ("deny", {"arguments": {"amount": 25}}, "only with 'approve'"),
    ],
)
async def test_an_edit_that_the_gate_does_not_offer_leaves_it_open(
    harness, session, action, options, cause
):
    gate = await open_refund(session)
    with pytest.raises(hr.InvalidAnswerError, match=cause):
        await harness.answer("chat", gate.id, action, **options)
    assert await harness.open_gates() == [gate]


async def test_a_form_may_send_every_argument_back(harness, session):
    approved, denied = await open_refund(session, "a"), await open_refund(session, "d")
    form = {"order": 7, "amount": 40, "reason": "late"}
    answer = await harness.answer("chat", approved.id, "approve", arguments=form)
    assert repr(answer.arguments) == repr(ASKED | {"reason": "late"})
    assert (await harness.answer("chat", denied.id, "deny", arguments=ASKED)).arguments is None


async def test_an_edit_is_safe_to_repeat_and_another_edit_is_not_the_same_answer(harness, session):
    gate = await open_refund(session)

    def send(amount):
        return harness.answer("chat", gate.id, "approve", arguments=amount, answer_id="a")

    assert await send({"amount": 25}) == await send({"amount": 25})
    for other in ({"amount": 26}, None):
        with pytest.raises(hr.IdempotencyCollisionError):
            await send(other)


def test_a_writer_that_knows_no_edits_cannot_take_one_for_a_plain_approval():
    def tag(**options):
        answer = Answer.checked("g", "approve", None, None, None, **options)
        return msgspec.to_builtins(answer)["type"]

    assert tag() == "answer"
    assert "answer" not in (tag(arguments={"amount": 1}), tag(always=True))


async def test_an_approval_is_for_the_arguments_that_were_shown(session):
    async with session.turn("Refund") as turn:
        gate = await open_refund(turn)
        await session.answer(gate.id, "approve")
        with pytest.raises(hr.IdempotencyCollisionError):
            await turn.ask("refund", "Refund?", arguments=ASKED | {"amount": 4000})


async def test_a_deploy_may_add_arguments_to_a_waiting_question(session):
    async with session.turn("Refund") as turn:
        gate = await turn.open_gate("refund", "Refund?")
    await session.answer(gate.id, "approve")
    async with session.resume() as turn:
        assert (await turn.ask("refund", "Refund?", arguments=ASKED)).arguments == ASKED


@pytest.mark.parametrize(
    "options",
    [
        {"editable": ["amount"]},
        {"arguments": ASKED, "editable": "amount"},
        {"arguments": [1]},
        {"remember_as": "refund", "actions": ["yes"]},
    ],
)
async def test_a_gate_that_makes_no_sense_is_refused(session, options):
    with pytest.raises((TypeError, ValueError)):
        await session.open_gate("k", "Go?", **options)
    assert session.open_gates == []


async def test_always_holds_for_the_session_until_it_is_taken_back(shared_target, connect):
    harness = await connect(shared_target)
    async with harness.session("chat") as session:
        first, twin = [await open_refund(session, key, remember_as="refund") for key in "ab"]
        other = await open_refund(session, "c", remember_as="delete")
        await session.answer(first.id, "approve", by="ada", always=True, arguments={"amount": 1})
        assert session.open_gates == [other]
        last = (await history(harness))[-1].event
        assert (last.gate_id, last.arguments) == (twin.id, ASKED)
    await harness.aclose()
    harness = await connect(shared_target)
    async with harness.session("chat") as session, session.turn("Again") as turn:
        answer = await turn.ask("refund", "Refund?", arguments=ASKED, remember_as="refund")
        assert (answer.approved, answer.by, answer.arguments) == (True, "ada", ASKED)
        assert session.always_allowed == ["refund"]
        assert [await session.stop_allowing("refund") for _ in range(2)] == [True, False]
    for session_id in ("chat", "another"):
        async with harness.session(session_id) as session:
            assert await open_refund(session, "d", remember_as="refund") in session.open_gates


async def test_a_turn_that_did_not_wait_for_a_standing_approval_is_resumed_for_it(harness, session):
    gate = await open_refund(session, remember_as="refund")
    await session.answer(gate.id, "approve", always=True)
    async with session.turn("Refund") as turn:
        await open_refund(turn, remember_as="refund")
    assert [ready.turn_id for ready in await harness.resumable_turns()] == [turn.id]


async def test_the_reason_for_a_denial_reaches_the_model_once(session):
    async with session.turn("Refund") as turn:
        await turn.step(calls("a", "b", "c"))
        for call_id, result in (("a", "Denied."), ("b", "Denied: too late"), ("c", None)):
            gate = await turn.open_gate(call_id, "Refund?", tool_call_id=call_id)
            await session.answer(gate.id, "deny", text="too late")
            if result:
                await turn.step(hr.Message.tool_result(call_id, result))
        results = [message.blocks[0].content for message in (await turn.history())[2:]]
    assert ["".join(part.text for part in parts).count("too late") for parts in results] == [1] * 3


async def test_a_tool_reaches_its_turn_and_its_own_answer(session):
    async def refund():
        await asyncio.sleep(0)
        answer = hr.current_answer()
        return [hr.current_turn().id, answer and answer.by]

    async with session.turn("Refund") as turn:
        await turn.step(calls("a", "b", "c"))
        for call_id in "ab":
            gate = await turn.open_gate(call_id, "Refund?", tool_call_id=call_id)
            await session.answer(gate.id, "approve", by=call_id)
        results = await asyncio.gather(*(turn.once(id_, refund, tool_call_id=id_) for id_ in "abc"))
        assert results == [[turn.id, "a"], [turn.id, "b"], [turn.id, None]]
        async with turn.subagent("helper") as helper:
            assert hr.current_turn() is helper
        assert (hr.current_turn(), hr.current_answer()) == (turn, None)
    with pytest.raises(hr.TurnStateError):
        hr.current_turn()


class Billing:
    """A tool that runs a sub-agent, which stops at an approval instead of waiting for it."""

    def __init__(self):
        self.credits = 0

    async def credit(self):
        self.credits += 1
        return "credited"

    async def __call__(self):
        async with hr.current_turn().subagent("billing", "Credit me") as billing:
            await billing.step(calls("credit", name="credit"), key="reply")
            await billing.open_gate("credit", "Credit?", tool_call_id="credit")
            if "credit" not in billing.answers:
                return "not yet"
            return await billing.once("credit", self.credit, tool_call_id="credit")


async def test_an_approval_in_a_tools_sub_agent_pauses_the_turn_after_its_siblings(harness):
    billing, release, reached = Billing(), asyncio.Event(), []

    async def slow():
        await release.wait()
        return "mailed"

    async def agent(turn):
        async with asyncio.TaskGroup() as group:
            delegated = group.create_task(turn.repeatable("billing", billing))
            mailed = group.create_task(turn.once("mail", slow))
        reached.append((delegated.result(), mailed.result()))

    async def first():
        async with harness.session("chat") as session, session.turn("Help") as turn:
            await agent(turn)

    task = asyncio.create_task(first())

    async def sub_agent_paused():
        return any(event.type == "TurnPaused" for event, _ in await history(harness))

    await eventually(sub_agent_paused)
    assert not task.done()
    release.set()
    await task
    turn = (await harness.transcript("chat")).turns[0]
    assert (turn.status, reached) == ("paused", [])
    assert {call.key: call.state for call in turn.tool_calls} == {
        "billing": "running",
        "mail": "done",
    }
    await harness.answer("chat", (await harness.open_gates())[0].id, "approve")
    async with harness.session("chat") as session, session.resume() as turn:
        await agent(turn)
    assert (reached, billing.credits) == ([("credited", "mailed")], 1)
    assert [turn.status for turn in (await harness.transcript("chat")).turns] == ["done", "done"]


async def test_a_once_tool_cannot_get_back_to_its_sub_agent_and_says_so(session):
    billing = Billing()
    async with session.turn("Help") as turn:
        await turn.once("billing", billing)
    await session.answer(session.open_gates[0].id, "approve")
    with pytest.raises(hr.ApprovalUnusedError, match="repeatable"):
        async with session.resume() as turn:
            await turn.once("billing", billing)
    assert billing.credits == 0


async def test_another_process_takes_back_always_while_the_turn_runs(shared_target, connect):
    writer, other = await connect(shared_target), await connect(shared_target)
    async with writer.session("chat") as session, session.turn("hi") as turn:
        gate = await turn.open_gate("first", "Refund?", remember_as="refund")
        await other.answer("chat", gate.id, "approve", always=True)
        assert [await other.stop_allowing("chat", "refund") for _ in range(2)] == [True, False]
        gate = await turn.open_gate("second", "Refund?", remember_as="refund")
        assert session.open_gates == [gate]


async def test_what_code_adds_to_approved_arguments_is_no_edit(harness):
    async with harness.session("chat") as session, session.turn("hi") as turn:
        question = {"arguments": {"amount": 40}, "editable": ["amount"], "tool_call_id": "1"}
        await turn.step(hr.Message("assistant", [hr.ToolCallBlock("1", "refund", {})]))
        gate = await turn.open_gate("ask", "Refund?", **question)
        with pytest.raises(hr.InvalidAnswerError, match="finite"):
            await session.answer(gate.id, "approve", arguments={"amount": float("nan")})
        await turn.history()
        await session.answer(gate.id, "approve")
        (await turn.ask("ask", "Refund?", **question)).arguments["token"] = "secret"
        assert (await turn.ask("ask", "Refund?", **question)).arguments == {"amount": 40}
        assert "secret" not in repr(await turn.history())
