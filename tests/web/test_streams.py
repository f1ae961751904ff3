"""Server-Sent Events."""

import asyncio
import errno
import socket

import msgspec
import psutil
import pytest
from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.gzip import GZipMiddleware

import harness_replay as hr
from harness_replay.web import EventStreamResponse, WebLimits, create_app, frames
from tests.support.events import Note, Ping, collect, take
from tests.support.postgres import PostgresServer
from tests.web.agents import FIRST_HALF, SENTENCE
from tests.web.server import anyone
from tests.web.support import (
    answer,
    damage,
    eventually,
    listening,
    open_gate,
    path,
    problem,
    start,
    through,
    until_type,
)


def folded(seen):
    """The transcript that a client builds from these frames."""
    transcript = hr.Transcript()
    for frame in seen:
        if frame.name is None:
            event = msgspec.convert(frame.data["body"], getattr(hr, frame.type))
            transcript.apply(hr.Delivery(event, frame.data["seq"]))
    return transcript.turns, transcript.open_gates


async def test_cutting_after_each_frame_gives_the_same_transcript(worker, agent):
    one, two = await asyncio.gather(worker(), worker())
    await start(one.client, "refund")
    await answer(two.client, await open_gate(two.client))
    await until_type(one.client, "TurnDone")
    await start(one.client, "slow", turn_id="t2")
    whole = await until_type(one.client, "TokenDelta")
    assert folded(whole)[0][-1].draft == FIRST_HALF

    for cut in range(1, len(whole) + 1):
        async with listening(one.client) as stream:
            before = await take(stream, cut)
        last_id = [frame.id for frame in before if frame.id][-1]
        after = await until_type(two.client, "TokenDelta", last_id=last_id, after=0)
        assert [f.id for f in before + after if f.id] == [f.id for f in whole if f.id]
        turns, gates = folded(before + after)
        assert (turns, gates) == folded(whole) and turns[-1].draft == FIRST_HALF


async def test_cutting_after_every_frame_of_a_live_turn_loses_and_doubles_nothing(worker, agent):
    workers = await asyncio.gather(worker(), worker())
    await start(workers[0].client, "slow")
    seen, last_id, draft = [], 0, ""
    while not seen or seen[-1].type != "TurnDone":
        async with listening(workers[len(seen) % 2].client, last_id=last_id) as stream:
            seen.append(frame := await anext(stream))
        last_id = frame.id or last_id
        if frame.type == "TokenDelta":
            draft = folded(seen)[0][-1].draft
            assert SENTENCE.startswith(draft)
            agent.release("finish" if draft == SENTENCE else "go")
    assert draft == SENTENCE
    assert [f for f in seen if f.id] == await until_type(workers[0].client, "TurnDone")


async def test_frames_have_an_id_only_when_durable_and_cannot_be_forged(serve, harness, session):
    client = await serve(harness)
    text = "a\rid: 99\r\n\nevent: failure\u2028"
    seq = await session.publish(Note(text=text))
    async with listening(client) as stream:
        stored = await anext(stream)
        await session.publish(hr.InternalNote(topic="private"))
        session.emit(Ping(text=text, visibility="internal"))
        session.emit(Ping(text=text))
        live = await anext(stream)
    assert (stored.id, stored.name, list(stored.data)) == (str(seq), None, ["seq", "type", "body"])
    assert (stored.data["seq"], stored.type, stored.data["body"]["text"]) == (
        seq,
        "test.note",
        text,
    )
    assert (live.id, live.data["seq"], live.data["body"]["visibility"]) == (None, None, "public")


async def test_a_position_past_an_open_gate_still_learns_of_it(serve, harness, session):
    gate = await session.open_gate("k", "Go?")
    async with listening(await serve(harness), after=session.last_seq) as stream:
        frame = await anext(stream)
    assert (frame.name, frame.id, frame.data["body"]["gates"][0]["id"]) == ("gates", None, gate.id)


@pytest.mark.parametrize("position", [{"after": 99}, {"last_id": 99}])
async def test_past_the_tip_is_a_typed_frame_and_then_a_refusal(serve, harness, session, position):
    client = await serve(harness)
    async with listening(client, **position) as stream:
        (frame,) = await collect(stream)
    assert (frame.name, frame.id, frame.data["error"]) == ("failure", None, "ReplayGapError")
    headers = {"last-event-id": "99"} if "last_id" in position else {}
    query = {} if headers else position
    again = await client.get(path("chat", "events"), params=query, headers=headers)
    assert problem(again) == (409, "ReplayGapError") and again.json() == frame.data


