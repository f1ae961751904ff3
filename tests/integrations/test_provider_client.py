"""The frameworks' real Chat Completions models, with the provider played by a mock transport."""

import json

import httpx2
import pytest
from agents import OpenAIChatCompletionsModel
from openai import AsyncOpenAI
from pydantic_ai import models
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.integrations.shops import approve_all


def provider(requests):
    def respond(request):
        body = json.loads(request.content)
        requests.append([m for m in body["messages"] if m["role"] != "system"])
        message, reason = {"role": "assistant", "content": "All done."}, "stop"
        if requests[-1][-1]["content"] == "Refund order 7":
            function = {"name": "refund", "arguments": '{"order": 7}'}
            call = {"index": 0, "id": "call_0", "type": "function", "function": function}
            message, reason = message | {"content": "Sure.", "tool_calls": [call]}, "tool_calls"
        head = {"id": "chatcmpl-1", "created": 1_700_000_000, "model": "some-model"}
        if not body.get("stream"):
            choice = {"index": 0, "message": message, "finish_reason": reason}
            return httpx2.Response(
                200, json=head | {"object": "chat.completion", "choices": [choice]}
            )
        choice = {"index": 0, "delta": message, "finish_reason": reason}
        chunk = json.dumps(head | {"object": "chat.completion.chunk", "choices": [choice]})
        text = f"data: {chunk}\n\ndata: [DONE]\n\n"
        return httpx2.Response(200, text=text, headers={"content-type": "text/event-stream"})

    http = httpx2.AsyncClient(transport=httpx2.MockTransport(respond))
    return AsyncOpenAI(api_key="unused", base_url="http://127.0.0.1/v1", http_client=http)


@pytest.mark.parametrize("stream", [True, False])
async def test_the_provider_gets_each_message_once(shop, framework, session, monkeypatch, stream):
    requests = []
    async with provider(requests) as client:
        if framework == "pydantic_ai":
            monkeypatch.setattr(models, "ALLOW_MODEL_REQUESTS", True)
            shop.agent.model = OpenAIChatModel(
                "some-model", provider=OpenAIProvider(openai_client=client)
            )
        else:
            shop.agent.model = OpenAIChatCompletionsModel("some-model", client)
        await shop.run(session, "Refund order 7", stream=stream)
        await approve_all(session)
        assert await shop.run(session, stream=stream) == "All done."
        await shop.run(session, "Thanks", stream=stream)
    said = [(message["role"], message["content"]) for message in requests[-1]]
    assert said == [
        ("user", "Refund order 7"),
        ("assistant", "Sure."),
        ("tool", "refund 7 ok"),
        ("assistant", "All done."),
        ("user", "Thanks"),
    ]
    shown = (await session.transcript()).messages()
    assert [message.role for message in shown] == [role for role, _ in said] + ["assistant"]
