"""OpenAI's Chat Completions, with the `reasoning_content` that compatible servers add."""

import json

import harness_replay as hr
from tests.support.providers.rules import check_pairs, halves, only_fields, require, text_of


def read(body):
    require(body.get("stream") or "stream_options" not in body, "stream_options needs stream")
    history = []
    for item in body["messages"]:
        if item["role"] == "tool":
            only_fields(item, "role tool_call_id content")
            history.append(hr.Message.tool_result(item["tool_call_id"], text_of(item["content"])))
        elif item["role"] == "assistant":
            only_fields(item, "role content tool_calls refusal annotations reasoning_content name")
            require(item.get("content") or item.get("tool_calls"), "an empty assistant message")
            require(item.get("tool_calls") != [], "tool_calls is an empty list")
            said = [hr.TextBlock(text_of(item["content"]))] if item.get("content") else []
            history.append(
                hr.Message("assistant", [*said, *map(_call, item.get("tool_calls") or ())])
            )
        elif item["role"] == "user":
            only_fields(item, "role content name")
            history.append(hr.Message.user(text_of(item["content"])))
    return check_pairs(history)


def _call(call):
    only_fields(call, "id type function extra_content")
    only_fields(function := call["function"], "name arguments")
    try:
        arguments = json.loads(function["arguments"])
    except ValueError:
        arguments = function["arguments"]
    return hr.ToolCallBlock(call["id"], function["name"], arguments)


def write(reply, body, number):
    message = {"role": "assistant", "content": reply.text or None}
    for block in reply.blocks:
        if isinstance(block, hr.ThinkingBlock):
            message["reasoning_content"] = block.text
        elif isinstance(block, hr.ToolCallBlock):
            text = (
                block.arguments if isinstance(block.arguments, str) else json.dumps(block.arguments)
            )
            function = {"name": block.name, "arguments": text}
            call = {"id": block.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
    reason = "tool_calls" if "tool_calls" in message else "stop"
    return {
        "id": f"chatcmpl-{number}",
        "object": "chat.completion",
        "created": 1_700_000_000,
        "model": body["model"] + "-0101",
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": {"prompt_tokens": 11, "completion_tokens": 7, "total_tokens": 18},
    }


def events(reply, body):
    head = {name: reply[name] for name in ("id", "created", "model")}
    head["object"] = "chat.completion.chunk"
    [choice] = reply["choices"]
    message = choice["message"]

    def chunk(delta, reason=None):
        return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}

    yield chunk({"role": "assistant"})
    for field in ("reasoning_content", "content"):
        yield from (chunk({field: half}) for half in halves(message.get(field) or ""))
    if "annotations" in message:
        yield chunk({"annotations": message["annotations"]})
    for index, call in enumerate(message.get("tool_calls", ())):
        named = call | {"index": index, "function": call["function"] | {"arguments": ""}}
        yield chunk({"tool_calls": [named]})
        for half in halves(call["function"]["arguments"]):
            yield chunk({"tool_calls": [{"index": index, "function": {"arguments": half}}]})
    yield chunk({}, choice["finish_reason"])
    if (body.get("stream_options") or {}).get("include_usage"):
        yield head | {"choices": [], "usage": reply["usage"]}
    yield "[DONE]"
