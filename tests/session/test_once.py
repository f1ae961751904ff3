import asyncio
from dataclasses import dataclass

import pytest

import harness_replay as hr
from tests.support.events import history


@dataclass
class Receipt:
    order: int


@pytest.fixture
def calls():
    return []


@pytest.fixture
def refund(calls):
    async def refund(order, *, fail=False, hang=False):
        calls.append(order)
        if fail:
            raise RuntimeError("declined")
        if hang:
            asyncio.current_task().cancel()
            await asyncio.Event().wait()
        return Receipt(order)

    return refund


async def test_the_result_is_the_decoded_copy_and_stays_private(harness, session, refund, calls):
    async with session.turn("hi") as turn:
        assert await turn.once("k", refund, 918273645) == {"order": 918273645}
        assert await turn.once("k", refund, 918273645, type=Receipt) == Receipt(918273645)
        with pytest.raises(hr.IdempotencyCollisionError):
            await turn.once("k", refund, 8)
    assert calls == [918273645]
    assert "918273645" not in repr(await history(harness))


async def test_concurrent_calls_share_one_run(session, refund, calls):
    async with session.turn("hi") as turn:
        results = await asyncio.gather(*(turn.once("k", refund, 7) for _ in range(5)))
    assert (calls, results) == ([7], [{"order": 7}] * 5)


async def test_the_start_is_durable_before_the_call(harness, session):
    async def look():
        return (await history(harness))[-1].event.type

    async with session.turn("hi") as turn:
        assert await turn.once("k", look) == "ToolStarted"


async def test_an_exception_is_an_outcome(session, refund, calls):
    async with session.turn("hi") as turn:
        with pytest.raises(RuntimeError):
            await turn.once("k", refund, 7, fail=True)
        with pytest.raises(hr.ToolFailedError, match="declined"):
            await turn.once("k", refund, 7, fail=True)
    assert calls == [7]


async def test_a_cancellation_is_none_until_it_is_settled(session, refund, calls):
    async with session.turn("hi", turn_id="t") as turn:
        await asyncio.wait([asyncio.create_task(turn.once("k", refund, 7, hang=True))])
    async with session.turn("hi", retry_of="t") as turn:
        with pytest.raises(hr.OutcomeUnknownError):
            await turn.once("k", refund, 7, hang=True)
        assert (await session.transcript()).turns[0].tool_calls[0].status == "unknown"
        for _ in range(2):
            await session.settle("t", "k", result=Receipt(7))
        with pytest.raises(hr.IdempotencyCollisionError):
            await session.settle("t", "k", error="no")
        with pytest.raises(hr.TurnStateError):
            await session.settle("t", "never started")
        assert await turn.once("k", refund, 7, hang=True) == {"order": 7}
    assert calls == [7]
    assert (await session.transcript()).turns[0].tool_calls[0].status == "done"


async def test_arguments_that_cannot_be_stored_stop_the_call(session, refund, calls):
    async with session.turn("hi") as turn:
        with pytest.raises(hr.InvalidEventError):
            await turn.once("k", refund, object())
    assert calls == []


async def test_a_result_that_cannot_be_stored_is_not_fetched_again(session, calls):
    async def odd():
        calls.append(1)
        return object()

    async with session.turn("hi") as turn:
        with pytest.raises(hr.InvalidEventError):
            await turn.once("k", odd)
        with pytest.raises(hr.ResultNotStoredError):
            await turn.once("k", odd)
    assert calls == [1]


async def test_a_plain_function_is_not_taken_for_failed(session):
    async with session.turn("hi") as turn:
        assert [await turn.once("k", abs, -7) for _ in range(2)] == [7, 7]
