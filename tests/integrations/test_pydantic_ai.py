"""What is particular to Pydantic AI."""

import asyncio
import contextlib
import dataclasses

import msgspec
import pytest
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    BinaryImage,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    FilePart,
    ImageUrl,
    ModelRequest,
    ModelResponse,
    ModelRetry,
    RunContext,
    TextPart,
    ThinkingPart,
    ToolApproved,
    ToolCallPart,
    ToolDenied,
    ToolReturn,
    UserError,
)
from pydantic_ai.capabilities import ProcessHistory
from pydantic_ai.conversation_store import InMemoryConversationStore
from pydantic_ai.models.function import DeltaThinkingPart, DeltaToolCall, FunctionModel

import harness_replay as hr
from harness_replay.integrations.pydantic_ai import Journal
from tests.integrations.shops import PydanticShop, approve_all, next_gate, prompts, told

PICTURE = BinaryImage(b"\x89PNG\x00\xff PIXELS", media_type="image/png")


@pytest.fixture
def shop():
    return PydanticShop()


def scripted(*responses, sent=None):
    left = list(responses)

    async def respond(messages, info):
        if sent is not None:
            sent.append(list(messages))
        response = left.pop(0)
        return response if isinstance(response, ModelResponse) else ModelResponse(response)

    return FunctionModel(respond)


async def public_bytes(harness):
    return msgspec.json.encode([event async for event, _ in harness.history("chat")])


async def test_history_comes_back_exactly_and_only_its_text_is_public(connect, target):
    thinking = ThinkingPart("Hmm.", id="PROVIDER", signature="SIGNATURE", provider_name="acme")
    first = ModelResponse(
        [thinking, FilePart(PICTURE), ToolCallPart("photo", "{}", "c1", provider_details={"a": 1})],
        provider_response_id="PROVIDER-1",
    )
    sent = []
    agent = Agent(scripted(first, [TextPart("Nice.")], [TextPart("Bye.")], sent=sent))

    @agent.tool_plain
    async def photo() -> ToolReturn:
        return ToolReturn(["here", PICTURE], content=["Also", PICTURE], metadata={"x": "SECRET"})

    prompt = ["Look", PICTURE, ImageUrl("https://shop.example/SECRET")]
    async with (await connect(target)).session("chat") as session:
        result = await agent.run(prompt, capabilities=[Journal(session, stream=False)])

    harness = await connect(target)
    async with harness.session("chat") as session:
        assert await Journal(session).messages() == result.all_messages()
        await agent.run("Thanks", capabilities=[Journal(session, stream=False)])
    assert sent[-1][:-1] == result.all_messages()
    assert {message.conversation_id for message in sent[-1]} == {"chat"}

    asked, answered, returned, _ = (await harness.transcript("chat")).turns[0].messages
    image = hr.MediaBlock("image/png")
    assert asked.blocks[:2] == [hr.TextBlock("Look"), image]
    drawn = hr.MediaBlock("image/png", PICTURE.data)
    assert answered.blocks == [hr.ThinkingBlock("Hmm."), drawn, hr.ToolCallBlock("c1", "photo", {})]
    assert returned.blocks == [hr.ToolResultBlock("c1", [hr.TextBlock("here"), image])]
    public = await public_bytes(harness)
    assert not any(word in public for word in (b"SIGNATURE", b"PROVIDER", b"SECRET"))


async def test_a_prompt_with_media_survives_a_stop_before_the_first_request(session):
    sent, failures = [], [asyncio.CancelledError()]
    agent = Agent(scripted([TextPart("Hi.")], sent=sent))

    @agent.system_prompt
    async def rules():
        if failures:
            raise failures.pop()
        return "rules"

    journal = Journal(session, stream=False)
    with pytest.raises(asyncio.CancelledError):
        await agent.run(["Look", PICTURE], capabilities=[journal])
    await agent.run("Well?", capabilities=[journal])
    assert [part.content for part in sent[0][0].parts] == ["rules", ["Look", PICTURE], "Well?"]


