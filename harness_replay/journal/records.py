"""The four kinds of record."""

from typing import Any, NamedTuple

import msgspec

from harness_replay.events.base import Event
from harness_replay.events.types import Gate


class EventRecord(msgspec.Struct, frozen=True, gc=False):
    """A record that holds an event, public or internal."""

    event: Event

    @property
    def id(self) -> str:
        """The id of the event."""
        return self.event.event_id


class CommandRecord(msgspec.Struct, frozen=True):
    """Someone's intent: a "Prompt", an "Answer" or an "Interrupt", stored with its event."""

    id: str
    type: str
    data: dict[str, Any] = {}


class FenceRecord(msgspec.Struct, frozen=True):
    """A writer took the session over."""

    id: str
    epoch: int


class GatePreparedRecord(msgspec.Struct, frozen=True):
    """A gate's private payload, which only the record view shows."""

    id: str
    gate: Gate
    private: Any = None


Record = EventRecord | CommandRecord | FenceRecord | GatePreparedRecord


class RecordDelivery(NamedTuple):
    record: Record
    seq: int


class Label(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a pointer says of the record in its blob, so that a reader can tell if it needs it."""

    # An event's type, or the kind of any other record.
    type: str
    loop_id: str | None = None
    turn_id: str | None = None
    topic: str | None = None


class Unfetched(NamedTuple):
    """A record whose blob was left alone. A pointer need not have a label."""

    id: str
    seq: int
    label: Label | None


class StoredRecord(NamedTuple):
    """A record with its stored JSON, for the command line and for copies. Blobs are resolved."""

    seq: int
    kind: str
    type: str
    id: str
    body: bytes
    record: Record
    # It closes an atomic batch, so a journal can end here.
    end: bool
