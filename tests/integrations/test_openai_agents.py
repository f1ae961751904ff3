"""What is particular to the OpenAI Agents SDK's runs."""

import asyncio
import dataclasses
import threading
from pathlib import Path

import msgspec
import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    OutputGuardrailTripwireTriggered,
    RunConfig,
    RunContextWrapper,
    RunHooks,
    ShellTool,
    ToolOutputImage,
    UserError,
    function_tool,
    handoff,
    output_guardrail,
)
from agents.testing import ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseFunctionShellToolCall, ResponseReasoningItem

import harness_replay as hr
from harness_replay.integrations.openai_agents import JournalSession, run
from tests.integrations.shops import OpenAIShop, approve_all, prompts, told

streams = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


@pytest.fixture
def shop():
    return OpenAIShop()


async def cut_off(shop, point, running):
    reached = shop.stall(point)
    task = asyncio.create_task(running)
    await asyncio.wait([task, asyncio.create_task(reached.wait())], return_when="FIRST_COMPLETED")
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def calls(session):
    return [(c.name, c.status) for t in (await session.transcript()).turns for c in t.tool_calls]


@streams
async def test_reasoning_and_media_come_back_and_stay_private(harness, session, stream):
    reasoning = ResponseReasoningItem(
        id="rs_PROVIDER",
        type="reasoning",
        summary=[{"type": "summary_text", "text": "Hmm."}],
        encrypted_content="SIGNATURE",
    )
    model = ScriptedModel(
        [[reasoning, function_call("photo", {}, call_id="c1")], *[[assistant_message("Nice.")]] * 2]
    )
    url = "data:image/png;base64,PIXELS"

    @function_tool(needs_approval=True)
    def photo() -> ToolOutputImage:
        return ToolOutputImage(image_url=url)

    agent = Agent(name="shop", model=model, tools=[photo])
    content = [{"type": "input_text", "text": "Look"}, {"type": "input_image", "image_url": url}]
    prompt = [{"role": "developer", "content": "SECRET"}, {"role": "user", "content": content}]
    await run(agent, prompt, session=session, stream=stream)
    await approve_all(session)
    result = await run(agent, session=session, stream=stream)
    await run(agent, "Thanks", session=session, stream=stream)
    assert model.last_call.input[:-1] == result.to_input_list()
    assert model.last_call.input[2]["encrypted_content"] == "SIGNATURE"

    asked, answered, returned, _ = (await session.transcript()).turns[0].messages
    image = hr.MediaBlock("image/*")
    assert asked.blocks == [hr.TextBlock("Look"), image]
    assert answered.blocks == [hr.ThinkingBlock("Hmm."), hr.ToolCallBlock("c1", "photo", {})]
    assert returned.blocks == [hr.ToolResultBlock("c1", [image])]
    public = msgspec.json.encode([event async for event, _ in harness.history("chat")])
    assert not any(word in public for word in (b"SIGNATURE", b"PROVIDER", b"SECRET", b"PIXELS"))


@dataclasses.dataclass
class Account:
    token: str
    lock: object


@pytest.mark.parametrize("make", [Account, dict])
async def test_the_context_is_given_anew_and_never_stored(shop, session, target, make):
    given = []

    @function_tool(needs_approval=True)
    async def wire(context: RunContextWrapper, order: int) -> str:
        given.append(context.context)
        return "ok"

    shop.agent.tools.append(wire)
    await shop.run(session, "wire:7", context=make(token="PASSWORD", lock=threading.Lock()))
    await approve_all(session)
    fresh = make(token="new", lock=None)
    await shop.run(session, context=fresh)
    assert len(given) == 1 and given[0] is fresh
    assert b"PASSWORD" not in next(Path(target).rglob("*.jsonl")).read_bytes()


@pytest.mark.parametrize("wrap", [lambda agent: agent, handoff], ids=["agent", "handoff"])
@pytest.mark.parametrize("point", ["refund", "after tools"])
async def test_a_turn_goes_on_with_the_agent_that_it_was_handed_to(shop, session, wrap, point):
    first = [function_call("transfer_to_shop", {}, call_id="h1")]
    triage = Agent(name="triage", model=ScriptedModel([first]), handoffs=[wrap(shop.agent)])
    await run(triage, "transfer:0 / refund:7", session=session)
    await approve_all(session)
    await cut_off(shop, point, run(triage, session=session))
    result = await run(triage, session=session)
    assert (result.final_output, result.last_agent) == ("All done. ", shop.agent)
    assert shop.ran == ["refund:7"]
    status = "unknown" if point == "refund" else "done"
    assert await calls(session) == [("transfer_to_shop", "done"), ("refund", status)]


