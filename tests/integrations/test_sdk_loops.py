"""The providers' real clients, against a strict mock of their services on loopback."""

import asyncio
import collections
import contextlib
import functools
import os
import types
from pathlib import Path

import anthropic
import httpx2
import msgspec
import openai
import pytest

import harness_replay as hr
from harness_replay.operations import import_session
from harness_replay.testing import DivergenceError, Recording
from harness_replay.testing.checks import CHECKS
from tests.integrations.sdk_loops import LOOPS
from tests.support.kills import check_kills
from tests.support.providers import KEY, Provider, Refusal, shop_model
from tests.support.providers.rules import sealed
from tests.testing.agents import converse

PNG = "iVBORw0KGgo="


@pytest.fixture
async def provider():
    async with Provider(shop_model) as provider:
        yield provider


@pytest.fixture(params=LOOPS)
def api(request):
    return request.param


@pytest.fixture
async def loop(api, provider):
    async with LOOPS[api].connect(provider) as client:
        yield LOOPS[api](client)


@pytest.fixture
async def harness(connect, tmp_path):
    return await connect(tmp_path / "store")


class Tools(dict):
    def __init__(self):
        super().__init__(lookup=self.lookup, refund=self.refund)
        self.ran = []

    async def lookup(self, order):
        self.ran.append("lookup")
        return f"Order {order} cost 40."

    async def refund(self, order, amount=40):
        self.ran.append(("refund", amount))
        return f"Paid {amount}."


def agent_of(loop, tools, **options):
    return functools.partial(loop.run, tools=tools, **options)


def editable(call):
    return {"editable": ["amount"]}


def sent(provider, loop):
    return provider.requests[-1][loop.field]


async def public_bytes(harness):
    return msgspec.json.encode([event async for event, _ in harness.history("chat")])


@pytest.mark.parametrize("check", CHECKS)
async def test_the_seams_checks(check, loop, provider):
    async def run(turn, script):
        provider.model = script.reply
        names = ("refund", "lookup", "search")
        tools = {name: functools.partial(script.tool, name) for name in names}
        await loop.run(turn, tools, approve={"refund"}, repeatable={"search"}, gate=script.gate)

    await check(run)


def _server_tools(api, reply):
    """Adds what only this provider has, with parts that no browser may see."""
    page = {"url": "https://example.com/policy", "title": "Policy"}
    if api == "anthropic":
        cited = {"type": "web_search_result_location", **page, "cited_text": "Yes."}
        reply["content"][-1]["citations"] = [cited | {"encrypted_index": sealed("index")}]
        found = [{"type": "web_search_result", **page, "encrypted_content": sealed("page")}]
        reply["content"][:0] = [
            {"type": "redacted_thinking", "data": sealed("thought")},
            {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {"q": "x"}},
            {"type": "web_search_tool_result", "tool_use_id": "srv_1", "content": found},
        ]
        return
    cited = page | {"start_index": 0, "end_index": 4}
    if api == "chat":
        annotations = [{"type": "url_citation", "url_citation": cited}]
        reply["choices"][0]["message"]["annotations"] = annotations
        return
    reply["output"][-1]["content"][0]["annotations"] = [{"type": "url_citation", **cited}]
    search = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
    reply["output"][:0] = [
        search | {"action": {"type": "search", "query": "x"}},
        {"type": "image_generation_call", "id": "ig_1", "status": "completed", "result": PNG},
    ]


def _picture(api):
    mark = {"cache_control": {"type": "ephemeral"}}
    source = {"type": "base64", "media_type": "image/png", "data": PNG}
    return {
        "anthropic": [
            {"type": "text", "text": "Here.", **mark},
            {"type": "image", "source": source},
        ],
        "chat": [{"type": "text", "text": "Here."}],
        "responses": [{"type": "input_image", "image_url": f"data:image/png;base64,{PNG}"}],
    }[api]


