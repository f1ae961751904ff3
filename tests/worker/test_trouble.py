"""Turns that cannot go on, a store in trouble, and a worker that is full."""

import asyncio
import errno
import itertools
import shutil
import time
from datetime import timedelta

import pytest

import harness_replay as hr
from harness_replay.harness import journals_of, leases_of
from harness_replay.worker import choices, crew
from tests.worker.shop import WHOLE_REFUND, approve, statuses, types, until


@pytest.fixture
def quick_backoff(monkeypatch):
    monkeypatch.setattr(choices, "FIRST_BACKOFF_SECONDS", 0.02)


async def test_a_turn_that_makes_no_progress_backs_off_and_is_given_up(memory, quick_backoff):
    async def agent(turn):
        await turn.step("Without a key, this is no progress.")
        raise asyncio.CancelledError

    async with hr.Worker(memory, agent, max_attempts=4):
        turn = await memory.wait("chat", await memory.send("chat", "hi"))
    assert (turn.status, turn.error) == ("failed", "TooManyAttemptsError")
    resumed = [event.created_at for event in turn.events if isinstance(event, hr.TurnResumed)]
    gaps = [(b - a).total_seconds() for a, b in itertools.pairwise(resumed)]
    assert all(gap >= least for gap, least in zip(gaps, [0.02, 0.04, 0.08], strict=True))


async def test_progress_and_waiting_for_a_person_use_up_no_attempts(memory):
    runs = itertools.count()

    async def agent(turn):
        if (n := next(runs)) < 3:
            await turn.step("One more.", key=f"step-{n}")
            raise asyncio.CancelledError
        if n < 6:
            await turn.open_gate(f"gate-{n}", "Go on?")

    async with hr.Worker(memory, agent, max_attempts=1):
        turn_id = await memory.send("chat", "hi")
        for _ in range(3):
            await approve(memory, turn_id)
        assert (await memory.wait("chat", turn_id)).status == "done"


async def test_a_turn_whose_records_are_lost_is_given_up(tmp_path, connect, shop, quick_backoff):
    harness = await connect(tmp_path, offload_bytes=2000)
    async with harness.session("chat") as session:
        async with session.turn("hi") as turn:
            gate = await turn.open_gate("ask", "Go on?", private="x" * 3000)
        await session.answer(gate.id, "approve")
    shutil.rmtree(tmp_path / "blobs")
    async with hr.Worker(harness, shop, max_attempts=2):
        while await harness.resumable_turns("chat"):
            await asyncio.sleep(0.02)
    ((last, _),) = await harness.latest("chat", 1)
    assert (last.error, shop.seen) == ("TooManyAttemptsError", [])


def wrapped(error):
    outer = RuntimeError("a framework's own")
    outer.__cause__ = error
    return ExceptionGroup("tasks", [outer])


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (hr.StoreError("the database is away"), "done"),
        (wrapped(hr.StoreError("the database is away")), "done"),
        (OSError(errno.EMFILE, "Too many open files"), "done"),
        (hr.ReplayDecodeError("damage"), "failed"),
        (ConnectionError("529"), "failed"),
    ],
)
async def test_only_trouble_that_may_pass_spares_a_turn(memory, shop, error, status):
    shop.failures["model 2"] = error
    async with hr.Worker(memory, shop):
        turn_id = await memory.send("chat", "refund")
        await approve(memory, turn_id)
        assert (await memory.wait("chat", turn_id)).status == status
    assert shop.calls == WHOLE_REFUND + ["model 2"] * (status == "done")


async def test_such_trouble_pauses_a_gated_turn_and_fails_a_plain_one(memory):
    async with memory.session("chat") as session:
        for gated in (False, True):
            with pytest.raises(hr.StoreError):
                async with session.turn("hi") as turn:
                    if gated:
                        await turn.open_gate("ask", "Go on?")
                    raise hr.StoreError("the database is away")
    assert await statuses(memory) == ["failed", "paused"]


async def test_a_worker_finds_what_no_notice_told_it_even_after_an_outage(
    shared_target, connect, shop, monkeypatch
):
    here, there = await connect(shared_target), await connect(shared_target)
    monkeypatch.setattr(leases_of(here).notices, "post", lambda session_id: None)
    failed = asyncio.Event()

    async def unreachable(seconds):
        failed.set()
        raise hr.StoreError("the database is away")

    async with hr.Worker(there, shop, poll_seconds=0.02):
        with monkeypatch.context() as outage:
            outage.setattr(journals_of(there).backend, "active_ids", unreachable)
            await failed.wait()
            turn_id = await here.send("chat", "hi")
        async with asyncio.timeout(30):  # Sooner than the search of all sessions.
            assert (await here.wait("chat", turn_id)).status == "done"


async def test_sessions_that_wait_for_a_person_are_not_looked_at(shared_target, connect):
    harness = await connect(shared_target)
    async with harness.session("waiting") as session, session.turn("hi") as turn:
        await turn.open_gate("ask", "Go on?")
    await harness.send("waiting", "behind the gate")
    async with harness.session("held"):
        assert await journals_of(harness).backend.active_ids(0) == ["held"]


async def test_a_long_wait_gives_the_session_up(memory, shop, monkeypatch):
    monkeypatch.setattr(crew, "_HOLD_SECONDS", 0)
    async with hr.Worker(memory, shop):
        turn_id = await memory.send("chat", "refund")
        await until(memory, hr.TurnPaused)
        await approve(memory, turn_id)
        assert (await memory.wait("chat", turn_id)).status == "done"
    assert shop.calls == WHOLE_REFUND


