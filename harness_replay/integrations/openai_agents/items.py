"""The SDK's items: their stored text, their kinds, and those that the journal has to make."""

import base64
import json
from collections.abc import Iterable, Iterator
from typing import Any

from agents import ItemHelpers
from openai.types.responses import ResponseFunctionToolCall

from harness_replay import MediaBlock, Message, TextBlock, ToolCallBlock, ToolResultBlock
from harness_replay.seam import Outcome, parse_arguments

# The SDK's items are typed dicts of some forty shapes, and a session must keep any other too.
Item = Any

_ARGUMENT_FIELDS = ("arguments", "input", "action", "actions", "operation", "queries", "code")


def dump(value: object) -> str:
    """What `SQLiteSession` keeps, NaN and lone surrogates included."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode("utf-8", "backslashreplace").decode()


def kind_of(item: Item) -> str:
    return str(item.get("type") or "message") if isinstance(item, dict) else ""


def call_id_of(item: Item) -> str:
    return str(item.get("call_id") or item.get("approval_request_id") or item.get("id") or "")


def name_of(call: Item) -> str:
    return str(call.get("name") or kind_of(call).removesuffix("_call"))


def is_output(item: Item) -> bool:
    return kind_of(item).endswith("_output") or kind_of(item) == "mcp_approval_response"


def is_call(item: Item) -> bool:
    return kind_of(item).endswith("_call") or kind_of(item) == "mcp_approval_request"


def is_local_call(item: Item) -> bool:
    """Whether the call awaits an output from this side. The provider runs the others."""
    return kind_of(item) == "mcp_approval_request" or (
        is_call(item) and item.get("call_id") is not None
    )


def arguments_of(call: Item) -> Any:
    value = next((call[field] for field in _ARGUMENT_FIELDS if call.get(field) is not None), "")
    return parse_arguments(value if isinstance(value, str) else dump(value))


def without_silence(listed: list[Item]) -> list[Item]:
    """Providers refuse a response that holds only thinking or blank text."""
    kept: list[Item] = []
    is_responses_end = True
    for item in reversed(listed):
        role = item.get("role") if isinstance(item, dict) else None
        if is_responses_end and (_is_blank(item) if role == "assistant" else _is_thinking(item)):
            continue
        is_responses_end = role is not None and role != "assistant"
        kept.append(item)
    return kept[::-1]


def _is_thinking(item: Item) -> bool:
    return kind_of(item) == "reasoning"


def _is_blank(message: Item) -> bool:
    content = message.get("content")
    for part in content if isinstance(content, list) else [content]:
        text = part.get("text") if kind_of(part) == "output_text" else part
        if text is not None and (not isinstance(text, str) or text.strip()):
            return False
    return True


def with_remark(output: Item, remark: str | None) -> Item:
    """An output followed by what the approver changed or said, where its type can carry text."""
    if remark is None:
        return output
    content = output.get("output")
    if isinstance(content, str):
        return {**output, "output": f"{content}\n\n{remark}"}
    if kind_of(output) == "shell_call_output" and content:
        *before, last = content
        return {**output, "output": [*before, {**last, "stderr": f"{last['stderr']}\n{remark}"}]}
    if isinstance(content, list):
        return {**output, "output": [*content, {"type": "input_text", "text": remark}]}
    return output


def told(outcome: Outcome) -> str:
    """An outcome as text for the model."""
    if outcome.result is None:
        return outcome.explanation
    return outcome.result if isinstance(outcome.result, str) else dump(outcome.result)


def stand_in(call: Item, outcome: Outcome) -> Item | None:
    """An output for a call whose turn ended without one, where its type can carry text."""
    kind, text = kind_of(call), told(outcome)
    output: dict[str, Any] = {"type": f"{kind}_output", "call_id": call.get("call_id")}
    if kind == "function_call" and outcome.result is not None:
        asked = ResponseFunctionToolCall.construct(**call)
        output |= ItemHelpers.tool_call_output_item(asked, outcome.result)
    elif kind in ("function_call", "custom_tool_call", "local_shell_call"):
        output |= {"output": text}
    elif kind == "apply_patch_call":
        output |= {"output": text, "status": "completed" if outcome.state == "done" else "failed"}
    elif kind == "shell_call":
        output |= {"output": [{"stdout": "", "stderr": text, "outcome": {"type": "timeout"}}]}
    elif kind == "mcp_approval_request":
        answer = {"approval_request_id": call.get("id"), "approve": False, "reason": text}
        return {"type": "mcp_approval_response", **answer}
    else:
        return None
    return with_remark(output, outcome.remark)


def from_messages(messages: Iterable[Message]) -> Iterator[Item]:
    """The summary that `Turn.compact` stored."""
    for message in messages:
        if message.role == "user":
            yield as_item(message)
        elif message.text:
            yield {"content": message.text, "role": message.role}
        for block in message.blocks:
            if isinstance(block, ToolCallBlock):
                call = {"call_id": block.id, "name": block.name, "arguments": dump(block.arguments)}
                yield {"type": "function_call", **call}
            elif isinstance(block, ToolResultBlock):
                result = {"call_id": block.tool_call_id, "output": block.text}
                yield {"type": "function_call_output", **result}


def as_item(message: Message) -> Item:
    """The prompt of a turn that something else began."""
    if all(isinstance(block, TextBlock) for block in message.blocks):
        return {"content": message.text, "role": "user"}
    content: list[dict[str, Any]] = []
    for block in message.blocks:
        if isinstance(block, TextBlock):
            content.append({"type": "input_text", "text": block.text})
        elif isinstance(block, MediaBlock) and (url := _url_of(block)):
            if block.media_type.startswith("image/"):
                content.append({"type": "input_image", "image_url": url, "detail": "auto"})
            elif url.startswith("data:"):
                name = block.name or "file"
                content.append({"type": "input_file", "file_data": url, "filename": name})
            else:
                content.append({"type": "input_file", "file_url": url})
    return {"content": content, "role": "user"}


def _url_of(block: MediaBlock) -> str | None:
    if block.data is None:
        return block.url
    return f"data:{block.media_type};base64,{base64.b64encode(block.data).decode()}"