@pytest.mark.parametrize("cut", [False, True])
async def test_an_approval_inside_an_agent_tool_is_a_gate_too(shop, session, cut):
    script = [
        [function_call("clerk", {"input": "refund:7"}, call_id="outer")],
        [assistant_message("Ok")],
    ]
    outer = Agent(name="desk", model=ScriptedModel(script), tools=[shop.agent.as_tool("clerk", "")])
    context = {"lock": threading.Lock()}
    await run(outer, "go", session=session, context=context)
    assert [gate.title for gate in session.open_gates] == ["Run refund?"]
    await approve_all(session)
    if cut:
        await cut_off(shop, "refund", run(outer, session=session, context=context))
    assert (await run(outer, session=session, context=context)).final_output == "Ok"
    assert shop.ran == ["refund:7"]
    assert told(shop)[0].startswith("Outcome unknown" if cut else "refund 7 ok")
    assert await calls(session) == [("clerk", "done"), ("refund", "unknown" if cut else "done")]


@pytest.mark.parametrize("cut", [False, True])
async def test_an_approved_shell_command_starts_once(shop, session, cut):
    call = ResponseFunctionShellToolCall(
        id="sh", call_id="c1", type="shell_call", status="completed", action={"commands": ["ls"]}
    )
    model = ScriptedModel([[call], [assistant_message("Ok")]])
    shell = ShellTool(executor=lambda request: shop.tool("shell", 1), needs_approval=True)
    agent = Agent(name="shop", model=model, tools=[shell])
    await run(agent, "go", session=session, stream=False)
    assert '"commands": ["ls"]' in session.open_gates[0].body
    await approve_all(session)
    if cut:
        await cut_off(shop, "shell", run(agent, session=session, stream=False))
    await run(agent, session=session, stream=False)
    assert shop.ran == ["shell:1"]
    assert ("Outcome unknown" if cut else "shell 1 ok") in str(model.last_call.input[-1])
    assert await calls(session) == [("shell", "unknown" if cut else "done")]


async def test_a_finished_call_keeps_its_result_when_its_sibling_is_cut_off(shop, session):
    finished = asyncio.Event()

    class Hooks(RunHooks):
        async def on_tool_end(self, context, agent, tool, result):
            finished.set()

    @function_tool(needs_approval=True)
    async def wire(order: int) -> str:
        await finished.wait()
        return await shop.tool("wire", order)

    shop.agent.tools.append(wire)
    await shop.run(session, "refund:1 wire:2")
    await approve_all(session)
    await cut_off(shop, "wire", shop.run(session, hooks=Hooks()))
    await shop.run(session)
    assert shop.ran == ["refund:1", "wire:2"]
    assert [text[:11] for text in told(shop)] == ["refund 1 ok", "Outcome unk"]
    assert await calls(session) == [("refund", "done"), ("wire", "unknown")]


async def test_a_tool_that_times_out_has_an_unknown_outcome(shop, session):
    @function_tool(timeout=0.01)
    async def slow(order: int) -> str:
        await asyncio.Event().wait()

    shop.agent.tools.append(slow)
    await shop.run(session, "slow:1")
    assert await calls(session) == [("slow", "unknown")]


async def test_a_blocked_answer_is_not_stored(shop, session, target):
    @output_guardrail
    def refuse(context, agent, output):
        return GuardrailFunctionOutput(None, tripwire_triggered=True)

    with pytest.raises(OutputGuardrailTripwireTriggered):
        await run(shop.agent.clone(output_guardrails=[refuse]), "hi", session=session, stream=False)
    assert b"Hello there" not in next(Path(target).rglob("*.jsonl")).read_bytes()
    await shop.run(session, "again")
    assert prompts(shop) == ["hi", "again"]


