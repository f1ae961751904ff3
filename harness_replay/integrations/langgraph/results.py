"""A tool's result as it is stored: its text where that is all there is, or else its exact form."""

from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from msgspec import json

from harness_replay import seam
from harness_replay.integrations.langgraph import values
from harness_replay.integrations.langgraph.messages import result_message

_EXACT = "langgraph.v1"


def stored(serde: SerializerProtocol, result: object, call_id: str, name: str) -> object:
    text = result.content if isinstance(result, ToolMessage) else None
    if isinstance(text, str) and result == result_message(call_id, text, name=name):
        return text
    return {_EXACT: values.dump(serde, result)}


def restored(serde: SerializerProtocol, outcome: seam.Outcome, call_id: str, name: str) -> Any:
    result = outcome.result
    if not outcome.has_result:
        failed = outcome.state != "done"
        return result_message(call_id, outcome.explanation, failed=failed, name=name)
    if isinstance(result, dict) and _EXACT in result:
        return values.load(serde, result[_EXACT])
    # `Session.settle` may have stored any value.
    text = result if isinstance(result, str) else json.encode(result).decode()
    return result_message(call_id, text, name=name)
