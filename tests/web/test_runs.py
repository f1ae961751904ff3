"""Turns that outlive their request."""

import asyncio
import contextvars
from datetime import timedelta

import anyio
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

import harness_replay as hr
from harness_replay.web import create_app
from tests.web.server import anyone
from tests.web.support import answer, eventually, open_gate, path, problem, start, until_type

NEVER = 3600


async def statuses(harness, session_id="chat"):
    return [turn.status for turn in (await harness.transcript(session_id)).turns]


async def test_a_turn_starts_once_however_often_and_wherever_it_is_posted(worker, agent):
    workers = await asyncio.gather(worker(), worker())
    posts = await asyncio.gather(*(start(workers[n % 2].client, "slow") for n in range(8)))
    assert sorted(post.status_code for post in posts) == [200] * 7 + [202]
    assert len({post.text for post in posts}) == 1
    for server in workers:
        other = await start(server.client, "echo", turn_id="t2")
        assert problem(other) == (409, "TurnInProgressError")
        assert problem(await start(server.client, "echo")) == (409, "IdempotencyCollisionError")
    agent.release(), agent.release("finish")
    frames = await until_type(workers[0].client, "TurnDone")
    assert frames[0].data["seq"] == posts[0].json()["seq"]
    assert (await start(workers[1].client, "slow")).json() == posts[0].json()
    assert len(agent.noted("run")) == 1


async def test_an_answer_resumes_a_paused_turn_on_the_worker_that_took_it(worker, agent):
    one, two = await asyncio.gather(worker(resume_seconds=NEVER), worker(resume_seconds=NEVER))
    await start(one.client, "pause")
    await until_type(two.client, "TurnPaused")
    assert problem(await start(two.client, "echo", turn_id="t2")) == (409, "TurnPausedError")
    await one.terminate()  # Until it has let go of the session, it could take the answer itself.
    await answer(two.client, await open_gate(two.client))
    await until_type(two.client, "TurnDone")
    assert (agent.noted("run"), agent.noted("refund")) == ([one.pid, two.pid], [two.pid])


async def test_an_answer_counts_while_the_one_before_it_is_looked_into(serve, memory, monkeypatch):
    async with memory.session("chat") as session, session.turn("echo") as turn:
        gates = [await turn.open_gate(key, "Go?") for key in "ab"]
    looked, go_on, resumable_turns = asyncio.Event(), asyncio.Event(), memory.resumable_turns

    async def slowly(session_id):
        ready = await resumable_turns(session_id)
        if session_id is not None:
            looked.set()
            await go_on.wait()
        return ready

    monkeypatch.setattr(memory, "resumable_turns", slowly)
    client = await serve(memory, resume_seconds=NEVER)
    await answer(client, gates[0].id)
    await looked.wait()
    await answer(client, gates[1].id)
    go_on.set()
    async with asyncio.timeout(10):
        await until_type(client, "TurnDone")


@pytest.mark.parametrize("ending", ["kill", "terminate"])
async def test_a_restart_resumes_a_turn_that_was_answered_meanwhile(
    worker, agent, connect, shared_target, ending
):
    server = await worker()
    await start(server.client, "refund")
    gate_id = await open_gate(server.client)
    server.kill() if ending == "kill" else await server.terminate()
    harness = await connect(shared_target)
    await harness.answer("chat", gate_id, "approve")
    await asyncio.gather(server.start(), worker())  # No request reaches either.
    await eventually(lambda: agent.noted("refund"))
    frames = await until_type(server.client, "TurnDone")
    assert [frame.type for frame in frames].count("TurnResumed") == 1
    texts = [message.text for message in (await harness.transcript("chat")).messages()]
    assert texts == ["refund", "Let me check.", "", "Refunded."]
    assert len(agent.noted("refund")) == 1


async def test_an_interrupt_reaches_a_turn_on_another_worker(worker):
    one, two = await asyncio.gather(worker(), worker())
    await start(one.client, "slow")
    assert (await two.client.post(path("chat", "interrupt"))).json() == {"interrupted": True}
    assert (await start(two.client, "slow", turn_id="t2")).status_code == 202
    assert (await start(one.client, "echo", turn_id="t3", interrupt=True)).status_code == 202
    kinds = [frame.type for frame in await until_type(one.client, "TurnDone")]
    assert kinds.count("TurnInterrupted") == 2
    assert "Traceback" not in one.log.read_text() + two.log.read_text()


async def test_a_gate_that_expires_resumes_its_turn(serve, harness):
    async def impatient(turn):
        if not turn.resumed:
            await turn.open_gate("k", "Go?", deadline=timedelta(milliseconds=50))

    client = await serve(harness, agent=impatient, resume_seconds=0.05)
    await start(client, "hi")
    frames = await until_type(client, "TurnDone")
    assert [f.data["body"]["reason"] for f in frames if f.type == "GateResolved"] == ["expired"]


