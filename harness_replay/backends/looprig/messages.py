"""Go's messages and blocks as ours."""

from typing import cast, get_args

from harness_replay.backends.looprig.fields import Fields
from harness_replay.events.messages import (
    Block,
    MediaBlock,
    Message,
    Role,
    TextBlock,
    ThinkingBlock,
    ToolCallBlock,
    ToolResultBlock,
)
from harness_replay.journal.encoding import to_json


def message(fields: Fields) -> Message:
    role = fields.text("role")
    if role not in get_args(Role):
        raise ValueError(f"it has a message of the unknown role {role[:64]!r}")
    if role == "tool":
        return Message("tool", [_result(fields, "blocks")])
    return Message(cast(Role, role), blocks(fields, "blocks"))


def blocks(owner: Fields, key: str) -> list[Block]:
    return [_block(fields) for fields in owner.objects(key)]


def _block(fields: Fields) -> Block:
    match kind := fields.text("type"):
        case "text" | "refusal":
            return TextBlock(fields.text("text"))
        case "thinking":
            return ThinkingBlock(fields.text("thinking"), fields.text("signature") or None)
        case "tool_use":
            return ToolCallBlock(fields.text("id"), fields.text("name"), fields.value("input"))
        case "tool_result":
            return _result(fields, "content")
        case "image" | "audio" | "document":
            source = fields.object("source") if kind == "image" else fields
            return MediaBlock(
                fields.text("mediatype"),
                data=source.data("data") or fields.text("text").encode() or None,
                url=source.text("url") or None,
                name=fields.text("name") or None,
            )
    raise ValueError(f"it has a block of the unknown type {kind[:64]!r}")


def _result(fields: Fields, key: str) -> ToolResultBlock:
    """Go lets a result hold any block, even another result. Ours hold text and media."""
    content: list[TextBlock | MediaBlock] = []
    is_error = fields.flag("is_error")
    for block in blocks(fields, key):
        if isinstance(block, ToolResultBlock):
            content += block.content
            is_error |= block.is_error
        elif isinstance(block, ThinkingBlock):
            content.append(TextBlock(block.text))
        elif isinstance(block, ToolCallBlock):
            content.append(TextBlock(to_json(block).decode()))
        else:
            content.append(block)
    return ToolResultBlock(fields.text("tool_use_id"), content, is_error)
