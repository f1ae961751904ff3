"""Going through the sessions of a store, a page at a time. This is the only pager."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from functools import partial

from harness_replay.journal.backend import Backend, Reader, SessionStat

# A directory is listed whole for each page of ids, so those are large.
IDS_PER_PAGE = 10_000
HEADS_PER_CALL = 128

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
