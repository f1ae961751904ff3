"""The Responses API."""

from collections.abc import Collection, Iterator
from datetime import timedelta
from typing import Any

import openai
from openai.types.responses import Response, ResponseInputItemParam

import harness_replay as hr
from harness_replay.integrations.openai.common import (
    arguments_text,
    checked_client,
    cut_off,
    text_of_file,
)
from harness_replay.integrations.sdk_loop.dialect import Content, Deltas, Dialect, Item, as_json
from harness_replay.integrations.sdk_loop.journal import LoopJournal
from harness_replay.integrations.sdk_loop.media import address, blocks_of, decoded
from harness_replay.integrations.sdk_loop.tools import Approve
from harness_replay.seam import GateFunction, parse_arguments

_OWN_CALLS = ("function_call", "custom_tool_call")
_CHANNELS = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_summary_text.delta": "thinking",
    "response.reasoning_text.delta": "thinking",
}
_ENDS = ("response.completed", "response.incomplete", "response.failed")
# A response repeats these from its request. They are large, and a tool may hold a credential.
_ECHOED = ("tools", "instructions")


class ResponsesJournal(LoopJournal[ResponseInputItemParam, Response, ResponseInputItemParam]):
    """Keeps one turn of a loop on `client.responses`, with its approvals and its history.

    `approve` names the tools that wait for a person, or is a function from a call to whether it
    does. `gate` says how a call is put to them, and `deadline` how long they have. A tool in
    `repeatable` is called again if a crash cut it off.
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
        dialect = _Responses(checked_client(client))
        super().__init__(turn, dialect, approve, repeatable, gate, deadline)


class _Responses(Dialect):
    name = "openai.responses"
    content_field = "output"
    part_types = frozenset(("input_text", "input_image", "input_file"))
    text_type = "input_text"

    def __init__(self, client: openai.AsyncOpenAI) -> None:
        self._create: Any = client.responses.create

    async def ask(self, params: dict[str, Any], deltas: Deltas | None) -> Item:
        response = await (self._streamed(params, deltas) if deltas else self._create(**params))
        return {name: value for name, value in as_json(response).items() if name not in _ECHOED}

    async def _streamed(self, params: dict[str, Any], deltas: Deltas) -> Response:
        response: Response | None = None
        async with await self._create(**params, stream=True) as stream:
            async for event in stream:
                if channel := _CHANNELS.get(event.type):
                    deltas.delta(event.delta, channel=channel)
                elif event.type in _ENDS:
                    response = event.response
                if error := event if event.type == "error" else response and response.error:
                    request = stream.response.request
                    raise openai.APIError(error.message, request, body=as_json(error))
            if response is None:
                raise cut_off(stream)
        return response

    def typed(self, response: Item, params: dict[str, Any]) -> Any:
        echoed = as_json({name: params[name] for name in _ECHOED if name in params})
        return Response.model_construct(**{"tools": [], **echoed, **response})

    def shown(self, response: Item) -> hr.ModelReply:
        blocks = [block for item in response["output"] for block in self._blocks(item)]
        usage = response.get("usage")
        tokens = usage and hr.Usage(
            input_tokens=usage.get("input_tokens") or 0,
            output_tokens=usage.get("output_tokens") or 0,
        )
        return hr.ModelReply(hr.Message("assistant", blocks), response.get("model"), tokens or None)

    def _blocks(self, item: Item) -> Iterator[hr.Block]:
        kind = item["type"]
        if kind == "message":
            yield from blocks_of(item["content"])
        elif kind == "reasoning":
            parts = [*(item.get("summary") or ()), *(item.get("content") or ())]
            if text := "".join(part.get("text", "") for part in parts):
                yield hr.ThinkingBlock(text)
        elif kind.endswith("_call"):
            call = self.call_block(item)
            yield call
            if not item.get("call_id"):  # The provider has run it.
                text = item.get("output") or item.get("error") or item.get("status") or "completed"
                is_error = item.get("status") == "failed" or bool(item.get("error"))
                yield hr.ToolResultBlock(call.id, [hr.TextBlock(str(text))], is_error)
            if kind == "image_generation_call" and item.get("result"):
                yield decoded(f"image/{item.get('output_format') or 'png'}", item["result"])
        elif kind.endswith("_call_output") and item.get("call_id"):
            yield self.result_block(item["call_id"], item)

    def sent_back(self, response: Item) -> list[Item]:
        items = [item for item in response["output"] if not _is_blank(item)]
        while items and items[-1]["type"] == "reasoning":
            items.pop()
        return items

    def calls(self, response: Item) -> list[Item]:
        return [item for item in response["output"] if item["type"] in _OWN_CALLS]

    def takes_text(self, call: Item) -> bool:
        return bool(call["type"] == "custom_tool_call")

    def call_block(self, call: Item) -> hr.ToolCallBlock:
        name = call.get("name") or call["type"].removesuffix("_call")
        if "arguments" in call:
            arguments = parse_arguments(call["arguments"])
        else:
            given = (
                call.get(field) for field in ("input", "action", "queries", "code", "operation")
            )
            arguments = next((value for value in given if value is not None), None)
        return hr.ToolCallBlock(call.get("call_id") or call.get("id") or "", name, arguments)

    def result(self, call: Item, content: Content, *, is_error: bool) -> Item:
        return {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": content}

    def split_results(self, item: Item) -> tuple[list[tuple[str, Item]], Item | None]:
        is_result = item.get("type", "").removesuffix("_output") in _OWN_CALLS and "output" in item
        return ([(item["call_id"], item)], None) if is_result else ([], item)

    def to_public(self, item: Item) -> hr.Message | None:
        if item.get("type", "").endswith("_call_output") and "call_id" in item:
            return hr.Message("tool", [self.result_block(item["call_id"], item)])
        return super().to_public(item)

    def from_public(self, message: hr.Message) -> list[Item]:
        content = self.content_of(message.blocks, media=message.role == "user")
        if message.role == "assistant" and not isinstance(content, str):
            content = "\n".join(part["text"] for part in content)
        calls = [
            self.call_from_public(b) for b in message.blocks if isinstance(b, hr.ToolCallBlock)
        ]
        return [{"role": message.role, "content": content}, *calls] if content else calls

    def call_from_public(self, block: hr.ToolCallBlock) -> Item:
        named = {"call_id": block.id, "name": block.name, "arguments": arguments_text(block)}
        return {"type": "function_call", **named}

    def part_of(self, block: hr.MediaBlock) -> Item | None:
        url = address(block)
        if url and block.media_type.startswith("image/"):
            return {"type": "input_image", "image_url": url, "detail": "auto"}
        if text := text_of_file(block):
            return self.text_part(text)
        if url is None or block.media_type != "application/pdf":
            return None
        if block.data is None:
            return {"type": "input_file", "file_url": url}
        return {"type": "input_file", "filename": block.name or "file.pdf", "file_data": url}

    def joined(self, items: list[Item]) -> list[Item]:
        """The API refuses a call, such as a computer's, whose output was never added."""
        answered = {
            item.get("call_id") for item in items if item.get("type", "").endswith("output")
        }
        kept: list[Item] = []
        for item in items:
            call_id = item.get("call_id")
            if not call_id or call_id in answered:
                kept.append(item)
                continue
            while kept and kept[-1].get("type") == "reasoning":
                kept.pop()
        return kept


def _is_blank(item: Item) -> bool:
    texts = (part.get("text") or part.get("refusal") or "" for part in item.get("content") or ())
    return item["type"] == "message" and not any(text.strip() for text in texts)
