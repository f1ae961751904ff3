"""Anthropic's Messages."""

import json
import re

import harness_replay as hr
from tests.support.providers.rules import (
    check_pairs,
    halves,
    only_fields,
    require,
    sealed,
    text_of,
)

_FIELDS = {
    "text": "text citations",
    "thinking": "thinking signature",
    "redacted_thinking": "data",
    "tool_use": "id name input caller",
    "server_tool_use": "id name input caller",
    "web_search_tool_result": "tool_use_id content",
    "tool_result": "tool_use_id content is_error",
    "image": "source",
    "document": "source title citations",
}


def read(body):
    require("max_tokens" in body, "max_tokens is required")
    require(body["messages"][0]["role"] == "user", "the first message must be the user's")
    history, ids, asked, searching = [], [], set(), set()
    for item in body["messages"]:
        only_fields(item, "role content")
        content = item["content"]
        content = [{"type": "text", "text": content}] if isinstance(content, str) else content
        require(content and "thinking" not in content[-1]["type"], f"nothing is said in {item}")
        for block in content:
            _check(block)
        results = [block for block in content if block["type"] == "tool_result"]
        require({r["tool_use_id"] for r in results} == asked, "results must come directly after")
        require(not searching or results or item["role"] != "user", "a server call has no result")
        searching |= {block["id"] for block in content if block["type"] == "server_tool_use"}
        searching -= {block.get("tool_use_id") for block in content}
        history += (
            hr.Message.tool_result(r["tool_use_id"], text_of(r["content"])) for r in results
        )
        calls = [
            hr.ToolCallBlock(b["id"], b["name"], b["input"])
            for b in content
            if b["type"] == "tool_use"
        ]
        ids += (asked := {call.id for call in calls})
        if said := [hr.TextBlock(b["text"]) for b in content if b["type"] == "text"] + calls:
            history.append(hr.Message(item["role"], said))
    require(len(ids) == len(set(ids)), "tool_use ids must be unique")
    return check_pairs(history)


def _check(block):
    only_fields(block, f"type cache_control {_FIELDS[block['type']]}")
    if block["type"] == "text":
        require(block["text"].strip(), "text blocks must not be blank")
    elif block["type"] == "thinking":
        require(block["signature"] == sealed(block["thinking"]), "the signature is invalid")
    elif block["type"] == "tool_use":
        require(
            re.fullmatch(r"[\w-]+", block["id"]) and isinstance(block["input"], dict), "bad call"
        )


def write(reply, body, number):
    content = []
    for block in reply.blocks:
        if isinstance(block, hr.ThinkingBlock):
            content.append(
                {"type": "thinking", "thinking": block.text, "signature": sealed(block.text)}
            )
        elif isinstance(block, hr.ToolCallBlock):
            content.append(
                {"type": "tool_use", "id": block.id, "name": block.name, "input": block.arguments}
            )
        else:
            content.append({"type": "text", "text": block.text})
    return {
        "id": f"msg_{number}",
        "type": "message",
        "role": "assistant",
        "model": body["model"] + "-0101",
        "content": content,
        "stop_reason": "tool_use" if any("input" in block for block in content) else "end_turn",
        "stop_sequence": None,
        "usage": {"input_tokens": 3, "cache_read_input_tokens": 8, "output_tokens": 7},
    }


def events(reply, body):
    usage = reply["usage"]
    begun = reply | {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}}
    yield {"type": "message_start", "message": begun}
    yield {"type": "ping"}
    for index, block in enumerate(reply["content"]):
        empty, deltas = _streamed(block)
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": reply["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": ending, "usage": {"output_tokens": 7}}
    yield {"type": "message_stop"}


def _streamed(block):
    if block["type"] == "text":
        deltas = [{"type": "citations_delta", "citation": c} for c in block.get("citations", ())]
        deltas += [{"type": "text_delta", "text": half} for half in halves(block["text"])]
        return {"type": "text", "text": ""}, deltas
    if block["type"] == "thinking":
        deltas = [{"type": "thinking_delta", "thinking": h} for h in halves(block["thinking"])]
        deltas.append({"type": "signature_delta", "signature": block["signature"]})
        return block | {"thinking": "", "signature": ""}, deltas
    if "input" in block:
        parts = halves(json.dumps(block["input"]))
        return block | {"input": {}}, [
            {"type": "input_json_delta", "partial_json": p} for p in parts
        ]
    return block, []
