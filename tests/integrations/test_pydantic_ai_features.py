"""Pydantic AI's own features keep working with a journal."""

import asyncio
import dataclasses

import pytest
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    FunctionToolset,
    ModelHTTPError,
    ModelRequest,
    ModelResponse,
    PendingModelResponse,
    RunContext,
    TextPart,
    ToolReturn,
    UserError,
)
from pydantic_ai import messages as ai
from pydantic_ai.capabilities import AbstractCapability, ModelFallback, ProcessHistory
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.workspaces import LocalWorkspaceBackend, ReadOnlyWorkspace, Workspace, WorkspaceRef

import harness_replay as hr
from harness_replay.integrations.pydantic_ai import Journal
from harness_replay.seam import Conversation
from tests.integrations.pydantic_models import Summary, call, model_of, outline, playing
from tests.integrations.shops import approve_all

PAUSES = [str, DeferredToolRequests]


async def texts(session):
    return [message.text for message in (await session.transcript()).messages()]


async def take_back(session, turn):
    await session.publish(hr.MessagesRetracted(event_ids=[e.event_id for e in turn.events]))


@dataclasses.dataclass
class Sandbox(AbstractCapability):
    root: object
    read_only: bool = False

    def get_workspace(self, ctx, *, ref):
        path = self.root / (ref.id if ref else ctx.run_id)
        path.mkdir(exist_ok=True)
        workspace = Workspace(LocalWorkspaceBackend(str(path)))
        return ReadOnlyWorkspace(workspace) if self.read_only else workspace


@pytest.mark.parametrize("read_only", [False, True])
async def test_every_run_goes_on_in_the_same_workspace(session, tmp_path, read_only):
    places = []
    model = playing(*[[call("where")], "Here."] * 3)
    agent = Agent(model, output_type=PAUSES, capabilities=[Sandbox(tmp_path, read_only)])

    @agent.tool(requires_approval=True)
    async def where(ctx: RunContext):
        places.append((await ctx.workspace.working_dir(), ctx.workspace.read_only))

    for workspace in (None, None, LocalWorkspaceBackend(str(tmp_path))):
        await agent.run("go", workspace=workspace, capabilities=[Journal(session)])
        await approve_all(session)
        await agent.run(workspace=workspace, capabilities=[Journal(session)])
    first = (await Journal(session).messages())[1].workspace_ref.id
    assert places == [(first, read_only), (first, read_only), (str(tmp_path), False)]


async def test_a_dynamic_toolset_sees_the_history(session):
    seen = []
    agent = Agent(playing("One.", "Two."))

    @agent.toolset(per_run_step=False)
    def tools(ctx):
        seen.append(outline(ctx.messages))
        return FunctionToolset()

    for prompt in ("one", "two"):
        await agent.run(prompt, capabilities=[Journal(session)])
    assert seen == [[], ["one", "One."]]


@pytest.mark.parametrize("in_a_turn", [False, True])
async def test_compact_history_changes_what_the_model_gets_and_nothing_else(session, in_a_turn):
    sent = []
    agent = Agent(playing("One.", "Two.", "Three.", sent=sent), capabilities=[Summary()])
    journal = Journal(session)
    await agent.run("one", capabilities=[journal])
    if in_a_turn:
        async with session.turn("two") as turn:
            await agent.compact_history(await journal.messages(), capabilities=[Journal(turn)])
            await agent.run(capabilities=[Journal(turn)])
    else:
        await agent.compact_history(await journal.messages(), capabilities=[journal])
        await agent.run("two", capabilities=[journal])
    assert (sent[-1], await texts(session)) == (
        ["In short.", "two"],
        ["one", "One.", "two", "Two."],
    )
    assert len((await session.transcript()).turns) == 2

    # The summary may hold what is retracted, so it goes too.
    await take_back(session, (await session.transcript()).turns[0])
    await agent.run("three", capabilities=[journal])
    assert sent[-1] == ["two", "Two.", "three"]


async def test_a_compaction_that_is_refused_leaves_a_paused_turn_paused(session):
    agent = Agent(playing([call("pay")], "Paid."), output_type=PAUSES, capabilities=[Summary()])
    agent.tool_plain(name="pay", requires_approval=True)(lambda: "paid")
    journal = Journal(session)
    await agent.run("go", capabilities=[journal])
    with pytest.raises(UserError, match="unprocessed tool calls"):
        await agent.compact_history(await journal.messages(), capabilities=[journal])
    await approve_all(session)
    result = await agent.run(message_history=await journal.messages(), capabilities=[journal])
    assert result.output == "Paid."
    with pytest.raises(hr.NothingToResumeError):
        await agent.run(message_history=await journal.messages(), capabilities=[journal])


