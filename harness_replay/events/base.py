"""The header that every event shares."""

from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from harness_replay._ids import new_id
from harness_replay.limits import MAX_ID_CHARS

Visibility = Literal["public", "internal"]
Instant = Annotated[datetime, msgspec.Meta(tz=True)]

now = partial(datetime.now, UTC)


class Event(msgspec.Struct, frozen=True, kw_only=True, tag_field="type"):
    """A durable event. Subclass it with a dotted `tag` and `kw_only=True`."""

    event_id: Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_ID_CHARS)] = msgspec.field(
        default_factory=new_id
    )
    session_id: str | None = None
    loop_id: str | None = None
    turn_id: str | None = None
    step_id: str | None = None
    created_at: Instant = msgspec.field(default_factory=now)
    visibility: Visibility = "public"

    @property
    def type(self) -> str:
        """The name under which the event is stored."""
        return str(self.__struct_config__.tag)


class EphemeralEvent(Event, frozen=True, kw_only=True):
    """An event that goes to live readers only and is never stored."""


class UnknownEvent(Event, frozen=True, kw_only=True):
    """A stored event of a type that this process has no class for. It cannot be published."""

    tag: str
    body: dict[str, Any]

    @property
    def type(self) -> str:
        """The stored name of the event's type, which no registered class has."""
        return self.tag


class Delivery(NamedTuple):
    """An event and its place in the journal; `seq` is None for an ephemeral one."""

    event: Event
    seq: int | None


def event_body(event: Event) -> object:
    """What to encode to show an event as it is stored."""
    return event.body if isinstance(event, UnknownEvent) else event
