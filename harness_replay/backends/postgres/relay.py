"""Wake-ups and tokens over LISTEN/NOTIFY, on one connection that does nothing else.

A commit that notifies takes a lock that is global to the server, and holds it while it waits for
the disk. So appends never notify: the relay's own statements do, and they write nothing. Each
session has a channel, so the server sends a harness only what it listens to.
"""

import asyncio
import contextlib
import hashlib
import itertools
import os
from collections.abc import Iterator
from typing import Any

from harness_replay import _tasks
from harness_replay.backends.postgres.database import (
    CLOSE_SECONDS,
    MAX_PAUSE_SECONDS,
    MIN_ATTEMPT_SECONDS,
    Database,
    DatabaseError,
    within,
)
from harness_replay.errors import StoreError
from harness_replay.journal.backend import Listener
from harness_replay.limits import MIB

# A payload must stay under 8,000 bytes, and begins with a line that names its sender.
MAX_MESSAGE_BYTES = 7900
MAX_QUEUED_BYTES = 4 * MIB
# Messages gather for this long after each statement, which bounds the rate of notifying commits.
GATHER_SECONDS = 0.005
HEARTBEAT_SECONDS = 5.0
# After an error that will not pass by itself, such as a wrong listen_url.
REFUSED_PAUSE_SECONDS = 10.0

_NOTIFY = "SELECT count(pg_notify(c, p)) FROM unnest($1::text[], $2::text[]) AS n(c, p)"


def _packed(messages: list[bytes]) -> Iterator[bytes]:
    pack: list[bytes] = []
    size = 0
    for message in messages:
        if size + len(message) > MAX_MESSAGE_BYTES:
            yield b"\n".join(pack)
            pack, size = [], 0
        pack.append(message)
        size += len(message) + 1
    yield b"\n".join(pack)


