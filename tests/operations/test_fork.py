"""A fork at any seq opens and goes on, and runs no approved tool without a new answer."""

import asyncio
from datetime import timedelta

import pytest

import harness_replay as hr
from harness_replay import operations
from harness_replay.events.base import now
from tests.cli.conftest import cli, objects
from tests.integrations.shops import SHOPS
from tests.operations.helpers import batch_ends, cancelled_at_each_step, converse, exported, ids_in
from tests.operations.test_salvage import damage
from tests.worker.shop import WHOLE_REFUND, Shop, approve, statuses, texts


async def forks(harness):
    """A fork at each seq."""
    for seq in range(await harness.store.tip("chat") + 1):
        yield await operations.fork_session(harness, "chat", f"fork-{seq}", at_seq=seq)


async def seqs_of(harness, kind, **fields):
    return [
        seq
        async for event, seq in harness.history("chat")
        if isinstance(event, kind) and all(getattr(event, k) == v for k, v in fields.items())
    ]


async def go_on(session, agent, action="approve", prompt=None, **options):
    """Run a turn to its end, and give the gates that had to be answered."""
    asked = []

    async def answer(gate):
        asked.append(gate)
        await session.answer(gate.id, action)

    async def answer_new_gates(events):
        async for event, _ in events:
            if isinstance(event, hr.GateOpened):
                await answer(event.gate)

    for gate in session.open_gates:
        await answer(gate)
    async with session.subscribe() as events:
        answering = asyncio.create_task(answer_new_gates(events))
        try:
            async with session.turn(prompt, **options) if prompt else session.resume() as turn:
                await agent(turn)
        finally:
            answering.cancel()
    return asked


async def record(harness, agent, prompt="refund"):
    async with harness.session("chat") as session:
        await go_on(session, agent, prompt=prompt)


async def requests(harness, session_id):
    return [call.request async for call in harness.model_calls(session_id)]


async def test_a_fork_at_every_seq_goes_on_and_refunds_only_after_a_new_answer(harness):
    await record(harness, Shop())
    before, ends = await exported(harness), await batch_ends(harness)
    (started,) = await seqs_of(harness, hr.ToolStarted, key="refund")
    (finished,) = await seqs_of(harness, hr.ToolFinished, key="refund")
    sent = await requests(harness, "chat")
    async for fork in forks(harness):
        wanted = int(fork.session_id.removeprefix("fork-"))
        assert fork.seq == max(end for end in [0, *ends] if end <= wanted)
        (info,) = [i for i in await harness.sessions(limit=100) if i.id == fork.session_id]
        assert info.forked_from == ("chat", fork.seq)
        if not fork.paused_turns:
            continue
        shop = Shop()
        async with harness.session(fork.session_id) as session:
            if started <= fork.seq < finished:
                with pytest.raises(hr.OutcomeUnknownError):
                    await go_on(session, shop)
                assert shop.calls == []
                continue
            asked = await go_on(session, shop)
        assert len(asked) == shop.calls.count("refund") == (fork.seq < started)
        assert shop.calls == WHOLE_REFUND[len(WHOLE_REFUND) - len(shop.calls) :]
        assert await texts(harness, fork.session_id) == await texts(harness)
        assert await requests(harness, fork.session_id) == sent
    assert await exported(harness) == before


async def two_at_once(turn, ran):
    """Both calls have the same id."""
    calls = [hr.ToolCallBlock("", "refund", {"order": order}) for order in (1, 2)]
    await turn.step(hr.Message("assistant", calls), key="reply")
    gates = [await turn.open_gate(f"ask-{n}", "Refund?", tool_call_id="") for n in (1, 2)]
    for n in (1, 2):
        if (await turn.ask(gates[n - 1].key, "Refund?", tool_call_id="")).approved:
            await turn.once(f"run-{n}", ran, n, tool_call_id="")


async def without_call_ids(turn, ran):
    if (await turn.ask("ask", "Refund?")).approved:
        await turn.once("lookup", asyncio.sleep, 0)
        await turn.once("refund", ran, 1)


