"""Which records a cursor yields, and in what shape."""

import functools
from collections.abc import Collection
from typing import Any, Generic, Literal, TypeVar

import msgspec

from harness_replay.events.base import Delivery, Event, Visibility
from harness_replay.events.registry import Registry, registry_of
from harness_replay.journal.backend import Dialect, Envelope
from harness_replay.journal.dialect import NATIVE, PRIVATE_KINDS, label_of
from harness_replay.journal.encoding import CODEC_ERRORS
from harness_replay.journal.records import (
    EventRecord,
    Record,
    RecordDelivery,
    StoredRecord,
    Unfetched,
)

T = TypeVar("T")
ViewName = Literal["public", "internal", "records"]

_new_tuple = tuple.__new__  # Half the cost of a named tuple's own constructor.


class Decoders:
    """What the views of one store share."""

    def __init__(self, registry: Registry, dialect: Dialect) -> None:
        self.registry = registry
        self.dialect = dialect
        self.event_line, self._lines = _line_decoder(registry)

    def lines(self, data: bytes | memoryview, first: int) -> list[Any] | None:
        """Decode many lines in one call. None if any of them needs a closer look."""
        try:
            lines = self._lines.decode_lines(data)
        except CODEC_ERRORS:
            return None
        in_order = [line.seq for line in lines] == list(range(first, first + len(lines)))
        return lines if in_order and lines else None


@functools.lru_cache(maxsize=16)
def _line_decoder(registry: Registry) -> tuple[Any, msgspec.json.Decoder[Any]]:
    """The type of an event's line, and a decoder for every kind of line but pointers."""
    event_line = _line_type("event", registry.durable_union)
    lines: Any = event_line
    for kind, body in PRIVATE_KINDS.items():
        lines |= _line_type(kind, body)
    return event_line, msgspec.json.Decoder(lines)


def _line_type(kind: str, body: Any) -> type:
    fields = [("seq", int), ("body", body)]
    return msgspec.defstruct(
        "Line", fields, tag=kind, tag_field="kind", gc=False
    )  # Nothing points to a line.


class View(Generic[T]):
    # Whether `from_lines` can stand in for `from_envelope`.
    takes_lines = True
    # Otherwise `from_envelope` is given the pointers themselves.
    fetches_blobs = True

    def __init__(
        self,
        decoders: Decoders,
        name: ViewName,
        *,
        keep_unknown: bool,
        loop_id: str | None = None,
        opaque: Collection[Visibility] = (),
    ) -> None:
        """`opaque` names the events that the reader can do without the application's class for."""
        self._opaque = opaque
        self.decoders = decoders
        self._name = name
        self._keep_unknown = keep_unknown
        self._loop_id = loop_id

    def from_lines(self, lines: list[Any]) -> list[T]:
        raise NotImplementedError

    def from_envelope(self, envelope: Envelope, seq: int) -> T | None:
        if envelope.kind != "event" and self._name != "records":
            return None
        dialect, registry = self.decoders.dialect, self.decoders.registry
        try:
            record = dialect.record(envelope, registry, keep_unknown=self._keep_unknown)
        except CODEC_ERRORS:
            if dialect is not NATIVE or not self._opaque:
                raise
            record = dialect.record(envelope, registry_of(()), keep_unknown=True)
            if not (isinstance(record, EventRecord) and record.event.visibility in self._opaque):
                raise
        if isinstance(record, EventRecord) and not self._shows(record.event):
            return None
        return self._shape(envelope, record, seq)

    def _shows(self, event: Event) -> bool:
        if self._name == "records":
            return True
        if self._name == "public" and event.visibility != "public":
            return False
        return self._loop_id is None or event.loop_id in (None, self._loop_id)

    def _shape(self, envelope: Envelope, record: Record, seq: int) -> T:
        raise NotImplementedError


class EventView(View[Delivery]):
    def from_lines(self, lines: list[Any]) -> list[Delivery]:
        event_line, shows, all_loops = self.decoders.event_line, self._shows, self._loop_id is None
        return [
            _new_tuple(Delivery, (line.body, line.seq))
            for line in lines
            if type(line) is event_line
            and ((all_loops and line.body.visibility == "public") or shows(line.body))
        ]

    def _shape(self, envelope: Envelope, record: Any, seq: int) -> Delivery:
        return Delivery(record.event, seq)


class RecordView(View[RecordDelivery]):
    def from_lines(self, lines: list[Any]) -> list[RecordDelivery]:
        event_line = self.decoders.event_line
        return [
            _new_tuple(
                RecordDelivery,
                (EventRecord(line.body) if type(line) is event_line else line.body, line.seq),
            )
            for line in lines
        ]

    def _shape(self, envelope: Envelope, record: Record, seq: int) -> RecordDelivery:
        return RecordDelivery(record, seq)


class SparseView(View[RecordDelivery | Unfetched]):
    """Every record, for a writer's own lookups. No replay may use it: it verifies no blob."""

    fetches_blobs = False

    def __init__(self, decoders: Decoders, *, keep_unknown: bool) -> None:
        opaque: tuple[Visibility, ...] = ("public", "internal")
        super().__init__(decoders, "records", keep_unknown=keep_unknown)
        self._records = RecordView(decoders, "records", keep_unknown=keep_unknown, opaque=opaque)

    def from_lines(self, lines: list[Any]) -> list[Any]:
        return self._records.from_lines(lines)

    def from_envelope(self, envelope: Envelope, seq: int) -> RecordDelivery | Unfetched | None:
        if envelope.kind == "blob":
            return Unfetched(envelope.id, seq, label_of(envelope))
        return self._records.from_envelope(envelope, seq)


class StoredView(View[StoredRecord]):
    takes_lines = False

    def _shape(self, envelope: Envelope, record: Record, seq: int) -> StoredRecord:
        type_name = self.decoders.dialect.type_name(envelope, record)
        return StoredRecord(
            seq, envelope.kind, type_name, envelope.id, envelope.body, record, envelope.end
        )


class VerbatimView(StoredView):
    """Every record, fit to be stored elsewhere. It needs none of an application's classes."""

    def __init__(self, dialect: Dialect) -> None:
        super().__init__(Decoders(registry_of(()), dialect), "records", keep_unknown=True)

    def _shape(self, envelope: Envelope, record: Record, seq: int) -> StoredRecord:
        envelope.body.decode()  # A decoder skips an unknown field without checking its text.
        return super()._shape(envelope, record, seq)