class PostgresRelay:
    max_message_bytes = MAX_MESSAGE_BYTES

    def __init__(self, database: Database, listen_url: str | None) -> None:
        self._database = database
        self._listen_url = listen_url
        self._sender = os.urandom(8).hex()
        # The server drops a payload that repeats another of the same transaction.
        self._serials = itertools.count()
        self._listeners: dict[str, Listener] = {}
        self._changed_channels: set[str] = set()
        self._queue: dict[str, list[bytes]] = {}
        self._queued_bytes = 0
        self._work = asyncio.Event()
        self._tried = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._connected = False
        self._closed = False

    async def start(self) -> None:
        if self._task is None and not self._closed:
            self._launch()
        if not self._tried.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(MIN_ATTEMPT_SECONDS):
                    await self._tried.wait()
            self._tried.set()

    def listen(self, session_id: str, listener: Listener | None) -> None:
        channel = self._channel(session_id)
        if listener is None:
            self._listeners.pop(channel, None)
        else:
            self._listeners[channel] = listener
        if self._connected:
            self._changed_channels.add(channel)
            self._work.set()

    def has_audience(self, session_id: str) -> bool:
        return True

    def send(self, session_id: str, message: bytes) -> None:
        size = len(message)
        if size <= MAX_MESSAGE_BYTES and self._queued_bytes + size <= MAX_QUEUED_BYTES:
            self._queue.setdefault(session_id, []).append(message)
            self._queued_bytes += size
            self._work.set()

    async def aclose(self) -> None:
        """Sends what is queued first, so that others hear of the last commit without polling."""
        self._closed = True
        self._work.set()
        self._tried.set()
        if self._task is not None and (self._connected or not self._can_listen):
            await asyncio.wait((self._task,), timeout=CLOSE_SECONDS)
        await _tasks.stop(self._task)

    @property
    def _can_listen(self) -> bool:
        """A LISTEN through a transaction pooler would stay behind on a shared connection."""
        return self._listen_url is not None or not self._database.behind_pooler

    def _channel(self, session_id: str) -> str:
        name = f"{self._database.schema}:{session_id}".encode()
        return f"harness_replay_{hashlib.sha256(name).hexdigest()[:32]}"

    def _launch(self) -> asyncio.Task[None]:
        self._task = _tasks.background(self._run() if self._can_listen else self._only_send())
        self._task.add_done_callback(self._ended)
        return self._task

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._task, self._connected = None, False
        if task.cancelled() and not self._closed:
            task.get_loop().call_later(MAX_PAUSE_SECONDS, self._resume_for, asyncio.all_tasks())

    def _resume_for(self, tasks: set[asyncio.Task[Any]]) -> None:
        """After a shutdown, serve the tasks that are slow to end, and end with the last of them.

        Nobody will cancel the new task for us, and the loop must not close while it is pending.
        """
        left = {task for task in tasks if not task.done()}
        if not left or self._task is not None or self._closed:
            return
        serving = self._launch()

        def leave(task: asyncio.Task[Any]) -> None:
            left.remove(task)
            if not left:
                serving.cancel()

        for task in left:
            task.add_done_callback(leave)

    async def _only_send(self) -> None:
        _tasks.log.warning(
            "PostgreSQL is behind a pooler: without listen_url, this harness polls for the "
            "events of other processes and gets none of their tokens"
        )
        self._tried.set()
        while self._queue or not self._closed:
            await self._wait_for_work()
            if self._queue:
                with contextlib.suppress(StoreError):
                    await self._database.attempt(_NOTIFY, *self._take_queue())
                await asyncio.sleep(GATHER_SECONDS)

    async def _run(self) -> None:
        warn = True
        while not self._closed:
            try:
                await self._database.guarded(self._serve())
            except DatabaseError as error:
                if warn or self._connected:
                    _tasks.log.warning("cannot listen to %s; polling until that works", error)
                warn = self._connected = False
                self._tried.set()
                self._take_queue()  # It would be stale by the time it arrived.
                await asyncio.sleep(MAX_PAUSE_SECONDS if error.transient else REFUSED_PAUSE_SECONDS)

    async def _serve(self) -> None:
        connection = await self._database.connect(self._listen_url)
        seconds = self._database.attempt_seconds
        try:
            connection.add_termination_listener(lambda _: self._work.set())
            self._connected = True
            self._changed_channels = set(self._listeners)
            self._tried.set()
            while self._queue or not self._closed:
                # Listening comes first, so that the answer to a message is heard.
                while self._changed_channels and not self._closed:
                    channel = self._changed_channels.pop()
                    await within(seconds, connection, self._update(connection, channel))
                if self._queue:
                    await within(
                        seconds, connection, connection.fetch(_NOTIFY, *self._take_queue())
                    )
                    await asyncio.sleep(GATHER_SECONDS)
                elif not await self._wait_for_work():
                    await within(seconds, connection, connection.execute("SELECT"))
                if connection.is_closed():
                    raise ConnectionResetError("the connection was closed")
        except Exception as error:
            if connection.is_closed() and not isinstance(error, OSError):
                raise ConnectionResetError("the connection was closed") from None
            raise
        finally:
            connection.terminate()

    async def _wait_for_work(self) -> bool:
        try:
            async with asyncio.timeout(HEARTBEAT_SECONDS):
                await self._work.wait()
        except TimeoutError:
            return False
        self._work.clear()
        return True

    async def _update(self, connection: Any, channel: str) -> None:
        if channel in self._listeners:
            await connection.add_listener(channel, self._receive)
            self._deliver(channel, None)
        else:
            await connection.remove_listener(channel, self._receive)

    def _take_queue(self) -> tuple[list[str], list[str]]:
        queue, self._queue, self._queued_bytes = self._queue, {}, 0
        channels, payloads = [], []
        for session_id, messages in queue.items():
            channel = self._channel(session_id)
            for pack in _packed(messages):
                channels.append(channel)
                text = pack.decode(errors="replace")
                payloads.append(f"{self._sender} {next(self._serials)}\n{text}")
        return channels, payloads

    def _receive(self, connection: object, pid: int, channel: str, payload: str) -> None:
        if not payload.startswith(self._sender):
            for message in payload.encode().split(b"\n")[1:]:
                self._deliver(channel, message)

    def _deliver(self, channel: str, message: bytes | None) -> None:
        if listener := self._listeners.get(channel):
            try:
                listener(message)
            except Exception:
                _tasks.log.exception("a relay listener failed")
