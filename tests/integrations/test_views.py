"""Sessions of all three frameworks in `show`, in the viewer and in the AI SDK's own client."""

# The imported fixtures come back as parameters.
# ruff: noqa: F811

import asyncio

import pytest
from click.testing import CliRunner
from playwright.async_api import async_playwright, expect

from harness_replay.cli import main
from harness_replay.web import create_app
from tests.integrations.shops import approve_all, prompts
from tests.web.browser import launch_chromium
from tests.web.conftest import host, installed  # noqa: F401
from tests.web.server import anyone
from tests.web.test_ai_sdk import chat_at  # noqa: F401

SHOWN = ["refund:7", "Let me check.", "Run refund?", "refund 7 ok", "All done."]


@pytest.fixture(params=["pydantic_ai", "openai_agents", "langgraph"])
def framework(request):
    return request.param


@pytest.fixture
async def recorded(shop, harness):
    async with harness.session("chat") as session:
        await shop.run(session, "refund:7")
        await approve_all(session)
        await shop.run(session)


def check(text):
    places = [text.index(words) for words in SHOWN]
    assert (places[:2], places[-1]) == (sorted(places)[:2], max(places))
    assert [text.count(words) for words in SHOWN] == [1] * len(SHOWN)
    assert "SECRET" not in text


async def test_show(recorded, target):
    shown = await asyncio.to_thread(CliRunner().invoke, main, ["show", target, "chat"])
    check(shown.output)
    assert 'refund({"order": 7})' in shown.output


async def test_the_viewer(recorded, harness, host):
    client = await host(create_app(harness, authorize=anyone, viewer=True))
    async with async_playwright() as playwright, await launch_chromium(playwright) as browser:
        page = await browser.new_page()
        await page.goto(f"{str(client.base_url).removesuffix('/')}/#session=chat")
        await expect(page.locator("body")).to_contain_text("All done.", timeout=60_000)
        await page.locator("details.tool > summary").click()
        await expect(page.locator("details.tool")).to_contain_text("refund 7 ok")
        check(await page.inner_text("body"))


async def test_the_ai_sdk_sends_approves_and_reloads(shop, framework, harness, host, chat_at):
    chat = await chat_at(await host(create_app(harness, authorize=anyone, agent=shop.run)))
    await chat.finish("send", {"text": "refund:7"})
    assert chat.reply == ["Let me check. ", ("tool-refund", "approval-requested", None)]
    await chat.respond()
    paid = ("tool-refund", "output-available", "refund 7 ok")
    assert chat.reply == ["Let me check. ", paid, "All done. "]
    await chat.check_reload()

    await chat.finish("send", {"text": "refund:8"})
    await chat.respond(False)
    assert chat.reply[1][:2] == ("tool-refund", "output-denied")
    assert (shop.ran, prompts(shop)) == (["refund:7"], ["refund:7", "refund:8"])

    await chat.finish("send", {"text": "hello"})
    await chat.finish("regenerate")
    assert chat.reply == ["Hello there. "]
    if framework != "langgraph":  # Its history is its saver's.
        assert prompts(shop) == ["refund:7", "refund:8", "hello"]
