"""One turn's events as the chunks of one assistant message. No I/O.

A client can only add to a message. Three rules follow from that and from how it decides to post
an approval, which it does when every tool part of the message's last step is settled:

- Text that the client has is never sent again, whether it came as tokens or in an earlier reply.
- A tool call is announced when something first happens to it, not when a model asks for it.
- While an approval is open, no new step begins and no unsettled part joins its step.
"""

import base64
import contextlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import msgspec

from harness_replay.events import messages as blocks
from harness_replay.events import types as ev
from harness_replay.events.base import Delivery, Event, event_body
from harness_replay.events.drafts import DraftKey, draft_key, ends_draft
from harness_replay.web.chat.family import Family
from harness_replay.web.chat.posted import UIMessage

Chunk = dict[str, Any]

_KINDS = {"text": "text", "thinking": "reasoning"}
_SETTLED = ("output-available", "output-error", "output-denied")
_UNKNOWN = "Outcome unknown: the tool may or may not have run."


@dataclass
class _Text:
    """One channel."""

    kind: str
    # What the client has beyond the stored steps so far.
    ahead: str = ""
    # `ahead` came as tokens in this reply, and not with the client's own copy of the message.
    drafted: bool = False
    open_id: str | None = None

    def unseen_stored(self, text: str) -> str | None:
        """None if the text is another than the client has."""
        ahead = self.ahead
        if text.startswith(ahead):
            self.ahead = ""
            return text[len(ahead) :]
        for wanted in (text, text.strip()):
            if (place := ahead.find(wanted)) >= 0:
                self.ahead = ahead[place + len(wanted) :]
                return ""
        return None

    def unseen_token(self, delta: ev.TokenDelta) -> str:
        if delta.offset > len(self.ahead):
            return ""  # Its beginning was held back. The stored step brings all of it.
        known = self.ahead[delta.offset : delta.offset + len(delta.text)]
        unseen = delta.text.removeprefix(known)
        if unseen:
            self.ahead, self.drafted = self.ahead[: delta.offset] + delta.text, True
        return unseen


@dataclass
class _Call:
    id: str
    name: str
    input: Any = field(default_factory=dict)
    title: str | None = None
    # Whether a model's message holds the call, so that a result will follow.
    in_message: bool = False
    # The part's state on the client; None until it is announced.
    state: str | None = None
    outcome: Chunk = field(default_factory=dict)
    step: int = -1
    ran: bool = False
    started: bool = False