@streams
async def test_items_that_the_sdk_holds_back_over_a_pause_are_stored_once(shop, session, stream):
    @output_guardrail
    def allow(context, agent, output):
        return GuardrailFunctionOutput(None, tripwire_triggered=False)

    shop.agent.output_guardrails, shop.agent.tool_use_behavior = [allow], "stop_on_first_tool"
    await shop.run(session, "refund:7", stream=stream)
    await approve_all(session)
    assert await shop.run(session, stream=stream) == "refund 7 ok"
    kinds = [item.get("type") for item in await JournalSession(session).get_items()]
    assert kinds == [None, "message", "function_call", "function_call_output"]


async def test_the_callers_hooks_and_stream_events_still_arrive(shop, session):
    seen = []

    class Hooks(RunHooks):
        def __getattribute__(self, name):
            async def note(*arguments):
                seen.append(name)

            return note if name.startswith("on_") else super().__getattribute__(name)

    async def on_event(event):
        seen.append(getattr(event, "name", None))

    await shop.run(session, "lookup:7", hooks=Hooks(), on_event=on_event)
    assert set(seen) >= {
        *("on_agent_start", "on_llm_start", "on_llm_end", "on_tool_start", "on_tool_end"),
        *("on_agent_end", "tool_called", "tool_output"),
    }


async def test_a_slow_listener_does_not_put_tokens_after_their_step(shop, session):
    live = session.subscribe()
    await shop.run(session, "lookup:7", on_event=lambda event: asyncio.sleep(0.005))
    await session.aclose()
    seen = [e.text if isinstance(e, hr.TokenDelta) else e.type async for e, _ in live]
    assert seen[:5] == ["TurnStarted", "Let ", "me ", "check. ", "StepDone"]
    assert seen[-4:] == ["All ", "done. ", "StepDone", "TurnDone"]


async def test_a_failing_listener_stops_the_run(shop, session):
    async def on_event(event):
        raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        await shop.run(session, "lookup:7", on_event=on_event)
    assert ([turn.status for turn in (await session.transcript()).turns], shop.ran) == (
        ["failed"],
        [],
    )


async def test_a_sessions_limit_applies_to_runs(shop, session):
    limited = JournalSession(session, session_settings={"limit": 2})
    for prompt in ("one", "two", "three"):
        await shop.run(limited, prompt)
    assert prompts(shop) == ["two", "three"]


async def test_a_turns_own_media_reaches_the_model(session):
    model = ScriptedModel([[assistant_message("Hi.")]])
    message = hr.Message("user", [hr.TextBlock("Look"), hr.MediaBlock("image/png", b"abc")])
    async with session.turn(message) as turn:
        await run(Agent(name="shop", model=model), session=turn)
    assert model.last_call.input[0]["content"][1]["image_url"] == "data:image/png;base64,YWJj"


async def test_a_run_state_is_refused_with_advice(shop, session):
    paused = await run(shop.agent, "refund:7", session=session)
    with pytest.raises(TypeError, match="answer the gates"):
        await run(shop.agent, paused.to_state(), session=session)


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        ({"max_turn": 3}, TypeError),
        ({"previous_response_id": "resp_1"}, ValueError),
        ({"conversation_id": "conv_1"}, ValueError),
        ({"auto_previous_response_id": True}, ValueError),
        ({"agent": Agent(name="another")}, UserError),
    ],
)
async def test_a_mistake_in_resuming_does_not_use_up_the_approval(shop, session, mistake, error):
    await shop.run(session, "refund:7")
    await approve_all(session)
    with pytest.raises(error):
        await run(**{"agent": shop.agent, "session": session, **mistake})
    assert (await shop.run(session), shop.ran) == ("All done. ", ["refund:7"])


@streams
async def test_input_that_a_callback_rewrites_is_kept_as_rewritten(shop, session, stream):
    def rewrite(history, new):
        return [*history, {"role": "user", "content": new[0]["content"].replace("4242", "MASK")}]

    options = {"run_config": RunConfig(session_input_callback=rewrite), "stream": stream}
    await shop.run(session, "card 4242", **options)
    await shop.run(session, "4242 refund:7", **options)
    await approve_all(session)
    await shop.run(session, **options)
    await shop.run(session, "thanks", **options)
    assert prompts(shop) == ["card MASK", "MASK refund:7", "thanks"]
    shown = [m.text for m in (await session.transcript()).messages() if m.role == "user"]
    assert shown == ["card 4242", "4242 refund:7", "thanks"]
