"""Going through the sessions of a store, a page at a time. This is the only pager."""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from harness_replay.journal.backend import Backend, Reader, SessionStat
from harness_replay.journal.index import Index, Match, Place, Selection

T = TypeVar("T")

# A directory is listed whole for each page of ids, so those are large.
IDS_PER_PAGE = 10_000
HEADS_PER_CALL = 128
BOOKMARKS = 1024
BOOKMARK_SECONDS = 300.0

IdPages = AsyncGenerator[Sequence[str], None]


def in_pages(session_ids: Sequence[str]) -> list[Sequence[str]]:
    starts = range(0, len(session_ids), HEADS_PER_CALL)
    return [session_ids[start : start + HEADS_PER_CALL] for start in starts]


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


async def _candidate_pages(
    read: Callable[..., Awaitable[list[T]]],
    place_of: Callable[[T], Place],
    after: Place | None,
    expected: int | None,
) -> AsyncGenerator[list[T], None]:
    limit = min(expected or IDS_PER_PAGE, IDS_PER_PAGE)
    while True:
        found = await read(after=after, limit=limit)
        for start in range(0, len(found), HEADS_PER_CALL):
            yield found[start : start + HEADS_PER_CALL]
        if len(found) < limit:
            return
        after, limit = place_of(found[-1]), min(8 * limit, IDS_PER_PAGE)


def place_pages(
    index: Index, selection: Selection, after: Place | None, recent: bool, expected: int | None
) -> AsyncGenerator[list[Place], None]:
    read = partial(index.places, selection, recent=recent)
    return _candidate_pages(read, lambda place: place, after, expected)


def match_pages(
    index: Index, selection: Selection, needle: str, after: Place | None, expected: int | None
) -> AsyncGenerator[list[Match], None]:
    read = partial(index.matches, selection, needle)
    return _candidate_pages(read, lambda match: match.place, after, expected)


def behind_pages(index: Index, *, text: bool) -> IdPages:
    async def read(after: str | None, limit: int) -> list[str]:
        return await index.behind(text=text, after=after or "", limit=limit)

    return _pages(read, None, None)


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


def deleted_pages(backend: Backend) -> IdPages:
    return _pages(backend.deleted_ids, None, None)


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
