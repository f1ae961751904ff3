"""Agents whose models are functions of their input, so that any process gives the same replies."""

import json

import pydantic
from agents import Agent, Model, function_tool, handoff
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from agents.usage import Usage
from openai.types.responses import (
    Response,
    ResponseCompletedEvent,
    ResponseOutputItem,
    ResponseTextDeltaEvent,
)

item = pydantic.TypeAdapter(ResponseOutputItem).validate_python


class FunctionModel(Model):
    """`answer(input)` gives a response's items. `requests` has all that the model was given."""

    def __init__(self, answer, requests=None):
        self.model = "function"
        self.answer = answer
        self.requests = [] if requests is None else requests

    def _scripted(self, instructions, input, settings, tools, schema, handoffs, *_):
        names = [tool.name for tool in tools] + [target.tool_name for target in handoffs]
        self.requests.append(json.loads(json.dumps([instructions, input, names])))
        usage = Usage(requests=1, input_tokens=10, output_tokens=2, total_tokens=12)
        return ScriptedModel([ModelStep(output=self.answer(input), usage=usage)])

    async def get_response(self, **given):
        return await self._scripted(*list(given.values())[:7]).get_response(**given)

    async def stream_response(self, *given, **more):
        reply = await self._scripted(*given).get_response(*given, **more)
        for message in reply.output:
            for part in message.content if message.type == "message" else ():
                yield ResponseTextDeltaEvent.construct(
                    type="response.output_text.delta", delta=part.text
                )
        usage = {"input_tokens": 10, "output_tokens": 2, "total_tokens": 12}
        response = Response.construct(id="resp", output=reply.output, usage=usage)
        yield ResponseCompletedEvent.construct(type="response.completed", response=response)


def steps(name, *responses, inside=lambda name: None, requests=None):
    """A model that gives each response once in a turn, and then text that quotes the results.

    A response is a list of (tool, arguments) and other items.
    """

    def answer(input):
        inside(f"{name} model")
        users = [n for n, entry in enumerate(input) if entry.get("role") == "user"]
        since = input[max(users, default=0) :]
        made = {entry.get("call_id") for entry in since}
        for number, response in enumerate(responses):
            stem = f"{name}_{len(users)}_{number}"
            if f"{stem}_{len(response) - 1}" not in made:
                return [assistant_message(f"Step {number}.", item_id=f"msg_{stem}")] + [
                    function_call(*call, call_id=f"{stem}_{n}") if isinstance(call, tuple) else call
                    for n, call in enumerate(response)
                ]
        results = [str(entry["output"]) for entry in since if "output" in entry]
        return [assistant_message(f"{name}: {results}", item_id=f"msg_{name}_{len(users)}")]

    return FunctionModel(answer, requests)


def tool(name, inside=lambda name: None, result=None, **options):
    async def call(order: int, amount: int = 10):
        inside(name)
        if isinstance(result, Exception):
            raise result
        return f"{name} {order} {amount}" if result is None else result

    return function_tool(call, name_override=name, description_override=f"Do {name}.", **options)


ORDER = {"order": 7}


def shop(inside=lambda name: None, requests=None):
    """Three replies and three tools: two side by side, one of them gated."""
    calls = [("search", ORDER)], [("lookup", ORDER), ("refund", ORDER)]
    return Agent(
        name="shop",
        instructions="Be kind.",
        model=steps("shop", *calls, inside=inside, requests=requests),
        tools=[
            tool("search", inside, {"b": 1, "a": [2]}),
            tool("lookup", inside),
            tool("refund", inside, needs_approval=True),
        ],
    )


def cashier(inside=lambda name: None, requests=None, **options):
    """One gated call. `options` are the tool's."""
    model = steps("shop", [("refund", ORDER)], inside=inside, requests=requests)
    refund = tool("refund", inside, **{"needs_approval": True} | options)
    return Agent(name="shop", model=model, tools=[refund])


def triage(inside=lambda name: None, requests=None, to=None, **options):
    calls = [("note", ORDER), ("transfer_to_shop", {})]
    return Agent(
        name="triage",
        model=steps("triage", calls, inside=inside, requests=requests),
        tools=[tool("note", inside)],
        handoffs=[handoff(to or shop(inside, requests), **options)],
    )


def desk(inside=lambda name: None, requests=None, clerk=None, **options):
    clerk = (clerk or shop(inside, requests)).as_tool("clerk", "Ask the clerk.", **options)
    model = steps("desk", [("clerk", {"input": "Refund 7"})], inside=inside, requests=requests)
    return Agent(name="desk", model=model, tools=[clerk])
