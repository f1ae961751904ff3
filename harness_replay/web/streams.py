"""A session's resumable event stream, and the streams that one process has open."""

import asyncio
import time
import weakref
from collections.abc import Mapping
from typing import Generic, TypeVar

from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from harness_replay._ids import Id, check_type, checked_seq, id_text
from harness_replay.adapter.stream import EventStream
from harness_replay.errors import StoreClosedError
from harness_replay.events.types import TokenDelta
from harness_replay.harness import Harness, watches_of
from harness_replay.web import inputs
from harness_replay.web.connection import (
    STREAM_HEADERS,
    Connection,
    Farewell,
    Produce,
    Recheck,
    Write,
)
from harness_replay.web.frames import Frames, named_frame, retry_frame
from harness_replay.web.limits import WebLimits
from harness_replay.web.problems import (
    RETRY_SECONDS,
    Problem,
    Refusal,
    problem_of,
    shutting_down,
)

K = TypeVar("K")
V = TypeVar("V")

# After a token, the next ones gather for this long. Sends cost more than anything else.
TOKEN_PAUSE_SECONDS = 0.02

_EXPECTED_SECONDS = 10.0
_MAX_EXPECTED = 10_000


class _Expected(Generic[K, V]):
    """What is known of requests that are about to come, where the request alone does not tell."""

    def __init__(self) -> None:
        self._due: dict[K, tuple[float, V]] = {}

    def expect(self, key: K, value: V) -> None:
        if len(self._due) >= _MAX_EXPECTED:
            del self._due[next(iter(self._due))]
        self._due[key] = time.monotonic(), value

    def peek(self, key: K) -> V | None:
        told_at, value = self._due.get(key, (0.0, None))
        return value if time.monotonic() - told_at < _EXPECTED_SECONDS else None

    def take(self, key: K) -> V | None:
        value = self.peek(key)
        self._due.pop(key, None)
        return value


def _request_key(request: Request, session_id: str, last_seq_sent: int | None = None) -> int:
    """Names this request or, with the last seq that it was sent, its reconnect."""
    headers, host = request.headers, request.client and request.client.host
    who = [headers.get(name) for name in ("user-agent", "cookie", "authorization")]
    position = headers.get("last-event-id") if last_seq_sent is None else str(last_seq_sent)
    return hash((host, *who, session_id, request.scope["query_string"], position))


class Streams:
    """What the open streams of one app share."""

    def __init__(self) -> None:
        self.frames = Frames()
        # Clients that were told of lasting trouble. Only a refusal stops an EventSource for good.
        self.refusals: _Expected[int, Problem] = _Expected()
        # By chat, the turn that a page of messages showed unfinished. Its reader resumes next.
        self.unfinished: _Expected[str, str] = _Expected()
        self._open: set[Connection] = set()
        self._closed = False

    def check_room(self, limits: WebLimits) -> None:
        if self._closed:
            raise shutting_down()
        if len(self._open) >= limits.open_streams:
            message = f"this worker has its limit of {limits.open_streams} streams open; try again"
            raise Refusal(503, "TooManyStreams", message)

    async def run(
        self,
        connection: Connection,
        headers: list[tuple[bytes, bytes]],
        produce: Produce,
        farewell: Farewell,
    ) -> None:
        self._open.add(connection)
        if self._closed:
            connection.stop()
        try:
            await connection.run(headers, produce, farewell)
        finally:
            self._open.discard(connection)
            if not self._open:
                self.frames.clear()

    def close(self) -> None:
        self._closed = True
        for connection in self._open:
            connection.stop()


_streams_by_harness: weakref.WeakKeyDictionary[Harness, Streams] = weakref.WeakKeyDictionary()


def _trouble_frames(problem: Problem) -> bytes:
    # Not "error": EventSource would hand that to `onerror`.
    name = "unavailable" if problem.passing else "failure"
    return retry_frame(RETRY_SECONDS) + named_frame(name, problem.fields())


def stream_refusal(problem: Problem, headers: Mapping[str, str] = STREAM_HEADERS) -> Response:
    if problem.passing:  # Any other status than 200 would stop an EventSource for good.
        return Response(_trouble_frames(problem), headers=headers)
    return problem.response()


