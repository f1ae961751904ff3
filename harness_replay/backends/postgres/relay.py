"""Wake-ups and tokens over LISTEN/NOTIFY, on one connection that does nothing else.

A commit that notifies takes a lock that is global to the server, and holds it while it waits for
the disk. So appends never notify: the relay's own statements do, and they change no row. Each
still uses up a transaction id, so the relay keeps track of whether anybody listens. Each session
has a channel, so the server sends a harness only what it listens to.
"""

import asyncio
import contextlib
import hashlib
import itertools
import os
import time
import zlib
from collections.abc import Iterator
from typing import Any

from harness_replay import _tasks
from harness_replay.backends.postgres.audience import ANSWER_SECONDS, Audience
from harness_replay.backends.postgres.database import (
    MAX_PAUSE_SECONDS,
    MIN_ATTEMPT_SECONDS,
    Database,
    DatabaseError,
)
from harness_replay.backends.postgres.pool import CLOSE_SECONDS
from harness_replay.backends.postgres.servers import within
from harness_replay.errors import StoreError
from harness_replay.journal.backend import Listener
from harness_replay.limits import MIB

# A payload must stay under 8,000 bytes, and begins with the line "SENDER SERIAL MARK".
MAX_MESSAGE_BYTES = 7900
# The mark says whether listeners should answer. A release that never answers writes no mark.
_QUESTION, _NO_QUESTION = "?", "."
MAX_QUEUED_BYTES = 4 * MIB
# Messages gather for this long after each statement, which bounds the rate of notifying commits.
GATHER_SECONDS = 0.005
HEARTBEAT_SECONDS = 5.0
# After an error that will not pass by itself, such as a wrong listen_url.
REFUSED_PAUSE_SECONDS = 10.0

