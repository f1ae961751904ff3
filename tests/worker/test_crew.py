"""How a worker shares out its room, waits, and closes. The clock is virtual."""

import asyncio
import contextlib
import contextvars
import errno
import math
from datetime import timedelta

import pytest

import harness_replay as hr
from harness_replay.harness import journals_of, leases_of
from harness_replay.session import starts
from harness_replay.worker import crew as crew_module
from harness_replay.worker.crew import Crew
from harness_replay.worker.worker import checked_settings
from tests.events.journal import at
from tests.support.events import records
from tests.worker.shop import statuses, types

pytestmark = pytest.mark.usefixtures("clock")

DEFAULTS = {
    "agent_name": None,
    "takes": None,
    "resumable": True,
    "drain_seconds": 0,
    "max_attempts": 5,
    "max_running_turns": 10,
    "poll_seconds": 10,
}


class Sleeper:
    """Its prompt is the seconds that its tool takes, or the keys of the gates that it waits at."""

    def __init__(self, clock):
        self._clock = clock
        self.began = []

    async def __call__(self, turn):
        self.began.append((turn.session_id, round(self._clock.elapsed)))
        if turn.prompt.isdigit():
            await turn.repeatable("sleep", asyncio.sleep, int(turn.prompt))
        else:
            await asyncio.gather(*(turn.ask(key, "Go on?") for key in turn.prompt))


@pytest.fixture
def agent(clock):
    return Sleeper(clock)


@pytest.fixture
async def crew(memory, agent):
    """`crew(option=value, ...)` gives what the web app runs its turns with."""
    async with contextlib.AsyncExitStack() as stack:

        def make(agent=agent, **options):
            made = Crew(memory, checked_settings(agent, **(DEFAULTS | options)))
            stack.push_async_callback(made.aclose)
            return made

        yield make


def failing(monkeypatch, owner, name, errors):
    """The first calls raise these. Gives the times of all calls, from the first."""
    real, times, errors = getattr(owner, name), [], list(errors)
    began = asyncio.get_running_loop().time()

    async def call(*args, **options):
        times.append(round(asyncio.get_running_loop().time() - began, 1))
        if errors and (error := errors.pop(0)):
            raise error
        return await real(*args, **options)

    monkeypatch.setattr(owner, name, call)
    return times


async def crashed_twice(harness, session_id, prompt):
    async with harness.session(session_id) as session:
        async with asyncio.TaskGroup() as tasks:

            async def cut_off():
                async with session.turn(prompt, turn_id="t", resumable=True):
                    raise asyncio.CancelledError

            tasks.create_task(cut_off())
        resumed = [hr.TurnResumed(**at()) for _ in range(2)]
        await session.publish(*resumed, hr.TurnPaused(**at(), reason="crashed"))


# Room


async def test_sessions_take_turns_when_there_is_no_room(memory, agent, crew):
    crew(max_running_turns=1)
    for session_id in "aabc":
        await memory.send(session_id, "1")
    await asyncio.sleep(5)
    assert agent.began == [("a", 0), ("b", 1), ("c", 2), ("a", 3)]


@pytest.mark.parametrize(("limit", "at_once"), [(-1, 3), (0, 1), (11, 2)])
async def test_descriptors_limit_the_turns(memory, agent, crew, monkeypatch, limit, at_once):
    monkeypatch.setattr("resource.getrlimit", lambda kind: (limit, int(kind)))
    crew()
    for session_id in "abc":
        await memory.send(session_id, "9")
    await asyncio.sleep(1)
    assert len(agent.began) == at_once


async def test_only_as_many_waiting_turns_are_paused_as_need_room(memory, crew):
    crew(max_running_turns=4)
    for session_id, prompt in zip("abcdef", "9ggg99", strict=True):
        await memory.send(session_id, prompt)
        await asyncio.sleep(0.01)
    found = [(await statuses(memory, session_id))[0] for session_id in "abcdef"]
    assert found == ["running", "paused", "paused", "running", "running", "running"]


async def test_a_turn_that_comes_to_wait_makes_room_soon(memory, crew):
    async def agent(turn):
        await asyncio.sleep(1.05)
        await turn.ask("ask", "Go on?")

    crew(agent, max_running_turns=1)
    await memory.send("a", "hi")
    await memory.send("b", "hi")
    await asyncio.sleep(1.2)
    assert await statuses(memory, "b") == ["running"]


