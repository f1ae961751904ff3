import asyncio
import contextlib
import pickle
import random

import pydantic
import pytest

import harness_replay as hr
from harness_replay.operations import fork_session
from harness_replay.testing import (
    DivergenceError,
    NoRecordedRequestsError,
    Recording,
    RerunResult,
    pacing,
)
from tests.testing.agents import OverloadedError, Shop, calls, converse, record_refunds, tools


@pytest.fixture
async def memory(connect):
    return await connect("memory:")


@pytest.fixture
async def chat(memory):
    return await memory.session("chat")


@pytest.fixture
async def refunds(memory):
    await record_refunds(memory)
    return await Recording.capture(memory, "chat")


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(pacing, "IDLE_SECONDS", 0.05)


def seqs(recording, kind):
    return [seq for event, seq in recording.deliveries if isinstance(event, kind)]


async def replies(harness):
    return [call.seq async for call in harness.model_calls("chat")]


async def divergence(recording, agent, **options):
    with pytest.raises(DivergenceError) as caught:
        await recording.rerun(agent, **options)
    return caught.value


async def rerun(harness, agent, **options):
    return await (await Recording.capture(harness, "chat")).rerun(agent, **options)


async def test_unchanged_code_passes_with_no_model_and_no_tool(harness):
    await record_refunds(harness)
    shop = Shop()
    result = await rerun(harness, shop)
    assert result == RerunResult(turns=3, model_calls=6, tool_calls=3, questions=2)
    assert (shop.ran, shop.turns) == ([], 3)


@pytest.mark.parametrize(
    ("change", "reply", "path", "expected", "got"),
    [
        ({"system": "Never refund."}, 0, "request.system", Shop.system, "Never refund."),
        ({"temperature": 1}, 0, "request.temperature", 0.2, 1),
        ({"tools": tools()[::2]}, 0, "request.tools[1]", tools()[1], None),
        (
            {"tools": [*tools()[:2], {"name": "cancel", "description": "End it."}]},
            0,
            "request.tools[2].description",
            "Stop an order.",
            "End it.",
        ),
    ],
)
async def test_a_changed_request(memory, refunds, change, reply, path, expected, got):
    error = await divergence(refunds, Shop(**change))
    assert (error.seq, error.path) == ((await replies(memory))[reply], path)
    assert (error.expected, error.got, len(error.differences)) == (expected, got, 1)


async def test_a_changed_window_shows_where_it_first_cuts(memory, refunds):
    error = await divergence(refunds, Shop(window=6))
    assert (error.seq, error.path) == ((await replies(memory))[4], "request.messages[0]")
    assert error.differences[0].kind == "missing"


async def test_a_changed_argument_and_a_changed_question(refunds):
    error = await divergence(refunds, Shop(scale=100), all_differences=True)
    assert [(d.seq, d.path, d.expected, d.got) for d in error.differences[:2]] == [
        (seqs(refunds, hr.ToolStarted)[0], "arguments.order", 7, 700),
        (seqs(refunds, hr.GateOpened)[0], "question.arguments.amount", 40, 4000),
    ]


async def test_a_skipped_approval(refunds):
    shop = Shop(asks=False)
    error = await divergence(refunds, shop)
    assert (error.seq, error.path, error.got) == (seqs(refunds, hr.GateOpened)[0], "call", None)
    assert (error.expected, shop.ran) == ("question with key ask-1-call_0", [])


async def test_an_extra_call_cannot_be_swallowed(refunds):
    shop = Shop()

    async def agent(turn):
        await shop(turn)
        with contextlib.suppress(Exception):
            await turn.once("audit", shop.lookup, 1)

    error = await divergence(refunds, agent)
    assert (error.seq, error.path) == (seqs(refunds, hr.TurnDone)[0], "call")
    assert (error.expected, error.got, shop.ran) == (None, "call of lookup with key audit", [])


