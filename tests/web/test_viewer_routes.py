"""What the viewer's routes give, and to whom."""

import random

import pytest

import harness_replay as hr
from harness_replay.web.viewer import window
from harness_replay.web.viewer.changes import changes_between
from harness_replay.web.viewer.markdown import tree_of
from tests.web.agents import SECRET, calling
from tests.web.coding import Coder
from tests.web.support import problem


def allowing(*actions):
    async def authorize(request, session_id, action):
        return action in actions or (action, session_id) in actions

    return authorize


@pytest.fixture
async def secretive(memory):
    """The session "chat" holds the secret in each kind of internal record."""

    async def model(request):
        return hr.Message.assistant("Hello.")

    async with memory.session("chat") as session:
        with pytest.raises(RuntimeError):
            async with session.turn("Go", turn_id="t") as turn:
                await turn.model("reply", model, {"system": SECRET})
                await turn.once("echo", lambda text: text, SECRET)
                await turn.open_gate("k", "Go?", private=SECRET)
                raise RuntimeError(SECRET)
    return memory


async def leaking_routes(client):
    routes = ["view?events=99", "view?events=99&tab=events", "export"]
    for seq in range(1, 18):
        routes += [f"{name}?seq={seq}" for name in ("note", "model-call", "timeline")]
        routes += [f"part?place={seq}", f"part?place={seq}.0.0"]
    replies = {route: await client.get(f"/sessions/chat/{route}") for route in routes}
    assert {reply.status_code for reply in replies.values()} <= {200, 403, 404}
    return {route.partition("?")[0] for route, reply in replies.items() if SECRET in reply.text}


@pytest.mark.parametrize(
    ("options", "routes"),
    [
        ({}, set()),
        ({"inspect": True, "authorize": allowing("read", "send", "answer", "fork")}, set()),
        ({"inspect": True, "authorize": allowing("inspect")}, set()),
        ({"inspect": True}, {"view", "note", "model-call", "export"}),
    ],
)
async def test_internal_records_need_the_option_and_the_action(serve, secretive, options, routes):
    assert await leaking_routes(await serve(secretive, viewer=True, **options)) == routes


async def test_forks_and_retries_are_offered_only_where_they_are_allowed(serve, secretive):
    async def attempt(**options):
        client = await serve(secretive, viewer=True, agent=None, **options)
        can = (await client.get("/sessions/chat/view")).json()["can"]
        fork = await client.post("/sessions/chat/fork", json={"new_id": "copy"})
        retry = await client.post("/sessions/chat/retry", json={"turn_id": "t"})
        return can["fork"], fork.status_code, can["retry"], retry.status_code

    assert await attempt() == (False, 403, False, 501)
    no_fork = allowing("read", "inspect", ("send", "copy"))
    assert await attempt(inspect=True, authorize=no_fork) == (False, 403, False, 403)
    not_there = allowing("read", "inspect", "fork")
    assert await attempt(inspect=True, authorize=not_there) == (True, 403, False, 403)
    assert await secretive.session_info("copy") is None
    assert await attempt(inspect=True) == (True, 201, True, 202)


async def test_approvals_are_those_of_the_requests_owner_that_it_may_read(serve, memory):
    async def sam(request):
        return "sam"

    for name, owner in (("a", "sam"), ("b", "sam"), ("c", "lin")):
        await memory.update_session(name, owner=owner)
        async with memory.session(name) as session:
            await session.open_gate("k", "Go?")
    authorize = allowing("list", ("read", "b"), ("read", "c"))
    client = await serve(memory, viewer=True, owner=sam, authorize=authorize)
    (found,) = (await client.get("/approvals")).json()["sessions"]
    assert (found["info"]["id"], found["can_answer"]) == ("b", False)


@pytest.mark.parametrize("route", ["part?place=1.2", "part?place=x", "timeline", "view?around=-1"])
async def test_a_bad_place_is_refused(serve, secretive, route):
    client = await serve(secretive, viewer=True)
    assert problem(await client.get(f"/sessions/chat/{route}")) == (400, "BadRequest")


def facts_in(items, parents=()):
    for item in items:
        if item["kind"] == "turn":
            yield item["id"], (parents, item["name"], item["status"], item["usage"])
            yield from facts_in(item["items"], (*parents, item["id"]))
        elif item["kind"] == "gate":
            yield item["key"], item["answer"]
        else:
            yield item["key"], (parents, {**item, "seq": None})


async def test_any_window_agrees_with_the_whole_session(serve, memory, monkeypatch):
    monkeypatch.setattr(window, "_SLACK_EVENTS", 0)
    monkeypatch.setattr(window, "_NEARBY_EVENTS", 0)
    async with memory.session("chat") as session:
        gate = await session.open_gate("old", "Asked long ago")
        await Coder().fix(memory, session)
        async with session.turn("Again") as turn:
            await turn.publish(wrong := hr.StepDone(messages=[calling("wrong")]))
        await Coder().fix(memory, session)
        await memory.answer("chat", gate.id, "deny")
        await session.publish(hr.MessagesRetracted(event_ids=[wrong.event_id]))
        await Coder().push(session)
    client = await serve(memory, viewer=True, inspect=True, agent=None)

    async def view(**query):
        found = (await client.get("/sessions/chat/view", params=query)).json()
        facts = list(facts_in(found["items"]))
        assert len(facts) == len(dict(facts))
        return found, dict(facts)

    dice, tip = random.Random(18), await memory.store.tip("chat")
    for _ in range(40):
        at = dice.choice([tip, dice.randint(1, tip)])
        _, whole = await view(at=at, events=1000)
        found, part = await view(at=at, around=dice.randint(1, tip), events=2, forward=2)
        gates = {key: fact for key, fact in whole.items() if key.startswith("gate.")}
        assert part == {key: whole.get(key, part[key]) for key in part}
        assert all(key in whole or key.isdigit() for key in part)  # A note of an earlier gate.
        if not found["later"]:
            still_open = (await memory.transcript("chat", at_seq=at)).open_gates
            assert {f"gate.{id_}" for id_ in still_open} == {
                key for key in gates if part.get(key, "absent") is None
            }


def text_of(tree):
    return "".join(node if isinstance(node, str) else text_of(node[2:]) for node in tree)


@pytest.mark.parametrize(
    "text",
    [
        "> " * 500 + "kept",
        "- " * 500 + "kept",
        "*" * 3000 + "kept" + "*" * 3000,
        "[" * 3000 + "kept",
        "[kept]: http://localhost",
        "```python\n\n\tkept = '''\n\n```",
        "```no-such-language\nkept",
    ],
)
def test_odd_markdown_keeps_its_text(text):
    assert "kept" in text_of(tree_of(text))


def test_changes_name_their_place_and_their_lines():
    old = {"system": "a\nb\nc", "messages": ["x", "y"], "seed": 5, "top_p": 1}
    new = {"system": "a\nB\nc", "messages": ["y", "z", "w"], "seed": "5"}
    assert [(c["kind"], c["path"], c["lines"]) for c in changes_between(old, new)] == [
        ("changed", "system", ["  a", "- b", "+ B", "  c"]),
        ("removed", "messages[0]", ["- x"]),
        ("added", "messages[1]", ["+ z"]),
        ("added", "messages[2]", ["+ w"]),
        ("changed", "seed", ["- 5", '+ "5"']),
        ("removed", "top_p", ["- 1"]),
    ]
