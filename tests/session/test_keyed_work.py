"""`model` and `repeatable`, what a resumed turn remembers, and the results that tools may give."""

import asyncio
import contextlib
import dataclasses
import datetime
import enum
import pathlib
import tracemalloc

import pydantic
import pytest

import harness_replay as hr
from tests.support.events import history, until


def call(call_id):
    return hr.Message("assistant", [hr.ToolCallBlock(call_id, "refund", {})])


async def shown(session):
    return [message.text for message in (await session.transcript()).messages()]


async def pause(turn):
    await turn.open_gate("pause", "Go on?")


async def resume(session):
    for gate in session.open_gates:
        await session.answer(gate.id, "approve")
    return session.resume()


async def test_a_stored_reply_is_given_again_whatever_the_request(session):
    requests = []

    async def ask(request):
        requests.append(request)
        return hr.ModelReply(
            hr.Message.assistant(f"reply to {request}"), "m", hr.Usage(input_tokens=3)
        )

    async with session.turn("Hi") as turn:
        first = await turn.model("reply", ask, "one")
        await pause(turn)
    async with await resume(session) as turn:
        assert await turn.model("reply", ask, "two") == first
    assert (requests, await shown(session)) == (["one"], ["Hi", "reply to one"])


@pytest.mark.parametrize("end", ["raises", "is cancelled", "fails the turn"])
async def test_a_call_that_is_made_again_takes_the_earlier_text_back(harness, session, end):
    async def broken(_):
        turn.delta("The first hal")
        raise asyncio.CancelledError if end == "is cancelled" else ConnectionError("529")

    async def whole(_):
        turn.delta("The whole.")
        return hr.Message.assistant("The whole.")

    async with harness.watch("chat") as stream:
        with contextlib.suppress(ConnectionError, asyncio.CancelledError):
            async with session.turn("Hi") as turn:
                await pause(turn)
                with contextlib.suppress(*[ConnectionError] * (end == "raises")):
                    await turn.model("reply", broken, {})
                await turn.model("reply", whole, {})
        again = session.turn(retry_of=turn.id) if end == "fails the turn" else await resume(session)
        async with again as turn:
            await turn.model("reply", whole, {})
            assert [message.text for message in await turn.history()] == ["Hi", "The whole."]
        live = hr.Transcript(await until(stream, hr.TurnDone))
    assert [message.text for message in live.messages()] == await shown(session)
    assert await shown(session) == ["Hi", "The whole."]


async def test_parallel_calls_stream_into_steps_of_their_own(session):
    both = asyncio.Barrier(2)

    async def ask(word):
        turn.delta(word)
        await both.wait()
        turn.delta(word)
        await both.wait()
        raise ConnectionError

    async with session.turn("Hi") as turn:
        await asyncio.gather(*(turn.model(w, ask, w) for w in "ab"), return_exceptions=True)
    assert sorted(await shown(session)) == ["Hi", "aa", "bb"]


@pytest.mark.parametrize("reply", ["text", None, hr.Message.user("hi")])
async def test_what_is_no_reply_is_refused_and_the_key_stays_free(session, reply):
    async with session.turn("Hi") as turn:
        with pytest.raises((TypeError, ValueError)):
            await turn.model("reply", lambda _: reply, {})
        assert (await turn.model("reply", lambda _: hr.Message.assistant("ok"), {})).text == "ok"


async def test_a_failed_turns_text_is_marked_partial(harness, session):
    with pytest.raises(ConnectionError):
        async with session.turn("Hi") as turn:
            turn.delta("Half")
            raise ConnectionError
    (step,) = [event for event, _ in await history(harness) if isinstance(event, hr.StepDone)]
    assert (step.messages[0].text, step.partial) == ("Half", True)


@pytest.mark.parametrize("first", [ConnectionError, asyncio.CancelledError])
async def test_a_repeatable_tool_is_called_until_it_has_a_result(session, first):
    outcomes = [first, "12:00", "12:01"]

    async def clock():
        if (outcome := outcomes.pop(0)) is first:
            raise first
        return outcome

    async with session.turn("Time?") as turn:
        with pytest.raises(first):
            await turn.repeatable("now", clock)
        assert await turn.repeatable("now", clock) == "12:00"
        await pause(turn)
    async with await resume(session) as turn:
        assert await turn.repeatable("now", clock) == "12:00"
    assert [call.state for call in (await session.transcript()).turns[0].tool_calls] == ["done"]


