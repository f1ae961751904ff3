"""Resumable turns, queues, contexts, retries and edited approvals over HTTP."""

import asyncio

import pytest

import harness_replay as hr
from harness_replay.web import create_app
from tests.web.server import anyone
from tests.web.support import answer, eventually, open_gate, path, problem, start, until_type
from tests.worker.shop import WHOLE_REFUND, Shop, statuses


@pytest.fixture
def shop():
    return Shop()


async def user(request):
    return request.headers.get("x-user")


async def tenant(request):
    return {"tenant": request.headers.get("x-user")}


async def test_a_retry_needs_no_second_approval_and_no_second_run(serve, harness, shop):
    shop.failures["model 2"] = ConnectionError("529")
    client = await serve(harness, agent=shop, resumable=True, identify=user, context=tenant)
    client.headers["x-user"] = "ada"
    await start(client, "refund")
    gate_id = await open_gate(client)
    early = await client.post(path("chat", "retry"), json={"turn_id": "t1"})
    assert problem(early) == (409, "TurnStateError")
    await answer(client, gate_id)
    await until_type(client, "TurnFailed")
    posts = [await client.post(path("chat", "retry"), json={"turn_id": "t1"}) for _ in range(2)]
    assert [(post.status_code, post.json()) for post in posts] == [(202, posts[0].json())] * 2
    frames = await until_type(client, "TurnDone")
    assert frames[-1].data["body"]["turn_id"] == posts[0].json()["turn_id"]
    assert [frame.type for frame in frames].count("GateOpened") == 1
    assert shop.calls == [*WHOLE_REFUND, "model 2"]
    assert shop.seen == [("refund", "ada", {"tenant": "ada"})] * 2
    assert "tenant" not in (await client.get(path("chat", "history"))).text


async def test_one_who_may_only_send_cannot_retry_the_turn_of_another(serve, memory, shop):
    async def only_sends(request, session_id, action):
        return action in ("read", "send")

    client = await serve(memory, agent=shop, authorize=only_sends, identify=user)
    shop.failures["model 0"] = ConnectionError("529")
    await memory.wait("chat", await memory.send("chat", "hi", turn_id="t1", by="ada"))
    for name, status in [("bob", 403), ("ada", 202)]:
        client.headers["x-user"] = name
        assert (
            await client.post(path("chat", "retry"), json={"turn_id": "t1"})
        ).status_code == status


async def test_a_prompt_waits_behind_an_approval(serve, harness, shop):
    client = await serve(harness, agent=shop, when_busy="queue", context=tenant)
    await start(client, "refund")
    gate_id = await open_gate(client)
    posts = [await start(client, prompt, turn_id=prompt) for prompt in ("a", "b", "a")]
    assert [post.status_code for post in posts] == [202, 202, 200]
    assert await statuses(harness) == ["running", "queued", "queued"]
    await answer(client, gate_id)
    await harness.wait("chat", "b")
    assert shop.seen == [(prompt, None, {"tenant": None}) for prompt in ("refund", "a", "b")]
    assert (await start(client, "a", turn_id="a")).json() == posts[0].json()


async def test_a_full_app_queues_and_a_prompt_cannot_pass_the_queue(serve, memory, shop):
    finish = shop.hold("model 0")
    queuing = await serve(memory, agent=shop, when_busy="queue", running_turns=1, agent_name="a")
    refusing = await serve(memory, agent=shop)
    await start(queuing, "hi", "other")
    assert (await start(queuing, "first")).status_code == 202
    assert problem(await start(refusing, "second", turn_id="t2")) == (409, "TurnInProgressError")
    assert (await start(refusing, "third", turn_id="t3", interrupt=True)).status_code == 202
    finish.set()
    await memory.wait("chat", "t3")
    assert await statuses(memory) == ["interrupted", "done"]


async def test_closing_a_resumable_app_lets_a_call_finish_and_the_next_goes_on(host, memory, shop):
    finish = shop.hold("lookup")
    old, new = (create_app(memory, authorize=anyone, agent=shop, resumable=True) for _ in range(2))
    await start(await host(old), "refund")
    await shop.reached["lookup"].wait()
    asyncio.get_running_loop().call_later(0.01, finish.set)
    await old.aclose()
    assert (await statuses(memory), shop.calls) == (["paused"], WHOLE_REFUND[:2])
    client = await host(new)
    await answer(client, await open_gate(client))
    await until_type(client, "TurnDone")
    assert shop.calls == WHOLE_REFUND


async def test_a_running_app_closes_the_turn_of_a_worker_that_died(worker):
    one, two = await asyncio.gather(worker(), worker())
    await start(one.client, "slow")
    one.kill()
    async with asyncio.timeout(30):
        while (await two.client.get(path("chat", "info"))).json()["state"] != "idle":
            await asyncio.sleep(0.05)


async def test_an_approver_edits_an_argument_and_allows_the_tool_always(serve, memory):
    approved = []

    async def agent(turn):
        for key in "ab":
            terms = {"arguments": {"order": 7, "amount": 40}, "editable": ["amount"]}
            approved.append(
                (await turn.ask(key, "Refund?", remember_as="refund", **terms)).arguments
            )

    client = await serve(memory, agent=agent)
    await start(client, "hi")
    gate_id = await open_gate(client)
    fixed = await answer(client, gate_id, arguments={"order": 8})
    assert problem(fixed) == (422, "InvalidAnswerError")
    assert problem(await answer(client, gate_id, arguments=[25])) == (400, "BadRequest")
    edited = await answer(client, gate_id, arguments={"amount": 25}, always=True)
    assert edited.json()["arguments"] == {"order": 7, "amount": 25}
    await eventually(lambda: len(approved) == 2)
    assert [arguments["amount"] for arguments in approved] == [25, 40]


@pytest.mark.parametrize(
    "options", [{"when_busy": "wait"}, {"context": {}}, {"resumable": "yes"}, {"drain_seconds": -1}]
)
def test_bad_options_are_refused(shop, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        create_app(hr.connect("memory:"), authorize=anyone, agent=shop, **options)


async def test_an_app_with_no_agent_queues_prompts_for_other_workers(serve, memory, shop):
    options = {"identify": user, "context": tenant, "agent_name": "shop"}
    client = await serve(memory, agent=None, when_busy="queue", **options)
    client.headers["x-user"] = "ada"
    assert [(await start(client, "hi")).status_code for _ in range(2)] == [202, 200]
    await start(client, "again", turn_id="t2", interrupt=True)
    assert await statuses(memory) == ["interrupted", "queued"]
    async with hr.Worker(memory, shop, agent_name="shop"):
        retried = await client.post(path("chat", "retry"), json={"turn_id": "t1"})
        assert (await memory.wait("chat", retried.json()["turn_id"])).status == "done"
    assert shop.seen == [(prompt, "ada", {"tenant": "ada"}) for prompt in ("again", "hi")]