@pytest.mark.parametrize("own_list", [False, True])
@pytest.mark.parametrize("stream", [True, False])
async def test_the_model_gets_what_it_would_with_no_journal(
    api, loop, provider, harness, stream, own_list
):
    async def photo(order):
        return _picture(api)

    tools, history = Tools() | {"photo": photo}, []
    prompts = ["Hello", "lookup:7 photo:7 / refund:7", "Thanks"]
    provider.edit_reply = [functools.partial(_server_tools, api)]
    bare = [await loop.run_bare(history, prompt, tools) for prompt in prompts]
    expected, provider.requests = provider.requests, []

    provider.edit_reply = [functools.partial(_server_tools, api)]
    loop.settings = {} if stream else {"stream": False}
    for prompt, bare_reply in zip(prompts, bare, strict=True):
        async with harness.session("chat") as session, session.turn(prompt) as turn:
            reply = await loop.run(turn, tools, own_list=own_list)
        assert type(reply) is type(bare_reply)
        assert reply.to_dict(exclude_none=True) == bare_reply.to_dict(exclude_none=True)

    for request in provider.requests:
        assert request.pop("stream", False) == stream
        request.pop("stream_options", None)
    assert provider.requests == expected
    shown = await public_bytes(harness)
    assert b"opaque-" not in shown
    assert b"https://example.com/policy" in shown
    transcript = await harness.transcript("chat")
    assert {call.state for turn in transcript.turns for call in turn.tool_calls} == {"done"}


async def test_readers_get_tokens_and_the_call_is_recorded(loop, harness, session):
    async with session.subscribe() as live:
        await converse(session, agent_of(loop, Tools()), "lookup:7")
        tokens = []
        async for event, _ in live:
            if isinstance(event, hr.StepDone):
                break
            tokens += [(event.channel, event.text)] if isinstance(event, hr.TokenDelta) else []
    assert "".join(text for channel, text in tokens if channel == "thinking") == "Hm."
    assert "".join(text for channel, text in tokens if channel == "text") == "Wait."
    call, _ = [call async for call in harness.model_calls("chat")]
    assert (call.model, call.usage) == ("small-0101", hr.Usage(input_tokens=11, output_tokens=7))
    assert call.request == loop.params([{"role": "user", "content": "lookup:7"}])


async def test_a_stream_that_ends_early_is_no_reply(loop, provider, session):
    provider.edit_events = [lambda events: events[:4]]
    with pytest.raises(loop.Error, match="ended before"):
        await converse(session, agent_of(loop, Tools()), "lookup:7", turn_id="first")
    await converse(session, agent_of(loop, Tools()), "lookup:7", retry_of="first")
    assert provider.requests[0] == provider.requests[1]


async def test_the_gate_shows_defaults_but_not_what_is_bound(loop, provider, session):
    async def refund(order, amount=40, *, user):
        return f"Paid {amount} to {user}."

    tools = {"refund": functools.partial(refund, user="ada")}
    agent = agent_of(loop, tools, approve=lambda call: True, gate=editable, own_list=True)
    await converse(session, agent, "refund:7", {"amount": 25})
    [call] = (await session.transcript()).turns[0].tool_calls
    assert call.gate.arguments == {"order": 7, "amount": 40}
    assert "Paid 25 to ada.\\n\\nThe person" in str(during := sent(provider, loop))
    await converse(session, agent, "Thanks")
    assert sent(provider, loop)[: len(during)] == during


@pytest.mark.parametrize(
    ("call", "told"),
    [
        (("nothing", {}), "no tool named"),
        (("refund", {"order": 7, "user": "eve"}), "unexpected keyword argument"),
        (("refund", {}), "missing a required argument"),
        (("broken", {}), "fail"),
        (("blocking", {"order": 7}), '{"order":7,"thread":true}'),
    ],
)
async def test_what_a_model_is_told(loop, provider, harness, session, call, told):
    async def model(history):
        if history[-1].role == "tool":
            return hr.Message.assistant("So: " + history[-1].blocks[0].text)
        return hr.Message("assistant", [hr.ToolCallBlock("call_0", *call)])

    async def broken():
        raise RuntimeError("the password is hunter2")

    def blocking(order):
        with pytest.raises(RuntimeError):
            asyncio.get_running_loop()
        return {"order": order, "thread": True}

    provider.model = model
    refund = functools.partial(lambda order, user: "Paid.", user="ada")
    agent = agent_of(loop, {"refund": refund, "broken": broken, "blocking": blocking})
    await converse(session, agent, "Go")
    assert told in (await session.transcript()).messages()[-1].text
    assert b"hunter2" not in await public_bytes(harness)
    assert (await (await Recording.capture(harness, "chat")).rerun(agent)).model_calls == 2


