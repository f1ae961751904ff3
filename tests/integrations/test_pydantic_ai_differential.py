"""Over random conversations, the model gets the same requests with and without a journal.

Each conversation is also re-run from its recording.
"""

import dataclasses
import random

import pytest
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    BinaryImage,
    DeferredToolRequests,
    ModelRetry,
    TextPart,
    ThinkingPart,
    ToolDenied,
    ToolFailed,
    ToolReturn,
)
from pydantic_ai import messages as ai
from pydantic_ai.capabilities import ProcessHistory

from harness_replay.integrations.pydantic_ai import Journal
from harness_replay.testing import Recording
from tests.integrations.pydantic_models import call, model_of

TOOLS = ["look", "photo", "fussy", "broken", "pay", "queue", "missing"]
DENIED = "Not run: the call was denied. Reason: no"


class Verdict(BaseModel):
    ok: bool


def window(messages):
    prompts = [
        n for n, m in enumerate(messages) if "ask" in str(getattr(m.parts[-1], "content", ""))
    ]
    return messages[prompts[-2] :] if len(prompts) > 1 else messages


def shorten_in_place(messages):
    for part in (part for message in messages[:-8] for part in message.parts):
        if isinstance(part, TextPart):
            part.content = part.content[:3]
    return messages


def copy_all(messages):
    return [dataclasses.replace(message) for message in messages]


def as_seen(messages, info):
    unread = {"timestamp", "run_id", "conversation_id"}
    dumped = ai.ModelMessagesTypeAdapter.dump_python(messages, mode="json")
    parts = [[{k: v for k, v in p.items() if k not in unread} for p in m["parts"]] for m in dumped]
    return parts, info.instructions, [tool.name for tool in info.function_tools]


def make_agent(seed, sent, prompts):
    def respond(messages, info):
        sent.append(as_seen(messages, info))
        chance = random.Random(f"{seed} {len(sent)}")
        parts = [ThinkingPart("Hmm.", signature="sig")] * chance.randrange(2)
        if chance.random() < 0.5:
            final = [TextPart("Wrong."), TextPart("Fine, thanks."), call("final_result", ok=True)]
            return [*parts, chance.choice(final)]
        names = chance.sample(TOOLS, chance.randint(1, 3))
        calls = [call(name, f"call_{n}", order=chance.randrange(2)) for n, name in enumerate(names)]
        return [*parts, TextPart("Let me see."), *calls]

    processor = [None, window, shorten_in_place, copy_all][seed % 4]
    agent = Agent(
        model_of(respond),
        output_type=[str, Verdict, DeferredToolRequests],
        instructions="Be kind.",
        system_prompt="Rules.",
        retries=50,
        capabilities=[ProcessHistory(processor)] if processor else [],
    )
    if seed % 3 == 0:
        agent.system_prompt(dynamic=True)(lambda: f"So far {len(prompts) // 2} pairs.")

    @agent.output_validator
    def validate(output):
        if output == "Wrong.":
            raise ModelRetry("Try again.")
        return output

    @agent.tool_plain
    async def look(order: int):
        return {"z": order, "a": [1.5, None]}

    @agent.tool_plain
    async def photo(order: int):
        picture = BinaryImage(b"\x89PNG", media_type="image/png")
        return ToolReturn("a photo", content=["See", picture], metadata={"order": order})

    @agent.tool_plain
    async def fussy(order: int):
        raise ModelRetry("Try 8.")

    @agent.tool_plain
    async def broken(order: int):
        raise ToolFailed("Out of order.")

    @agent.tool_plain
    async def queue(order: int):
        return Verdict(ok="{maybe}" if order else True)

    @agent.tool_plain(requires_approval=True)
    async def pay(order: int):
        return "paid"

    return agent


async def without_a_journal(seed, stream):
    sent, prompts, history = [], [], []
    agent = make_agent(seed, sent, prompts)

    async def drain(ctx, events):
        async for _ in events:
            pass

    options = {"event_stream_handler": drain} if stream else {}
    for n in range(5):
        prompts.append(f"ask {n}")
        result = await agent.run(prompts[-1], message_history=history, **options)
        while isinstance(asked := result.output, DeferredToolRequests):
            approvals = {
                c.tool_call_id: bool(c.args_as_dict()["order"]) or ToolDenied(DENIED)
                for c in asked.approvals
            }
            result = await agent.run(
                message_history=result.all_messages(),
                deferred_tool_results=asked.build_results(approvals=approvals),
                **options,
            )
        history = result.all_messages()
    return sent


@pytest.mark.parametrize("seed", range(24))
async def test_the_model_cannot_tell(connect, seed):
    sent, prompts, stream = [], [], bool(seed // 4 % 2)
    agent, harness = make_agent(seed, sent, prompts), await connect("memory:")
    session = await harness.session("chat")
    for n in range(5):
        prompts.append(f"ask {n}")
        await agent.run(prompts[-1], capabilities=[Journal(session, stream=stream)])
        while session.open_gates:
            for gate in session.open_gates:
                if gate.arguments["order"]:
                    await session.answer(gate.id, "approve")
                else:
                    await session.answer(gate.id, "deny", text="no")
            if seed % 5 < 2:
                await session.aclose()
                session = await harness.session("chat")
            await agent.run(capabilities=[Journal(session, stream=stream)])
    await session.aclose()
    for number, pair in enumerate(zip(sent, await without_a_journal(seed, stream), strict=True)):
        assert pair[0] == pair[1], number

    async def again(turn):
        prompts[:] = range(int(turn.prompt.split()[1]) + 1)
        await agent.run(capabilities=[Journal(turn, stream=stream)])

    sent.clear()
    await (await Recording.capture(harness, "chat")).rerun(again)
    assert sent == []
