"""One reply, sent as it happens, to its end or to its next question."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from harness_replay.errors import StoreClosedError
from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.journal.encoding import to_json
from harness_replay.web.connection import STREAM_HEADERS, Connection, Write
from harness_replay.web.conversation.exchanges import Exchange, is_applications
from harness_replay.web.conversation.reading import Chat
from harness_replay.web.frames import merge_tokens
from harness_replay.web.problems import Problem, problem_of
from harness_replay.web.streams import TOKEN_PAUSE_SECONDS

# A turn that waits in `ask` writes nothing to say so. This much quiet after a gate ends the reply.
_QUIET_SECONDS = 0.25


class Encoder(Protocol):
    """One protocol's view of one reply. Each method gives what is to be sent."""

    @property
    def headers(self) -> Mapping[str, str]: ...

    def opening(self, exchange: Exchange) -> bytes: ...

    def update(self, exchange: Exchange, passing: Sequence[Event]) -> bytes:
        """`passing` are the application's ephemeral events since the last update."""

    def ending(self, exchange: Exchange, problem: Problem | None) -> bytes: ...

    def farewell(self, problem: Problem) -> bytes:
        """Ends the stream between any two frames."""


def frame(value: object) -> bytes:
    return b"data: %b\n\n" % to_json(value)


def problem_in(exchange: Exchange) -> Problem | None:
    """Clients take a stream that merely ends for a success."""
    match exchange.end:
        case ev.TurnFailed(error=error):
            return Problem(500, "TurnFailed", f"the turn failed: {error}")
        case ev.TurnInterrupted(reason="cancelled" | "crashed"):
            return Problem(500, "TurnInterrupted", "the server stopped during the turn")
    return None


class ReplyResponse(Response):
    """`exchange` is of the chat's latest fold."""

    def __init__(self, chat: Chat, exchange: Exchange, encoder: Encoder) -> None:
        self.status_code = 200
        self.init_headers({**STREAM_HEADERS, **encoder.headers})
        self._chat = chat
        self._exchange = exchange
        self._encoder = encoder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        chat, service = self._chat, self._chat.service
        recheck = partial(service.access.require, chat.request, chat.session_id, "read")
        connection = Connection(receive, send, service.limits, recheck)
        await service.streams.run(
            connection, self.raw_headers, self._produce, self._encoder.farewell
        )

    async def _produce(self, write: Write) -> None:
        exchange, encoder = self._exchange, self._encoder
        await write(encoder.opening(exchange))
        try:
            # A draft belongs before a question that was asked while it streamed, and comes later.
            if not exchange.reply.open_questions:
                await write(encoder.update(exchange, ()))
            if self._goes_on():
                await self._follow(write)
            await write(encoder.update(exchange, ()))
            problem = problem_in(exchange)
        except OSError:
            raise
        except Exception as error:
            problem = problem_of(error)
        await write(encoder.ending(exchange, problem))

    def _goes_on(self) -> bool:
        exchange = self._exchange
        rests = exchange.reply.open_questions and exchange.node.turn.status == "paused"
        return exchange.is_open and not rests

    async def _follow(self, write: Write) -> None:
        chat, exchange, clock = self._chat, self._exchange, asyncio.get_running_loop().time
        conversation, waiting = chat.conversation, exchange.reply.open_questions
        async with chat.service.harness.watch(chat.session_id, conversation.last_seq) as stream:
            active_at = clock()
            while self._goes_on():
                try:
                    async with asyncio.timeout_at(active_at + _QUIET_SECONDS if waiting else None):
                        batch = await stream.next_batch()
                except TimeoutError:
                    return
                if not batch:
                    raise StoreClosedError("the session's stream was closed")
                passing = []
                for delivery in merge_tokens(batch):
                    conversation.apply(delivery)
                    if conversation.exchange_of(delivery.event.turn_id) is exchange:
                        active_at = clock()
                        if delivery.seq is None and is_applications(delivery.event):
                            passing.append(delivery.event)
                await write(self._encoder.update(exchange, passing))
                if type(batch[-1].event) is ev.TokenDelta:
                    await asyncio.sleep(TOKEN_PAUSE_SECONDS)
