"""What the child processes of these tests run."""

import asyncio
import itertools
import random

import harness_replay as hr
from tests.support.events import EVENTS, Note

LEASE_SECONDS = 2
LAST = "the end"


def _connect(url, lease_seconds=LEASE_SECONDS):
    limits = hr.Limits(lease_seconds=lease_seconds, outage_seconds=90, offload_bytes=2000)
    return hr.connect(url, events=EVENTS, limits=limits)


async def start_together(link, url, name):
    link.tell("ready")
    await link.hear()
    async with _connect(url, 60) as harness, harness.session(name) as session:
        link.tell(await session.publish(Note()))


async def write_until_deposed(link, url):
    """Tells each seq that is acknowledged, and then the error."""
    async with _connect(url, 0.5) as harness, harness.session("chat") as session:
        try:
            while True:
                link.tell(await session.publish(Note(text="old")))
        except hr.HarnessError as error:
            link.tell(type(error))


async def write_when_told(link, url):
    """No renewal is due for long, so only the append itself can find the lease lost."""
    async with _connect(url, 600) as harness, harness.session("chat") as session:
        link.tell(session.last_seq)
        await link.hear()
        try:
            link.tell(await session.publish(Note(text="old")))
        except hr.HarnessError as error:
            link.tell(type(error))


async def write_through_trouble(link, url, names, seed):
    """Takes turns at the sessions with other writers. At the end, tells what was acknowledged."""
    dice, acknowledged = random.Random(seed), []
    told_to_stop = asyncio.create_task(link.hear())

    def new_batch():
        sizes = dice.choices([10, 3000], [9, 1], k=dice.randint(1, 3))
        return [Note(text="doubtful".ljust(size)) for size in sizes]

    async def visit(harness, name, batches):
        while batches:
            try:
                async with harness.session(name, wait=90) as session:
                    while batches:
                        seq = await session.publish(*batches[0])
                        acknowledged.append((name, seq, [e.event_id for e in batches.pop(0)]))
            except (hr.LeaseLostError, hr.WriteError):
                continue  # As the errors advise: open it again, and publish the same events.

    async with _connect(url) as harness:
        for name in itertools.cycle(names):
            await visit(harness, name, [new_batch() for _ in range(5)])
            if told_to_stop.done():
                break
    link.tell(acknowledged)


async def watch_through_trouble(link, url, names):
    async def watch(harness, name):
        seen = []
        async with harness.watch(name) as stream:
            async for event, seq in stream:
                seen.append((seq, event.event_id))
                if event.text == LAST:
                    break
        return seen

    async with _connect(url) as harness:
        link.tell("watching")
        link.tell(await asyncio.gather(*(watch(harness, name) for name in names)))