async def test_a_resumed_loop_that_keeps_its_own_list(loop, provider, harness):
    tools = Tools()
    agent = agent_of(loop, tools, approve={"refund"}, own_list=True)
    turn_id = await harness.send("chat", "lookup:7 / refund:7")
    async with hr.Worker(harness, agent):
        await harness.wait("chat", turn_id)
    [gate] = await harness.open_gates()
    await harness.answer("chat", gate.id, "approve")
    async with hr.Worker(harness, agent):
        assert (await harness.wait("chat", turn_id)).status == "done"
    assert (len(provider.requests), tools.ran) == (3, ["lookup", ("refund", 40)])
    assert str(sent(provider, loop)).count("cost 40") == 1


async def test_a_turn_that_the_first_version_paused_goes_on(api, loop, provider, harness):
    await import_session(harness, Path(__file__).with_name("samples") / f"sdk.v1.{api}.jsonl")
    [gate] = await harness.open_gates()
    await harness.answer("chat", gate.id, "approve")
    tools = Tools()
    async with hr.Worker(harness, agent_of(loop, tools | {"photo": lambda order: 0})):
        assert (await harness.wait("chat", gate.turn_id)).status == "done"
    assert (len(provider.requests), tools.ran) == (1, [("refund", 40)])
    assert {"role": "user", "content": _picture(api)} in sent(provider, loop)
    assert ("reasoning_content" if api == "chat" else "opaque-") in str(sent(provider, loop))


async def test_a_conversation_moves_between_apis(provider, session):
    async def repeats_ids(history):
        reply = await shop_model(history)
        renamed = [
            msgspec.structs.replace(b, id="a:0") if isinstance(b, hr.ToolCallBlock) else b
            for b in reply.blocks
        ]
        return hr.Message("assistant", renamed)

    files = [
        hr.MediaBlock(kind, b"data", name="f") for kind in ("image/png", "text/csv", "video/mp4")
    ]
    prompt = hr.Message("user", [hr.TextBlock("lookup:1 lookup:2"), *files])
    for api, model in [("chat", repeats_ids), ("anthropic", shop_model), ("responses", shop_model)]:
        provider.model = model
        async with LOOPS[api].connect(provider) as client:
            loop = LOOPS[api](client)
            await converse(session, agent_of(loop, Tools()), prompt if api == "chat" else "Hi")
        history = str(sent(provider, loop))
        assert history.index("Order 1 cost") < history.index("Order 2 cost")
        assert "ZGF0YQ==" in history


async def test_added_messages_a_window_and_a_compaction(api, loop, provider, harness, session):
    item = {"role": "user", "content": _picture(api)}

    async def adding(turn):
        await loop.Journal(turn, loop.client).add(item)
        await loop.run(turn, Tools())

    await converse(session, adding, None)
    for prompt in ("lookup:7", "Thanks"):
        await converse(session, agent_of(loop, Tools()), prompt)
    assert item in sent(provider, loop)
    assert (await session.transcript()).messages()[0].role == "user"

    await converse(session, agent_of(loop, Tools(), limit=3), "Bye")
    assert "Thanks" in str(sent(provider, loop))
    assert "lookup:7" not in str(sent(provider, loop))

    async def compacting(turn):
        await turn.compact("summary", [hr.Message.user("So far: nothing.")])
        await loop.run(turn, Tools())

    await converse(session, compacting, "More")
    assert [m["content"] for m in sent(provider, loop) if m["role"] != "system"] == [
        "So far: nothing."
    ]


