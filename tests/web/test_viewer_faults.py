"""The viewer stays true in long, damaged and contested sessions. In Chromium, on each store."""

import asyncio
import re
from datetime import timedelta
from pathlib import Path

import asyncpg
import pytest
from playwright.async_api import expect

import harness_replay as hr
from harness_replay import operations
from tests.web.agents import calling
from tests.web.support import damage, eventually

FIRST_ROW = """() => [...document.querySelectorAll('.page > :not([hidden]) [data-seq]')]
    .find((row) => row.getBoundingClientRect().bottom > scroller.getBoundingClientRect().top)
    .dataset.seq"""


@pytest.fixture
async def store(connect, shared_target):
    return await connect(shared_target)


def steps(count, word="step"):
    return [hr.StepDone(messages=[calling(f"{word} {n}")]) for n in range(count)]


async def press(page, name):
    await page.locator(f"button:text-is({name!r}):visible").click()


async def spoil(target, text):
    if Path(target).is_dir():
        return damage(target, text)
    database = await asyncpg.connect(target)
    change = "UPDATE harness_replay.records SET crc = crc # 1 WHERE position($1 IN line) > 0"
    assert await database.execute(change, text.encode()) == "UPDATE 1"
    return await database.close()


async def test_damage_that_was_reached_stays_marked(open_page, page, connect, shared_target):
    async with await connect(shared_target) as writer, writer.session("chat") as session:
        await session.publish(*steps(3, "early"), *steps(1, "spoilt"))
        await session.publish(*steps(800))
    await spoil(shared_target, "spoilt")
    await open_page(await connect(shared_target))
    await expect(page.locator("#status")).to_have_text("Live")
    await press(page, "Show earlier")
    await expect(page.locator("#banner")).to_contain_text("damaged at seq 5 ")
    await page.get_by_role("link", name="Read the part before it").click()
    await expect(page.locator(".message .text")).to_have_text(["early 0", "early 1", "early 2"])
    await press(page, "Live")
    await expect(page.locator(".message .text").last).to_have_text("step 799")
    await expect(page.locator("#status")).to_have_text("Damaged")
    await press(page, "Damaged")
    await page.reload()
    await expect(page.locator("#status")).to_have_text("Damaged")
    await expect(page.locator("#sessions .state")).to_have_text("damaged")


async def test_what_began_before_the_window_is_still_there(open_page, page, store):
    session = await store.session("chat")
    async with session.turn("Research it") as turn:
        gate = await turn.open_gate("k", "Asked long ago")
        async with turn.subagent("r", name="researcher") as sub:
            await sub.publish(*steps(400))
    await open_page(store)
    await expect(page.locator(".turn .turn .agent")).to_have_text("researcher")
    await page.keyboard.press("[")
    await expect(page.locator("#status")).to_contain_text("As of seq")
    await expect(page.locator(".gate button")).to_have_count(0)
    await expect(page.locator(".gate.open")).to_contain_text("Asked long ago")
    await store.answer("chat", gate.id, "deny")
    await page.reload()
    await expect(page.locator(".gate.open")).to_contain_text("Asked long ago")
    await press(page, "Live")
    await expect(page.locator(".gate.closed")).to_contain_text("deny")


async def test_a_long_turn_reads_in_both_directions_and_keeps_the_place(open_page, page, store):
    async with store.session("chat") as session, session.turn("Go") as turn:
        events = []
        for n in range(330):
            events += [
                hr.StepDone(messages=[calling("", hr.ToolCallBlock("call_0", f"tool_{n}"))]),
                hr.ToolStarted(key=f"k{n}", name=f"tool_{n}", tool_call_id="call_0"),
                hr.ToolFinished(key=f"k{n}", outcome="done", tool_call_id="call_0"),
                hr.StepDone(messages=[hr.Message.tool_result("call_0", "ok")]),
            ]
        await turn.publish(*events)
    await open_page(store)
    names, every = page.locator(".tool .name"), [f"tool_{n}" for n in range(330)]
    for _ in range(4):
        await expect(names.last).to_have_text("tool_329")
        first = await names.first.text_content()
        await press(page, "Show earlier")
        await expect(names.first).not_to_have_text(first)
        await expect(names.filter(has_text=re.compile(f"^{first}$"))).to_be_in_viewport()
    assert await names.all_text_contents() == every
    await expect(page.locator("#status")).to_have_text("Live")

    place = await page.evaluate(FIRST_ROW)
    await press(page, "Events")
    await expect(page.locator("#events")).to_be_visible()
    assert abs(int(await page.evaluate(FIRST_ROW)) - int(place)) < 4
    await press(page, "Transcript")
    await expect(page.locator("#transcript")).to_be_visible()
    assert await page.evaluate(FIRST_ROW) == place

    field = page.locator("#seq")
    await field.fill("1,234")
    await field.press("Enter")
    await expect(page.locator("#status")).to_have_text("As of seq 1,234")
    await expect(names.last).to_have_text("tool_307")
    await page.go_back()
    await expect(names.last).to_have_text("tool_329")
    assert await page.evaluate(FIRST_ROW) == place

    await press(page, "Live")
    await press(page, "Go to the start")
    for _ in range(4):
        await expect(names.first).to_have_text("tool_0")
        count = await names.count()
        await press(page, "Show later")
        await expect(names).not_to_have_count(count)
    assert await names.all_text_contents() == every


