"""A transcript as the items that the viewer draws. Private to the viewer, and free to change."""

import base64
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import msgspec

from harness_replay.events import messages as blocks
from harness_replay.events import types as ev
from harness_replay.events.base import Delivery, Event, UnknownEvent, event_body
from harness_replay.events.outline import Outline, Part
from harness_replay.events.tool_calls import ToolCall
from harness_replay.events.turns import TurnMachine, TurnNode
from harness_replay.journal.encoding import to_json
from harness_replay.limits import KIB

ViewerItem = dict[str, Any]

# The raw events have the rest. A gate is never cut: nobody should approve what they have not seen.
_TEXT_CHARS = 50_000
_IMAGE_BYTES = 512 * KIB
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_MAX_DEPTH = 30
_HEADER_KEYS = {"type", *Event.__struct_fields__}


def _cut(text: str) -> str:
    more = len(text) - _TEXT_CHARS
    return text if more <= 0 else f"{text[:_TEXT_CHARS]}… ({more:,} more characters in the event)"


def _json_text(value: object) -> str:
    # As text: JavaScript would round large integers.
    return "" if value in (None, {}) else _cut(msgspec.json.format(to_json(value)).decode())


def _media(block: blocks.MediaBlock) -> ViewerItem:
    """Nothing is ever fetched from a stored URL."""
    size = None if block.data is None else f"{len(block.data):,} bytes"
    facts = (block.name, block.media_type, size, block.url and block.url[:200])
    item: ViewerItem = {"kind": "media", "text": " · ".join(filter(None, facts))}
    if block.data and len(block.data) <= _IMAGE_BYTES and block.media_type in _IMAGE_TYPES:
        item["image"] = f"data:{block.media_type};base64,{base64.b64encode(block.data).decode()}"
    return item


def _result(result: blocks.ToolResultBlock | None) -> list[ViewerItem] | None:
    if result is None:
        return None
    return [
        _media(part) if isinstance(part, blocks.MediaBlock) else {"text": _cut(part.text)}
        for part in result.content
    ]


