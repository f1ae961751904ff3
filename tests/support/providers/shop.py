"""A model that calls the tools which its prompt names."""

import re

import harness_replay as hr


async def shop_model(history):
    """The prompt "lookup:7 search:7 / refund order 7" asks for two calls, and then for a third."""
    start = max(n for n, message in enumerate(history) if message.role == "user")
    made = sum(message.role == "tool" for message in history[start:])
    first_id = sum(message.role == "tool" for message in history)
    for part in history[start].text.split("/"):
        words = re.findall(r"(\w+)(?::| order )(\d+)", part.lower())
        if made == 0 and words:
            calls = [
                hr.ToolCallBlock(f"call_{n}", name, {"order": int(order)})
                for n, (name, order) in enumerate(words, first_id)
            ]
            return hr.Message("assistant", [hr.ThinkingBlock("Hm."), hr.TextBlock("Wait."), *calls])
        made -= len(words)
    return hr.Message.assistant("Done.")
