"""Go's envelopes and its four kinds of record."""

from harness_replay.backends.looprig import events
from harness_replay.backends.looprig.fields import Fields
from harness_replay.backends.looprig.messages import blocks
from harness_replay.events.registry import Registry, UnregisteredTypeError
from harness_replay.events.types import StepDone
from harness_replay.journal.backend import BlobPointer, Envelope
from harness_replay.journal.dialect import NATIVE
from harness_replay.journal.records import (
    CommandRecord,
    EventRecord,
    FenceRecord,
    GatePreparedRecord,
    Record,
)

_KINDS = {
    "event": "event",
    "command": "command",
    "fence": "fence",
    "gate_prepared": "gate_prepared",
    "blobptr": "blob",
}
_COMMAND_TYPES = {
    "UserInput",
    "SubagentResult",
    "ApproveToolCall",
    "DenyToolCall",
    "ProvideUserInput",
    "CancelQueuedInput",
    "CancelDelegateRequest",
    "Compact",
    "Interrupt",
    "Shutdown",
    "ProcessNotification",
}


class LooprigDialect:
    def envelope(self, raw: bytes) -> Envelope:
        fields = Fields.parse(raw)
        if (version := fields.integer("v")) != 1:
            raise ValueError(f"its envelope version is {version}; a later release may read it")
        if (kind := fields.text("kind")) not in _KINDS:
            raise ValueError(f"unknown record kind {kind[:64]!r}; a later release may read it")
        return Envelope(_KINDS[kind], fields.text("id"), fields.data("body"))

    def pointer(self, envelope: Envelope) -> BlobPointer:
        fields = Fields.parse(envelope.body)
        if not fields.text("key"):
            raise ValueError("its blob pointer has no key")
        return BlobPointer(fields.text("key"), fields.integer("size"), fields.text("sha256"))

    def record(self, envelope: Envelope, registry: Registry, *, keep_unknown: bool) -> Record:
        if not envelope.body:
            raise ValueError("its body is empty")
        body = Fields.parse(envelope.body)
        if envelope.kind == "event":
            return EventRecord(events.event(body, keep_unknown=keep_unknown))
        if envelope.kind == "command":
            return _command(envelope.id, body, keep_unknown=keep_unknown)
        if envelope.kind == "fence":
            return _fence(envelope.id, body)
        return _gate_preparation(envelope.id, body)

    def type_name(self, envelope: Envelope, record: Record) -> str:
        # Of our types, this alone stands for two of Go's.
        if isinstance(record, EventRecord) and isinstance(record.event, StepDone):
            return Fields.parse(envelope.body).text("type")
        return NATIVE.type_name(envelope, record)


def _command(record_id: str, body: Fields, *, keep_unknown: bool) -> CommandRecord:
    body.required_uuid("command_id")
    if not (name := body.text("type")):
        raise ValueError("its type is missing")
    if name in ("UserInput", "SubagentResult"):
        blocks(body, "blocks")  # Checked, and handed on as stored.
    elif name not in _COMMAND_TYPES and not keep_unknown:
        raise UnregisteredTypeError(
            f"the command type {name[:256]!r} is unknown; connect with unknown='keep' to read it"
        )
    return CommandRecord(record_id, name, body.stored)


def _fence(record_id: str, body: Fields) -> FenceRecord:
    body.allow_only("epoch")
    if (epoch := body.integer("epoch")) < 0:
        raise ValueError("its epoch is negative")
    return FenceRecord(record_id, epoch)


def _gate_preparation(record_id: str, body: Fields) -> GatePreparedRecord:
    body.allow_only("prepared", "payload")
    prepared, payload = body.object("prepared"), body.object("payload")
    if prepared.text("type") != "GatePrepared" or payload.text("kind") != "open":
        raise ValueError("it lacks its GatePrepared event or its payload")
    gate = events.gate(prepared, events.header_of(prepared))
    return GatePreparedRecord(record_id, gate, payload.object("data").value("payload"))