async def test_damage_follows_the_intact_events_and_never_looks_like_the_end(
    serve, connect, tmp_path
):
    async with await connect(tmp_path / "s") as writer, writer.session("chat") as session:
        seqs = [await session.publish(Note(text=text)) for text in ("a", "b", "spoilt", "c")]
    damage(tmp_path / "s", "spoilt")
    client = await serve(await connect(tmp_path / "s"))
    async with listening(client) as stream:
        *intact, failure = await collect(stream)
    assert [frame.data["seq"] for frame in intact] == seqs[:2]
    assert (failure.name, failure.data["error"]) == ("failure", "ReplayReadError")
    assert failure.data["seq"] == seqs[2] and str(tmp_path) not in failure.data["message"]
    again = await client.get(path("chat", "events"), headers={"last-event-id": intact[-1].id})
    assert problem(again) == (500, "ReplayReadError")

    page = (await client.get(path("chat", "history"), params={"after": 0})).json()
    assert ([event["seq"] for event in page["events"]], page["more"]) == (seqs[:2], True)
    for query in ({"after": seqs[1]}, {"before": seqs[3]}):
        response = await client.get(path("chat", "history"), params=query)
        assert problem(response) == (500, "ReplayReadError")


async def test_a_database_that_is_down_is_passing_trouble(serve, connect, postgres_server):
    with PostgresServer() as server:
        harness = await connect(server.url(), outage_seconds=0.2)
        client = await serve(harness, agent=None)
        server.kill()
        for _ in range(2):
            async with listening(client) as stream:
                (frame,) = await collect(stream)
            assert frame.name == "unavailable" and str(server.port) not in frame.data["message"]
        assert (await client.get(path("chat", "history"))).status_code == 503


@pytest.mark.parametrize(
    ("kind", "code", "name", "status"),
    [
        (hr.BlobUnavailableError, errno.EMFILE, "unavailable", 503),
        (hr.ReplayReadError, errno.EMFILE, "unavailable", 503),
        (hr.BlobUnavailableError, errno.ENOENT, "failure", 500),
        (hr.ReplayReadError, errno.EIO, "failure", 500),
    ],
)
async def test_the_cause_of_a_failed_read_says_whether_to_come_back(
    serve, memory, monkeypatch, kind, code, name, status
):
    async def failing(*arguments, **options):
        raise kind("cannot read", seq=1) from OSError(code, "no")

    client = await serve(memory, agent=None)
    monkeypatch.setattr(type(memory._journals.reader), "snapshot", failing)
    async with listening(client) as stream:
        (frame,) = await collect(stream)
    assert (frame.name, frame.data["error"]) == (name, kind.__name__)
    assert problem(await client.get(path("chat", "history"))) == (status, kind.__name__)


@pytest.mark.parametrize("trouble", [hr.StoreError("down"), HTTPException(503), HTTPException(429)])
async def test_passing_trouble_in_authorize_does_not_stop_an_event_source(serve, memory, trouble):
    async def troubled(request, session_id, action):
        raise trouble

    async with memory.session("chat") as session:
        await session.publish(Note())
    async with listening(await serve(memory, authorize=troubled)) as stream:
        assert [frame.name for frame in await collect(stream)] == ["unavailable"]


async def test_a_stream_that_the_server_cancels_at_shutdown_says_so(worker):
    server = await worker()
    message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "slow"}]}
    post = server.client.stream("POST", "/chat", json={"id": "chat", "message": message})
    async with post as reply, listening(server.client) as stream:
        await through(stream, "TokenDelta")
        await server.terminate()
        last = (await collect(stream))[-1]
        *_, error, done = (await reply.aread()).decode().strip().split("\n\n")
    assert (last.name, last.data["error"]) == ("unavailable", "ShuttingDown")
    assert '"type":"error"' in error and "ShuttingDown" in error and done == "data: [DONE]"


