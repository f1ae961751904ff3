"""An application's own events, and small helpers for reading."""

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
