"""Finding sessions and gates by filters. An index names candidates, and their journals decide."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import NamedTuple

from harness_replay.events.types import Gate
from harness_replay.journal import catalog
from harness_replay.journal.index import IndexUnusableError, Place
from harness_replay.journal.store import Journals
from harness_replay.session import listing
from harness_replay.session.filters import Filters
from harness_replay.session.indexer import Indexer
from harness_replay.session.listing import SessionInfo

EVERYTHING = Filters()


class Listed(NamedTuple):
    info: SessionInfo
    # Where the listing goes on from.
    place: Place


class Finder:
    def __init__(self, journals: Journals) -> None:
        self.journals = journals
        self.indexer = Indexer(journals)
        self._bookmarks = catalog.Bookmarks()
        self.search_marks = catalog.Bookmarks()

    async def place_of(self, session_id: str | None, recent: bool) -> Place | None:
        if session_id is None:
            return None
        if not recent:
            return Place(session_id)
        return await self._bookmarks.place_of(self.journals.reader, session_id)

    def page_given(self, places: Sequence[Place]) -> None:
        """Say what a page of a listing by time held, for whoever goes on from its last id."""
        self._bookmarks.page_given(places)

    async def page(
        self, filters: Filters, after: str | None, limit: int, recent: bool
    ) -> list[SessionInfo]:
        start = await self.place_of(after, recent)
        page: list[Listed] = []
        async with aclosing(self.walk(filters, start, recent=recent, expected=limit)) as found:
            async for listed in found:
                page.append(listed)
                if len(page) == limit:
                    break
        if recent:
            self.page_given([listed.place for listed in page])
        return [listed.info for listed in page]

    async def walk(
        self,
        filters: Filters = EVERYTHING,
        after: Place | None = None,
        *,
        recent: bool = False,
        expected: int | None = None,
    ) -> AsyncGenerator[Listed, None]:
        """Each session that fits, once. `expected` is how many the caller will probably take."""
        async with aclosing(self.pages(filters, after, recent, expected)) as pages:
            async for page in pages:
                for listed in page:
                    yield listed

    async def pages(
        self,
        filters: Filters,
        after: Place | None,
        recent: bool,
        expected: int | None,
        needle: str | None = None,
    ) -> AsyncGenerator[list[Listed], None]:
        """`walk`, as it reads. With a needle, it may leave out sessions that do not hold it."""
        seen: set[str] = set()
        reached = after
        async with aclosing(self.candidates(filters, after, recent, expected, needle)) as pages:
            async for ids in pages:
                unseen = [id_ for id_ in dict.fromkeys(ids) if id_ not in seen]
                seen.update(unseen if recent else ())
                page = []
                async for found in listing.look_at(self.journals, unseen):
                    place = Place(found.session_id, found.head.written_at)
                    if after and place.key(recent) <= after.key(recent):
                        continue
                    # One that was written just now must not take the listing back to its top.
                    if reached is None or place.key(recent) > reached.key(recent):
                        reached = place
                    if info := await self.info_if_fitting(filters, found):
                        page.append(Listed(info, Place(info.id, reached.written_at)))
                yield page

    async def info_if_fitting(self, filters: Filters, found: listing.Found) -> SessionInfo | None:
        if not filters.admit(found.session_id, found.state):
            return None
        info = await listing.info_of(self.journals, found)
        return info if not filters.states or info.state in filters.states else None

    async def gates(
        self, session_id: str | None, owner: str | None, after: str | None, expected: int | None
    ) -> AsyncGenerator[list[Gate], None]:
        """The open gates of each session that has any, in the order of their ids."""
        filters, by_name = Filters(owner, states=frozenset(["waiting"])), session_id is not None
        if owner is not None and not by_name:
            pages = self.candidates(filters, Place(after) if after else None, False, expected)
        else:
            pages = self._unsettled(session_id, after)
        async with aclosing(pages):
            async for ids in pages:
                async for found in listing.pending(self.journals, ids, by_name=by_name):
                    if filters.admit(found.session_id, found.state) and (gates := found.gates):
                        yield gates

    async def gate_page(
        self, session_id: str | None, owner: str | None, after: str | None, limit: int | None
    ) -> list[Gate]:
        page: list[Gate] = []
        async with aclosing(self.gates(session_id, owner, after, limit)) as found:
            async for gates in found:
                page += gates
                if limit is not None and len(page) >= limit:
                    break
        return page

    async def _unsettled(self, only: str | None, after: str | None) -> catalog.IdPages:
        ids = await self.journals.reader.unsettled_ids() if only is None else [only]
        yield [session_id for session_id in ids if session_id > (after or "")]

    async def candidates(
        self,
        filters: Filters,
        after: Place | None,
        recent: bool,
        expected: int | None,
        needle: str | None = None,
    ) -> catalog.IdPages:
        """The ids of all sessions that may fit and hold the needle. By time, some come twice."""
        index, prefix = self.journals.reader.index, filters.prefix
        # Every store has its sessions by id and by time, and so a prefix's by id.
        is_plain = needle is None and filters == Filters(prefix="" if recent else prefix)
        if index is not None and not is_plain:
            try:
                await self.indexer.catch_up(text=needle is not None)
                async for places in catalog.candidate_pages(
                    index, filters.selection, needle, after, recent, expected
                ):
                    after = places[-1]
                    yield [id_ for id_, _ in places if id_.startswith(prefix)]
                return
            except IndexUnusableError as error:
                self.indexer.report(error)
        if prefix and not recent and (after is None or after.session_id < prefix):
            yield [prefix]
            after = Place(prefix)
        async for ids in self._every_id(after, recent, expected):
            yield [id_ for id_ in ids if id_.startswith(prefix)]
            if not recent and not ids[-1].startswith(prefix):
                return

    async def _every_id(
        self, after: Place | None, recent: bool, expected: int | None
    ) -> catalog.IdPages:
        """The ids after a place, without an index. By time, some before it may come too."""
        reader, start = self.journals.reader, after.session_id if after else None
        if after and recent:
            head = (await reader.heads([after.session_id])).get(after.session_id)
            if head is None or head.written_at != after.written_at:
                start = None
        pages = catalog.session_pages(reader, after=start, recent=recent, expected=expected)
        async for ids in pages:
            yield ids