async def test_a_turns_own_media_reaches_the_model(session):
    sent = []
    blocks = [hr.TextBlock("Look"), hr.MediaBlock("image/png", PICTURE.data)]
    async with session.turn(hr.Message("user", blocks)) as turn:
        agent = Agent(scripted([TextPart("Hi.")], sent=sent))
        await agent.run(capabilities=[Journal(turn, stream=False)])
    assert sent[0][0].parts[0].content == ["Look", PICTURE]


@pytest.mark.parametrize("way", ["run_stream", "run_stream_events", "iter"])
async def test_every_way_to_drive_a_run_is_journaled(shop, session, way):
    async def drive(prompt):
        options = {"capabilities": [Journal(session)]}
        if way == "run_stream":
            async with shop.agent.run_stream(prompt, **options) as run:
                return await run.get_output()
        if way == "iter":
            async with shop.agent.iter(prompt, **options) as run:
                async for _ in run:
                    pass
                return run.result.output
        async with shop.agent.run_stream_events(prompt, **options) as events:
            return [event async for event in events][-1].result.output

    # `run_stream` takes the first text as the final answer, so the calls come with none.
    reply = shop.reply
    shop.reply = lambda seen: (r := reply(seen))._replace(text="" if r.calls else r.text)
    live = session.subscribe()
    assert isinstance(await drive("lookup:6 refund:7"), DeferredToolRequests)
    await approve_all(session)
    assert await drive(None) == "All done. "
    assert await drive("thanks") == "Hello there. "
    assert (shop.ran, told(shop)) == (["lookup:6", "refund:7"], ["lookup 6 ok", "refund 7 ok"])
    transcript = await session.transcript()
    assert [turn.status for turn in transcript.turns] == ["done", "done"]
    roles = [message.role for message in transcript.messages()]
    assert roles == ["user", "assistant", "tool", "tool", "assistant", "user", "assistant"]
    await session.aclose()
    tokens = [event.text async for event, seq in live if seq is None]
    assert "".join(tokens) == "All done. Hello there. "


@pytest.mark.parametrize("stream", [True, False])
async def test_calls_that_come_with_a_streamed_final_text_get_their_results(shop, session, stream):
    journal = [Journal(session, stream=stream)]
    async with shop.agent.run_stream("lookup:6", capabilities=journal) as run:
        assert await run.get_output() == "Let me check. "
    await shop.run(session, "thanks")
    assert (shop.ran, told(shop)) == (["lookup:6"], ["lookup 6 ok"])
    assert (await session.transcript()).turns[0].tool_calls[0].result.text == "lookup 6 ok"


@pytest.mark.parametrize("wait", [True, False])
async def test_an_approval_after_streamed_text_is_a_gate_before_the_caller_sees_it(
    shop, session, wait
):
    journal = [Journal(session, wait=wait)]
    async with shop.agent.run_stream("lookup:6 refund:7", capabilities=journal) as run:
        assert isinstance(await run.get_output(), DeferredToolRequests)
        assert len(session.open_gates) == 1
    await approve_all(session)
    assert await shop.run(session) == "All done. "
    assert (shop.ran, told(shop)) == (["lookup:6", "refund:7"], ["lookup 6 ok", "refund 7 ok"])


async def test_leaving_a_stream_early_keeps_the_text_so_far(shop, session):
    async with shop.agent.run_stream("hello", capabilities=[Journal(session)]) as run:
        await anext(run.stream_text(debounce_by=None))
    (turn,) = (await session.transcript()).turns
    assert (turn.status, turn.messages[-1].text[:5]) == ("interrupted", "Hello")
    assert await shop.run(session, "again") == "Hello there. "


async def test_thinking_streams_on_its_own_channel(session):
    async def stream(messages, info):
        yield {0: DeltaThinkingPart(content="Hm")}
        yield {0: DeltaThinkingPart(content="m.", signature="SIGNATURE")}
        yield "Hi."

    live = session.subscribe()
    await Agent(FunctionModel(stream_function=stream)).run("x", capabilities=[Journal(session)])
    assert (await Journal(session).messages())[-1].parts[0].signature == "SIGNATURE"
    await session.aclose()
    tokens = [(event.channel, event.text) async for event, seq in live if seq is None]
    assert tokens == [("thinking", "Hm"), ("thinking", "m."), ("text", "Hi.")]


