"""One reply, sent as it happens."""

import asyncio

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from harness_replay.errors import StoreClosedError
from harness_replay.events import types as ev
from harness_replay.events.base import Delivery
from harness_replay.journal.encoding import to_json
from harness_replay.web.chat.family import retracted_ids
from harness_replay.web.chat.posted import UIMessage, reply_id
from harness_replay.web.chat.reply import Chunk, Reply
from harness_replay.web.connection import STREAM_HEADERS, Connection, Write
from harness_replay.web.frames import merge_tokens
from harness_replay.web.problems import Problem, problem_of, shutting_down
from harness_replay.web.runs import Started
from harness_replay.web.service import Service
from harness_replay.web.streams import TOKEN_PAUSE_SECONDS

# A turn that waits in `ask` writes nothing to say so. This much quiet after a gate ends the reply.
_QUIET_SECONDS = 0.25
_EVENTS_PER_WRITE = 256
_DONE = b"data: [DONE]\n\n"
# The client's parser throws at these keys, anywhere in a chunk.
_FATAL_KEYS = (b'"__proto__":', b'"prototype":')


def _frame(chunk: Chunk) -> bytes:
    data = to_json(chunk)
    if any(key in data for key in _FATAL_KEYS):
        values = chunk.keys() & {"input", "output", "data"}
        data = to_json(chunk | {key: to_json(chunk[key]).decode() for key in values})
    return b"data: %b\n\n" % data


def _failure(problem: Problem) -> bytes:
    # A stream that merely ends counts as a success.
    return _frame({"type": "error", "errorText": to_json(problem.fields()).decode()}) + _DONE


def _ending(reply: Reply) -> bytes:
    match reply.end:
        case ev.TurnFailed():
            return _failure(Problem(500, "TurnFailed", f"the turn failed: {reply.end.error}"))
        case ev.TurnInterrupted(reason="cancelled" | "crashed"):
            return _failure(Problem(500, "TurnInterrupted", "the server stopped during the turn"))
        case ev.TurnInterrupted():
            return _frame({"type": "abort", "reason": reply.end.reason}) + _DONE
    reason = "tool-calls" if reply.end is None else "stop"
    return _frame({"type": "finish", "finishReason": reason}) + _DONE


class ReplyResponse(Response):
    """From the turn's start, less what `known` holds, to its end or its next approval."""

    def __init__(
        self, service: Service, session_id: str, started: Started, known: UIMessage | None = None
    ) -> None:
        self.status_code = 200
        self.init_headers({**STREAM_HEADERS, "x-vercel-ai-ui-message-stream": "v1"})
        self._service = service
        self._session_id = session_id
        self._started = started
        self._reply = Reply(started.event.turn_id, started.event.loop_id, known)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._service.streams.run(
            Connection(receive, send, self._service.limits),
            self.raw_headers,
            self._produce,
            _failure(problem_of(shutting_down())),
        )

    async def _produce(self, write: Write) -> None:
        reply, message_id = self._reply, reply_id(self._started.event.turn_id or "")
        await write(_frame({"type": "start", "messageId": message_id}))
        try:
            position = await self._replay(write)
            if reply.end is None:
                await self._follow(position, write)
            ending = _ending(reply)
        except OSError:
            raise
        except Exception as error:
            ending = _failure(problem_of(error))
        reply.close()
        await write(self._chunks_for([]) + ending)

    def _chunks_for(self, deliveries: list[Delivery]) -> bytes:
        for delivery in deliveries:
            self._reply.apply(delivery)
        return b"".join(map(_frame, self._reply.take()))

    async def _replay(self, write: Write) -> int:
        """Cold, and whole before any is sent, so that a retracted step is never shown."""
        stored, position, turn_id = [], self._started.seq - 1, self._started.event.turn_id
        async with self._service.harness.history(self._session_id, position) as cursor:
            async for delivery in cursor:
                stored.append(delivery)
                event, position = delivery.event, delivery.seq or position
                if isinstance(event, ev.TURN_ENDS) and event.turn_id == turn_id:
                    break
        retracted = retracted_ids(stored)
        stored = [delivery for delivery in stored if delivery.event.event_id not in retracted]
        for start in range(0, len(stored), _EVENTS_PER_WRITE):
            await write(self._chunks_for(stored[start : start + _EVENTS_PER_WRITE]))
            await asyncio.sleep(0)
        return position

    async def _follow(self, position: int, write: Write) -> None:
        reply, clock = self._reply, asyncio.get_running_loop().time
        async with self._service.harness.watch(self._session_id, position) as stream:
            active_at = clock()
            while reply.end is None and not (reply.waiting and reply.paused):
                quiet_at = active_at + _QUIET_SECONDS if reply.waiting else None
                try:
                    async with asyncio.timeout_at(quiet_at):
                        batch = await stream.next_batch()
                except TimeoutError:
                    return
                if not batch:
                    raise StoreClosedError("the session's stream was closed")
                # A list, as every delivery must be applied.
                ours = [reply.apply(delivery) for delivery in merge_tokens(batch)]
                await write(self._chunks_for([]))
                if type(batch[-1].event) is ev.TokenDelta:
                    await asyncio.sleep(TOKEN_PAUSE_SECONDS)
                if any(ours):
                    active_at = clock()
