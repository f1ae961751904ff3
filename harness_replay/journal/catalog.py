"""Going through the sessions of a store, a page at a time. This is the only pager."""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from harness_replay.journal.backend import Backend, Reader, SessionStat
from harness_replay.journal.index import Index, Place, Selection

T = TypeVar("T")

# A directory is listed whole for each page of ids, so those are large.
IDS_PER_PAGE = 10_000
HEADS_PER_CALL = 128
BOOKMARKS = 1024
BOOKMARK_SECONDS = 300.0

IdPages = AsyncGenerator[Sequence[str], None]
PlacePages = AsyncGenerator[Sequence[Place], None]


def in_pages(sessions: Sequence[T]) -> list[Sequence[T]]:
    starts = range(0, len(sessions), HEADS_PER_CALL)
    return [sessions[start : start + HEADS_PER_CALL] for start in starts]


async def _pages(
    read: Callable[..., Awaitable[list[str]]], after: str | None, expected: int | None
) -> IdPages:
    limit = expected or IDS_PER_PAGE
    while True:
        ids = await read(after=after, limit=limit)
        for page in in_pages(ids):
            yield page
        if len(ids) < limit:
            return
        after, limit = ids[-1], IDS_PER_PAGE


def session_pages(
    reader: Reader, *, after: str | None = None, recent: bool = False, expected: int | None = None
) -> IdPages:
    """Every id after one. A caller that will probably stop early says how many it expects."""
    return _pages(partial(reader.session_ids, recent=recent), after, expected)


async def _place_pages(
    reads: Sequence[Callable[..., Awaitable[list[Place]]]],
    after: Place | None,
    recent: bool,
    expected: int | None,
) -> PlacePages:
    limit = min(expected or IDS_PER_PAGE, IDS_PER_PAGE)
    while True:
        pages = [await read(after=after, recent=recent, limit=limit) for read in reads]
        by_key = {place.key(recent): place for page in pages for place in page}
        merged = [by_key[key] for key in sorted(by_key)[:limit]]
        for page in in_pages(merged):
            yield page
        if len(merged) < limit:
            return
        after, limit = merged[-1], min(8 * limit, IDS_PER_PAGE)


def behind_pages(index: Index, *, text: bool) -> PlacePages:
    return _place_pages([partial(index.behind, text=text)], None, False, None)


def candidate_pages(
    index: Index,
    selection: Selection,
    needle: str | None,
    after: Place | None,
    recent: bool,
    expected: int | None,
) -> PlacePages:
    """Every session that may fit. By time, one can come again where it stood earlier."""
    # In this order, a session that someone indexes meanwhile is in one of the two.
    behind = partial(index.behind, text=needle is not None)
    return _place_pages([behind, partial(index.places, selection, needle)], after, recent, expected)


class Bookmarks:
    """Where recent pages ended. A session that is written moves, but the next page must not."""

    def __init__(self) -> None:
        self._places: dict[str, tuple[Place, float]] = {}

    def page_given(self, places: Sequence[Place]) -> None:
        for place in places:
            self._places.pop(place.session_id, None)
        if places:
            self._places[places[-1].session_id] = places[-1], time.monotonic()
        if len(self._places) > BOOKMARKS:
            del self._places[next(iter(self._places))]

    async def place_of(self, reader: Reader, session_id: str) -> Place | None:
        """None for an id that the store has never had."""
        marked = self._places.get(session_id)
        if marked and time.monotonic() - marked[1] < BOOKMARK_SECONDS:
            return marked[0]
        head = (await reader.heads([session_id])).get(session_id)
        return None if head is None else Place(session_id, head.written_at)


def retired_pages(backend: Backend) -> IdPages:
    return _pages(backend.retired_names, None, None)


async def stat_pages(reader: Reader) -> AsyncGenerator[dict[str, SessionStat], None]:
    async for ids in session_pages(reader):
        stats = await reader.heads(ids)
        yield {session_id: stats[session_id] for session_id in ids if session_id in stats}


async def size_pages(
    reader: Reader, only: Sequence[str] | None
) -> AsyncGenerator[dict[str, int], None]:
    """The bytes of every session, or of those in `only`, where an unknown one has 0."""
    if only is None:
        async for stats in stat_pages(reader):
            yield {session_id: stat.size_bytes for session_id, stat in stats.items()}
    else:
        stats = await reader.heads(only)
        yield {name: stats[name].size_bytes if name in stats else 0 for name in only}