async def test_text_before_a_pause_is_stored_once_however_often_the_turn_resumes(session):
    async def agent(turn, pauses):
        turn.delta("Let me check. ")
        await turn.step(key="intro")
        turn.delta("One moment.")
        for number in range(pauses):
            await turn.open_gate(f"gate-{number}", "Go on?")

    async with session.turn("Hi") as turn:
        await agent(turn, 1)
    for pauses in (2, 2):
        async with await resume(session) as turn:
            await agent(turn, pauses)
    assert await shown(session) == ["Hi", "Let me check. ", "One moment."]


async def test_a_resumed_turn_has_the_answers_of_earlier_attempts_and_finished_sub_agents(session):
    async def answered(turn, key):
        gate = await turn.open_gate(key, "Go?")
        await session.answer(gate.id, "approve", by=key)

    with pytest.raises(ConnectionError):
        async with session.turn("Hi") as first:
            await answered(first, "early")
            async with first.subagent("helper") as helper:
                await answered(helper, "inner")
            raise ConnectionError
    async with session.turn(retry_of=first.id) as turn:
        await pause(turn)
    async with await resume(session) as turn, turn.subagent("helper") as helper:
        assert (turn.answers["early"].by, helper.answers["inner"].by) == ("early", "inner")


async def test_a_loop_that_asks_the_model_anew_cannot_drop_an_approval(session):
    async with session.turn("Refund") as turn:
        await turn.step(call("first"), key="reply")
        await turn.open_gate("ask-first", "Refund?", tool_call_id="first")
    with pytest.raises(hr.ApprovalUnusedError, match=r"turn\.model"):
        async with await resume(session) as turn:
            await turn.step("I have nothing to do.", key="reply")
    (failed,) = (await session.transcript()).turns
    assert (failed.status, failed.tool_calls[0].state) == ("failed", "never_started")


async def test_code_that_reads_an_approval_may_choose_not_to_use_it(session):
    async with session.turn("Refund") as turn:
        await turn.step(call("first"), key="reply")
        await turn.open_gate("ask", "Refund?", tool_call_id="first")
    async with await resume(session) as turn:
        assert turn.answers["ask"].approved
    assert (await session.transcript()).turns[0].status == "done"


class Name(str):
    pass


class Colour(enum.Enum):
    RED = "red"


class Receipt(pydantic.BaseModel):
    total: int
    day: datetime.date


@dataclasses.dataclass
class Line:
    zebra: int
    apple: Name


@pytest.mark.parametrize(
    ("result", "stored"),
    [
        ({"z": 1, "a": {"y": 2, "b": 3}}, {"z": 1, "a": {"y": 2, "b": 3}}),
        ({"z": {3, 1, 2}, "a": (1,)}, {"z": [1, 2, 3], "a": [1]}),
        ({2: "b", "1": "a"}, {"2": "b", "1": "a"}),
        (Name("ada"), "ada"),
        ([Colour.RED, pathlib.PurePosixPath("a/b")], ["red", "a/b"]),
        (Receipt(total=4, day=datetime.date(2020, 1, 2)), {"total": 4, "day": "2020-01-02"}),
        (Line(1, Name("x")), {"zebra": 1, "apple": "x"}),
    ],
)
async def test_what_ordinary_tools_return_is_stored_in_its_own_order(connect, result, stored):
    session = await (await connect("memory:")).session("chat")
    async with session.turn("Hi") as turn:
        results = [await turn.once("k", lambda: result) for _ in range(2)]
    assert repr(results) == repr([stored] * 2)


async def test_a_result_can_come_back_as_its_own_class(session):
    receipt = Receipt(total=4, day=datetime.date(2020, 1, 2))
    async with session.turn("Hi") as turn:
        assert await turn.once("k", lambda: receipt, type=Receipt) == receipt


async def test_an_oversized_result_is_refused_unencoded_and_the_tool_counts_as_done(connect):
    session = await (await connect("memory:")).session("chat")
    terabyte = ["x" * 1_000_000] * 1_000_000
    async with session.turn("Hi") as turn:
        tracemalloc.start()
        try:
            with pytest.raises(hr.ResultNotStoredError, match="record_bytes"):
                await turn.once("k", lambda: terabyte)
            assert tracemalloc.get_traced_memory()[1] < 100_000_000
        finally:
            tracemalloc.stop()
        await session.settle(turn.id, "k", result="a lot")
        assert await turn.once("k", lambda: terabyte) == "a lot"
    assert (await session.transcript()).turns[0].tool_calls[0].state == "done"
