"""The seam between listings and a store's index. Private: it may change in any release.

An index is a cache, and only ever narrows a search down. It names candidates: the sessions that
fit as far as it knows, and all those whose journals have changed since it last saw them. The
journals then decide. So no write waits for it, and whoever lacks it reads every session instead.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

# The label that all sessions have.
EVERY_SESSION = 0
# The seq under which a session's id and title are searched.
NAME_SEQ = 0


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
    """Part of the searchable text of one event, folded as queries are."""

    seq: int
    # Stands for the event's id, by which a later event can take the text back.
    event_key: int
    text: str


class Backlog(NamedTuple):
    """A session that an index is behind on. It has the text up to `seq`, and wants it to `tip`."""

    session_id: str
    seq: int
    tip: int
    # What the index saw of the journal and of itself, to tell if either has changed since.
    token: object


class TextUpdate(NamedTuple):
    """The text after a backlog's seq, up to this one."""

    seq: int
    name: str
    passages: list[Passage]
    # The event keys of passages that were stored before, and no longer count.
    withdrawn: list[int]


class IndexUpdate(NamedTuple):
    backlog: Backlog
    labels: list[int]
    text: TextUpdate | None


class Match(NamedTuple):
    place: Place
    # The records in which the index has the text, in order.
    seqs: Sequence[int]
    # The first seq that it has not seen, or None if it has seen all.
    unseen_from: int | None


class Index(Protocol):
    """Labels and text are kept up apart, so a listing never waits for text to be read.

    Methods raise IndexUnusableError, or a HarnessError if the whole store is in trouble.
    """

    async def is_in_use(self) -> bool:
        """Whether it has any text, so that it is worth keeping up between searches."""

    async def behind(self, *, text: bool, after: str, limit: int) -> list[str]:
        """A page of the ids whose labels, or text, may be outdated. Drops deleted sessions."""

    async def backlogs(self, session_ids: Sequence[str], *, text: bool) -> list[Backlog]:
        """Call this before reading the journals. It leaves out those that need no reading."""

    async def store(self, updates: Sequence[IndexUpdate]) -> None:
        """Each is stored whole, or passed over if its token is outdated."""

    async def places(
        self, selection: Selection, *, after: Place | None, recent: bool, limit: int
    ) -> list[Place]:
        """A page of candidates."""

    async def matches(
        self, selection: Selection, needle: str, *, after: Place | None, limit: int
    ) -> list[Match]:
        """A page of the candidates for holding some folded text, the last written first."""

    async def forget(self, session_id: str) -> None:
        """Drop all that is known of a session, and let no read that is under way put it back.

        The next listing or search reads it anew. Raises a StoreError if any of it may be left.
        """