async def test_the_seq_field_shows_the_real_position(open_page, page, store):
    session = await store.session("chat")
    await session.publish(*steps(3))
    await open_page(store, "session=chat&at=999999")
    field, status = page.get_by_label("seq", exact=True), page.locator("#status")
    await expect(status).to_have_text("Live")
    await expect(field).to_have_value("4")
    for key in ("End", "7", "Backspace"):
        await field.press(key)
    await session.publish(*steps(1))
    await expect(field).to_have_value("5")
    for typed, shown, label in (
        ("2", "2", "As of seq 2"),
        ("soon", "2", "As of seq 2"),
        ("999,999", "5", "Live"),
    ):
        await field.fill(typed)
        await field.press("Enter")
        await expect(field).to_have_value(shown)
        await expect(status).to_have_text(label)


async def test_a_lost_race_and_refused_calls_are_named(open_page, page, store):
    session = await store.session("chat")
    async with session.turn("Go") as turn:
        await turn.step(calling("", *(hr.ToolCallBlock(name, name) for name in "abc")))
        contested = await turn.open_gate("a", "Run a?", tool_call_id="a")
        await turn.open_gate("b", "Run b?", tool_call_id="b", deadline=timedelta(milliseconds=50))
        await turn.open_gate("c", "Run c?", tool_call_id="c")
        await turn.open_gate("name", "Your name?", actions=["answer"])
    await open_page(store)
    await page.get_by_label("Your answer").fill("   ")
    await press(page, "Answer")
    await expect(page.get_by_text("Type an answer first.")).to_be_visible()

    async def another_comes_first(route):
        await store.answer("chat", contested.id, "deny", by="grace")
        await route.continue_()

    await page.route("**/answer?*", another_comes_first)
    await page.get_by_role("group", name="Run a?").get_by_role("button", name="Approve").click()
    await expect(page.locator(".tool .pill")).to_have_text(["denied", "expired", "waiting"])
    await press(page, "Interrupt")
    await expect(page.locator(".tool .pill")).to_have_text(["denied", "expired", "interrupted"])
    await expect(page.locator("#notice")).to_contain_text(
        "Your answer “approve” to “Run a?” did not count: grace answered “deny” first."
    )


async def test_trouble_is_told_in_words_and_goes_when_it_is_over(
    viewer, page, store, shared_target
):
    ids = [f"{'customer-support-' * 4}{n}{'-of-the-europe-region' * 3}" for n in (1, 2)]
    for session_id in ids:
        async with store.session(session_id) as session:
            await session.open_gate("k", "Go?")
    server = await viewer(shared_target)
    assert (await page.goto(server.url)).status == 403
    await expect(page.locator("h1")).to_have_text("This link does not open the viewer")
    await page.goto(f"{server.link}#session=nothing")
    await expect(page.locator("#status")).to_have_text("No such session")
    shown = page.locator("#sessions .id")
    await expect(shown).to_have_text(ids[::-1])
    assert await shown.first.evaluate("id => id.scrollWidth <= id.clientWidth")

    await shown.last.click()
    await expect(page.locator("#status")).to_have_text("Live")
    await page.route("**/*", lambda route: route.abort())  # Any reply would clear the words.
    await press(page, "Approve")
    await expect(page.locator(".problem")).to_have_text("The server does not answer.")
    await page.unroute_all()
    await expect(page.locator(".problem")).to_have_text("")

    await operations.delete_session(store, ids[0])
    await expect(page.locator("#empty")).to_have_text("This session was deleted.")
    await page.reload()
    await expect(page.locator("#status")).to_have_text("Deleted")
    await expect(page.locator("#banner")).to_be_hidden()


async def test_a_reader_sees_a_writer_die_and_asks_little(
    open_page, page, connect, shared_target, worker
):
    writer = await worker()
    await writer.client.post("/sessions/chat/turns", json={"turn_id": "t", "prompt": "slow"})
    await open_page(await connect(shared_target, read_only=True), agent=None)
    await expect(page.locator(".message.assistant").first).to_contain_text("One moment.")
    await expect(page.locator(".turn-head .pill")).to_have_text("running")
    await expect(page.locator("#status")).to_have_text("Live")
    await page.evaluate("""() => {
        const fetchNow = fetch;
        window.asked = [];
        window.fetch = (...request) => (asked.push(performance.now()), fetchNow(...request));
    }""")

    async def last_gap():
        times = await page.evaluate("asked")
        return len(times) > 2 and times[-1] - times[-2]

    assert await eventually(last_gap) >= 2000
    await asyncio.to_thread(writer.kill)
    await expect(page.locator(".turn-head .pill")).to_have_text("writer died")
    await expect(page.locator("#sessions .state")).to_have_text(re.compile("stuck"))
