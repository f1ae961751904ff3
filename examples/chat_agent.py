"""The agent of chat_server.py, on Pydantic AI, and a scripted stand-in for its model."""

import asyncio
import json
import os
import re
from collections.abc import AsyncIterator

os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")
os.environ.setdefault("PYDANTIC_AI_NO_BANNER", "1")

from pydantic_ai import Agent, DeferredToolRequests, RunContext, ToolReturnPart, UserPromptPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

import harness_replay as hr
from harness_replay.integrations.pydantic_ai import Journal
from harness_replay.web import run_in_browser

shop = Agent(
    instructions="You work in a shop. Look an order up before you refund it.",
    output_type=[str, DeferredToolRequests],
)


@shop.tool_plain
async def look_up_order(order: int) -> dict[str, object]:
    """Find what was bought, and what was paid."""
    return {"order": order, "item": "Cast-iron pan", "paid": 40}


@shop.tool_plain(requires_approval=True)
async def refund(order: int, amount: int) -> dict[str, object]:
    """Pay an amount back."""
    print(f"refunded ${amount} for order {order}", flush=True)
    return {"refunded": amount}


@shop.tool
async def time_zone(context: RunContext) -> str:
    """Find the customer's time zone."""
    key = f"time zone {context.tool_call_id}"
    return str(await run_in_browser(hr.current_turn(), key, "browser_time_zone"))


def gate(call: hr.ToolCallBlock) -> dict[str, object]:
    order, amount = call.arguments["order"], call.arguments["amount"]
    return {"title": f"Refund ${amount}?", "body": f"Order {order}", "editable": ["amount"]}


async def reply(harness: hr.Harness, turn: hr.Turn, model: str) -> None:
    """After a restart this runs again from the top, and repeats nothing that had finished."""
    journal = Journal(turn, gate=gate, repeatable={"look_up_order", "time_zone"})
    await shop.run(model=model or scripted_model(harness, turn), capabilities=[journal])


# A stand-in for a model

HELP = """Try one of these:

- **Refund order 7**
- Tell a story
- Count
- What is my time zone?
- Fail"""
STORY = (
    "Once upon a time there was a pan. " + "It was seasoned, and seasoned again. " * 8 + "The end."
)


def next_move(messages: list) -> tuple[str, tuple[str, dict] | None]:
    """What to say, and which tool to call."""
    match messages[-1].parts[-1]:
        case ToolReturnPart(tool_name="look_up_order", content={"order": order, "paid": paid}):
            return "It can be refunded in full.", ("refund", {"order": order, "amount": paid})
        # With the approver's edit or note, the content is a list that ends in those words.
        case ToolReturnPart(content={"refunded": amount} | [{"refunded": amount}, _]):
            return f"Done: ${amount} is on its way back to you.", None
        case ToolReturnPart(tool_name="time_zone", content=zone):
            return f"Your clock is set to {zone}.", None
        case UserPromptPart(content=str(text)) if number := re.search(r"\d{1,9}", text):
            return "Let me look that up.", ("look_up_order", {"order": int(number[0])})
        case UserPromptPart(content=str(text)) if "zone" in text.lower():
            return "Let me ask your browser.", ("time_zone", {})
        case UserPromptPart(content=str(text)) if "count" in text.lower():
            return "Stop me when you like: " + ", ".join(map(str, range(1, 2000))), None
        case UserPromptPart(content=str(text)):
            return STORY if "story" in text.lower() else HELP, None
        case UserPromptPart():
            return "Thank you for the attachment.", None
    return "Nothing has changed.", None


def scripted_model(harness: hr.Harness, turn: hr.Turn) -> FunctionModel:
    async def stream(messages: list, info: object) -> AsyncIterator:
        if turn.prompt.lower() == "fail":
            turns = (await harness.transcript(turn.session_id)).turns
            if not any(other.id == turn.id and other.retry_of for other in turns):
                yield "Let me"
                raise ConnectionError("the model is down; a retry will work")
        text, call = next_move(messages)
        for word in re.findall(r"\S+\s*", text):
            yield word
            await asyncio.sleep(0.05)
        if call is not None:
            yield {0: DeltaToolCall(call[0], json.dumps(call[1]))}

    return FunctionModel(stream_function=stream)
