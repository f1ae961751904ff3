"""A change of a session's title, owner or metadata, on its way into the journal."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from harness_replay._ids import check_type, checked_id, new_id
from harness_replay.errors import InvalidEventError
from harness_replay.events.details import DETAILS_TOPIC, Details, DetailsChange
from harness_replay.events.types import InternalNote
from harness_replay.journal.encoding import Encoder, to_json
from harness_replay.journal.state import SessionState
from harness_replay.journal.store import Journals
from harness_replay.limits import KIB
from harness_replay.session.controller import Controller

# Details are in every checkpoint and on every page of a listing.
MAX_TITLE_CHARS = 1000
MAX_METADATA_BYTES = 16 * KIB
DEFAULT_TITLE_CHARS = 60

_LAST_WORD = re.compile(r"[!-~]+$")


class Update(msgspec.Struct, frozen=True, tag="update"):
    event_id: str
    change: DetailsChange
    # It holds only for a session that has had no turn, and replaces nothing that is set.
    opens: bool = False

    def notes(self, state: SessionState) -> list[InternalNote]:
        """What there is to store in this state."""
        change, details = self.change, state.details
        if self.opens:
            change = DetailsChange(
                title=change.title if details.title is None else UNSET,
                owner=change.owner if details.owner is None else UNSET,
            )
        is_late = self.opens and state.last_turn is not None
        # As JSON, in which 1 is not true.
        is_same = to_json(details.after(change)) == to_json(details)
        return [] if is_late or is_same else [change.note(self.event_id)]


def opening_update(first_message: str, owner: str | None) -> Update:
    change = DetailsChange(title=default_title(first_message) or UNSET, owner=owner or UNSET)
    return Update(new_id(), change, opens=True)


def default_title(message: str) -> str:
    """It never ends inside a word of ASCII: a redaction would miss the start of a secret."""
    text = " ".join(message.lstrip()[: 4 * MAX_TITLE_CHARS].split())
    if len(text) <= DEFAULT_TITLE_CHARS:
        return text
    start = _LAST_WORD.sub("", text[: DEFAULT_TITLE_CHARS + 1])[:DEFAULT_TITLE_CHARS].rstrip()
    return start and f"{start}…"


def checked_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    check_type(metadata, Mapping, "metadata")
    if not all(isinstance(key, str) for key in metadata or {}):
        raise TypeError("the keys of metadata must be text")
    return dict(metadata or {})


def checked_update(
    journals: Journals,
    session_id: str,
    title: str | UnsetType | None,
    owner: str | UnsetType | None,
    metadata: Mapping[str, Any] | None,
) -> Update:
    """Refuses here what the writer would refuse, since that has no way to tell the sender."""
    fields: dict[str, Any] = {"metadata": checked_metadata(metadata)}
    if not isinstance(title, UnsetType):
        check_type(title, str, "a title")
        if title is not None and len(title) > MAX_TITLE_CHARS:
            raise ValueError(f"a title can have {MAX_TITLE_CHARS} characters, not {len(title)}")
        fields["title"] = title
    if not isinstance(owner, UnsetType):
        fields["owner"] = None if owner is None else checked_id(owner, "an owner")
    encoder = Encoder(journals.registry, journals.limits, session_id)
    stored = encoder.copy(InternalNote(topic=DETAILS_TOPIC, data=fields))
    return Update(new_id(), msgspec.convert(stored.data, DetailsChange))


def check_room(session_id: str, details: Details, change: DetailsChange) -> None:
    """Metadata that a `SessionStarted` made larger than the limit may still shrink."""
    size = len(to_json(details.after(change).metadata))
    if size > max(MAX_METADATA_BYTES, len(to_json(details.metadata))):
        raise InvalidEventError(
            f"the metadata of session {session_id!r} would have {size} bytes, and can have "
            f"{MAX_METADATA_BYTES}; set keys to None to remove them, and publish large values",
            session_id=session_id,
        )


async def is_pending(
    journals: Journals, session_id: str, update: Update, state: SessionState
) -> bool:
    """An update that changes nothing still makes a new session."""
    is_needed = bool(update.notes(state)) or not state.seq
    return is_needed and not await journals.backend.find(session_id, [update.event_id])


async def decide_update(control: Controller, update: Update) -> None:
    if await is_pending(control.journals, control.session_id, update, control.state):
        await control.commit(update.notes(control.state))
