"""Moving a record to a session of another id. The rest of its JSON stays as it is."""

import msgspec

from harness_replay.events.types import GateOpened
from harness_replay.journal.backend import Entry
from harness_replay.journal.records import EventRecord, GatePreparedRecord, Record

_fields_decoder = msgspec.json.Decoder(dict[str, msgspec.Raw])


def sessions_named_in(record: Record) -> list[str | None]:
    if isinstance(record, GatePreparedRecord):
        return [record.gate.session_id]
    if not isinstance(record, EventRecord):
        return []
    event = record.event
    return [event.session_id, *([event.gate.session_id] if isinstance(event, GateOpened) else [])]


def moved_to(session_id: str, entry: Entry, record: Record) -> Entry:
    if all(name == session_id for name in sessions_named_in(record)):
        return entry
    name = msgspec.Raw(msgspec.json.encode(session_id))
    fields = _fields_decoder.decode(entry.body)
    if isinstance(record, EventRecord):
        fields["session_id"] = name
    if not isinstance(record, EventRecord) or isinstance(record.event, GateOpened):
        gate = _fields_decoder.decode(fields["gate"]) | {"session_id": name}
        fields["gate"] = msgspec.Raw(msgspec.json.encode(gate))
    return msgspec.structs.replace(entry, body=msgspec.json.encode(fields))