async def test_existing_approval_code_answers_the_gates(shop, session):
    journal = [Journal(session)]
    paused = await shop.agent.run("refund:1 refund:2", capabilities=journal)
    results = paused.output.build_results(
        approvals={"call_0": True, "call_1": ToolDenied("no")}, answered_by={"call_0": "ops"}
    )
    again = {"message_history": paused.all_messages(), "deferred_tool_results": results}
    assert (await shop.agent.run(**again, capabilities=journal)).output == "All done. "
    events = (await session.transcript()).turns[0].events
    answers = [(e.action, e.by, e.text) for e in events if isinstance(e, hr.GateResolved)]
    assert answers == [("approve", "ops", None), ("deny", None, "no")]

    with pytest.raises(hr.NothingToResumeError):
        await shop.agent.run(deferred_tool_results=results, capabilities=journal)
    # Sent again late, it must not approve another call that has the same id.
    await shop.run(session, "refund:3 refund:4")
    with pytest.raises(ValueError, match="does not match"):
        await shop.agent.run(**again, capabilities=journal)
    assert (shop.ran, len(session.open_gates)) == (["refund:1"], 2)


@pytest.mark.parametrize(
    ("approvals", "error"),
    [
        ({"call_0": True}, hr.GateNotOpenError),
        ({"call_9": True}, hr.GateNotOpenError),
        ({"call_0": ToolApproved(override_args={"order": 8})}, ValueError),
    ],
)
async def test_a_supplied_approval_cannot_overrule_a_gate(shop, session, approvals, error):
    await shop.run(session, "refund:7")
    await session.answer(session.open_gates[0].id, "deny")
    results = DeferredToolResults(approvals=approvals)
    with pytest.raises(error):
        await shop.agent.run(deferred_tool_results=results, capabilities=[Journal(session)])
    assert (await shop.run(session), shop.ran) == ("All done. ", [])


async def test_a_tool_may_ask_for_approval_from_inside(shop, session):
    @shop.agent.tool
    async def wire(ctx: RunContext, order: int) -> str:
        if not ctx.tool_call_approved:
            shop.ran.append("asked")
            raise ApprovalRequired({"why": "large"})
        return await shop.tool("wire", order)

    await shop.run(session, "wire:7")
    waiting = await shop.agent.run(capabilities=[Journal(session)])
    assert waiting.output.metadata == {"call_0": {"why": "large"}}
    await approve_all(session)
    assert (await shop.run(session), shop.ran) == ("All done. ", ["asked", "wire:7"])
    (call,) = (await session.transcript()).turns[0].tool_calls
    assert (call.status, call.result.text) == ("done", "wire 7 ok")


@pytest.mark.parametrize("prompt", ["remote:6", "remote:6 refund:7"])
async def test_an_external_call_gets_its_result_in_a_later_run(shop, session, prompt):
    @shop.agent.tool_plain
    async def remote(order: int) -> str:
        shop.ran.append("sent")
        raise CallDeferred

    await shop.run(session, prompt)
    await approve_all(session)
    results = DeferredToolResults(calls={"call_0": "came back"})
    result = await shop.agent.run(deferred_tool_results=results, capabilities=[Journal(session)])
    assert (result.output, shop.ran.count("sent")) == ("All done. ", 1)
    assert "came back" in told(shop)
    assert "came back" in [
        block.text
        for m in (await session.transcript()).messages()
        if m.role == "tool"
        for block in m.blocks
    ]


