"""One provider API's forms of messages, calls and results. All values here are plain JSON."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, Protocol

import msgspec
import pydantic

import harness_replay as hr
from harness_replay.integrations.sdk_loop.media import blocks_of

Item = dict[str, Any]
# What a tool gave: text, or the API's content parts.
Content = str | list[Item]


class Deltas(Protocol):
    def delta(self, text: str, *, channel: Any = "text") -> None: ...


def as_json(value: Any) -> Any:
    """As the SDKs send it: their objects lose the fields that were never set."""
    return msgspec.to_builtins(value, enc_hook=_as_builtin, str_keys=True)


def _as_builtin(value: Any) -> Any:
    if isinstance(value, pydantic.BaseModel):
        exclude = getattr(value, "__api_exclude__", None)
        return value.model_dump(
            mode="json", by_alias=True, exclude_unset=True, exclude=exclude, warnings=False
        )
    if isinstance(value, type) and issubclass(value, pydantic.BaseModel):
        return value.model_json_schema()
    if isinstance(value, str):
        return str.__str__(value)
    if hasattr(value, "keys"):
        return dict(value)
    if isinstance(value, Collection):
        return list(value)
    # Such as an open file, which must be left unread.
    return f"<{type(value).__name__}>"


class Dialect(ABC):
    # Part of the stored format.
    name: str
    # The field of a result that holds its content, and the types of the parts that it may have.
    content_field = "content"
    part_types: frozenset[str]
    text_type = "text"

    @abstractmethod
    async def ask(self, params: dict[str, Any], deltas: Deltas | None) -> Item:
        """Call the model, streaming if there is a place for `deltas`. Gives the whole response."""

    @abstractmethod
    def typed(self, response: Item, params: dict[str, Any]) -> Any:
        """The SDK's own object."""

    @abstractmethod
    def shown(self, response: Item) -> hr.ModelReply:
        """What people may see: no signature, and nothing that is encrypted."""

    @abstractmethod
    def sent_back(self, response: Item) -> list[Item]:
        """The reply in a later request. Nothing, if it says nothing that the API would take."""

    @abstractmethod
    def calls(self, response: Item) -> list[Item]:
        """The calls that are the application's to run."""

    @abstractmethod
    def call_block(self, call: Item) -> hr.ToolCallBlock: ...

    @abstractmethod
    def result(self, call: Item, content: Content, *, is_error: bool) -> Item: ...

    @abstractmethod
    def split_results(self, item: Item) -> tuple[list[tuple[str, Item]], Item | None]:
        """The results in an input item, each with its call's id, and the rest of the item."""

    @abstractmethod
    def from_public(self, message: hr.Message) -> list[Item]:
        """A message that has no exact form here, such as a prompt. It is not a result."""

    @abstractmethod
    def call_from_public(self, block: hr.ToolCallBlock) -> Item: ...

    @abstractmethod
    def part_of(self, block: hr.MediaBlock) -> Item | None:
        """None for media that the API does not take."""

    def joined(self, items: list[Item]) -> list[Item]:
        """The finished history."""
        return items

    def takes_text(self, call: Item) -> bool:
        """Whether the call's input is free text, and not named arguments."""
        return False

    def content_of(self, blocks: list[Any], *, media: bool = True) -> Content:
        if not any(isinstance(block, hr.MediaBlock) for block in blocks):
            return "".join(block.text for block in blocks if isinstance(block, hr.TextBlock))
        parts: list[Item] = []
        for block in blocks:
            if isinstance(block, hr.MediaBlock):
                part = self.part_of(block) if media else None
                parts.append(part or self.text_part(f"[{block.name or block.media_type} left out]"))
            elif isinstance(block, hr.TextBlock) and block.text.strip():
                parts.append(self.text_part(block.text))
        return parts

    def text_part(self, text: str) -> Item:
        return {"type": self.text_type, "text": text}

    def with_remark(self, result: Item, remark: str) -> Item:
        if not remark:
            return result
        content = result.get(self.content_field) or ""
        more = content + remark if isinstance(content, str) else [*content, self.text_part(remark)]
        return result | {self.content_field: more}

    def result_block(self, call_id: str, result: Item) -> hr.ToolResultBlock:
        content = blocks_of(result.get(self.content_field))
        return hr.ToolResultBlock(call_id, content, bool(result.get("is_error")))

    def to_public(self, item: Item) -> hr.Message | None:
        """None for an input item that people should not see, such as an instruction."""
        role, blocks = item.get("role"), blocks_of(item.get("content"))
        return hr.Message(role, [*blocks]) if blocks and role in ("user", "assistant") else None