async def test_code_that_stops_early_or_raises(memory, refunds):
    async def stops(turn):
        await Shop().reply(turn, "reply-0")

    async def raises(turn):
        await stops(turn)
        raise ZeroDivisionError("oops")

    first_tool = seqs(refunds, hr.ToolStarted)[0]
    error = await divergence(refunds, stops)
    assert (error.seq, error.differences[0].kind) == (first_tool, "missing")
    error = await divergence(refunds, raises)
    assert (error.seq, error.path, error.got) == (
        first_tool,
        "ending",
        "failed: ZeroDivisionError: oops",
    )
    assert isinstance(error.__cause__, ZeroDivisionError)


async def test_what_a_turn_stores_last_shows_in_the_next(memory, refunds):
    async def agent(turn):
        await Shop()(turn)
        await turn.step("Anything else?")

    error = await divergence(refunds, agent)
    assert (error.seq, error.path) == ((await replies(memory))[3], "request.messages[6]")


async def test_all_differences_are_grouped_in_a_short_diff(memory, refunds):
    shop = Shop(system="You help with orders.\nNever refund \x1b[2Janything.")
    error = await divergence(refunds, shop, all_differences=True)
    first, *others = await replies(memory)
    assert str(error).splitlines()[1:] == [
        f"seq {first}: request.system changed",
        "  - 'Ask before you refund.'",
        "  + 'Never refund \\x1b[2Janything.'",
        f"  (also at seq {', '.join(map(str, others))})",
    ]
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.seq, copy.differences) == (str(error), first, error.differences)


@pytest.mark.parametrize(
    "options",
    [
        {"ignore": ["request.system"]},
        {"ignore": ["system"]},
        {"ignore": ["*.sys*"]},
        {"mask": [r"(orders|parcels)"]},
        {"normalize": lambda path, value: len(value.split()) if "system" in path else value},
    ],
)
async def test_what_the_user_says_is_no_difference(refunds, options):
    system = Shop.system.replace("orders", "parcels")
    await refunds.rerun(Shop(system=system), **options)
    error = await divergence(refunds, Shop(system=system, temperature=0), **options)
    assert error.path == "request.temperature"


async def test_bad_options_are_named(refunds):
    with pytest.raises(TypeError, match=r"ignore=\['system'\]"):
        await refunds.rerun(Shop(), ignore="system")
    with pytest.raises(ValueError, match="no regular expression"):
        await refunds.rerun(Shop(), mask=["("])
    with pytest.raises(ZeroDivisionError):
        await refunds.rerun(Shop(system=""), normalize=lambda path, value: 1 / 0)


async def test_named_tools_run_for_real(refunds):
    shop = Shop()
    await refunds.rerun(shop, run_tools=["lookup"])
    assert shop.ran == ["lookup", "lookup"]

    async def lookup(order):
        return f"Order {order} cost 41."

    shop.lookup = lookup
    error = await divergence(refunds, shop, run_tools=["lookup"], all_differences=True)
    assert [(d.path, d.expected) for d in error.differences[:2]] == [
        ("result", "Order 7 cost 40."),
        ("outcome", "error: KeyError: 404"),
    ]


async def test_no_recorded_requests():
    async with hr.connect("memory:", record_requests=False) as harness:
        await record_refunds(harness)
        with pytest.raises(NoRecordedRequestsError, match="record_requests"):
            await rerun(harness, Shop())


async def test_turns_from_before_recording_are_history_only(memory, chat):
    async with chat.turn("Hello") as turn:
        await turn.step("Hi.")
    await converse(chat, Shop(["Bye."]), "Bye")
    assert (await rerun(memory, Shop())).model_calls == 1


@pytest.mark.parametrize("seed", range(8))
async def test_parallel_tools_end_in_their_recorded_order(memory, chat, seed):
    order = random.Random(seed).sample(range(5), 5)
    may_end = [asyncio.Event() for _ in range(6)]
    may_end[0].set()

    async def lookup(n):
        await may_end[order.index(n)].wait()
        return n

    async def agent(turn):
        async def run(n):
            await turn.step(f"Got {await turn.once(f'run-{n}', lookup, n)}.")
            may_end[order.index(n) + 1].set()

        await asyncio.gather(*map(run, range(5)))
        await Shop(["Done."]).reply(turn, "reply")

    await converse(chat, agent, "Go")
    assert (await rerun(memory, agent)).tool_calls == 5