async def repeatable(turn, ran):
    if (await turn.ask("ask", "Refund?", tool_call_id="c")).approved:
        await turn.repeatable("refund", ran, 1, tool_call_id="c")


async def in_a_sub_agent(turn, ran):
    async def delegate():
        async with turn.subagent("billing", "Refund it") as billing:
            if (await billing.ask("ask", "Refund?", tool_call_id="c")).approved:
                await billing.once("refund", ran, 1, tool_call_id="c")

    await turn.repeatable("delegate", delegate)


@pytest.mark.parametrize("agent", [two_at_once, without_call_ids, repeatable, in_a_sub_agent])
async def test_no_fork_runs_a_tool_that_is_now_denied(memory, agent):
    ran, asked_again = [], 0

    async def tool(order):
        ran.append(order)

    await record(memory, lambda turn: agent(turn, tool))
    assert ran
    ran.clear()
    (done,) = (await seqs_of(memory, hr.TurnDone))[-1:]
    async for fork in forks(memory):
        if not fork.paused_turns:
            continue
        async with memory.session(fork.session_id) as session:
            try:
                asked = await go_on(session, lambda turn: agent(turn, tool), "deny")
            except hr.OutcomeUnknownError:
                continue
        asked_again += bool(asked)
        assert not (asked and fork.seq == done - 1)
        turn = (await memory.transcript(fork.session_id)).turns[0]
        assert turn.status == "done"
        assert "approved" not in [call.state for call in turn.tool_calls]
    assert asked_again and ran == []


async def test_what_was_allowed_always_is_asked_again(memory):
    async def ask(turn, key):
        return await turn.open_gate(key, "Refund?", tool_call_id=key, remember_as="refund")

    async with memory.session("chat") as session, session.turn("Refund both") as turn:
        await session.answer((await ask(turn, "first")).id, "approve", always=True)
        await turn.once("first", asyncio.sleep, 0, tool_call_id="first")
        await ask(turn, "second")
        assert session.open_gates == []
        await operations.fork_session(memory, "chat", "fork")
    async with memory.session("fork") as session, session.resume() as turn:
        await ask(turn, "third")
        assert [gate.key for gate in session.open_gates] == ["second", "third"]


@pytest.mark.parametrize("framework", SHOPS)
@pytest.mark.parametrize("action", ["approve", "deny"])
async def test_a_frameworks_turn_goes_on_from_every_seq(memory, framework, action):
    shop = SHOPS[framework]()

    async def finish(session, prompt, action):
        answers = 0
        while await shop.run(session, prompt) is None:
            assert shop.ran.count("refund:7") + shop.ran.count("refund:9") <= answers
            for gate in session.open_gates:
                answers += 1
                await session.answer(gate.id, action)
            prompt = None
        return answers

    async with memory.session("chat") as session:
        await finish(session, "refund:7 lookup:8 / refund:9", "approve")
    starts = await seqs_of(memory, hr.ToolStarted, name="refund")
    async for fork in forks(memory):
        if not fork.paused_turns or fork.session_id != f"fork-{fork.seq}":
            continue
        shop.ran.clear()
        async with memory.session(fork.session_id) as session:
            answers = await finish(session, None, action)
        to_come = sum(seq > fork.seq for seq in starts)
        refunds = [call for call in shop.ran if call.startswith("refund")]
        assert (answers, len(refunds)) == (to_come, to_come * (action == "approve")), fork.seq
        assert await statuses(memory, fork.session_id) == ["done"]
        assert all(await requests(memory, fork.session_id))


