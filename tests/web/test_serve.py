"""`harness-replay serve`, and the example server."""

import stat
import subprocess
import sys

import psutil

from tests.support.events import Note, collect
from tests.web.support import (
    ROOT,
    answer,
    eventually,
    listening,
    open_gate,
    path,
    problem,
    start,
    until_type,
)


async def with_a_gate(connect, target):
    async with await connect(target) as harness, harness.session("chat") as session:
        await session.publish(Note(text="of a type that the command does not know"))
        return await session.open_gate("k", "Go?")


async def test_sigterm_ends_it_within_five_seconds_with_a_stream_open(
    viewer, connect, shared_target
):
    await with_a_gate(connect, shared_target)
    server = await viewer(shared_target)
    async with listening(server.client, token=server.token) as stream:
        assert (await anext(stream)).type == "test.note"
        assert await server.terminate(seconds=5) == 0
        assert (await collect(stream))[-1].name == "unavailable"
    assert server.log.read_text() == f"{server.link}\n"


async def test_it_wants_its_token_its_host_and_its_origin(viewer, connect, tmp_path):
    gate = await with_a_gate(connect, tmp_path / "s")
    server = await viewer(tmp_path / "s", "--origin", "https://tunnel.example")
    client = server.client
    sockets = psutil.Process(server.pid).net_connections("tcp")
    assert {found.laddr.ip for found in sockets} == {"127.0.0.1"}
    for url in ("/", "/?token=é", f"/sessions?token={server.token[:-1]}", path("chat", "events")):
        assert problem(await client.get(url)) == (403, "Forbidden")
    for method, url in (("GET", "/nowhere"), ("GET", path("\0", "info")), ("POST", "/chat")):
        assert problem(await client.request(method, url)) == (403, "Forbidden")
    page = await client.get(server.link)
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert "set-cookie" not in page.headers
    for host in ("other.example", f"127.0.0.1.other.example:{server.port}", "["):
        assert problem(await client.get(server.link, headers={"host": host})) == (
            403,
            "ForbiddenHost",
        )
    assert (await client.get(server.link, headers={"host": "tunnel.example"})).status_code == 200

    client.headers.update(
        {"authorization": f"Bearer {server.token}", "origin": "http://localhost:1"}
    )
    assert problem(await answer(client, gate.id)) == (403, "ForbiddenOrigin")
    client.headers["origin"] = server.url
    assert (await answer(client, gate.id)).json()["by"] == "viewer"
    (secret,) = tmp_path.rglob("viewer-secret")
    assert stat.S_IMODE(secret.stat().st_mode) == 0o600

    other = await viewer(tmp_path / "s", "--read-only")
    assert other.token != server.token
    other.client.headers["authorization"] = f"Bearer {other.token}"
    assert problem(await answer(other.client, gate.id)) == (403, "ReadOnlyError")
    command = [sys.executable, "-m", "harness_replay", "serve", tmp_path / "s", "--token", "t"]
    taken = subprocess.run([*command, "--port", str(server.port)], capture_output=True, text=True)
    assert (taken.returncode, taken.stderr.count("\n")) == (1, 1) and "--port" in taken.stderr


def test_the_command_line_loads_without_the_extra_and_serve_names_it(tmp_path):
    script = (
        "import sys; sys.modules['starlette'] = sys.modules['uvicorn'] = None\n"
        "from harness_replay.cli import main; main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "serve", tmp_path], capture_output=True, text=True
    )
    assert done.returncode == 1 and done.stderr.startswith("error: this needs the 'web' extra")


async def test_the_example_refunds_once_on_two_workers(launch, shared_target):
    example = [ROOT / "examples" / "chat_server.py", "--store", shared_target, "--port"]
    server = await launch(lambda port: [*example, port], "/api")
    await eventually(lambda: server.log.read_text().count("startup complete") == 2)
    client = server.client
    for status in (202, 200):
        assert (await start(client, "Refund order 7")).status_code == status
    client.headers["origin"] = f"http://127.0.0.1:{server.port}"
    assert (await answer(client, await open_gate(client))).status_code == 200
    await until_type(client, "TurnDone")
    _, reply = (await client.get("/chat/chat/messages")).json()
    assert reply["parts"][-1]["text"].startswith("Done: $40")
    assert "<title>" in (await client.get("/")).text
    await server.terminate()
    assert server.log.read_text().count("refunded $40 for order 7") == 1
