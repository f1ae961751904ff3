"""Graphs as people build them by hand: their states, questions, guardrails and parallel tasks."""

import asyncio
import functools
import operator
from datetime import timedelta
from typing import Annotated, Literal

import pytest
from langchain.agents.middleware import ModelCallLimitMiddleware, PIIMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import AIMessage, RemoveMessage, convert_to_messages
from langchain_core.tools import tool
from langgraph.channels import DeltaChannel
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.types import RetryPolicy, Send, interrupt
from pydantic import BaseModel
from typing_extensions import TypedDict

import harness_replay as hr
from harness_replay.integrations.langgraph import JournalModel, run
from tests.integrations.langgraph_shop import Chat, Model, shop
from tests.support.providers.shop import shop_model


@pytest.fixture
async def chat():
    async with hr.connect("memory:") as harness:
        yield Chat(harness)


def chain(*nodes, state=MessagesState, **options):
    builder, before = StateGraph(state), START
    for place, node in enumerate(nodes):
        builder.add_node(f"n{place}", node, **options).add_edge(before, before := f"n{place}")
    return builder.compile()


def texts(state):
    return [message.text for message in convert_to_messages(state["messages"])]


async def echo(history):
    return hr.Message.assistant(f"re {history[-1].text}")


class Verdict(BaseModel):
    order: int


async def judge(history):
    return hr.Message("assistant", [hr.ToolCallBlock("c", "Verdict", {"order": 7})])


async def test_a_turn_holds_one_run(chat):
    agent = shop(Model(), chat.body)
    async with chat.harness.session("chat") as session, session.turn("refund:1") as turn:
        paused, refusal = await asyncio.gather(
            run(agent, turn), run(agent, turn), return_exceptions=True
        )
        assert (paused, type(refusal)) == (None, hr.TurnStateError)
        await session.answer(session.open_gates[0].id, "approve")
        await run(agent, turn)
        with pytest.raises(hr.TurnStateError, match="holds one run"):
            await run(chain(lambda _: {}), turn)
    assert texts(await chat.say(agent, "bye"))[-3:] == ["Done.", "bye", "Done."]


async def test_what_a_turn_says_after_its_run_reaches_the_next_one(chat):
    graph = shop(Model(reply=echo), chat.body)

    async def agent(turn):
        await run(graph, turn)
        await turn.step("Signed.", key="signature")
        await turn.open_gate("more", "More?")

    async with chat.harness.session("chat") as session:
        async with session.turn("hi") as turn:
            await agent(turn)
        await session.answer(session.open_gates[0].id, "deny")
        async with session.resume() as turn:
            await agent(turn)
    assert texts(await chat.say(graph, "bye")) == ["hi", "re hi", "Signed.", "bye", "re bye"]


async def test_a_tool_runs_a_graph_as_a_sub_agent(chat):
    @tool
    async def pay(order: int) -> str:
        """Pay."""
        async with hr.current_turn().subagent("clerk", f"lookup:{order}") as clerk:
            return texts(await run(shop(Model(), chat.body), clerk))[-2]

    agent = shop(Model(), chat.body, more=[pay])
    async with chat.harness.session("chat") as session:
        live = session.subscribe()
        async with session.turn("pay:1") as turn:
            assert texts(await run(agent, turn)) == ["pay:1", "Wait.", "lookup 1 ok", "Done."]
    tokens = [event.text async for event, _ in live if isinstance(event, hr.TokenDelta)]
    assert tokens == ["Wait.", "Wait.", "Done.", "Done."]
    await chat.rerun(agent, run_tools=["pay"])
    assert chat.ran == ["lookup"]


DELTAS = DeltaChannel(lambda old, writes: functools.reduce(operator.add, writes, old))