async def test_a_callers_turn_gets_room_from_a_waiting_one_only(memory, crew):
    workers = crew(max_running_turns=1)
    await memory.wait("a", await memory.send("a", "g"))
    await asyncio.sleep(0.01)
    assert await workers.make_room()
    assert await statuses(memory, "a") == ["paused"]
    await memory.send("b", "9")
    await asyncio.sleep(0.01)
    assert not await workers.make_room()


async def test_a_session_can_be_taken_past_the_limit(memory, agent, crew):
    workers = crew(max_running_turns=1)
    for session_id in "ab":
        await memory.send(session_id, "9")
        await asyncio.sleep(1)
    for session_id in ("a", "b", "no such session"):
        await workers.take_at_once(session_id)
    await asyncio.sleep(20)
    assert agent.began == [("a", 0), ("b", 2)]
    assert [info.id for info in await memory.sessions()] == ["a", "b"]


@pytest.mark.parametrize(
    ("gates", "resumable", "later"),
    [("g", True, "paused"), ("gh", True, "running"), ("g", False, "running")],
)
async def test_a_wait_at_one_gate_is_paused_after_five_seconds(
    memory, crew, gates, resumable, later
):
    crew(resumable=resumable)
    await memory.send("chat", gates)
    await asyncio.sleep(4.9)
    assert await statuses(memory) == ["running"]
    await asyncio.sleep(0.8)
    assert await statuses(memory) == [later]


async def test_each_wait_has_its_own_five_seconds(memory, crew):
    async def agent(turn):
        for key in "ab":
            await turn.ask(key, "Go on?", deadline=timedelta(seconds=4))
            await asyncio.sleep(1)

    crew(agent)
    await memory.send("chat", "hi")
    await asyncio.sleep(11)
    assert await statuses(memory) == ["done"]
    assert "TurnPaused" not in await types(memory)


# Suspects


@pytest.mark.parametrize(("seconds", "second_begins"), [("10", 11), ("99", 61)])
async def test_turns_that_may_kill_their_process_run_apart(
    memory, agent, crew, seconds, second_begins
):
    for session_id in "ab":
        await crashed_twice(memory, session_id, seconds)
    crew()
    await asyncio.sleep(3)
    await memory.send("innocent", "1")
    await asyncio.sleep(65)
    first, innocent, second = agent.began
    assert (first[1], innocent) == (1, ("innocent", 3))
    assert second_begins <= second[1] <= second_begins + 1


async def test_progress_clears_a_suspect(memory, agent, crew):
    async def advancing(turn):
        await turn.step("Progress.", key="step")
        await agent(turn)

    for session_id in "ab":
        await crashed_twice(memory, session_id, "99")
    crew(advancing)
    await asyncio.sleep(2)
    assert len(agent.began) == 2


# Trouble


@pytest.mark.parametrize(
    ("error", "tries"),
    [
        (hr.ReplayDecodeError("damage"), [0, 0.5, 1.5, 3.5, 7.5]),
        (hr.StoreError("away"), [0, 0.5, 1.5, 2.5, 3.5]),
        (hr.LeaseLostError("lost"), [0, 0.5, 1.5, 2.5, 3.5]),
        (hr.SessionDeletedError("gone"), [0]),
    ],
)
async def test_a_session_in_trouble_is_tried_again(memory, crew, monkeypatch, caplog, error, tries):
    await memory.send("chat", "0")
    times = failing(monkeypatch, leases_of(memory), "try_open", [error] * 4)
    crew(poll_seconds=1)
    await asyncio.sleep(10)
    assert times == tries
    assert len(caplog.messages) == (len(tries) > 1)


async def test_a_success_resets_the_backoff(memory, crew, monkeypatch):
    crew()
    for _ in range(2):
        with monkeypatch.context() as patch:
            times = failing(patch, starts, "queued_turn", [hr.StoreError("away")] * 2)
            await memory.send("chat", "0")
            await asyncio.sleep(5)
        assert times == [0, 0.5, 1.5]


async def test_a_look_that_fails_is_made_again(memory, agent, crew, monkeypatch):
    crew()
    await asyncio.sleep(1)
    await memory.send("chat", "0")
    failing(monkeypatch, journals_of(memory).reader, "heads", [hr.StoreError("away")] * 2)
    await asyncio.sleep(2)
    assert len(agent.began) == 1


