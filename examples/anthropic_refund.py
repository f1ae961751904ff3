"""A loop on the anthropic SDK, with an approval that outlives its worker.

    python examples/anthropic_refund.py [STORE] [--model NAME]

Without --model, a stand-in answers in place of the service, so no key is needed.
"""

import argparse
import asyncio
import json
import tempfile

import httpx2
from anthropic import AsyncAnthropic

import harness_replay as hr
from harness_replay.integrations.anthropic import Journal

SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}
REFUND = {"name": "refund", "description": "Pay an order back.", "input_schema": SCHEMA}


async def refund(order: int) -> str:
    print(f"refunding order {order}")
    return f"order {order} refunded"


def make_agent(client: AsyncAnthropic, model: str):
    async def agent(turn: hr.Turn) -> None:
        journal = Journal(turn, client, approve={"refund"})
        while True:
            message = await journal.create(
                model=model, max_tokens=1024, tools=[REFUND], messages=await journal.history()
            )
            calls = [block for block in message.content if block.type == "tool_use"]
            if not calls:
                return
            for call in calls:
                await journal.run_tool(call, {"refund": refund}.get(call.name))

    return agent


def stand_in(request: httpx2.Request) -> httpx2.Response:
    *earlier, last = json.loads(request.content)["messages"]
    block = {"type": "tool_use", "id": f"t{len(earlier)}", "name": "refund", "input": {"order": 7}}
    if isinstance(last["content"], list):
        block = {"type": "text", "text": f"The till says: {last['content'][0]['content']}"}
    events = {
        "message_start": {"message": {"role": "assistant", "content": [], "usage": {}}},
        "content_block_start": {"index": 0, "content_block": block},
        "message_stop": {},
    }
    frames = (f"event: {t}\ndata: {json.dumps({'type': t, **e})}\n\n" for t, e in events.items())
    return httpx2.Response(200, text="".join(frames))


async def main(store: str, model: str | None) -> None:
    if model is None:
        http = httpx2.AsyncClient(transport=httpx2.MockTransport(stand_in))
        client = AsyncAnthropic(api_key="unused", http_client=http)
    else:
        client = AsyncAnthropic()
    agent = make_agent(client, model or "stand-in")
    async with client, hr.connect(store) as harness:
        turn_id = await harness.send("chat-1", "Refund order 7")
        while True:  # A new worker each time, as after a deploy.
            async with hr.Worker(harness, agent):
                turn = await harness.wait("chat-1", turn_id)
            if not (gates := await harness.open_gates("chat-1")):
                break
            for gate in gates:
                print(f"approving: {gate.title} {gate.arguments}")
                await harness.answer("chat-1", gate.id, "approve")
        for message in (await harness.transcript("chat-1")).messages():
            if message.text:
                print(f"{message.role}: {message.text}")
    if turn.status != "done":
        raise SystemExit(f"the turn failed with {turn.error}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("store", nargs="?")
    parser.add_argument("--model")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(options.store or scratch, options.model))
