"""A TCP proxy on loopback that breaks connections at chosen moments."""

import asyncio
import contextlib
import enum
from urllib.parse import urlsplit

# Ends the bytes with which a client runs a statement.
SYNC = b"S\x00\x00\x00\x04"


class Cut(enum.Enum):
    REQUEST = "the server never gets the statement"
    ANSWER = "the server runs the statement, and the client never hears"
    DELAYED = "the client is cut off, and the server gets the statement at `deliver_delayed`"


class _Link:
    def __init__(self, client, server):
        self.client = client
        self.server = server
        self.silent = False
        self.answered = asyncio.Event()


class Proxy:
    """`decide` gets the bytes of each statement that is run, and gives a Cut or None."""

    def __init__(self, url):
        self._target = urlsplit(url)
        self._links = set()
        self._tasks = set()
        self._deliver = asyncio.Event()
        self._delayed = []
        self._port = 0
        self.decide = lambda data: None
        self.silent = False
        self.cuts = 0
        self.accepted = 0

    async def __aenter__(self):
        await self.accept()
        self.url = self._target.geturl().replace(f":{self._target.port}/", f":{self._port}/")
        return self

    async def __aexit__(self, *exc_info):
        self.refuse()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def accept(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", self._port)
        self._port = self._server.sockets[0].getsockname()[1]

    def refuse(self):
        """Act like a server that is down, until `accept`."""
        self._server.close()
        self._deliver.set()
        self.cut_all()

    def point_at(self, url, cut=True):
        """Move the address to another server, as a failover does."""
        self._target = urlsplit(url)
        if cut:
            self.cut_all()

    def cut_all(self):
        for link in self._links:
            link.client.transport.abort()
            link.server.transport.abort()

    def silence_open_connections(self):
        for link in self._links:
            link.silent = True

    def cut_once(self, marker, how, then=lambda: None):
        def decide(data):
            if marker not in data:
                return None
            self.decide = lambda data: None
            asyncio.get_running_loop().call_soon(then)
            return how

        self.decide = decide

    async def deliver_delayed(self):
        """Returns when the server has answered the statements that were held back."""
        self._deliver.set()
        for link in self._delayed:
            await link.answered.wait()

    async def _serve(self, from_client, client):
        self._tasks.add(asyncio.current_task())
        self.accepted += 1
        with contextlib.closing(client), contextlib.suppress(OSError):
            from_server, server = await asyncio.open_connection("127.0.0.1", self._target.port)
            link = _Link(client, server)
            self._links.add(link)
            answers = asyncio.create_task(self._answers(link, from_server))
            try:
                await self._requests(link, from_client)
            finally:
                server.close()
                await answers
                self._links.discard(link)

    async def _requests(self, link, reader):
        while data := await reader.read(1 << 20):
            if link.silent or self.silent:
                continue
            cut = self.decide(data) if data.endswith(SYNC) else None
            if cut is None:
                link.server.write(data)
                continue
            self.cuts += 1
            link.silent = True
            if cut is Cut.DELAYED:
                self._delayed.append(link)
                link.client.transport.abort()
                await self._deliver.wait()
            if cut is not Cut.REQUEST:
                link.server.write(data)
                await link.answered.wait()
            return

    async def _answers(self, link, reader):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                if link.silent:
                    link.answered.set()
                elif not link.client.is_closing():
                    link.client.write(data)
        link.answered.set()
        link.client.close()
