"""What a model is given, as the value that is recorded and that a re-run compares."""

from collections.abc import Sequence
from typing import Any

import msgspec
from pydantic_ai import ToolDefinition
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.settings import ModelSettings

from harness_replay.integrations.pydantic_ai import messages

# No model reads these, and most of them differ from run to run.
_BOOKKEEPING = frozenset({"timestamp", "metadata", "ui_visibility", "retry"})


class _Message(msgspec.Struct):
    kind: str
    parts: list[dict[str, msgspec.Raw]]


_decode = msgspec.json.Decoder(_Message).decode
_NULL = msgspec.Raw(b"null")


def as_sent(text: str) -> msgspec.Raw:
    """A message's JSON without its times, ids and usage."""
    message = _decode(text)
    message.parts = [
        {name: value for name, value in part.items() if name not in _BOOKKEEPING and value != _NULL}
        for part in message.parts
    ]
    return msgspec.Raw(msgspec.json.encode(message))


def request_of(
    model: Model,
    sent: Sequence[msgspec.Raw],
    settings: ModelSettings | None,
    parameters: ModelRequestParameters,
) -> dict[str, Any]:
    default_mode = model.profile.get("default_structured_output_mode", "tool")
    parameters = parameters.with_default_output_mode(default_mode)
    request = {
        "model": model.model_name,
        "instructions": [part.content for part in parameters.instruction_parts or ()],
        "tools": [_tool(tool) for tool in parameters.function_tools],
        "native_tools": parameters.native_tools,
        "output": {
            "mode": parameters.output_mode,
            "tools": [_tool(tool) for tool in parameters.output_tools],
            "object": parameters.output_object,
            "allow_text": parameters.allow_text_output,
        },
        "settings": {**(model.settings or {}), **(settings or {})},
    }
    return {name: messages.jsonable(value) for name, value in request.items()} | {"messages": sent}


def _tool(tool: ToolDefinition) -> dict[str, Any]:
    return {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters_json_schema,
        "strict": tool.strict,
    }
