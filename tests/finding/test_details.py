import asyncio

import pytest

import harness_replay as hr
from harness_replay.events.details import DetailsChange
from harness_replay.operations import delete_session
from tests.support.events import collect


async def details(harness, session_id="chat"):
    info = await harness.session_info(session_id)
    return info.title, info.owner, info.metadata


async def test_an_update_changes_only_what_it_names(harness):
    await harness.update_session("chat", title="Refund", owner="ada", metadata={"a": 1, "b": [2]})
    await harness.update_session("chat", metadata={"a": None, "c": "3"})
    assert await details(harness) == ("Refund", "ada", {"b": [2], "c": "3"})
    await harness.update_session("chat", title=None)
    assert await details(harness) == (None, "ada", {"b": [2], "c": "3"})
    tip = await harness.store.tip("chat")
    await harness.update_session("chat", owner="ada")
    assert await harness.store.tip("chat") == tip
    assert await collect(harness.history("chat")) == []


async def test_a_session_start_and_a_fork_set_details_too(harness, session):
    await session.publish(hr.SessionStarted(title="First", metadata={"a": 1}))
    await session.publish(hr.SessionStarted(title="Private", visibility="internal"))
    await session.publish(hr.InternalNote(topic="session.details", data={"title": 7}))
    await session.publish(DetailsChange(forked_from=("other", 4)).note("fork"))
    await harness.update_session("chat", metadata={"b": 2})
    assert await details(harness) == ("First", None, {"a": 1, "b": 2})
    assert (await harness.session_info("chat")).forked_from == ("other", 4)


async def test_updates_reach_a_writer_in_another_harness(shared_target, connect):
    writer, other = await connect(shared_target), await connect(shared_target)
    async with writer.session("chat") as session, session.turn("hi"):
        await asyncio.gather(*(other.update_session("chat", metadata={k: 1}) for k in "abc"))
        assert await details(other) == (None, None, {"a": 1, "b": 1, "c": 1})
        assert (await other.session_info("chat")).state == "running"


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"title": 7}, TypeError),
        ({"title": "x" * 1001}, ValueError),
        ({"owner": ""}, ValueError),
        ({"metadata": [1]}, TypeError),
        ({"metadata": {1: 1}}, TypeError),
        ({"metadata": {"a": object()}}, hr.InvalidEventError),
        ({"metadata": {"a": "x" * 20_000}}, hr.InvalidEventError),
    ],
)
async def test_a_bad_update_stores_nothing(connect, change, error):
    harness = await connect("memory:")
    with pytest.raises(error):
        await harness.update_session("chat", **change)
    assert await harness.sessions() == []


async def test_a_deleted_session_takes_no_update(harness):
    await harness.update_session("chat", title="x")
    await delete_session(harness, "chat")
    with pytest.raises(hr.SessionDeletedError):
        await harness.update_session("chat", title="y")


async def test_usage_and_the_last_turn_count_sub_agents_and_failures_rightly(harness, session):
    async def model(request):
        usage = hr.Usage(input_tokens=10, output_tokens=1)
        return hr.ModelReply(hr.Message.assistant("ok"), "m", usage)

    async def last_turn():
        return (await harness.session_info("chat")).last_turn

    assert await last_turn() is None
    with pytest.raises(ZeroDivisionError):
        async with session.turn("hi") as turn:
            await turn.model("a", model, {})
            async with turn.subagent("helper", "go") as helper:
                await helper.model("b", model, {})
            assert await last_turn() == "running"
            queued = await harness.send("chat", "next")
            assert await last_turn() == "queued"
            await harness.interrupt("chat", queued)
            raise ZeroDivisionError
    info = await harness.session_info("chat")
    assert (info.last_turn, info.usage) == ("failed", hr.Usage(input_tokens=20, output_tokens=2))
