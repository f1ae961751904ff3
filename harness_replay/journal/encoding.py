"""Turning values into stored JSON, and refusing what could not be replayed.

msgspec encodes much that it will not decode, so everything is decoded once before it is stored.
Live readers get that decoded copy, which is why they see exactly what a replay yields.
"""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any, TypeVar, cast

import anyio.to_thread
import msgspec

from harness_replay.errors import InvalidEventError
from harness_replay.events.base import EphemeralEvent, Event
from harness_replay.events.registry import Registry
from harness_replay.journal.backend import Entry, Lease, Staging
from harness_replay.journal.dialect import PRIVATE_KINDS
from harness_replay.journal.records import EventRecord, Label, Record
from harness_replay.journal.values import as_builtin, survey, with_key_order
from harness_replay.limits import Limits

T = TypeVar("T")
S = TypeVar("S", bound=Event | Record)

# msgspec's errors, those of a class's own __post_init__, and nesting too deep for the stack.
CODEC_ERRORS = (msgspec.MsgspecError, ValueError, TypeError, OverflowError, RecursionError)

_KINDS: dict[type, str] = {cls: kind for kind, cls in PRIVATE_KINDS.items()}
_LINE_FEED, _RETURN = b"\n\r"
_encode = msgspec.json.Encoder(enc_hook=as_builtin).encode
_MAX_LABEL_BYTES = 1024


class Encoded(msgspec.Struct, gc=False):
    kind: str
    id: str
    body: bytes
    record: Record


