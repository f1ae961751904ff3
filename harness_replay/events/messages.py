"""Messages, and the typed blocks that they are made of."""

from collections.abc import Iterable
from typing import Any, Literal

import msgspec

Role = Literal["user", "assistant", "system", "tool"]


class Citation(msgspec.Struct, frozen=True):
    """A page that a model gave as a source of its text."""

    url: str
    title: str | None = None


class TextBlock(
    msgspec.Struct, frozen=True, tag="text", omit_defaults=True, repr_omit_defaults=True
):
    """Text, and the sources that it rests on."""

    text: str
    citations: tuple[Citation, ...] = ()


class ThinkingBlock(msgspec.Struct, frozen=True, tag="thinking"):
    """A model's reasoning. `signature` is the provider's proof that it is unchanged."""

    text: str
    signature: str | None = None


class MediaBlock(msgspec.Struct, frozen=True, tag="media"):
    """An image, a sound or a document, given by `data` or by `url`."""

    media_type: str
    data: bytes | None = None
    url: str | None = None
    name: str | None = None


class ToolCallBlock(msgspec.Struct, frozen=True, tag="tool_call"):
    """A model's request to call a tool. Providers may leave `id` empty, or repeat it."""

    id: str
    name: str
    arguments: Any = None


class ToolResultBlock(msgspec.Struct, frozen=True, tag="tool_result"):
    """What the model is told of the call with this id."""

    tool_call_id: str
    content: list[TextBlock | MediaBlock] = []
    is_error: bool = False

    @property
    def text(self) -> str:
        """The text blocks of the content, joined."""
        return _text_of(self.content)


Block = TextBlock | ThinkingBlock | MediaBlock | ToolCallBlock | ToolResultBlock


class DataPart(msgspec.Struct, frozen=True):
    """An application's own value in a message. A page shows it after `position` of the blocks."""

    name: str
    data: Any = None
    id: str | None = None
    position: int = 0


class Message(msgspec.Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """What one party said. `metadata` and `data_parts` are public, and no model is sent them."""

    role: Role
    blocks: list[Block]
    metadata: Any = None
    data_parts: tuple[DataPart, ...] = ()

    @classmethod
    def user(cls, text: str) -> "Message":
        """A user's message with this text."""
        return cls("user", [TextBlock(text)])

    @classmethod
    def assistant(cls, text: str) -> "Message":
        """A model's message with this text."""
        return cls("assistant", [TextBlock(text)])

    @classmethod
    def tool_result(cls, tool_call_id: str, text: str, *, is_error: bool = False) -> "Message":
        """A message that gives the model the result of the call with this id."""
        return cls("tool", [ToolResultBlock(tool_call_id, [TextBlock(text)], is_error)])

    @property
    def text(self) -> str:
        """The text blocks, joined."""
        return _text_of(self.blocks)


def _text_of(blocks: Iterable[Block]) -> str:
    return "".join(block.text for block in blocks if isinstance(block, TextBlock))
