"""Servers on loopback, and a client that reads frames as a browser does."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import httpx

ROOT = Path(__file__).parents[2]
PATIENCE_SECONDS = 90


def path(session_id, route):
    return f"/sessions/{quote(session_id, safe='')}/{route}"


def client_for(url, **options):
    options["verify"] = False  # No test server has TLS, and certificates are slow to load.
    return httpx.AsyncClient(base_url=url, timeout=PATIENCE_SECONDS, trust_env=False, **options)


async def eventually(probe):
    """The first true value of a function, plain or async."""
    async with asyncio.timeout(PATIENCE_SECONDS):
        while True:
            value = probe()
            if value := (await value if asyncio.iscoroutine(value) else value):
                return value
            await asyncio.sleep(0.02)


class Frame(NamedTuple):
    id: str | None
    name: str | None
    data: dict

    @property
    def type(self):
        return self.name or self.data["type"]


async def frames_in(response):
    """Frames that carry data. As in a browser, a carriage return ends a line too."""
    unfinished, fields = b"", {}
    async for chunk in response.aiter_bytes():
        *lines, unfinished = (unfinished + chunk).replace(b"\r", b"\n").split(b"\n")
        for line in lines:
            name, _, value = line.decode().partition(": ")
            fields[name] = value
            if not line:
                if "data" in fields:
                    yield Frame(fields.get("id"), fields.get("event"), json.loads(fields["data"]))
                fields = {}


@contextlib.asynccontextmanager
async def listening(client, session_id="chat", *, last_id=None, **query):
    headers = {} if last_id is None else {"last-event-id": str(last_id)}
    url = path(session_id, "events")
    async with client.stream("GET", url, params=query, headers=headers) as response:
        assert response.status_code == 200
        async with contextlib.aclosing(frames_in(response)) as frames:
            yield frames


async def through(frames, kind):
    seen = [await anext(frames)]
    while seen[-1].type != kind:
        seen.append(await anext(frames))
    return seen


async def until_type(client, kind, session_id="chat", **query):
    async with listening(client, session_id, **query) as frames:
        return await through(frames, kind)


async def start(client, prompt, session_id="chat", turn_id="t1", **more):
    body = {"turn_id": turn_id, "prompt": prompt, **more}
    return await client.post(path(session_id, "turns"), json=body)


async def answer(client, gate_id, action="approve", session_id="chat", **more):
    body = {"gate_id": gate_id, "action": action, **more}
    return await client.post(path(session_id, "answer"), json=body)


async def open_gate(client, session_id="chat"):
    return (await until_type(client, "GateOpened", session_id))[-1].data["body"]["gate"]["id"]


def problem(response):
    """The status and name of an error, which must have the one shape."""
    assert response.headers["content-type"] == "application/json"
    assert list(response.json()) == ["error", "seq", "message"]
    return response.status_code, response.json()["error"]


class Process:
    """A server that can be killed and started again on its port."""

    def __init__(self, arguments, port, log, prefix="", env=None):
        self.url = f"http://127.0.0.1:{port}{prefix}"
        self.port = port
        self.log = log
        self._command = [sys.executable, *map(str, arguments)]
        self._env = {**os.environ, **(env or {})}
        self._process = None

    @property
    def pid(self):
        return self._process.pid

    async def start(self):
        with open(self.log, "ab") as log:
            self._process = subprocess.Popen(
                self._command,
                stdout=log,
                stderr=log,
                cwd=ROOT,
                env=self._env,
                start_new_session=True,
            )
        await eventually(self._listens)
        return self

    def _listens(self):
        assert self._process.poll() is None, self.log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    async def terminate(self, seconds=PATIENCE_SECONDS):
        self._process.terminate()
        return await asyncio.to_thread(self._process.wait, seconds)

    def kill(self):
        """With its workers: they are in the group that was made for it."""
        if self._process is not None and self._process.poll() is None:
            os.killpg(self.pid, 9)
            self._process.wait()


def damage(store, text):
    """Spoil the record of a directory store that holds this text."""
    (journal,) = [p for p in Path(store).rglob("*.jsonl") if text.encode() in p.read_bytes()]
    journal.write_bytes(journal.read_bytes().replace(text.encode(), b"#" * len(text)))
