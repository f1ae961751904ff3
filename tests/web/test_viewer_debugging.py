"""Finding, reading, inspecting and acting. In Chromium, on each store."""

import random

import pytest
from playwright.async_api import expect

import harness_replay as hr
from harness_replay.testing import Recording
from tests.web.agents import calling
from tests.web.coding import NEW, TEST_LOG, Coder, png

HOSTILE = """<script>window.ran = 1</script><img src=x onerror="window.ran = 1">

![beacon](http://127.0.0.1:{port}/beacon.png) [a](javascript:window.ran=1) [b](data:text/html,x)
[c](/sessions) <javascript:window.ran=1> [d](JaVa&#83;cript:window.ran=1 "x\\" onclick=\\"ran=1")

```"><img src=x onerror=window.ran=1>
</pre><iframe src=x>
```

| <style>* {{ display: none }}</style> |
|---|
| <form><input autofocus onfocus=window.ran=1> |
"""


@pytest.fixture
async def store(connect, shared_target):
    return await connect(shared_target)


async def press(where, name):
    await where.get_by_role("button", name=name, exact=True).click()


async def test_a_coding_session_can_be_read_and_inspected(open_page, page, store):
    async with store.session("chat") as session:
        await Coder().fix(store, session)
        await Coder().fail(session)
    await open_page(store)
    await expect(page.locator(".text table td").first).to_contain_text("6.665")
    await expect(page.locator(".text .code-keyword").first).to_have_text("def")
    await expect(page.locator(".failure")).to_contain_text("harness-replay serve --inspect")
    edit, tests = page.locator(".tool").nth(2), page.locator(".tool").nth(3)
    await edit.locator("summary").click()
    assert await edit.locator(".box", has_text="gross").locator("pre").inner_text() == NEW
    await tests.locator("summary").click()
    assert await tests.locator("pre").evaluate("box => box.scrollHeight > box.clientHeight")
    await press(tests, "Open whole")
    await press(page.locator("dialog"), "Copy")
    await expect(page.locator("dialog")).to_contain_text("Copied")
    assert await page.evaluate("navigator.clipboard.readText()") == TEST_LOG
    assert await page.locator(".model, #fork:visible, #download:visible").count() == 0

    await open_page(store, inspect=True)
    await expect(page.locator(".failure pre")).to_contain_text("the prompt has 212,004 tokens")
    await page.locator(".tool summary").first.click()
    await expect(page.locator(".tool .bad pre")).to_have_text(
        "OSError: exit 1: assert 20.01 == 20.00"
    )
    await page.get_by_role("button", name="Timeline").first.click()
    model = "coder-large"
    work = [model, "bash", "explorer", model, "read_file", model, "Edit shop/checkout.py?"]
    await expect(page.locator(".bar-name")).to_have_text([*work, "edit_file", "bash", model])
    await expect(page.locator(".timeline .whole")).to_contain_text("11,300 in")
    await page.locator(".bar-row").nth(5).click()
    call = page.locator(".model.found")
    await expect(call.locator("summary")).to_contain_text("3,030 in · 40 out")
    await expect(call.locator("pre")).to_contain_text("Run the tests before you say")
    await press(call, "What changed")  # Since this agent's last call, and not its sub-agent's.
    await expect(call.locator(".change .label")).to_have_text(
        ["messages[1] added", "messages[2] added"]
    )


async def test_markdown_stays_inert_and_a_large_picture_opens(viewer, page, store, shared_target):
    server = await viewer(shared_target)
    picture = hr.MediaBlock("image/png", png(1500, 900, random.Random(0).randbytes(1500 * 900)))
    async with store.session("chat") as session, session.turn("Go") as turn:
        await turn.step(calling(HOSTILE.format(port=server.port), picture))
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    await page.goto(f"{server.link}#session=chat")
    text = page.locator(".assistant .text")
    await expect(text).to_contain_text("<script>window.ran = 1</script>")
    await expect(text.locator("td")).to_contain_text("<form><input autofocus")
    assert await text.locator("script, img, iframe, style, form, input").count() == 0
    links = await text.locator("a").evaluate_all("links => links.map((link) => link.href)")
    assert links == [f"{server.url}/beacon.png"]
    await page.locator(".thumbnail img").click()
    assert (await page.locator("dialog img").bounding_box())["width"] == 1500
    assert await page.evaluate("window.ran") is None
    assert not [url for url in asked if "beacon" in url or url.endswith("/x")]


