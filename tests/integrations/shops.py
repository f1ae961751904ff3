"""One shop, built on each framework's real runner, so that one test checks both.

The model is a function of what it is sent. A prompt such as "refund:7 lookup:8 / refund:9" asks
for two calls at once and then for a third; any other prompt gets text. Call ids repeat.
"""

import asyncio
import itertools
import json
from typing import NamedTuple


class Reply(NamedTuple):
    text: str
    calls: list[tuple[str, str, int]]


class Shop:
    def __init__(self):
        self.ran = []
        self.requests = []
        self.hooks = {}

    def stall(self, point):
        """The shop will stop at this point for ever, once. Gives the event that says it has."""
        reached = asyncio.Event()

        async def hook():
            del self.hooks[point]
            reached.set()
            await asyncio.Event().wait()

        self.hooks[point] = hook
        return reached

    async def at(self, point):
        if hook := self.hooks.get(point):
            await hook()

    async def tool(self, name, order):
        self.ran.append(f"{name}:{order}")
        await self.at(name)
        return f"{name} {order} ok"

    def reply(self, seen):
        """`seen` is the history as (kind, call id, text). Checked as a provider would check it."""
        self.requests.append([(kind, text) for kind, _, text in seen])
        waiting = []
        for kind, call_id, _ in seen:
            if kind == "call":
                waiting.append(call_id)
            elif kind == "result":
                waiting.remove(call_id)
            else:
                assert not waiting, f"a message follows calls with no result: {seen}"
        assert not waiting, f"calls with no result: {seen}"
        assert seen[-1][0] in ("user", "result"), f"nothing to answer: {seen}"
        start = max(place for place, (kind, _, _) in enumerate(seen) if kind == "user")
        made = sum(kind == "call" for kind, _, _ in seen[start:])
        rounds = [[w for w in part.split() if ":" in w] for part in seen[start][2].split("/")]
        for before, words in zip(
            itertools.accumulate(map(len, [[], *rounds])), rounds, strict=False
        ):
            if before == made and words:
                calls = [word.split(":") for word in words]
                ids = self.call_ids(seen, made)
                return Reply("Let me check. ", [(next(ids), n, int(o)) for n, o in calls])
        return Reply("All done. " if made else "Hello there. ", [])

    def call_ids(self, seen, made):
        return (f"call_{n}" for n in itertools.count())

    async def words(self, reply):
        for word in reply.text.split():
            yield word + " "
            await self.at("after tools" if reply.text.startswith("All") else "text")


class PydanticShop(Shop):
    def __init__(self):
        from pydantic_ai import Agent, DeferredToolRequests, models
        from pydantic_ai.models.function import FunctionModel

        super().__init__()
        models.ALLOW_MODEL_REQUESTS = False
        self.agent = Agent(
            FunctionModel(self._respond, stream_function=self._stream),
            output_type=[str, DeferredToolRequests],
            instructions="Be kind.",
            system_prompt="You keep a SECRET shop.",
        )

        @self.agent.tool_plain(requires_approval=True)
        async def refund(order: int) -> str:
            return await self.tool("refund", order)

        @self.agent.tool_plain
        async def lookup(order: int) -> str:
            return await self.tool("lookup", order)

    async def run(self, session, prompt=None, **options):
        """The final text, or None if the run stopped for approvals."""
        from harness_replay.integrations.pydantic_ai import Journal

        result = await self.agent.run(prompt, capabilities=[Journal(session, **options)])
        return result.output if isinstance(result.output, str) else None

    def _reply(self, messages):
        assert messages[0].parts[0].part_kind == "system-prompt"
        kinds = {
            "user-prompt": "user",
            "text": "text",
            "tool-call": "call",
            "tool-return": "result",
        }
        return self.reply(
            [
                (
                    kinds[part.part_kind],
                    getattr(part, "tool_call_id", None),
                    part.tool_name if part.part_kind == "tool-call" else str(part.content),
                )
                for message in messages
                for part in message.parts
                if part.part_kind in kinds
            ]
        )

    async def _respond(self, messages, info):
        from pydantic_ai import ModelResponse, TextPart, ToolCallPart

        reply = self._reply(messages)
        text = "".join([word async for word in self.words(reply)])
        calls = [ToolCallPart(name, {"order": order}, id_) for id_, name, order in reply.calls]
        return ModelResponse([TextPart(text), *calls])

    async def _stream(self, messages, info):
        from pydantic_ai.models.function import DeltaToolCall

        reply = self._reply(messages)
        async for word in self.words(reply):
            yield word
        for place, (call_id, name, order) in enumerate(reply.calls):
            yield {place: DeltaToolCall(name, json.dumps({"order": order}), tool_call_id=call_id)}