_NOTIFY = "SELECT count(pg_notify(c, p)) FROM unnest($1::text[], $2::text[]) AS n(c, p)"
# A harness that cannot listen hears no answers. But every listening connection shares one advisory
# lock, so it can at least tell that the store has no listener at all.
_JOIN_LISTENERS = "SELECT pg_advisory_lock_shared($1, $2)"
_NOTIFY_IF_HEARD = f"{_NOTIFY} WHERE (SELECT NOT pg_try_advisory_xact_lock($3, $4))"
_LISTENERS_LOCK_CLASS = 0x68726C79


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

    def __init__(self, database: Database) -> None:
        self._database = database
        self._listeners_lock = (_LISTENERS_LOCK_CLASS, zlib.crc32(database.schema.encode()) >> 1)
        self._sender = os.urandom(8).hex()
        # The server drops a payload that repeats another of the same transaction.
        self._serials = itertools.count()
        self._listeners: dict[str, Listener] = {}
        self._changed_channels: set[str] = set()
        self._audiences: dict[str, Audience] = {}
        # By channel. An empty list stands for a notification that only says we are listening.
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
            self._audiences.pop(channel, None)
        else:
            self._listeners[channel] = listener
            self._audiences.setdefault(channel, Audience())
        if self._connected:
            self._changed_channels.add(channel)
            self._work.set()

    def has_audience(self, session_id: str) -> bool:
        audience = self._audiences.get(self._channel(session_id))
        return audience is None or not self._connected or audience.wants_message(time.monotonic())

    def send(self, session_id: str, message: bytes) -> None:
        size = len(message)
        if size <= MAX_MESSAGE_BYTES and self._queued_bytes + size <= MAX_QUEUED_BYTES:
            self._queue.setdefault(self._channel(session_id), []).append(message)
            self._queued_bytes += size
            self._work.set()

    async def aclose(self) -> None:
        """Sends what is queued first, so that others hear of the last commit without polling."""
        self._closed = True
        self._work.set()
        self._tried.set()
        if self._task is not None and (self._connected or not self._database.can_listen):
            await asyncio.wait((self._task,), timeout=CLOSE_SECONDS)
        await _tasks.stop(self._task)

    def _channel(self, session_id: str) -> str:
        name = f"{self._database.schema}:{session_id}".encode()
        return f"harness_replay_{hashlib.sha256(name).hexdigest()[:32]}"

    def _launch(self) -> asyncio.Task[None]:
        self._task = _tasks.background(
            self._run() if self._database.can_listen else self._only_send()
        )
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
            await self._wait_for_work(HEARTBEAT_SECONDS)
            if self._queue:
                with contextlib.suppress(StoreError):
                    args = (*self._take(list(self._queue)), *self._listeners_lock)
                    await self._database.attempt(_NOTIFY_IF_HEARD, *args)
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
                self._take(list(self._queue))  # It would be stale by the time it arrived.
                passing = error.transient and not self._database.reads_a_standby
                await asyncio.sleep(MAX_PAUSE_SECONDS if passing else REFUSED_PAUSE_SECONDS)

    async def _serve(self) -> None:
        connection = await self._database.connect_to_listen()
        seconds = self._database.attempt_seconds
        try:
            connection.add_termination_listener(lambda _: self._work.set())
            joining = connection.execute(_JOIN_LISTENERS, *self._listeners_lock)
            await within(seconds, connection, joining)
            self._connected = True
            self._changed_channels = set(self._listeners)
            self._audiences = {channel: Audience() for channel in self._listeners}
            self._tried.set()
            while self._queue or not self._closed:
                # Listening comes first, so that the answer to a message is heard.
                joined = await self._update_channels(connection, seconds)
                if due := self._due_channels(joined):
                    await within(seconds, connection, connection.fetch(_NOTIFY, *self._take(due)))
                    for channel in joined:
                        self._deliver(channel, None)
                    await asyncio.sleep(GATHER_SECONDS)
                elif not await self._wait_for_work(
                    ANSWER_SECONDS if self._queue else HEARTBEAT_SECONDS
                ):
                    await within(seconds, connection, connection.execute("SELECT"))
                if connection.is_closed():
                    raise ConnectionResetError("the connection was closed")
        except Exception as error:
            if connection.is_closed() and not isinstance(error, OSError):
                raise ConnectionResetError("the connection was closed") from None
            raise
        finally:
            connection.terminate()

    async def _wait_for_work(self, seconds: float) -> bool:
        try:
            async with asyncio.timeout(seconds):
                await self._work.wait()
        except TimeoutError:
            return False
        self._work.clear()
        return True

    async def _update_channels(self, connection: Any, seconds: float) -> set[str]:
        """Gives the channels that are now listened to, and queues word of that for each."""
        joined = set()
        while self._changed_channels and not self._closed:
            channel = self._changed_channels.pop()
            if channel in self._listeners:
                await within(seconds, connection, connection.add_listener(channel, self._receive))
                self._queue.setdefault(channel, [])
                joined.add(channel)
            else:
                leaving = connection.remove_listener(channel, self._receive)
                await within(seconds, connection, leaving)
        return joined

    def _due_channels(self, joined: set[str]) -> list[str]:
        now = time.monotonic()
        return [
            channel
            for channel in self._queue
            if self._closed
            or channel in joined
            or (audience := self._audiences.get(channel)) is None
            or not audience.awaits_first_answer(now)
        ]

    def _take(self, due: list[str]) -> tuple[list[str], list[str]]:
        """Empty some channels' queues into the arguments of `_NOTIFY`."""
        channels, payloads, now = [], [], time.monotonic()
        for channel in due:
            messages, audience = self._queue.pop(channel), self._audiences.get(channel)
            self._queued_bytes -= sum(map(len, messages))
            for pack in _packed(messages):
                mark = _QUESTION if audience and audience.take_question(now) else _NO_QUESTION
                header = f"{self._sender} {next(self._serials)} {mark}"
                channels.append(channel)
                payloads.append(f"{header}\n{pack.decode(errors='replace')}" if pack else header)
        return channels, payloads

    def _receive(self, connection: object, pid: int, channel: str, payload: str) -> None:
        audience = self._audiences.get(channel)
        if audience is None or payload.startswith(self._sender):
            return
        header, *messages = payload.encode().split(b"\n")
        mark = header.decode()[-1:]
        if mark == _QUESTION:
            self._queue.setdefault(channel, [])
        if audience.heard(answers_questions=mark in (_QUESTION, _NO_QUESTION)):
            self._deliver(channel, None)  # So that the writer sends the text so far.
        if channel in self._queue:
            self._work.set()
        for message in messages:
            self._deliver(channel, message)

    def _deliver(self, channel: str, message: bytes | None) -> None:
        if listener := self._listeners.get(channel):
            try:
                listener(message)
            except Exception:
                _tasks.log.exception("a relay listener failed")
