"""The chat routes, over plain HTTP."""

import asyncio
import base64
import json
import random

import pytest
from starlette.exceptions import HTTPException

import harness_replay as hr
from harness_replay import operations
from harness_replay.web import inputs
from tests.web.agents import FIRST_HALF, SENTENCE, calling
from tests.web.support import answer, frames_in, open_gate, problem, start, until_type
from tests.web.test_ai_sdk import chunks_of, posting

PAGE = b"<script>alert(1)</script>" * 20


@pytest.fixture
async def client(serve, memory):
    return await serve(memory)


async def messages(client, query=""):
    return (await client.get(f"/chat/chat/messages{query}")).json()


def with_file(post, data, media_type="image/jpeg", **more):
    url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    file = {"type": "file", "mediaType": media_type, "url": url, **more}
    post["messages"][0]["parts"].insert(0, file)
    return post


def text_in(chunks):
    return "".join(chunk.get("delta", "") for chunk in chunks)


def run_input(*messages, **more):
    return {"threadId": "chat", "runId": "r", "messages": messages, **more}


async def test_large_photos_come_back_by_address_and_can_be_sent_again(serve, harness):
    client, photos = await serve(harness), [random.randbytes(3_600_000) for _ in range(4)]
    posts = [with_file(posting("echo", f"m{n}"), photo) for n, photo in enumerate(photos)]
    for post in posts:
        await client.post("/chat", json=post)
    loaded = await messages(client)
    assert len(loaded) == 8 and len(json.dumps(loaded)) < 10_000
    assert [(await client.get(m["parts"][0]["url"])).content for m in loaded[::2]] == photos
    again = {"id": "chat", "messages": loaded[:-1], "trigger": "regenerate-message"}
    await client.post("/chat", json=again)
    assert (await harness.transcript("chat")).messages()[-2].blocks[0].data == photos[-1]
    whole = await client.post(
        "/chat", json={"id": "chat", "messages": [p["messages"][0] for p in posts]}
    )
    assert whole.status_code == 413 and "only the last message" in whole.json()["message"]


@pytest.mark.parametrize(
    ("claimed", "served", "disposition"),
    [
        ("image/png", "image/png", "inline"),
        ("text/html", "application/octet-stream", "attachment"),
        ("image/svg+xml", "image/svg+xml", "attachment"),
        ("image/png\r\nset-cookie: a=b", "application/octet-stream", "attachment"),
    ],
)
async def test_a_file_cannot_run_as_a_page(client, claimed, served, disposition):
    await client.post(
        "/chat", json=with_file(posting("echo"), PAGE, claimed, filename='a"\r\n.html')
    )
    response = await client.get((await messages(client))[0]["parts"][0]["url"])
    assert (response.content, response.headers["content-type"]) == (PAGE, served)
    assert (
        response.headers["content-disposition"]
        == f"{disposition}; filename*=UTF-8''a%22%0D%0A.html"
    )
    assert "sandbox" in response.headers["content-security-policy"]
    assert response.headers["x-content-type-options"] == "nosniff"


async def test_media_need_the_right_to_read_and_a_public_place(serve, memory, client):
    picture = hr.Message("assistant", [hr.MediaBlock("image/png", data=PAGE)])
    link = hr.Message("assistant", [hr.MediaBlock("text/html", url="java\nscript:alert(1)")])
    async with memory.session("chat") as session:
        hidden = await session.publish(hr.StepDone(messages=[picture], visibility="internal"))
        await session.publish(hr.StepDone(messages=[picture, link]))
    url, unsafe = (part["url"] for part in (await messages(client))[0]["parts"][1:])
    assert unsafe == ""
    part = await client.get(url, headers={"range": "bytes=1-6"})
    assert (part.status_code, part.content) == (206, b"script")
    for place in (f"{hidden}.0.0", f"{hidden + 1}.0.9", "999.0.0"):
        assert problem(await client.get(f"/chat/chat/media?at={place}")) == (404, "MediaNotFound")
    assert problem(await client.get("/chat/chat/media?at=x")) == (400, "BadRequest")

    async def nobody(request, session_id, action):
        return False

    assert problem(await (await serve(memory, authorize=nobody)).get(url)) == (403, "Forbidden")


