"""examples/chat_ui in Chromium, on examples/chat_server.py."""

import base64
import os
import re
import shutil
import subprocess

import httpx
import pytest
from playwright.async_api import async_playwright, expect

from harness_replay import operations
from tests.support import programs
from tests.support.folders import built_once
from tests.support.postgres import free_port
from tests.web.browser import launch_chromium
from tests.web.pages import npm_install
from tests.web.support import PATIENCE_SECONDS, ROOT, client_for, eventually

EXAMPLES = ROOT / "examples"
PIXEL = base64.b64decode("R0lGODlhAQABAIAAAP8AAAAAACwAAAAAAQABAAACAkQBADs=")

expect.set_options(timeout=PATIENCE_SECONDS * 1000)


def vite(*arguments):
    return [programs.require("node"), "node_modules/vite/bin/vite.js", *arguments]


def build_examples(folder):
    for name in ("chat_server.py", "chat_agent.py"):
        shutil.copy(EXAMPLES / name, folder)
    page = npm_install(EXAMPLES / "chat_ui", folder / "chat_ui")
    subprocess.run(vite("build"), cwd=page, check=True)


@pytest.fixture(scope="session")
def examples(tmp_path_factory):
    return built_once(tmp_path_factory, "examples", build_examples)


async def get(url):
    async with client_for(url) as client:
        try:
            return (await client.get(url)).is_success
        except httpx.TransportError:
            return False


@pytest.fixture
async def shop(examples, launch, shared_target):
    """The server, with the page on a process of its own so that the server can be killed."""
    page_port = free_port()
    options = ["--store", shared_target, "--page-port", page_port, "--port"]
    server = await launch(lambda port: [examples / "chat_server.py", *options, port], "/api")
    preview = vite("preview", "--port", str(page_port))
    env = {**os.environ, "CHAT_PORT": str(server.port)}
    with subprocess.Popen(
        preview, cwd=examples / "chat_ui", env=env, stdin=subprocess.DEVNULL
    ) as page:
        try:
            server.page_url = f"http://127.0.0.1:{page_port}/"
            await eventually(lambda: get(f"{server.page_url}api/account"))
            yield server
        finally:
            page.kill()


@pytest.fixture
async def browser():
    async with async_playwright() as playwright:
        chromium = await launch_chromium(playwright)
        context, faults = await chromium.new_context(timezone_id="Europe/Oslo"), []
        context.on("weberror", lambda error: faults.append(error.error))
        yield context
        await chromium.close()
    assert faults == []


class Tab:
    def __init__(self, page):
        self.page, self.log = page, page.get_by_role("log")

    @classmethod
    async def at(cls, browser, url, *, deaf=False):
        tab = cls(await browser.new_page())
        if deaf:  # It hears nothing of other tabs, as when it has slept.
            await tab.page.add_init_script("window.EventSource = class { close() {} }")
        await tab.page.goto(url)
        return tab

    async def sign_in(self, name):
        await self.page.get_by_label("Your name").fill(name)
        await self.press("Sign in")

    async def press(self, name):
        await self.page.get_by_role("button", name=name, exact=True).last.click()

    async def send(self, text, button="Send"):
        await self.page.get_by_label("Message", exact=True).fill(text)
        await self.press(button)

    async def shows(self, text):
        await expect(self.log.locator(".reply").last).to_contain_text(text)

    async def at_rest(self):
        await expect(self.page.locator("main")).to_have_attribute("aria-busy", "false")
        return await self.log.inner_text()

    async def check(self, text):
        """Once its last reply has this text, it shows what it shows after a reload."""
        await self.shows(text)
        live = await self.at_rest()
        await self.page.reload()
        assert await self.at_rest() == live


