"""One run of a shop in a process of its own, for the tests that kill it.

python -m tests.integrations.worker '{"framework": ..., "target": ..., "ledger": ..., ...}'
"""

import asyncio
import json
import os
import signal
import sys

import harness_replay as hr
from tests.integrations.shops import make_shop, next_gate


async def die():
    os.kill(os.getpid(), signal.SIGKILL)


async def main(framework, target, ledger, prompt=None, approve=None, die_at=None, **options):
    shop = make_shop(framework, os.path.dirname(ledger))

    async def refund():
        with open(ledger, "a") as file:
            file.write("refund\n")
        if die_at == "refund":
            await die()

    async def die_at_the_gate(live):
        await next_gate(live)
        await die()

    shop.hooks = {die_at: die, "refund": refund}
    async with hr.connect(target, limits=hr.Limits(lease_seconds=2)) as harness:
        if options.pop("race", False):
            print("ready", flush=True)
            sys.stdin.readline()
        report = {"answered": False, "output": None}
        if approve:
            try:
                await harness.answer("chat", approve, "approve")
                report["answered"] = True
            except hr.GateNotOpenError:
                pass  # Resume all the same, as a careless caller would.
        async with harness.session("chat", wait=60) as session:
            if die_at == "gate":
                report["watcher"] = asyncio.create_task(die_at_the_gate(session.subscribe()))
            try:
                report["output"] = await shop.run(session, prompt, **options)
            except hr.NothingToResumeError:
                report["output"] = "nothing to resume"
            if die_at == "paused":
                await die()
        print(json.dumps(report))


if __name__ == "__main__":
    asyncio.run(main(**json.loads(sys.argv[1])))
