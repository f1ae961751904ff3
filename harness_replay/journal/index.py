"""The seam between listings and a store's index. Private: it may change in any release.

An index is a cache, and only ever narrows a search down. It names candidates: the sessions that
fit as far as it knows, and all those whose journals have changed since it last saw them. The
journals then decide. So no write waits for it, and whoever lacks it reads every session instead.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

# The label that all sessions have.
EVERY_SESSION = 0
# The seq under which a session's id is searched.
ID_SEQ = 0
# Text that more passages may hold is looked for session by session, since a page is soon full.
MAX_RARE_PASSAGES = 4000


class IndexUnusableError(Exception):
    """The index cannot answer now, though the journals may."""


class Place(NamedTuple):
    """Where a session stands in a listing. `written_at` is that of `SessionStat`."""

    session_id: str
    written_at: int = 0

    def key(self, recent: bool) -> tuple[int, str]:
        """Listings are in ascending order of this."""
        return -self.written_at if recent else 0, self.session_id


class Selection(NamedTuple):
    """The sessions that have all of these labels, at least one, and whose ids begin so."""

    labels: tuple[int, ...]
    prefix: str

    @property
    def id_limit(self) -> str:
        """Above every id that has the prefix, since ids are shorter than this."""
        return self.prefix + "\U0010ffff" * 257


class Passage(NamedTuple):
    """Part of the searchable text of one record, folded as queries are.

    One whose text is None takes back the passages of earlier records that have its `key`.
    """

    seq: int
    key: int
    text: str | None


class Backlog(NamedTuple):
    """A session that an index is behind on. It has the text up to `seq`, and wants it to `tip`."""

    session_id: str
    seq: int
    tip: int
    # What the index saw of the journal and of itself, to tell if either has changed since.
    token: Any


class IndexUpdate(NamedTuple):
    backlog: Backlog
    # None unless the journal has been read as far as the backlog wants.
    labels: list[int] | None
    # The text of the records from `first` to `last`. `last` is None for labels alone.
    passages: Sequence[Passage] = ()
    first: int = 1
    last: int | None = None


class Known(NamedTuple):
    """What an index has of a session up to `seq`: the passages that hold a needle, with their
    text left empty, and all that take others back."""

    seq: int
    passages: list[Passage]


class Index(Protocol):
    """Labels and text are kept up apart, so a listing never waits for text to be read.

    Methods raise IndexUnusableError, or a HarnessError if the whole store is in trouble.
    """

    async def is_in_use(self) -> bool:
        """Whether it has any text, so that it is worth keeping up between searches."""

    async def behind(
        self, *, text: bool, after: Place | None, recent: bool, limit: int
    ) -> list[Place]:
        """A page of the sessions whose labels, or text, it may not have as they are now."""

    async def places(
        self,
        selection: Selection,
        needle: str | None,
        *,
        after: Place | None,
        recent: bool,
        limit: int,
    ) -> list[Place]:
        """A page of the sessions that fitted, and held the needle, when it last saw them."""

    async def known(self, session_ids: Sequence[str], needle: str) -> dict[str, Known]: ...

    async def tidy(self) -> None:
        """Ends a round of updates. Drops the sessions that an earlier release deleted."""

    async def backlogs(self, session_ids: Sequence[str], *, text: bool) -> list[Backlog]:
        """Call this before reading the journals. It leaves out those that need no reading."""

    async def store(self, updates: Sequence[IndexUpdate]) -> None:
        """One whose token is outdated is passed over."""

    async def forget(self, session_ids: Sequence[str] | None) -> None:
        """Drop all that it has of these sessions, or of all, and leave no trace in its files.

        No read that is under way can put any of it back, and the next listing or search reads
        the sessions anew. So call it after their journals have changed. It may rewrite the whole
        index. It raises a StoreError if anything may be left, and can then be repeated.
        """