async def test_a_stored_result_keeps_its_media_and_a_retry_is_an_error(shop, session):
    @shop.agent.tool_plain
    async def photo(order: int) -> ToolReturn:
        shop.ran.append("photo")
        return ToolReturn(PICTURE, metadata={"order": order})

    @shop.agent.tool_plain
    async def fussy(order: int) -> str:
        raise ModelRetry("try 8")

    live = session.subscribe()
    run = asyncio.create_task(shop.run(session, "fussy:1 / photo:6 refund:7", wait=True))
    await next_gate(live)
    run.cancel()
    await asyncio.wait([run])
    await approve_all(session)
    await shop.run(session)
    restored = (await Journal(session).messages())[-2].parts[0]
    assert (restored.content, restored.metadata) == (PICTURE, {"order": 6})
    assert shop.ran == ["photo", "refund:7"]
    retried = (await session.transcript()).turns[0].tool_calls[0]
    assert (retried.status, retried.result.text) == ("failed", "try 8")


async def test_tool_visibility_is_honoured(shop, harness, session):
    @shop.agent.tool_plain(ui_visibility="redacted")
    async def balance(order: int) -> str:
        return "SECRET balance"

    @shop.agent.tool_plain(ui_visibility="private")
    async def fraud(order: int) -> str:
        return "SECRET score"

    async with session.turn("check") as turn:
        await shop.run(turn, "balance:1 fraud:2")
    public = await public_bytes(harness)
    assert told(shop) == ["SECRET balance", "SECRET score"]
    assert b"balance" in public and b"SECRET" not in public and b"fraud" not in public


async def test_a_private_tool_that_needs_approval_shows_its_call_alone(shop, harness, session):
    @shop.agent.tool_plain(ui_visibility="private", requires_approval=True)
    async def block(order: int) -> str:
        return "SECRET " + await shop.tool("block", order)

    await shop.run(session, "block:1")
    assert [gate.title for gate in session.open_gates] == ["Run block?"]
    await approve_all(session)
    assert (await shop.run(session), shop.ran) == ("All done. ", ["block:1"])
    assert b"SECRET" not in await public_bytes(harness)


class Verdict(BaseModel):
    ok: bool


async def test_structured_output_ends_a_turn_that_waited(session):
    script = [("refund", "{}"), ("final_result", '{"ok": true}'), ("final_result", '{"ok": false}')]

    async def stream(messages, info):
        yield {0: DeltaToolCall(*script.pop(0))}

    agent = Agent(FunctionModel(stream_function=stream), output_type=Verdict)
    agent.tool_plain(name="refund", requires_approval=True)(lambda: "ok")
    live, journal = session.subscribe(), [Journal(session, wait=True)]
    run = asyncio.create_task(agent.run("go", capabilities=journal))
    await session.answer((await next_gate(live)).id, "approve")
    assert (await run).output == Verdict(ok=True)
    async with agent.run_stream("again", capabilities=journal) as second:
        assert await second.get_output() == Verdict(ok=False)
    *stored, last = await journal[0].messages()
    assert stored == second.all_messages()[:-1]
    assert last.parts[0].content == second.all_messages()[-1].parts[0].content
    calls = [c.status for turn in (await session.transcript()).turns for c in turn.tool_calls]
    assert calls == ["done"] * 3


async def test_an_agent_that_cannot_pause_gets_the_frameworks_advice(shop, session):
    with pytest.raises(UserError, match="DeferredToolRequests"):
        await shop.agent.run("refund:7", output_type=str, capabilities=[Journal(session)])
    assert (session.open_gates, await shop.run(session, "hello")) == ([], "Hello there. ")


async def test_a_processor_rewrites_the_models_history_but_not_the_transcript(session):
    agent = Agent(
        scripted(*([TextPart(f"answer {n}")] for n in range(5))),
        capabilities=[ProcessHistory(lambda messages: messages[-3:])],
    )
    for n in range(5):
        result = await agent.run(f"ask {n}", capabilities=[Journal(session, stream=False)])
    assert await Journal(session).messages() == result.all_messages()
    assert len(result.all_messages()) == 4
    texts = [message.text for message in (await session.transcript()).messages()]
    assert texts == [f"{word} {n}" for n in range(5) for word in ("ask", "answer")]


