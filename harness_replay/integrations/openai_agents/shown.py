"""The SDK's items as the public blocks that readers see."""

import base64
import binascii
import re
from collections.abc import Container, Iterable
from typing import Any

from harness_replay import (
    Block,
    Citation,
    MediaBlock,
    Message,
    TextBlock,
    ThinkingBlock,
    ToolCallBlock,
    ToolResultBlock,
)
from harness_replay.integrations.openai_agents import items
from harness_replay.integrations.openai_agents.items import Item

_MEDIA_TYPES = {
    "input_image": "image/*",
    "input_audio": "audio/*",
    "computer_screenshot": "image/*",
    "image": "image/*",
}
_TEXT_FIELDS = ("text", "refusal", "stdout", "stderr", "logs")
# What the SDK gives a model in place of the result of a tool that raised or timed out.
_SDK_FAILURE = re.compile(
    r"An error occurred while running the tool\.( Please try again\. Error: .*)?"
    r"|Tool '.*' timed out after \S+ seconds\.|Tool execution was not approved\.",
    re.DOTALL,
)


def identity(item: Item) -> str:
    """Equal for an item as the model gave it and as the SDK later hands it to the session."""
    if items.is_call(item) or items.is_output(item):
        return f"{items.kind_of(item)} {items.call_id_of(item)}"
    return f"{items.kind_of(item)} {shown([item])!r}"


def shown(listed: Iterable[Item], errors: Container[str] = ()) -> list[Message]:
    """`errors` has the ids of the calls whose output is no result."""
    messages: list[Message] = []
    for item in listed:
        message = _shown(item, errors)
        if message is None or not message.blocks:
            continue
        if messages and messages[-1].role == message.role == "assistant":
            messages[-1].blocks.extend(message.blocks)
        else:
            messages.append(message)
    return messages


def as_reply(output: list[Item]) -> Message:
    """A response as one message. The results of the tools that the provider ran are part of it."""
    return Message("assistant", [block for message in shown(output) for block in message.blocks])


def _shown(item: Item, errors: Container[str]) -> Message | None:
    kind = items.kind_of(item)
    # System and developer messages are instructions, which readers do not see.
    if kind == "message" and item.get("role") in ("user", "assistant"):
        return Message(item["role"], [*_content(item.get("content"))])
    if kind == "reasoning":
        parts = _content(item.get("summary")) or _content(item.get("content"))
        return Message(
            "assistant", [ThinkingBlock(p.text) for p in parts if isinstance(p, TextBlock)]
        )
    if kind == "mcp_approval_response":
        # After an approval, the provider's own call brings the result.
        reason = _content(item.get("reason"))
        refusal = ToolResultBlock(str(item.get("approval_request_id")), reason, is_error=True)
        return None if item.get("approve") else Message("tool", [refusal])
    if kind == "tool_search_output" and item.get("call_id") is None:
        return None  # The provider searched, and its call has said so.
    if items.is_output(item):
        return Message("tool", [_result(item, errors)])
    if items.is_call(item):
        return Message("assistant", _call(item))
    return None


def _call(item: Item) -> list[Block]:
    call = ToolCallBlock(items.call_id_of(item), items.name_of(item), items.arguments_of(item))
    if items.is_local_call(item):
        return [call]
    if item.get("approval_request_id"):  # The request for approval was shown as the call.
        return [_result(item, ())]
    return [call, _result(item, ())]


def _result(item: Item, errors: Container[str]) -> ToolResultBlock:
    call_id, output = items.call_id_of(item), item.get("output")
    failed = (
        call_id in errors
        or item.get("status") in ("failed", "incomplete")
        or bool(item.get("error"))
        or (isinstance(output, str) and _SDK_FAILURE.fullmatch(output) is not None)
    )
    if items.kind_of(item) == "image_generation_call":
        return ToolResultBlock(call_id, _generated_image(item), failed)
    error = item.get("error")
    if isinstance(error, dict):
        error = error.get("message") or error.get("content")
    content = output or item.get("outputs") or item.get("results") or error or output
    return ToolResultBlock(call_id, _content(content), failed)


def _generated_image(item: Item) -> list[TextBlock | MediaBlock]:
    try:
        data = base64.b64decode(item.get("result") or "", validate=True)
    except (binascii.Error, TypeError, ValueError):
        data = b""
    kind = item.get("output_format")
    kind = kind if kind in ("jpeg", "webp") else "png"
    return [MediaBlock(f"image/{kind}", data)] if data else []


def _content(content: Any) -> list[TextBlock | MediaBlock]:
    blocks: list[TextBlock | MediaBlock] = []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, str):
            blocks.append(TextBlock(part))
        elif isinstance(part, dict):
            kind = items.kind_of(part)
            if kind in _MEDIA_TYPES:
                blocks.append(MediaBlock(_MEDIA_TYPES[kind]))
            elif kind == "input_file":
                name = part.get("filename")
                name = name if isinstance(name, str) else None
                blocks.append(MediaBlock("application/octet-stream", name=name))
            else:
                texts = (part.get(field) for field in _TEXT_FIELDS)
                cited = _citations(part.get("annotations"))
                blocks += (TextBlock(t, cited) for t in texts if t and isinstance(t, str))
    return blocks


def _citations(annotations: Any) -> tuple[Citation, ...]:
    found: dict[str, Citation] = {}
    for note in annotations if isinstance(annotations, list) else ():
        if items.kind_of(note) == "url_citation" and isinstance(url := note.get("url"), str):
            title = note.get("title")
            found.setdefault(url, Citation(url, title if isinstance(title, str) else None))
    return tuple(found.values())
