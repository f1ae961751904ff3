"""Decoding our own records, one at a time."""

import re

import msgspec

from harness_replay.events.base import EphemeralEvent
from harness_replay.events.registry import Registry
from harness_replay.journal.backend import BlobPointer, Envelope
from harness_replay.journal.records import (
    CommandRecord,
    EventRecord,
    FenceRecord,
    GatePreparedRecord,
    Label,
    Record,
)

PRIVATE_KINDS: dict[str, type[CommandRecord | FenceRecord | GatePreparedRecord]] = {
    "command": CommandRecord,
    "fence": FenceRecord,
    "gate_prepared": GatePreparedRecord,
}

_SHA256 = re.compile("[0-9a-f]{64}")


class _Line(msgspec.Struct):
    kind: str
    id: str
    body: msgspec.Raw
    seq: int | None = None
    end: bool = False


class _Pointer(msgspec.Struct):
    size: int
    sha256: str


class _Labelled(msgspec.Struct):
    label: Label | None = None


def label_of(pointer: Envelope) -> Label | None:
    return msgspec.json.decode(pointer.body, type=_Labelled).label


_line_decoder = msgspec.json.Decoder(_Line)


class NativeDialect:
    def envelope(self, raw: bytes) -> Envelope:
        line = _line_decoder.decode(raw)
        if line.kind not in ("event", "blob", *PRIVATE_KINDS):
            raise ValueError(f"unknown record kind {line.kind!r}; a later release may read it")
        return Envelope(line.kind, line.id, bytes(line.body), line.seq, line.end)

    def pointer(self, envelope: Envelope) -> BlobPointer:
        pointer = msgspec.json.decode(envelope.body, type=_Pointer)
        if pointer.size < 0 or not _SHA256.fullmatch(pointer.sha256):
            raise ValueError("the blob pointer has no valid size and SHA-256")
        return BlobPointer(pointer.sha256, pointer.size, pointer.sha256)

    def record(self, envelope: Envelope, registry: Registry, *, keep_unknown: bool) -> Record:
        if envelope.kind != "event":
            record: Record = msgspec.json.decode(envelope.body, type=PRIVATE_KINDS[envelope.kind])
            return record
        event = registry.decode(envelope.body, keep_unknown=keep_unknown)
        if isinstance(event, EphemeralEvent):
            raise ValueError(f"{event.type!r} is an ephemeral type, which a journal cannot hold")
        return EventRecord(event)

    def type_name(self, envelope: Envelope, record: Record) -> str:
        if isinstance(record, EventRecord):
            return record.event.type
        if isinstance(record, CommandRecord):
            return record.type
        return "LeaseFence" if isinstance(record, FenceRecord) else "GatePrepared"


NATIVE = NativeDialect()
