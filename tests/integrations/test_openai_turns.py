"""Approvals, retries, recorded calls and re-runs of OpenAI agents."""

import asyncio
import copy
import io
import uuid
from typing import Annotated

import agents
import pydantic
import pytest
from agents import Agent, ModelSettings, RunConfig, Runner, function_tool
from agents.extensions.handoff_filters import remove_all_tools
from agents.testing import ScriptedModel, assistant_message, function_call

import harness_replay as hr
from harness_replay.integrations.openai_agents import JournalSession, run
from harness_replay.operations import export_session
from harness_replay.testing import DivergenceError, Recording
from tests.integrations import openai_desks as desks
from tests.integrations.openai_desks import ORDER, item, steps
from tests.integrations.shops import approve_all


def editable(call):
    return {"title": f"Pay {call.arguments['amount']}?", "editable": ["amount"]}


async def approved(agent, session, prompt="go", **options):
    result = await run(agent, prompt, session=session, **options)
    while result.interruptions:
        await approve_all(session)
        result = await run(agent, session=session, **options)
    return result


async def stored_text(harness):
    await export_session(harness, "chat", out := io.BytesIO())
    return out.getvalue().decode()


async def states(session):
    return [(c.name, c.state) for t in (await session.transcript()).turns for c in t.tool_calls]


async def test_a_gate_shows_what_the_tool_then_gets(session):
    got = []

    @function_tool(needs_approval=True, strict_mode=False)
    async def pay(
        cents: Annotated[int, pydantic.AfterValidator(lambda euros: euros * 100)],
        reference: str = pydantic.Field(default_factory=lambda: uuid.uuid4().hex),
        currency: str = "EUR",
    ):
        got.append({"cents": cents, "reference": reference, "currency": currency})

    agent = Agent(name="a", model=steps("a", [("pay", {"cents": "7"})]), tools=[pay])
    await run(agent, "go", session=session)
    (gate,) = session.open_gates
    assert (gate.arguments["cents"], gate.arguments["currency"]) == (700, "EUR")
    await approve_all(session)
    await run(agent, session=session)
    assert got == [gate.arguments]


@pytest.mark.parametrize("inner", [False, True], ids=["outermost", "in an agent tool"])
async def test_edits_run_and_reach_the_model_with_the_note(harness, session, inner):
    async def is_large(context, arguments, call_id):
        return True

    def make(requests):
        agent = desks.cashier(requests=requests, needs_approval=is_large)
        return desks.desk(clerk=agent) if inner else agent

    agent = make(requests := [])
    await run(agent, "go", session=session, gate=editable)
    (gate,) = session.open_gates
    assert (gate.title, gate.arguments) == ("Pay 10?", {"order": 7, "amount": 10})
    if inner:
        assert await states(session) == [("clerk", "running")]
    await session.answer(gate.id, "approve", arguments={"amount": 3}, text="Only three.")
    await run(agent, session=session, gate=editable)
    told = requests[-1][1][-1]["output"]
    assert told.startswith("refund 7 3") and '{"amount":3}' in told and "Only three." in told
    if not inner:
        assert (await JournalSession(session).get_items())[-2]["output"] == told
        assert (await session.transcript()).turns[0].tool_calls[0].result.text == "refund 7 3"
    recording = await Recording.capture(harness, "chat")
    await recording.rerun(lambda turn: run(make([]), session=turn, gate=editable))


async def test_a_journaled_tool_keeps_the_sdks_check_of_changed_arguments(session):
    """The SDK asks, whatever the policy says, if validation changes what the policy saw."""

    async def never(context, arguments, call_id):
        return False

    agent = desks.cashier(needs_approval=never)
    assert (await Runner.run(agent, "go")).interruptions
    assert (await run(agent, "go", session=session)).interruptions


async def test_a_run_leaves_agents_and_models_usable_as_they_were(harness, session):
    agent, before = desks.shop(), vars(desks.shop().model).keys()
    result = await approved(agent, session)
    assert result.last_agent is agent and vars(agent.model).keys() == before
    records = (await session.transcript()).turns[0].events
    agent.tools[:] = map(copy.copy, agent.tools)
    plain = await Runner.run(agent, "again")
    assert "lookup 7 10" in str(plain.to_input_list()) and plain.interruptions
    assert (await session.transcript()).turns[0].events == records