async def test_too_many_streams_and_a_shutdown_ask_the_client_to_come_back(host, memory):
    app = create_app(memory, authorize=anyone, limits=WebLimits(open_streams=1))
    client = await host(app)
    async with listening(client) as first:
        over = await client.get(path("chat", "events"))
        assert over.status_code == 200
        assert over.text.startswith("retry: 1000\n\nevent: unavailable\n")
        assert "TooManyStreams" in over.text
        await app.aclose()
        (last,) = await collect(first)
    assert (last.name, last.data["error"]) == ("unavailable", "ShuttingDown")


async def test_heartbeats_and_headers_get_through_gzip_in_a_route_of_ones_own(host, memory):
    app = FastAPI()
    app.add_middleware(GZipMiddleware, minimum_size=1)

    @app.get("/mine")
    async def mine():
        return EventStreamResponse(memory, "chat", limits=WebLimits(heartbeat_seconds=0.01))

    async with memory.session("chat") as session:
        first, second = [await session.publish(Note()) for _ in range(2)]
    client = await host(app)
    async with client.stream("GET", "/mine", headers={"last-event-id": str(first)}) as response:
        lines = response.aiter_lines()
        seen = []
        while seen.count(":") < 3 or not any(line.startswith("id") for line in seen):
            seen.append(await anext(lines))
    assert [line for line in seen if line.startswith("id")] == [f"id: {second}"]
    assert response.headers["x-accel-buffering"] == "no"
    assert response.headers["content-type"].startswith("text/event-stream")


async def test_tokens_are_merged_and_each_event_is_encoded_once(serve, memory, monkeypatch):
    encoded, encode = [], frames.event_json
    monkeypatch.setattr(frames, "event_json", lambda e, seq: encoded.append(seq) or encode(e, seq))
    client = await serve(memory)
    session = await memory.session("chat")
    async with session.turn("hi") as turn, listening(client) as one, listening(client) as two:
        await anext(one), await anext(two)
        for _ in range(100):
            turn.delta("ab")
        await turn.step()
        for stream in (one, two):
            token, _ = await through(stream, "StepDone")
            assert token.data["body"]["text"] == "ab" * 100
    durable = [seq for seq in encoded if seq]
    assert len(durable) == len(set(durable)) >= 2


def stalled_client(port):
    stalled = socket.socket()
    stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    stalled.connect(("127.0.0.1", port))
    stalled.sendall(b"GET /api/sessions/chat/events HTTP/1.1\r\nHost: localhost\r\n\r\n")
    return stalled


async def stream_tasks(server):
    names = (await server.client.get(f"http://127.0.0.1:{server.port}/tasks")).json()
    # The sweep for ready turns and the database's pool come and go by themselves.
    ours = ("Connection.", "EventStream", "Feed.", "Host.", "Router.", "RequestResponseCycle")
    return [name for name in names if name.startswith(ours)]


async def test_a_client_that_stops_reading_holds_bounded_memory_and_slows_no_one(
    worker, connect, shared_target
):
    server = await worker(send_seconds=600)
    session = await (await connect(shared_target)).session("chat")
    memory, payload = psutil.Process(server.pid).memory_info, "x" * 2**18

    async def relay_mebibytes(stream, count):
        for _ in range(count):
            seq = await session.publish(*(Note(text=payload) for _ in range(4)))
            assert (await take(stream, 4))[-1].id == str(seq)

    with stalled_client(server.port):
        async with listening(server.client) as stream:
            await relay_mebibytes(stream, 24)  # Fills every buffer on the way.
            full = memory().rss
            await relay_mebibytes(stream, 64)
            assert memory().rss - full < 24 * 2**20


async def test_a_stalled_client_is_dropped_and_a_disconnect_leaves_no_task(
    worker, connect, shared_target
):
    server = await worker(send_seconds=0.5)
    idle = await stream_tasks(server)

    async def as_before():
        return await stream_tasks(server) == idle

    async with listening(server.client), listening(server.client, "other"):
        assert len(await stream_tasks(server)) >= len(idle) + 6
    await eventually(as_before)

    async with (await connect(shared_target)).session("chat") as session:
        await session.publish(*(Note(text="x" * 2**18) for _ in range(48)))
    with stalled_client(server.port) as stalled:
        assert await asyncio.to_thread(stalled.recv, 12) == b"HTTP/1.1 200"
        await eventually(as_before)
    assert "Traceback" not in server.log.read_text()
