"""The viewer, in Chromium."""

import asyncio
import re

from playwright.async_api import expect

import harness_replay as hr
from tests.looprig.stores import SAMPLES, needs_samples
from tests.support.events import Note
from tests.web.agents import FIRST_HALF, SENTENCE, calling
from tests.web.support import damage, start

MARKUP = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'><b>bold</b>"


def replies(page):
    return page.locator(".message.assistant .text")


async def test_a_reload_mid_sentence_shows_the_sentence_once(worker, page, agent):
    server = await worker()
    await start(server.client, "slow")
    await page.goto(f"{server.url}/#session=chat")
    await expect(replies(page)).to_have_text(["One moment.", FIRST_HALF])
    await page.reload()
    await expect(replies(page)).to_have_text(["One moment.", FIRST_HALF])
    # Not even for one paint, as the draft gives way to its stored step.
    await page.evaluate("""() => {
        window.counts = new Set();
        new MutationObserver(() => counts.add(document.body.innerText.split("quick").length - 1))
            .observe(document.body, { subtree: true, childList: true });
    }""")
    agent.release()
    await expect(replies(page)).to_have_text(["One moment.", SENTENCE])
    agent.release("finish")
    await expect(page.locator(".turn-head .pill")).to_have_text("done")
    await expect(replies(page)).to_have_text(["One moment.", SENTENCE])
    assert await page.evaluate("[...counts]") == [1]


async def test_a_turn_on_one_worker_is_watched_and_approved_through_another(worker, page, agent):
    one, two = await asyncio.gather(worker(), worker())
    await page.goto(f"{two.url}/#session=chat")
    await expect(page.locator("#status")).to_have_text("No such session")
    await start(one.client, "refund")
    await page.get_by_role("button", name="Approve").click()
    await expect(replies(page)).to_have_text(["Let me check.", "Refunded."])
    await expect(page.locator(".tool .pill")).to_have_text("done")
    assert agent.noted("refund") == [one.pid]


async def test_killing_the_server_and_starting_it_again_needs_no_reload(worker, page, agent):
    server = await worker()
    await start(server.client, "refund")
    await page.goto(f"{server.url}/#session=chat")
    await page.get_by_label("Note (optional)").fill("typed before")
    server.kill()
    await expect(page.locator("#status")).to_have_text("Reconnecting")
    await server.start()
    await expect(page.locator("#status")).to_have_text("Live")
    await page.get_by_role("button", name="Approve").click()
    await expect(replies(page)).to_have_text(["Let me check.", "Refunded."])
    await expect(page.locator(".verdict")).to_contain_text("typed before")
    assert agent.noted("refund") == [server.pid]


async def test_serve_shows_markup_as_text_and_its_link_outlives_a_kill(
    viewer, page, connect, shared_target
):
    session_id = f"{MARKUP}/%2F?#"
    session = await (await connect(shared_target)).session(session_id)
    async with session.turn(MARKUP) as turn:
        media = [
            hr.MediaBlock("image/svg+xml", MARKUP.encode()),
            hr.MediaBlock("image/png", url="x"),
        ]
        call = hr.ToolCallBlock("c", MARKUP, {MARKUP: MARKUP})
        await turn.step([calling(MARKUP, call, *media), hr.Message.tool_result("c", MARKUP)])
        await turn.publish(Note(text=MARKUP))
        await turn.open_gate("k", MARKUP, "pay \u202e001", actions=[MARKUP])
    server = await viewer(shared_target)
    await page.goto(server.link)
    await page.locator("#sessions a").click()
    await expect(page.locator("h1#title")).to_have_text(session_id)
    await expect(page.locator(".message .text")).to_have_text([MARKUP, MARKUP])
    await expect(page.locator(".gate .text")).to_have_text("pay \\u202e001")

    server.kill()
    await expect(page.get_by_role("alert").first).to_contain_text("Reconnecting")
    await session.publish(Note(text="while it was down"))
    await server.start()
    await expect(page.locator(".event .preview").last).to_contain_text("while it was down")
    await page.get_by_role("button", name="Events").click()
    await page.locator(".raw summary").first.click()
    await expect(page.locator(".raw pre")).to_contain_text(MARKUP)
    assert await page.locator("main :is(script, img, b), #sessions :is(img, b)").count() == 0
    assert await page.evaluate("window.ran") is None


