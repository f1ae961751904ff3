"""A window's part of the transcript, as the items that the page draws."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from harness_replay.events import messages as blocks
from harness_replay.events import types as ev
from harness_replay.events.base import Delivery, Event, UnknownEvent, event_body, now
from harness_replay.events.open_turns import is_overdue
from harness_replay.events.outline import Part
from harness_replay.events.pairing import CallNode
from harness_replay.events.tool_calls import edits_of
from harness_replay.events.turns import TurnNode, messages_in
from harness_replay.journal.encoding import to_json
from harness_replay.session.tools import ARGUMENTS_TOPIC, OUTCOME_TOPIC
from harness_replay.web.viewer import values
from harness_replay.web.viewer.markdown import tree_of
from harness_replay.web.viewer.picture import ModelAttempt, Picture, seconds_between
from harness_replay.web.viewer.slimming import TEXT_CHARS

Item = dict[str, Any]

_MAX_DEPTH = 30
_HEADER_KEYS = {"type", *Event.__struct_fields__}


def gate_item(gate: ev.Gate, answer: ev.GateResolved | None) -> Item:
    """Never cut: nobody should approve what they have not seen."""
    arguments = [
        {
            "name": name,
            "text": values.as_lines(value),
            "editable": name in gate.editable,
            # Any value but a text is edited as JSON.
            "json": None if isinstance(value, str) else values.as_json(value),
        }
        for name, value in (gate.arguments or {}).items()
    ]
    return {
        "kind": "gate",
        "key": f"gate.{gate.id}",
        "gate": msgspec.structs.replace(gate, arguments=None),
        "arguments": arguments,
        "answer": answer and msgspec.structs.replace(answer, arguments=None),
        "approved": answer is not None and answer.approved,
        "edits": values.as_fields(edits_of(gate, answer)) if answer else [],
        "overdue": answer is None and is_overdue(gate, now()),
    }


def own_fields(event: Event) -> dict[str, Any]:
    body = msgspec.json.decode(to_json(event_body(event)))
    return {k: v for k, v in body.items() if k not in _HEADER_KEYS and v is not None}


def event_item(delivery: Delivery) -> Item:
    event, seq = delivery
    if isinstance(event, ev.InternalNote):
        data = event.data
        is_tools = isinstance(data, dict) and "preview" in data
        text = f"{event.topic} {data['preview'] if is_tools else values.preview(data)}"
    elif messages := messages_in(event):
        text = values.preview(" · ".join(map(_gist, messages)))
    elif isinstance(event, ev.GateOpened):
        text = values.preview(event.gate.title)
    else:
        text = values.preview(own_fields(event))
    internal = event.visibility != "public"
    return {"key": seq, "seq": seq, "type": event.type, "preview": text, "internal": internal}


def _gist(message: blocks.Message) -> str:
    gists = (
        f"{block.name}()" if isinstance(block, blocks.ToolCallBlock) else getattr(block, "text", "")
        for block in message.blocks
    )
    return f"{message.role}: {' '.join(gist[: values.PREVIEW_CHARS] for gist in gists)}"


def _note(text: str, tone: str = "") -> Item:
    return {"kind": "note", "text": text[:TEXT_CHARS], "tone": tone}


class Items:
    def __init__(self, picture: Picture, may_retry: Callable[[str | None], bool]) -> None:
        self._picture = picture
        self._machine = picture.machine
        self._window = window = picture.window
        self._may_retry = may_retry
        seqs = [seq or 0 for _, seq in window.shown]
        self._seqs = range(seqs[0], seqs[-1] + 1) if seqs else range(0)
        self._retried = {turn.retry_of for turn in self._machine.turns}
        self._shown_calls: set[CallNode] = set()
        self._shown_gates: set[str] = set()
        self._gates = {wait.gate.id: wait.gate for each in picture.waits.values() for wait in each}

    def all(self) -> list[Item]:
        items = self._items(self._picture.outline.top(), None, 0)
        if not self._window.later:
            gates = self._window.gates.values()
            items += (gate_item(g, None) for g in gates if g.id not in self._shown_gates)
        return items

    def _items(self, parts: list[Part], node: TurnNode | None, depth: int) -> list[Item]:
        items: list[Item] = []
        attempts = self._picture.models[node.turn.id] if node else []
        models = [attempt for attempt in reversed(attempts) if attempt.seq in self._seqs]
        # A prompt that waits shows at the end, however long ago it was sent.
        waits = node is not None and node.turn.status == "queued" and not self._window.later
        for part in parts:
            if isinstance(part, blocks.Message):
                seq = self._picture.messages[id(part)][0]
            else:
                seq = self._picture.outline.seq_of(part)
            while models and models[-1].seq <= seq:
                items.append(_model(models.pop()))
            if isinstance(part, TurnNode):
                items += self._turn(part, depth)
            elif seq in self._seqs or waits:
                found = self._of_part(part, seq, node)
                items += ({"key": f"{seq}", "seq": seq, **item} for item in found)
        return items + [_model(attempt) for attempt in reversed(models)]

    def _turn(self, node: TurnNode, depth: int) -> Iterator[Item]:
        picture, turn = self._picture, node.turn
        parts = picture.outline.inside(node) if depth < _MAX_DEPTH else []
        items = self._items(parts, node, depth + 1)
        seqs = map(picture.outline.seq_of, turn.events)
        if not (items or node.first_seq in self._seqs or any(seq in self._seqs for seq in seqs)):
            return
        began, ended = picture.began.get(node), picture.ended.get(node)
        first = turn.events[0] if turn.events else None
        retriable = (
            turn.status in ("failed", "interrupted")
            and turn.loop_id == ev.MAIN_LOOP
            and node.parent is None
            and turn.id not in self._retried
        )
        yield {
            "kind": "turn",
            # Steps outside any turn have no start, so their key is as steady as the window's.
            "key": f"turn.{turn.id or node.first_seq}",
            "id": turn.id,
            "first_seq": node.first_seq,
            "name": picture.name_of(node),
            "status": turn.status,
            "by": turn.by,
            "at": began.time if began else first and first.created_at,
            "seconds": began and ended and turn.id and seconds_between(began.time, ended.time),
            "usage": picture.usage_of(node),
            "retry": turn.retry_of is not None,
            "continued": turn.id is not None and began is not None and self._began_earlier(node),
            "retracted": node.started is not None and not isinstance(first, ev.TurnStarted),
            "can_retry": retriable and self._may_retry(turn.by),
            "items": items,
        }

    def _began_earlier(self, node: TurnNode) -> bool:
        return node.first_seq < self._seqs.start or (node.started or node.queued) is None

    def _of_part(
        self, part: Event | blocks.Message, seq: int, node: TurnNode | None
    ) -> Iterator[Item]:
        match part:
            case blocks.Message():
                yield from self._of_message(part, seq)
            case ev.TurnStarted() | ev.TurnQueued() if part.message is not None:
                yield from self._of_message(part.message, seq)
            case ev.StepDone():
                for message in part.messages:
                    yield from self._of_message(message, seq)
                if part.partial:
                    yield _note("The text was cut off here.")
            case ev.ToolStarted() | ev.ToolFinished() if node is not None:
                yield from self._call(self._machine.call_with_key(node, part.key))
            case ev.GateOpened():
                yield from self._gate(part.gate)
            case ev.GateResolved() if part.gate_id in self._gates:
                yield from self._gate(self._gates[part.gate_id])
            case ev.GateResolved():
                who = f" by {part.by}" if part.by else ""
                yield _note(f"An earlier gate was closed: {part.action or part.reason}{who}.")
            case ev.TurnFailed():
                text = self._picture.errors.get(part.turn_id)
                yield {"kind": "failure", "error": values.preview(part.error), "text": text}
            case ev.TurnInterrupted():
                yield _note(part.reason.capitalize() + (f" by {part.by}" if part.by else ""), "bad")
            case ev.TurnPaused(reason="crashed"):
                yield _note("The turn's writer died here.")
            case ev.TurnPaused(reason="forked"):
                yield _note("The session was forked here.")
            case ev.TurnDone() if part.output is not None:
                yield {"kind": "event", "type": "output", "preview": part.output}
            case ev.MessagesRetracted():
                count = len(part.event_ids)
                yield _note(f"The messages of {count} earlier event(s) were retracted.")
            case ev.SessionStarted(title=str(title)):
                yield _note(title)
            case ev.SessionStopped():
                yield _note("The session was stopped.")
            case UnknownEvent() if "." not in part.type:
                pass  # The Go harness's bookkeeping.
            case _ if "." in part.type or isinstance(part, ev.InternalNote):
                preview = values.preview(own_fields(part))
                yield {"kind": "event", "type": part.type, "preview": preview}

    def _of_message(self, message: blocks.Message, seq: int) -> Iterator[Item]:
        _, number, added = self._picture.messages.get(id(message), (seq, 0, None))
        pairs = added.blocks if added else [(block, None) for block in message.blocks]
        for index, (block, call) in enumerate(pairs):
            place = f"{seq}.{number}.{index}"
            common = {"key": place, "place": place, "role": message.role}
            match block:
                case blocks.TextBlock() if block.text:
                    sources = [(each.url[:2000], each.title) for each in block.citations]
                    text = _text(block.text, message.role == "assistant")
                    yield {"kind": "text", **common, **text, "sources": sources}
                case blocks.ThinkingBlock() if block.text:
                    text = _text(block.text, True)
                    gist = values.preview(block.text)
                    yield {"kind": "thinking", **common, **text, "preview": gist}
                case blocks.MediaBlock():
                    yield media_item(block, place) | common
                case blocks.ToolResultBlock() if call is None:
                    yield _lone_result(block, place)
                case blocks.ToolCallBlock() | blocks.ToolResultBlock():
                    yield from self._call(call)

    def _gate(self, gate: ev.Gate) -> Iterator[Item]:
        if gate.id not in self._shown_gates:
            self._shown_gates.add(gate.id)
            yield gate_item(gate, self._machine.answers.get(gate.id))

    def _call(self, node: CallNode | None) -> Iterator[Item]:
        """Once, where it first appears in the window."""
        if node is None or node in self._shown_calls:
            return
        self._shown_calls.add(node)
        call, marks = node.call, self._picture.calls[node]
        arguments_seq, arguments = marks.notes.get(ARGUMENTS_TOPIC, (None, ""))
        outcome_seq, error = marks.notes.get(OUTCOME_TOPIC, (None, ""))
        spans = [seconds_between(a.time, b.time) for a, b in marks.attempts if b and a != b]
        told = call.result.text if call.result else ""
        yield {
            "kind": "tool",
            "key": marks.key,
            "seqs": marks.seqs,
            "name": call.name,
            "preview": call.arguments or arguments,
            "state": call.state,
            "error": (error or told) if call.state == "failed" else "",
            "explanation": None if call.result or call.state == "done" else call.explanation,
            "seconds": sum(spans) if spans else None,
            "request_place": marks.request_place,
            "result_place": marks.result_place if call.result else None,
            "keyed": call.key is not None,
            "arguments_seq": arguments_seq,
            "outcome_seq": outcome_seq,
        }


def _text(text: str, is_markdown: bool) -> Item:
    kept = text[:TEXT_CHARS]
    return {"tree": tree_of(kept) if is_markdown else [kept], "cut": len(text) > TEXT_CHARS}


def media_item(block: blocks.MediaBlock, place: str) -> Item:
    """Nothing is ever fetched from a stored URL."""
    facts = (block.name, block.media_type, block.url)
    return {
        "kind": "media",
        "text": " · ".join(fact[:200] for fact in facts if fact),
        "name": block.name,
        "type": block.media_type,
        "stored_at": None if block.data is None else place,
    }


def _lone_result(block: blocks.ToolResultBlock, place: str) -> Item:
    """No call that the machine has seen asked for it."""
    return {
        "kind": "tool",
        "key": place,
        "name": block.tool_call_id,
        "preview": block.text,
        "state": "result",
        "result_place": place,
    }


def _model(attempt: ModelAttempt) -> Item:
    note = attempt.note
    return {
        "kind": "model",
        "key": f"model.{attempt.seq}",
        "seq": attempt.seq,
        "name": note.model or "model",
        "usage": note.usage,
        "error": note.error and values.preview(note.error),
        "cut_off": note.cut_off,
        "seconds": seconds_between(note.started_at, attempt.noted.time),
    }
