"""The Chat Completions API, which most other providers and local servers offer too."""

from collections.abc import Collection
from datetime import timedelta
from typing import Any

import openai
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import (
    ChatCompletion,
    ChatCompletionChunk,
    ChatCompletionMessageParam,
    ChatCompletionToolMessageParam,
)

import harness_replay as hr
from harness_replay.integrations.openai.common import (
    arguments_text,
    checked_client,
    cut_off,
    text_of_file,
)
from harness_replay.integrations.sdk_loop.dialect import Content, Deltas, Dialect, Item, as_json
from harness_replay.integrations.sdk_loop.journal import LoopJournal
from harness_replay.integrations.sdk_loop.media import address, citations_of, encoded
from harness_replay.integrations.sdk_loop.tools import Approve
from harness_replay.seam import GateFunction, parse_arguments

# Where compatible servers put a model's thinking.
_THINKING_FIELDS = ("reasoning_content", "reasoning")
_AUDIO_FORMATS = {"audio/wav": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}


class ChatJournal(
    LoopJournal[ChatCompletionMessageParam, ChatCompletion, ChatCompletionToolMessageParam]
):
    """Keeps one turn of a loop on `client.chat.completions`, with its approvals and its history.

    `approve` names the tools that wait for a person, or is a function from a call to whether it
    does. `gate` says how a call is put to them, and `deadline` how long they have. A tool in
    `repeatable` is called again if a crash cut it off. The history holds a reply's first choice.
    """

    def __init__(
        self,
        turn: hr.Turn,
        client: openai.AsyncOpenAI,
        *,
        approve: Approve = (),
        repeatable: Collection[str] = (),
        gate: GateFunction | None = None,
        deadline: timedelta | None = None,
    ) -> None:
        super().__init__(turn, _Chat(checked_client(client)), approve, repeatable, gate, deadline)


class _Chat(Dialect):
    name = "openai.chat"
    part_types = frozenset(("text",))

    def __init__(self, client: openai.AsyncOpenAI) -> None:
        self._create: Any = client.chat.completions.create

    async def ask(self, params: dict[str, Any], deltas: Deltas | None) -> Item:
        if deltas is None:
            return dict(as_json(await self._create(**params)))
        state, has_ended = ChatCompletionStreamState[Any](), False
        params = {"stream_options": {"include_usage": True}} | params
        async with await self._create(**params, stream=True) as stream:
            async for chunk in stream:
                has_ended |= any(choice.finish_reason for choice in chunk.choices)
                _send_text(chunk, deltas)
                state.handle_chunk(chunk)
            if not has_ended:
                raise cut_off(stream)
        return _as_if_unstreamed(as_json(state.current_completion_snapshot))

    def typed(self, response: Item, params: dict[str, Any]) -> Any:
        return ChatCompletion.model_construct(**response)

    def shown(self, response: Item) -> hr.ModelReply:
        message, usage = _message(response), response.get("usage")
        blocks: list[hr.Block] = []
        if thinking := _thinking(message):
            blocks.append(hr.ThinkingBlock(thinking))
        spoken = (message.get("audio") or {}).get("transcript")
        if text := message.get("content") or message.get("refusal") or spoken:
            blocks.append(hr.TextBlock(text, citations_of(message.get("annotations"))))
        blocks += map(self.call_block, self.calls(response))
        tokens = usage and hr.Usage(
            input_tokens=usage.get("prompt_tokens") or 0,
            output_tokens=usage.get("completion_tokens") or 0,
        )
        return hr.ModelReply(hr.Message("assistant", blocks), response.get("model"), tokens or None)

    def sent_back(self, response: Item) -> list[Item]:
        message = {name: value for name, value in _message(response).items() if value}
        if audio := message.get("audio"):
            message["audio"] = {"id": audio["id"]}
        if "refusal" in message:
            message.setdefault("content", message["refusal"])
        says_something = audio or "tool_calls" in message or message.get("content", "").strip()
        return [message] if says_something else []

    def calls(self, response: Item) -> list[Item]:
        return _message(response).get("tool_calls") or []

    def takes_text(self, call: Item) -> bool:
        return call.get("type") == "custom"

    def call_block(self, call: Item) -> hr.ToolCallBlock:
        call_id = call.get("id") or ""
        if self.takes_text(call):
            return hr.ToolCallBlock(call_id, call["custom"]["name"], call["custom"]["input"])
        function = call["function"]
        arguments = parse_arguments(function.get("arguments") or "")
        return hr.ToolCallBlock(call_id, function.get("name") or "", arguments)

    def result(self, call: Item, content: Content, *, is_error: bool) -> Item:
        return {"role": "tool", "tool_call_id": call.get("id") or "", "content": content}

    def split_results(self, item: Item) -> tuple[list[tuple[str, Item]], Item | None]:
        return ([(item["tool_call_id"], item)], None) if item.get("role") == "tool" else ([], item)

    def from_public(self, message: hr.Message) -> list[Item]:
        content = self.content_of(message.blocks, media=message.role == "user")
        calls = [
            self.call_from_public(b) for b in message.blocks if isinstance(b, hr.ToolCallBlock)
        ]
        fields = {"content": content, "tool_calls": calls}
        said = {name: value for name, value in fields.items() if value}
        return [{"role": message.role, **said}] if said else []

    def call_from_public(self, block: hr.ToolCallBlock) -> Item:
        function = {"name": block.name, "arguments": arguments_text(block)}
        return {"id": block.id, "type": "function", "function": function}

    def part_of(self, block: hr.MediaBlock) -> Item | None:
        if block.media_type.startswith("image/") and (url := address(block)):
            return {"type": "image_url", "image_url": {"url": url}}
        if text := text_of_file(block):
            return self.text_part(text)
        if block.data is not None and block.media_type == "application/pdf":
            file = {"filename": block.name or "file.pdf", "file_data": address(block)}
            return {"type": "file", "file": file}
        if block.data is not None and (kind := _AUDIO_FORMATS.get(block.media_type)):
            return {"type": "input_audio", "input_audio": {"data": encoded(block), "format": kind}}
        return None


def _message(response: Item) -> Item:
    return response["choices"][0]["message"] if response["choices"] else {}


def _thinking(message: Item) -> str | None:
    texts = (message.get(name) for name in _THINKING_FIELDS)
    return next((text for text in texts if text and isinstance(text, str)), None)


def _send_text(chunk: ChatCompletionChunk, deltas: Deltas) -> None:
    for choice in chunk.choices:
        if choice.index == 0 and choice.delta is not None:
            if thinking := _thinking(choice.delta.model_extra or {}):
                deltas.delta(thinking, channel="thinking")
            if text := choice.delta.content or choice.delta.refusal:
                deltas.delta(text)


def _as_if_unstreamed(completion: Item) -> Item:
    """Without the fields that the SDK keeps while it adds chunks up."""
    for choice in completion["choices"]:
        message = choice["message"]
        message.pop("parsed", None)
        # Some servers repeat the role in each chunk, and the SDK joins them.
        message["role"] = "assistant"
        for call in message.get("tool_calls") or ():
            call.pop("index", None)
            (call.get("function") or {}).pop("parsed_arguments", None)
    return completion