async def test_a_messages_metadata_and_data_come_back_and_reach_no_model(client, memory):
    post = posting("echo")
    post["messages"][0]["metadata"] = {"at": 1}
    post["messages"][0]["parts"].insert(0, {"type": "data-page", "id": "p", "data": [1]})
    await client.post("/chat", json=post)
    assert (await messages(client))[0] == post["messages"][0]
    async with memory.session("chat") as session, session.turn("More") as turn:
        assert (await turn.history())[0] == hr.Message.user("echo")


async def test_calls_that_are_stored_outside_a_turn_show(client, memory):
    steps = [
        hr.Message.user("Look."),
        calling("", hr.ToolCallBlock("c", "look", {"at": 1})),
        hr.Message.tool_result("c", "Seen."),
    ]
    async with memory.session("chat") as session:
        for message in steps * 2:
            await session.publish(hr.StepDone(messages=[message]))
    loaded = await messages(client)
    assert [message["role"] for message in loaded] == ["user", "assistant"] * 2
    assert [(p["type"], p["output"]) for p in loaded[3]["parts"][1:]] == [("tool-look", "Seen.")]
    assert await messages(client, "?limit=2") == loaded[2:]


async def test_a_reply_that_ends_between_loading_and_resuming_arrives_whole(client, agent):
    await start(client, "slow")
    await until_type(client, "TokenDelta")
    assert (await messages(client))[-1]["metadata"]["turn"]["status"] == "running"
    agent.release()
    agent.release("finish")
    await until_type(client, "TurnDone")
    assert text_in(chunks_of(await client.get("/chat/chat/stream"))) == "One moment." + SENTENCE


async def test_a_turn_whose_last_event_is_a_retraction_can_be_resumed(client, memory):
    async with memory.session("chat") as session, session.turn("Hello") as turn:
        wrong = hr.StepDone(messages=[calling("Wrong.")])
        await turn.publish(wrong, hr.MessagesRetracted(event_ids=[wrong.event_id]))
        assert (await client.head("/chat/chat/stream")).status_code == 200


async def test_a_stopped_reply_is_marked(client, memory):
    await start(client, "slow")
    await until_type(client, "TokenDelta")
    await memory.interrupt("chat")
    reply = (await messages(client))[-1]
    assert reply["parts"][-1]["text"] == FIRST_HALF
    assert reply["metadata"]["turn"]["status"] == "interrupted"


async def test_a_post_without_a_revision_drops_no_turn_that_it_may_not_have_shown(client):
    await client.post("/chat", json=posting("echo"))
    await start(client, "refund", turn_id="m2")
    await answer(client, await open_gate(client))
    await client.get("/chat/chat/stream")
    before = await messages(client)
    for stale in ({"trigger": "regenerate-message"}, {"messageId": "m1"}):
        response = await client.post("/chat", json=posting("echo", **stale))
        assert problem(response) == (409, "ChatChanged")
    assert await messages(client) == before
    revision = before[-1]["metadata"]["turn"]["revision"]
    await client.post("/chat", json=posting("echo again", messageId="m1", revision=revision))
    for gone in (posting("refund", "m2"), posting("echo")):
        response = await client.post("/chat", json=gone | {"trigger": "regenerate-message"})
        assert problem(response) == (409, "ChatChanged")
    assert len(await messages(client)) == 2


