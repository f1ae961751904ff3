"""Wake-ups and tokens between the processes of one machine, over Unix sockets.

Each harness listens on a socket and connects to every other that it finds. The sockets are in a
directory of the user's own under /tmp: a store's path is often too long for a socket, readers
create nothing in a store, and a store stays plain files that any tool can copy.
"""

import asyncio
import contextlib
import hashlib
import os
import socket
import stat
import time
from typing import cast

from harness_replay import _tasks
from harness_replay._tasks import log
from harness_replay.backends.files import disk
from harness_replay.backends.files.threads import Threads
from harness_replay.errors import StoreError
from harness_replay.journal.backend import Listener
from harness_replay.limits import KIB, MIB

MAX_MESSAGE_BYTES = 256 * KIB
# Past the first, messages to a slow peer are dropped. Past the second, the peer is.
_BACKLOG_BYTES = 2 * MIB
_HOPELESS_BYTES = 8 * MIB
_GREETING_SECONDS = 0.25
_REJOIN_SECONDS = 2.0

# A frame is one of these bytes, a session id or peer name, maybe a tab and a message, a newline.
_HELLO, _READY, _LISTEN, _LEAVE, _MESSAGE = b"H", b"R", b"+", b"-", b"M"


class _Peer:
    """Another harness. Two may have dialled each other; then `links[0]` is the one we send on."""

    def __init__(self) -> None:
        self.links: list[asyncio.Transport] = []
        self.interests: set[bytes] = set()

    def send(self, frame: bytes, *, droppable: bool = False) -> None:
        link = self.links[0]
        backlog = link.get_write_buffer_size()
        if backlog > _HOPELESS_BYTES:
            link.abort()
        elif not link.is_closing() and not (droppable and backlog > _BACKLOG_BYTES):
            link.write(frame)


class _Link(asyncio.Protocol):
    def __init__(self, relay: "SocketRelay") -> None:
        self._relay = relay
        self._buffer = b""
        self._name = b""
        self._peer: _Peer | None = None
        self.greeted = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._relay._links.add(self._transport)
        if self._relay._closed:
            self._transport.abort()
        else:
            self._transport.write(_HELLO + self._relay._name.encode() + b"\n")

    def connection_lost(self, exc: Exception | None) -> None:
        self.greeted.set()
        self._relay._links.discard(self._transport)
        if self._peer is not None and self._relay._peers.get(self._name) is self._peer:
            for link in self._relay._peers.pop(self._name).links:
                link.abort()

    def data_received(self, data: bytes) -> None:
        *frames, self._buffer = (self._buffer + data).split(b"\n")
        if len(self._buffer) > 2 * MAX_MESSAGE_BYTES:
            self._buffer = b""
            self._transport.abort()
        for frame in frames:
            self._receive(frame[:1], frame[1:])

    def _receive(self, verb: bytes, rest: bytes) -> None:
        listeners = self._relay._listeners
        if self._peer is None:
            if verb == _HELLO:
                self._meet(rest)
        elif verb == _MESSAGE:
            session, _, message = rest.partition(b"\t")
            if listener := listeners.get(session):
                listener(message)
        elif verb == _LISTEN:
            self._peer.interests.add(rest)
        elif verb == _LEAVE:
            self._peer.interests.discard(rest)
        elif verb == _READY:
            self.greeted.set()
            for session in self._peer.interests & listeners.keys():
                listeners[session](None)

    def _meet(self, name: bytes) -> None:
        self._name = name
        self._peer = self._relay._peers.setdefault(name, _Peer())
        self._peer.links.append(self._transport)
        if len(self._peer.links) == 1:
            interests = (_LISTEN + session + b"\n" for session in self._relay._listeners)
            self._peer.send(b"".join(interests) + _READY + b"\n")


