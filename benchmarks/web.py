"""Server-Sent Events to many clients from one uvicorn worker, against sse-starlette.

Each side is a server process of its own. It publishes when asked, and publishes again once every
client has the last frame, so that single events are never merged into bursts. Our side stores each
batch in a directory store first; the peers store nothing.
"""

import asyncio
import contextlib
import json
import os
import resource
import socket
import sys
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import msgspec
import psutil

import harness_replay as hr
from benchmarks.measure import ROOT, Bench, Row, check

OURS = "harness_replay"
USUAL = "sse-starlette"
BATCHED = "sse-starlette, batched bytes"
BURST = 20
TEXT = "A sentence of about the length that a short step has. " * 2


class Note(hr.Event, tag="bench.note", frozen=True, kw_only=True):
    text: str


@contextlib.asynccontextmanager
async def _our_app(directory: str) -> AsyncIterator[tuple[Any, Any]]:
    from harness_replay.web import create_app

    async def anyone(*_: object) -> bool:
        return True

    async with hr.connect(directory, events=[Note]) as harness, harness.session("s") as session:

        async def publish(count: int) -> None:
            await session.publish(*(Note(text=TEXT) for _ in range(count)))

        yield create_app(harness, authorize=anyone), publish


@contextlib.asynccontextmanager
async def _peer_app(batched: bool) -> AsyncIterator[tuple[Any, Any]]:
    """A queue for each client. The usual code too gets its JSON encoded once for all of them."""
    from sse_starlette import EventSourceResponse  # It patches uvicorn, so only here.
    from starlette.applications import Starlette
    from starlette.routing import Route

    queues: list[asyncio.Queue[Any]] = []
    seq = 1

    async def events(_: object) -> EventSourceResponse:
        queues.append(queue := asyncio.Queue[Any]())

        async def frames() -> AsyncIterator[Any]:
            while True:
                yield await queue.get()

        return EventSourceResponse(frames())

    async def publish(count: int) -> None:
        nonlocal seq
        items: list[Any] = []
        for _ in range(count):
            seq += 1
            note = Note(text=TEXT, session_id="s")
            data = msgspec.json.encode({"seq": seq, "type": note.type, "body": note})
            frame = b"id: %d\ndata: %b\n\n" % (seq, data)
            items.append(frame if batched else {"id": str(seq), "data": data.decode()})
        for item in [b"".join(items)] if batched else items:
            for queue in queues:
                queue.put_nowait(item)

    yield Starlette(routes=[Route("/sessions/s/events", events)]), publish


async def _serve(side: str, directory: str, descriptor: int) -> None:
    """Publishes as many events as each line of standard input says."""
    import uvicorn

    made = _our_app(directory) if side == OURS else _peer_app(batched=side == BATCHED)
    async with made as (app, publish):
        server = uvicorn.Server(uvicorn.Config(app, log_level="error", backlog=4096))
        serving = asyncio.create_task(server.serve([socket.socket(fileno=descriptor)]))
        orders = asyncio.StreamReader()
        protocol = partial(asyncio.StreamReaderProtocol, orders)
        await asyncio.get_running_loop().connect_read_pipe(protocol, sys.stdin)
        while line := await orders.readline():
            await publish(json.loads(line))
        serving.cancel()
        os._exit(0)  # A tidy end for 1,000 streams is not what is measured.


class _Client(asyncio.Protocol):
    """Keeps what it gets. Parsing it now would take the processor from the server."""

    def __init__(self, crowd: "_Crowd") -> None:
        self.crowd = crowd
        self.received = bytearray()
        self.searched = 0
        self.has_mark = False

    def data_received(self, data: bytes) -> None:
        self.received += data
        crowd = self.crowd
        if not self.has_mark and self.received.find(crowd.mark, self.searched) >= 0:
            self.has_mark, self.searched = True, len(self.received)
            crowd.missing -= 1
            if not crowd.missing:
                crowd.arrived.set()

    def seqs(self) -> list[int]:
        lines = self.received.split(b"\n")
        return [int(line[4:]) for line in lines if line.startswith(b"id: ")]


class _Crowd:
    def __init__(self) -> None:
        self.clients: list[_Client] = []
        self.arrived = asyncio.Event()
        self.mark, self.missing = b"", 0

    def expect(self, mark: bytes, clients: int) -> None:
        self.mark, self.missing = mark, clients
        self.arrived.clear()

    async def join(self, count: int, port: int, stack: contextlib.AsyncExitStack) -> None:
        self.expect(b"\r\n\r\n", count)
        loop = asyncio.get_running_loop()
        for _ in range(count):
            transport, client = await loop.create_connection(
                partial(_Client, self), "127.0.0.1", port
            )
            stack.callback(transport.abort)
            transport.write(b"GET /sessions/s/events HTTP/1.1\r\nHost: localhost\r\n\r\n")
            self.clients.append(client)
        await self.arrived.wait()


async def _measure(bench: Bench, side: str, clients: int, sends: int) -> dict[str, float]:
    async with asyncio.timeout(300), contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=4096))
        arguments = ("-m", "benchmarks.web", side, str(bench.scratch()), str(listener.fileno()))
        server = await asyncio.create_subprocess_exec(
            sys.executable,
            *arguments,
            stdin=asyncio.subprocess.PIPE,
            pass_fds=[listener.fileno()],
            cwd=ROOT,
        )
        orders = server.stdin
        assert orders is not None
        stack.push_async_callback(server.wait)
        stack.callback(orders.close)
        crowd, port, seq = _Crowd(), listener.getsockname()[1], 1

        async def frames_a_second(count: int, times: int) -> float:
            nonlocal seq
            began = time.perf_counter()
            for _ in range(times):
                seq += count
                crowd.expect(b'{"seq":%d,' % seq, clients)
                for client in crowd.clients:
                    client.has_mark = False
                orders.write(b"%d\n" % count)
                await crowd.arrived.wait()
            return clients * count * times / (time.perf_counter() - began)

        memory = psutil.Process(server.pid).memory_info
        await crowd.join(1, port, stack)
        before = memory().rss
        await crowd.join(clients - 1, port, stack)
        await frames_a_second(1, 2)
        figures = {
            "idle": (memory().rss - before) / (clients - 1) / 1024,
            "single": await frames_a_second(1, sends),
            "burst": await frames_a_second(BURST, max(sends // 8, 1) if side == USUAL else sends),
        }
        for client in crowd.clients:
            check(f"{side}: a client's frames", client.seqs(), list(range(2, seq + 1)))
        return figures


async def run(bench: Bench) -> AsyncIterator[Row]:
    clients, sends = bench.size((1000, 24), (40, 4))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, clients + 256), hard))
    samples = await bench.interleave(
        {side: partial(_measure, bench, side, clients, sends) for side in (OURS, USUAL, BATCHED)},
        at_most=3,
    )

    def of(side: str, figure: str) -> list[float]:
        return [sample[figure] for sample in samples[side]]

    for figure, what, times in (
        ("single", "single events", 2),
        ("burst", f"bursts of {BURST}", 10),
    ):
        label, ours = f"{clients:,} clients, {what}", of(OURS, figure)
        yield Row(label, "frames/s", ours, USUAL, of(USUAL, figure), times=times)
        yield Row(label, "frames/s", ours, BATCHED, of(BATCHED, figure))
    yield Row("An idle connection", "KiB", of(OURS, "idle"), USUAL, of(USUAL, "idle"), under=64)


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1], sys.argv[2], int(sys.argv[3])))
