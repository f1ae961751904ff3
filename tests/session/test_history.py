"""What a model is sent."""

import asyncio
import contextlib
import random
from datetime import timedelta

import pytest

import harness_replay as hr
from harness_replay.events.history import HistoryKind, ModelHistory
from tests.support.events import collect, history

user, assistant, result = hr.Message.user, hr.Message.assistant, hr.Message.tool_result


def calls(*ids):
    return hr.Message("assistant", [hr.ToolCallBlock(id_, "tool", {}) for id_ in ids])


def words(messages):
    return [
        block.text if hasattr(block, "text") else "call"
        for message in messages
        for block in message.blocks
    ]


async def sent(session, **options):
    async with session.turn("next") as turn:
        return (await turn.history(**options))[:-1]


async def exchange(session, prompt, *steps, fails=False, **options):
    with contextlib.suppress(ConnectionError):
        async with session.turn(prompt, **options) as turn:
            for step in steps:
                await turn.step(step)
            if fails:
                raise ConnectionError
    return turn


@pytest.fixture
async def session(connect):
    return await (await connect("memory:")).session("chat")


@pytest.mark.parametrize("call_id", ["", "call_0"])
async def test_calls_with_one_id_each_get_their_own_result(session, call_id):
    both = [result(call_id, "first"), result(call_id, "second")]
    await exchange(session, "a", calls(call_id, call_id), *both, calls(call_id), both[0])
    assert words(await sent(session)) == ["a", "call", "call", "first", "second", "call", "first"]


async def test_a_call_with_no_result_says_what_is_known(session):
    async def broken():
        raise ValueError("secret")

    async def cut_off():
        raise asyncio.CancelledError

    async with session.turn("a") as turn:
        await turn.step(calls("denied", "rejected", "expired", "unstarted", "failed", "unknown"))
        for call_id, action in (("denied", "deny"), ("rejected", "reject")):
            gate = await turn.open_gate(
                call_id, "Go?", tool_call_id=call_id, actions=["approve", action]
            )
            await session.answer(gate.id, action)
        await turn.ask("expired", "Go?", tool_call_id="expired", deadline=timedelta(0))
        for call_id, tool in (("failed", broken), ("unknown", cut_off)):
            with contextlib.suppress(ValueError, asyncio.CancelledError):
                await turn.once(call_id, tool, tool_call_id=call_id)
    told = words(await sent(session))[7:]
    known = ["denied", "denied", "expired", "never started", "failed", "unknown"]
    assert [word in text for word, text in zip(known, told, strict=True)] == [True] * 6
    assert ["unknown" in text for text in told] == [False] * 5 + [True]
    assert "secret" not in "".join(told)


async def test_a_turn_that_failed_before_a_reply_is_left_out_for_the_model_only(session):
    await exchange(session, "refused", fails=True)
    await exchange(session, "half done", calls("c"), result("c", "paid"), fails=True)
    assert words(await sent(session)) == ["half done", "call", "paid"]
    assert "refused" in words((await session.transcript()).messages())


@pytest.mark.parametrize("prompt", [None, "a"])
async def test_a_retry_has_its_prompt_once_and_then_the_earlier_steps(session, prompt):
    first = await exchange(session, "a", "one", fails=True)
    second = await exchange(session, prompt, "two", fails=True, retry_of=first.id)
    await exchange(session, "between", "reply")
    async with session.turn(prompt, retry_of=second.id) as turn:
        assert words(await turn.history()) == ["between", "reply", "a", "one", "two"]


async def test_no_reply_is_empty_or_only_thinking(session):
    thinking = hr.ThinkingBlock("hm", "signature")
    empty = [hr.Message("assistant", blocks) for blocks in ([], [hr.TextBlock(" ")], [thinking])]
    await exchange(session, "a", *empty, hr.Message("assistant", [thinking, hr.TextBlock("ok")]))
    with pytest.raises(ConnectionError):
        async with session.turn("b") as turn:
            turn.delta("cut", channel="thinking")
            turn.delta("said")
            raise ConnectionError
    assert words(await sent(session)) == ["a", "hm", "ok", "b", "said"]


async def test_a_compaction_is_for_the_model_and_its_key_counts_once(session):
    await exchange(session, "a", "one")
    async with session.turn("b") as turn:
        await turn.compact("summary", [user("summary and b")])
        await turn.step("two")
        await turn.compact("summary", [user("another")])
    assert words(await sent(session)) == ["summary and b", "two"]
    assert words((await session.transcript()).messages()) == ["a", "one", "b", "two", "next"]


