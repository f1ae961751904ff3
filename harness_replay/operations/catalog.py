"""Going through every session of a store, a page at a time."""

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from harness_replay.journal.backend import Reader, SessionStat

# A directory is listed whole for each page of ids, so those are large.
IDS_PER_PAGE = 10_000
HEADS_PER_CALL = 256


async def pages_of(ids: Callable[..., Awaitable[list[str]]]) -> AsyncIterator[list[str]]:
    after = None
    while page := await ids(after=after, limit=IDS_PER_PAGE):
        for start in range(0, len(page), HEADS_PER_CALL):
            yield page[start : start + HEADS_PER_CALL]
        after = page[-1]


def session_pages(reader: Reader) -> AsyncIterator[list[str]]:
    return pages_of(partial(reader.session_ids, recent=False))


async def head_pages(reader: Reader) -> AsyncIterator[dict[str, SessionStat]]:
    async for ids in session_pages(reader):
        heads = await reader.heads(ids)
        yield {session_id: heads[session_id] for session_id in ids if session_id in heads}