async def test_runs_that_share_an_agent_keep_to_their_own_journals(harness):
    agent = desks.shop()

    async def chat(name):
        async with harness.session(name) as session:
            await approved(agent, session, name)
        return [call.request["input"][0]["content"] async for call in harness.model_calls(name)]

    names = [f"chat-{n}" for n in range(4)]
    assert await asyncio.gather(*map(chat, names)) == [[name] * 3 for name in names]


async def test_a_guardrails_use_of_the_same_model_is_not_the_turns_reply(session):
    model = desks.FunctionModel(lambda input: [assistant_message(f"Re: {input[-1]['content']}")])

    async def ask_the_model(context, agent, given):
        await Runner.run(Agent(name="judge", model=model), "safe?")
        return agents.GuardrailFunctionOutput(None, False)

    checks = {
        "input_guardrails": [agents.InputGuardrail(ask_the_model)],
        "output_guardrails": [agents.OutputGuardrail(ask_the_model)],
    }
    await run(Agent(name="a", model=model, **checks), "hi", session=session)
    assert [message.text for message in (await session.transcript()).messages()] == ["hi", "Re: hi"]


async def test_an_inner_agent_with_its_own_config_still_has_gates(session):
    ran = []
    agent = desks.desk(clerk=desks.cashier(ran.append), run_config=RunConfig())
    assert "refund 7 10" in (await approved(agent, session)).final_output
    assert ran.count("refund") == 1
    assert await states(session) == [("clerk", "done"), ("refund", "done")]


async def test_a_model_call_is_recorded_with_its_usage_and_no_credentials(harness, session):
    mcp = {"type": "mcp", "server_label": "s", "server_url": "http://127.0.0.1:1/"}
    agent = desks.triage(input_filter=remove_all_tools, to=desks.cashier())
    agent.tools.append(agents.HostedMCPTool(mcp | {"authorization": "PASSWORD"}))
    agent.model_settings = ModelSettings(
        temperature=0.5, extra_headers={"X-Team": "PASSWORD"}, extra_args={"api_key": "PASSWORD"}
    )
    await approved(agent, session)
    first, second, _ = [call async for call in harness.model_calls("chat")]
    assert (first.model, first.usage) == ("function", hr.Usage(input_tokens=10, output_tokens=2))
    assert first.request["settings"]["temperature"] == 0.5 and first.first_token_at
    assert [tool["name"] for tool in first.request["tools"]] == ["note", "hosted_mcp"]
    assert "function_call" not in str(second.request["input"])
    assert "PASSWORD" not in await stored_text(harness)
    turn = (await session.transcript()).turns[0]
    assert [call.result.text for call in turn.tool_calls] == [
        *("note 7 10", '{"assistant": "shop"}', "refund 7 10")
    ]


async def test_an_attempt_that_the_sdk_retries_is_recorded_and_rerun(harness, session):
    def make():
        retry = agents.ModelRetrySettings(
            max_retries=1, backoff={"initial_delay": 0}, policy=lambda context: True
        )
        model = ScriptedModel([ConnectionError("529"), [assistant_message("Hi.")]])
        return Agent(name="a", model=model, model_settings=ModelSettings(retry=retry))

    await run(make(), "hi", session=session)
    errors = [call.error async for call in harness.model_calls("chat")]
    assert errors == ["ConnectionError: 529", None]
    await (await Recording.capture(harness, "chat")).rerun(lambda turn: run(make(), session=turn))


def setting(path, value):
    def change(agent, clerk):
        *parents, name = path.split(".")
        target = {"desk": agent, "clerk": clerk, "tool": clerk.tools[0]}[parents[0]]
        setattr(target, name, value)

    return change