async def test_a_gate_that_expires_resumes_its_turn_with_no_search(memory):
    async def agent(turn):
        if not turn.resumed:
            await turn.open_gate("ask", "Go on?", deadline=timedelta(milliseconds=50))

    async with hr.Worker(memory, agent, poll_seconds=3600):
        await memory.send("chat", "hi")
        await until(memory, hr.TurnDone)


@pytest.mark.parametrize("limit", ["max_running_turns", "descriptors"])
async def test_waiting_turns_make_room_for_others(memory, shop, monkeypatch, limit):
    monkeypatch.setattr(crew, "_HOLD_SECONDS", 3600)
    if limit == "descriptors":
        monkeypatch.setattr("resource.getrlimit", lambda kind: (8, 8))
    async with hr.Worker(
        memory, shop, max_running_turns=2 if limit == "max_running_turns" else 1000
    ):
        for session_id in "abcde":
            await memory.wait(session_id, await memory.send(session_id, "refund"))
        found = [(await statuses(memory, session_id))[0] for session_id in "abcde"]
    assert found == ["paused"] * 3 + ["running"] * 2


@pytest.mark.parametrize("asks", [False, True])
async def test_a_turn_that_streams_beside_an_open_gate_is_not_cut_off(memory, asks):
    streaming, enough = asyncio.Event(), asyncio.Event()

    async def agent(turn):
        if turn.session_id == "chat":
            await turn.open_gate("ask", "Go on?")
            async with asyncio.TaskGroup() as tasks:
                if asks:
                    tasks.create_task(turn.ask("ask", "Go on?"))
                    await asyncio.sleep(0.01)
                turn.delta("Still talking.")
                streaming.set()
                await enough.wait()
                await turn.step(key="reply")

    async with hr.Worker(memory, agent, max_running_turns=1):
        await memory.send("chat", "hi")
        await streaming.wait()
        other = await memory.send("other", "hi")
        await asyncio.sleep(0.05)
        assert await types(memory, "other") == ["TurnQueued"]
        enough.set()
        await memory.wait("other", other)
    assert not (await until(memory, hr.StepDone)).partial


async def test_a_blocked_loop_is_named_and_does_not_go_on_for_ever(postgres_url, connect, caplog):
    ours, theirs = [await connect(postgres_url, lease_seconds=0.3) for _ in range(2)]

    async def agent(turn):
        time.sleep(0.4)
        async with asyncio.timeout(30):  # What a second worker does meanwhile.
            await journals_of(theirs).backend._database.fetch(
                "UPDATE $schema.sessions SET holder = NULL, renewed_at = NULL"
            )
        await turn.step("Done.", key="reply")

    async with hr.Worker(ours, agent, max_attempts=2, poll_seconds=0.05):
        turn = await ours.wait("chat", await ours.send("chat", "hi"))
    assert turn.error == "TooManyAttemptsError"
    assert "the event loop was blocked" in caplog.text


async def test_no_worker_takes_up_a_turn_that_a_fork_cut_off(memory, shop):
    async with memory.session("chat") as session:
        place = {"loop_id": "main", "turn_id": "t"}
        await session.publish(hr.TurnStarted(**place), hr.TurnPaused(**place, reason="forked"))
    async with hr.Worker(memory, shop):
        await memory.wait("other", await memory.send("other", "hi"))
    assert await statuses(memory) == ["paused"]


@pytest.mark.parametrize(
    "options",
    [
        {"drain_seconds": -1},
        {"max_attempts": 0},
        {"max_running_turns": 1.5},
        {"agent_name": ""},
        {"takes": 7},
    ],
)
async def test_bad_options_are_refused(memory, shop, options):
    with pytest.raises((TypeError, ValueError), match="must"):
        hr.Worker(memory, shop, **options)


class MuteError(Exception):
    def __str__(self):
        return self.missing


async def test_an_exception_with_no_text_still_ends_its_tool_and_its_turn(memory):
    async def tool():
        raise MuteError

    async with hr.Worker(memory, lambda turn: turn.once("tool", tool)):
        turn = await memory.wait("chat", await memory.send("chat", "hi"))
    assert (turn.error, turn.tool_calls[0].state) == ("MuteError", "failed")


async def test_a_dead_turn_of_another_agent_does_not_hold_up_the_queue(memory, shop):
    async with memory.session("chat") as session:
        await session.publish(hr.TurnStarted(turn_id="dead", loop_id="main"))
        turn_id = await memory.send("chat", "hi", agent_name="billing")
    async with asyncio.timeout(20), hr.Worker(memory, shop, agent_name="billing"):
        # With no watcher, which would do the recovery itself.
        while await statuses(memory) != ["interrupted", "done"]:
            await asyncio.sleep(0.01)
    assert (await memory.wait("chat", turn_id)).status == "done"


async def test_a_read_that_fails_once_does_not_drop_a_prompt(tmp_path, connect, monkeypatch):
    writer, sender = await connect(tmp_path), await connect(tmp_path, request_seconds=10)
    backend, outages = journals_of(writer).backend, [hr.StoreError("a brief outage")]
    find = backend.find

    async def failing_once(*args):
        if outages:
            raise outages.pop()
        return await find(*args)

    async with writer.session("chat"):
        monkeypatch.setattr(backend, "find", failing_once)
        await sender.send("chat", "hi")
    assert (outages, await statuses(sender)) == ([], ["queued"])
