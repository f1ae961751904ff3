"""A FastAPI server with a scripted agent, on two workers. It needs no model and no key.

    pip install 'harness-replay[web]' fastapi
    python examples/chat_server.py [--store ./sessions] [--port 8000]

Start a turn, then open http://127.0.0.1:8000/api/ to watch it and approve the refund:

    curl http://127.0.0.1:8000/api/sessions/demo/turns \\
        -H 'Content-Type: application/json' -d '{"turn_id": "1", "prompt": "Refund order 7"}'

Reload the page mid-sentence, or kill the server while the turn waits and start it again.
A stock `useChat()` front end finds its routes under /api/chat.
"""

import argparse
import asyncio
import json
import os
import re

import uvicorn
from fastapi import FastAPI, Request

import harness_replay as hr
from harness_replay.web import Action, create_app

HELP = "I can look up and refund orders. Try: Refund order 7."


async def look_up_order(order: int) -> dict[str, object]:
    return {"order": order, "item": "Cast-iron pan", "paid": 40}


async def refund(order: int, amount: int) -> dict[str, object]:
    print(f"refunded ${amount} for order {order}", flush=True)
    return {"refunded": amount}


async def say(turn: hr.Turn, key: str, text: str, *calls: hr.ToolCallBlock) -> None:
    """Stream a step as a model would, then store it."""
    for word in re.findall(r"\S+\s*", text):
        turn.delta(word)
        await asyncio.sleep(0.05)
    await turn.step(hr.Message("assistant", [hr.TextBlock(text), *calls]), key=key)


async def use(turn: hr.Turn, call: hr.ToolCallBlock, tool) -> dict:
    result = await turn.once(call.id, tool, tool_call_id=call.id, **call.arguments)
    await turn.step(hr.Message.tool_result(call.id, json.dumps(result)), key=f"{call.id} result")
    return result


async def agent(turn: hr.Turn) -> None:
    """After a pause this runs again from the top. The keys make that safe."""
    if not (number := re.search(r"\d{1,9}", turn.prompt)):
        await say(turn, "help", HELP)
        return
    order = int(number[0])
    look_up = hr.ToolCallBlock("look-up", "look_up_order", {"order": order})
    await say(turn, "intro", f"Let me look up order {order} and see what was paid for it.", look_up)
    found = await use(turn, look_up, look_up_order)

    pay = hr.ToolCallBlock("refund", "refund", {"order": order, "amount": found["paid"]})
    await say(turn, "plan", "It can be refunded in full, once someone approves.", pay)
    answer = await turn.ask(
        "refund",
        f"Refund ${found['paid']}?",
        f"Order {order}: {found['item']}",
        tool_call_id=pay.id,
    )
    if answer.action == "approve":
        await use(turn, pay, refund)
        await say(turn, "done", f"Done: ${found['paid']} is on its way back to you.")
    else:
        await say(turn, "declined", "The refund was not approved, so nothing has changed.")


async def authorize(request: Request, session_id: str | None, action: Action) -> bool:
    """Anyone on this machine may do anything. A real server checks its user's rights here."""
    return request.url.hostname in ("127.0.0.1", "localhost")


def build() -> FastAPI:
    """Called in each worker."""
    ports = (os.environ["CHAT_PORT"], 3000, 5173)  # Its own, and the usual ones of front ends.
    api = create_app(
        hr.connect(os.environ["CHAT_STORE"]),
        authorize=authorize,
        agent=agent,
        origins=[f"http://{host}:{port}" for host in ("127.0.0.1", "localhost") for port in ports],
        viewer=True,
    )
    app = FastAPI(lifespan=api.lifespan)
    app.mount("/api", api)
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A chat server with a scripted agent.")
    parser.add_argument("--store", default="./sessions", help="a directory or a postgresql:// URL")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    os.environ.update(CHAT_STORE=options.store, CHAT_PORT=str(options.port))
    uvicorn.run(
        "chat_server:build",
        factory=True,
        app_dir=os.path.dirname(__file__),
        port=options.port,
        workers=2,
        # Without it, one open stream keeps a worker from ever stopping.
        timeout_graceful_shutdown=2,
    )
