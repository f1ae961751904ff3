"""Pydantic AI's messages as stored text, and as the public blocks that readers see."""

import copy
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic_ai import messages as ai
from pydantic_core import PydanticSerializationError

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
from harness_replay.journal.encoding import mend_text

Prompt = str | Sequence[ai.UserContent]

_REDACTED = "The result is not shown."


def dump(message: ai.ModelMessage) -> str:
    adapter = ai.ModelMessagesTypeAdapter
    try:
        listed = adapter.dump_json([message])
    except PydanticSerializationError:
        listed = adapter.dump_json([_mended(message)])
    return listed[1:-1].decode()


def load(texts: Iterable[str]) -> list[ai.ModelMessage]:
    return ai.ModelMessagesTypeAdapter.validate_json(f"[{','.join(texts)}]")


def _mended(value: Any) -> Any:
    """Pydantic refuses lone surrogates; the journal takes them as U+FFFD."""
    if isinstance(value, str):
        return mend_text(value)
    if isinstance(value, dict):
        return {_mended(key): _mended(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_mended(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, _mended(getattr(value, field.name)))
    return value


def as_prompt(message: Message) -> Prompt:
    """The prompt of a turn that something else began."""
    if all(isinstance(block, TextBlock) for block in message.blocks):
        return message.text
    return [content for block in message.blocks if (content := _as_content(block)) is not None]


def _as_content(block: Block) -> ai.UserContent | None:
    if isinstance(block, TextBlock):
        return block.text
    if not isinstance(block, MediaBlock):
        return None
    if block.data is not None:
        content = ai.BinaryContent(block.data, media_type=block.media_type)
        return ai.BinaryContent.narrow_type(content)
    if block.url is None:
        return None
    if block.url.startswith("data:"):
        return ai.BinaryContent.from_data_uri(block.url)
    kinds: dict[str, Any] = {"image": ai.ImageUrl, "audio": ai.AudioUrl, "video": ai.VideoUrl}
    kind = kinds.get(block.media_type.partition("/")[0], ai.DocumentUrl)
    linked: ai.UserContent = kind(block.url, media_type=block.media_type)
    return linked


def shown_prompt(prompt: Prompt) -> Message:
    return Message("user", [*_shown_content([prompt] if isinstance(prompt, str) else prompt)])


def shown_response(response: ai.ModelResponse) -> list[Message]:
    blocks: list[Block] = []
    for part in response.parts:
        if isinstance(part, ai.TextPart) and part.content:
            blocks.append(TextBlock(part.content))
        elif isinstance(part, ai.ThinkingPart) and part.content:
            blocks.append(ThinkingBlock(part.content))
        elif isinstance(part, ai.FilePart):
            blocks += _shown_content([part.content])
        elif isinstance(part, ai.BaseToolCallPart) and part.ui_visibility != "private":
            blocks.append(ToolCallBlock(part.tool_call_id, part.tool_name, arguments_of(part)))
        elif isinstance(part, ai.BaseToolReturnPart):
            blocks += shown_result(part)
    return [Message("assistant", blocks)] if blocks else []


def shown_result(part: ai.BaseToolReturnPart) -> list[Block]:
    if part.ui_visibility == "private":
        return []
    items: Iterable[object] = [_REDACTED]
    if part.ui_visibility != "redacted":
        items = _mended(part).content_items(mode="str", wrap_if_error=False)
    return [ToolResultBlock(part.tool_call_id, _shown_content(items), part.outcome != "success")]


def arguments_of(call: ai.BaseToolCallPart) -> Any:
    return parsed(
        _mended(call).args_as_json_str() if isinstance(call.args, dict) else call.args or ""
    )


def _shown_content(items: Iterable[object]) -> list[TextBlock | MediaBlock]:
    blocks: list[TextBlock | MediaBlock] = []
    for item in items:
        if isinstance(item, str):
            blocks.append(TextBlock(mend_text(item)))
        elif isinstance(item, ai.TextContent):
            blocks.append(TextBlock(item.content))
        elif isinstance(item, (ai.BinaryContent, ai.FileUrl, ai.UploadedFile)):
            blocks.append(MediaBlock(_media_type(item)))
    return blocks


def _media_type(item: ai.BinaryContent | ai.FileUrl | ai.UploadedFile) -> str:
    try:
        return item.media_type
    except ValueError:  # A URL with no telling extension.
        return "application/octet-stream"
