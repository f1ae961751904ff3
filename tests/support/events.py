"""An application's own events, and small helpers for reading."""

import asyncio
from typing import Any

import harness_replay as hr


class Note(hr.Event, tag="test.note", kw_only=True):
    text: str = ""
    data: Any = None


class Ping(hr.EphemeralEvent, tag="test.ping", kw_only=True):
    text: str = ""


EVENTS = [Note, Ping]


async def collect(iterator):
    return [item async for item in iterator]


async def take(iterator, count):
    return [await anext(iterator) for _ in range(count)]


async def until(stream, kind):
    """The deliveries up to and including the first event of this class."""
    seen = [await anext(stream)]
    while not isinstance(seen[-1].event, kind):
        seen.append(await anext(stream))
    return seen


async def records(harness, session_id):
    return await collect(await harness.store.open_internal_record_replayer(session_id).open())


def texts(deliveries):
    return [event.text for event, _ in deliveries]


def types(deliveries):
    return [event.type for event, _ in deliveries]


async def history(harness, session_id="chat", after=0):
    return await collect(harness.history(session_id, after))


async def read_to_error(iterator):
    """What an iterator yields, and the error of ours that ends it, if any."""
    items = []
    try:
        async for item in iterator:
            items.append(item)
    except hr.HarnessError as error:
        return items, error
    return items, None


async def cancel_after(turns, awaitable):
    """Cancel an awaitable after so many turns of the loop. Gives [its result], or []."""
    task = asyncio.ensure_future(awaitable)
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    return [] if task.cancelled() else [task.result()]


async def eventually(check):
    """Poll for a state that no event announces. The test's timeout ends a hopeless wait."""
    while not (result := await check()):
        await asyncio.sleep(0.005)
    return result
