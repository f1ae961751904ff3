"""The event classes that one store knows."""

import functools
from collections.abc import Iterable
from typing import Any, Union

import msgspec

from harness_replay.events.base import EphemeralEvent, Event, Instant, UnknownEvent, Visibility
from harness_replay.events.types import BUILT_IN


class UnregisteredTypeError(ValueError):
    """Private: cursors report it as a ReplayDecodeError."""


class _Header(msgspec.Struct):
    type: str
    event_id: str
    created_at: Instant
    visibility: Visibility
    session_id: str | None = None
    loop_id: str | None = None
    turn_id: str | None = None
    step_id: str | None = None


_header_decoder = msgspec.json.Decoder(_Header)


def registry_of(classes: Iterable[type[Event]]) -> "Registry":
    classes = tuple(classes)
    for cls in classes:
        if not (isinstance(cls, type) and issubclass(cls, Event)):
            raise TypeError(f"{cls!r} is not a subclass of Event or EphemeralEvent")
    return _cached_registry(classes)


@functools.lru_cache(maxsize=16)  # Building its decoders costs more than opening a store.
def _cached_registry(classes: tuple[type[Event], ...]) -> "Registry":
    return Registry(classes)


class Registry:
    def __init__(self, classes: Iterable[type[Event]] = ()) -> None:
        self._by_tag: dict[object, type[Event]] = {c.__struct_config__.tag: c for c in BUILT_IN}
        for cls in classes:
            self._add(cls)
        self.classes = frozenset(self._by_tag.values())
        durable = tuple(c for c in self._by_tag.values() if not issubclass(c, EphemeralEvent))
        self.durable_union: Any = Union[durable]  # noqa: UP007 - built at run time
        self.decoders = {cls: msgspec.json.Decoder(cls) for cls in self.classes}

    def _add(self, cls: type[Event]) -> None:
        config = cls.__struct_config__
        if self._by_tag.get(config.tag) is cls:
            return
        if not isinstance(config.tag, str) or "." not in config.tag:
            raise ValueError(
                f"{cls.__name__} needs a dotted tag of its own, such as tag='acme.note'; "
                f"undotted tags like {config.tag!r} belong to the library"
            )
        if config.tag in self._by_tag:
            raise ValueError(
                f"{cls.__name__} and {self._by_tag[config.tag].__name__} share the tag "
                f"{config.tag!r}; give each its own"
            )
        header = Event.__struct_fields__
        names = dict(zip(cls.__struct_fields__, cls.__struct_encode_fields__, strict=True))
        renamed = any(names[name] != name for name in header)
        if config.tag_field != "type" or config.array_like or config.omit_defaults or renamed:
            raise ValueError(
                f"{cls.__name__} changes how the event header is stored; leave out tag_field, "
                "array_like and omit_defaults, and do not rename the header's fields"
            )
        self._by_tag[config.tag] = cls

    def decode(self, body: bytes, *, keep_unknown: bool) -> Event:
        header = _header_decoder.decode(body)
        if cls := self._by_tag.get(header.type):
            return self.decoders[cls].decode(body)
        if not keep_unknown:
            raise UnregisteredTypeError(
                f"the event type {header.type!r} is not registered; pass its class in "
                "connect(events=[...]), or connect with unknown='keep'"
            )
        fields = msgspec.structs.asdict(header)
        return UnknownEvent(tag=fields.pop("type"), body=msgspec.json.decode(body), **fields)
