"""LangChain's messages as the journal's, and back."""

import base64
import binascii
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from langchain_core.messages import (
    AIMessage,
    AnyMessage,
    BaseMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
)

import harness_replay as hr
from harness_replay import seam

_MEDIA = ("image", "audio", "video", "file")


def public(message: BaseMessage) -> hr.Message:
    """What people see of a message. Signatures and encrypted parts are left out."""
    blocks = list(_blocks(message.content_blocks))
    if isinstance(message, ToolMessage):
        content = [b for b in blocks if isinstance(b, hr.TextBlock | hr.MediaBlock)]
        failed = message.status == "error"
        return hr.Message("tool", [hr.ToolResultBlock(message.tool_call_id, content, failed)])
    if isinstance(message, AIMessage):
        calls = [hr.ToolCallBlock(c["id"] or "", c["name"], c["args"]) for c in message.tool_calls]
        return hr.Message("assistant", [*blocks, *calls])
    return hr.Message("system" if isinstance(message, SystemMessage) else "user", blocks)


def says_nothing(message: object) -> bool:
    return (
        isinstance(message, AIMessage)
        and not message.invalid_tool_calls
        and all(isinstance(block, hr.ThinkingBlock) for block in public(message).blocks)
    )


def _blocks(parts: Iterable[Mapping[str, Any]]) -> Iterator[hr.Block]:
    for part in parts:
        if part["type"] == "text" and part["text"]:
            cited = [each for each in part.get("annotations", ()) if each.get("url")]
            citations = tuple(hr.Citation(each["url"], each.get("title")) for each in cited)
            yield hr.TextBlock(seam.mend_text(str(part["text"])), citations)
        elif part["type"] == "reasoning" and part.get("reasoning"):
            yield hr.ThinkingBlock(seam.mend_text(part["reasoning"]))
        elif part["type"] in _MEDIA:
            media_type = part.get("mime_type") or f"{part['type']}/*"
            yield hr.MediaBlock(media_type, _decoded(part.get("base64")), part.get("url"))
        elif part["type"] == "server_tool_call":
            yield hr.ToolCallBlock(part["id"], part["name"], part.get("args"))
        elif part["type"] == "server_tool_result":
            text = hr.TextBlock(str(part.get("status", "")))  # Its output may be encrypted.
            yield hr.ToolResultBlock(part["tool_call_id"], [text], part.get("status") == "error")


def _decoded(text: str | None) -> bytes | None:
    try:
        return None if text is None else base64.b64decode(text)
    except binascii.Error:
        return None


def native(message: hr.Message) -> list[AnyMessage]:
    """A message that has no exact form stored, such as a prompt, for LangChain."""
    content = _content(message.blocks)
    results: list[AnyMessage] = [
        result_message(block.tool_call_id, _content(block.content), failed=block.is_error)
        for block in message.blocks
        if isinstance(block, hr.ToolResultBlock)
    ]
    if message.role == "assistant":
        calls = [
            {
                "id": b.id,
                "name": b.name,
                "args": b.arguments if isinstance(b.arguments, dict) else {},
            }
            for b in message.blocks
            if isinstance(b, hr.ToolCallBlock)
        ]
        return [AIMessage(content, tool_calls=calls), *results]
    if results and not content:
        return results
    return [*results, (SystemMessage if message.role == "system" else HumanMessage)(content)]


def result_message(
    call_id: str, content: Any, *, failed: bool = False, name: str | None = None
) -> ToolMessage:
    status = "error" if failed else "success"
    return ToolMessage(content, tool_call_id=call_id, name=name, status=status)


def with_remark(message: ToolMessage, remark: str | None) -> ToolMessage:
    if not remark:
        return message
    if isinstance(message.content, str):
        return message.model_copy(update={"content": f"{message.content}\n\n{remark}"})
    content = [*message.content, {"type": "text", "text": remark}]
    return message.model_copy(update={"content": content})


def _content(blocks: Iterable[hr.Block]) -> Any:
    parts: list[dict[str, Any]] = []
    for block in blocks:
        if isinstance(block, hr.TextBlock):
            parts.append({"type": "text", "text": block.text})
        elif isinstance(block, hr.MediaBlock):
            kind = block.media_type.partition("/")[0]
            part = {"type": kind if kind in _MEDIA else "file", "mime_type": block.media_type}
            if block.data is not None:
                part["base64"] = base64.b64encode(block.data).decode()
            elif block.url is not None:
                part["url"] = block.url
            parts.append(part | ({"filename": block.name} if block.name else {}))
    if len(parts) <= 1 and all(part["type"] == "text" for part in parts):
        return parts[0]["text"] if parts else ""
    return parts