async def test_it_works_by_keyboard_and_goes_back_to_any_seq(open_page, page, memory):
    client = await open_page(memory, "")
    await start(client, "refund")
    await expect(page.locator("#sessions .state")).to_have_text("waiting")
    await page.keyboard.press("j")
    await expect(page.locator(".gate.open")).to_be_visible()
    # Enter in the note approves nothing, and its letters are no shortcuts.
    for key in ("g", "Tab", *"jel", "Enter", "Tab", "Tab", "Enter"):
        await page.keyboard.press(key)
    await expect(replies(page)).to_have_text(["Let me check.", "Declined."])
    await expect(page.locator(".said")).to_have_text("jel")
    await expect(page.locator(".turn-head .pill")).to_have_text("done")

    await page.keyboard.press("[")
    await expect(page.locator(".turn-head .pill")).to_have_text("running")
    opened = [seq async for e, seq in memory.history("chat") if isinstance(e, hr.GateOpened)]
    await page.get_by_label("seq", exact=True).fill(str(opened[0]))
    await page.keyboard.press("Enter")
    await expect(page.locator("#status")).to_have_text(f"As of seq {opened[0]}")
    await expect(replies(page)).to_have_text(["Let me check."])
    await expect(page.locator(".gate.open")).to_be_visible()
    assert await page.locator(".gate button").count() == 0
    for key in ("Escape", "l", "e"):
        await page.keyboard.press(key)
    await expect(page.locator(".raw .name").last).to_have_text("TurnDone")


async def test_it_follows_the_colour_scheme_and_fits_a_phone(open_page, page, memory):
    client = await open_page(memory)
    await start(client, "echo " + "x" * 500)
    await page.set_viewport_size({"width": 360, "height": 640})
    await expect(replies(page)).to_have_count(1)
    assert await page.evaluate("scroller.scrollWidth + document.body.scrollWidth") <= 2 * 360
    for scheme, colour in (("light", "rgb(255, 255, 255)"), ("dark", "rgb(21, 23, 28)")):
        await page.emulate_media(color_scheme=scheme)
        await expect(page.locator("body")).to_have_css("background-color", colour)


async def test_sub_agents_repeated_call_ids_and_retractions(open_page, page, memory):
    client = await open_page(memory)
    await start(client, "delegate")
    await page.get_by_role("button", name="Approve").click()
    await expect(page.locator("#sessions .state")).to_have_text("idle")
    async with memory.session("chat") as session, session.turn("again") as turn:
        wrong = hr.StepDone(messages=[calling("wrong", hr.ToolCallBlock("c1", "dropped"))])
        await turn.publish(wrong)
        await expect(replies(page).last).to_have_text("wrong")
        await turn.publish(hr.MessagesRetracted(event_ids=[wrong.event_id]))
        await turn.step(calling("right", hr.ToolCallBlock("c1", "other")))
    await expect(replies(page)).to_have_text(["Searching.", "Found it.", "Here it is.", "right"])
    await expect(page.locator(".turn .turn .agent")).to_have_text("researcher")
    await expect(page.locator(".tool .name")).to_have_text(["research", "search", "other"])
    await expect(page.locator(".tool .pill")).to_have_text(["done", "done", "never started"])


async def test_a_long_session_opens_from_its_end_and_keeps_an_old_gate(open_page, page, memory):
    async with memory.session("chat") as session:
        await session.open_gate("k", "Asked long ago")
        for thousand in range(0, 100_000, 1000):
            steps = (hr.StepDone(messages=[calling(f"{thousand + n}")]) for n in range(1000))
            await session.publish(*steps)
    sizes = []
    page.on("response", lambda response: sizes.append(response.headers.get("content-length", 0)))
    await open_page(memory)
    await expect(replies(page).last).to_have_text("99999")
    await expect(page.locator(".gate.open")).to_contain_text("Asked long ago")
    shown = await replies(page).count()
    assert shown < 500 and max(map(int, sizes)) < 100_000
    await page.get_by_role("button", name="Show earlier").click()
    await expect(replies(page)).to_have_count(shown + 300)
    await page.get_by_role("button", name="Approve").click()
    await expect(page.locator(".gate.open")).to_have_count(0)
    await page.get_by_label("seq", exact=True).fill("50003")
    await page.keyboard.press("Enter")
    await expect(replies(page).last).to_have_text("49999")


