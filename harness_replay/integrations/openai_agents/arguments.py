"""A call's arguments as its approver sees them, and as its tool gets them."""

import json
from typing import Any

from agents import FunctionTool, Tool
from agents.function_schema import function_schema

from harness_replay import ToolCall
from harness_replay.seam import parse_arguments


def validated(tool: Tool | None, given: Any) -> Any:
    """With defaults and after validation. Arguments that the tool will refuse stay as they are."""
    if not (isinstance(tool, FunctionTool) and isinstance(given, dict)):
        return given
    if (function := getattr(tool, "__wrapped__", None)) is None:
        fields = tool.params_json_schema.get("properties", {})
        known = {name: field for name, field in fields.items() if isinstance(field, dict)}
        defaults = {name: field["default"] for name, field in known.items() if "default" in field}
        return given | {name: value for name, value in defaults.items() if name not in given}
    try:
        schema = function_schema(function, use_docstring_info=False, strict_json_schema=False)
        return schema.params_pydantic_model(**given).model_dump(mode="json", by_alias=True)
    except Exception:  # A validator may raise anything, and will again when the tool is called.
        return given


def as_approved(text: str, call: ToolCall | None) -> str:
    """The model's arguments with the approver's edits, and with the defaults that were shown.

    The rest stay as the model gave them, so that no validator is applied to its own result.
    """
    if call is None or call.answer is None or not isinstance(given := parse_arguments(text), dict):
        return text
    shown = call.answer.arguments or {}
    changes = {name: value for name, value in shown.items() if name not in given} | call.edits
    return json.dumps(given | changes) if changes else text