async def test_an_earlier_conversation_is_taken_over(shop, session):
    journal = [Journal(session)]
    before = await shop.agent.run("refund:7")
    results = before.output.build_results(approve_all=True)
    await shop.agent.run(
        message_history=before.all_messages(), deferred_tool_results=results, capabilities=journal
    )
    await shop.agent.run("next", message_history=before.all_messages(), capabilities=journal)
    assert (prompts(shop), told(shop)) == (["refund:7", "next"], ["refund 7 ok"])

    other = (await shop.agent.run("elsewhere")).all_messages()
    with pytest.raises(ValueError, match="does not match"):
        await shop.agent.run("next", message_history=other, capabilities=journal)


async def test_it_works_beside_a_conversation_store(shop, session):
    store, journal = InMemoryConversationStore(), [Journal(session)]
    conversation = None
    for prompt in ("one", "lookup:2", "three"):
        result = await shop.agent.run(prompt, conversation=conversation, capabilities=journal)
        await store.save(result.conversation)
        conversation = await store.load("chat")
    assert conversation.messages == await journal[0].messages()
    assert prompts(shop) == ["one", "lookup:2", "three"]


async def test_one_agent_serves_two_sessions_at_once(shop, harness):
    async def chat(name):
        async with harness.session(name) as session:
            for n in range(3):
                await shop.run(session, f"{name} lookup:{n}")
            return [m.text for m in (await session.transcript()).messages() if m.role == "user"]

    assert await asyncio.gather(chat("a"), chat("b")) == [
        [f"{name} lookup:{n}" for n in range(3)] for name in "ab"
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        "{not json",
        "[" * 500 + "]" * 500,
        '{"order": NaN}',
        '{"text": "\\"' + "]" * 200 + '", "order": ' + "[" * 150 + "]" * 150 + "}",
    ],
    ids=["broken", "deep", "NaN", "deep after brackets in a text"],
)
async def test_arguments_that_make_no_sense_are_kept_as_text(shop, session, arguments):
    model = scripted([ToolCallPart("lookup", arguments, "c1")], [TextPart("Sorry.")])
    await shop.agent.run("go", model=model, capabilities=[Journal(session, stream=False)])
    (call,) = (await session.transcript()).turns[0].tool_calls
    assert (call.arguments, call.status) == (arguments, "failed")


async def test_a_result_that_is_an_object_reaches_the_run_as_it_is(shop, session):
    @dataclasses.dataclass
    class Receipt:
        text: str

    receipt = Receipt("paid")
    shop.agent.tool_plain(name="receipt")(lambda order: receipt)
    model = scripted([ToolCallPart("receipt", {"order": 1}, "c1")], [TextPart("Done.")])
    result = await shop.agent.run("go", model=model, capabilities=[Journal(session, stream=False)])
    assert result.all_messages()[2].parts[0].content is receipt
    assert (await Journal(session).messages())[2].parts[0].content == {"text": "paid"}


@pytest.mark.parametrize("whole", [True, False], ids=["after the history", "alone"])
async def test_a_prompt_in_a_given_history_is_not_dropped_in_silence(shop, session, whole):
    journal = [Journal(session)]
    before = (await shop.agent.run("one", capabilities=journal)).all_messages()
    given = [*(before if whole else []), ModelRequest.user_text_prompt("two")]
    with pytest.raises(ValueError, match="as the run's prompt"):
        await shop.agent.run("three", message_history=given, capabilities=journal)
    await shop.agent.run("three", message_history=before[:1], capabilities=journal)
    assert prompts(shop) == ["one", "three"]


async def test_an_interrupt_near_a_runs_end_is_still_a_typed_error(harness):
    for ticks in range(30):
        async with harness.session(f"chat-{ticks}") as session:
            live = session.subscribe()
            running = asyncio.create_task(PydanticShop().run(session, "refund:1"))
            await next_gate(live)
            for _ in range(ticks):
                await asyncio.sleep(0)
            await session.interrupt()
            with contextlib.suppress(hr.TurnInterruptedError):
                assert await running is None  # It had paused already.
