"""What describes a session as a whole, and the note that changes it.

It is a note, and no event of its own, so that a reader of an earlier release passes over it.
"""

from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from harness_replay.events.types import InternalNote

# The topic, and the fields of `DetailsChange`, are part of the stored format.
DETAILS_TOPIC = "session.details"


class DetailsChange(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A field that is unset stays as it is. None clears a field, or a key of the metadata."""

    title: str | UnsetType | None = UNSET
    owner: str | UnsetType | None = UNSET
    metadata: dict[str, Any] = {}
    forked_from: tuple[str, int] | UnsetType = UNSET

    def note(self, event_id: str) -> InternalNote:
        return InternalNote(event_id=event_id, topic=DETAILS_TOPIC, data=msgspec.to_builtins(self))


class Details(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    title: str | None = None
    owner: str | None = None
    metadata: dict[str, Any] = {}
    forked_from: tuple[str, int] | None = None

    def after(self, change: DetailsChange) -> "Details":
        merged = self.metadata | change.metadata
        return Details(
            title=self.title if change.title is UNSET else change.title,
            owner=self.owner if change.owner is UNSET else change.owner,
            metadata={key: value for key, value in merged.items() if value is not None},
            forked_from=self.forked_from if change.forked_from is UNSET else change.forked_from,
        )


def change_noted_in(note: InternalNote) -> DetailsChange:
    """An application's own note under the same topic changes nothing."""
    try:
        return msgspec.convert(note.data, DetailsChange)
    except msgspec.ValidationError:
        return DetailsChange()
