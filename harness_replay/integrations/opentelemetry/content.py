"""Messages and requests as the GenAI conventions want them in attributes."""

from collections.abc import Iterator
from typing import Any

import msgspec

import harness_replay as hr

_REQUEST_FIELDS = {
    "gen_ai.input.messages": ("messages", "input"),
    "gen_ai.system_instructions": ("system", "instructions", "system_instructions"),
    "gen_ai.tool.definitions": ("tools",),
}


def as_text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def conventional(message: hr.Message) -> dict[str, Any]:
    return {"role": message.role, "parts": [_part(block) for block in message.blocks]}


def of_reply(reply: hr.Message) -> str:
    asks = any(isinstance(block, hr.ToolCallBlock) for block in reply.blocks)
    return as_text([conventional(reply) | {"finish_reason": "tool_call" if asks else "stop"}])


def of_request(request: Any) -> Iterator[tuple[str, str]]:
    """A request has the shape that its maker gave it. Messages of a provider's stay in its form."""
    fields = request if isinstance(request, dict) else {"messages": request}
    for attribute, names in _REQUEST_FIELDS.items():
        value = next((fields[name] for name in names if fields.get(name)), None)
        if attribute == "gen_ai.system_instructions" and isinstance(value, str):
            value = [{"type": "text", "content": value}]
        elif attribute == "gen_ai.input.messages" and isinstance(value, list):
            value = [_request_message(item) for item in value]
        if value is not None:
            yield attribute, as_text(value)


def _request_message(item: Any) -> Any:
    match item:
        case {"role": str(role), "content": str(text), **others} if not others:
            return {"role": role, "parts": [{"type": "text", "content": text}]}
    try:
        return conventional(msgspec.convert(item, hr.Message))
    except msgspec.ValidationError:
        return item


def _part(block: hr.Block) -> dict[str, Any]:
    match block:
        case hr.TextBlock():
            return {"type": "text", "content": block.text}
        case hr.ThinkingBlock():
            return {"type": "reasoning", "content": block.text}
        case hr.ToolCallBlock():
            named = {"id": block.id, "name": block.name, "arguments": block.arguments}
            return {"type": "tool_call", **named}
        case hr.ToolResultBlock():
            return {"type": "tool_call_response", "id": block.tool_call_id, "response": block.text}
    # Not its bytes, which would make a span too large for most collectors.
    return {
        "type": "uri" if block.url else "media",
        "mime_type": block.media_type,
        "uri": block.url,
    }
