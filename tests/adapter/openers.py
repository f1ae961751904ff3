"""Replay openers that let a test step into a repair."""

import asyncio


class Spy:
    """Wraps a store. `on_open()` runs once a cursor is open; `on_item(delivery)` may replace it."""

    def __init__(self, store):
        self.store = store
        self.opened_at = []
        self.open_cursors = 0
        self.on_open = self.on_item = None
        self.cursor_opened = asyncio.Event()

    def open_event_replayer(self, session_id, request):
        self.opened_at.append(request.from_seq)
        return _Replayer(self, self.store.open_event_replayer(session_id, request))


class _Replayer:
    def __init__(self, spy, replayer):
        self.spy, self.replayer = spy, replayer

    async def open(self, request):
        cursor = await self.replayer.open(request)
        self.spy.cursor_opened.set()
        if self.spy.on_open:
            await self.spy.on_open()
        self.spy.open_cursors += 1
        return _Cursor(self.spy, cursor)


class _Cursor:
    def __init__(self, spy, cursor):
        self.spy, self.cursor = spy, cursor

    async def __anext__(self):
        delivery = await anext(self.cursor)
        return (self.spy.on_item and await self.spy.on_item(delivery)) or delivery

    async def aclose(self):
        self.spy.open_cursors -= 1
        await self.cursor.aclose()
