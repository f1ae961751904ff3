"""One Pydantic AI run inside one turn: what is restored, and what is stored when."""

import asyncio
from collections.abc import Sequence

import anyio.to_thread
from pydantic_ai import DeferredToolRequests, PendingModelResponse
from pydantic_ai import messages as ai

from harness_replay._ids import new_id
from harness_replay.events import types as ev
from harness_replay.events.messages import Message
from harness_replay.integrations.approvals import free_key
from harness_replay.integrations.list_diff import diff_lists
from harness_replay.integrations.notes import UNKNOWN
from harness_replay.integrations.pydantic_ai import messages, tools
from harness_replay.integrations.pydantic_ai.history import PRIVATE, History, HistoryNote
from harness_replay.session.turn import Turn


def last_response(history: Sequence[ai.ModelMessage]) -> ai.ModelResponse | None:
    return next((m for m in reversed(history) if isinstance(m, ai.ModelResponse)), None)


def _results(history: Sequence[ai.ModelMessage]) -> list[ai.ToolReturnPart]:
    requests = (message for message in history if isinstance(message, ai.ModelRequest))
    return [p for request in requests for p in request.parts if isinstance(p, ai.ToolReturnPart)]


def _unanswered(history: Sequence[ai.ModelMessage]) -> list[ai.ToolCallPart]:
    for place in reversed(range(len(history))):
        if isinstance(response := history[place], ai.ModelResponse):
            answered = {part.tool_call_id for part in _results(history[place:])}
            return [call for call in response.tool_calls if call.tool_call_id not in answered]
    return []


def _with_results(
    history: list[ai.ModelMessage], parts: list[ai.ModelRequestPart]
) -> list[ai.ModelMessage]:
    parts.sort(key=lambda part: not isinstance(part, ai.ToolReturnPart))
    return [*history, ai.ModelRequest(parts)] if parts else history


def with_every_call_answered(
    history: list[ai.ModelMessage], stored: History
) -> list[ai.ModelMessage]:
    """Close the calls that an earlier turn left open, with what is known of each."""
    parts: list[ai.ModelRequestPart] = []
    for call in _unanswered(history):
        fate = stored.fate_of(stored.key_of(call.tool_call_id, tools.stem_of(call)))
        parts += tools.stand_in(call, fate or UNKNOWN)
    return _with_results(history, parts)


def _token_in(event: ai.AgentStreamEvent) -> tuple[str, ev.Channel] | None:
    if isinstance(event, ai.PartStartEvent):
        if isinstance(event.part, ai.TextPart):
            return event.part.content, "text"
        if isinstance(event.part, ai.ThinkingPart):
            return event.part.content, "thinking"
    elif isinstance(event, ai.PartDeltaEvent):
        if isinstance(event.delta, ai.TextPartDelta):
            return event.delta.content_delta, "text"
        if isinstance(event.delta, ai.ThinkingPartDelta):
            return event.delta.content_delta or "", "thinking"
    return None


class Recorder:
    def __init__(self, turn: Turn, stored: History, restored: Sequence[ai.ModelMessage]) -> None:
        self.turn = turn
        # The model has answered, and the answer is not stored yet.
        self._responded = False
        # Prompts that no `TurnStarted` shows.
        self.unshown: list[Message] = []
        self._stored = stored
        self._shown = {(part.tool_call_id, part.timestamp) for part in _results(restored)}
        self._given_keys: set[str] = set()
        self._lock = asyncio.Lock()
        # The parts of the response in flight, until it is stored.
        self._parts: dict[int, ai.ModelResponsePart] | None = None

    def request_sent(self) -> None:
        self._parts = {}

    def response_received(self) -> None:
        self._responded, self._parts = self._parts is not None, None

    def on_stream_event(self, event: ai.AgentStreamEvent) -> None:
        if token := _token_in(event):
            self.turn.delta(token[0], channel=token[1])
        if self._parts is not None and isinstance(event, (ai.PartStartEvent, ai.PartEndEvent)):
            if isinstance(event, ai.PartStartEvent) and event.index == 0:
                self._parts.clear()  # Another attempt.
            self._parts[event.index] = event.part

    async def store(self, history: Sequence[ai.ModelMessage]) -> None:
        """Store how the history has changed, and show what is new, in one batch."""
        async with self._lock:
            await self._store(list(history))

    async def store_response(self, history: Sequence[ai.ModelMessage]) -> None:
        """Before anything acts on a response, it is stored."""
        async with self._lock:
            if self._parts:
                # `run_stream` acts on its last response before the history has it. This copy
                # stands in until the run ends.
                history = [*history, ai.ModelResponse(list(self._parts.values()))]
                self._responded, self._parts = True, None
            if self._responded:
                await self._store(list(history))

    async def store_last_results(
        self, history: list[ai.ModelMessage], output: object, output_call_id: str | None
    ) -> None:
        """`run_stream` shows no hook the results of its last calls, so they are rebuilt."""
        waiting = set()
        if isinstance(output, DeferredToolRequests):
            waiting = {call.tool_call_id for call in output.calls}
        parts: list[ai.ModelRequestPart] = []
        for call in _unanswered(history):
            if call.tool_call_id in waiting or isinstance(output, PendingModelResponse):
                continue
            if fate := self._stored.fate_of(self.key_of(call)):
                parts += tools.stand_in(call, fate)
            else:
                parts.append(tools.after_the_end(call, call.tool_call_id == output_call_id))
        if parts:
            await self.store(_with_results(history, parts))

    def key_of(self, call: ai.ToolCallPart) -> str:
        """A call that is in no response, as when one tool calls another, gets a new key."""
        stem = tools.stem_of(call)
        ours = self._stored.calls_turn == self.turn.id
        known = self._stored.key_of(call.tool_call_id, stem) if ours else None
        return known or self._new_key(call)

    def _new_key(self, call: ai.ToolCallPart) -> str:
        if call.ui_visibility == "private":
            return PRIVATE + new_id()
        stored = self._stored
        self._given_keys.update(stored.fates[self.turn.id])
        if stored.calls_turn == self.turn.id:
            self._given_keys |= stored.keys
        key = free_key(tools.stem_of(call), self._given_keys)
        self._given_keys.add(key)
        return key

    async def _store(self, history: list[ai.ModelMessage]) -> None:
        stored = self._stored
        await stored.catch_up()
        # All of it, every time: processors and dynamic prompts change old messages in place.
        texts = await anyio.to_thread.run_sync(lambda: [messages.dump(m) for m in history])
        response = last_response(history) if self._responded else None
        if texts == stored.texts and response is None:
            return
        note = HistoryNote(messages=diff_lists(stored.texts, texts))
        shown: list[Message] = []
        for message in history:
            if message is response:
                shown += messages.shown_response(response)
                note.calls = [
                    (call.tool_call_id, self._new_key(call)) for call in response.tool_calls
                ]
            shown += self._newly_shown(message)
        shown += self.unshown
        self._responded, self.unshown = False, []
        if shown or response is not None:
            await self.turn.step(shown, events=[note.event()])
        else:
            await self.turn.publish(note.event())
        await stored.catch_up()

    def _newly_shown(self, message: ai.ModelMessage) -> list[Message]:
        shown = []
        for part in _results([message]):
            if (part.tool_call_id, part.timestamp) not in self._shown:
                self._shown.add((part.tool_call_id, part.timestamp))
                if blocks := messages.shown_result(part):
                    shown.append(Message("tool", blocks))
        return shown