class Reply:
    def __init__(
        self, turn_id: str | None, loop_id: str | None, known: UIMessage | None = None
    ) -> None:
        """`known` is the client's copy of the message, when the reply goes on after an approval."""
        self._turn_id = turn_id
        self._family = Family(turn_id, loop_id)
        parts = known.parts if known else []
        self._texts = {
            channel: _Text(kind, "".join(part.text for part in parts if part.type == kind))
            for channel, kind in _KINDS.items()
        }
        self._known_calls = {part.tool_call_id: part.state for part in parts}
        self._known_approvals = {p.approval.id: p.tool_call_id for p in parts if p.approval}
        self._known_files = sum(part.type == "file" for part in parts)
        self._chunks: list[Chunk] = []
        # By turn and by call id or key. Models reuse ids: the latest wins.
        self._calls: dict[tuple[str | None, str], _Call] = {}
        self._all_calls: list[_Call] = []
        self._step_calls: list[_Call] = []
        self._call_ids: Counter[str] = Counter()
        self._subagents: dict[str | None, dict[str, Any]] = {}
        self._gated: dict[str, _Call] = {}
        self._draft: DraftKey | None = None
        self._text_parts = 0
        self._step = 0
        self._wants_step = True
        self._step_started = False
        self._step_has_content = False
        self._keyed_steps = 0
        # A resumed turn streams its stored steps again, only to discard them.
        self._repeats = 0
        self.decisions: dict[str, ev.GateResolved] = {}
        self.paused = False
        self.end: Event | None = None

    @property
    def waiting(self) -> bool:
        """Some approval is open."""
        return bool(self._gated)

    def take(self) -> list[Chunk]:
        chunks, self._chunks = self._chunks, []
        return chunks

    def apply(self, delivery: Delivery) -> bool:
        """Whether the event was this reply's."""
        event = delivery.event
        if self.end is not None or not self._family.takes(event):
            return False
        own = event.turn_id == self._turn_id
        match event:
            case ev.GateOpened():
                self._gate_opened(event.gate)
            case ev.GateResolved():
                self._gate_resolved(event)
            case ev.ToolStarted():
                self._tool_started(event, own)
            case ev.ToolFinished():
                self._tool_finished(event)
            case ev.StepDone():
                self._step_done(event, own)
            case _ if "." in event.type:
                self._application_event(event, durable=delivery.seq is not None)
            case _ if own:
                self._own_event(event)
            case ev.TurnStarted() | ev.TurnResumed():
                self._subagent(event, status="running")
            case ev.TurnPaused() | ev.TurnDone() | ev.TurnFailed() | ev.TurnInterrupted():
                self._subagent(event, status=event.type.removeprefix("Turn").lower())
        return True

    def close(self) -> None:
        """The reply stops here, for good or until an approval."""
        if self.waiting:
            for call in self._unsettled():
                if call.ran:  # Its result is stored after the approval, and will replace this.
                    self._settle(call, "output-available", output=None)
        self._finish_step()

    def _finish_step(self) -> None:
        self._end_texts()
        if self._step_started:
            self._step_started = False
            self._emit("finish-step")

    def _emit(self, kind: str, **fields: Any) -> None:
        self._chunks.append({"type": kind, **{k: v for k, v in fields.items() if v is not None}})

    def _own_event(self, event: Event) -> None:
        match event:
            case ev.TokenDelta() if not self._repeats:
                text, self._draft = self._texts[event.channel], draft_key(event)
                self._write(text, text.unseen_token(event))
            case ev.DraftDiscarded():
                self._repeats = max(self._repeats - 1, 0)
                self._end_draft()
            case ev.TurnPaused():
                self.paused = True
                self._end_draft()
            case ev.TurnResumed():
                self.paused, self._repeats = False, self._keyed_steps
            case ev.TurnDone() | ev.TurnFailed() | ev.TurnInterrupted():
                self.end = event
                self._settle_calls()

    def _enter_step(self, *, shown: bool) -> None:
        """Called before each new part. `shown` is false for one that the client has already."""
        if self._wants_step and not self.waiting:
            self._wants_step = False
            self._step, self._step_calls = self._step + 1, []
            if shown:
                self._finish_step()
                self._emit("start-step")
                self._step_started = True

    def _write(self, text: _Text, more: str) -> None:
        if not more:
            return
        self._begin_content(shown=True)
        if text.open_id is None:
            self._text_parts += 1
            text.open_id = f"{text.kind}-{self._text_parts}"
            self._emit(f"{text.kind}-start", id=text.open_id)
        self._emit(f"{text.kind}-delta", id=text.open_id, delta=more)

    def _begin_content(self, *, shown: bool) -> None:
        if not self._step_has_content:
            self._step_has_content = self._wants_step = True
        self._enter_step(shown=shown)

    def _end_texts(self) -> None:
        for text in self._texts.values():
            if text.open_id is not None:
                self._emit(f"{text.kind}-end", id=text.open_id)
                text.open_id = None

    def _end_draft(self) -> None:
        self._end_texts()
        self._draft, self._step_has_content = None, False
        for text in self._texts.values():
            if text.drafted:
                text.ahead, text.drafted = "", False

    def _step_done(self, step: ev.StepDone, own: bool) -> None:
        if own:
            self._keyed_steps += step.key is not None
            self._repeats = 0
        for message in step.messages:
            for block in message.blocks:
                if isinstance(block, blocks.ToolCallBlock):
                    self._tool_requested(step.turn_id, block)
            for block in message.blocks:
                if isinstance(block, blocks.ToolResultBlock):
                    self._tool_result(step.turn_id, block, own)
                elif own and message.role == "assistant":
                    self._content(block)
            if message.role == "assistant" and own:
                self._end_texts()
            elif message.role == "assistant" and message.text:
                self._subagent(step, text=message.text)
        spoke = own and any(message.role == "assistant" for message in step.messages)
        if spoke or (self._draft is not None and ends_draft(step, self._draft)):
            self._end_draft()

    def _content(self, block: blocks.Block) -> None:
        if isinstance(block, (blocks.TextBlock, blocks.ThinkingBlock)) and block.text:
            text = self._texts["text" if isinstance(block, blocks.TextBlock) else "thinking"]
            if (unseen := text.unseen_stored(block.text)) is None:
                self._end_texts()
                unseen = block.text
            if unseen:
                self._write(text, unseen)
            else:
                self._begin_content(shown=False)
        elif isinstance(block, blocks.MediaBlock):
            self._known_files -= 1
            self._begin_content(shown=self._known_files < 0)
            if self._known_files < 0:
                self._chunks.append(file_part(block))

    def _new_call(self, turn_id: str | None, call_id: str, name: str) -> _Call:
        self._call_ids[call_id] += 1
        count = self._call_ids[call_id]
        call = _Call(call_id if count == 1 else f"{call_id}#{count}", name)
        self._calls[turn_id, call_id] = call
        self._all_calls.append(call)
        return call

    def _announce(self, call: _Call) -> None:
        if call.state is None:
            call.state = self._known_calls.get(call.id)
            self._enter_step(shown=call.state is None)
            call.step = self._step
            self._step_calls.append(call)
            if call.state is None:
                self._send_input(call)

    def _send_input(self, call: _Call) -> None:
        call.state = "input-available"
        # `providerExecuted` keeps the client from running the tool itself.
        self._emit(
            "tool-input-available",
            toolCallId=call.id,
            toolName=call.name,
            input=call.input,
            title=call.title,
            providerExecuted=True,
        )

    def _can_restate(self, call: _Call) -> bool:
        """The client finds a part by its id in the last step only; elsewhere it adds another."""
        return call.step == self._step and call.id not in self._known_calls

    def _settle(self, call: _Call, state: str, **fields: Any) -> None:
        self._announce(call)
        call.state, call.outcome = state, fields
        self._chunks.append({"type": f"tool-{state}", "toolCallId": call.id, **fields})

    def _tool_requested(self, turn_id: str | None, block: blocks.ToolCallBlock) -> None:
        call = self._calls.get((turn_id, block.id))
        # A step may be stored after its tool ran; then the call is here already.
        if call is None or call.in_message:
            call = self._new_call(turn_id, block.id, block.name)
        call.name, call.in_message = block.name, True
        call.input = {} if block.arguments is None else block.arguments
        if call.state is not None and self._can_restate(call):
            state = call.state
            self._send_input(call)
            for gate_id in [gate_id for gate_id, gated in self._gated.items() if gated is call]:
                self._request_approval(gate_id, call)
            if state in _SETTLED:
                self._settle(call, state, **call.outcome)

    def _tool_started(self, event: ev.ToolStarted, own: bool) -> None:
        call = self._calls.get((event.turn_id, event.tool_call_id or event.key))
        if call is None or call.started:
            call = self._new_call(event.turn_id, event.tool_call_id or event.key, event.name)
        call.started, self._calls[event.turn_id, f"key:{event.key}"] = True, call
        if own:
            self._repeats = 0
            if not self.waiting:
                self._announce(call)

    def _tool_finished(self, event: ev.ToolFinished) -> None:
        call = self._calls.get((event.turn_id, f"key:{event.key}"))
        if call is None or (call.state is None and event.turn_id != self._turn_id):
            return
        if event.outcome != "done":
            failed = "The tool failed." if event.outcome == "failed" else _UNKNOWN
            self._settle(call, "output-error", errorText=failed)
        elif call.in_message or event.tool_call_id:
            call.ran = True  # Its result will come in a message.
        else:
            self._settle(call, "output-available", output=None)

    def _tool_result(self, turn_id: str | None, block: blocks.ToolResultBlock, own: bool) -> None:
        call = self._calls.get((turn_id, block.tool_call_id))
        if call is None or call.state == "output-denied" or (call.state is None and not own):
            return
        if block.is_error:
            self._settle(call, "output-error", errorText=block.text)
        else:
            self._settle(call, "output-available", output=_output(block))

    def _gate_opened(self, gate: ev.Gate) -> None:
        self._repeats = 0
        call_id = gate.tool_call_id or gate.id
        call = self._calls.get((gate.turn_id, call_id))
        if call is not None and self._needs_own_part(gate, call):
            call_id, call = gate.id, None
        if call is None:
            call = self._new_call(gate.turn_id, call_id, "approval")
            call.input = {"title": gate.title, "body": gate.body, "actions": gate.actions}
        call.title = gate.title
        if call.ran:  # It ran only to ask, and will be started again.
            call.ran = call.started = False
        if call.state is None:
            self._wants_step |= bool(self._unsettled())
            self._announce(call)
        self._gated[gate.id] = call
        self._request_approval(gate.id, call)

    def _needs_own_part(self, gate: ev.Gate, call: _Call) -> bool:
        """Whether the call's part cannot carry this approval, or could not get it posted."""
        if gate.id in self._known_approvals:
            return self._known_approvals[gate.id] == gate.id
        if call.state is None:
            return False
        running = any(other is not call and not other.ran for other in self._unsettled())
        return running or call.step != self._step or call.title is not None

    def _unsettled(self) -> list[_Call]:
        """The parts of the last step that wait for something other than an approval."""
        gated = {call.id for call in self._gated.values()}
        return [c for c in self._step_calls if c.state not in _SETTLED and c.id not in gated]

    def _request_approval(self, gate_id: str, call: _Call) -> None:
        if gate_id not in self._known_approvals:
            call.state = "approval-requested"
            self._emit("tool-approval-request", approvalId=gate_id, toolCallId=call.id)

    def _gate_resolved(self, event: ev.GateResolved) -> None:
        if (call := self._gated.pop(event.gate_id, None)) is None:
            return
        self.decisions[event.gate_id] = event
        if not is_approval(event):
            self._settle(call, "output-denied")
        elif call.id == event.gate_id:
            answer = {"action": event.action, "text": event.text, "by": event.by}
            self._settle(call, "output-available", output=answer)
        elif call.state == "approval-requested" and self._can_restate(call):
            self._send_input(call)  # Someone else answered: take the buttons away.

    def _settle_calls(self) -> None:
        """A part that stayed open would spin for ever, or make the client post again."""
        own = {id(call) for key, call in self._calls.items() if key[0] == self._turn_id}
        for call in self._all_calls:
            if call.state in _SETTLED or (call.state is None and id(call) not in own):
                continue
            if call.ran:
                self._settle(call, "output-available", output=None)
            else:
                self._settle(call, "output-error", errorText="The turn ended without a result.")

    def _subagent(self, event: Event, **changes: str) -> None:
        loop = self._family.loops.get(event.loop_id)
        first = {"name": loop and loop.name, "toolCallId": loop and loop.tool_call_id, "text": ""}
        data = self._subagents[event.turn_id] = self._subagents.get(event.turn_id, first) | changes
        self._emit("data-subagent", id=event.turn_id, data=data)

    def _application_event(self, event: Event, *, durable: bool) -> None:
        self._emit(
            f"data-{event.type}",
            id=event.event_id,
            data=event_body(event),
            transient=None if durable else True,
        )


def is_approval(answer: ev.GateResolved) -> bool:
    return answer.action is not None and answer.action.lower() != "deny"


def file_part(block: blocks.MediaBlock) -> Chunk:
    url = block.url or ""
    if block.data is not None:
        url = f"data:{block.media_type};base64,{base64.b64encode(block.data).decode()}"
    return {"type": "file", "mediaType": block.media_type, "url": url}


def _output(result: blocks.ToolResultBlock) -> object:
    """Front ends read fields from a tool's output, so JSON text becomes its value."""
    if any(isinstance(block, blocks.MediaBlock) for block in result.content):
        return [
            file_part(b) if isinstance(b, blocks.MediaBlock) else {"type": "text", "text": b.text}
            for b in result.content
        ]
    text = result.text
    if text.startswith(("{", "[")):
        with contextlib.suppress(msgspec.MsgspecError, RecursionError, ValueError):
            return msgspec.json.decode(text)
    return text
