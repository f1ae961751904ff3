"""The gate that a plain `interrupt` becomes, and what `interrupt` returns for its answer."""

import json
from collections.abc import Mapping
from typing import Any, cast

from langgraph.types import Interrupt
from pydantic import ValidationError
from pydantic_core import to_jsonable_python

import harness_replay as hr

_GATE_FIELDS = {"title", "body", "actions", "tool_call_id", "arguments", "editable", "remember_as"}
_FREE_ANSWER = "answer"

Schema = Mapping[str, Any] | None


def schema_of(pending: Interrupt) -> Schema:
    """`interrupt` has turned a class into its JSON Schema."""
    return cast(Schema, pending.response_schema)


def fields(pending: Interrupt) -> dict[str, Any]:
    """The keywords of `Turn.open_gate`."""
    value, schema = pending.value, schema_of(pending)
    given: dict[str, Any]
    if isinstance(value, str):
        given = {"title": value}
    elif isinstance(value, dict) and "title" in value and value.keys() <= _GATE_FIELDS:
        given = dict(value)
    else:
        given = {"title": "Go on?", "body": _as_json(value)}
    if "actions" in given or "arguments" in given:
        return given
    if choices := _choices(schema):
        given["actions"] = choices
    elif is_typed_in(schema):
        given["actions"] = [_FREE_ANSWER]
        if _wants_json(schema):
            advice = f"Answer with JSON that fits this schema: {_as_json(schema)}"
            given["body"] = f"{given.get('body', '')}\n\n{advice}".lstrip()
    return given


def is_typed_in(schema: Schema) -> bool:
    """Whether a person writes the answer, so that it may not fit."""
    return schema is not None and schema.get("type") != "boolean" and not _choices(schema)


def misfit(error: Exception) -> str:
    problems = error.errors() if isinstance(error, ValidationError) else []
    said = (" ".join([*map(str, each["loc"]), f"({each['msg']})"]) for each in problems)
    return f"An answer did not fit: {', '.join(said)}"


def value(answer: hr.GateResolved, schema: Schema) -> Any:
    """A denial is False, so that `if interrupt(...)` does not go ahead."""
    if answer.reason != "answered" or (answer.action == "deny" and not _choices(schema)):
        return False
    if answer.approved and schema is not None and schema.get("type") == "boolean":
        return True
    if answer.approved and answer.arguments is not None:
        return answer.arguments
    if answer.action != _FREE_ANSWER:
        return answer.action
    try:
        return json.loads(answer.text or "") if _wants_json(schema) else answer.text
    except (ValueError, RecursionError):
        return answer.text  # LangGraph checks it against the schema.


def _choices(schema: Schema) -> list[str]:
    choices = (schema or {}).get("enum", [])
    return list(choices) if all(isinstance(choice, str) for choice in choices) else []


def _wants_json(schema: Schema) -> bool:
    return schema is not None and schema.get("type") != "string"


def _as_json(value: object) -> str:
    return json.dumps(to_jsonable_python(value, fallback=str), ensure_ascii=False)