@pytest.mark.parametrize("met", ["by a look", "by a job"])
async def test_a_held_session_is_run_though_its_release_sends_no_notice(
    memory, agent, crew, monkeypatch, met
):
    leases, workers = leases_of(memory), crew(max_running_turns=1)
    await memory.send("other", "2" if met == "by a job" else "0")
    await asyncio.sleep(1)
    monkeypatch.setattr(leases.notices, "post", lambda session_id: None)
    await memory.send("chat", "0")
    if met == "by a job":
        workers.wake("chat")
        await asyncio.sleep(0.1)
    async with memory.session("chat"):
        workers.wake("chat")
        await asyncio.sleep(3)
    await asyncio.sleep(10)
    assert agent.began[1:] == [("chat", 10)]


async def test_a_session_with_nothing_to_do_is_not_opened(memory, crew, monkeypatch):
    await memory.send("chat", "0", agent_name="billing")
    times = failing(monkeypatch, leases_of(memory), "try_open", [])
    crew()
    await asyncio.sleep(1)
    assert times == []


def _disk_error():
    error = hr.ReplayReadError("the disk failed")
    error.__cause__ = OSError(errno.EIO, "Input/output error")
    return error


@pytest.mark.parametrize(
    ("errors", "tries", "failure"),
    [
        ([_disk_error()] * 2, [0, 0, 0], None),
        ([_disk_error()] * 3, [0, 0, 0], "ReplayReadError"),
        ([hr.ReplayDecodeError("damage")], [0], "ReplayDecodeError"),
        ([hr.StoreError("away")] * 3, [0, 0.5, 1.5, 3.5], None),
        ([hr.SessionClosedError("closed")], [0, 0.5], None),
        ([hr.TurnInterruptedError("stopped")], [0, 0], None),
    ],
)
async def test_a_prompt_that_cannot_be_started(memory, crew, monkeypatch, errors, tries, failure):
    times = failing(monkeypatch, starts, "queued_turn", errors)
    crew()
    turn = await memory.wait("chat", await memory.send("chat", "0"))
    assert (times, turn.error) == (tries, failure)
    assert not failure or str(errors[0]) in await _error_text(memory)


async def _error_text(harness):
    events = [getattr(record, "event", None) for record, _ in await records(harness, "chat")]
    return next(event.data for event in events if getattr(event, "topic", "") == "turn.error")


@pytest.mark.parametrize(
    ("error", "failure", "attempts", "text"),
    [
        (hr.ReplayDecodeError("damage"), "TooManyAttemptsError", 3, "'t' was resumed 5 times"),
        (hr.TurnStateError("misuse"), "TurnStateError", 0, "misuse"),
    ],
)
async def test_a_turn_that_cannot_be_resumed(
    memory, crew, monkeypatch, caplog, error, failure, attempts, text
):
    await crashed_twice(memory, "chat", "0")
    failing(monkeypatch, starts, "find_start", [error] * 9)
    crew()
    await asyncio.sleep(30)
    (turn,) = (await memory.transcript("chat")).turns
    assert turn.error == failure
    assert [type(event) for event in turn.events].count(hr.TurnResumed) == 2 + attempts
    assert {event.loop_id for event in turn.events} == {"main"}
    assert text in await _error_text(memory)
    assert text in caplog.text


async def test_a_prompt_that_was_published_and_not_sent_fails_and_holds_nothing_up(memory, crew):
    async with memory.session("chat") as session:
        await session.publish(hr.TurnQueued(**at(), message=hr.Message.user("0")))
    crew()
    await memory.wait("chat", await memory.send("chat", "0"))
    assert await statuses(memory) == ["failed", "done"]
    assert "send()" in await _error_text(memory)


@pytest.mark.parametrize(
    ("error", "logged"),
    [(ValueError("secret"), ["ERROR"]), (hr.StoreError("secret"), ["WARNING"]), (None, [])],
)
async def test_the_log_names_an_error_and_leaves_out_its_text(memory, crew, caplog, error, logged):
    async def agent(turn):
        if error is None:
            await memory.interrupt("chat")
            await turn.step("Too late.")
        elif not turn.resumed:
            raise error

    crew(agent)
    await memory.wait("chat", await memory.send("chat", "hi", turn_id="first"))
    await asyncio.sleep(1)
    assert [record.levelname for record in caplog.records] == logged
    for message in caplog.messages:
        assert all(word in message for word in ("'chat'", "'first'", type(error).__name__))
        assert "secret" not in message
        assert ("raise error" in message) == (logged == ["ERROR"])


async def test_a_tool_that_outlives_its_turn_holds_the_session_for_a_while(memory, agent, crew):
    async def refuse():
        await asyncio.sleep(1)
        raise ValueError

    async def careless(turn):
        if turn.prompt == "hang":
            await asyncio.gather(turn.once("slow", asyncio.sleep, 99), refuse())
        await agent(turn)

    crew(careless)
    await memory.send("chat", "hang")
    await memory.wait("chat", await memory.send("chat", "0"))
    assert agent.began == [("chat", 31)]


