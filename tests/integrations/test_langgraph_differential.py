"""A real `ChatOpenAI` sends the same requests with the journal as with LangGraph's own saver."""

import pytest
from langchain.agents.middleware import SummarizationMiddleware
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

import harness_replay as hr
from harness_replay.integrations.langgraph import JournalModel, run
from harness_replay.testing import DivergenceError, Recording
from tests.integrations.langgraph_shop import noting, shop
from tests.support.providers import KEY, Provider, shop_model

EDIT = {"type": "edit", "edited_action": {"name": "refund", "args": {"order": 9}}}
# A prompt, LangChain's decision, and the same as a gate's answer.
TALK = [
    ("hello", None, None),
    ("lookup:1 search:2 / refund:3", {"type": "approve"}, {"action": "approve"}),
    ("refund:4 lookup:4", {"type": "reject", "message": "no"}, {"action": "deny", "text": "no"}),
    ("refund:5", EDIT, {"action": "approve", "arguments": {"order": 9}}),
    ("nosuchtool:6", None, None),
    ("bye", None, None),
]


async def model(history):
    if "<messages>" in history[-1].text:
        return hr.Message.assistant(f"A summary of {len(history[-1].text)} characters.")
    return await shop_model(history)


def agent_for(provider, api, summarize, *, journal, ran=lambda name: None, **options):
    options = {"system_prompt": "Be brief.", "temperature": 0} | options
    chat = ChatOpenAI(
        model="shop",
        use_responses_api=api == "responses",
        temperature=options.pop("temperature"),
        default_headers={"x-key": KEY},
        **provider.openai,
    )
    summarizer = SummarizationMiddleware(
        JournalModel(chat) if journal else chat, trigger=("messages", 9), keep=("messages", 6)
    )
    return shop(chat, noting(ran), before=[summarizer] * summarize, journal=journal, **options)


async def talk_without(agent, stream):
    config = {"configurable": {"thread_id": "chat"}}
    for prompt, decision, _ in TALK:
        inputs = [{"messages": prompt}] + [Command(resume={"decisions": [decision]})] * bool(
            decision
        )
        for given in inputs:
            await agent.ainvoke(given, config, stream_mode="messages" if stream else "values")


async def talk_with(harness, agent, stream):
    for prompt, _, answer in TALK:
        async with harness.session("chat") as session, session.turn(prompt) as turn:
            await run(agent, turn, stream=stream)
        if answer:
            (gate,) = await harness.open_gates("chat")
            await harness.answer("chat", gate.id, **answer)
            async with harness.session("chat") as session, session.resume() as turn:
                await run(agent, turn, stream=stream)


@pytest.mark.parametrize(
    ("api", "stream", "summarize"),
    [("chat", True, False), ("chat", False, True), ("responses", True, False)],
)
async def test_the_model_gets_equal_requests(api, stream, summarize):
    async with Provider(model) as theirs:
        saver = InMemorySaver()
        await talk_without(
            agent_for(theirs, api, summarize, journal=False, checkpointer=saver), stream
        )
    async with Provider(model) as ours, hr.connect("memory:") as harness:
        await talk_with(harness, agent_for(ours, api, summarize, journal=True), stream)
        shown = (await harness.transcript("chat")).messages()
    assert ours.requests == theirs.requests
    assert ("A summary of" in str(ours.requests[-1])) == summarize
    assert [m.text for m in shown if m.role == "user"] == [prompt for prompt, *_ in TALK]
    assert {m.text for m in shown if m.role == "assistant"} == {"Wait.", "Done."}


async def test_a_recording_is_re_run_with_the_provider_stopped(tmp_path):
    async with hr.connect(tmp_path) as harness:
        async with Provider(model) as provider:
            await talk_with(harness, agent_for(provider, "chat", True, journal=True), True)
        recording = await Recording.capture(harness, "chat")
    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(KEY.encode() in data for data in files)

    async def rerun(**options):
        agent = agent_for(provider, "chat", True, journal=True, ran=pytest.fail, **options)
        await recording.rerun(lambda turn: run(agent, turn))

    await rerun()
    with pytest.raises(DivergenceError, match="Never refund"):
        await rerun(system_prompt="Never refund.")
    with pytest.raises(DivergenceError, match="temperature"):
        await rerun(temperature=1)
