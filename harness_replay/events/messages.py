"""Messages, and the typed blocks that they are made of."""

from collections.abc import Iterable
from typing import Any, Literal

import msgspec

Role = Literal["user", "assistant", "system", "tool"]


class TextBlock(msgspec.Struct, frozen=True, tag="text"):
    text: str


class ThinkingBlock(msgspec.Struct, frozen=True, tag="thinking"):
    text: str
    signature: str | None = None


class MediaBlock(msgspec.Struct, frozen=True, tag="media"):
    """An image, a sound or a document, given by `data` or by `url`."""

    media_type: str
    data: bytes | None = None
    url: str | None = None
    name: str | None = None


class ToolCallBlock(msgspec.Struct, frozen=True, tag="tool_call"):
    id: str
    name: str
    arguments: Any = None


class ToolResultBlock(msgspec.Struct, frozen=True, tag="tool_result"):
    tool_call_id: str
    content: list[TextBlock | MediaBlock] = []
    is_error: bool = False

    @property
    def text(self) -> str:
        return _text_of(self.content)


Block = TextBlock | ThinkingBlock | MediaBlock | ToolCallBlock | ToolResultBlock


class Message(msgspec.Struct, frozen=True):
    role: Role
    blocks: list[Block]

    @classmethod
    def user(cls, text: str) -> "Message":
        return cls("user", [TextBlock(text)])

    @classmethod
    def assistant(cls, text: str) -> "Message":
        return cls("assistant", [TextBlock(text)])

    @classmethod
    def tool_result(cls, tool_call_id: str, text: str, *, is_error: bool = False) -> "Message":
        return cls("tool", [ToolResultBlock(tool_call_id, [TextBlock(text)], is_error)])

    @property
    def text(self) -> str:
        """The text blocks, joined."""
        return _text_of(self.blocks)


def _text_of(blocks: Iterable[Block]) -> str:
    return "".join(block.text for block in blocks if isinstance(block, TextBlock))
