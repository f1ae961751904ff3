"""The SDK's items as stored text, and as the public blocks that readers see."""

import base64
import json
from collections.abc import Container, Iterable
from typing import Any

from harness_replay.events.messages import (
    Block,
    MediaBlock,
    Message,
    TextBlock,
    ThinkingBlock,
    ToolCallBlock,
    ToolResultBlock,
)
from harness_replay.integrations.approvals import parsed

# The SDK's items are typed dicts of some forty shapes, and a session must keep any other too.
Item = Any

_MEDIA_TYPES = {
    "input_image": "image/*",
    "input_audio": "audio/*",
    "computer_screenshot": "image/*",
}
_ARGUMENT_FIELDS = ("arguments", "input", "action", "actions", "operation", "queries", "code")


def dump(value: object) -> str:
    """What `SQLiteSession` keeps, NaN and lone surrogates included."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode("utf-8", "backslashreplace").decode()


def kind_of(item: Item) -> str:
    return str(item.get("type") or "message") if isinstance(item, dict) else ""


def call_id_of(item: Item) -> str:
    return str(item.get("call_id") or item.get("approval_request_id") or item.get("id") or "")


def is_output(item: Item) -> bool:
    return kind_of(item).endswith("_output")


def is_call(item: Item) -> bool:
    return kind_of(item).endswith("_call") or kind_of(item) == "mcp_approval_request"


def arguments_of(call: Item) -> Any:
    value = next((call[field] for field in _ARGUMENT_FIELDS if call.get(field) is not None), "")
    return parsed(value if isinstance(value, str) else dump(value))


def identity(item: Item) -> str:
    """Equal for an item as the model gave it and as the SDK later hands it to the session."""
    if is_call(item) or is_output(item):
        return f"{kind_of(item)} {call_id_of(item)}"
    return f"{kind_of(item)} {shown([item])!r}"


def stand_in(call: Item, text: str) -> Item | None:
    """An output for a call whose turn ended without one, where its type can carry text."""
    kind = kind_of(call)
    output: dict[str, Any] = {"type": f"{kind}_output", "call_id": call.get("call_id")}
    if kind in ("function_call", "custom_tool_call", "local_shell_call"):
        return output | {"output": text}
    if kind == "apply_patch_call":
        return output | {"output": text, "status": "failed"}
    if kind == "shell_call":
        ended = {"stdout": "", "stderr": text, "outcome": {"type": "timeout"}}
        return output | {"output": [ended]}
    return None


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


def shown(items: Iterable[Item], errors: Container[str] = ()) -> list[Message]:
    """`errors` has the ids of the calls whose output is no result."""
    messages: list[Message] = []
    for item in items:
        message = _shown(item, errors)
        if message is None or not message.blocks:
            continue
        if messages and messages[-1].role == message.role == "assistant":
            messages[-1].blocks.extend(message.blocks)
        else:
            messages.append(message)
    return messages


def _shown(item: Item, errors: Container[str]) -> Message | None:
    kind = kind_of(item)
    # System and developer messages are instructions, which readers do not see.
    if kind == "message" and item.get("role") in ("user", "assistant"):
        return Message(item["role"], [*_content(item.get("content"))])
    if kind == "reasoning":
        parts = _content(item.get("summary")) or _content(item.get("content"))
        return Message(
            "assistant", [ThinkingBlock(p.text) for p in parts if isinstance(p, TextBlock)]
        )
    if is_output(item):
        failed = call_id_of(item) in errors or item.get("status") == "failed"
        result = ToolResultBlock(call_id_of(item), _content(item.get("output")), failed)
        return Message("tool", [result])
    if is_call(item):
        call_id, name = call_id_of(item), str(item.get("name") or kind.removesuffix("_call"))
        blocks: list[Block] = [ToolCallBlock(call_id, name, arguments_of(item))]
        if "call_id" not in item and item.get("status") in ("completed", "failed"):
            # The provider ran it, and no output item follows.
            failed = item["status"] == "failed" or bool(item.get("error"))
            blocks.append(ToolResultBlock(call_id, _content(item.get("output")), failed))
        return Message("assistant", blocks)
    return None


def _content(content: Any) -> list[TextBlock | MediaBlock]:
    blocks: list[TextBlock | MediaBlock] = []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, str):
            blocks.append(TextBlock(part))
        elif isinstance(part, dict):
            kind = kind_of(part)
            if kind in _MEDIA_TYPES:
                blocks.append(MediaBlock(_MEDIA_TYPES[kind]))
            elif kind == "input_file":
                name = part.get("filename")
                name = name if isinstance(name, str) else None
                blocks.append(MediaBlock("application/octet-stream", name=name))
            else:
                texts = (part.get(field) for field in ("text", "refusal", "stdout", "stderr"))
                blocks += (TextBlock(text) for text in texts if text and isinstance(text, str))
    return blocks
