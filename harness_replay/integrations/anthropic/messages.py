"""The Messages API."""

from collections.abc import Collection, Iterator
from datetime import timedelta
from typing import Any

import anthropic
from anthropic.types import Message, MessageParam, ToolResultBlockParam
from anthropic.types.beta import BetaMessage

import harness_replay as hr
from harness_replay.integrations.sdk_loop.dialect import Content, Deltas, Dialect, Item, as_json
from harness_replay.integrations.sdk_loop.journal import LoopJournal
from harness_replay.integrations.sdk_loop.media import blocks_of, encoded
from harness_replay.integrations.sdk_loop.tools import Approve
from harness_replay.seam import GateFunction

_THINKING = ("thinking", "redacted_thinking")
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_INPUT_TOKENS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


class Journal(LoopJournal[MessageParam, Message, ToolResultBlockParam]):
    """Keeps one turn of a loop on `client.messages`, with its approvals and its history.

    `client` is an async client, or its `beta`. `approve` names the tools that wait for a person,
    or is a function from a call to whether it does. `gate` says how a call is put to them, and
    `deadline` how long they have. A tool in `repeatable` is called again if a crash cut it off.
    """

    def __init__(
        self,
        turn: hr.Turn,
        client: Any,
        *,
        approve: Approve = (),
        repeatable: Collection[str] = (),
        gate: GateFunction | None = None,
        deadline: timedelta | None = None,
    ) -> None:
        resource = getattr(client, "messages", None)
        if resource is None or isinstance(resource, anthropic.resources.Messages):
            raise TypeError(f"an AsyncAnthropic client is needed, not {type(client).__name__}")
        super().__init__(turn, _Messages(resource), approve, repeatable, gate, deadline)