@pytest.mark.parametrize("reducer", [add_messages, operator.add, DELTAS, None])
async def test_messages_are_shown_kept_and_compacted_under_any_reducer(chat, reducer):
    def saying(message):
        return lambda state: {"messages": [*([] if reducer else state["messages"]), message()]}

    def ask(state):
        interrupt("Go on?")

    class State(TypedDict):
        messages: Annotated[list, reducer] if reducer else list

    forms = [lambda: AIMessage("a"), lambda: {"role": "assistant", "content": "b"}]
    last = [lambda: ("ai", "a"), lambda: AIMessage("")]
    graph = chain(*map(saying, forms), ask, *map(saying, last), state=State)
    for prompt in ("one", "two"):
        await chat.say(graph, prompt)
        final = await chat.answer(graph)
    assert texts(final) == ["one", "a", "b", "a", "two", "a", "b", "a", ""]
    shown = (await chat.harness.transcript("chat")).messages()
    assert [message.text for message in shown if message.blocks] == texts(final)[:-1]
    async with chat.harness.session("chat") as session, session.turn("three") as turn:
        await turn.compact("summary", [hr.Message.user("so far")])
        await run(graph, turn)
    assert texts(await chat.answer(graph)) == ["so far", "a", "b", "a", ""]


async def test_messages_in_the_input_take_the_place_of_the_prompt(chat):
    agent, given = shop(Model(reply=echo), None), [("ai", "Hello."), ("user", "order 7: hi")]
    state = await chat.say(agent, "hi", {"messages": given})
    assert texts(state) == ["Hello.", "order 7: hi", "re order 7: hi"]
    assert await chat.shown() == ["hi", "re order 7: hi"]


async def test_a_removed_prompt_does_not_bring_old_replies_back(chat):
    def guard(state):
        prompt = state["messages"][-1]
        return {"messages": [RemoveMessage(prompt.id)] if prompt.text == "bad" else []}

    graph = chain(guard, lambda state: {"messages": [AIMessage(str(len(state["messages"])))]})
    for prompt in ("good", "bad"):
        await chat.say(graph, prompt)
    assert await chat.shown() == ["good", "1", "bad", "2"]


@pytest.mark.parametrize(("place", "as_a_node"), [("after", False), ("before", True)])
async def test_a_reply_that_a_guardrail_rewrites_is_replaced(chat, place, as_a_node):
    async def reply(history):
        calls = [b for b in (await shop_model(history)).blocks if isinstance(b, hr.ToolCallBlock)]
        return hr.Message("assistant", [hr.TextBlock("Ask a@example.com"), *calls])

    guard = {place: [PIIMiddleware("email", apply_to_output=True)]}
    agent, safe = shop(Model(reply=reply), chat.body, **guard), "Ask [REDACTED_EMAIL]"
    agent = chain(agent) if as_a_node else agent
    await chat.say(agent, "refund:7")
    state = await chat.answer(agent)
    assert await chat.shown() == texts(state) == ["refund:7", safe, "refund 7 ok", safe]
    (call,) = (await chat.harness.transcript("chat")).turns[0].tool_calls
    assert (call.state, call.answer.approved) == ("done", True)
    assert texts(await chat.say(agent, "bye")) == await chat.shown()
    await chat.rerun(agent)
    assert chat.ran == ["refund"]


async def test_an_earlier_structured_response_is_not_a_later_turns_output(chat):
    limit = ModelCallLimitMiddleware(thread_limit=1)
    agent = shop(Model(reply=judge), None, before=[limit], response_format=ToolStrategy(Verdict))
    for prompt in ("one", "two"):
        await chat.say(agent, prompt)
    turns = (await chat.harness.transcript("chat")).turns
    assert [turn.output for turn in turns] == [{"order": 7}, None]


async def test_an_entrypoint_is_resumed_and_gives_its_value(chat):
    @task
    async def price(order):
        chat.ran.append(order)
        return 40

    @entrypoint()
    async def refund(given):
        euros = await price(given["order"])
        return f"paid {euros}" if interrupt("Pay?") else "kept"

    assert await chat.say(refund, "go", {"order": 7}) is None
    assert (await chat.answer(refund), chat.ran) == ("paid 40", [7])


def asking(chat, value="Well?", schema=None):
    return chain(lambda _: chat.ran.append(interrupt(value, response_schema=schema)))