@pytest.mark.parametrize("api", ["anthropic", "responses"])
async def test_a_providers_call_that_never_ended_breaks_no_later_turn(api, loop, provider, session):
    def unfinished(reply):
        if api == "anthropic":
            reply["content"].append(
                {"type": "server_tool_use", "id": "s", "name": "w", "input": {}}
            )
        else:
            reply["output"].append({"type": "computer_call", "id": "c", "call_id": "c1"})

    provider.edit_reply = [unfinished]
    for prompt in ("Hello", "Again"):
        await converse(session, agent_of(loop, Tools()), prompt)
    assert len(sent(provider, loop)) == 3


async def test_a_session_reruns_with_the_provider_stopped(loop, provider, harness, tmp_path):
    async def overloaded_once(history):
        provider.model = shop_model
        raise Refusal(529)

    def patient(tools, **options):
        async def agent(turn):
            for _ in range(2):
                with contextlib.suppress(openai.APIStatusError, anthropic.APIStatusError):
                    return await loop.run(turn, tools, **{"approve": {"refund"}} | options)
            return None

        return agent

    provider.model = overloaded_once
    loop.settings = {"extra_headers": {"Authorization": f"Bearer {KEY}"}, "timeout": 30}
    async with harness.session("chat") as session:
        await converse(session, patient(Tools()), "lookup:7 / refund:7", "approve")
        await converse(session, patient(Tools()), "Thanks")
    await provider.stop()
    stored = b"".join(p.read_bytes() for p in Path(tmp_path, "store").rglob("*") if p.is_file())
    assert b"You help with orders" in stored
    assert KEY.encode() not in stored

    recording, tools = await Recording.capture(harness, "chat"), Tools()
    assert (await recording.rerun(patient(tools))).model_calls == 5
    assert tools.ran == []

    async def place(agent):
        with pytest.raises(DivergenceError) as caught:
            await recording.rerun(agent)
        return caught.value.seq, caught.value.path

    seqs = [call.seq async for call in harness.model_calls("chat")]
    [asked] = [seq for event, seq in recording.deliveries if isinstance(event, hr.GateOpened)]
    assert await place(patient(tools, approve=())) == (asked, "call")
    seq, path = await place(patient(tools, limit=1))
    assert (seq, path.startswith(f"request.{loop.field}[")) == (seqs[3], True)
    loop.settings["temperature"] = 0
    assert await place(patient(tools)) == (seqs[0], "request.temperature")
    del loop.settings["temperature"], loop.descriptions["lookup"]
    assert await place(patient(tools)) == (seqs[0], "request.tools[0]")


async def test_misuse_is_named(loop, session):
    async with session.turn("Hello") as turn:
        for client in (openai.OpenAI(api_key=KEY), anthropic.Anthropic(api_key=KEY)):
            with client, pytest.raises(TypeError, match="Async"):
                loop.Journal(turn, client)
        with pytest.raises(TypeError, match="set of names"):
            loop.Journal(turn, loop.client, approve="refund")
        with pytest.raises(TypeError, match="not the functions"):
            loop.Journal(turn, loop.client, approve=[Tools().refund])
        journal = loop.Journal(turn, loop.client)
        with pytest.raises(TypeError, match="leave stream"):
            await journal.create(stream=True)
        with pytest.raises(ValueError, match="none of the tool calls"):
            await journal.run_tool({"id": "made up"}, print)


def killable_loop(inside):
    api, url = os.environ["TEST_PROVIDER"].split()
    options = {"api_key": KEY, "max_retries": 0}
    provider = types.SimpleNamespace(
        openai=options | {"base_url": f"{url}/v1"}, anthropic=options | {"base_url": url}
    )

    async def answered(response):
        inside(f"model {response.request.content.count(b' ok')}")

    async def tool(name, order):
        inside(name)
        return f"{name} ok"

    async def agent(turn):
        http = httpx2.AsyncClient(event_hooks={"response": [answered]}, verify=False)
        tools = {name: functools.partial(tool, name) for name in ("lookup", "search", "refund")}
        async with LOOPS[api].connect(provider, http_client=http) as client:
            await LOOPS[api](client).run(turn, tools, approve={"refund"}, repeatable={"lookup"})

    return agent


