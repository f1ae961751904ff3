"""Adds stored samples of today's notes. Never replace an old one: it must always open.

python -m tests.integrations.write_samples VERSION
"""

import asyncio
import sys
from pathlib import Path

import harness_replay as hr
from harness_replay.operations import export_session
from tests.integrations.shops import SHOPS, approve_all

SAMPLES = Path(__file__).parent / "samples"


async def write(framework, path):
    """A finished turn, then one with a finished lookup and a refund that waits."""
    shop = SHOPS[framework]()
    async with hr.connect("memory:") as harness:
        async with harness.session("chat") as session:
            await shop.run(session, "refund:1")
            await approve_all(session)
            await shop.run(session)
            if framework == "openai_agents":
                from harness_replay.integrations.openai_agents import JournalSession

                await JournalSession(session).add_items([{"role": "user", "content": "oops"}])
                await JournalSession(session).pop_item()
                await shop.run(session, "lookup:2 refund:3")
            else:
                live = session.subscribe()
                run = asyncio.create_task(
                    shop.run(session, ["please lookup:2 refund:3 now"], wait=True)
                )
                async for event, _ in live:
                    if isinstance(event, hr.ToolFinished):
                        break
                run.cancel()
                await asyncio.wait([run])
        await export_session(harness, "chat", path)


if __name__ == "__main__":
    for name in SHOPS:
        asyncio.run(write(name, SAMPLES / f"{name}.{sys.argv[1]}.jsonl"))
