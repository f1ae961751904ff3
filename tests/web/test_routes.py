"""The JSON routes, and what keeps them closed."""

import logging

import pytest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.routing import Mount

import harness_replay as hr
from harness_replay.operations import delete_session
from harness_replay.web import EventStreamResponse, WebLimits, create_app
from harness_replay.web.app import _ROUTES, _VIEWER_DETAIL_ROUTES, _VIEWER_ROUTES
from tests.support.events import Note
from tests.web.agents import SECRET
from tests.web.server import anyone
from tests.web.support import answer, open_gate, path, problem, start, until_type

ODD_IDS = [
    *("a/b", "/", "a//b/", "a/../b", "...", "100%", "a%2Fb", "a b+c", "?x=1#y&z", "a\\b"),
    *("x/events", "events", "x/gates", "x/history/", "日本語 🦊", "\u2028", "é" * 256),
]
EVERY_ROUTE = [
    (method, route.replace("{session_id:path}", "chat"))
    for method, route, _ in _ROUTES + _VIEWER_ROUTES
]
DETAIL_ROUTES = [
    ("GET", "/search"),
    *((m, route.replace("{session_id:path}", "chat")) for m, route, _ in _VIEWER_DETAIL_ROUTES),
]
CHAT_POST = {"id": "chat", "message": {"id": "m", "role": "user"}}


async def publish_notes(harness, count, session_id="chat", text=""):
    async with harness.session(session_id) as session:
        for n in range(count):
            await session.publish(Note(text=f"{n}{text}"), hr.InternalNote(topic=SECRET))


async def test_any_session_id_works_in_a_url_under_a_mount(host, harness, agent):
    api = create_app(harness, authorize=anyone, agent=agent)
    client = await host(Starlette(routes=[Mount("/api", api)], lifespan=api.lifespan))
    client.base_url = client.base_url.join("/api")
    for session_id in ODD_IDS:
        assert (await start(client, "echo", session_id)).status_code == 202
        frames = await until_type(client, "TurnDone", session_id)
        assert {frame.data["body"]["session_id"] for frame in frames} == {session_id}
        assert (await client.get(path(session_id, "info"))).json()["id"] == session_id
    listed = (await client.get("/sessions")).json()["sessions"]
    assert sorted(info["id"] for info in listed) == sorted(ODD_IDS)


@pytest.mark.parametrize(("method", "route"), EVERY_ROUTE + DETAIL_ROUTES)
async def test_authorize_guards_every_route(serve, memory, method, route):
    asked = []

    async def nobody(request, session_id, action):
        asked.append((session_id, action))
        return False

    client = await serve(memory, authorize=nobody, viewer=True)
    body = CHAT_POST if method == "POST" else None
    assert problem(await client.request(method, route, json=body)) == (403, "Forbidden")
    assert [session_id for session_id, _ in asked] == ["chat" if "chat" in route else None]
    assert await memory.sessions() == []


async def test_a_reader_cannot_write(serve, memory):
    async def reader(request, session_id, action):
        return action in ("list", "read")

    client = await serve(memory, authorize=reader)
    approval = {"id": "chat", "message": {"id": "m", "role": "assistant"}}
    for route in [route for method, route in EVERY_ROUTE if method == "POST"]:
        for body in (CHAT_POST, approval):
            assert problem(await client.post(route, json=body)) == (403, "Forbidden")


async def test_lists_are_filtered_and_their_pages_name_no_hidden_session(serve, harness):
    async def even_only(request, session_id, action):
        if session_id == "3":
            raise HTTPException(404)
        return action == "list" or int(session_id) % 2 == 0

    for n in range(9):
        async with harness.session(str(n)) as session:
            await session.open_gate("k", "Go?")
    client = await serve(harness, authorize=even_only)
    for route, key in (("sessions", "id"), ("gates", "session_id")):
        pages, query, more = [], {"limit": 2}, True
        while more:
            page = (await client.get(f"/{route}", params=query)).json()
            pages.append([item[key] for item in page[route]])
            more, query["after"] = page["more"], pages[-1][-1]
        assert pages == [["0", "2"], ["4", "6"], ["8"]]
    assert problem(await client.get("/sessions?order=recent&after=1")) == (403, "Forbidden")


