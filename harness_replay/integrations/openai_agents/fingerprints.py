"""Making a paused run's state whole again after a redaction.

The SDK keeps a hash of each call in the state, and refuses one whose call no longer fits it. It has
no public way to make that hash, so the recipe is repeated here, and used for redacted states alone.
"""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from harness_replay.integrations.openai_agents import items
from harness_replay.integrations.openai_agents.items import Item

# A redaction adds this field to a state that it changes. Part of the stored format.
_MARK = "redacted"
_HASHED_FIELDS = (
    *("type", "name", "namespace", "server_label", "arguments", "input", "action", "actions"),
    *("pending_safety_checks", "operation", "operations", "environment", "caller"),
)


def mend_if_redacted(state: dict[str, Any]) -> None:
    if state.pop(_MARK, False):
        _mend(state)


def _mend(state: dict[str, Any]) -> None:
    known = state["context"].get("tool_invocations", {})
    for found in _objects_in(list(state.values())):
        if _is_a_state(found):  # That of an agent which is used as a tool.
            _mend(found)
        elif (record := known.get(items.call_id_of(found))) and record["type"] == found.get("type"):
            record["fingerprint"] = _fingerprint(found, record["approval_scope"])


def _is_a_state(value: dict[str, Any]) -> bool:
    return "$schemaVersion" in value and isinstance(value.get("context"), dict)


def _objects_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
        value = [] if _is_a_state(value) else list(value.values())
    if isinstance(value, list):
        for member in value:
            yield from _objects_in(member)


def _fingerprint(call: Item, scope: str) -> str:
    hashed = {name: _without_nulls(call.get(name)) for name in _HASHED_FIELDS}
    if call["type"] == "function_call":
        hashed["name"] = hashed["namespace"] = None
    hashed = {name: value for name, value in hashed.items() if value is not None}
    if "arguments" in hashed:
        hashed["arguments"] = _parsed(call["arguments"])
    hashed["approval_scope"] = scope
    text = json.dumps(hashed, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _parsed(arguments: Any) -> Any:
    try:
        value = json.loads(arguments)
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return arguments
    return value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
