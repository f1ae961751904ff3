"""Makes docs/viewer.png: `python -m tests.web.screenshot [FOLDER]`.

With a folder, it writes the dark, narrow and raw views there too.
"""

import asyncio
import socket
import sys
import tempfile
from datetime import timedelta

from playwright.async_api import async_playwright

import harness_replay as hr
from harness_replay.web import loopback
from tests.web.agents import calling
from tests.web.browser import launch_chromium
from tests.web.support import ROOT


async def stage(harness):
    for session_id in ("onboarding-faq", "invoice-2291", "release-notes"):
        async with harness.session(session_id) as session:
            for _ in range(len(session_id) // 3):
                async with session.turn("Hello") as turn:
                    await turn.step("Hello.")
    async with harness.session("deploy-staging") as session, session.turn("Deploy") as turn:
        await turn.open_gate("deploy", "Deploy to staging?", deadline=timedelta(hours=1))
    running = await harness.session("weekly-report")
    await running.turn("Write the weekly report").__aenter__()

    session = await harness.session("support-4812")
    async with session.turn("The pan from order 7 arrived cracked. Can I get a refund?") as turn:
        await turn.step(
            [
                calling(
                    "Sorry about that. I will look up the order and check the returns policy.",
                    hr.ToolCallBlock("c1", "look_up_order", {"order": 7}),
                ),
                hr.Message.tool_result("c1", '{"item": "Cast-iron pan", "paid": 40}'),
            ]
        )
        async with turn.subagent("policy", name="returns-policy") as sub:
            search = hr.ToolCallBlock("c1", "search_docs", {"query": "damaged on arrival"})
            await sub.step([calling("", search), hr.Message.tool_result("c1", "Returns, 4.2")])
            await sub.step("Goods damaged on arrival are refunded in full within 30 days.")
        refund = hr.ToolCallBlock("c2", "refund", {"order": 7, "amount": 40})
        await turn.step(calling("The order is 6 days old, so it can be refunded in full.", refund))
        body = "Order 7: cast-iron pan, damaged on arrival."
        await turn.open_gate("refund", "Refund $40?", body, tool_call_id="c2")


async def main(folder=None):
    with tempfile.TemporaryDirectory() as store, socket.create_server(("127.0.0.1", 0)) as listener:
        link = f"http://127.0.0.1:{listener.getsockname()[1]}/?token=t#session=support-4812"
        async with hr.connect(store) as harness, async_playwright() as playwright:
            await stage(harness)
            ready = asyncio.Event()
            serving = asyncio.create_task(loopback.serve(harness, listener, "t", (), ready.set))
            await ready.wait()
            browser = await launch_chromium(playwright)

            async def shoot(target, width=1180, scheme="light", fragment="", sign=".gate.open"):
                size = {"width": width, "height": 700}
                page = await browser.new_page(
                    viewport=size, color_scheme=scheme, device_scale_factor=1.5
                )
                await page.goto(link + fragment)
                await page.wait_for_selector(sign)
                await page.wait_for_selector(".status.live")
                await page.wait_for_selector("#sessions a", state="attached")
                await page.screenshot(path=target)
                await page.close()

            await shoot(ROOT / "docs" / "viewer.png")
            if folder:
                await shoot(f"{folder}/dark.png", scheme="dark")
                await shoot(f"{folder}/narrow.png", width=390)
                await shoot(f"{folder}/raw.png", fragment="&tab=events", sign=".raw")
            await browser.close()
            serving.cancel()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