async def test_authorize_may_raise_its_own_status_and_a_bug_in_it_shows_nothing(serve, memory):
    async def picky(request, session_id, action):
        if session_id is None:
            raise HTTPException(401, "sign in", {"www-authenticate": "Bearer"})
        raise KeyError(SECRET)

    client = await serve(memory, authorize=picky)
    unsigned, broken = await client.get("/sessions"), await client.get(path("chat", "events"))
    assert (*problem(unsigned), unsigned.headers["www-authenticate"]) == (
        401,
        "Unauthorized",
        "Bearer",
    )
    assert problem(broken) == (500, "InternalError")
    assert SECRET not in broken.text and "Traceback" not in broken.text


async def test_only_true_allows(serve, memory, caplog):
    forgotten = anyone(None, None, None)
    await publish_notes(memory, 1)

    async def careless(request, session_id, action):
        return action == "list" or verdict

    client = await serve(memory, authorize=careless)
    for verdict in (forgotten, Response(status_code=403), "no"):
        for url in (path("chat", "history"), "/sessions"):
            assert problem(await client.get(url)) == (500, "InternalError")
        assert f"not {type(verdict).__name__}" in caplog.text
    forgotten.close()
    verdict = None
    assert problem(await client.get(path("chat", "history"))) == (403, "Forbidden")


async def test_nothing_private_leaves_by_any_route_or_the_log(serve, harness, caplog):
    caplog.set_level(logging.DEBUG, "harness_replay")
    client = await serve(harness, viewer=True)
    await start(client, "refund")
    await answer(client, await open_gate(client))
    await until_type(client, "TurnDone")
    await start(client, "fail", turn_id="t2")
    seen = [repr(await until_type(client, "TurnFailed"))]
    for method, route in EVERY_ROUTE:
        if method == "GET" and not route.endswith("/events"):
            response = await client.get(route, params={"replay": "last", "events": 100})
            assert response.status_code == 200
            seen.append(response.text)
    records = await harness.store.open_internal_record_replayer("chat").open()
    assert repr([record async for record in records]).count(SECRET) == 3
    assert SECRET not in "".join(seen) + caplog.text


async def test_posts_need_a_listed_origin_or_none(serve, memory):
    client = await serve(memory, origins=["HTTPS://App.example:443/"])
    own = str(client.base_url).removesuffix("/")
    for route in [route for method, route in EVERY_ROUTE if method == "POST"]:
        for origin in ("https://other.example", "null", "https://app.example.evil", "", own):
            response = await client.post(route, json=CHAT_POST, headers={"origin": origin})
            assert problem(response) == (403, "ForbiddenOrigin")
    for headers in ({"origin": "https://app.example"}, {}):
        response = await client.post(path("chat", "interrupt"), headers=headers)
        assert response.json() == {"interrupted": False}


async def test_a_fork_needs_a_listed_origin_too(serve, memory):
    client = await serve(memory, viewer=True, inspect=True, origins=["https://app.example"])
    response = await client.post(path("chat", "fork"), headers={"origin": "https://other.example"})
    assert problem(response) == (403, "ForbiddenOrigin")


async def test_wrong_arguments_are_named(memory):
    with pytest.raises(TypeError, match="authorize"):
        create_app(memory)
    with pytest.raises(TypeError, match="collection"):
        create_app(memory, authorize=anyone, origins="https://app.example")
    with pytest.raises(ValueError, match="no origin"):
        create_app(memory, authorize=anyone, origins=["*"])
    with pytest.raises(ValueError, match="open_streams"):
        WebLimits(open_streams=0)
    wrong = [("limits", hr.Limits()), ("identify", "ops"), ("resumes", True), ("resumes", anyone)]
    for name, value in wrong:
        with pytest.raises(TypeError, match=name):
            create_app(memory, authorize=anyone, **{name: value})
    with pytest.raises(TypeError, match="limits"):
        EventStreamResponse(memory, "chat", limits=hr.Limits())
    with pytest.raises(TypeError, match="open Harness"):
        EventStreamResponse(hr.connect("memory:"), "chat")


async def test_history_pages_both_ways_without_a_gap(serve, harness):
    await publish_notes(harness, 150)
    client = await serve(harness)
    expected = [str(n) for n in range(150)]
    for query, edge in (({"after": 0}, -1), ({}, 0)):
        pages, more = [], True
        while more:
            page = (await client.get(path("chat", "history"), params={"limit": 75, **query})).json()
            pages.append([event["body"]["text"] for event in page["events"]])
            more, query = page["more"], {"after" if edge else "before": page["events"][edge]["seq"]}
        assert pages[:: 1 if edge else -1] == [expected[:75], expected[75:]]
    past = await client.get(path("chat", "history"), params={"after": 999})
    assert problem(past) == (409, "ReplayGapError")


