"""Stored turns as `UIMessage`s. A reply is built from its own chunks, as a client builds it."""

from collections.abc import Mapping

from harness_replay.events import types as ev
from harness_replay.events.base import Delivery
from harness_replay.events.messages import MediaBlock, Message, TextBlock
from harness_replay.web.chat.posted import prompt_id, reply_id
from harness_replay.web.chat.reply import Chunk, Reply, file_part, is_approval


def ui_messages(turn: list[Delivery], retracted: set[str]) -> list[Chunk]:
    """`turn` is one group of `by_root_turn`."""
    first = turn[0].event
    turn_id = first.turn_id or first.event_id
    reply = Reply(first.turn_id, first.loop_id)
    prompts: list[Chunk] = []
    has_steps = False
    for delivery in turn:
        event = delivery.event
        if event.event_id in retracted:
            continue
        reply.apply(delivery)
        if event.turn_id != first.turn_id:
            continue
        if isinstance(event, ev.TurnStarted) and event.message is not None:
            prompts.append(_prompt(prompt_id(turn_id), event.message))
        elif isinstance(event, ev.StepDone):
            has_steps = True
            for number, message in enumerate(event.messages):
                if message.role == "user":
                    prompts.append(_prompt(f"{event.event_id}:{number}", message))
    if first.event_id in retracted and not has_steps:
        return []
    reply.close()
    messages = [prompt for prompt in prompts if prompt["parts"]]
    if parts := _parts(reply.take(), reply.decisions):
        messages.append({"id": reply_id(turn_id), "role": "assistant", "parts": parts})
    return messages


def _prompt(message_id: str, message: Message) -> Chunk:
    parts: list[Chunk] = []
    for block in message.blocks:
        if isinstance(block, TextBlock):
            parts.append({"type": "text", "text": block.text})
        elif isinstance(block, MediaBlock):
            parts.append(file_part(block) | ({"filename": block.name} if block.name else {}))
    return {"id": message_id, "role": message.role, "parts": parts}


def _parts(chunks: list[Chunk], decisions: Mapping[str, ev.GateResolved]) -> list[Chunk]:
    parts: list[Chunk] = []
    by_id: dict[tuple[str, str], Chunk] = {}

    def part_for(kind: str, part_id: str) -> Chunk:
        if (kind, part_id) not in by_id:
            parts.append(by_id.setdefault((kind, part_id), {}))
        return by_id[kind, part_id]

    for chunk in chunks:
        kind, _, change = chunk["type"].partition("-")
        if chunk["type"] == "start-step":
            parts.append({"type": "step-start"})
        elif kind == "file":
            parts.append(chunk)
        elif kind == "data":
            part_for(chunk["type"], chunk["id"]).update(chunk)
        elif kind in ("text", "reasoning"):
            part = part_for(kind, chunk["id"])
            part.update(type=kind, text=part.get("text", "") + chunk.get("delta", ""), state="done")
        elif kind == "tool":
            _change_tool(part_for(kind, chunk["toolCallId"]), change, chunk)
    for part in parts:
        if "approval" in part and (answer := decisions.get(part["approval"]["id"])):
            part["approval"]["approved"] = is_approval(answer)
            if part["state"] in ("input-available", "approval-requested"):
                part["state"] = "approval-responded"
    return parts


def _change_tool(part: Chunk, change: str, chunk: Chunk) -> None:
    fields = {key: value for key, value in chunk.items() if key != "type"}
    part.pop("output", None)
    part.pop("errorText", None)
    if change == "approval-request":
        part.update(state="approval-requested", approval={"id": chunk["approvalId"]})
        return
    if change == "input-available":
        fields["type"] = f"tool-{fields.pop('toolName')}"
    part.update(fields, state=change)