class EventStreamResponse(Response):
    """A session's public events as Server-Sent Events: history, the text so far, then live.

    It starts after `Last-Event-ID`, or else after `after`, or else after the query's `after`.
    The route that returns it checks the permission. `await recheck()` does so again every
    `WebLimits.access_seconds`, and before the first event of a session that did not exist yet. It
    ends the stream by raising an `HTTPException`.
    """

    def __init__(
        self,
        harness: Harness,
        session_id: Id,
        *,
        after: int | None = None,
        limits: WebLimits | None = None,
        headers: Mapping[str, str] | None = None,
        background: BackgroundTask | None = None,
        recheck: Recheck | None = None,
    ) -> None:
        if not isinstance(harness, Harness):
            raise TypeError(f"pass an open Harness, not {type(harness).__name__}")
        check_type(limits, WebLimits, "limits")
        self.status_code = 200
        self.background = background
        self.init_headers({**STREAM_HEADERS, **{k.lower(): v for k, v in (headers or {}).items()}})
        self._harness = harness
        self._session_id = id_text(session_id, "a session id")
        self._after = None if after is None else checked_seq(after, "after")
        self._limits = limits or WebLimits()
        self._recheck = recheck
        self._streams = _streams_by_harness.setdefault(harness, Streams())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, streams = Request(scope), self._streams
        try:
            inputs.valid_id(self._session_id, "a session id")
            after = self._position(request)
            streams.check_room(self._limits)
            problem = streams.refusals.take(_request_key(request, self._session_id))
        except Refusal as refusal:
            problem = problem_of(refusal)
        if scope["method"] == "HEAD" and problem is None:
            await Response(headers=self.headers)(scope, receive, send)
        elif problem is None:
            await streams.run(
                Connection(receive, send, self._limits, self._recheck),
                self.raw_headers,
                lambda write: self._produce(request, after, write),
                _trouble_frames,
            )
        else:
            await stream_refusal(problem, self.headers)(scope, receive, send)
        if self.background is not None:
            await self.background()

    def _position(self, request: Request) -> int:
        if last_event_id := request.headers.get("last-event-id"):
            return inputs.number(last_event_id, "Last-Event-ID")
        if self._after is not None:
            return self._after
        return inputs.seq_in_query(request, "after") or 0

    async def _produce(self, request: Request, after: int, write: Write) -> None:
        session_id, encode, position = self._session_id, self._streams.frames.encode, after
        try:
            recheck = await self._check_for_new_session(after)
            await write(retry_frame(RETRY_SECONDS))
            async with self._harness.watch(session_id, after) as stream:
                if after:
                    await write(self._gates_frame(stream))
                while batch := await stream.next_batch():
                    if recheck is not None:
                        await recheck()
                        recheck = None
                    await write(encode(session_id, batch))
                    event, seq = batch[-1]
                    position = seq or max(position, *(seq or 0 for _, seq in batch))
                    more_soon = type(event) is TokenDelta
                    del batch, event  # An idle stream keeps nothing.
                    if more_soon:
                        await asyncio.sleep(TOKEN_PAUSE_SECONDS)
            raise StoreClosedError("the session's stream was closed")
        except OSError:
            raise
        except Exception as error:
            problem = problem_of(error)
        if not problem.passing:
            key = _request_key(request, session_id, None if position == after else position)
            self._streams.refusals.expect(key, problem)
        await write(_trouble_frames(problem))

    async def _check_for_new_session(self, after: int) -> Recheck | None:
        """Leave to read an unused id is no leave to read the session that someone makes of it."""
        if self._recheck is None or after or await self._harness.store.tip(self._session_id):
            return None
        return self._recheck

    def _gates_frame(self, stream: EventStream) -> bytes:
        """A gate may have opened before the position, where the stream will not show it."""
        # `Harness.open_gates` would read the journal for every reconnect.
        if not (gates := watches_of(self._harness).open_gates(stream)):
            return b""
        return named_frame("gates", {"seq": None, "type": "gates", "body": {"gates": gates}})


def response_among(
    streams: Streams, harness: Harness, session_id: str, limits: WebLimits, recheck: Recheck
) -> EventStreamResponse:
    """One of an app's own streams: closing the app ends those, and no others."""
    response = EventStreamResponse(harness, session_id, limits=limits, recheck=recheck)
    response._streams = streams  # noqa: SLF001
    return response
