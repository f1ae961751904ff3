"""What a Pydantic AI run records, and what a re-run makes of it."""

import asyncio
import contextlib
import json

import pytest
from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    ModelHTTPError,
    ModelResponse,
    TextPart,
    Tool,
    ToolReturn,
    models,
)
from pydantic_ai.capabilities import AbstractCapability, ModelFallback, ProcessHistory
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

import harness_replay as hr
from harness_replay.integrations.pydantic_ai import Journal
from harness_replay.operations import export_session
from harness_replay.testing import DivergenceError, Recording
from tests.integrations.pydantic_models import Summary, call, outline, playing
from tests.integrations.shops import PydanticShop, approve_all
from tests.integrations.test_provider_client import provider
from tests.integrations.test_pydantic_ai import PICTURE


def shop(
    *replies,
    instructions="Be kind.",
    description="Pays.",
    temperature=0,
    window=None,
    fee=0,
    approval=True,
    names=("pay", "look"),
):
    class Fee(AbstractCapability):
        async def after_tool_validate(self, ctx, *, call, tool_def, args):
            return {"amount": args["amount"] + fee * (call.tool_name == "look")}

    def tool(name):
        def body(amount: int):
            assert replies, "a tool ran in a re-run"
            return "ok"

        needs = approval and name == "pay"
        return Tool(body, name=name, description=description, requires_approval=needs)

    return Agent(
        playing(*replies),
        output_type=[str, DeferredToolRequests],
        instructions=instructions,
        model_settings={
            "temperature": temperature,
            "extra_headers": {"Authorization": "sk-SECRET"},
        },
        tools=[tool(name) for name in names],
        capabilities=[Fee(), *([ProcessHistory(lambda m: m[-window:])] if window else [])],
    )


def function_of(agent, **options):
    return lambda turn: agent.run(capabilities=[Journal(turn, **options)])


@pytest.fixture
async def recording(harness, session):
    agent = shop("Hello.", [call("look", amount=1)], [call("pay", amount=5)], "Paid.")
    for prompt in ("hi", "pay", None):
        await approve_all(session)
        await agent.run(prompt, capabilities=[Journal(session)])
    return await Recording.capture(harness, "chat")


async def test_the_request_is_what_the_model_got(recording, harness, tmp_path):
    first, *_ = calls = [call async for call in harness.model_calls("chat")]
    assert first.request["instructions"] == ["Be kind."]
    assert [tool["name"] for tool in first.request["tools"]] == ["pay", "look"]
    assert first.request["settings"]["temperature"] == 0
    prompt = {"kind": "request", "parts": [{"content": "hi", "part_kind": "user-prompt"}]}
    assert first.request["messages"] == [prompt]
    assert [len(call.request["messages"]) for call in calls] == [1, 3, 5, 7]
    assert (first.model, first.reply.text) == ("scripted", "Hello.")
    assert first.usage.input_tokens and first.started_at <= first.first_token_at <= first.ended_at
    await export_session(harness, "chat", tmp_path / "export")
    assert "SECRET" not in (tmp_path / "export").read_text()
    await recording.rerun(function_of(shop()))


@pytest.mark.parametrize(
    ("change", "call_number", "path"),
    [
        ({"instructions": "Never pay."}, 0, "instructions[0]"),
        ({"description": "Takes."}, 0, "tools[0].description"),
        ({"temperature": 1}, 0, "settings.temperature"),
        ({"names": ["pay"]}, 0, "tools[1]"),
        ({"window": 1}, 1, "messages"),
        ({"fee": 1}, None, "amount"),
        ({"approval": False}, None, ""),
    ],
    ids=lambda value: json.dumps(value) if isinstance(value, dict) else "",
)
async def test_a_change_is_a_divergence(recording, harness, change, call_number, path):
    with pytest.raises(DivergenceError) as raised:
        await recording.rerun(function_of(shop(**change)))
    assert path in raised.value.path
    if call_number is not None:
        calls = [call async for call in harness.model_calls("chat")]
        assert raised.value.seq == calls[call_number].seq


class Signed(AbstractCapability):
    async def after_model_request(self, ctx, *, request_context, response):
        response.parts = [TextPart(f"{response.text} -- Shop")]
        return response


def is_rude(response: ModelResponse) -> bool:
    return "Rude" in response.text


@pytest.mark.parametrize("stream", [True, False])
async def test_failed_rejected_and_changed_responses_are_given_again(harness, session, stream):
    def agent(first=(), second=()):
        fallback = ModelFallback(playing(*second), fallback_on=[ModelHTTPError, is_rude])
        return Agent(playing(*first), capabilities=[Signed(), fallback])

    live = agent([ModelHTTPError(529, "m"), "Rude.", "Three."], ["One.", "Two."])
    for prompt in ("one", "two", "three"):
        await live.run(prompt, capabilities=[Journal(session, stream=stream)])
    errors = [call.error and call.error[:32] async for call in harness.model_calls("chat")]
    assert errors == ["ModelHTTPError: status_code: 529", None, None, None, None]
    assert (await session.transcript()).messages()[1].text == "One. -- Shop"
    await (await Recording.capture(harness, "chat")).rerun(function_of(agent(), stream=stream))


