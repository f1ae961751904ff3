"""A harness keeps histories from one lease to the next, but never past a change to the journal."""

import asyncio
import random
import sys
from datetime import UTC, datetime

import pytest

import harness_replay as hr
from harness_replay import operations
from harness_replay.session import histories
from tests.support import backups

# As long as the mark that replaces it, so that a redaction leaves the journal's size alone.
SECRET = "hunter2222"


@pytest.fixture
def reads(monkeypatch):
    """The session of each history that was read from a journal."""
    found, read = [], histories.read_model_events

    async def counted(journals, session_id, *rest):
        found.append(session_id)
        return await read(journals, session_id, *rest)

    monkeypatch.setattr(histories, "read_model_events", counted)
    return found


async def exchange(session, prompt, limit=None):
    """Gives the texts that the model was sent."""

    async def ask(request):
        return hr.Message.assistant(f"re {prompt}")

    async with session.turn(prompt) as turn:
        sent = await turn.history(limit=limit)
        await turn.model("reply", ask, {"messages": sent})
    return [message.text for message in sent]


async def say(harness, prompt, session_id="chat", limit=None):
    async with harness.session(session_id) as session:
        return await exchange(session, prompt, limit)


def said(text, **more):
    return hr.StepDone(loop_id="main", messages=[hr.Message.user(text)], **more)


async def recorded(harness):
    calls = [call async for call in harness.model_calls("chat")]
    return [[m["blocks"][0]["text"] for m in call.request["messages"]] for call in calls]


async def test_a_history_is_read_once(harness, reads):
    await say(harness, "a")
    async with harness.session("chat") as session:  # It asks for no history.
        await session.publish(said("b"))
    assert await say(harness, "c") == ["a", "re a", "b", "c"]
    assert reads == ["chat"]


async def test_it_takes_in_what_other_writers_added(shared_target, connect, reads):
    one, other = await connect(shared_target), await connect(shared_target)
    sent = [await say(harness, str(n)) for n, harness in enumerate([one, other] * 3)]
    assert sent[-1] == [*(text for n in range(5) for text in (str(n), f"re {n}")), "5"]
    assert await recorded(one) == sent
    assert len(reads) == 2


async def test_it_takes_in_commits_that_come_while_it_is_checked(harness):
    await say(harness, "a")
    async with harness.session("chat") as session, session.turn("b") as turn:
        reading, added = asyncio.create_task(turn.history()), []
        while not reading.done():
            added.append(f"step {len(added)}")
            await turn.step(hr.Message.assistant(added[-1]))
        assert [message.text for message in await turn.history()] == ["a", "re a", "b", *added]


@pytest.mark.parametrize("limit", [None, 2])
async def test_a_redaction_here(harness, limit):
    await say(harness, SECRET, limit=limit)
    await operations.redact_session(harness, "chat", SECRET)
    assert SECRET not in str(await say(harness, "b", limit=limit))


@pytest.mark.parametrize("limit", [None, 4])
async def test_a_redaction_by_another_process(shared_target, connect, limit):
    harness = await connect(shared_target)
    await say(harness, SECRET, limit=limit)
    program = (
        "import asyncio, sys, harness_replay as hr, harness_replay.operations as operations\n"
        "async def main():\n"
        "    async with hr.connect(sys.argv[1]) as harness:\n"
        "        await operations.redact_session(harness, 'chat', sys.argv[2])\n"
        "asyncio.run(main())"
    )
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-c", program, shared_target, SECRET
    )
    assert await child.wait() == 0
    assert await say(harness, "b", limit=limit) == ["[redacted]", "re [redacted]", "b"]
    assert await recorded(harness) == [["[redacted]"], ["[redacted]", "re [redacted]", "b"]]


async def test_a_deletion_elsewhere(shared_target, connect):
    harness = await connect(shared_target)
    await say(harness, SECRET)
    await operations.delete_session(await connect(shared_target), "chat")
    with pytest.raises(hr.SessionDeletedError):
        await say(harness, "b")