async def test_a_page_ends_early_at_its_size_but_holds_one_event(serve, memory):
    await publish_notes(memory, 3, text="x" * 1000)
    client = await serve(memory, page_bytes=500)
    for query, first in (({"after": 0}, "0"), ({}, "2")):
        page = (await client.get(path("chat", "history"), params=query)).json()
        assert ([e["body"]["text"][0] for e in page["events"]], page["more"]) == ([first], True)


async def test_bad_requests_share_one_shape(serve, memory):
    client = await serve(memory, page_items=10)
    for url in (
        *(f"/sessions?{query}" for query in ("limit=11", "limit=0", "order=x", "after=")),
        *(f"/sessions/chat/history?after={text}" for text in ("-1", "1.0", "٣", "9" * 19, "")),
        "/sessions/chat/history?after=1&before=2",
        "/sessions/chat/events?after=x",
        *(f"/sessions/{text}/events" for text in ("", "%00", "x" * 257, "%2E%2E")),
    ):
        assert problem(await client.get(url)) == (400, "BadRequest"), url
    assert (await client.get("/sessions?limit=10")).status_code == 200
    assert problem(await client.get("/")) == (404, "NotFound")
    assert problem(await client.get(path("chat", "info"))) == (404, "SessionNotFoundError")
    assert problem(await client.delete("/sessions")) == (405, "MethodNotAllowed")
    turns, as_json = path("chat", "turns"), {"content-type": "application/json"}
    for body in (b"{", b"[]", b"\xff", b'{"prompt": "x"}', b'{"a":' + b"[" * 100_000):
        assert problem(await client.post(turns, content=body, headers=as_json)) == (
            400,
            "BadRequest",
        )
    assert problem(await client.post(turns, data={"prompt": "x"})) == (415, "UnsupportedMediaType")
    assert await memory.sessions() == []


async def test_a_body_is_limited_whether_or_not_it_declares_its_length(serve, memory):
    client = await serve(memory, body_bytes=100)
    url, headers = path("chat", "interrupt"), {"content-type": "application/json"}

    async def chunked(body):
        yield body

    for send in (bytes, chunked):
        fits = await client.post(url, content=send(b"{}".ljust(100)), headers=headers)
        over = await client.post(url, content=send(b"{}".ljust(101)), headers=headers)
        assert (fits.status_code, problem(over)) == (200, (413, "BodyTooLarge"))


async def test_half_a_character_is_mended(serve, memory):
    client = await serve(memory)
    body, headers = (
        rb'{"turn_id": "t", "prompt": "echo \ud83d"}',
        {"content-type": "application/json"},
    )
    for status in (202, 200):
        response = await client.post(path("chat", "turns"), content=body, headers=headers)
        assert response.status_code == status
    assert (await memory.transcript("chat")).messages()[0].text == "echo \ufffd"


async def test_the_first_answer_wins_under_the_name_that_the_server_gives(serve, harness):
    async def identify(request):
        return "ops"

    client = await serve(harness, identify=identify)
    await start(client, "refund")
    gate_id = await open_gate(client)
    assert [g["id"] for g in (await client.get(path("chat", "gates"))).json()["gates"]] == [gate_id]
    assert problem(await answer(client, gate_id, "maybe")) == (422, "InvalidAnswerError")
    assert problem(await answer(client, gate_id, by="someone else")) == (400, "BadRequest")
    first, again = [await answer(client, gate_id, answer_id="a1") for _ in range(2)]
    assert (first.json()["by"], again.json()) == ("ops", first.json())
    late = await answer(client, gate_id, "deny")
    assert problem(late) == (409, "GateNotOpenError") and "'ops'" in late.json()["message"]


async def test_a_deleted_session_and_a_read_only_store_say_so(serve, connect, shared_target):
    harness = await connect(shared_target)
    await publish_notes(harness, 1)
    await delete_session(harness, "chat")
    client = await serve(harness)
    assert problem(await client.get(path("chat", "history"))) == (410, "SessionDeletedError")
    assert problem(await start(client, "echo")) == (410, "SessionDeletedError")
    client = await serve(await connect(shared_target, read_only=True), agent=None)
    assert problem(await answer(client, "gate")) == (403, "ReadOnlyError")
    assert problem(await start(client, "echo")) == (501, "NoAgent")