async def test_damage_is_named_after_what_is_intact(open_page, page, connect, tmp_path):
    async with await connect(tmp_path / "s") as writer, writer.session("chat") as session:
        for text in ("intact", "spoilt", "later"):
            await session.publish(hr.StepDone(messages=[calling(text)]))
    damage(tmp_path / "s", "spoilt")
    await open_page(await connect(tmp_path / "s"))
    await expect(page.locator("#banner")).to_have_text(re.compile("damaged at seq 3 "))
    await expect(page.locator("#status")).to_have_text("Damaged")
    await expect(replies(page)).to_have_text(["intact"])


async def test_an_event_source_resumes_by_itself_and_stops_at_lasting_trouble(worker, page, agent):
    server = await worker()
    await start(server.client, "echo")
    await page.goto(f"{server.url}/sessions")
    await page.evaluate("""() => {
        window.seen = [];
        window.sources = [0, 999].map((n) => new EventSource(`sessions/chat/events?after=${n}`));
        sources[0].onmessage = ({ data }) => seen.push(JSON.parse(data).type);
        sources[1].addEventListener("failure", ({ data }) => (window.failure = JSON.parse(data)));
    }""")
    await page.wait_for_function("seen.length == 3 && sources[1].readyState == EventSource.CLOSED")
    assert await page.evaluate("failure.error") == "ReplayGapError"
    await server.terminate()
    await server.start()
    await start(server.client, "echo", turn_id="t2")
    await page.wait_for_function("seen.length >= 6")
    assert await page.evaluate("seen") == ["TurnStarted", "StepDone", "TurnDone"] * 2


async def test_a_reader_gets_no_buttons(open_page, page, memory):
    async def reader(request, session_id, action):
        return action in ("list", "read")

    async with memory.session("chat") as session, session.turn("hi") as turn:
        await turn.open_gate("k", "Go?")
    await open_page(memory, authorize=reader)
    await expect(page.locator(".gate.open")).to_be_visible()
    assert await page.get_by_role("button", name=re.compile("Approve|Interrupt")).count() == 0


@needs_samples
async def test_a_store_that_go_wrote(open_page, page, connect):
    harness = await connect(f"looprig:{SAMPLES / 'real-run'}")
    (info,) = await harness.sessions()
    client = await open_page(harness, f"session={info.id}", agent=None)
    tools = ["Pantry", "Ask", "WriteFile", "StartAgent", "WriteFile"]
    await expect(page.locator(".tool .name")).to_have_text(tools)
    await expect(page.locator(".turn .turn .message .text").last).to_have_text("Flatbread.")
    await expect(page.locator(".gate.open")).to_have_count(1)
    assert await page.locator(".gate button").count() == 0
    messages = (await client.get(f"/chat/{info.id}/messages")).json()
    parts = [part for message in messages for part in message["parts"]]
    names = [part["type"][5:] for part in parts if part["type"].startswith("tool-")]
    assert ([name for name in names if name != "approval"], names.count("approval")) == (tools, 4)
    assert [message["role"] for message in messages].count("user") == 7


async def test_a_window_is_bounded_in_bytes_and_begins_with_a_turn(serve, memory):
    async with memory.session("chat") as session:
        for _ in range(3):
            async with session.turn("hi") as turn:
                for _ in range(5):
                    await turn.step("x" * 1000)
    for page_bytes, steps, continued in ((10**6, 5, False), (3500, 2, True)):
        client = await serve(memory, viewer=True, page_bytes=page_bytes)
        view = (await client.get("/sessions/chat/view?events=4")).json()
        (turn,) = view["items"]
        assert (view["earlier"], turn["continued"], turn["status"]) == (True, continued, "done")
        assert [item["role"] for item in turn["items"]].count("assistant") == steps
