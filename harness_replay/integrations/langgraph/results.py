"""A tool's result as it is stored: its text where that is all there is, or else its exact form."""

from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Command
from msgspec import json

from harness_replay import seam
from harness_replay.integrations.langgraph import values
from harness_replay.integrations.langgraph.messages import result_message

_EXACT = "langgraph.v1"


async def store(
    claim: seam.ToolClaim, serde: SerializerProtocol, result: object, call_id: str, name: str
) -> None:
    text = result.content if isinstance(result, ToolMessage) else None
    if isinstance(text, str) and result == result_message(call_id, text, name=name):
        await claim.finish(text)
    else:
        exact = _without_random_ids(values.dump(serde, result))
        await claim.finish({_EXACT: exact}, shown=_text(result))


def _without_random_ids(tree: Any) -> Any:
    """Each new message gets one, and a re-run compares this with what the tool gives then."""
    match tree:
        case {"map": parts} if "tool_call_id" in parts[::2]:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            kept = [(k, None if k == "id" and str(v).startswith("lc_") else v) for k, v in pairs]
            return {"map": [part for pair in kept for part in pair]}
        case dict():
            return {kind: _without_random_ids(parts) for kind, parts in tree.items()}
        case list():
            return [_without_random_ids(part) for part in tree]
    return tree


def _text(result: object) -> str:
    """What the model is told, with no artifact and none of the state that a `Command` sets."""
    match result:
        case ToolMessage():
            return seam.mend_text(str(result.text))
        case Command(update={"messages": list(parts)}) | Command(update=list(parts)) | list(parts):
            return "\n".join(filter(None, map(_text, parts)))
    return ""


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
