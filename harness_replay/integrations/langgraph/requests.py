"""What a model is sent, as it is recorded: with no random id, timing or credential."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from langchain.agents.middleware import ModelRequest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.runnables import RunnableBinding
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

_LEFT_OUT = re.compile(r"header|api_?key|secret|password|credential|(^|_)token$|^stream", re.I)


def of_agent(request: ModelRequest[Any]) -> dict[str, Any]:
    system = [request.system_message] if request.system_message else []
    described = of_model(request.model, [*system, *request.messages], request.model_settings)
    described["tools"] = [
        tool if isinstance(tool, dict) else convert_to_openai_tool(tool) for tool in request.tools
    ]
    if request.tool_choice is not None:
        described["tool_choice"] = request.tool_choice
    if (wanted := request.response_format) is not None:
        schema: Any = wanted.schema
        described["response_format"] = {
            "strategy": type(wanted).__name__,
            "schema": schema if isinstance(schema, dict) else TypeAdapter(schema).json_schema(),
        }
    return described


def of_model(
    model: object, messages: Sequence[BaseMessage], settings: Mapping[str, Any]
) -> dict[str, Any]:
    while isinstance(model, RunnableBinding):
        settings = {**model.kwargs, **settings}
        model = model.bound
    own = model.asdict() if isinstance(model, BaseChatModel) else {}
    return {
        "settings": _plain(_without_secrets({**own, **settings})),
        "messages": [_message(message) for message in messages],
    }


def _without_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _without_secrets(value) if isinstance(value, Mapping) else value
        for name, value in settings.items()
        if value is not None and not _LEFT_OUT.search(str(name))
    }


def _message(message: BaseMessage) -> dict[str, Any]:
    described: dict[str, Any] = {"role": message.type, "content": message.content}
    if message.name:
        described["name"] = message.name
    if isinstance(message, AIMessage) and (message.tool_calls or message.invalid_tool_calls):
        calls: list[Any] = [*message.tool_calls, *message.invalid_tool_calls]
        described["tool_calls"] = [{k: call[k] for k in ("id", "name", "args")} for call in calls]
    if isinstance(message, ToolMessage):
        described |= {"tool_call_id": message.tool_call_id, "status": message.status}
    return described


def _plain(value: object) -> Any:
    """An object with no JSON form is recorded by its class, since its repr may hold an address."""
    return to_jsonable_python(
        value,
        bytes_mode="base64",
        fallback=lambda odd: getattr(odd, "__name__", type(odd).__name__),
    )