@pytest.mark.parametrize(
    ("api", "shared_target"),
    [("anthropic", "postgres"), ("chat", "files"), ("responses", "files")],
    indirect=["shared_target"],
)
async def test_a_kill_at_any_moment(api, provider, shared_target, tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_PROVIDER", f"{api} {provider.url}")
    prompt = "lookup:7 search:7 / refund:7"
    whole = await check_kills(
        shared_target, tmp_path, killable_loop, once={"search", "refund"}, prompt=prompt
    )
    assert [call.state for call in whole.turns[0].tool_calls] == ["done"] * 3


async def test_a_retry_asks_again_what_an_interrupt_left_unanswered(harness, loop):
    tools = Tools()
    async with hr.Worker(harness, agent_of(loop, tools, approve={"refund"})):
        turn_id = await harness.send("chat", "refund:7")
        for _ in range(2):
            await harness.wait("chat", turn_id)
            await harness.interrupt("chat")
            assert (await harness.wait("chat", turn_id)).status == "interrupted"
            turn_id = await harness.retry("chat", turn_id)
        await harness.wait("chat", turn_id)
        assert tools.ran == []
        [gate] = await harness.open_gates("chat")
        await harness.answer("chat", gate.id, "approve")
        assert (await harness.wait("chat", turn_id)).status == "done"
    assert tools.ran == [("refund", 40)]
    recording = await Recording.capture(harness, "chat")
    await recording.rerun(agent_of(loop, tools, approve={"refund"}))


async def is_risky(call):
    return call.name == "refund"


@pytest.mark.parametrize("api", ["chat"])
@pytest.mark.parametrize("approve", [lambda: (name for name in ["refund"]), lambda: is_risky])
async def test_approve_may_be_a_generator_or_an_async_function(harness, loop, approve):
    tools = Tools()
    async with harness.session("chat") as session:
        await converse(
            session, agent_of(loop, tools, approve=approve()), "lookup:7 refund:7", "deny"
        )
    assert tools.ran == ["lookup"]


@pytest.mark.parametrize("api", ["chat"])
async def test_a_tool_whose_result_is_no_json_has_not_failed(harness, loop, provider):
    circular = {"paid": 40}
    circular["self"] = circular
    tools = {"refund": lambda order: circular, "lookup": lambda order: {"file": "caf\udce9"}}
    async with harness.session("chat") as session:
        await converse(session, agent_of(loop, tools), "lookup:7 refund:7")
        assert [c.state for c in (await session.transcript()).turns[0].tool_calls] == ["done"] * 2
    found, paid = (message["content"] for message in sent(provider, loop)[-2:])
    assert ("caf" in found, "40" in paid) == (True, True)


@pytest.mark.parametrize("api", ["chat"])
async def test_any_collection_in_a_request_is_recorded(harness, loop):
    def agent_with(system):
        async def agent(turn):
            journal = loop.Journal(turn, loop.client)
            said = {"role": "system", "content": system}
            messages = collections.deque([said, *await journal.history()])
            await journal.create(model="small", messages=messages)

        return agent

    async with harness.session("chat") as session:
        await converse(session, agent_with("Help."), "Hello")
    with pytest.raises(DivergenceError, match=r"request.messages\[0\].content"):
        await (await Recording.capture(harness, "chat")).rerun(agent_with("Refuse."))


@pytest.mark.parametrize("api", ["chat"])
async def test_a_rerun_does_not_log_a_recorded_failure(harness, loop, caplog):
    agent = agent_of(loop, {"lookup": lambda order: 1 / 0})
    async with harness.session("chat") as session:
        await converse(session, agent, "lookup:7")
    await (await Recording.capture(harness, "chat")).rerun(agent)
    assert caplog.messages.count("the tool 'lookup' failed") == 1