class OpenAIShop(Shop):
    repeats_ids = False

    def __init__(self):
        from agents import Agent, function_tool
        from agents.testing import ModelStep, ScriptedModel

        super().__init__()
        shop = self

        class Model(ScriptedModel):
            async def get_response(self, instructions=None, input=None, *args, **kwargs):
                reply = shop._reply(input)
                async for _ in shop.words(reply):
                    pass
                model = ScriptedModel([ModelStep(output=shop._output(reply))])
                kwargs.pop("system_instructions", None)
                return await model.get_response(instructions, input, *args, **kwargs)

            async def stream_response(self, instructions, input, *args, **kwargs):
                reply = shop._reply(input)
                model = ScriptedModel([ModelStep(output=shop._output(reply))])
                async for event in model.stream_response(instructions, input, *args, **kwargs):
                    if event.type != "response.output_text.delta":
                        yield event
                        continue
                    async for word in shop.words(reply):
                        yield event.model_copy(update={"delta": word})

        @function_tool(needs_approval=True)
        async def refund(order: int) -> str:
            return await self.tool("refund", order)

        @function_tool
        async def lookup(order: int) -> str:
            return await self.tool("lookup", order)

        self.agent = Agent(
            name="shop",
            instructions="You keep a SECRET shop.",
            model=Model(),
            tools=[refund, lookup],
        )

    def call_ids(self, seen, made):
        # The SDK refuses an id twice in a run, and of two in a history it sends only the later.
        start = made if self.repeats_ids else sum(kind == "call" for kind, _, _ in seen)
        return (f"call_{n}" for n in itertools.count(start))

    async def run(self, session, prompt=None, **options):
        from harness_replay.integrations.openai_agents import run

        result = await run(self.agent, prompt, session=session, **options)
        return None if result.interruptions else result.final_output

    def _reply(self, items):
        seen = []
        for item in items:
            if item.get("type") == "function_call":
                seen.append(("call", item["call_id"], item["name"]))
            elif item.get("type") == "function_call_output":
                seen.append(("result", item["call_id"], item["output"]))
            elif item["role"] == "user":
                seen.append(("user", None, str(item["content"])))
            elif item["role"] == "assistant":
                seen.append(("text", None, item["content"][0]["text"]))
        if self.repeats_ids:  # The SDK has moved the earlier calls about; judge this turn alone.
            start = max(place for place, (kind, _, _) in enumerate(seen) if kind == "user")
            results = [entry for entry in seen[start:] if entry[0] == "result"]
            seen = [seen[start], *(("call", id_, "") for _, id_, _ in results), *results]
        return self.reply(seen)

    def _output(self, reply):
        from agents.testing import assistant_message, function_call

        return [
            assistant_message(reply.text, item_id="msg_PROVIDER"),
            *(function_call(name, {"order": order}, call_id=i) for i, name, order in reply.calls),
        ]


SHOPS = {"pydantic_ai": PydanticShop, "openai_agents": OpenAIShop}


def make_shop(framework, folder):
    if framework == "langgraph":
        from tests.integrations.graph_shop import GraphShop

        return GraphShop(folder)
    return SHOPS[framework]()


def told(shop):
    """The tool results in the model's last request."""
    return [text for kind, text in shop.requests[-1] if kind == "result"]


def prompts(shop):
    return [text for kind, text in shop.requests[-1] if kind == "user"]


async def approve_all(session):
    for gate in session.open_gates:
        await session.answer(gate.id, "approve")


async def next_gate(subscription):
    import harness_replay as hr

    async for event, _ in subscription:
        if isinstance(event, hr.GateOpened):
            return event.gate
    raise AssertionError("no gate opened")
