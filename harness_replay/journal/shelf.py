"""What a harness has worked out from journals, kept for whoever needs it next. No I/O."""

from typing import Any, NamedTuple

import msgspec

from harness_replay.limits import KIB

# What an item counts for at least, so that their number is bounded too.
_MIN_BYTES = 64 * KIB


class Bookmark(NamedTuple):
    """A record with a random id, which was written once and after exactly the records before it.

    So a journal of the same edition that has it at this seq begins as it did then.
    """

    edition: object
    seq: int
    record_id: str


class Shelved(NamedTuple):
    value: Any
    bookmark: Bookmark
    size: int


class Shelf:
    """An item has one user at a time, who checks its bookmark first: see `journal/bookmarks.py`."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._used = 0
        # By session and kind. The one that was put there last comes last.
        self._items: dict[tuple[str, object], Shelved] = {}

    def take(self, session_id: str, kind: object) -> Shelved | None:
        if (item := self._items.pop((session_id, kind), None)) is not None:
            self._used -= max(item.size, _MIN_BYTES)
        return item

    def put(self, session_id: str, kind: object, item: Shelved) -> None:
        self.take(session_id, kind)
        if (size := max(item.size, _MIN_BYTES)) > self._room:
            return
        self._items[session_id, kind] = item
        self._used += size
        while self._used > self._room:
            self.take(*next(iter(self._items)))

    def forget(self, session_id: str | None = None) -> None:
        """Let go of one session's items, or of all."""
        for name in [name for name in self._items if session_id in (None, name[0])]:
            self.take(*name)


def stored_size(value: object) -> int:
    return len(msgspec.json.encode(value))