@pytest.mark.parametrize(
    ("value", "schema", "action", "text", "returned"),
    [
        ("Pay?", None, "deny", "No.", False),
        ({"title": "Where?", "actions": ["answer"]}, None, "answer", "Oslo", "Oslo"),
        ({"title": "How?", "actions": ["air", "sea"]}, None, "sea", "Cheaper.", "sea"),
        ("Pay?", bool, "approve", None, True),
        ("Pay?", bool, "deny", None, False),
        ("How?", Literal["air", "deny"], "deny", None, "deny"),
        ("Code?", str, "answer", "0042", "0042"),
        ("How many?", int, "answer", "42", 42),
        ("Which?", Verdict, "answer", '{"order": 7}', Verdict(order=7)),
    ],
)
async def test_what_an_interrupt_returns(chat, value, schema, action, text, returned):
    graph = asking(chat, value, schema)
    await chat.say(graph, "go")
    await chat.answer(graph, action, text=text)
    assert [(type(each), each) for each in chat.ran] == [(type(returned), returned)]


async def test_a_question_that_expires_is_false(chat):
    await chat.say(asking(chat), "go", wait=True, deadline=timedelta(milliseconds=1))
    assert chat.ran == [False]


async def test_an_answer_that_does_not_fit_is_asked_for_again(chat):
    graph = asking(chat, schema=Verdict)
    await chat.say(graph, "go")
    for text, problem in [("seven", "(Input should be"), ("{}", "order (Field required)")]:
        assert await chat.answer(graph, "answer", text=text) is None
        (gate,) = await chat.harness.open_gates("chat")
        assert f"An answer did not fit: {problem}" in gate.body
    await chat.answer(graph, "answer", text='{"order": 7}')
    assert chat.ran == [Verdict(order=7)]


@pytest.mark.parametrize("nested", [True, False])
async def test_parallel_tasks_are_re_run_in_any_order(chat, nested):
    def fan(order):
        done = {name: asyncio.Event() for name in order}

        async def work(state):
            name = state["messages"][0].text
            for earlier in order[: order.index(name)]:
                await done[earlier].wait()
            reply = await JournalModel(Model(reply=echo)).ainvoke(name)
            done[name].set()
            return {"messages": [reply]}

        def spread(_):
            return [Send("work", {"messages": convert_to_messages([name])}) for name in "abc"]

        builder = StateGraph(MessagesState).add_node("work", chain(work) if nested else work)
        return builder.add_conditional_edges(START, spread).compile()

    await chat.say(fan("abc"), "go")
    assert await chat.shown() == ["go", "re a", "re b", "re c"]
    await chat.rerun(fan("bac"))


async def test_a_call_that_is_tried_again_never_gets_its_neighbours_reply(chat):
    answered, failures = asyncio.Event(), [OSError("overloaded")]

    async def reply(history):
        if history[-1].text == "a" and failures:
            await answered.wait()
            raise failures.pop()
        answered.set()
        return await echo(history)

    async def both(_):
        model = JournalModel(Model(reply=reply))
        asks = (model.with_fallbacks([model]).ainvoke(name) for name in "ab")
        return {"messages": await asyncio.gather(*asks)}

    assert texts(await chat.say(chain(both), "go")) == ["go", "re a", "re b"]


async def test_a_node_that_is_retried_asks_the_model_again(chat):
    replies = ["seven", "7"]

    async def reply(history):
        return hr.Message.assistant(replies.pop(0))

    async def count(_):
        chat.ran.append(int((await JournalModel(Model(reply=reply)).ainvoke("How many?")).text))

    policy = RetryPolicy(initial_interval=0, jitter=False, retry_on=ValueError)
    await chat.say(chain(count, retry_policy=policy), "go")
    await chat.rerun(chain(count, retry_policy=policy))
    assert chat.ran == [7, 7]


async def test_structured_output_goes_outside_a_journal_model(chat):
    def using(model):
        async def node(_):
            chat.ran.append(await model.ainvoke("Which?"))

        return chain(node)

    await chat.say(using(JournalModel(Model(reply=judge)).with_structured_output(Verdict)), "go")
    assert chat.ran == [Verdict(order=7)]
    with pytest.raises(TypeError, match="wrap the model first"):
        await chat.say(
            using(JournalModel(Model(reply=judge).with_structured_output(Verdict))), "go"
        )