async def test_sessions_are_found_in_the_whole_store(open_page, page, store):
    await store.update_session("old", title="Release notes", owner="lin")
    async with store.session("old") as session:
        texts = (f"line {n}" if n != 40 else "the socket timed out" for n in range(400))
        await session.publish(*(hr.StepDone(messages=[calling(text)]) for text in texts))
        await Coder().fail(session)
    for name in ("a", "b", "c"):
        await store.update_session(name, owner="sam")
    async with store.session("b") as session:
        await Coder().push(session)
    await open_page(store, "", page_items=2)
    rows = page.locator("#sessions .id")
    await expect(rows).to_have_text(["b", "c"])

    async def after_a_refresh(route):
        await page.wait_for_event("response", lambda response: "/sessions?" in response.url)
        await route.continue_()

    await page.route("**/sessions?*cursor=*", after_a_refresh, times=1)
    await press(page, "More")
    await expect(rows).to_have_text(["b", "c", "a", "old"])
    await press(page, "Failed")
    await page.reload()
    await expect(rows).to_have_text(["old"])
    await press(page, "All")
    await page.get_by_label("Owner").fill("sam")
    await press(page, "Waiting")
    await expect(rows).to_have_text(["b"])

    await open_page(store, "q=timed+out")
    await page.locator("#sessions mark").click()
    await expect(page.locator(".found .text")).to_have_text("the socket timed out")
    await expect(page.locator(".found")).to_be_in_viewport()

    await press(page, "Approvals")
    await page.get_by_label("branch").fill("main")
    await press(page, "Approve")
    await expect(page.locator("#approvals-note")).to_have_text("Nothing waits for an answer.")
    (answer,) = [e async for e, _ in store.history("b") if isinstance(e, hr.GateResolved)]
    assert answer.arguments == {"remote": "origin", "branch": "main"}


async def test_serve_inspect_edits_retries_forks_and_downloads(
    viewer, page, store, shared_target, tmp_path
):
    async with store.session("chat") as session:
        async with session.turn("Pay") as turn:
            await turn.once("pay", lambda order: f"Order {order} paid.", 7)
        await Coder().fail(session)
        await session.open_gate("k", "Pay?", arguments={"cents": 40}, editable=["cents"])
    server = await viewer(shared_target, "--inspect")
    await page.goto(f"{server.link}#session=chat")
    await page.locator(".tool summary").click()
    await expect(page.locator(".tool dd")).to_have_text("7")
    await expect(page.locator(".tool pre")).to_have_text("Order 7 paid.")

    for typed, problem in (("forty", "must be JSON"), ('"40"', "needs a number")):
        await page.get_by_label("cents").fill(typed)
        await press(page, "Approve")
        await expect(page.locator(".problem")).to_contain_text(problem)
    await page.get_by_label("cents").fill("9007199254740993")
    await press(page, "Approve")
    await expect(page.locator(".gate.closed dd")).to_have_text(["40", "9007199254740993"])

    await press(page, "Download as a test")
    async with page.expect_download() as download:
        await press(page, "Download")
    await (await download.value).save_as(tmp_path / "chat.jsonl")
    assert await Recording.load(tmp_path / "chat.jsonl")

    await press(page, "Retry")
    statuses = page.locator(".turn-head .pill")
    await expect(statuses).to_have_text(["done", "failed", "queued"])
    await expect(page.get_by_role("button", name="Retry")).to_have_count(0)

    await page.locator(".tool .seq").click()
    await press(page, "Fork from here")
    await page.get_by_label("The fork's id").fill("chat")
    await press(page, "Fork")
    await expect(page.locator("dialog .problem")).to_have_text("That id is taken. Choose another.")
    await page.get_by_label("The fork's id").fill("second try")
    await press(page, "Fork")
    await expect(page.locator("#facts")).to_contain_text("forked from chat at seq")
    await expect(statuses).to_have_text(["paused"])
