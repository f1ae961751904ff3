"""`JournalSaver` as any other checkpointer."""

import asyncio
import datetime
import decimal
import math
import operator
import random
import uuid
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph
from langgraph.types import Command
from typing_extensions import TypedDict

import harness_replay as hr
from harness_replay import operations
from harness_replay.integrations.langgraph import JournalSaver, values
from tests.integrations.langgraph_shop import Model, noting, shop

THREAD = {"configurable": {"thread_id": "chat", "checkpoint_ns": ""}}


@pytest.fixture
async def harness():
    async with hr.connect("memory:") as harness:
        yield harness


def plain_shop(harness, ran=lambda name: None):
    return shop(Model(), noting(ran), journal=False, checkpointer=JournalSaver(harness))


async def test_the_base_conformance_suites_pass(shared_target):
    async with hr.connect(shared_target) as harness:

        @checkpointer_test(name="JournalSaver")
        async def saver():
            yield JournalSaver(harness)

        report = await validate(saver)
    assert [failure for result in report.results.values() for failure in result.failures] == []
    assert report.passed_all_base()


def random_value(rng, depth=0):
    scalars = [
        *(None, True, 1, 1.0, -(2**63), 2**64 - 1, math.inf, "", "é\0\n" * 20, b"\xff" * 50),
        *({"at": 0}, {"all": 1}, {"typed": ["a", "b"]}, {1: "one"}, {3, 4}, uuid.UUID(int=7)),
        *(datetime.datetime(2026, 1, 2), decimal.Decimal("1.10"), AIMessage("hi", id="m")),
    ]
    if depth > 2 or rng.random() < 0.3:
        return rng.choice(scalars)
    parts = [
        random_value(rng, depth + 1) for _ in range(rng.choice([0, 2, 90 if not depth else 3]))
    ]
    return parts if rng.random() < 0.5 else {f"k{n}": part for n, part in enumerate(parts)}


async def test_every_value_comes_back_as_the_serializer_would_give_it(harness):
    rng, serde, deep = random.Random(1), JsonPlusSerializer(), ["end"]
    for _ in range(120):
        deep = [deep]
    for value in [None, b"raw", deep, *(random_value(rng) for _ in range(40))]:
        expected = repr(serde.loads_typed(serde.dumps_typed(value)))
        checkpoint = empty_checkpoint() | {"channel_values": {"it": value}}
        await JournalSaver(harness).aput(THREAD, checkpoint, {}, {})
        stored = await JournalSaver(harness).aget(THREAD)
        assert repr(stored["channel_values"]["it"]) == expected
        assert repr(values.load(serde, values.dump(serde, value))) == expected


async def test_a_thread_grows_in_line_with_its_conversation(harness):
    agent, sizes = plain_shop(harness), []
    async with harness.session("chat"):
        for number in range(30):
            await agent.ainvoke({"messages": f"question {number} " + "word " * 100}, THREAD)
            sizes.append((await harness.session_info("chat")).size_bytes)
    assert sizes[29] - sizes[19] < 1.25 * (sizes[10] - sizes[0])


async def test_an_interrupt_is_resumed_by_another_process_and_history_can_be_forked(tmp_path):
    ran = []
    async with hr.connect(tmp_path) as harness:
        await plain_shop(harness, ran.append).ainvoke({"messages": "refund:7"}, THREAD)
    async with hr.connect(tmp_path) as harness:
        agent = plain_shop(harness, ran.append)
        await agent.ainvoke(Command(resume={"decisions": [{"type": "approve"}]}), THREAD)
        first = await agent.aget_state(THREAD)
        await agent.ainvoke({"messages": "two"}, THREAD)
        await agent.ainvoke({"messages": "other"}, first.config)
        messages = (await agent.aget_state(THREAD)).values["messages"]
    assert [m.text for m in messages if isinstance(m, HumanMessage)] == ["refund:7", "other"]
    assert ran == ["refund"]


def _extend(state, writes):
    return [*state, *(item for write in writes for item in write)]


class Log(TypedDict):
    whole: Annotated[list, operator.add]
    deltas: Annotated[list, DeltaChannel(_extend)]


async def test_delta_channels_and_threads_side_by_side(harness):
    builder = StateGraph(Log).add_node("note", lambda _: {"whole": ["b"], "deltas": ["b"]})
    graph = builder.add_edge(START, "note").compile(checkpointer=JournalSaver(harness))

    async def twice(thread_id):
        for _ in range(2):
            given = {"whole": [thread_id], "deltas": [thread_id]}
            state = await graph.ainvoke(given, {"configurable": {"thread_id": thread_id}})
        assert state["whole"] == state["deltas"] == [thread_id, "b"] * 2

    await asyncio.gather(*map(twice, range(3)))


async def test_a_deleted_thread_is_empty_and_its_id_is_retired(harness):
    agent = plain_shop(harness)
    await agent.ainvoke({"messages": "hello"}, THREAD)
    await agent.checkpointer.adelete_thread("chat")
    assert (await agent.aget_state(THREAD)).values == {}
    with pytest.raises(hr.SessionDeletedError):
        await agent.ainvoke({"messages": "again"}, THREAD)


async def test_a_redaction_reaches_checkpoints_and_the_thread_goes_on(harness):
    agent, prompt = plain_shop(harness), "my key, which you must not tell anyone, is sk-live-1234"
    await agent.ainvoke({"messages": prompt}, THREAD)
    await operations.redact_session(harness, "chat", "sk-live-1234")
    assert "sk-live" not in repr([state async for state in agent.aget_state_history(THREAD)])
    await agent.ainvoke({"messages": prompt}, THREAD)
    messages = (await agent.aget_state(THREAD)).values["messages"]
    assert [message.text == prompt for message in messages] == [False, False, True, False]


async def test_misuse_is_explained(harness):
    with pytest.raises(TypeError, match="open harness"):
        JournalSaver("./sessions")
    with pytest.raises(NotImplementedError, match="ainvoke"):
        plain_shop(harness).invoke({"messages": "hello"}, THREAD)


@pytest.mark.parametrize("is_open", [True, False])
async def test_several_savers_write_to_one_thread_at_once(tmp_path, is_open):
    async with hr.connect(tmp_path) as harness:
        if is_open:
            await harness.session("chat")
        graphs = [plain_shop(harness) for _ in range(3)]
        await asyncio.gather(*(graph.ainvoke({"messages": "hi"}, THREAD) for graph in graphs))
    async with hr.connect(tmp_path) as harness:
        assert (await plain_shop(harness).aget_state(THREAD)).values["messages"][-1].text == "Done."


async def test_a_write_that_is_cancelled_is_stored_all_the_same(harness):
    saver, checkpoint = JournalSaver(harness), empty_checkpoint()
    writing = asyncio.create_task(saver.aput(THREAD, checkpoint, {}, {}))
    await asyncio.sleep(0)
    writing.cancel()
    await asyncio.wait([writing])
    assert (await saver.aget_tuple(THREAD)).checkpoint["id"] == checkpoint["id"]
