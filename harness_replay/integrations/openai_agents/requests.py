"""What a model was given, as a value that can be recorded and compared."""

import dataclasses
from typing import Any

from agents import AgentOutputSchemaBase, FunctionTool, Handoff, ModelSettings, Tool
from pydantic_core import to_jsonable_python

# These say how a tool is run on this side, which no model is told.
_LOCAL_FIELDS = frozenset(
    (
        *("executor", "editor", "computer", "on_invoke_tool", "custom_data_extractor"),
        *("needs_approval", "on_approval", "on_approval_request", "on_safety_check"),
    )
)
# These hold credentials, or say how a request is sent and not what it says.
_UNRECORDED_SETTINGS = ("extra_headers", "extra_query", "retry", "timeout")


def recorded_request(model: str | None, given: dict[str, Any]) -> dict[str, Any]:
    """`given` has the arguments of `Model.get_response` by name."""
    request = {
        "model": model,
        "instructions": given["system_instructions"],
        "prompt": given.get("prompt"),
        "settings": _settings(given["model_settings"]),
        "tools": [_tool(tool) for tool in given["tools"]],
        "handoffs": [_handoff(handoff) for handoff in given["handoffs"]],
        "output_schema": _output_schema(given["output_schema"]),
        "input": given["input"],
    }
    return {name: value for name, value in request.items() if value is not None}


def _settings(settings: ModelSettings) -> Any:
    fields = _set_fields(settings, _UNRECORDED_SETTINGS)
    # The SDK makes this key up from the session's id, or at random.
    extra = dict(fields.pop("extra_args", ()))
    if str(extra.get("prompt_cache_key")).startswith("agents-sdk:"):
        del extra["prompt_cache_key"]
    return _plain(fields | {"extra_args": extra} if extra else fields)


def _tool(tool: Tool) -> Any:
    if isinstance(tool, FunctionTool):
        described = {
            "name": tool.qualified_name,
            "description": tool.description,
            "parameters": tool.params_json_schema,
            "strict": tool.strict_json_schema,
        }
        more = ("defer_loading", "allowed_callers", "output_json_schema")
        return described | {name: value for name in more if (value := getattr(tool, name))}
    return _plain({"name": tool.name, **_set_fields(tool, _LOCAL_FIELDS)})


def _handoff(handoff: Handoff[Any, Any]) -> dict[str, Any]:
    return {
        "name": handoff.tool_name,
        "description": handoff.tool_description,
        "parameters": handoff.input_json_schema,
    }


def _output_schema(schema: AgentOutputSchemaBase | None) -> dict[str, Any] | None:
    if schema is None or schema.is_plain_text():
        return None
    return {"schema": schema.json_schema(), "strict": schema.is_strict_json_schema()}


def _set_fields(value: Any, left_out: Any) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(value) if field.name not in left_out)
    return {name: found for name in names if (found := getattr(value, name)) is not None}


def _plain(value: object) -> Any:
    """An object that is no data is recorded by its class, since its text may hold an address."""
    plain = to_jsonable_python(value, exclude_none=True, fallback=lambda odd: type(odd).__name__)
    return _without_secrets(plain)


def _without_secrets(value: Any) -> Any:
    """A hosted shell's secrets go by a name that the journal does not know for a credential."""
    if isinstance(value, dict):
        return {k: _without_secrets(v) for k, v in value.items() if k != "domain_secrets"}
    return value
