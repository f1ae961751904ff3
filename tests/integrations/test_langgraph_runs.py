"""What `run` does with the features of LangGraph that the check suite does not reach."""

import asyncio
import contextlib
import operator
from datetime import timedelta
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, ModelRetryMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, ToolRuntime, tools_condition
from langgraph.types import Command, interrupt
from pydantic import BaseModel
from typing_extensions import TypedDict

import harness_replay as hr
from harness_replay import operations
from harness_replay.integrations.langgraph import JournalMiddleware, JournalModel, JournalSaver, run
from harness_replay.testing import DivergenceError, Recording
from tests.integrations.langgraph_shop import Chat, Model, shop, tools
from tests.integrations.write_samples import SAMPLES
from tests.support.providers.shop import shop_model

THREAD = {"configurable": {"thread_id": "chat"}}


@pytest.fixture
async def chat():
    async with hr.connect("memory:") as harness:
        yield Chat(harness)


def prompts(state):
    return [message.text for message in state["messages"] if isinstance(message, HumanMessage)]


async def test_tokens_reach_readers_before_their_step(chat):
    async def reply(history):
        return hr.Message.assistant("one two")

    async with chat.harness.session("chat") as session:
        live = session.subscribe()
        async with session.turn("hi") as turn:
            await run(shop(Model(reply=reply), chat.body), turn)
    seen = [getattr(event, "text", type(event).__name__) async for event, _ in live]
    assert seen[-4:] == ["one ", "two", "StepDone", "TurnDone"]


async def test_time_travel_and_edits_of_the_state_hold_for_later_turns(chat):
    agent = shop(Model(), chat.body, checkpointer=JournalSaver(chat.harness))
    await chat.say(agent, "one")
    after_one = await agent.aget_state(THREAD)
    await chat.say(agent, "two")
    assert prompts(await chat.say(agent, "other", config=after_one.config)) == ["one", "other"]
    await agent.aupdate_state(THREAD, {"messages": [HumanMessage("edit")]})
    assert prompts(await chat.say(agent, "three")) == ["one", "other", "edit", "three"]
    assert prompts(await chat.say(agent, "four")) == ["one", "other", "edit", "three", "four"]
    history = [state async for state in agent.aget_state_history(THREAD)]
    before_a_reply = [state for state in history if state.next == ("model",)][-1]
    assert prompts(await chat.say(agent, None, config=before_a_reply.config)) == ["one"]
    assert (await chat.shown())[-3:] == ["four", "Done.", "Done."]


async def test_a_thread_from_before_run_is_taken_over(chat):
    plain = shop(Model(), chat.body, journal=False, checkpointer=JournalSaver(chat.harness))
    await plain.ainvoke({"messages": "lookup:1"}, THREAD)
    assert prompts(await chat.say(shop(Model(), chat.body), "two")) == ["lookup:1", "two"]
    assert await chat.shown() == ["two", "Done."]


class Counted(MessagesState):
    turns: Annotated[int, operator.add]


async def test_a_retraction_takes_the_rest_of_the_state_back_too(chat):
    builder = StateGraph(Counted).add_node("count", lambda _: {"turns": 1})
    graph = builder.add_edge(START, "count").compile()
    for prompt in ("one", "two"):
        await chat.say(graph, prompt)
    started = (await chat.harness.transcript("chat")).turns[-1].events[0]
    async with chat.harness.session("chat") as session:
        await session.publish(hr.MessagesRetracted(event_ids=[started.event_id]))
    state = await chat.say(graph, "again")
    assert (prompts(state), state["turns"]) == (["one", "again"], 2)


class Order(TypedDict):
    order: int
    answers: list


async def test_each_interrupt_of_a_hand_built_graph_is_a_gate(chat):
    def ask(state):
        question = {"title": "How much?", "arguments": {"euros": 5}, "editable": ["euros"]}
        return {"answers": [interrupt("Sure?"), interrupt(question), interrupt([state["order"]])]}

    graph = StateGraph(Order).add_node(ask).add_edge(START, "ask").compile()
    asked, state = [], await chat.say(graph, "go", {"order": 7})
    for answer in ({}, {"arguments": {"euros": 3}}, {"action": "deny"}):
        assert state is None
        asked += [(gate.title, gate.body) for gate in await chat.harness.open_gates()]
        state = await chat.answer(graph, **answer)
    assert asked == [("Sure?", ""), ("How much?", ""), ("Go on?", "[7]")]
    assert state["answers"] == ["approve", {"euros": 3}, False]


