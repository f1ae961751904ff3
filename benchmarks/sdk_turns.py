"""What one turn of a loop on a provider's SDK costs in a long conversation.

The SDKs' own clients make each request, and a transport in this process answers it at once.
"""

import json
from collections.abc import AsyncIterator
from typing import Any

import httpx2
from anthropic import AsyncAnthropic
from openai import AsyncOpenAI

import harness_replay as hr
from benchmarks.measure import Bench, Row, check
from benchmarks.turn_costs import WINDOW, answer, prompt, windowed
from harness_replay.integrations.anthropic import Journal
from harness_replay.integrations.openai import ChatJournal


class _Shop:
    def __init__(self) -> None:
        self.sent = 0
        http = httpx2.AsyncClient(transport=httpx2.MockTransport(self._reply))
        options: dict[str, Any] = {"api_key": "-", "base_url": "http://127.0.0.1"}
        self._anthropic = AsyncAnthropic(http_client=http, **options)
        self._openai = AsyncOpenAI(http_client=http, **options)

    def _reply(self, request: httpx2.Request) -> httpx2.Response:
        self.sent = len(json.loads(request.content)["messages"])
        reply: dict[str, Any] = {"id": "reply", "model": "shop"}
        if request.url.path.endswith("/messages"):
            reply |= {"type": "message", "role": "assistant", "stop_reason": "end_turn"}
            reply["content"] = [{"type": "text", "text": answer()}]
            reply["usage"] = {"input_tokens": 1, "output_tokens": 1}
        else:
            reply |= {"object": "chat.completion", "created": 0}
            message = {"role": "assistant", "content": answer()}
            reply["choices"] = [{"index": 0, "finish_reason": "stop", "message": message}]
        return httpx2.Response(200, json=reply)

    async def anthropic_turn(self, session: hr.Session) -> None:
        async with session.turn(prompt()) as turn:
            await self._ask(Journal(turn, self._anthropic))

    async def openai_turn(self, session: hr.Session) -> None:
        async with session.turn(prompt()) as turn:
            await self._ask(ChatJournal(turn, self._openai))

    async def _ask(self, journal: Journal | ChatJournal) -> None:
        messages = await journal.history(limit=WINDOW)
        await journal.create(model="shop", max_tokens=100, messages=messages, stream=False)


async def run(bench: Bench) -> AsyncIterator[Row]:
    shop = _Shop()
    for sdk, turn in (("anthropic", shop.anthropic_turn), ("openai", shop.openai_turn)):
        async for row in windowed(bench, bench.scratch(), f"A turn on `{sdk}`", turn):
            yield row
        check("the messages sent", WINDOW - 1 <= shop.sent <= WINDOW + 1, True)
