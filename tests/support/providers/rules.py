"""What all three APIs insist on."""

import hashlib

import harness_replay as hr


class Refusal(Exception):
    def __init__(self, status=400, problem="refused"):
        super().__init__(problem)
        self.status = status


def require(condition, problem):
    if not condition:
        raise Refusal(400, problem)


def only_fields(value, names):
    require(not (extra := value.keys() - set(names.split())), f"unknown fields {extra} in {value}")


def sealed(text):
    """Stands for a signature, or for what a provider encrypts."""
    return "opaque-" + hashlib.sha256(text.encode()).hexdigest()[:16]


def halves(text):
    return filter(None, (text[: len(text) // 2], text[len(text) // 2 :]))


def text_of(content):
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def check_pairs(history):
    waiting = []
    for message in history:
        require(not waiting or message.role != "user", f"the calls {waiting} have no result")
        for block in message.blocks:
            if isinstance(block, hr.ToolCallBlock):
                waiting.append(block.id)
            elif isinstance(block, hr.ToolResultBlock):
                require(block.tool_call_id in waiting, f"{block} has no call")
                waiting.remove(block.tool_call_id)
    require(history and not waiting, f"the calls {waiting} have no result")
    return history
