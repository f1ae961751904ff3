"""A strict stand-in for the model providers, on loopback, for their real clients.

    async with Provider(model) as provider:
        client = openai.AsyncOpenAI(**provider.openai)  # Or AsyncAnthropic(**provider.anthropic)

`await model(history)` takes `hr.Message`s and gives one. It may raise `Refusal(status)`. The
provider speaks Chat Completions, Responses and Messages, streamed or not. It signs thinking, and
answers 400 to a request that the real service would refuse, such as one with an altered signature
or a call that has no result. `provider.requests` has the bodies that it took.
"""

import asyncio
import contextlib
import json
import socket

import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from tests.support.providers import chat, messages, responses
from tests.support.providers.rules import Refusal
from tests.support.providers.shop import shop_model

__all__ = ["KEY", "Provider", "Refusal", "shop_model"]

KEY = "sk-test-0123456789abcdefghijklmnop"


class _Server(uvicorn.Server):
    def __init__(self, config):
        super().__init__(config)
        self.is_up = asyncio.Event()

    @contextlib.contextmanager
    def capture_signals(self):
        yield

    async def startup(self, sockets=None):
        await super().startup(sockets)
        self.is_up.set()


class Provider:
    def __init__(self, model):
        self.model = model
        self.requests = []
        # Each changes the next reply in its wire form, or the events of the next stream.
        self.edit_reply = []
        self.edit_events = []

    async def __aenter__(self):
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        self.openai = {"base_url": f"{self.url}/v1", "api_key": KEY, "max_retries": 0}
        self.anthropic = self.openai | {"base_url": self.url}
        apis = {"/v1/chat/completions": chat, "/v1/responses": responses, "/v1/messages": messages}
        routes = [Route(path, self._route(api), methods=["POST"]) for path, api in apis.items()]
        config = uvicorn.Config(
            Starlette(routes=routes), log_config=None, lifespan="off", ws="none"
        )
        self._server = _Server(config)
        self._serving = asyncio.create_task(self._server.serve([self._socket]))
        await self._server.is_up.wait()
        return self

    async def __aexit__(self, *exc_info):
        await self.stop()

    async def stop(self):
        self._server.should_exit = self._server.force_exit = True
        for task in self._server.server_state.tasks:
            task.cancel()
        await self._serving

    def _route(self, api):
        async def handle(request):
            body = await request.json()
            try:
                if KEY not in (
                    request.headers.get("authorization") or request.headers["x-api-key"]
                ):
                    raise Refusal(401, "the key is wrong")
                history = api.read(body)
                self.requests.append(body)
                reply = api.write(await self.model(history), body, len(history))
            except Exception as error:
                problem = {"type": "invalid_request_error", "message": repr(error)}
                status = error.status if isinstance(error, Refusal) else 400
                return JSONResponse({"type": "error", "error": problem}, status)
            if self.edit_reply:
                self.edit_reply.pop(0)(reply)
            if not body.get("stream"):
                return JSONResponse(reply)
            events = list(api.events(reply, body))
            events = self.edit_events.pop(0)(events) if self.edit_events else events
            return Response("".join(map(_frame, events)), media_type="text/event-stream")

        return handle


def _frame(event):
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"