async def test_a_retraction_also_takes_back_a_summary_that_may_repeat_it(session):
    await exchange(session, "secret", "one")
    async with session.turn("b") as turn:
        await turn.compact("summary", [user("the secret, and b")])
        await turn.step("two")
    prompt = (await session.transcript()).turns[0].events[0]
    await session.publish(hr.MessagesRetracted(event_ids=[prompt.event_id]))
    assert words(await sent(session)) == ["one", "b", "two"]


async def test_what_the_caller_does_to_a_history_does_not_change_the_next(session):
    async with session.turn("a") as turn:
        await turn.step(calls("c"))
        messages = await turn.history()
        messages[1].blocks[0].arguments["mine"] = True
        messages[0].blocks.clear()
        assert (await turn.history())[:2] == [user("a"), calls("c")]


async def random_turn(session, chance, number, failed):
    retry_of = failed.pop() if failed and chance.random() < 0.5 else None
    with contextlib.suppress(ConnectionError):
        async with session.turn(None if retry_of else f"ask {number}", retry_of=retry_of) as turn:
            for step in range(chance.randrange(4)):
                ids = chance.choices(["", "a", "b"], k=chance.randrange(3))
                await turn.step(calls(*ids) if ids else f"say {number}.{step}")
                for call_id in ids[: chance.randrange(3)]:
                    await turn.step(result(call_id, f"got {number}.{step}"))
                if chance.random() < 0.1:
                    await turn.compact(f"{number}.{step}", [user(f"summary {number}")])
            if chance.random() < 0.25:
                failed.append(turn.id)
                raise ConnectionError


@pytest.mark.parametrize("seed", range(25))
async def test_reading_backwards_gives_what_a_fold_of_everything_gives(connect, seed):
    harness, chance, failed = await connect("memory:"), random.Random(seed), []
    session = await harness.session("chat")
    for number in range(20):
        await random_turn(session, chance, number, failed)
        said = [
            e for e, _ in await history(harness) if isinstance(e, (hr.StepDone, hr.TurnStarted))
        ]
        if chance.random() < 0.15:
            await session.publish(hr.MessagesRetracted(event_ids=[chance.choice(said).event_id]))
        if chance.random() < 0.5:
            await session.aclose()
            session = await harness.session("chat")
        async with session.turn(f"look {number}") as turn:
            kind = HistoryKind("main")
            events = await collect(await harness.store.open_internal_event_replayer("chat").open())
            needed = [
                d
                for d in events
                if kind.needs(d[0].type, d[0].loop_id, getattr(d[0], "topic", None))
            ]
            for limit in (None, 1, 4, 9):
                messages = await turn.history(limit=limit)
                assert messages == ModelHistory(kind, needed).messages(limit), (number, limit)
                asked = sum(type(b) is hr.ToolCallBlock for m in messages for b in m.blocks)
                assert asked == sum(message.role == "tool" for message in messages)


async def test_a_window_begins_with_a_prompt_even_in_a_long_turn(session):
    async with session.turn("a") as turn:
        for number in range(30):
            await turn.step([calls("c", "d"), result("c", f"{number}"), result("d", "-")])
        assert words(await turn.history(limit=2)) == ["a", "call", "call", "29", "-"]


@pytest.mark.parametrize("shortened_by", ["limit", "compaction"])
async def test_a_short_history_does_not_read_the_old_turns(tmp_path, connect, shortened_by):
    harness = await connect(tmp_path)
    async with harness.session("chat") as session:
        await exchange(session, "the oldest prompt", "x" * 100_000)
        for number in range(400):
            await exchange(session, f"ask {number}", "y" * 1000)
        if shortened_by == "compaction":
            async with session.turn("summarise") as turn:
                await turn.compact("summary", [user("summary")])
    journal = tmp_path / "sessions" / "chat.jsonl"
    with journal.open("r+b") as file:
        file.seek(journal.read_bytes().index(b"the oldest prompt"))
        file.write(b"damage")
    async with harness.session("chat") as session:
        messages = await sent(session, limit=5 if shortened_by == "limit" else None)
    assert words(messages)[0] == ("ask 398" if shortened_by == "limit" else "summary")
    with pytest.raises(hr.HarnessError):
        await history(harness)


async def test_a_history_fetches_no_blob_that_it_does_not_need(tmp_path, connect):
    harness = await connect(tmp_path, offload_bytes=2000)
    async with harness.session("chat") as session, session.turn("a") as turn:
        await turn.once("read", lambda: "tool output " * 1000)
        await turn.step("long reply " * 1000)
    for blob in (tmp_path / "blobs" / "chat").iterdir():
        if b"tool output" in blob.read_bytes():
            blob.unlink()
    async with harness.session("chat") as session:
        assert words(await sent(session)) == ["a", "long reply " * 1000]
    with pytest.raises(hr.BlobUnavailableError):
        await history(harness)