def hand_built(model, body):
    async def think(state):
        return {"messages": [await JournalModel(model).bind_tools([]).ainvoke(state["messages"])]}

    node = ToolNode(tools(body), awrap_tool_call=JournalMiddleware().awrap_tool_call)
    builder = StateGraph(MessagesState).add_node(think).add_node("tools", node)
    builder.add_edge(START, "think").add_conditional_edges("think", tools_condition)
    return builder.add_edge("tools", "think").compile()


def as_a_node(model, body):
    builder = StateGraph(MessagesState).add_node("clerk", shop(model, body))
    return builder.add_edge(START, "clerk").compile()


@pytest.mark.parametrize("build", [hand_built, as_a_node])
async def test_a_hand_built_graph_is_shown_recorded_and_re_run(chat, build):
    for prompt in ("lookup:1", "bye"):
        await chat.say(build(Model(), chat.body), prompt, stream_nodes={"think"})
    assert await chat.shown() == ["lookup:1", "Wait.", "lookup 1 ok", "Done.", "bye", "Done."]
    await chat.rerun(build(Model(reply=None), chat.body))
    assert chat.ran == ["lookup"]


async def test_an_approval_inside_an_agent_that_a_tool_runs_survives_a_restart(chat):
    def desk(model):
        @tool
        async def clerk(order: int) -> str:
            """Ask the clerk."""
            given = {"messages": f"lookup:{order} / refund:{order}"}
            return (await shop(model, chat.body).ainvoke(given))["messages"][-2].text

        return shop(model, chat.body, more=[clerk])

    assert await chat.say(desk(Model()), "clerk:7") is None
    await chat.answer(desk(Model()), arguments={"order": 8})
    assert chat.ran == ["lookup", "refund"]
    _, _, result, _ = await chat.shown()
    assert result.endswith("refund 8 ok")
    await chat.rerun(desk(Model(reply=None)))
    assert chat.ran == ["lookup", "refund"]


async def test_a_tool_that_was_cut_off_after_its_own_interrupt_is_not_entered_again(chat):
    paying = asyncio.Event()

    @tool
    async def pay(order: int) -> str:
        """Pay."""
        chat.ran.append(interrupt("Pay?"))
        paying.set()
        await asyncio.Event().wait()

    async def begin():
        async with chat.harness.session("chat") as s, s.turn("pay:7", resumable=True) as turn:
            await run(agent, turn)

    agent = shop(Model(), chat.body, more=[pay])
    await begin()
    running = asyncio.create_task(chat.answer(agent))
    await paying.wait()
    running.cancel()
    await asyncio.wait([running])
    state = await chat.answer(agent)
    assert chat.ran == ["approve"]
    assert "Outcome unknown" in state["messages"][-2].text


@pytest.mark.parametrize("pauses", [True, False])
async def test_a_tools_own_interrupt_is_re_run_without_the_tool(chat, pauses):
    @tool
    async def pay(order: int) -> str:
        """Pay."""
        chat.ran.append(interrupt("Pay?"))
        return "paid"

    agent = shop(Model(), chat.body, more=[pay])
    if pauses:
        await chat.say(agent, "pay:7")
        await chat.answer(agent)
    else:
        async with chat.harness.session("chat") as session, session.turn("pay:7") as turn:
            await run(agent, turn)
            await session.answer(session.open_gates[0].id, "approve")
            await run(agent, turn)
    await chat.rerun(agent)
    assert chat.ran == ["approve"]


async def test_a_gate_shows_defaults_and_an_expired_one_runs_nothing(chat):
    @tool
    async def refund(order: int, euros: int = 10) -> str:
        """Refund."""
        pytest.fail("it ran")

    agent = shop(Model(), chat.body, more=[refund])
    state = await chat.say(agent, "refund:7", wait=True, deadline=timedelta(milliseconds=20))
    (call,) = (await chat.harness.transcript("chat")).turns[0].tool_calls
    assert call.gate.arguments == {"order": 7, "euros": 10}
    assert "Not run" in state["messages"][-2].text


