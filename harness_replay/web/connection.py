"""One streaming response: heartbeats, a client that leaves, and one that stops reading."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any

from starlette.types import Message, Receive, Send

from harness_replay import _tasks
from harness_replay._tasks import log
from harness_replay.limits import KIB
from harness_replay.web.frames import HEARTBEAT
from harness_replay.web.limits import WebLimits
from harness_replay.web.problems import Problem, Refusal, problem_of, shutting_down

Write = Callable[[bytes], Awaitable[None]]
Produce = Callable[[Write], Coroutine[Any, Any, None]]
# Raises once the client may read no more.
Recheck = Callable[[], Awaitable[None]]
# The frames that tell a client why its stream ends early.
Farewell = Callable[[Problem], bytes]

STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-store, no-transform",
    "x-accel-buffering": "no",
    "x-content-type-options": "nosniff",
}

# The server copies whatever it is handed. In slices, a slow client holds little, and the send
# timeout measures progress and not size.
_SLICE_BYTES = 256 * KIB
_FAREWELL_SECONDS = 0.5


class Connection:
    """The producer only writes. The request's own task keeps time, so a write sets no timer."""

    def __init__(
        self, receive: Receive, send: Send, limits: WebLimits, recheck: Recheck | None = None
    ) -> None:
        self._receive = receive
        self._send = send
        self._limits = limits
        self._recheck = recheck
        self._recheck_at = time.monotonic() + limits.access_seconds if recheck else math.inf
        self._problem = problem_of(shutting_down())
        # Not a lock: fan-out pays for everything that a write touches, once for each client.
        self._writing = False
        self._heartbeat_sent = _tasks.Doorbell()
        self._progress_at = time.monotonic()
        self._stopped: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def stop(self) -> None:
        if not self._stopped.done():
            self._stopped.set_result(None)

    async def run(
        self, headers: Iterable[tuple[bytes, bytes]], produce: Produce, farewell: Farewell
    ) -> None:
        """Returns when its tasks have gone. `farewell` follows a `stop` or a cancellation."""
        await self._send({"type": "http.response.start", "status": 200, "headers": list(headers)})
        producer = _tasks.start(produce(self._write))
        listener = _tasks.start(self._until_disconnect())
        try:
            reading = await self._supervise(producer, listener)
            between_frames = not self._writing
        except OSError:  # How some servers report a disconnect.
            return
        except asyncio.CancelledError:
            # How uvicorn ends a stream at shutdown, before the lifespan hears of it. A proxy may
            # pass a dropped connection on as a clean end.
            if producer.cancel() and not self._writing:
                with contextlib.suppress(OSError):
                    await self._send_within(_FAREWELL_SECONDS, _last(farewell(self._problem)))
            raise
        finally:
            producer.cancel()
            listener.cancel()
            await asyncio.wait((producer, listener))
        if not reading or not listener.cancelled():
            return
        with contextlib.suppress(OSError):  # TimeoutError is one.
            if not producer.cancelled():
                producer.result()
                await self._send_within(self._limits.send_seconds, _last(b""))
            elif between_frames:
                await self._send_within(_FAREWELL_SECONDS, _last(farewell(self._problem)))

    async def _supervise(self, *tasks: asyncio.Future[None]) -> bool:
        """False if the client has stopped reading."""
        limits, endings = self._limits, (*tasks, self._stopped)
        while not any(ending.done() for ending in endings):
            quiet, writing = time.monotonic() - self._progress_at, self._writing
            left = (limits.send_seconds if writing else limits.heartbeat_seconds) - quiet
            if (until_recheck := self._recheck_at - time.monotonic()) <= 0:
                await self._stop_unless_allowed()
            elif left > 0:
                seconds = min(left, until_recheck, limits.heartbeat_seconds, limits.send_seconds)
                await asyncio.wait(endings, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            elif writing:
                log.info("dropping a stream whose client took nothing for %g s", quiet)
                return False
            else:
                async with asyncio.timeout(limits.send_seconds):
                    await self._write(HEARTBEAT)
                self._heartbeat_sent.ring()
        return True

    async def _stop_unless_allowed(self) -> None:
        assert self._recheck is not None
        seconds = self._limits.access_seconds
        try:
            async with asyncio.timeout(seconds):
                await self._recheck()
        except Exception as error:
            late = Refusal(503, "AccessUnknown", "access could not be checked in time; try again")
            self._problem = problem_of(late if isinstance(error, TimeoutError) else error)
            self.stop()
        self._recheck_at = time.monotonic() + seconds

    async def _write(self, data: bytes) -> None:
        while self._writing:
            await self._heartbeat_sent.wait()
        self._writing, start = True, 0
        while piece := data[start : start + _SLICE_BYTES]:
            self._progress_at, start = time.monotonic(), start + _SLICE_BYTES
            await self._send({"type": "http.response.body", "body": piece, "more_body": True})
        self._writing = False

    async def _send_within(self, seconds: float, message: Message) -> None:
        async with asyncio.timeout(seconds):
            await self._send(message)

    async def _until_disconnect(self) -> None:
        # After a disconnect `send` returns as if all were well.
        while (await self._receive())["type"] != "http.disconnect":
            pass


def _last(data: bytes) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": False}