@pytest.mark.parametrize("way", ["import", "salvage"])
async def test_a_redacted_copy_in_its_place(shared_target, connect, tmp_path, way):
    """The copy has the same seqs and ids, and on PostgreSQL the same journal number."""
    harness, other, aside = [await connect(to) for to in (shared_target, shared_target, "memory:")]
    await say(harness, SECRET)
    await operations.copy_session(other, aside, "chat")
    await operations.redact_session(aside, "chat", SECRET)
    await operations.export_session(aside, "chat", tmp_path / "chat.jsonl")
    await operations.salvage_session(aside, "chat", "saved")
    await backups.wipe(shared_target)
    if way == "import":
        await operations.import_session(other, tmp_path / "chat.jsonl")
    else:
        await operations.salvage_session(aside, "saved", "chat", target=other)
    assert await say(harness, "b") == ["[redacted]", "re [redacted]", "b"]


@pytest.mark.parametrize("since", range(3))
async def test_a_restored_backup(shared_target, connect, since):
    """The journal may be shorter than it was, as long, or longer."""
    harness, other = await connect(shared_target), await connect(shared_target)
    await say(harness, "a")
    await backups.back_up(shared_target)
    await say(harness, SECRET)
    await backups.restore(shared_target)
    for _ in range(since):
        await say(other, "b")
    assert await say(harness, "c") == ["a", "re a", *["b", "re b"] * since, "c"]
    assert (await recorded(harness))[-1] == ["a", "re a", *["b", "re b"] * since, "c"]


async def test_a_backup_from_the_middle_of_a_lease(shared_target, connect):
    """Another writer then brings the journal to the same length, with the same last record."""
    harness, other = await connect(shared_target), await connect(shared_target)
    last = said("last", created_at=datetime.now(UTC))
    async with harness.session("chat") as session:
        await exchange(session, "a")
        await backups.back_up(shared_target)
        tip = await session.publish(said(SECRET), last)
    await backups.restore(shared_target)
    async with other.session("chat") as session:
        assert await session.publish(last) == tip
    assert await say(harness, "b") == ["a", "re a", "last", "b"]


async def test_the_least_recently_used_goes_first(connect, reads):
    harness = await connect("memory:", history_bytes=128 * 1024)
    for session_id in "abacab":
        await say(harness, "hello", session_id)
    assert reads == list("abcb")


@pytest.mark.parametrize("limit", [None, 2])
async def test_a_history_above_the_limit_displaces_no_other(connect, reads, limit):
    harness = await connect("memory:", history_bytes=128 * 1024)
    for session_id in ["small", "large"] * 2:
        await say(harness, "x" * (100_000 if session_id == "large" else 1), session_id, limit)
    assert reads == ["small", "large", "large"]


@pytest.mark.parametrize("seed", range(3))
async def test_it_is_what_a_new_harness_reads(tmp_path, connect, seed):
    chance = random.Random(seed)
    harnesses = [await connect(tmp_path), await connect(tmp_path)]
    forgetful = await connect(tmp_path, history_bytes=1)
    steps = []
    for number in range(24):
        limit, act = chance.choice([None, 4]), chance.randrange(8)
        async with chance.choice(harnesses).session("chat") as session:
            async with session.turn(f"prompt {number}", turn_id=str(number)) as turn:
                if act == 0:
                    await turn.compact("summary", [hr.Message.user(f"summary {number}")])
                elif act == 1 and steps:
                    await turn.publish(hr.MessagesRetracted(event_ids=[chance.choice(steps)]))
                step = hr.StepDone(messages=[hr.Message.assistant(f"reply {number}")])
                await turn.publish(step)
                steps.append(step.event_id)
            async with session.turn() as turn:
                kept = await turn.history(limit=limit)
        async with forgetful.session("chat") as session, session.turn() as turn:
            assert kept == await turn.history(limit=limit)
        if act == 2:
            await operations.redact_session(forgetful, "chat", f"reply {number}")