async def test_a_command_and_an_artifact_are_used_again(chat):
    @tool
    async def count(order: int, runtime: ToolRuntime) -> Command:
        """Count."""
        chat.ran.append("count")
        said = ToolMessage("counted", tool_call_id=runtime.tool_call_id, artifact={"secret": b"\0"})
        return Command(update={"turns": order, "messages": [said]})

    agent, states = shop(Model(), chat.body, more=[count], state_schema=Counted), []

    async def again(turn):
        states.append(await run(agent, turn))

    await chat.say(agent, "count:3")
    await (await Recording.capture(chat.harness, "chat")).rerun(again)
    assert (states[0]["turns"], states[0]["messages"][2].artifact) == (3, {"secret": b"\0"})
    assert chat.ran == ["count"]
    await chat.rerun(agent, run_tools=["count"])
    assert chat.ran == ["count", "count"]


class Verdict(BaseModel):
    order: int


async def test_a_structured_response_is_the_turns_output(chat):
    async def reply(history):
        return hr.Message("assistant", [hr.ToolCallBlock("c", "Verdict", {"order": 7})])

    agent = shop(Model(reply=reply), chat.body, response_format=ToolStrategy(Verdict))
    assert (await chat.say(agent, "judge"))["structured_response"] == Verdict(order=7)
    assert (await chat.harness.transcript("chat")).turns[0].output == {"order": 7}
    await chat.rerun(agent)


async def test_a_reply_that_a_middleware_turns_down_leaves_the_screen(chat):
    replies = [OSError("overloaded"), "rude", "polite"]

    async def reply(history):
        if isinstance(text := replies.pop(0), Exception):
            raise text
        return hr.Message.assistant(text)

    class Picky(AgentMiddleware):
        async def awrap_model_call(self, request, handler):
            response = await handler(request)
            return await handler(request) if response.result[0].text == "rude" else response

    retry = ModelRetryMiddleware(initial_delay=0, jitter=False)
    agent = shop(Model(reply=reply), chat.body, before=[Picky(), retry])
    await chat.say(agent, "hi")
    assert await chat.shown() == ["hi", "polite"]
    await chat.rerun(agent)


async def test_no_fork_runs_the_approved_tool_without_a_new_answer(chat):
    agent = shop(Model(), chat.body)
    await chat.say(agent, "refund:7")
    await chat.answer(agent)
    asked_again = 0
    for seq in range(1, await chat.harness.store.tip("chat")):
        fork = await operations.fork_session(chat.harness, "chat", f"fork-{seq}", at_seq=seq)
        async with chat.harness.session(fork.session_id) as session:
            for turn_id in fork.paused_turns:
                async with asyncio.timeout(20), session.resume(turn_id) as turn:
                    await run(agent, turn)
                if session.open_gates:
                    asked_again += 1
                    await session.answer(session.open_gates[0].id, "deny")
                    async with session.resume(turn_id) as turn:
                        await run(agent, turn)
            async with session.turn("bye") as turn:
                assert prompts(await run(agent, turn))[-1] == "bye"
    assert (chat.ran, asked_again > 5) == (["refund"], True)


async def test_a_worker_that_closes_hands_the_turn_on_with_no_unknown_outcome(chat):
    looking, closing = asyncio.Event(), asyncio.Event()

    async def body(name, order):
        looking.set()
        await closing.wait()
        return await chat.body(name, order)

    async def agent(turn):
        await run(shop(Model(reply=shop_model), body), turn)

    async with hr.Worker(chat.harness, agent):
        turn_id = await chat.harness.send("chat", "lookup:1 / lookup:2")
        await looking.wait()
        asyncio.get_running_loop().call_later(0.05, closing.set)
    assert (await chat.harness.transcript("chat")).turns[0].status == "paused"
    async with hr.Worker(chat.harness, agent):
        turn = await chat.harness.wait("chat", turn_id)
    assert (turn.status, [call.state for call in turn.tool_calls]) == ("done", ["done", "done"])
    assert chat.ran == ["lookup", "lookup"]


