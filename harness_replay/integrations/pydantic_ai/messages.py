"""Pydantic AI's messages as stored text, and as the public blocks that readers see."""

import copy
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic_ai import messages as ai
from pydantic_core import PydanticSerializationError, to_json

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
from harness_replay.seam import mend_text, parse_arguments

Prompt = str | Sequence[ai.UserContent]

_REDACTED = "The result is not shown."


def dump(message: ai.ModelMessage) -> str:
    """An object that JSON cannot hold, as metadata often has, is stored as its class's name."""
    adapter = ai.ModelMessagesTypeAdapter
    try:
        listed = adapter.dump_json([message], fallback=_placeholder)
    except PydanticSerializationError:
        listed = adapter.dump_json([_mended(message)], fallback=_placeholder)
    return listed[1:-1].decode()


def load(texts: Iterable[str]) -> list[ai.ModelMessage]:
    return ai.ModelMessagesTypeAdapter.validate_json(f"[{','.join(texts)}]")


def jsonable(value: object) -> Any:
    """Any value as one that can be stored. Bytes become base64, as in `validated_args`."""
    text = to_json(
        _mended(value), fallback=_placeholder, bytes_mode="base64", inf_nan_mode="strings"
    )
    return parse_arguments(text.decode())


def _placeholder(value: object) -> str:
    return f"<{type(value).__name__}>"


def _mended(value: Any, within: tuple[int, ...] = ()) -> Any:
    """Without the lone surrogates and the cycles that Pydantic refuses."""
    if isinstance(value, str):
        return mend_text(value)
    if id(value) in within:
        return _placeholder(value)
    within = (*within, id(value))
    if isinstance(value, dict):
        return {_mended(key): _mended(item, within) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_mended(item, within) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, _mended(getattr(value, field.name), within))
    return value


def last_response(history: Sequence[ai.ModelMessage]) -> ai.ModelResponse | None:
    return next((m for m in reversed(history) if isinstance(m, ai.ModelResponse)), None)


def unanswered(history: Sequence[ai.ModelMessage], place: int) -> list[ai.ToolCallPart]:
    """The calls of the response at this place that the requests after it do not answer."""
    calls = [part for part in history[place].parts if isinstance(part, ai.ToolCallPart)]
    while calls and (place := place + 1) < len(history) and history[place].kind == "request":
        for part in history[place].parts:
            if isinstance(part, ai.ToolReturnPart):
                same = [call for call in calls if call.tool_call_id == part.tool_call_id]
                calls = [call for call in calls if not same or call is not same[0]]
    return calls


def results_request(parts: Iterable[ai.ModelRequestPart]) -> ai.ModelRequest:
    """Providers want the results first."""
    return ai.ModelRequest(sorted(parts, key=lambda part: not isinstance(part, ai.ToolReturnPart)))


def system_parts(message: ai.ModelMessage) -> list[ai.ModelRequestPart]:
    return [part for part in message.parts if isinstance(part, ai.SystemPromptPart)]


def from_public(summary: Iterable[Message]) -> list[ai.ModelMessage]:
    """The messages that were given to `Turn.compact`."""
    history: list[ai.ModelMessage] = []
    names: dict[str, str] = {}
    for message in summary:
        calls = [block for block in message.blocks if isinstance(block, ToolCallBlock)]
        names |= {call.id: call.name for call in calls}
        if message.role == "assistant":
            said = [ai.TextPart(message.text)] if message.text else []
            asked = [ai.ToolCallPart(call.name, call.arguments, call.id) for call in calls]
            history += [ai.ModelResponse([*said, *asked])] if said or asked else []
        elif message.role == "system":
            history.append(ai.ModelRequest([ai.SystemPromptPart(message.text)]))
        elif message.role == "user":
            history.append(ai.ModelRequest([ai.UserPromptPart(as_prompt(message))]))
        else:
            results = (block for block in message.blocks if isinstance(block, ToolResultBlock))
            history.append(ai.ModelRequest([_as_return(block, names) for block in results]))
    return history


def _as_return(block: ToolResultBlock, names: dict[str, str]) -> ai.ToolReturnPart:
    return ai.ToolReturnPart(
        names.get(block.tool_call_id, ""),
        as_prompt(Message("tool", [*block.content])),
        block.tool_call_id,
        outcome="failed" if block.is_error else "success",
    )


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


def shown_response(response: ai.ModelResponse) -> Message:
    blocks: list[Block] = []
    for part in response.parts:
        if isinstance(part, ai.TextPart) and part.content:
            blocks.append(TextBlock(part.content, _citations(part)))
        elif isinstance(part, ai.ThinkingPart) and part.content:
            blocks.append(ThinkingBlock(part.content))
        elif isinstance(part, ai.FilePart):
            blocks.append(MediaBlock(part.content.media_type, part.content.data))
        elif isinstance(part, ai.BaseToolCallPart) and part.ui_visibility != "private":
            blocks.append(ToolCallBlock(part.tool_call_id, part.tool_name, arguments_of(part)))
        elif isinstance(part, ai.BaseToolReturnPart):
            blocks += shown_result(part)
    return Message("assistant", blocks)


def _citations(part: ai.TextPart) -> tuple[Citation, ...]:
    sources = (source for citation in part.citations or () for source in citation.sources)
    pages = (Citation(s.url, s.title) for s in sources if isinstance(s, ai.WebCitationSource))
    return tuple(dict.fromkeys(pages))


def shown_result(part: ai.BaseToolReturnPart) -> list[Block]:
    if part.ui_visibility == "private":
        return []
    items: Iterable[object] = [_REDACTED]
    if part.ui_visibility != "redacted":
        items = _mended(part).content_items(mode="str", wrap_if_error=False)
    return [ToolResultBlock(part.tool_call_id, _shown_content(items), part.outcome != "success")]


def arguments_of(call: ai.BaseToolCallPart) -> Any:
    return parse_arguments(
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