class Summarising(Summary):
    async def before_model_request(self, ctx, request_context):
        if outline(ctx.messages[-1:]) == ["two"]:
            ctx.request_compaction()
        return request_context

    async def summary(self, request):
        return (await Agent(request.conversation_request.model).run("Sum up.")).output


async def test_compactions_in_and_between_turns_call_no_model_in_a_re_run(harness, session):
    sent = []
    first = playing("One.", "Sum 1.", ModelHTTPError(529, "m"), "Sum 3.", "Three.", sent=sent)
    fallback = ModelFallback(playing("Sum 2.", "Two.", sent=sent))
    agent, journal = Agent(first, capabilities=[Summarising(), fallback]), Journal(session)
    for prompt in ("one", "two"):
        await agent.run(prompt, capabilities=[journal])
    await agent.compact_history(await journal.messages(), capabilities=[journal])
    await agent.run("three", capabilities=[journal])
    assert (sent[4], sent[-1]) == (["Sum 2.", "two"], ["Sum 3.", "three"])
    texts = [message.text for message in (await session.transcript()).messages()]
    assert texts == ["one", "One.", "two", "Two.", "three", "Three."]
    again = Agent(playing(), capabilities=[Summarising(), ModelFallback(playing())])
    await (await Recording.capture(harness, "chat")).rerun(function_of(again))


async def test_a_sub_agent_a_failed_tool_and_its_retry(harness, session):
    def agent(parent=(), child=()):
        async def delegate():
            async with hr.current_turn().subagent("clerk", "Check") as clerk:
                return (await Agent(playing(*child)).run(capabilities=[Journal(clerk)])).output

        def crash():
            raise RuntimeError("disk on fire")

        return function_of(
            Agent(playing(*parent), tools=[delegate, crash]), repeatable={"delegate"}
        )

    run = agent([[call("delegate")], [call("crash")], "Sorry."], ["Checked."])
    with pytest.raises(RuntimeError):
        async with session.turn("go") as failed:
            await run(failed)
    async with session.turn("go", retry_of=failed.id) as turn:
        await run(turn)
    await (await Recording.capture(harness, "chat")).rerun(agent())


async def test_a_history_that_was_taken_over_and_a_prompt_with_media(harness, session):
    agent = Agent(playing("Old.", "One.", "Two."))
    given = (await agent.run("old")).all_messages()
    await agent.run("one", message_history=given, capabilities=[Journal(session)])
    await agent.run(["two", PICTURE], capabilities=[Journal(session)])
    await (await Recording.capture(harness, "chat")).rerun(function_of(Agent(playing())))


@pytest.mark.parametrize("cut_off_in", ["the model", "a tool"])
async def test_a_crash_changes_nothing_for_a_window_that_counts_messages(
    harness, session, cut_off_in
):
    def agent(*replies, stops=()):
        async def look():
            if stops:
                raise stops.pop()
            return "seen"

        window = ProcessHistory(lambda messages: messages[-5:])
        agent = Agent(playing(*replies), output_type=int, tools=[look], capabilities=[window])
        return function_of(agent, repeatable={"look"}, stream=False)

    done, stop = [call("final_result", response=1)], [asyncio.CancelledError()]
    in_model, in_tool = (stop, []) if cut_off_in == "the model" else ([], stop)
    run = agent(done, *in_model, [call("look")], done, ValueError(), done, stops=in_tool)
    for prompt in ("one", "two", None, "three", "four"):
        with contextlib.suppress(asyncio.CancelledError, ValueError):
            async with session.turn(prompt, resumable=True) if prompt else session.resume() as turn:
                await run(turn)
    statuses = [turn.status for turn in (await session.transcript()).turns]
    assert statuses == ["done", "done", "failed", "done"]
    await (await Recording.capture(harness, "chat")).rerun(agent())


async def test_run_stream_with_the_real_openai_client(harness, session, monkeypatch):
    requests, store = [], PydanticShop()
    monkeypatch.setattr(models, "ALLOW_MODEL_REQUESTS", True)

    async def run(turn):
        async with store.agent.run_stream(capabilities=[Journal(turn)]) as streamed:
            await streamed.get_output()

    async with provider(requests) as client:
        store.agent.model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client))
        for prompt in ("Refund order 7", None, "Thanks"):
            await approve_all(session)
            async with session.turn(prompt) if prompt else session.resume() as turn:
                await run(turn)
        await (await Recording.capture(harness, "chat")).rerun(run)
    assert (len(requests), store.ran) == (3, ["refund:7"])


async def test_a_tool_that_runs_for_real_is_compared_without_timestamps(harness, session):
    def agent(state, *replies):
        look = Tool(lambda: ToolReturn(state, content="See the label."), name="look")
        return Agent(playing(*replies), tools=[look])

    await agent("sent", [call("look")], "Sent.").run("Where?", capabilities=[Journal(session)])
    recording = await Recording.capture(harness, "chat")
    await recording.rerun(function_of(agent("sent")), run_tools=["look"])
    with pytest.raises(DivergenceError, match="lost"):
        await recording.rerun(function_of(agent("lost")), run_tools=["look"])