class _Messages(Dialect):
    name = "anthropic.messages"
    part_types = frozenset(("text", "image", "document", "search_result", "tool_reference"))

    def __init__(self, resource: Any) -> None:
        self._resource = resource

    async def ask(self, params: dict[str, Any], deltas: Deltas | None) -> Item:
        if deltas is None:
            return dict(as_json(await self._resource.create(**params)))
        has_ended = False
        async with self._resource.stream(**params) as stream:
            async for event in stream:
                has_ended |= event.type == "message_stop"
                if event.type == "text":
                    deltas.delta(event.text)
                elif event.type == "thinking":
                    deltas.delta(event.thinking, channel="thinking")
            if not has_ended:
                raise anthropic.APIConnectionError(
                    message="The stream ended before the reply did.",
                    request=stream.response.request,
                )
            message = await stream.get_final_message()
        return dict(as_json(message)) | {"content": as_json(message.content)}

    def typed(self, response: Item, params: dict[str, Any]) -> Any:
        is_beta = "beta" in type(self._resource).__module__
        return (BetaMessage if is_beta else Message).model_construct(**response)

    def shown(self, response: Item) -> hr.ModelReply:
        usage = response.get("usage") or {}
        return hr.ModelReply(
            hr.Message("assistant", [*self._shown_blocks(response["content"])]),
            response.get("model"),
            hr.Usage(
                input_tokens=sum(usage.get(name) or 0 for name in _INPUT_TOKENS),
                output_tokens=usage.get("output_tokens") or 0,
            ),
        )

    def _shown_blocks(self, content: list[Item]) -> Iterator[hr.Block]:
        for block in content:
            if block["type"] == "thinking" and block.get("thinking"):
                yield hr.ThinkingBlock(block["thinking"])
            elif block["type"].endswith("tool_use"):
                yield self.call_block(block)
            elif block["type"].endswith("tool_result"):
                yield _server_result(block)
            elif block["type"] == "text":
                yield from blocks_of([block])

    def sent_back(self, response: Item) -> list[Item]:
        content = [b for b in response["content"] if b["type"] != "text" or b["text"].strip()]
        content = [b for b in content if b.get("signature", "") is not None]  # Or it was redacted.
        while content and content[-1]["type"] in _THINKING:
            content.pop()
        return [{"role": "assistant", "content": content}] if content else []

    def calls(self, response: Item) -> list[Item]:
        return [block for block in response["content"] if block["type"] == "tool_use"]

    def call_block(self, call: Item) -> hr.ToolCallBlock:
        return hr.ToolCallBlock(call["id"], call["name"], call.get("input"))

    def result(self, call: Item, content: Content, *, is_error: bool) -> Item:
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": content}
        return result | {"is_error": True} if is_error else result

    def split_results(self, item: Item) -> tuple[list[tuple[str, Item]], Item | None]:
        if not isinstance(content := item.get("content"), list):
            return [], item
        results = [(block["tool_use_id"], block) for block in content if _is_result(block)]
        rest = [block for block in content if not _is_result(block)]
        return results, item | {"content": rest} if rest else None

    def from_public(self, message: hr.Message) -> list[Item]:
        role = "assistant" if message.role == "assistant" else "user"
        content = self.content_of(message.blocks, media=role == "user")
        if isinstance(content, str) and not content.strip():
            content = []
        if calls := [block for block in message.blocks if isinstance(block, hr.ToolCallBlock)]:
            said = [self.text_part(content)] if isinstance(content, str) else content
            content = [*said, *map(self.call_from_public, calls)]
        return [{"role": role, "content": content}] if content else []

    def call_from_public(self, block: hr.ToolCallBlock) -> Item:
        arguments = {} if block.arguments is None else block.arguments
        named = arguments if isinstance(arguments, dict) else {"input": arguments}
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": named}

    def part_of(self, block: hr.MediaBlock) -> Item | None:
        media_type, is_image = block.media_type, block.media_type.startswith("image/")
        source = {"type": "base64", "media_type": media_type, "data": encoded(block)}
        if block.data is None:
            if block.url is None or not (is_image or media_type == "application/pdf"):
                return None
            source = {"type": "url", "url": block.url}
        elif media_type.startswith("text/"):
            text = block.data.decode(errors="replace")
            source = {"type": "text", "media_type": "text/plain", "data": text}
        elif media_type not in (*_IMAGE_TYPES, "application/pdf"):
            return None
        return {"type": "image" if is_image else "document", "source": source}

    def joined(self, items: list[Item]) -> list[Item]:
        """The results of one reply go in one message, and no server call stays without its own."""
        messages: list[Item] = []
        results: list[Item] | None = None
        for item in items:
            if not _is_result(item):
                messages.append(item)
                results = None
            elif results is None:
                messages.append({"role": "user", "content": (results := [item])})
            else:
                results.append(item)
        return _without_dropped_server_calls(messages)


def _is_result(block: Item) -> bool:
    return block.get("type") == "tool_result"


def _without_dropped_server_calls(messages: list[Item]) -> list[Item]:
    """A reply can pause inside a server's tool. If a new prompt came next, it never went on."""
    kept: list[Item] = []
    answered: set[str] = set()
    is_over = False
    for message in reversed(messages):
        blocks = message["content"] if isinstance(message["content"], list) else []
        if message["role"] != "assistant":
            is_over |= not (blocks and _is_result(blocks[0]))
        elif blocks:
            answered.update(block["tool_use_id"] for block in blocks if "tool_use_id" in block)
            content = [
                block
                for block in blocks
                if not (is_over and block["type"] in ("server_tool_use", "mcp_tool_use"))
                or block["id"] in answered
            ]
            if all(block["type"] in _THINKING for block in content):
                continue
            message = message | {"content": content}
        kept.append(message)
    return kept[::-1]


def _server_result(block: Item) -> hr.ToolResultBlock:
    """Only fields that are known to be readable, since others are encrypted."""
    content = block.get("content")
    parts = (
        [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    )
    lines, is_error = [content] if isinstance(content, str) else [], bool(block.get("is_error"))
    for part in [content] if isinstance(content, dict) else parts:
        is_error |= "error_code" in part
        values = (part.get(name) for name in ("title", "url", "text", "stdout", "error_code"))
        lines.append(" ".join(value for value in values if value and isinstance(value, str)))
    return hr.ToolResultBlock(block["tool_use_id"], [hr.TextBlock("\n".join(lines))], is_error)
