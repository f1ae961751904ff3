"""Stored values as text for a person. It is made here, since JavaScript rounds large integers."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from harness_replay.journal.encoding import to_json

PREVIEW_CHARS = 200

_INDENT = "  "
_MAX_LEVELS = 24
_PLAIN_NAME = re.compile(r"[\w$.-]+")


def as_json(value: object) -> str:
    return msgspec.json.format(to_json(value)).decode()


def as_lines(value: Any) -> str:
    """An outline of a value, in which a text of several lines shows as those lines."""
    return value if isinstance(value, str) else "\n".join(_lines(value, 0))


def _lines(value: Any, level: int) -> Iterator[str]:
    if isinstance(value, str) and "\n" in value:
        yield "|"
        yield from (_INDENT + line for line in value.split("\n"))
    elif not (_has_members(value) and level < _MAX_LEVELS):
        yield to_json(value).decode()
    elif isinstance(value, list):
        for member in value:
            first, *rest = _lines(member, level + 1)
            yield f"- {first}"
            yield from (_INDENT + line for line in rest)
    else:
        for key, member in value.items():
            name = key if _PLAIN_NAME.fullmatch(key) else to_json(key).decode()
            lines = _lines(member, level + 1)
            if _has_members(member):
                yield f"{name}:"
                yield from (_INDENT + line for line in lines)
            else:
                yield f"{name}: {next(lines)}"
                yield from lines


def _has_members(value: object) -> bool:
    return isinstance(value, (dict, list)) and bool(value)


def as_fields(arguments: Any) -> list[dict[str, str]]:
    """Each argument by itself, so that it can be read and copied by itself."""
    if isinstance(arguments, dict):
        return [{"name": name, "text": as_lines(value)} for name, value in arguments.items()]
    return [] if arguments is None else [{"name": "", "text": as_lines(arguments)}]


def preview(value: Any) -> str:
    """The start of a value, on one line."""
    if isinstance(value, dict):
        pairs = (f"{name}: {_start(member)}" for name, member in list(value.items())[:20])
        return _one_line(", ".join(pairs))
    return "" if value is None else _one_line(_start(value))


def _start(value: object) -> str:
    if isinstance(value, str):
        return value[:PREVIEW_CHARS]
    return to_json(value)[:PREVIEW_CHARS].decode(errors="ignore")


def _one_line(text: str) -> str:
    return " ".join(text.split())[:PREVIEW_CHARS]