async def test_resumes_leaves_the_turns_of_other_programs_alone(serve, memory):
    for session_id in ("batch", "chat"):
        async with memory.session(session_id) as session:
            async with session.turn("echo") as turn:
                gate = await turn.open_gate("k", "Go?")
            await session.answer(gate.id, "approve")
    client = await serve(memory, resumes=lambda turn: turn.session_id == "chat")
    await until_type(client, "TurnDone")
    assert await statuses(memory, "batch") == ["paused"]


async def test_at_the_limit_a_waiting_turn_makes_room_and_a_working_one_does_not(serve, memory):
    client = await serve(memory, running_turns=1, resume_seconds=0.05)
    await start(client, "refund")
    gate_id = await open_gate(client)
    assert (await start(client, "slow", "second")).status_code == 202
    assert await statuses(memory) == ["paused"]
    refused = await start(client, "echo", "third")
    assert (*problem(refused), refused.headers["retry-after"]) == (503, "TooManyTurns", "1")
    await answer(client, gate_id)
    await until_type(client, "TurnDone")


async def test_closing_pauses_a_waiting_turn_and_ends_the_others(host, memory, agent):
    app = create_app(memory, authorize=anyone, agent=agent)
    client = await host(app)
    await start(client, "refund"), await start(client, "slow", "other")
    await open_gate(client)
    await app.aclose()
    assert (await statuses(memory), await statuses(memory, "other")) == (
        ["paused"],
        ["interrupted"],
    )
    assert problem(await start(client, "echo", "late")) == (503, "ShuttingDown")


async def test_a_cancelled_scope_waits_for_the_app_to_close():
    app = create_app(hr.connect("memory:"), authorize=anyone)
    with anyio.CancelScope() as scope:
        async with app:
            scope.cancel()
    assert app.harness._journals.closed


async def test_a_mounted_app_starts_by_itself_only_with_an_open_harness(
    host, memory, agent, caplog
):
    opened = create_app(memory, authorize=anyone, agent=agent)
    unopened = create_app(hr.connect("memory:"), authorize=anyone)
    client = await host(Starlette(routes=[Mount("/unopened", unopened), Mount("", opened)]))
    assert (await start(client, "echo")).status_code == 202
    assert problem(await client.get("/unopened/sessions")) == (500, "InternalError")
    assert "lifespan=app.lifespan" in caplog.text
    await opened.aclose()
    for _ in range(2):
        async with unopened:
            assert (await client.get("/unopened/sessions")).status_code == 200
        with pytest.raises(hr.StoreClosedError):
            await unopened.harness.sessions()


async def test_a_turn_inherits_nothing_from_the_request_that_began_it(serve, memory):
    user = contextvars.ContextVar("user", default="nobody")

    async def signed_in(request, session_id, action):
        user.set("someone")
        return True

    async def telling(turn):
        await turn.step(user.get())

    client = await serve(memory, authorize=signed_in, agent=telling)
    await start(client, "hi")
    await until_type(client, "TurnDone")
    assert (await memory.transcript("chat")).messages()[-1].text == "nobody"


async def test_a_turn_makes_no_room_while_its_tool_runs_beside_a_question(serve, memory):
    running, finish = asyncio.Event(), asyncio.Event()

    async def tool():
        running.set()
        await finish.wait()

    async def busy(turn):
        if turn.prompt == "work":
            await turn.open_gate("k", "Go?")
            await turn.once("tool", tool)
            await turn.ask("k", "Go?")

    client = await serve(memory, agent=busy, running_turns=1)
    await start(client, "work")
    await running.wait()
    assert (await start(client, "other", "second")).status_code == 503
    finish.set()
    await until_type(client, "ToolFinished")
    assert (await start(client, "other", "second")).status_code == 202
    assert await statuses(memory) == ["paused"]


async def test_a_turn_that_is_answered_as_it_pauses_goes_on_at_once(serve, memory):
    """First as a new turn, then as a resumed one. No search for ready turns comes to help."""
    keys, asked, answered = ["second", "first"], asyncio.Queue(), asyncio.Queue()

    async def pausing(turn):
        if keys:
            asked.put_nowait(await turn.open_gate(keys.pop(), "Go?"))
            await answered.get()

    client = await serve(memory, agent=pausing, resume_seconds=NEVER)
    await start(client, "hi")
    async with asyncio.timeout(10):
        for _ in range(2):
            await memory.answer("chat", (await asked.get()).id, "approve")
            answered.put_nowait(None)
        frames = await until_type(client, "TurnDone")
    assert [frame.type for frame in frames].count("TurnResumed") == 2
