"""An exception as it is stored, and one made from that to be raised in its place."""

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec

from harness_replay.journal.credentials import without_credentials, without_keys
from harness_replay.journal.encoding import to_json

_MAX_ERROR_CHARS = 10_000
_MAX_DETAIL_CHARS = 1000
_MAX_DETAILS = 16
# Of an exception group and of the groups within it, together.
_MAX_MEMBERS = 16


class Raised(msgspec.Struct, omit_defaults=True):
    """What code may look at in an exception beside its text. Part of the stored format."""

    module: str
    # None if the only argument was the text.
    args: list[Any] | None = None
    attributes: dict[str, Any] = {}
    # Of an exception group: each member's class and text, and its details.
    members: "list[tuple[str, Raised]]" = []


def _text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:  # A fault in its `__str__` must not keep a tool or a turn from ending.
        return "(its text cannot be made)"


def describe(error: BaseException) -> str:
    """An exception's class and its text."""
    return without_keys(f"{type(error).__name__}: {_text_of(error)}")[:_MAX_ERROR_CHARS]


def details_of(error: Exception) -> Raised:
    """Its short, plain arguments and attributes, such as an HTTP status."""
    details = _details(error, room=iter(range(_MAX_MEMBERS)))
    return msgspec.json.decode(without_credentials(to_json(details)), type=Raised)


def _details(error: Exception, room: Iterator[int]) -> Raised:
    attributes = [
        (name, value)
        for name, value in vars(error).items()
        if _is_plain(value) and not name.startswith("_")
    ]
    has_args = error.args != (_text_of(error),) if all(map(_is_plain, error.args)) else False
    args = list(error.args[:_MAX_DETAILS]) if has_args else None
    details = Raised(type(error).__module__, args, dict(attributes[:_MAX_DETAILS]))
    if isinstance(error, ExceptionGroup):
        members = [member for member, _ in zip(error.exceptions, room, strict=False)]
        details.members = [(describe(member), _details(member, room)) for member in members]
    return details


def _is_plain(value: object) -> bool:
    if type(value) is str:
        return len(value) <= _MAX_DETAIL_CHARS and without_keys(value) == value
    if type(value) is int:
        return value.bit_length() < 64
    return value is None or type(value) in (bool, float)


def recreated(description: str, stored: object) -> Exception:
    """An exception that the same `except` clauses catch, and that has the same text.

    Its class is looked for among those that are loaded: stored data imports nothing, and runs no
    constructor.
    """
    return _recreated(description, msgspec.convert(stored, Raised | None))


def _recreated(description: str, details: Raised | None) -> Exception:
    name, _, text = description.partition(": ")
    module = details.module if details else None
    classes = [
        cls
        for cls in dict.fromkeys(_subclasses(Exception))
        if cls.__name__ == name and module in (None, cls.__module__)
    ]
    # A function that defines a class makes a new one on each call, so the latest comes first.
    for cls in reversed(classes):
        with contextlib.suppress(Exception):
            if str(error := _instance(cls, text, details)) == text:
                return error
        with contextlib.suppress(Exception):
            return _instance(_with_text(name, cls, text), text, details)
    return _instance(_with_text(name.replace("\0", ""), Exception, text), text, details)


def _subclasses(cls: type[Exception]) -> Iterator[type[Exception]]:
    yield cls
    for subclass in type.__subclasses__(cls):
        if subclass.__module__ != __name__:
            yield from _subclasses(subclass)


def _with_text(name: str, base: type[Exception], text: str) -> type[Exception]:
    return type(name, (base,), {"__str__": lambda _: text, "__module__": __name__})


def _instance(cls: type[Exception], text: str, details: Raised | None) -> Exception:
    error: Exception
    if issubclass(cls, ExceptionGroup) and details is not None:
        members = [_recreated(*member) for member in details.members]
        error = ExceptionGroup.__new__(cls, text.rpartition(" (")[0], members)
    elif make := getattr(cls, "from_exception_data", None):
        error = make(cls.__name__, [])  # Pydantic's ValidationError can be made in no other way.
    else:
        error = cls.__new__(cls)
    error.args = (text,) if details is None or details.args is None else tuple(details.args)
    if isinstance(error, OSError) and len(error.args) == 2:
        error.errno, error.strerror = error.args
    vars(error).update(details.attributes if details else {})
    return error
