import json

import pytest
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Command
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode
from pydantic_ai import Agent, Tool, ToolReturn
from pydantic_ai.models.test import TestModel

import harness_replay as hr
from harness_replay import operations, seam
from harness_replay.integrations.langgraph import run
from harness_replay.integrations.opentelemetry import instrument, trace_session
from harness_replay.integrations.pydantic_ai import Journal
from tests.integrations.langgraph_shop import Model, shop
from tests.testing.agents import OverloadedError, Shop, calls, converse, record_refunds


class Collector:
    def __init__(self):
        self._exporter, self.provider = InMemorySpanExporter(), TracerProvider()
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))

    @property
    def spans(self):
        return self._exporter.get_finished_spans()

    def named(self, name):
        return [span for span in self.spans if span.name.startswith(name)]

    def tree(self):
        names = {span.context.span_id: span.name for span in self.spans}
        return [(span.name, span.parent and names[span.parent.span_id]) for span in self.spans]

    def facts(self):
        return [(s.name, s.start_time, s.end_time, dict(s.attributes)) for s in self.spans]


@pytest.fixture
async def harness(connect):
    return await connect("memory:")


def traced(harness, **options):
    collector = Collector()
    instrument(harness, tracer_provider=collector.provider, **options)
    return collector


async def stored(harness, **options):
    collector = Collector()
    await trace_session(harness, "chat", tracer_provider=collector.provider, **options)
    return collector


@pytest.mark.parametrize("content", [False, True])
async def test_live_and_stored_spans_agree(harness, content):
    live = traced(harness, content=content, provider_name="acme")
    await record_refunds(harness)
    assert live.facts() == (await stored(harness, content=content, provider_name="acme")).facts()
    inside = ["chat small-1", "execute_tool lookup", "chat small-1", "gate", "execute_tool refund"]
    assert live.tree()[:7] == [
        *((name, "invoke_agent") for name in [*inside, "chat small-1"]),
        ("invoke_agent", None),
    ]
    model = live.named("chat")[0].attributes
    assert (model["gen_ai.usage.input_tokens"], model["gen_ai.provider.name"]) == (1200, "acme")
    failed = live.named("execute_tool lookup")[1]
    assert (failed.status.status_code, failed.attributes["error.type"]) == (
        StatusCode.ERROR,
        "KeyError",
    )
    assert [g.attributes["harness_replay.gate.approved"] for g in live.named("gate")] == [
        True,
        False,
    ]

    everything = "".join(span.to_json() for span in live.spans)
    private = ["Refund order 7", "You help", "cost 40", "Refund?", "KeyError: 404", "amount"]
    assert [text in everything for text in private] == [content] * len(private)
    if content:
        prompt = {"role": "user", "parts": [{"type": "text", "content": "Refund order 7"}]}
        assert json.loads(model["gen_ai.input.messages"]) == [prompt]


async def test_spans_nest_in_the_callers_and_around_the_tools(harness, session):
    live = traced(harness)
    tracer = live.provider.get_tracer("app")

    async def research():
        tracer.start_span("http").end()
        async with hr.current_turn().subagent("helper", "Dig", tool_call_id="c") as helper:
            await Shop(["Dug."])(helper)

    with tracer.start_as_current_span("request"):
        async with session.turn("Go") as turn:
            await turn.repeatable("research", research, tool_call_id="c")
            tracer.start_span("query").end()
        tracer.start_span("after").end()
    assert live.tree() == [
        ("http", "execute_tool research"),
        ("chat small-1", "invoke_agent helper"),
        ("invoke_agent helper", "execute_tool research"),
        ("execute_tool research", "invoke_agent"),
        ("query", "invoke_agent"),
        ("invoke_agent", "request"),
        ("after", "request"),
        ("request", None),
    ]


async def test_a_turn_that_pauses_and_then_fails(harness):
    live = traced(harness)
    shop = Shop([calls(("refund", {"order": 7, "amount": 1})), OverloadedError(529)])
    turn_id = await harness.send("chat", "Refund")
    async with hr.Worker(harness, shop):
        await harness.wait("chat", turn_id)
    waiting = await stored(harness)
    assert {s.attributes.get("harness_replay.outcome") for s in waiting.spans} == {
        None,
        "unfinished",
    }
    [gate] = await harness.open_gates()
    await harness.answer("chat", gate.id, "approve")
    async with hr.Worker(harness, shop):
        await harness.wait("chat", turn_id)

    whole = await stored(harness)
    outcomes = [span.attributes["harness_replay.outcome"] for span in live.named("invoke_agent")]
    assert outcomes == ["paused", "failed"]
    assert [s.attributes["error.type"] for s in whole.named("invoke_agent")] == ["OverloadedError"]
    assert live.named("chat")[1].attributes["error.type"] == "OverloadedError"
    gates = [[fact for fact in spans.facts() if fact[0] == "gate"] for spans in (live, whole)]
    assert (len(gates[0]), gates[0]) == (1, gates[1])


async def test_a_broken_observer_costs_no_turn_and_can_be_stopped(harness, session, caplog):
    stop = seam.observe(harness, lambda earlier: object())
    await converse(session, Shop(["Hi."]), "Hello")
    assert (await session.transcript()).turns[0].status == "done"
    assert "an observer raised" in caplog.text
    caplog.clear()
    stop()
    await converse(session, Shop(["Hi."]), "Hello")
    assert caplog.text == ""


async def test_a_span_shows_a_pydantic_ai_tools_value_and_not_its_stored_form(harness):
    values = {"text": "paid", "data": {"euros": 5}, "rich": ToolReturn(5, metadata="hidden")}
    values["long"] = ["x" * 20_000]
    tools = [Tool(giving(value), name=name) for name, value in values.items()]
    live = traced(harness, content=True)
    async with harness.session("chat") as session:
        await Agent(TestModel(), tools=tools).run("Pay", capabilities=[Journal(session)])
    for collector in (live, await stored(harness, content=True)):
        assert results(collector) == {
            "text": "paid",
            "data": '{"euros":5}',
            "rich": "5",
            "long": '["' + "x" * 9_998 + "…",
        }


async def test_a_span_shows_what_a_langgraph_tool_told_the_model(harness):
    @tool
    async def count(order: int, runtime: ToolRuntime) -> Command:
        """Count."""
        said = ToolMessage("3 secrets", tool_call_id=runtime.tool_call_id, artifact="hidden")
        return Command(update={"messages": [said]})

    async with harness.session("chat") as session, session.turn("count:3") as turn:
        await run(shop(Model(), None, more=[count]), turn)
    assert results(await stored(harness, content=True)) == {"count": "3 secrets"}
    await operations.redact_session(harness, "chat", "secrets")
    assert "secrets" not in results(await stored(harness, content=True))["count"]


def giving(value):
    return lambda: value


def results(collector):
    spans = [span.attributes for span in collector.named("execute_tool")]
    return {span["gen_ai.tool.name"]: span["gen_ai.tool.call.result"] for span in spans}
