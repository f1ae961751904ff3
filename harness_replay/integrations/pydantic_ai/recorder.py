"""One Pydantic AI run inside one turn: what is stored when."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Iterable, Sequence

from pydantic_ai import messages as ai
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.settings import ModelSettings

from harness_replay import InvalidEventError, Message, Turn
from harness_replay.integrations.pydantic_ai import messages, requests, tools
from harness_replay.integrations.pydantic_ai.changes import Mirror
from harness_replay.integrations.pydantic_ai.history import StoredHistory
from harness_replay.integrations.pydantic_ai.keys import CallKeys
from harness_replay.integrations.pydantic_ai.model import Attempt
from harness_replay.integrations.pydantic_ai.notes import (
    MessagesNote,
    ReplyNote,
    RewriteNote,
    SnapshotNote,
    StoredMessage,
)
from harness_replay.seam import Note, remark, start_id, store_step

_KEY = "pydantic-ai-"


def _marks(parts: Iterable[object]) -> set[tuple[object, ...]]:
    """What tells parts apart when Pydantic AI copies, moves or merges them."""
    return {
        (type(part), getattr(part, "tool_call_id", None), getattr(part, "timestamp", None))
        for part in parts
    }


def _last_requests(history: Sequence[ai.ModelMessage]) -> Sequence[ai.ModelMessage]:
    start = len(history)
    while start and isinstance(history[start - 1], ai.ModelRequest):
        start -= 1
    return history[start:]


class Recorder:
    def __init__(self, turn: Turn, stored: StoredHistory, history: list[ai.ModelMessage]) -> None:
        self.turn = turn
        run_id, reply = stored.run_of(turn.id), stored.last_reply
        self.keys = CallKeys(set(stored.keys.get(run_id, ())))
        # Prompts that no `TurnStarted` shows.
        self.unshown: list[Message] = []
        self._mirror = Mirror(stored.messages, stored.ids)
        # A request that shows nothing leaves the history with the event that it follows from.
        self._cause: str | None = start_id(run_id)
        if reply is not None and stored.run_of(reply.turn_id) == run_id:
            self._cause = reply.step_id
            if (response := messages.last_response(history)) is not None:
                self.keys.recall(response, reply.calls)
        self._mirror.follow(self._cause or run_id)
        # The parts after the last response that are stored already, or that nobody is shown.
        self._known = _marks(part for m in _last_requests(history) for part in m.parts)
        self._lock = asyncio.Lock()
        self._awaits_reply = False
        self._attempt: Attempt | None = None
        self._number = 0
        # The parts of the response in flight, until it is stored.
        self._parts: dict[int, ai.ModelResponsePart] = {}

    async def snapshot(self, history: list[ai.ModelMessage]) -> None:
        stored = await self._mirror.match(history)
        with contextlib.suppress(InvalidEventError):  # Too large; it would only have saved time.
            await self.turn.publish(SnapshotNote(messages=stored).event())
            self._mirror.stored = stored

    def expect_reply(self) -> None:
        self._awaits_reply, self._parts = True, {}

    async def begin_attempt(
        self,
        model: Model,
        sent: list[ai.ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> Attempt:
        if (earlier := self._attempt) is not None:
            if sent and sent[-1].state == "suspended" and earlier.recorded is None:
                earlier.is_continued = True
                return earlier
            await self.end_attempt(None)
        self.expect_reply()
        request = requests.request_of(model, await self._mirror.as_sent(sent), settings, parameters)
        return await self._new_attempt(request)

    async def begin_aside(
        self,
        model: Model,
        sent: list[ai.ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> Attempt | None:
        """A request that a compaction makes. None if it is only the run's own, passing through."""
        if self._attempt is not None and self._attempt.is_sending:
            return None
        await self.end_attempt(None)
        self.expect_reply()
        request = requests.request_of(model, await self._mirror.as_sent(sent), settings, parameters)
        _, attempt = await Attempt.begin(self.turn, f"{_KEY}aside-", 0, request)
        return attempt

    async def _new_attempt(self, request: object) -> Attempt:
        self._number, self._attempt = await Attempt.begin(self.turn, _KEY, self._number, request)
        return self._attempt

    def on_stream_event(self, event: ai.AgentStreamEvent) -> None:
        if self._attempt is not None:
            self._attempt.on_stream_event(event)
        if self._awaits_reply and isinstance(event, (ai.PartStartEvent, ai.PartEndEvent)):
            self._parts[event.index] = event.part

    async def end_attempt(self, error: BaseException | None) -> None:
        """The run is over, or has gone on without a response."""
        attempt, self._attempt, self._awaits_reply = self._attempt, None, False
        if attempt is None:
            return
        if error is None:
            await attempt.reject()
        elif isinstance(error, Exception):
            await attempt.claim.fail(error)
        else:
            attempt.claim.abandon()

    async def store_response(self, history: Sequence[ai.ModelMessage]) -> None:
        """Before anything acts on a response, it is stored."""
        async with self._lock:
            if not self._awaits_reply:
                return
            history, attempt = list(history), self._attempt
            if self._parts and not (history and isinstance(history[-1], ai.ModelResponse)):
                # `run_stream` acts on its last response before the history has it. This copy
                # stands in until the run ends.
                so_far = (
                    attempt.stream.get() if attempt and attempt.stream else ai.ModelResponse([])
                )
                parts = list(self._parts.values())
                history.append(dataclasses.replace(so_far, parts=parts, state="complete"))
            if history and isinstance(response := history[-1], ai.ModelResponse):
                # With no attempt, a hook has answered in the model's place.
                await self._store_reply(history, response, attempt or await self._new_attempt(None))
            else:
                await self.end_attempt(None)

    async def _store_reply(
        self, history: list[ai.ModelMessage], response: ai.ModelResponse, attempt: Attempt
    ) -> None:
        mirror = self._mirror
        earlier = await mirror.match(history[:-1])
        if (rewrite := RewriteNote.between(mirror.stored, earlier)) is not None:
            # Not in the reply's batch, all of which a re-run would copy from its recording.
            mirror.stored = earlier
            await self.turn.publish(rewrite.event())
        calls = self.keys.assign(response, attempt.key)
        mirror.follow(attempt.claim.step_id)
        reply = mirror.new(messages.dump(response))
        if attempt.recorded is not None and attempt.recorded.message is not None:
            reply = StoredMessage(attempt.recorded.message.id, attempt.recorded.message.text)
        reply.live = response
        mirror.stored, self._cause = [*earlier, reply], attempt.claim.step_id
        self._attempt, self._awaits_reply, self._known = None, False, set()
        if attempt.recorded is None:
            await attempt.accept(response, ReplyNote(message=reply, calls=calls))

    async def store(
        self, history: Sequence[ai.ModelMessage], prompts: Sequence[tuple[object, str]] = ()
    ) -> None:
        """Store how the history has changed, and show its new results, in one batch.

        `prompts` has each request that holds an earlier turn's prompt, with that turn's id.
        """
        async with self._lock:
            history, mirror = list(history), self._mirror
            last = _last_requests(history)
            shown = self._show_results(last) + self.unshown
            new = await mirror.match(history)
            causes = {id(request): start_id(turn_id) for request, turn_id in prompts}
            kept = len(new)
            while kept > len(new) - len(last) and self._is_new(new[kept - 1], history[kept - 1]):
                kept -= 1
            notes: list[Note] = [
                MessagesNote(messages=[message], shown_by=causes.get(id(message.live)))
                for message in new[kept:]
            ]
            for note in notes:
                note.shown_by = note.shown_by or (None if shown else self._cause)
            rewrite = RewriteNote.between(mirror.stored, new[:kept])
            mirror.stored, self.unshown = new, []
            self._known |= _marks(part for request in last for part in request.parts)
            await store_step(self.turn, shown, *notes, *filter(None, [rewrite]))

    def know(self, history: Sequence[ai.ModelMessage]) -> None:
        """These messages are none of the run's own, so nothing of them is shown."""
        self._known |= _marks(part for message in history for part in message.parts)

    def _is_new(self, stored: StoredMessage, request: ai.ModelMessage) -> bool:
        return self._known.isdisjoint(_marks(request.parts)) and stored not in self._mirror.stored

    def _show_results(self, last: Sequence[ai.ModelMessage]) -> list[Message]:
        """People see a result as the tool gave it. The model also reads what the approver said."""
        shown = []
        for part in (part for request in last for part in request.parts):
            if isinstance(part, ai.ToolReturnPart) and self._known.isdisjoint(_marks([part])):
                if blocks := messages.shown_result(part):
                    shown.append(Message("tool", blocks))
                if key := self.keys.find(part.tool_call_id, part.tool_name):
                    tools.add_remark(part, remark(self.turn, key, str(part.content)))
        return shown