def mend_text(text: str) -> str:
    """Replace lone surrogates, which no UTF-8 can hold, with U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _mend(value: Any) -> Any:
    if isinstance(value, str):
        return mend_text(value)
    if isinstance(value, dict):
        return {_mend(key): _mend(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_mend(item) for item in value]
    return value


def nests_deeper(body: bytes, levels: int) -> bool:
    # Counting by removal takes a fifth of the time of bytes.count.
    if len(body) - len(body.replace(b"{", b"").replace(b"[", b"")) <= levels:
        return False
    containers = [msgspec.json.decode(body)]
    for _ in range(levels):
        containers = [
            child
            for parent in containers
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
    return bool(containers)


def to_json(value: object) -> bytes:
    try:
        body = _encode(value)
    except UnicodeEncodeError:
        body = _encode(_mend(msgspec.to_builtins(value, enc_hook=as_builtin)))
    if _LINE_FEED in body or _RETURN in body:  # Only a Raw field can bring these in.
        body = msgspec.json.format(body, indent=-1)
    return body


def fingerprint(value: object) -> bytes:
    """Equal for equal content, whatever the order of keys and sets."""
    return msgspec.json.encode(value, order="deterministic", enc_hook=as_builtin)


def _sorted_json(value: object) -> bytes:
    try:
        return fingerprint(value)
    except (UnicodeEncodeError, TypeError):  # Text that needs mending, or keys with no order.
        return to_json(value)


class Encoder:
    def __init__(self, registry: Registry, limits: Limits, session_id: str) -> None:
        self._decoders = registry.decoders
        self._limits = limits
        self._session_id = session_id

    def record(self, item: Event | Record) -> Encoded:
        if isinstance(item, EventRecord):
            item = item.event
        if isinstance(item, Event):
            if isinstance(item, EphemeralEvent):
                raise self._refusal(item, "it is ephemeral; pass it to emit()")
            event, body = self.event(item)
            return Encoded("event", event.event_id, body, EventRecord(event))
        record, body = self._round_trip(item, msgspec.json.Decoder(type(item)))
        return Encoded(_KINDS[type(item)], record.id, body, record)

    def event(self, event: Event) -> tuple[Event, bytes]:
        """The event as every reader will see it, and its JSON."""
        decoder = self._decoders.get(type(event))
        if decoder is None:
            raise self._refusal(event, "its class is not in connect(events=[...])")
        if event.session_id is not None and str(event.session_id) != self._session_id:
            raise self._refusal(
                event, f"it belongs to session {event.session_id!r}; leave session_id unset"
            )
        return self._round_trip(event, decoder)

    def copy(self, item: S) -> S:
        """An event or a private record as it will be stored and replayed."""
        record = self.record(item).record
        return cast(S, record.event if isinstance(record, EventRecord) else record)

    def plain(self, value: object) -> Any:
        """A value as JSON holds it, with keys and sets sorted, so equal in every process."""
        with self._encoding(value):
            self._survey(value)
            return msgspec.json.decode(self._within_limit(value, _sorted_json(value)))

    def result(self, value: object) -> bytes:
        """The JSON of what a tool returned. Its keys keep their order, and its sets are sorted."""
        with self._encoding(value):
            only_json_types = self._survey(value)
            body = self._within_limit(value, to_json(value))
            if only_json_types or (in_order := _sorted_json(value)) == body:
                return body
            sorted_value, given = msgspec.json.decode(in_order), msgspec.json.decode(body)
            # Dicts are equal in any order, so only a set that was out of order needs the walk.
            return body if sorted_value == given else to_json(with_key_order(sorted_value, given))

    def typed(self, value: T) -> T:
        """A copy of a struct as a replay would give it, which checks the types of its fields."""
        return cast(T, self._round_trip(value, msgspec.json.Decoder(type(value)))[0])

    @contextlib.contextmanager
    def _encoding(self, value: object) -> Iterator[None]:
        try:
            yield
        except CODEC_ERRORS as error:
            raise self._refusal(value, f"{error}; use values that JSON can hold") from error

    def _survey(self, value: object) -> bool:
        too_large, only_json_types = survey(value, self._limits.record_bytes)
        if too_large:
            raise self._too_large(value, "too many")
        return only_json_types

    def _within_limit(self, value: object, body: bytes) -> bytes:
        if len(body) > self._limits.record_bytes:
            raise self._too_large(value, len(body))
        return body

    def _too_large(self, value: object, size: int | str) -> InvalidEventError:
        return self._refusal(
            value,
            f"it takes {size} bytes and the limit is {self._limits.record_bytes}; "
            "split it, or raise Limits.record_bytes",
        )

    def _round_trip(self, value: Any, decoder: msgspec.json.Decoder[Any]) -> tuple[Any, bytes]:
        limits = self._limits
        try:
            if isinstance(value, Event) and value.session_id != self._session_id:
                value = msgspec.structs.replace(value, session_id=self._session_id)
            body = self._within_limit(value, to_json(value))
            if nests_deeper(body, limits.nesting_levels):
                raise RecursionError
            return decoder.decode(body), body
        except RecursionError:
            raise self._refusal(
                value,
                f"it nests deeper than {limits.nesting_levels} levels; "
                "flatten it, or raise Limits.nesting_levels",
            ) from None
        except (*CODEC_ERRORS, AssertionError) as error:
            raise self._refusal(
                value, f"it could not be replayed ({error}); correct that field"
            ) from error

    def _refusal(self, value: object, reason: str) -> InvalidEventError:
        return InvalidEventError(
            f"{type(value).__name__} was refused: {reason}", session_id=self._session_id
        )


async def sha256_of(data: bytes) -> str:
    # Not the default limiter: the application's threads may hold all of it, waiting for us.
    digest = await anyio.to_thread.run_sync(hashlib.sha256, data, limiter=anyio.CapacityLimiter(1))
    return digest.hexdigest()


async def offload(entry: Entry, sink: Lease | Staging) -> Entry:
    """Store an entry as a blob, and give back the pointer that takes its place."""
    blob = b'{"kind":"%b","id":%b,"body":%b}\n' % (
        entry.kind.encode(),
        _encode(entry.id),
        entry.body,
    )
    sha256 = await sha256_of(blob)
    await sink.put_blob(sha256, blob)
    pointer = {"size": len(blob), "sha256": sha256, "label": _label_of(entry)}
    return Entry("blob", entry.id, _encode(pointer), entry.end)


def _label_of(entry: Entry) -> Label | None:
    if entry.kind != "event":
        return Label(entry.kind)
    try:
        label = msgspec.json.decode(entry.body, type=Label)
    except msgspec.MsgspecError:  # An application's event may have a `topic` of any type.
        return None
    if label.type != "InternalNote":
        label = msgspec.structs.replace(label, topic=None)
    return label if len(_encode(label)) <= _MAX_LABEL_BYTES else None