class Background(FunctionModel):
    def continuation_delay(self, response):
        return 1.0


@pytest.mark.parametrize("then", ["no prompt", "the history", "a new prompt"])
async def test_a_pending_response_is_completed_or_given_up(session, then):
    sent = []
    replies = [
        ModelResponse([TextPart("So")], state="suspended", provider_response_id="job"),
        ModelResponse([TextPart("So far.")], provider_response_id="job"),
    ]

    def respond(messages, info):
        sent.append(outline(messages))
        return replies.pop(0)

    agent = Agent(Background(respond), output_type=[str, PendingModelResponse])
    journal = [Journal(session, stream=False)]
    pending = await agent.run("go", capabilities=journal)
    assert isinstance(pending.output, PendingModelResponse)
    more = {"the history": {"message_history": pending.all_messages()}, "no prompt": {}}
    result = await agent.run(**more.get(then, {"user_prompt": "well?"}), capabilities=journal)
    prompts = ["go"] if then in more else ["go", "well?"]
    assert (result.output, sent[-1]) == ("So far.", ["go", "So" if then in more else "well?"])
    assert await texts(session) == outline(await journal[0].messages()) == [*prompts, "So far."]


def is_rude(response: ModelResponse) -> bool:
    return "Rude" in response.text


@pytest.mark.parametrize("stream", [True, False])
async def test_a_response_that_a_fallback_rejects_leaves_the_screen(harness, session, stream):
    screen, drafts = hr.Transcript(), []
    live = session.subscribe()
    fallback = ModelFallback(playing("Kind.", name="second"), fallback_on=is_rude)
    agent = Agent(playing("Rude.", name="first"), capabilities=[fallback])
    await agent.run("go", capabilities=[Journal(session, stream=stream)])
    assert await texts(session) == outline(await Journal(session).messages()) == ["go", "Kind."]
    await session.aclose()
    async for delivery in live:
        screen.apply(delivery)
        drafts.append(screen.turns[0].draft)
    assert [draft for draft in drafts if draft] == ["Rude.", "Kind."] * stream
    calls = [(c.model, c.usage.output_tokens > 0) async for c in harness.model_calls("chat")]
    assert calls == [("first", True), ("second", True)]


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
async def test_metadata_that_json_cannot_hold_does_not_fail_the_run(session):
    cycle = {"frame": object()}
    cycle["self"] = cycle
    agent = Agent(playing([call("look")], "Done."))
    agent.tool_plain(name="look")(lambda: ToolReturn("fine", metadata=cycle))
    result = await agent.run("go", capabilities=[Journal(session)])
    assert result.all_messages()[2].parts[0].metadata is cycle
    stored = (await Journal(session).messages())[2].parts[0]
    assert (stored.content, stored.metadata) == ("fine", {"frame": "<object>", "self": "<dict>"})


class Verdict(BaseModel):
    ok: bool


async def test_structured_output_is_the_turns_output(session):
    agent = Agent(playing([call("final_result", ok=True)], [call("final_result", ok=False)], "Hi."))
    journal = [Journal(session)]
    await agent.run("one", output_type=Verdict, capabilities=journal)
    async with agent.run_stream("two", output_type=Verdict, capabilities=journal) as run:
        await run.get_output()
    await agent.run("three", capabilities=journal)
    outputs = [turn.output for turn in (await session.transcript()).turns]
    assert outputs == [{"ok": True}, {"ok": False}, None]


async def test_citations_are_public(session):
    cited = [ai.Citation([ai.WebCitationSource("https://shop.example/a", title="A")])] * 2
    agent = Agent(playing([TextPart("See.", citations=cited)]))
    await agent.run("go", capabilities=[Journal(session, stream=False)])
    (block,) = (await session.transcript()).messages()[-1].blocks
    assert block.citations == (hr.Citation("https://shop.example/a", "A"),)