class SocketRelay:
    max_message_bytes = MAX_MESSAGE_BYTES

    def __init__(self, threads: Threads, store_root: str) -> None:
        self._threads = threads
        self._directory = f"/tmp/harness-replay-{os.geteuid()}"
        self._prefix = hashlib.sha256(os.fsencode(store_root)).hexdigest()[:24] + "."
        self._name = self._prefix + os.urandom(8).hex()
        self._listeners: dict[bytes, Listener] = {}
        self._peers: dict[bytes, _Peer] = {}
        self._links: set[asyncio.Transport] = set()
        self._server: asyncio.Server | None = None
        self._joining: asyncio.Task[None] | None = None
        self._joined_at: float | None = None
        self._warned = False
        self._closed = False

    async def start(self) -> None:
        due = self._joined_at is None or time.monotonic() - self._joined_at > _REJOIN_SECONDS
        if due and not self._closed and (self._joining is None or self._joining.done()):
            self._joining = _tasks.background(self._join())
        if self._joined_at is None and self._joining is not None:
            await _tasks.result_of(self._joining)

    def listen(self, session_id: str, listener: Listener | None) -> None:
        session = session_id.encode()
        if listener is None:
            self._listeners.pop(session, None)
        else:
            self._listeners[session] = listener
        for peer in self._peers.values():
            peer.send((_LEAVE if listener is None else _LISTEN) + session + b"\n")

    def has_audience(self, session_id: str) -> bool:
        if not self._peers:
            return False
        session = session_id.encode()
        return any(session in peer.interests for peer in self._peers.values())

    def send(self, session_id: str, message: bytes) -> None:
        session = session_id.encode()
        for peer in self._peers.values():
            if session in peer.interests:
                peer.send(b"%b%b\t%b\n" % (_MESSAGE, session, message), droppable=True)

    async def aclose(self) -> None:
        self._closed = True
        if self._joining is None:
            return
        await _tasks.result_of(self._joining)
        if self._server is not None:
            self._server.close()
        for link in list(self._links):
            link.abort()
        with contextlib.suppress(OSError):
            await self._threads.run(disk.remove, f"{self._directory}/{self._name}")

    async def _join(self) -> None:
        """Also run again now and then, in case something has cleaned /tmp or cut a link."""
        try:
            listening, names = await self._threads.run(self._bind_and_list)
            if listening is not None:
                if self._server is not None:
                    self._server.close()
                loop = asyncio.get_running_loop()
                self._server = await loop.create_unix_server(lambda: _Link(self), sock=listening)
            await asyncio.gather(*(self._dial(n) for n in names if n.encode() not in self._peers))
        except (OSError, StoreError) as error:
            if not self._warned:
                self._warned = True
                log.warning("no relay, so other processes get events late and no tokens: %s", error)
        self._joined_at = time.monotonic()

    def _bind_and_list(self) -> tuple[socket.socket | None, list[str]]:
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._directory, 0o700)
        status = os.lstat(self._directory)
        private = status.st_uid == os.geteuid() and not status.st_mode & 0o077
        if not (private and stat.S_ISDIR(status.st_mode)):
            raise PermissionError(f"{self._directory} is not a private directory of this user")
        path, listening = f"{self._directory}/{self._name}", None
        if not os.path.exists(path):
            listening = socket.socket(socket.AF_UNIX)
            try:
                # Under another name until it listens: a peer removes a socket that refuses it.
                listening.bind(temporary := f"{self._directory}/.{self._name}")
                listening.listen()
                os.replace(temporary, path)
            except OSError:
                listening.close()
                raise
        names = os.listdir(self._directory)
        return listening, [n for n in names if n.startswith(self._prefix) and n != self._name]

    async def _dial(self, name: str) -> None:
        path = f"{self._directory}/{name}"
        try:
            async with asyncio.timeout(_GREETING_SECONDS):
                loop = asyncio.get_running_loop()
                _, link = await loop.create_unix_connection(lambda: _Link(self), path)
                await link.greeted.wait()
        except ConnectionRefusedError:
            await self._threads.run(disk.remove, path)  # Its process is dead.
        except OSError:
            pass  # Gone or busy. It dials us, or we try again.