async def test_each_action_leaves_what_a_reload_shows(shop, browser, tmp_path):
    tab = await Tab.at(browser, shop.page_url)
    page = tab.page
    await tab.sign_in("ada")
    await tab.press("New chat")
    await tab.at_rest()
    await tab.send("<b>Hello</b>")
    await tab.check("Fail")
    await expect(tab.log.locator("li strong")).to_have_text("Refund order 7")
    await expect(page.get_by_role("link")).to_have_text("<b>Hello</b>")

    await tab.press("Edit")
    await page.get_by_label("Edited message").fill("Refund order 7")
    await tab.press("Save")
    await tab.check("Refund $40?")
    await page.get_by_label("amount").fill("25")
    await page.get_by_label("Reason").fill("It is used")
    await tab.press("Approve")
    await tab.check("Done: $25")
    await tab.shows("Approved by ada, with amount 25: It is used")

    await tab.press("Regenerate")
    await page.get_by_label("Reason").fill("Once is enough")
    await tab.press("Deny")
    await tab.check("Nothing has changed.")
    await tab.shows("Denied by ada: Once is enough")

    await tab.send("Fail")
    await tab.check("This reply failed.")
    await tab.press("Retry")
    await tab.shows("Try one of these")
    await tab.check("Fail")

    await tab.send("Count")
    await tab.shows("1, 2")
    await tab.press("Stop")
    await tab.check("This reply was stopped.")

    (tmp_path / "pan.gif").write_bytes(PIXEL + bytes(300))
    await page.get_by_label("Attachments").set_input_files(tmp_path / "pan.gif")
    await tab.send("Look")
    await tab.check("Thank you for the attachment.")
    await expect(tab.log.get_by_alt_text("pan.gif")).to_have_js_property("naturalWidth", 1)

    await tab.send("What is my time zone?")
    await tab.check("Your clock is set to Europe/Oslo.")
    assert shop.log.read_text().count("refunded $") == 1

    chat_id = page.url.partition("#")[2]
    await tab.press("Sign out ada")
    await tab.sign_in("eve")
    await expect(page.get_by_text("Choose a chat")).to_be_visible()
    assert (await page.request.get(f"{shop.page_url}api/chat/{chat_id}/messages")).status == 403


async def test_two_tabs_a_queue_and_a_killed_server(shop, browser, shared_target, connect):
    tab = await Tab.at(browser, shop.page_url)
    await tab.sign_in("ada")
    await tab.press("New chat")
    await tab.at_rest()
    await tab.send("Hello")
    await tab.check("Fail")
    other, asleep = [await Tab.at(browser, tab.page.url, deaf=deaf) for deaf in (False, True)]
    await asleep.at_rest()

    await tab.send("Refund order 7")
    await other.shows("Refund $40?")
    await tab.send("Tell a story", "Queue")
    await expect(other.log).to_contain_text("Queued")
    await tab.check("Refund $40?")
    await other.at_rest()
    await other.press("Approve")
    await tab.shows("Once upon")
    shop.kill()
    await shop.start()
    for one in (tab, other):
        await one.check("The end.")
    whole = await tab.at_rest()
    assert (whole.count("Once upon"), whole.count("Done: $40")) == (1, 1)
    assert shop.log.read_text().count("refunded $40") == 1

    await asleep.press("Regenerate")
    await expect(asleep.page.get_by_role("alert")).to_contain_text("the chat has changed")
    await asleep.shows("The end.")
    assert await asleep.at_rest() == await other.at_rest() == whole

    await operations.delete_sessions(await connect(shared_target), owner="ada")
    await expect(other.page.get_by_role("alert")).to_contain_text("deleted")
    await expect(other.log).to_have_count(0)


async def test_one_command_starts_and_stops_both(examples, launch, tmp_path):
    page_port = free_port()
    options = ["--page", "--store", tmp_path / "store", "--page-port", page_port, "--port"]
    server = await launch(lambda port: [examples / "chat_server.py", *options, port])
    await eventually(lambda: get(f"http://127.0.0.1:{page_port}/api/account"))
    await server.terminate()
    assert not await get(f"http://127.0.0.1:{page_port}/")


def test_the_manual_shows_the_pages_own_code():
    manual = (ROOT / "docs" / "ai-sdk.md").read_text()
    snippets = re.findall(r"<!-- (\S+) -->\n```js\n(.*?)^```", manual, re.DOTALL | re.MULTILINE)
    assert len(snippets) == 2
    for path, code in snippets:
        assert code == (ROOT / path).read_text()
