"""Makes docs/viewer.png: `python -m tests.web.screenshot [FOLDER]`.

With a folder, it writes the dark and narrow views, and those of other parts, there too.
"""

import asyncio
import socket
import sys
import tempfile

from playwright.async_api import async_playwright

import harness_replay as hr
from harness_replay.web import loopback
from tests.web.browser import launch_chromium
from tests.web.coding import Coder
from tests.web.support import ROOT

SESSIONS = {
    "run-2281": ("Upgrade to SQLAlchemy 2", "lin"),
    "run-2284": ("Flaky login test", "sam"),
    "run-2287": ("Release notes for 4.2", "lin"),
    "run-2290": ("Retry webhooks with backoff", "sam"),
    "run-2291": ("Coupon totals are a cent off", "ada"),
}


async def stage(harness):
    for session_id, (title, owner) in SESSIONS.items():
        await harness.update_session(session_id, title=title, owner=owner)
        coder = Coder(pace=1 if session_id == "run-2291" else 0)
        async with harness.session(session_id) as session:
            await coder.fix(harness, session)
            if session_id == "run-2287":
                await coder.fail(session)
            elif session_id == "run-2290":
                await coder.push(session)


async def tour(page, folder):
    async def shoot(name, fragment, *clicks, sign):
        await page.evaluate("fragment => { location.hash = fragment }", fragment)
        for click in clicks:
            await page.locator(click).last.click()
        await page.locator(sign).last.scroll_into_view_if_needed()
        await page.screenshot(path=f"{folder}/{name}.png")

    await page.set_viewport_size({"width": 1280, "height": 860})
    await page.emulate_media(color_scheme="dark")
    edit = ".tool:has-text('edit_file') summary"
    changed = (".model summary", "button:text('What changed')")
    await shoot("dark", "session=run-2291", edit, *changed, sign=".change")
    await shoot("approvals", "view=approvals&q=rounded", sign="mark")
    await page.emulate_media(color_scheme="light")
    await shoot(
        "failed", "session=run-2287&show=failed", ".model.model:has(.failed) summary", sign=".pane"
    )
    await shoot("events", "session=run-2287&tab=events", sign=".raw")
    await page.set_viewport_size({"width": 390, "height": 800})
    await shoot("narrow", "session=run-2290", sign=".gate.open")
    await shoot("narrow-timeline", "session=run-2291", ".row:has-text('Turn') button", sign=".bars")
    await shoot("narrow-list", "", sign="#sessions .state")


async def main(folder=None):
    with tempfile.TemporaryDirectory() as store, socket.create_server(("127.0.0.1", 0)) as listener:
        link = f"http://127.0.0.1:{listener.getsockname()[1]}/?token=t#session=run-2291"
        async with hr.connect(store) as harness, async_playwright() as playwright:
            await stage(harness)
            ready = asyncio.Event()
            serving = asyncio.create_task(
                loopback.serve(harness, listener, "t", (), ready.set, inspect=True)
            )
            await ready.wait()
            browser = await launch_chromium(playwright)
            size = {"width": 1280, "height": 1190}
            page = await browser.new_page(viewport=size, device_scale_factor=1.25)
            page.on("pageerror", print)
            await page.goto(link)
            await page.get_by_role("button", name="Timeline").first.click()
            for sign in (".bars", ".status.live", "#sessions a"):
                await page.wait_for_selector(sign)
            await page.screenshot(path=ROOT / "docs" / "viewer.png")
            if folder:
                await tour(page, folder)
            await browser.close()
            serving.cancel()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