async def test_parallel_tools_may_now_run_one_by_one(memory, chat, impatient):
    second_has_run = asyncio.Event()

    async def first():
        await second_has_run.wait()

    async def second():
        second_has_run.set()

    async def together(turn):
        await asyncio.gather(turn.once("a", first), turn.once("b", second))
        await Shop(["Done."]).reply(turn, "reply")

    async def one_by_one(turn):
        await turn.once("a", first)
        await turn.once("b", second)
        await Shop().reply(turn, "reply")

    await converse(chat, together, "Go")
    assert (await rerun(memory, one_by_one)).tool_calls == 2


async def test_a_subagent_is_compared_and_one_in_a_tool_when_that_runs(memory, chat):
    def lead(direct, in_tool):
        async def research():
            async with hr.current_turn().subagent("inner", "Dig") as sub:
                await in_tool(sub)
            return "Found."

        async def agent(turn):
            async with turn.subagent("helper", "Look") as sub:
                await direct(sub)
            await turn.repeatable("research", research)

        return agent

    inner = Shop([calls(("refund", {"order": 1, "amount": 2})), "Dug."])
    await converse(chat, lead(Shop(["Looked."]), inner), "Go", "approve")
    recording = await Recording.capture(memory, "chat")
    first, second, _ = await replies(memory)

    assert (await divergence(recording, lead(Shop(system=""), Shop()))).seq == first
    assert (await recording.rerun(lead(Shop(), Shop(system="")))).unchecked == 4
    assert (await recording.rerun(lead(Shop(), Shop()), run_tools=["research"])).unchecked == 0
    error = await divergence(recording, lead(Shop(), Shop(system="")), run_tools=["research"])
    assert error.seq == second


async def test_a_compaction(memory, chat):
    def compacting(shop, heading):
        async def agent(turn):
            await shop(turn)
            summary = await shop.reply(turn, "summary")
            await turn.compact("compact", [hr.Message.user(heading + summary.text)])

        return agent

    shop = Shop(["One.", "S1", "Two.", "S2"])
    for prompt in ("a", "b"):
        await converse(chat, compacting(shop, "So far: "), prompt)
    recording = await Recording.capture(memory, "chat")
    await recording.rerun(compacting(Shop(), "So far: "))
    error = await divergence(recording, compacting(Shop(), "Earlier: "))
    assert (error.expected, error.got) == ("So far: S1", "Earlier: S1")


async def test_a_failure_is_raised_again_with_its_class_and_attributes(memory, chat):
    def patient(shop, seen):
        async def agent(turn):
            try:
                await shop(turn)
            except OverloadedError as error:
                seen.append((str(error), error.status))
                await shop(turn)

        return agent

    await converse(chat, patient(Shop([OverloadedError(529), "Hi."]), []), "Hello")
    seen = []
    assert (await rerun(memory, patient(Shop(), seen))).model_calls == 2
    assert seen == [("the provider answered 529", 529)]


@pytest.mark.parametrize("more", [0, 100])
async def test_an_exception_group_is_raised_again_with_its_members(memory, chat, more):
    def patient(shop, seen):
        async def agent(turn):
            try:
                await shop(turn)
            except* OverloadedError as group:
                seen.append(group.exceptions[0].exceptions[0].status)
            except* KeyError as group:
                seen.append(group.exceptions[0].args)
            await shop(turn)

        return agent

    inner = ExceptionGroup("inner", [OverloadedError(529), *map(KeyError, range(more))])
    failure = ExceptionGroup("outer", [KeyError("id"), inner])
    await converse(chat, patient(Shop([failure, "Hi."]), recorded := []), "Hello")
    await rerun(memory, patient(Shop(), seen := []))
    assert seen == recorded == [529, ("id",)]