class ViewerItems:
    def __init__(self, deliveries: list[Delivery]) -> None:
        self._outline = Outline()
        self._seqs: dict[int, int | None] = {}
        self._opened: set[str] = set()
        for delivery in deliveries:
            self._outline.add(delivery)
            event = delivery.event
            self._seqs[id(event)] = delivery.seq
            if isinstance(event, ev.StepDone):
                self._seqs.update((id(message), delivery.seq) for message in event.messages)
            elif isinstance(event, ev.GateOpened):
                self._opened.add(event.gate.id)

    @property
    def open_gates(self) -> Mapping[str, ev.Gate]:
        return self._outline.transcript.open_gates

    def items(self) -> list[ViewerItem]:
        return self._items(self._outline.top(), None, 0)

    def _items(self, parts: list[Part], node: TurnNode | None, depth: int) -> list[ViewerItem]:
        calls = _Calls(self._outline.machine, node)
        items: list[ViewerItem] = []
        for part in parts:
            if isinstance(part, TurnNode):
                items.append(self._turn(part, depth))
                continue
            seq = self._seqs[id(part)]
            if isinstance(part, blocks.Message):
                found, key = self._of_message(part, calls), f"{seq}.{len(items)}"
            else:
                found, key = self._of_event(part, calls), str(seq)
            items += ({"key": f"{key}.{n}", "seq": seq, **item} for n, item in enumerate(found))
        return items

    def _turn(self, node: TurnNode, depth: int) -> ViewerItem:
        turn = node.turn
        loop = self._outline.transcript.loops.get(turn.loop_id or "")
        first = turn.events[0] if turn.events else None
        began = node.started is not None
        parts = self._outline.inside(node) if depth < _MAX_DEPTH else []
        return {
            "kind": "turn",
            "key": f"turn.{turn.id or (first and first.event_id)}",
            "id": turn.id,
            "name": (loop and loop.name) or (turn.loop_id != ev.MAIN_LOOP and turn.loop_id) or "",
            "status": turn.status,
            "at": first and first.created_at,
            "continued": turn.id is not None and not began and node.queued is None,
            "retracted": began and not isinstance(first, ev.TurnStarted),
            "items": self._items(parts, node, depth + 1),
        }

    def _of_event(self, event: Event, calls: "_Calls") -> Iterator[ViewerItem]:
        match event:
            case ev.TurnStarted() | ev.TurnQueued() if event.message is not None:
                yield from self._of_message(event.message, calls)
            case ev.StepDone():
                for message in event.messages:
                    yield from self._of_message(message, calls)
                if event.partial:
                    yield _note("The text was cut off here.")
            case ev.ToolStarted():
                yield from calls.started(event)
            case ev.GateOpened():
                answer = self._outline.machine.answers.get(event.gate.id)
                yield {"kind": "gate", "gate": event.gate, "answer": answer}
            case ev.GateResolved() if event.gate_id not in self._opened:
                yield _note(f"An earlier gate was closed: {event.action or event.reason}.")
            case ev.TurnFailed():
                yield _note(f"The turn failed: {_cut(event.error) or 'no cause was given'}", "bad")
            case ev.TurnInterrupted():
                yield _note(
                    event.reason.capitalize() + (f" by {event.by}" if event.by else ""), "bad"
                )
            case ev.MessagesRetracted():
                yield _note(
                    f"The messages of {len(event.event_ids)} earlier event(s) were retracted."
                )
            case ev.SessionStarted(title=str(title)):
                yield _note(_cut(title))
            case ev.SessionStopped():
                yield _note("The session was stopped.")
            case UnknownEvent() if "." not in event.type:
                pass  # The Go harness's bookkeeping.
            case _ if "." in event.type or isinstance(event, ev.InternalNote):
                body = msgspec.json.decode(to_json(event_body(event)))
                fields = {key: value for key, value in body.items() if key not in _HEADER_KEYS}
                yield {"kind": "event", "type": event.type, "text": _json_text(fields)}

    def _of_message(self, message: blocks.Message, calls: "_Calls") -> Iterator[ViewerItem]:
        for block in message.blocks:
            match block:
                case blocks.TextBlock() if block.text:
                    yield {"kind": "text", "role": message.role, "text": _cut(block.text)}
                case blocks.ThinkingBlock() if block.text:
                    yield {"kind": "thinking", "text": _cut(block.text)}
                case blocks.MediaBlock():
                    yield _media(block) | {"role": message.role}
                case blocks.ToolCallBlock():
                    yield from calls.requested(block)
                case blocks.ToolResultBlock():
                    yield from calls.answered(block)


def _note(text: str, tone: str = "") -> ViewerItem:
    return {"kind": "note", "text": text, "tone": tone}


class _Calls:
    """Shows each of a turn's tool calls once, where it first appears, with what came of it."""

    def __init__(self, machine: TurnMachine, node: TurnNode | None) -> None:
        self._machine = machine
        self._node = node
        self._own = {id(call) for call in node.turn.tool_calls} if node else set()
        self._by_block = {
            id(block): call.call
            for event in (node.turn.events if node else ())
            for added in machine.added_by(event)
            for block, call in added.blocks
            if call is not None
        }
        self._shown: set[int] = set()

    def requested(self, block: blocks.ToolCallBlock) -> Iterator[ViewerItem]:
        return self._once(self._by_block.get(id(block)))

    def started(self, event: ev.ToolStarted) -> Iterator[ViewerItem]:
        call = self._node and self._machine.call_with_key(self._node, event.key)
        return self._once(call.call if call else None)

    def answered(self, block: blocks.ToolResultBlock) -> Iterator[ViewerItem]:
        # Its call may be in another turn, or before the window.
        if id(self._by_block.get(id(block))) not in self._own:
            state: Literal["done", "failed"] = "failed" if block.is_error else "done"
            name = block.tool_call_id
            yield _tool(ToolCall(name, name, status=state, result=block, state=state))

    def _once(self, call: ToolCall | None) -> Iterator[ViewerItem]:
        if call is not None and id(call) not in self._shown:
            self._shown.add(id(call))
            yield _tool(call)


def _tool(call: ToolCall) -> ViewerItem:
    return {
        "kind": "tool",
        "name": call.name,
        "arguments": _json_text(call.arguments),
        "status": call.status,
        "result": _result(call.result),
    }
