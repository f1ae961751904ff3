"""A harness keeps a thread between turns, and never past a change to the journal."""

import pytest

import harness_replay as hr
from harness_replay import operations
from harness_replay.integrations.langgraph import JournalSaver, run
from harness_replay.integrations.langgraph.thread import Thread
from tests.integrations.langgraph_shop import Model, noting, shop
from tests.support import backups

THREAD = {"configurable": {"thread_id": "chat"}}
SECRET = "hunter2222"


async def echo(messages):
    return hr.Message.assistant("ok")


def agent_of(harness, reply=echo):
    model = Model(reply=reply)
    return shop(model, noting(print), journal=False, checkpointer=JournalSaver(harness))


def prompts_in(state):
    return [message.text for message in state["messages"] if message.type == "human"]


async def in_a_turn(harness, prompt, reply=echo):
    async with harness.session("chat") as session, session.turn(prompt) as turn:
        return prompts_in(await run(agent_of(harness, reply), turn, stream=False))


async def with_the_saver(harness, prompt):
    return prompts_in(await agent_of(harness).ainvoke({"messages": prompt}, THREAD))


@pytest.fixture(params=[in_a_turn, with_the_saver])
def say(request):
    return request.param


async def test_each_note_is_read_once(tmp_path, connect, say, monkeypatch):
    seqs, read = [], Thread.read

    def counted(thread, entries):
        seqs.extend(entry.seq for entry in entries)
        return read(thread, entries)

    monkeypatch.setattr(Thread, "read", counted)
    harness = await connect(tmp_path)
    for prompt in "abc":
        prompts = await say(harness, prompt)
    assert prompts == list("abc")
    assert seqs
    assert seqs == sorted(set(seqs))


async def test_it_takes_in_what_another_harness_added(tmp_path, connect, say):
    for prompt, harness in zip("abcde", [await connect(tmp_path) for _ in "12"] * 3, strict=False):
        prompts = await say(harness, prompt)
    assert prompts == list("abcde")


async def test_a_redaction_elsewhere(shared_target, connect, say):
    harness = await connect(shared_target)
    await say(harness, SECRET)
    await say(harness, "b")
    await operations.redact_session(await connect(shared_target), "chat", SECRET)
    assert await say(harness, "c") == ["[redacted]", "b", "c"]


async def test_a_deletion_elsewhere(shared_target, connect):
    harness = await connect(shared_target)
    await with_the_saver(harness, SECRET)
    await operations.delete_session(await connect(shared_target), "chat")
    assert (await agent_of(harness).aget_state(THREAD)).values == {}


@pytest.mark.parametrize("lost", [1, 2])
@pytest.mark.parametrize("since", [0, 2])
async def test_a_restored_backup(tmp_path, connect, say, lost, since):
    """It lacks the notes that were written last, or some that were read too."""
    store = str(tmp_path / "store")
    harness, other = await connect(store), await connect(store)
    await say(harness, "a")
    await backups.back_up(store)
    for _ in range(lost):
        await say(harness, SECRET)
    await backups.restore(store)
    for _ in range(since):
        await say(other, "b")
    assert await say(harness, "c") == ["a", *"b" * since, "c"]


async def test_a_checkpoint_from_outside_in_the_middle_of_a_turn(tmp_path, connect):
    harness = await connect(tmp_path)

    async def meddle(messages):
        await agent_of(harness).aupdate_state(THREAD, {"messages": "aside"}, as_node="model")
        return await echo(messages)

    async def checkpoints(harness):
        return [saved async for saved in JournalSaver(harness).alist(THREAD)]

    await in_a_turn(harness, "a")
    await in_a_turn(harness, "b", meddle)
    assert await checkpoints(harness) == await checkpoints(await connect(tmp_path))