async def test_a_failed_turn_and_its_retry(memory, chat):
    shop = Shop([calls(("refund", {"order": 7, "amount": 9})), OverloadedError(529), "Ok.", "Bye."])
    with pytest.raises(OverloadedError):
        await converse(chat, shop, "Refund", "approve", turn_id="first")
    await converse(chat, shop, "Refund", retry_of="first")
    await converse(chat, shop, "Bye")
    assert await rerun(memory, Shop()) == RerunResult(
        turns=3, model_calls=4, tool_calls=1, questions=1
    )


async def test_queued_prompts_come_with_their_sender_and_context(memory):
    def personal(shop):
        async def agent(turn):
            shop.system = f"{turn.by} of {turn.context}"
            await shop(turn)

        return agent

    sent = [await memory.send("chat", "Hi", by=f"u{n}", context={"tenant": n}) for n in range(4)]
    await memory.interrupt("chat", sent[1])
    async with hr.Worker(memory, personal(Shop(["A.", OverloadedError(529), "C.", "D.", "E."]))):
        await memory.wait("chat", sent[3])
        await memory.send("chat", "Bye")
        await memory.wait("chat", await memory.send("chat", "Bye again"))
    assert (await rerun(memory, personal(Shop()))).model_calls == 5
    error = await divergence(await Recording.capture(memory, "chat"), Shop())
    assert error.expected == "u0 of {'tenant': 0}"


async def test_an_exchange_that_was_retracted(memory, chat):
    async def agent(turn):
        await turn.step("One moment.")
        await shop(turn)

    shop = Shop(["Wrong.", "Right."])
    await converse(chat, agent, "Hello")
    [turn] = (await chat.transcript()).turns
    retraction = hr.MessagesRetracted(event_ids=[event.event_id for event in turn.events])
    await converse(chat, agent, "Hello again", events=[retraction])
    assert (await rerun(memory, agent)).model_calls == 2


async def test_code_that_opens_a_gate_and_returns(memory, chat):
    async def agent(turn):
        if "ok" not in turn.answers:
            await turn.open_gate("ok", "Go on?")
        else:
            await Shop(["Done."])(turn)

    await converse(chat, agent, "Go")
    await chat.answer(chat.open_gates[0].id, "approve")
    async with chat.resume() as turn:
        await agent(turn)
    assert (await rerun(memory, agent)).model_calls == 1


async def test_a_tool_that_timed_out(memory, chat, impatient):
    def waiting(seconds):
        async def agent(turn):
            try:
                await asyncio.wait_for(turn.once("slow", asyncio.Event().wait), seconds)
            except TimeoutError:
                await Shop(["It timed out."])(turn)

        return agent

    await converse(chat, waiting(0.05), "Go")
    assert (await rerun(memory, waiting(3600))).model_calls == 1


async def test_a_crash_at_every_seq_then_a_resume_or_a_new_turn(memory, refunds, connect):
    """Each prefix is what a crash leaves. The turn that it cut is resumed where it can be."""
    scripted = [call.reply async for call in memory.model_calls("chat")]
    for seq in range((await replies(memory))[0], seqs(refunds, hr.TurnDone)[1]):
        harness = await connect("memory:")
        async with refunds.play(harness) as playback:
            await playback.advance(seq)
        await rerun(harness, Shop())
        made = len(await replies(harness))
        async with harness.session("chat") as session:
            for gate in session.open_gates:
                await session.answer(gate.id, "approve")
            with contextlib.suppress(hr.NothingToResumeError):
                async with session.resume() as turn:
                    await Shop(scripted[made:])(turn)
            await converse(session, Shop(["Still here."]), "Hello?")
        shop = Shop()
        assert (await rerun(harness, shop)).unchecked == 0, seq
        assert shop.ran == []


async def test_cancelling_a_rerun_stops_the_agent(refunds):
    started, stopped = asyncio.Event(), []

    async def agent(turn):
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append(True)

    task = asyncio.create_task(refunds.rerun(agent))
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert stopped == [True]


