"""Replacing a text in a session's records, so that they still mean what they meant. No I/O."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw

from harness_replay.events import request_diff
from harness_replay.events import types as ev
from harness_replay.events.base import Event, UnknownEvent
from harness_replay.events.list_diff import ListDiff, apply_diff, diff_lists
from harness_replay.events.model_calls import call_noted_in
from harness_replay.journal.records import EventRecord, GatePreparedRecord, StoredRecord
from harness_replay.operations.redaction.documents import Documents
from harness_replay.operations.redaction.spellings import Spellings
from harness_replay.session.origins import CONTEXT_TOPIC

Fields = dict[str, Raw]

# What has to stay of any event, and of built-in records. Other ids are derived from these ids.
_HEADER = frozenset(("type", *Event.__struct_fields__))
_BUILT_IN = _HEADER | {
    *("id", "topic", "epoch", "gate_id", "event_ids", "turn_ids"),
    *("retry_of", "keys_of", "parent_turn_id", "parent_loop_id"),
}
# The OpenAI Agents integration stores a paused run's JSON in pieces, as a difference from the
# pause before. Version 1 does not name that one: it is the last of the same loop.
_PAUSE_TOPIC, _V1_PAUSE_TOPIC, _STATE_CUT = "openai_agents.v2.pause", "openai_agents.v1.state", "},"
# Tells it that the SDK's hashes of the calls in a state have to be made anew.
_MARKED = '{"redacted":true,'

_encode = msgspec.json.encode
_fields = msgspec.json.Decoder(Fields).decode
_exactly = msgspec.json.Decoder(float_hook=lambda number: Raw(number)).decode


class RecordRedactor:
    """Give it every record of a session, in order."""

    def __init__(self, text: str) -> None:
        self._spellings = Spellings(text)
        self._documents = Documents(self._spellings)
        # By a pause's id or its loop's, the pieces of its state as they were and as they are.
        self._states: dict[str | None, tuple[list[str], list[str]]] = {}
        # The seqs of the records in which the text is part of an id or of the format.
        self.kept: list[int] = []

    def body_of(self, stored: StoredRecord) -> bytes:
        record, kept = stored.record, self._documents.kept
        event = record.event if isinstance(record, EventRecord) else None
        topic = event.topic if type(event) is ev.InternalNote else None
        special: dict[str, Callable[[Raw], Raw]] = {}
        if event is not None and topic in (_PAUSE_TOPIC, _V1_PAUSE_TOPIC):
            name = event.event_id if topic == _PAUSE_TOPIC else event.loop_id
            special["data"] = lambda data: self._pause(data, name, topic == _PAUSE_TOPIC)
        elif not self._documents.may_hold(stored.body.decode()):
            return stored.body
        elif event is not None and call_noted_in(event):
            special["data"] = self._model_call
        elif topic == CONTEXT_TOPIC or isinstance(event, ev.TurnDone):
            special["data"] = special["output"] = lambda value: self._value(value, "result")
        elif isinstance(record, GatePreparedRecord) or isinstance(event, ev.GateOpened):
            special["gate"] = lambda gate: self._object(gate, {})
        fixed = _HEADER if isinstance(event, UnknownEvent) else _BUILT_IN
        body = bytes(self._object(Raw(stored.body), special, fixed))
        if self._documents.kept > kept:
            self.kept.append(stored.seq)
        return body

    def request(self, request: bytes) -> bytes:
        """For a prompt or an answer that waits in the inbox."""
        try:
            return bytes(self._object(Raw(request), {}))
        except (msgspec.MsgspecError, ValueError):  # A power loss may have torn it.
            return self._spellings.replaced(request.decode(errors="replace")).encode()

    def _object(
        self, raw: Raw, special: dict[str, Callable[[Raw], Raw]], fixed: frozenset[str] = _BUILT_IN
    ) -> Raw:
        old, new = _fields(raw), {}
        for name, value in old.items():
            if name in fixed:
                self._keep(name, value)
                new[name] = value
            else:
                new[name] = special[name](value) if name in special else self._value(value, name)
        return raw if new == old else Raw(_encode(new))

    def _keep(self, name: str, value: Raw) -> None:
        if name in ("session_id", "created_at", "epoch"):
            return
        if self._value(value, name, is_users=True) != value:
            self._documents.kept += 1
            if isinstance(id_ := msgspec.json.decode(value), str):
                self._documents.ids.add(id_)

    def _value(self, value: Raw, name: str, *, is_users: bool = False) -> Raw:
        old = bytes(value).decode()
        new = self._documents.redacted(old, name, is_users=is_users)
        return value if new == old else Raw(new.encode())

    def _model_call(self, data: Raw) -> Raw:
        def literal(value: Any, name: str) -> Any:
            return _exactly(self._value(Raw(_encode(value)), name))

        def request(raw: Raw) -> Raw:
            old = _exactly(raw)
            new = request_diff.with_literals(old, literal)
            return raw if new == old else Raw(_encode(new))

        return self._object(data, {"request": request, "base": lambda base: base})

    def _pause(self, data: Raw, name: str | None, names_its_base: bool) -> Raw:
        def state(raw: Raw) -> Raw:
            base = _exactly(data).get("base") if names_its_base else name
            before, redacted_before = self._states.get(base, ([], []))
            pieces = before[:]
            apply_diff(pieces, msgspec.json.decode(raw, type=ListDiff))
            new = self._documents.redacted(old := _STATE_CUT.join(pieces))
            if new != old and not new.startswith(_MARKED):
                new = _MARKED + new.removeprefix("{")
            redacted = new.split(_STATE_CUT)
            known = dict(zip(redacted_before, redacted_before, strict=True))
            redacted = [known.get(piece, piece) for piece in redacted]  # To share their memory.
            self._states[name] = pieces, redacted
            if (pieces, before) == (redacted, redacted_before):
                return raw
            return Raw(_encode(diff_lists(redacted_before, redacted)))

        try:
            return self._object(data, {"state": state})
        except (msgspec.MsgspecError, ValueError, IndexError):
            # A salvage has lost its base, so nothing can resume it.
            return Raw(_encode({"state": [], "keys": []}))