@pytest.mark.parametrize("ends_with_prompt", [False, True])
@pytest.mark.parametrize("first", ["One.", ModelHTTPError(500, "m")], ids=["answered", "failed"])
async def test_a_history_that_was_taken_over_outlasts_its_first_turn(
    session, ends_with_prompt, first
):
    sent = []
    agent = Agent(playing("Old.", first, "Two.", sent=sent), system_prompt="Rules.")
    given = (await agent.run("old")).all_messages()
    given += [ModelRequest.user_text_prompt("one")] * ends_with_prompt
    prompt = None if ends_with_prompt else "one"
    run = agent.run(prompt, message_history=given, capabilities=[Journal(session)])
    await asyncio.gather(run, return_exceptions=True)
    await take_back(session, (await session.transcript()).turns[0])
    async with session.turn("one") as turn:
        await agent.run(capabilities=[Journal(turn)])
    assert sent[1:] == [["Rules.", "old", "Old.", "one"]] * 2


async def test_the_system_prompt_outlasts_the_first_prompt_and_a_retracted_result_is_gone(session):
    sent = []
    model = playing("One.", [call("look")], "Two.", "Three.", "Four.", sent=sent)
    agent = Agent(model, system_prompt="Rules.")
    agent.tool_plain(name="look")(lambda: "SECRET")
    for prompt in ("one", "two"):
        await agent.run(prompt, capabilities=[Journal(session)])
    first, second = (await session.transcript()).turns
    await take_back(session, first)
    results = [e for e in second.events if isinstance(e, hr.StepDone)][1]
    await session.publish(hr.MessagesRetracted(event_ids=[results.event_id]))
    for prompt in ("three", "four"):
        await agent.run(prompt, capabilities=[Journal(session)])
    told = hr.ToolCall("", "", state="done").explanation
    assert sent[-1] == ["Rules.", "two", "look()", told, "Two.", "three", "Three.", "four"]


async def test_what_a_caller_does_to_its_messages_does_not_reach_the_next_run(session):
    sent = []
    agent = Agent(playing("One.", "Two.", "Three.", sent=sent))
    for prompt in ("one", "two", "three"):
        result = await agent.run(prompt, capabilities=[Journal(session)])
        result.all_messages()[0].parts[0].content = "changed"
    assert sent[-1] == ["one", "One.", "two", "Two.", "three"]


async def test_a_window_costs_the_same_to_read_however_long_the_conversation(
    connect, target, monkeypatch
):
    read, history = [], Conversation.history

    async def counting(*args, **options):
        read.append(len((found := await history(*args, **options)).entries))
        return found

    monkeypatch.setattr(Conversation, "history", counting)
    sent = []
    model = model_of(lambda messages, info: sent.append(outline(messages)) or "Yes.")
    agent = Agent(model, capabilities=[ProcessHistory(lambda messages: messages[-3:])])
    harness = await connect(target)
    for n in range(40):
        async with harness.session("chat") as session:
            await agent.run(f"ask {n}", capabilities=[Journal(session)])
    assert sent[1:] == [[f"ask {n}", "Yes.", f"ask {n + 1}"] for n in range(39)]
    assert max(read[40:]) <= max(read[:40]) + 1 < 50

    async with harness.session("chat") as session:
        for turn in (await session.transcript()).turns[5:]:
            await take_back(session, turn)
        await agent.run("again", capabilities=[Journal(session)])
    assert sent[-1] == ["ask 4", "Yes.", "again"]


async def test_a_workspace_that_a_tool_made_is_found_after_a_crash(session, tmp_path):
    class Lazy:
        def __init__(self, ref):
            self.ref = ref

        async def working_dir(self):
            self.ref = self.ref or WorkspaceRef(provider="lazy", id=f"/box-{len(places)}")
            return self.ref.id

    class Boxes(AbstractCapability):
        def get_workspace(self, ctx, *, ref):
            return Lazy(ref)

    places, stops = [], [asyncio.CancelledError()]
    agent = Agent(playing([call("first"), call("second")], "Done."), capabilities=[Boxes()])

    async def work(ctx: RunContext):
        if ctx.tool_name == "second" and stops:
            raise stops.pop()
        places.append(await ctx.workspace.working_dir())

    for name in ("first", "second"):
        agent.tool(name=name, sequential=True)(work)
    with pytest.raises(asyncio.CancelledError):
        async with session.turn("go", resumable=True) as turn:
            await agent.run(capabilities=[Journal(turn)])
    await agent.run(capabilities=[Journal(session, repeatable={"second"})])
    assert places == ["/box-0", "/box-0"]