@pytest.mark.parametrize(
    ("change", "path"),
    [
        (setting("desk.instructions", "Never refund."), "request.instructions"),
        (setting("clerk.instructions", "Never refund."), "request.instructions"),
        (setting("tool.description", "Other."), "request.tools[0].description"),
        (setting("desk.model_settings", ModelSettings(top_p=1)), "request.settings.top_p"),
        (setting("clerk.tools", []), "request.tools[0]"),
        (setting("tool.needs_approval", False), "call"),
    ],
)
async def test_a_rerun_finds_a_change(harness, session, change, path):
    await approved(desks.desk(clerk=desks.cashier()), session)
    ran = []
    agent = desks.desk(ran.append, clerk=(clerk := desks.cashier(ran.append)))
    change(agent, clerk)
    with pytest.raises(DivergenceError) as raised:
        await (await Recording.capture(harness, "chat")).rerun(lambda t: run(agent, session=t))
    assert (raised.value.path, ran) == (path, [])


async def test_a_rerun_of_a_named_model_needs_no_client(harness, session):
    class Provider(agents.ModelProvider):
        has_key = True

        def get_model(self, name):
            if not self.has_key:
                raise agents.UserError("no key")
            return ScriptedModel([[assistant_message("Hi.")]])

    agent, config = Agent(name="a", model="gpt-5"), RunConfig(model_provider=Provider())
    await run(agent, "hi", session=session, run_config=config)
    assert [call.model async for call in harness.model_calls("chat")] == ["gpt-5"]
    Provider.has_key = False
    recording = await Recording.capture(harness, "chat")
    await recording.rerun(lambda turn: run(agent, session=turn, run_config=config))
    with pytest.raises(agents.UserError, match="no key"):
        await run(agent, "again", session=session, run_config=config)


@pytest.mark.parametrize("options", [{}, {"failure_error_function": lambda _, error: "Sorry."}])
async def test_a_tools_exception_is_stored(harness, session, options):
    agent = desks.cashier(result=OSError("disk on fire"), needs_approval=False, **options)
    await run(agent, "go", session=session)
    assert "OSError: disk on fire" in await stored_text(harness)
    assert await states(session) == [("refund", "failed")]
    assert (await session.transcript()).turns[0].tool_calls[0].result.is_error


async def test_the_session_alone_shows_a_failed_tool_as_failed(session):
    agent = desks.cashier(result=OSError("down"), needs_approval=False)
    await Runner.run(agent, "go", session=JournalSession(session))
    assert await states(session) == [("refund", "failed")]


async def test_structured_output_is_the_turns_output(session):
    class Verdict(pydantic.BaseModel):
        refund: int

    model = ScriptedModel([[assistant_message('{"refund": 7}')]])
    await run(Agent(name="a", model=model, output_type=Verdict), "go", session=session)
    assert (await session.transcript()).turns[0].output == {"refund": 7}


@pytest.mark.parametrize("stream", [True, False])
async def test_nothing_stays_of_a_reply_to_input_that_a_guardrail_refuses(session, stream):
    reached = asyncio.Event()

    @agents.input_guardrail
    async def refuse(context, agent, given):
        await reached.wait()
        return agents.GuardrailFunctionOutput(None, True)

    def answer(input):
        reached.set()
        return [assistant_message("SECRET"), function_call("refund", ORDER, call_id="c")]

    agent = desks.cashier().clone(model=desks.FunctionModel(answer), input_guardrails=[refuse])
    with pytest.raises(agents.InputGuardrailTripwireTriggered):
        await run(agent, "go", session=session, stream=stream)
    assert "SECRET" not in str((await session.transcript()).messages())
    assert "SECRET" not in str(await JournalSession(session).get_items())