@pytest.mark.parametrize("odd_one", ["failed", "changed", "another agent's"])
async def test_a_rerun_goes_on_after_a_turn_whose_recorded_checkpoints_it_copies(chat, odd_one):
    async def reply(history):
        if history[-1].text == "failed":
            raise OSError("overloaded")
        return await shop_model(history)

    agent = shop(Model(reply=reply), chat.body)
    for prompt in ("lookup:1", odd_one, "lookup:2", odd_one, "bye"):
        name = "other" if prompt == "another agent's" else "shop"
        with contextlib.suppress(OSError):
            async with chat.harness.session("chat") as s, s.turn(prompt, agent_name=name) as turn:
                # The re-run's checkpoints lack this, and so have fewer pieces.
                await run(agent, turn, config={"metadata": {"trace": prompt * 50}})

    async def changed(turn):
        wording = "Be brief." if turn.prompt == "changed" else None
        await run(shop(Model(reply=None), chat.body, system_prompt=wording), turn)

    recording, paths = await Recording.capture(chat.harness, "chat"), set()
    try:
        await recording.rerun(changed, agent_name="shop", all_differences=True)
    except DivergenceError as error:
        paths = {difference.path.partition("[")[0] for difference in error.differences}
    assert paths == ({"request.messages"} if odd_one == "changed" else set())


async def test_a_fork_runs_the_edits_of_its_own_answer(chat):
    agent = shop(Model(), chat.body)
    await chat.say(agent, "refund:7")
    await chat.answer(agent)
    seqs = {type(event): seq async for event, seq in chat.harness.history("chat")}
    fork = await operations.fork_session(chat.harness, "chat", "f", at_seq=seqs[hr.ToolStarted] - 1)
    await chat.harness.answer("f", fork.open_gates[0], "approve", arguments={"order": 8})
    async with chat.harness.session("f") as session, session.resume() as turn:
        assert (await run(agent, turn))["messages"][-2].text.startswith("refund 8 ok")


async def test_an_error_that_the_model_is_told_of_is_a_failed_call(chat):
    async def reply(history):
        call = hr.ToolCallBlock("c", "lookup", {"order": "seven"})
        return hr.Message("assistant", [call] if len(history) == 1 else [hr.TextBlock("Sorry.")])

    state = await chat.say(shop(Model(reply=reply), chat.body), "hi")
    events = [event async for event, _ in chat.harness.history("chat")]
    assert [event.outcome for event in events if isinstance(event, hr.ToolFinished)] == ["failed"]
    assert "valid integer" in state["messages"][-2].text


async def test_a_retry_after_another_turn_loses_neither(chat):
    failures = [OSError("overloaded")]

    async def reply(history):
        if history[-1].role == "tool" and failures:
            raise failures.pop()
        return await shop_model(history)

    agent = shop(Model(reply=reply), chat.body)
    with pytest.raises(OSError, match="overloaded"):
        await chat.say(agent, "lookup:1")
    await chat.say(agent, "between")
    failed = (await chat.harness.transcript("chat")).turns[0]
    async with hr.Worker(chat.harness, lambda turn: run(agent, turn)):
        await chat.harness.wait("chat", await chat.harness.retry("chat", failed.id))
    assert sorted(prompts(await chat.say(agent, "bye"))) == ["between", "bye", "lookup:1"]
    assert chat.ran == ["lookup"]


async def test_an_edit_of_the_state_during_a_pause_holds(chat):
    builder = StateGraph(Order).add_node("look", lambda _: {}).add_edge(START, "look")
    builder.add_node("ask", lambda state: {"answers": [interrupt("Sure?"), state["order"]]})
    graph = builder.add_edge("look", "ask").compile(JournalSaver(chat.harness))
    await chat.say(graph, "go", {"order": 7})
    await graph.aupdate_state(THREAD, {"order": 8})
    assert await chat.answer(graph) is None  # The node asks anew, since its state has changed.
    assert (await chat.answer(graph))["answers"] == ["approve", 8]


async def test_a_compaction_keeps_the_rest_of_the_state(chat):
    builder = StateGraph(Counted).add_node("count", lambda _: {"turns": 1})
    graph = builder.add_edge(START, "count").compile()
    await chat.say(graph, "one")
    async with chat.harness.session("chat") as session, session.turn() as turn:
        await turn.compact("summary", [hr.Message.user("so far")])
    state = await chat.say(graph, "two")
    assert (prompts(state), state["turns"]) == (["so far", "two"], 2)


