import asyncio

import pytest

from harness_replay.session.updates import default_title
from tests.finding.stores import chat
from tests.web.support import frames_in, path, problem, start


async def user(request):
    return request.headers.get("x-user")


async def quiet(turn):
    if turn.prompt == "hang":
        await asyncio.Event().wait()


@pytest.fixture
async def harness(tmp_path, connect):
    return await connect(tmp_path / "store")


async def get(client, url, who=None, **query):
    return (await client.get(url, params=query, headers={"x-user": who} if who else {})).json()


async def test_authorize_sees_only_the_sessions_of_the_requests_owner(harness, serve):
    asked = []

    async def authorize(request, session_id, action):
        asked.append(session_id)
        return session_id != "ada-hidden"

    for session_id in ("ada-1", "ada-hidden", "bob-1", "bob-2"):
        await harness.update_session(session_id, owner=session_id[:3], metadata={"n": 7, "t": "x"})
        async with harness.session(session_id) as session, session.turn("refund") as turn:
            await turn.open_gate("k", "Go?")
    client = await serve(harness, authorize=authorize, owner=user, agent=None)
    for url, name, field in [
        ("/sessions", "sessions", "id"),
        ("/gates", "gates", "session_id"),
        ("/search", "hits", "session_id"),
    ]:
        asked.clear()
        assert [item[field] for item in (await get(client, url, "ada", q="fund"))[name]] == [
            "ada-1"
        ]
        assert set(asked) == {None, "ada-1", "ada-hidden"}
        assert (await get(client, url, "ada", q="fund", owner="bob"))[name] == []
        assert len((await get(client, url, q="fund", owner="bob"))[name]) == 2
    filters = {"metadata.n": 7, "metadata.t": "x", "state": "waiting", "last_turn": "paused"}
    assert len((await get(client, "/sessions", prefix="bob", **filters))["sessions"]) == 2
    assert (await get(client, "/sessions", **{"metadata.n": '"7"'}))["sessions"] == []
    forged = f"{2**62}.0.ada-hidden"
    assert "hidden" not in str(await get(client, "/search", q="fund", cursor=forged))


async def test_a_cursor_goes_on_in_another_process_whatever_became_of_its_session(
    tmp_path, harness, connect, serve
):
    for n in range(7):
        await chat(harness, f"s{n}", "needle", "needle too")
    order = [info.id for info in await harness.sessions(order="recent")]
    one = await serve(harness, deleting=True)
    other = await serve(await connect(tmp_path / "store"))
    first = await get(one, "/search", q="needle", limit=3)
    rest = await get(other, "/search", q="needle", cursor=first["next"])
    assert [hit["session_id"] for hit in first["hits"] + rest["hits"]][::2] == order
    first = await get(one, "/sessions", order="recent", limit=2)
    await harness.update_session(order[1], title="Moved to the top")
    await one.post(path(order[1], "delete"))
    rest = await get(other, "/sessions", order="recent", cursor=first["next"])
    assert [info["id"] for info in first["sessions"] + rest["sessions"]] == order


@pytest.mark.parametrize("running_turns", [1, 9], ids=["queued", "started"])
async def test_the_first_message_gives_an_owner_and_a_title(harness, serve, running_turns):
    client = await serve(
        harness, agent=quiet, identify=user, when_busy="queue", running_turns=running_turns
    )
    await start(client, "hang", "busy")
    await harness.update_session("titled", title="Mine")
    await chat(harness, "older", "from before")
    for who, turn_id in (("ada", "t1"), ("bob", "t2")):
        client.headers["x-user"] = who
        for session_id in ("new", "titled", "older"):
            assert (await start(client, f"Hello\n{who}", session_id, turn_id)).status_code == 202
    infos = {info.id: (info.owner, info.title) for info in await harness.sessions(after="busy")}
    assert infos == {"new": ("ada", "Hello ada"), "titled": ("ada", "Mine"), "older": (None, None)}


async def test_a_chat_belongs_to_the_owner_that_lists_it(harness, serve):
    async def team(request):
        return "billing"

    client = await serve(harness, agent=quiet, identify=user, owner=team)
    message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}
    await client.post("/chat", json={"id": "c", "messages": [message]}, headers={"x-user": "ada"})
    [info] = (await get(client, "/sessions"))["sessions"]
    assert (info["owner"], info["title"]) == ("billing", "Hi")


def test_a_default_title_holds_no_part_of_a_word():
    assert default_title("My key is " + "k" * 70) == "My key is…"
    assert default_title("k" * 70) == ""
    assert default_title("退" * 70) == "退" * 60 + "…"


async def test_renaming_and_deleting_are_off_until_asked_for_and_then_guarded(harness, serve):
    async def authorize(request, session_id, action):
        return (session_id, action) not in {("kept", "rename"), ("kept", "delete")}

    await chat(harness, "kept", "hi")
    closed = await serve(harness)
    client = await serve(harness, agent=quiet, authorize=authorize, renaming=True, deleting=True)
    for route in ("rename", "delete"):
        assert problem(await closed.post(path("kept", route), json={"title": "x"}))[0] == 404
        assert problem(await client.post(path("kept", route), json={"title": "x"}))[0] == 403
        assert problem(await client.post(path("none", route), json={"title": "x"}))[0] == 404
    await start(client, "hang")
    renamed = await client.post(path("chat", "rename"), json={"title": " New "})
    assert (renamed.json()["title"], renamed.json()["state"]) == ("New", "running")
    assert problem(await client.post(path("chat", "rename"), json={"title": "x" * 2000}))[0] == 400
    assert (await client.post(path("chat", "delete"))).json() == {"deleted": True}
    assert (await client.post(path("chat", "delete"))).json() == {"deleted": False}
    assert [info.id for info in await harness.sessions()] == ["kept"]


async def test_bad_queries_are_refused(harness, serve):
    client = await serve(harness)
    for url in (
        "/search?q=" + "x" * 501,
        "/search?q=a&cursor=junk",
        f"/sessions?cursor={10**19}.0.a",
        "/sessions?state=busy",
        "/sessions?prefix=%00",
        "/gates?after=%00",
    ):
        assert problem(await client.get(url)) == (400, "BadRequest"), url


async def test_a_stream_that_was_opened_on_an_unused_id_is_checked_when_it_is_taken(harness, serve):
    async def authorize(request, session_id, action):
        info = await harness.session_info(session_id)
        return info is None or info.owner == await user(request)

    client = await serve(harness, agent=quiet, authorize=authorize, identify=user)
    url, ada, bob = path("chat", "events"), {"x-user": "ada"}, {"x-user": "bob"}
    async with (
        client.stream("GET", url, headers=ada) as owners,
        client.stream("GET", url, headers=bob) as strangers,
    ):
        prompt = {"turn_id": "1", "prompt": "For ada alone"}
        await client.post(path("chat", "turns"), json=prompt, headers=ada)
        assert (await anext(frames_in(owners))).type == "TurnStarted"
        assert (await anext(frames_in(strangers))).data["error"] == "Forbidden"