@pytest.mark.parametrize("prompt", ["refund", "pause"])
async def test_an_edit_is_not_refused_for_what_it_interrupts(serve, memory, prompt):
    client = await serve(memory, when_busy="queue")
    await client.post("/chat", json=posting(prompt))
    await start(client, "echo", turn_id="queued")
    revision = (await messages(client))[-1]["metadata"]["turn"]["revision"]
    edited = await client.post("/chat", json=posting("echo", messageId="m1", revision=revision))
    assert edited.status_code == 200
    assert [m["id"] for m in await messages(client)] == ["m1", "m1#v2:reply"]


async def test_a_page_that_stayed_open_cannot_regenerate_a_redacted_text(client, memory):
    await client.post("/chat", json=posting("echo sk-live-1234 now"))
    await operations.redact_session(memory, "chat", "sk-live-1234")
    for text, status in [("echo sk-live-1234 now", 409), ("echo [redacted] now", 200)]:
        again = posting(text, trigger="regenerate-message", revision=10**6)
        assert (await client.post("/chat", json=again)).status_code == status
    assert "sk-live" not in json.dumps(await messages(client))


async def test_queued_prompts_show_last_and_their_streams_wait(serve, memory, agent):
    client = await serve(memory, when_busy="queue", resume_seconds=0.05)
    await start(client, "slow")
    waiting = []
    for name in ("m1", "m2"):
        post = with_file(posting("echo", name), PAGE)
        waiting.append(asyncio.create_task(client.post("/chat", json=post)))
        while len(loaded := await messages(client)) < 2 + 2 * len(waiting):
            await asyncio.sleep(0.01)
    assert [m["metadata"]["turn"]["status"] for m in loaded[1::2]] == [
        "running",
        "queued",
        "queued",
    ]
    assert (await client.get(loaded[2]["parts"][0]["url"])).content == PAGE
    paged = await client.get("/chat/chat/messages?limit=2")
    assert (
        paged.json() + await messages(client, paged.links["prev"]["url"])
        == loaded[4:] + loaded[2:4]
    )
    await memory.interrupt("chat", "m2")
    assert chunks_of(await waiting[1])[-1]["type"] == "abort"
    agent.release()
    agent.release("finish")
    assert text_in(chunks_of(await waiting[0])) == "echo (4)"
    ids = [message["id"] for message in (await messages(client))[::2]]
    assert ids == ["t1", "m2", "m1"]
    again = await client.post("/chat", json=posting("echo", "m2", messageId="m2"))
    assert text_in(chunks_of(again)) == "echo (4)"
    assert [message["id"] for message in (await messages(client))[::2]] == ["t1", "m2"]


async def test_the_last_messages_need_no_earlier_turn(serve, connect, tmp_path):
    harness = await connect(tmp_path / "store")
    async with harness.session("chat") as session:
        async with session.turn("Far back") as turn:
            await turn.step("x" * 600_000)
        for number in range(4):
            async with session.turn(f"q{number}") as turn:
                await turn.step(f"a{number}")
    (blob,) = (path for path in tmp_path.rglob("*") if path.stat().st_size > 500_000)
    blob.unlink()
    client = await serve(harness)
    assert len(await messages(client, "?limit=4")) == 4
    assert (await client.get("/chat/chat/messages")).status_code == 500


@pytest.mark.parametrize("route", ["/sessions/chat/events", "/chat/chat/stream", "/ag-ui"])
@pytest.mark.parametrize("how", ["Forbidden", "Unauthorized", "AccessUnknown"])
async def test_a_stream_ends_once_its_reader_has_lost_access(serve, memory, route, how):
    allowed = True

    async def authorize(request, session_id, action):
        if not allowed and how == "Unauthorized":
            raise HTTPException(401)
        if not allowed and how == "AccessUnknown":
            await asyncio.Event().wait()
        return allowed

    client = await serve(memory, authorize=authorize, access_seconds=0.05)
    await start(client, "slow")
    method, body = ("POST", run_input()) if route == "/ag-ui" else ("GET", None)
    async with client.stream(method, route, json=body) as response:
        lines = response.aiter_lines()
        while FIRST_HALF not in await anext(lines):
            pass
        allowed = False
        assert how in "".join([line async for line in lines])