async def test_the_next_turn_has_a_result_that_a_failed_one_never_showed(chat):
    looked = asyncio.Event()

    class Noting(AgentMiddleware):
        async def awrap_tool_call(self, request, handler):
            result = await handler(request)
            looked.set()
            return result

    async def body(name, order):
        if order == 13:
            await looked.wait()
            raise KeyError(order)
        return await chat.body(name, order)

    agent = shop(Model(), body, before=[Noting()])
    with pytest.raises(KeyError):
        await chat.say(agent, "lookup:13 lookup:1")
    state = await chat.say(agent, "bye")
    results = [message.text for message in state["messages"] if isinstance(message, ToolMessage)]
    assert results == ["The tool ran and failed.", "lookup 1 ok"]


async def test_a_node_that_was_cut_off_after_its_model_call_does_not_make_it_again(chat):
    async def reply(history):
        chat.ran.append("model")
        return hr.Message.assistant("Hello.")

    async def think(state):
        said = await JournalModel(Model(reply=reply)).ainvoke(state["messages"])
        if not replied.is_set():
            replied.set()
            await asyncio.Event().wait()
        return {"messages": [said]}

    async def begin():
        async with chat.harness.session("chat") as s, s.turn("hi", resumable=True) as turn:
            await run(graph, turn)

    replied = asyncio.Event()
    graph = StateGraph(MessagesState).add_node(think).add_edge(START, "think").compile()
    running = asyncio.create_task(begin())
    await replied.wait()
    running.cancel()
    await asyncio.wait([running])
    await chat.answer(graph)
    assert (await chat.shown(), chat.ran) == (["hi", "Hello."], ["model"])


async def test_a_denial_holds_for_an_agent_without_the_middleware(chat):
    agent = shop(Model(), chat.body, journal=False)
    await chat.say(agent, "refund:7")
    state = await chat.answer(agent, "deny", text="Too old.")
    assert (chat.ran, state["messages"][-2].text.endswith("Too old.")) == ([], True)


async def test_a_models_secret_settings_are_not_recorded(chat):
    model = Model().bind(top_p=1, extra_headers={"x-tenant": "s3"}, options={"db_secret": "s3"})

    async def think(state):
        return {"messages": [await JournalModel(model).ainvoke(state["messages"])]}

    await chat.say(
        StateGraph(MessagesState).add_node(think).add_edge(START, "think").compile(), "hi"
    )
    (call,) = [call async for call in chat.harness.model_calls("chat")]
    assert call.request["settings"] == {"top_p": 1, "options": {}}


async def test_a_stored_sample_goes_on(chat):
    """It has a finished turn, and one that waits to refund order 3."""
    await operations.import_session(chat.harness, SAMPLES / "langgraph.v1.jsonl")
    state = await chat.answer(shop(Model(), chat.body))
    results = [message.text for message in state["messages"] if isinstance(message, ToolMessage)]
    assert (results, chat.ran) == (["lookup 1 ok", "lookup 2 ok", "refund 3 ok"], ["refund"])
    assert len(prompts(await chat.say(shop(Model(), chat.body), "bye"))) == 3


async def test_misuse_is_explained(chat):
    agent = shop(Model(), chat.body)
    with pytest.raises(hr.TurnStateError, match="needs a turn"):
        await agent.ainvoke({"messages": "hi"})
    with pytest.raises(TypeError, match="InMemorySaver would be ignored"):
        await chat.say(create_agent(Model(), checkpointer=InMemorySaver()), "hi")
    with pytest.raises(ValueError, match=r"call interrupt\(\)"):
        await chat.say(create_agent(Model(), interrupt_before=["model"]), "hi")
    for given in ("hi", Command(resume=True)):
        with pytest.raises(TypeError, match="input is a dict"):
            await chat.say(agent, "hi", given)
    async with chat.harness.session("chat") as session:
        with pytest.raises(TypeError, match="needs a turn, not Session"):
            await run(agent, session)
    with pytest.raises(ValueError, match="leave thread_id out"):
        await chat.say(agent, "hi", config={"configurable": {"thread_id": "other"}})
    with pytest.raises(ValueError, match="no checkpoint 'nope'"):
        await chat.say(agent, "hi", config={"configurable": {"checkpoint_id": "nope"}})
