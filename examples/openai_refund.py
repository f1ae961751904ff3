"""A loop on the openai SDK's Chat Completions, with an approval that outlives its worker.

    python examples/openai_refund.py [STORE] [--model NAME] [--base-url URL]

Without --model, a stand-in answers in place of the service, so no key is needed.
"""

import argparse
import asyncio
import json
import tempfile

import httpx2
from openai import AsyncOpenAI

import harness_replay as hr
from harness_replay.integrations.openai import ChatJournal

SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}
REFUND = {"name": "refund", "description": "Pay an order back.", "parameters": SCHEMA}


async def refund(order: int) -> str:
    print(f"refunding order {order}")
    return f"order {order} refunded"


def make_agent(client: AsyncOpenAI, model: str):
    async def agent(turn: hr.Turn) -> None:
        journal = ChatJournal(turn, client, approve={"refund"})
        for tool_choice in ("required", "none"):  # One round of calls, and then an answer.
            completion = await journal.create(
                model=model,
                messages=await journal.history(limit=20),
                tools=[{"type": "function", "function": REFUND}],
                tool_choice=tool_choice,
                max_completion_tokens=60,
            )
            for call in completion.choices[0].message.tool_calls or []:
                await journal.run_tool(call, {"refund": refund}.get(call.function.name))

    return agent


def stand_in(request: httpx2.Request) -> httpx2.Response:
    last = json.loads(request.content)["messages"][-1]
    function = {"name": "refund", "arguments": '{"order": 7}'}
    delta = {"tool_calls": [{"index": 0, "id": "call_0", "type": "function", "function": function}]}
    if last["role"] == "tool":
        delta = {"content": f"The till says: {last['content']}"}
    choices = [{"index": 0, "delta": delta, "finish_reason": "stop"}]
    chunk = {"id": "1", "object": "chat.completion.chunk", "model": "stand-in", "choices": choices}
    return httpx2.Response(200, text=f"data: {json.dumps(chunk)}\n\n")


async def main(store: str, model: str | None, base_url: str | None) -> None:
    if model is None:
        http = httpx2.AsyncClient(transport=httpx2.MockTransport(stand_in))
        client = AsyncOpenAI(api_key="unused", http_client=http)
    else:
        client = AsyncOpenAI(base_url=base_url)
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
    parser.add_argument("--base-url")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(options.store or scratch, options.model, options.base_url))
