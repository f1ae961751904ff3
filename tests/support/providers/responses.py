"""OpenAI's Responses, as with `store=False`."""

import json

import harness_replay as hr
from tests.support.providers.rules import (
    check_pairs,
    halves,
    only_fields,
    require,
    sealed,
    text_of,
)


def read(body):
    items = body["input"]
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    history = []
    for item, following in zip(items, [*items[1:], {"role": "user"}], strict=True):
        kind = item.get("type", "message")
        if kind == "reasoning":
            require(item.get("encrypted_content") == sealed(item["id"]), "it cannot be decrypted")
            require(following.get("role") != "user", "reasoning lacks its following item")
        elif kind == "function_call":
            only_fields(item, "type id call_id name arguments status")
            try:
                arguments = json.loads(item["arguments"])
            except ValueError:
                arguments = item["arguments"]
            call = hr.ToolCallBlock(item["call_id"], item["name"], arguments)
            history.append(hr.Message("assistant", [call]))
        elif kind == "function_call_output":
            only_fields(item, "type id call_id output status")
            history.append(hr.Message.tool_result(item["call_id"], text_of(item["output"])))
        elif kind == "message" and item["role"] in ("user", "assistant"):
            only_fields(item, "type id role content status phase")
            wrong = "input_text" if item["role"] == "assistant" else "output_text"
            for part in item["content"] if isinstance(item["content"], list) else ():
                require(part["type"] not in (wrong, "text") and "parsed" not in part, f"bad {part}")
            history.append(hr.Message(item["role"], [hr.TextBlock(text_of(item["content"]))]))
        elif "call_id" in item:
            require(following.get("call_id") == item["call_id"] or "output" in item, "no output")
    return check_pairs(history)


def write(reply, body, number):
    output = []
    for place, block in enumerate(reply.blocks):
        item_id = f"item_{number}_{place}"
        if isinstance(block, hr.ThinkingBlock):
            summary = [{"type": "summary_text", "text": block.text}]
            item = {"type": "reasoning", "summary": summary, "encrypted_content": sealed(item_id)}
        elif isinstance(block, hr.ToolCallBlock):
            text = (
                block.arguments if isinstance(block.arguments, str) else json.dumps(block.arguments)
            )
            item = {"type": "function_call", "call_id": block.id, "name": block.name}
            item |= {"arguments": text, "status": "completed"}
        else:
            content = [{"type": "output_text", "text": block.text, "annotations": []}]
            item = {
                "type": "message",
                "role": "assistant",
                "status": "completed",
                "content": content,
            }
        output.append({"id": item_id} | item)
    return {
        "id": f"resp_{number}",
        "object": "response",
        "created_at": 1_700_000_000,
        "status": "completed",
        "model": body["model"] + "-0101",
        "instructions": body.get("instructions"),
        "tools": body.get("tools", []),
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "output": output,
        "usage": {
            "input_tokens": 11,
            "output_tokens": 7,
            "total_tokens": 18,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


def events(reply, body):
    for number, event in enumerate(_events(reply)):
        yield event | {"sequence_number": number}


def _events(reply):
    yield {"type": "response.created", "response": reply | {"status": "in_progress", "output": []}}
    for index, item in enumerate(reply["output"]):
        place = {"output_index": index, "item_id": item["id"], "content_index": 0}
        begun = item | {"content": []} if item["type"] == "message" else item
        yield {"type": "response.output_item.added", "output_index": index, "item": begun}
        if item["type"] == "message":
            [part] = item["content"]
            yield {"type": "response.content_part.added", **place, "part": part | {"text": ""}}
            for half in halves(part["text"]):
                yield {"type": "response.output_text.delta", **place, "delta": half, "logprobs": []}
        elif item["type"] == "reasoning":
            for half in halves(text_of(item["summary"])):
                kind = "response.reasoning_summary_text.delta"
                yield {"type": kind, **place, "summary_index": 0, "delta": half}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{reply['status']}", "response": reply}