async def test_what_the_provider_ran_shows_once_as_it_ended(session):
    mcp = {"server_label": "s", "name": "drop", "arguments": "{}"}
    source = {"type": "url_citation", "url": "https://a.example/", "title": "A"}
    cited = assistant_message("See A.").model_dump()
    cited["content"][0]["annotations"] = [source | {"start_index": 0, "end_index": 3}]
    search = {"call_id": None, "status": "completed", "execution": "server"}
    logs = {"container_id": "k", "code": "1+1", "outputs": [{"type": "logs", "logs": "2"}]}
    error = {"type": "http_error", "code": 403, "message": "refused"}
    second = [
        {"type": "mcp_call", "id": "m", "approval_request_id": "r", "output": "dropped", **mcp},
        {"type": "mcp_call", "id": "n", "error": error, **mcp},
        {"type": "tool_search_call", "id": "t", "arguments": {}, **search},
        {"type": "tool_search_output", "id": "o", "tools": [], **search},
        {"type": "code_interpreter_call", "id": "c", "status": "completed", **logs},
        {"type": "image_generation_call", "id": "g", "status": "completed", "result": "aGk="},
        cited,
    ]
    first = [item({"type": "mcp_approval_request", "id": "r", **mcp})]
    model = ScriptedModel([first, [item(entry) for entry in second]])
    server = agents.HostedMCPTool(
        {"type": "mcp", "server_label": "s", "require_approval": "always"}
    )
    await approved(Agent(name="a", model=model, tools=[server]), session, stream=False)
    (turn,) = (await session.transcript()).turns
    assert [(call.name, call.state, call.result.content) for call in turn.tool_calls] == [
        ("drop", "done", [hr.TextBlock("dropped")]),
        ("drop", "failed", [hr.TextBlock("refused")]),
        ("tool_search", "done", []),
        ("code_interpreter", "done", [hr.TextBlock("2")]),
        ("image_generation", "done", [hr.MediaBlock("image/png", b"hi")]),
    ]
    assert turn.messages[-1].blocks[-1].citations == (hr.Citation("https://a.example/", "A"),)


class Machine(agents.AsyncComputer):
    """A shell, an editor and a computer, which note each use."""

    environment, dimensions = "browser", (1, 1)
    click = double_click = drag = keypress = move = scroll = type = None

    def __init__(self):
        self.used = []

    async def wait(self):
        self.used.append("computer")

    async def screenshot(self):
        return "aGk="

    def shell(self, request):
        self.used.append("shell")
        return agents.ShellResult([agents.ShellCommandOutput(stdout="a.txt")])

    def custom(self, context, text):
        self.used.append("custom")
        raise ValueError("no grammar")

    def create_file(self, operation):
        self.used.append("patch")
        return agents.ApplyPatchResult(output="made")


NATIVE_CALLS = {
    "shell": {"type": "shell_call", "action": {"commands": ["ls"]}},
    "custom": {"type": "custom_tool_call", "name": "custom", "input": "x"},
    "patch": {
        "type": "apply_patch_call",
        "operation": {"type": "create_file", "path": "a", "diff": "+a"},
    },
    "computer": {"type": "computer_call", "action": {"type": "wait"}, "pending_safety_checks": []},
}


@pytest.mark.parametrize("kind", NATIVE_CALLS)
async def test_a_retry_repeats_no_kind_of_tool(session, kind):
    machine = Machine()
    call = item({"id": "i", "call_id": "c", "status": "completed", **NATIVE_CALLS[kind]})
    model = ScriptedModel([[call], ConnectionError(), [assistant_message("Ok")]])
    tools = [
        agents.ShellTool(executor=machine.shell),
        agents.CustomTool("custom", "", machine.custom),
        agents.ApplyPatchTool(editor=machine),
        agents.ComputerTool(machine),
    ]
    agent = Agent(name="a", model=model, tools=tools)
    with pytest.raises(ConnectionError):
        await run(agent, "go", session=session, stream=False)
    failed_request, (failed,) = model.last_call.input, (await session.transcript()).turns
    async with session.turn("go", retry_of=failed.id) as turn:
        assert (await run(agent, session=turn, stream=False)).final_output == "Ok"
    assert (machine.used, model.last_call.input) == ([kind], failed_request)
    assert [call.state for call in failed.tool_calls] == ["failed" if kind == "custom" else "done"]


async def test_a_summary_from_the_turn_replaces_the_items(session):
    agent = desks.cashier(requests=(requests := []), needs_approval=False)
    await run(agent, "one", session=session)
    async with session.turn() as turn:
        await turn.compact("summary", [hr.Message.user("So far: a refund.")])
    await run(agent, "two", session=session)
    assert [entry["content"] for entry in requests[2][1]] == ["So far: a refund.", "two"]
