"""Searching the public text of a store. Every hit is read from its journal before it is given."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import NamedTuple

import msgspec

from harness_replay._tasks import log
from harness_replay.errors import ReplayError, SessionDeletedError, spares_other_sessions
from harness_replay.journal.index import ID_SEQ, IndexUnusableError, Known, Place
from harness_replay.journal.store import Journals
from harness_replay.session import listing, passages
from harness_replay.session.filters import Filters
from harness_replay.session.finder import Finder, Listed
from harness_replay.session.listing import SessionInfo
from harness_replay.session.updates import default_title


class SearchHit(msgspec.Struct, frozen=True, kw_only=True):
    """A record that holds the query, and a line of the text around its first match.

    `seq` is 0 for a match in the session's id. For one in the title, it is the record that set
    the title, unless the title was made of a prompt that is a hit itself. `title` is the
    session's present one.
    """

    session_id: str
    seq: int
    snippet: str
    title: str | None = None


class Spot(NamedTuple):
    """Where a hit stands among the hits."""

    place: Place
    seq: int


async def _anyone(session_id: str) -> bool:
    return True


async def search_page(
    finder: Finder, needle: str, filters: Filters, after: SearchHit | None, limit: int
) -> list[SearchHit]:
    place = (
        await finder.search_marks.place_of(finder.journals.reader, after.session_id)
        if after
        else None
    )
    start = Spot(place, after.seq) if place and after else None
    page: list[tuple[SearchHit, Spot]] = []
    async with aclosing(search(finder, needle, filters, start, limit)) as found:
        async for hit in found:
            page.append(hit)
            if len(page) == limit:
                break
    finder.search_marks.page_given([spot.place for _, spot in page])
    return [hit for hit, _ in page]


async def search(
    finder: Finder,
    needle: str,
    filters: Filters,
    after: Spot | None,
    expected: int | None,
    allows: Callable[[str], Awaitable[bool]] = _anyone,
) -> AsyncGenerator[tuple[SearchHit, Spot], None]:
    """The last written session first, and the hits of each in order."""
    if not needle:
        return
    async with aclosing(_sessions(finder, needle, filters, after, expected)) as pages:
        async for page, first in pages:
            known = await _known(finder, [info.id for info, _ in page], needle)
            for info, place in page:
                if await allows(info.id):
                    hits = _hits(finder.journals, info, needle, known.get(info.id), first)
                    async with aclosing(hits):
                        async for hit in hits:
                            yield hit, Spot(place, hit.seq)


async def _sessions(
    finder: Finder, needle: str, filters: Filters, after: Spot | None, expected: int | None
) -> AsyncGenerator[tuple[list[Listed], int], None]:
    """Pages of sessions, with the first seq that counts in them."""
    if after is not None:
        async for found in listing.look_at(finder.journals, [after.place.session_id]):
            if info := await finder.info_if_fitting(filters, found):
                yield [Listed(info, after.place)], after.seq + 1
    start = after.place if after else None
    async with aclosing(finder.pages(filters, start, True, expected, needle)) as pages:
        async for page in pages:
            yield page, ID_SEQ


async def _known(finder: Finder, session_ids: Sequence[str], needle: str) -> dict[str, Known]:
    index = finder.journals.reader.index
    try:
        return await index.known(session_ids, needle) if index and session_ids else {}
    except IndexUnusableError as error:
        finder.indexer.report(error)
        return {}


async def _hits(
    journals: Journals, info: SessionInfo, needle: str, known: Known | None, first: int
) -> AsyncGenerator[SearchHit, None]:
    found, unseen = (list(known.passages), known.seq + 1) if known else ([], ID_SEQ)
    # Read to the end before giving any: a later record can take an earlier one back.
    async for passage, _ in _pieces(journals, info.id, max(first, unseen), info.last_seq):
        if passage.text is None:
            found.append(passage)
        elif needle in passage.text:
            found.append(passage._replace(text=""))
    # A title that was made of the prompt after it would show the same words twice.
    in_title: SearchHit | None = None
    for seq in passages.standing(passage for passage in found if passage.seq >= first):
        if (piece := await _piece_with(needle, journals, info.id, seq)) is None:
            continue
        snippet = passages.snippet(piece.original, needle)
        hit = SearchHit(session_id=info.id, seq=seq, snippet=snippet, title=info.title)
        if in_title and all(default_title(text) != info.title for text in piece.texts):
            yield in_title
        in_title = hit if piece.is_title else None
        if not piece.is_title:
            yield hit
    if in_title:
        yield in_title


async def _piece_with(
    needle: str, journals: Journals, session_id: str, seq: int
) -> passages.Piece | None:
    async with aclosing(_pieces(journals, session_id, seq, seq)) as pieces:
        async for piece in pieces:
            if needle in (piece.passage.text or ""):
                return piece
    return None


async def _pieces(
    journals: Journals, session_id: str, first: int, last: int
) -> AsyncGenerator[passages.Piece, None]:
    """Ends early at damage, which must not hide the hits in other sessions."""
    if first > last:
        return
    try:
        async with aclosing(passages.read_pieces(journals, session_id, first, last)) as pieces:
            async for piece in pieces:
                yield piece
    except SessionDeletedError:
        pass
    except ReplayError as error:
        if not spares_other_sessions(error):
            raise
        log.warning("a search passed over the damaged part of a session: %s", error)
