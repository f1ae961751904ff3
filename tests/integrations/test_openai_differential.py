"""A model gets equal requests with the journal, with `SQLiteSession`, and in a re-run."""

import contextlib
from types import SimpleNamespace

import agents
import pytest
from agents import Agent, GuardrailFunctionOutput, RunConfig, Runner, SQLiteSession
from agents.extensions.handoff_filters import remove_all_tools
from agents.memory import OpenAIResponsesCompactionSession
from agents.run import ModelInputData

from harness_replay.integrations.openai_agents import JournalSession, run
from harness_replay.testing import Recording
from tests.integrations import openai_desks as desks
from tests.integrations.openai_desks import ORDER, item, steps, tool
from tests.integrations.shops import approve_all

PROMPTS = ["one", "two", "three"]
TRIPWIRES = (agents.OutputGuardrailTripwireTriggered, agents.ToolOutputGuardrailTripwireTriggered)


def single(*responses, tools=(), **options):
    def make(inside, requests):
        model = steps("a", *responses, inside=inside, requests=requests)
        return Agent(name="a", model=model, tools=[make(inside) for make in tools], **options)

    return make


def one_tool(result=None, agent=(), **options):
    made = [lambda inside: tool("work", inside, result, **options)]
    return single([("work", ORDER)], tools=made, **dict(agent))


@agents.output_guardrail
def refuses_secrets(context, agent, output):
    return GuardrailFunctionOutput(None, "SECRET" in output)


@agents.tool_output_guardrail
def masks(data):
    return agents.ToolGuardrailFunctionOutput.reject_content("masked")


@agents.tool_output_guardrail
def stops(data):
    return agents.ToolGuardrailFunctionOutput.raise_exception()


def shouts(data):
    return ModelInputData(data.model_data.input[-9:], data.model_data.instructions.upper())


def rewrites(history, new):
    return [*history, {"role": "user", "content": new[0]["content"] + "!"}]


REASONING = item({"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "x"})
SEARCH = {"type": "web_search_call", "id": "ws", "status": "completed"}
HOSTED = item(SEARCH | {"action": {"type": "search", "query": "q"}})
WORK = [lambda inside: tool("work", inside)]
GUARDED = {"output_guardrails": [refuses_secrets]}
IMAGE = agents.ToolOutputImage(image_url="data:image/png;base64,aGk=")

CONVERSATIONS = {
    "approval beside a sibling": (desks.shop, {}),
    "handoff": (desks.triage, {}),
    "handoff filter": (lambda *a: desks.triage(*a, input_filter=remove_all_tools), {}),
    "nested handoff history": (desks.triage, {"nest_handoff_history": True}),
    "agent as a tool": (desks.desk, {}),
    "streamed agent as a tool": (lambda *a: desks.desk(*a, on_stream=lambda event: None), {}),
    "window": (desks.shop, {"session_settings": {"limit": 5}}),
    "input filter": (desks.shop, {"call_model_input_filter": shouts}),
    "input callback": (desks.shop, {"session_input_callback": rewrites}),
    "hosted tool": (single([HOSTED, ("work", ORDER)], tools=WORK), {}),
    "reasoning without ids": (
        single([REASONING, ("work", ORDER)], tools=WORK),
        {"reasoning_item_id_policy": "omit"},
    ),
    "image": (one_tool(IMAGE), {}),
    "tuple": (one_tool((1, 2.5)), {}),
    "failure": (one_tool(OSError("down")), {}),
    "formatted failure": (one_tool(OSError("down")), {"tool_error_formatter": lambda a: "Oh."}),
    "own failure text": (
        one_tool(OSError("down"), failure_error_function=lambda _, e: repr(e)),
        {},
    ),
    "masked result": (one_tool("SECRET", tool_output_guardrails=[masks]), {}),
    "refused result": (one_tool("SECRET", tool_output_guardrails=[stops]), {}),
    "refused answer": (one_tool("SECRET", GUARDED), {}),
    "refused result as the answer": (
        one_tool("SECRET", GUARDED | {"tool_use_behavior": "stop_on_first_tool"}),
        {},
    ),
}


async def without_journal(agent, session, stream, *, saves=False, **options):
    for given in PROMPTS:
        with contextlib.suppress(*TRIPWIRES):
            while given is not None:
                if stream:
                    result = Runner.run_streamed(agent, given, session=session, **options)
                    async for _ in result.stream_events():
                        pass
                else:
                    result = await Runner.run(agent, given, session=session, **options)
                given = result.to_state() if result.interruptions else None
                if saves and given is not None:  # Saving spells a summary's text another way.
                    given = await agents.RunState.from_json(agent, given.to_json())
                for interruption in given.get_interruptions() if given else ():
                    given.approve(interruption)


async def with_journal(agent, session, items, **options):
    for prompt in PROMPTS:
        with contextlib.suppress(*TRIPWIRES):
            result = await run(agent, prompt, session=items, **options)
            while result.interruptions:
                await approve_all(session)
                result = await run(agent, session=items, **options)


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("name", CONVERSATIONS)
async def test_the_model_gets_equal_requests(harness, session, name, stream):
    make, config = CONVERSATIONS[name]
    theirs, ours, calls = [], [], []
    options = {"stream": stream, "run_config": RunConfig(**config)}
    with contextlib.closing(SQLiteSession("chat")) as sqlite:
        saves = "nest_handoff_history" in config
        await without_journal(make(lambda name: None, theirs), sqlite, saves=saves, **options)
    await with_journal(make(calls.append, ours), session, session, **options)
    assert len(ours) >= len(PROMPTS)
    assert ours == theirs
    recorded = [call.request["input"] async for call in harness.model_calls("chat")]
    assert recorded == [input for _, input, _ in ours]
    assert "SECRET" not in str((await session.transcript()).messages()) or name == "refused answer"

    calls.clear()
    again = make(calls.append, [])
    recording = await Recording.capture(harness, "chat")
    await recording.rerun(lambda turn: run(again, session=turn, **options))
    assert calls == []


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
async def test_the_sdks_compaction_changes_requests_and_not_the_transcript(session, stream):
    async def compact(*, input, **_):
        summary = {"type": "compaction", "id": f"cmp_{len(input)}", "encrypted_content": "z"}
        return SimpleNamespace(output=[summary], usage=None)

    def compacting(items):
        return OpenAIResponsesCompactionSession(
            "chat",
            items,
            client=SimpleNamespace(responses=SimpleNamespace(compact=compact)),
            compaction_mode="input",
            should_trigger_compaction=lambda found: len(found["session_items"]) > 6,
        )

    theirs, ours, make = [], [], one_tool()
    with contextlib.closing(SQLiteSession("chat")) as sqlite:
        await without_journal(make(lambda name: None, theirs), compacting(sqlite), stream)
    items = compacting(JournalSession(session))
    await with_journal(make(lambda name: None, ours), session, items, stream=stream)
    assert ours == theirs
    assert ours[-1][1][0]["type"] == "compaction"
    assert len((await session.transcript()).messages()) == 4 * len(PROMPTS)
    await items.clear_session()
    assert ((await session.transcript()).messages(), await items.get_items()) == ([], [])