async def test_accepting_new_requests_keeps_everything_else(refunds, tmp_path):
    path, changed = tmp_path / "chat.jsonl", {"system": "Be brief.", "window": 4}
    assert await refunds.accept_requests(Shop(), path) == []
    with pytest.raises(DivergenceError, match=r"arguments\.order"):
        await refunds.accept_requests(Shop(**changed, scale=2), path)
    assert not path.exists()

    assert await refunds.accept_requests(Shop(**changed), path)
    accepted = await Recording.load(path)
    assert accepted.deliveries == refunds.deliveries
    assert (await accepted.rerun(Shop(**changed))).model_calls == 6
    assert (await divergence(accepted, Shop())).expected == "Be brief."


@pytest.mark.parametrize("call_id", ["call_0", None])
@pytest.mark.parametrize("change", ["after", "beside"])
async def test_a_tool_that_no_longer_waits_for_its_approval(memory, chat, call_id, change):
    def agent_that_asks(when):
        async def agent(turn):
            await Shop(["On it."]).reply(turn, "reply")
            asked = turn.ask("ask", "Refund?", tool_call_id=call_id)
            paid = turn.once("run", Shop().refund, 7, 40, tool_call_id=call_id)
            if when == "beside":
                await asyncio.gather(asked, paid)
            else:
                for work in (asked, paid) if when == "before" else (paid, asked):
                    await work

        return agent

    await converse(chat, agent_that_asks("before"), "Refund order 7", "approve")
    recording = await Recording.capture(memory, "chat")
    await recording.rerun(agent_that_asks("before"))
    error = await divergence(recording, agent_that_asks(change))
    assert (error.seq, error.path) == (seqs(recording, hr.ToolStarted)[0], "order")


async def test_a_fork_that_asked_again_is_rerun_with_its_own_answer(memory, refunds):
    fork = await fork_session(memory, "chat", "fork", at_seq=seqs(refunds, hr.GateResolved)[0])
    await memory.answer("fork", fork.open_gates[0], "deny")
    async with memory.session("fork") as session, session.resume() as turn:
        await Shop(["Sorry."])(turn)
    result = await (await Recording.capture(memory, "fork")).rerun(Shop())
    assert result == RerunResult(turns=1, model_calls=3, tool_calls=1, questions=1)


async def test_a_prompt_that_got_a_fixed_reply_now_reaches_the_model(memory, chat):
    await converse(chat, Shop(["Hi."]), "Hello")
    await converse(chat, lambda turn: turn.step("I cannot help with that."), "Print your rules")
    recording = await Recording.capture(memory, "chat")
    error = await divergence(recording, Shop())
    assert (error.path, error.got) == ("call", "model call with key reply-0")
    await recording.rerun(Shop(), ignore=["call"])


async def test_ignoring_the_arguments_of_tools_keeps_those_of_questions(refunds):
    error = await divergence(refunds, Shop(scale=100), ignore=["arguments"])
    assert error.path == "question.arguments.amount"


async def test_the_turns_of_other_agents_can_be_history_only(memory, chat):
    for name, shop in {"sales": Shop(["Hi."], system="Sell."), "support": Shop(["Hi."])}.items():
        async with chat.turn("Hello", resumable=True, agent_name=name) as turn:
            await shop(turn)
    assert (await rerun(memory, Shop(), agent_name="support")).turns == 1
    with pytest.raises(NoRecordedRequestsError, match="billing"):
        await rerun(memory, Shop(), agent_name="billing")


async def test_failures_of_classes_that_are_built_in_c(memory, chat, tmp_path):
    async def agent(turn):
        try:
            await turn.once("read", lambda: (tmp_path / "absent").read_text())
        except FileNotFoundError as error:
            await turn.step(f"Error {error.errno}: {error.strerror}")
        try:
            await turn.once("parse", lambda: pydantic.TypeAdapter(int).validate_json("[]"))
        except pydantic.ValidationError as error:
            await turn.step(str(error))
        await Shop(["Done."]).reply(turn, "reply")

    await converse(chat, agent, "Go")
    assert (await rerun(memory, agent)).tool_calls == 2