async def test_an_ag_ui_snapshot_ends_at_a_page_but_holds_the_turn_that_it_follows(serve, memory):
    client = await serve(memory, page_bytes=25_000, when_busy="queue")

    async def prompts_shown():
        async with client.stream("POST", "/ag-ui", json=run_input()) as response:
            async for frame in frames_in(response):
                if frame.data["type"] == "MESSAGES_SNAPSHOT":
                    break
        return [m["id"] for m in frame.data["messages"] if m["role"] == "user"]

    async with memory.session("chat") as session:
        for name in "abc":
            async with session.turn("x" * 10_000, turn_id=name):
                pass
    assert await prompts_shown() == ["b", "c"]
    await start(client, "slow", turn_id="running")
    await start(client, "echo " + "x" * 30_000, turn_id="queued")
    assert await prompts_shown() == ["running", "queued"]


async def test_an_ag_ui_client_rejoins_mid_sentence(client, agent):
    await start(client, "slow")
    await until_type(client, "TokenDelta")
    prompt, events = {"id": "t1", "role": "user", "content": "slow"}, []
    async with client.stream("POST", "/ag-ui", json=run_input(prompt)) as response:
        async for frame in frames_in(response):
            events.append(frame.data)
            if frame.data.get("delta") == FIRST_HALF:
                agent.release()
                agent.release("finish")
    assert [m["content"] for m in events[1]["messages"][::2]] == ["slow", "One moment."]
    assert (text_in(events), events[-1]["outcome"]) == (SENTENCE, {"type": "success"})
    assert len(agent.noted("run")) == 1


@pytest.mark.parametrize(
    ("action", "post"),
    [
        ("read", run_input()),
        ("send", run_input({"id": "m", "role": "user", "content": "echo"})),
        ("answer", run_input(resume=[{"interruptId": "g", "status": "cancelled"}])),
    ],
)
async def test_authorize_guards_each_use_of_ag_ui(serve, memory, action, post):
    async def all_but_one(request, session_id, asked):
        return asked != action

    client = await serve(memory, authorize=all_but_one)
    assert problem(await client.post("/ag-ui", json=post)) == (403, "Forbidden")
    assert await memory.sessions() == []


@pytest.mark.parametrize(
    "post",
    [
        run_input(threadId=".."),
        {"threadId": "chat"},
        run_input({"id": "m", "role": "user", "content": []}),
        run_input({"id": "m", "role": "user", "content": [{"type": "image"}]}),
        run_input({"id": "m", "role": "user", "content": 1}),
        run_input(resume=[{"interruptId": "g", "status": "resolved"}]),
        run_input({"id": "m", "role": "user", "content": "a"}, forwardedProps={"revision": "x"}),
    ],
)
async def test_a_bad_run_is_refused_and_writes_nothing(client, memory, post):
    assert problem(await client.post("/ag-ui", json=post)) == (400, "BadRequest")
    assert await memory.sessions() == []


async def test_half_a_character_is_mended_wherever_it_stands(monkeypatch):
    monkeypatch.setattr(inputs, "_MEND_BYTES", 5)
    rng, pieces = random.Random(1), ["\ud83d", "\ude00", "\\", "u", "ud83d", "é", '"', "\0"]
    for _ in range(2000):
        body = json.dumps("".join(rng.choices(pieces, k=8)))
        expected = json.loads(body).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        mended = await inputs._with_whole_characters(body.encode())
        assert inputs.Body(mended).decode(str) == expected


async def test_values_of_any_shape_have_limits(client):
    large, many = posting("echo"), posting("echo")
    large["messages"][0]["metadata"] = [[]] * 400_000
    many["messages"][0]["parts"] *= 10_001
    for post in (large, many):
        assert problem(await client.post("/chat", json=post)) == (413, "BodyTooLarge")