async def test_a_worker_leaves_the_open_turn_alone_and_takes_a_new_prompt(harness):
    async with hr.Worker(harness, Shop()):
        turn_id = await harness.send("chat", "refund")
        await harness.wait("chat", turn_id)
        await harness.send("chat", "queued")
        await approve(harness, turn_id)
        await harness.wait("chat", turn_id)
    (answered,) = await seqs_of(harness, hr.GateResolved)
    fork = await operations.fork_session(harness, "chat", "fork", at_seq=answered)
    await harness.answer("fork", fork.open_gates[0], "approve")
    assert await statuses(harness, "fork") == ["paused", "interrupted"]
    assert [t for t in await harness.resumable_turns() if t.session_id == "fork"] == []
    async with hr.Worker(harness, shop := Shop(), takes=lambda turn: turn.session_id == "fork"):
        assert (await harness.wait("fork", await harness.send("fork", "hello"))).status == "done"
    assert [prompt for prompt, _, _ in shop.seen] == ["hello"]
    assert await statuses(harness, "fork") == ["interrupted", "interrupted", "done"]


async def test_a_retry_in_a_fork_asks_for_the_approval_that_a_failed_turn_left_unused(memory):
    async def fails(turn):
        await turn.ask("ask", "Refund?", tool_call_id="refund")
        raise RuntimeError

    with pytest.raises(RuntimeError):
        await record(memory, fails)
    fork = await operations.fork_session(memory, "chat", "fork")
    assert fork.open_gates == fork.paused_turns == []
    (failed,), shop = (await memory.transcript("fork")).turns, Shop()
    async with memory.session("fork") as session:
        assert await go_on(session, shop, "deny", "refund", retry_of=failed.id)
    assert "refund" not in shop.calls


async def test_a_gate_gets_its_whole_time_again(memory):
    async with memory.session("chat") as session, session.turn("Refund") as turn:
        old = await turn.open_gate("ask", "Refund?", deadline=timedelta(hours=1), private="p")
    before = now()
    await operations.fork_session(memory, "chat", "fork")
    (gate,) = await memory.open_gates("fork")
    assert (gate.key, gate.session_id) == (old.key, "fork")
    assert gate.deadline > old.deadline
    assert gate.deadline - before > timedelta(minutes=59)


async def test_a_fork_in_another_store_has_the_blobs_and_the_present_owner(harness, memory):
    gate = await converse(harness)
    tip = await harness.store.tip("chat")
    await harness.update_session("chat", owner="ada")
    fork = await operations.fork_session(harness, "chat", "fork", at_seq=tip, target=memory)
    assert fork.open_gates == [gate.id]
    assert [info.id for info in await memory.sessions(owner="ada")] == ["fork"]
    assert b"x" * 600_000 in await exported(memory, "fork")
    assert b'"session_id":"chat"' not in await exported(memory, "fork")


async def test_refusals_leave_no_session(harness):
    await converse(harness, blob_chars=1)
    for error, ids, at_seq in [
        (hr.SessionNotFoundError, ("other", "fork"), 1),
        (hr.SessionExistsError, ("chat", "chat"), 1),
        (hr.SeqOutOfRangeError, ("chat", "fork"), 1000),
        (ValueError, ("chat", "fork"), -1),
        (TypeError, ("chat", "fork"), "3"),
    ]:
        with pytest.raises(error):
            await operations.fork_session(harness, *ids, at_seq=at_seq)
    async for _ in cancelled_at_each_step(lambda: operations.fork_session(harness, "chat", "new")):
        if "new" in await ids_in(harness):
            break
    assert await ids_in(harness) == ["chat", "new"]
    assert await statuses(harness, "new") == ["done", "paused"]


async def test_the_command_forks_before_damage(tmp_path, connect):
    store = str(tmp_path / "store")
    await converse(harness := await connect(store), blob_chars=1)
    *_, cut, damaged, _ = await batch_ends(harness)
    await damage(store, damaged)
    result = await cli("fork", store, "chat", "fork", "--at", str(cut), "--json")
    assert [(found["session_id"], found["seq"]) for found in objects(result.stdout)] == [
        ("fork", cut)
    ]
    assert (await cli("fork", store, "chat", "whole")).exit_code != 0
    assert await ids_in(harness) == ["chat", "fork"]