async def test_a_turn_has_none_of_its_senders_context_variables(memory, crew):
    tenant, seen = contextvars.ContextVar("tenant", default=None), []

    async def agent(turn):
        seen.append(tenant.get())
        tenant.set("the turn's")

    tenant.set("the sender's")
    crew(agent)
    await memory.send("chat", "hi")
    await memory.wait("chat", await memory.send("chat", "hi"))
    assert seen == [None, None]


# Closing


@pytest.mark.parametrize(
    ("prompt", "resumable", "drain", "closed_at", "status"),
    [
        ("3", True, 8, 3, "done"),
        ("99", True, 7.8, 8.8, "paused"),
        ("99", True, 0, 1, "paused"),
        ("99", False, 8, 9, "interrupted"),
        ("g", False, 8, 1, "paused"),
    ],
)
async def test_closing_takes_no_longer_than_it_must(
    memory, crew, clock, prompt, resumable, drain, closed_at, status
):
    workers = crew(resumable=resumable, drain_seconds=drain)
    await memory.send("chat", prompt)
    await memory.send("chat", "0")
    await asyncio.sleep(1)
    await workers.aclose()
    assert clock.elapsed == pytest.approx(closed_at, abs=0.05)
    assert await statuses(memory) == [status, "queued"]


async def test_a_turn_that_cannot_be_resumed_runs_on_until_it_has_a_gate(memory, crew, clock):
    async def agent(turn):
        await asyncio.sleep(2)
        await turn.repeatable("tool", asyncio.sleep, 0.2)
        await turn.ask("ask", "Go on?")

    workers = crew(agent, resumable=False, drain_seconds=30)
    await memory.send("chat", "hi")
    await asyncio.sleep(1)
    await workers.aclose()
    assert clock.elapsed == pytest.approx(2.5, abs=0.05)
    assert (await types(memory))[-3:] == ["ToolFinished", "GateOpened", "TurnPaused"]


@pytest.mark.parametrize("starts_after", [2, 9])
async def test_a_turn_that_is_starting_at_the_close_begins_no_work(
    memory, crew, clock, monkeypatch, starts_after
):
    async def slowly(*args, start=starts.queued_turn):
        await asyncio.sleep(starts_after)
        return await start(*args)

    monkeypatch.setattr(starts, "queued_turn", slowly)
    workers = crew(drain_seconds=5)
    await memory.send("chat", "1")
    await asyncio.sleep(1.2)
    await workers.aclose()
    assert await types(memory) == ["TurnQueued", "TurnStarted", "TurnPaused"]
    assert clock.elapsed < starts_after + 0.5


async def test_an_agent_that_ignores_its_cancellation_loses_its_turn(memory, crew, clock):
    async def stubborn(turn):
        while clock.elapsed < 9:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(1)

    workers = crew(stubborn)
    await memory.send("chat", "hi")
    await asyncio.sleep(1)
    await workers.aclose()
    assert clock.elapsed == pytest.approx(1 + crew_module._STOP_SECONDS, abs=0.05)
    async with memory.session("chat"):
        assert await statuses(memory) == ["paused"]
    await asyncio.sleep(9)


async def test_a_closed_worker_leaves_no_task_and_takes_nothing(memory, agent, crew):
    before = asyncio.all_tasks()
    workers = crew()
    await asyncio.sleep(1)
    await workers.aclose()
    assert asyncio.all_tasks() == before
    await memory.send("chat", "0")
    await workers.take_at_once("chat")
    await asyncio.sleep(1)
    assert await statuses(memory) == ["queued"]


async def test_a_worker_runs_once_at_a_time_and_can_be_opened_again(memory, agent):
    worker = hr.Worker(memory, agent)
    await worker.aclose()
    for _ in range(2):
        async with worker as entered:
            with pytest.raises(RuntimeError, match=r"^this worker is running already"):
                await entered.__aenter__()
            assert (await memory.wait("chat", await memory.send("chat", "0"))).status == "done"


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("agent", None),
        ("takes", asyncio.sleep),
        ("drain_seconds", math.inf),
        ("poll_seconds", 0),
        ("max_attempts", 0),
        ("max_attempts", "5"),
        ("max_running_turns", 0),
    ],
)
async def test_a_refusal_names_the_option(memory, agent, option, value):
    with pytest.raises((TypeError, ValueError), match=f"^{option} must be"):
        hr.Worker(memory, **{"agent": agent, option: value})
