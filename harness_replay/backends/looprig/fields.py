"""Reading JSON as Go does: keys in any case, and a zero value for whatever is null or absent."""

import base64
import json
import math
import re
from datetime import UTC, datetime
from typing import Any, Self, TypeVar
from uuid import UUID

from harness_replay.backends.looprig.layout import UUID_TEXT
from harness_replay.journal.encoding import mend_text

T = TypeVar("T")

# Stands for Go's zero time, the year 1, which overflows in any zone west of Greenwich.
NO_TIME = datetime(1970, 1, 1, tzinfo=UTC)

_NIL = str(UUID(int=0))
_RFC_3339 = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)", re.ASCII)
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")


class _Ambiguous(dict[str, Any]):
    """An object that had a key twice. Harmless in a tool's input, refused where we read keys."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    return value if len(value) == len(pairs) else _Ambiguous(value)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("it holds a number that no float64 can")
    return number


# msgspec hides repeated keys, and refuses the lone surrogates that Go lets through in tool input.
_decode = json.JSONDecoder(
    object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite
).decode


class Fields:
    """One JSON object. Keys are asked for in lower case; a wrong type is a ValueError."""

    __slots__ = ("_folded", "stored")

    def __init__(self, value: object) -> None:
        if not isinstance(value, dict):
            raise ValueError("a JSON object is missing where the format has one")
        self.stored: dict[str, Any] = value
        self._folded = {key.lower(): item for key, item in value.items()}
        if len(self._folded) != len(value) or isinstance(value, _Ambiguous):
            raise ValueError("an object has the same key twice, apart from case")

    @classmethod
    def parse(cls, data: bytes) -> Self:
        value = _decode(data.decode())
        if b"\\" in data and _SURROGATE_ESCAPE.search(data):
            cls(value)  # Mending would hide a repeated key.
            value = _decode(mend_text(json.dumps(value, ensure_ascii=False)))
        return cls(value)

    def allow_only(self, *keys: str) -> None:
        if others := self._folded.keys() - keys:
            raise ValueError(f"it has the unknown key {min(others)[:64]!r}")

    def value(self, key: str) -> Any:
        return self._folded.get(key)

    def text(self, key: str) -> str:
        return self._typed(key, "", "text")

    def integer(self, key: str) -> int:
        return self._typed(key, 0, "an integer")

    def flag(self, key: str) -> bool:
        return self._typed(key, False, "true or false")

    def data(self, key: str) -> bytes:
        return base64.b64decode(self.text(key), validate=True)

    def object(self, key: str) -> "Fields":
        value = self._folded.get(key)
        return Fields({} if value is None else value)

    def objects(self, key: str) -> list["Fields"]:
        return [Fields(item) for item in self._typed(key, list[Any](), "a list")]

    def uuid(self, key: str) -> str | None:
        text = self.text(key).lower()
        if not text or text == _NIL:
            return None
        if not UUID_TEXT.fullmatch(text):
            raise ValueError(f"its {key} is no UUID")
        return text

    def required_uuid(self, key: str) -> str:
        if (text := self.uuid(key)) is None:
            raise ValueError(f"its {key} is missing")
        return text

    def time(self, key: str) -> datetime:
        """Nanoseconds are cut off: rounding could move a time into the next year."""
        text = self.text(key)
        if not text or text.startswith("0001-01-01T"):
            return NO_TIME
        if not _RFC_3339.fullmatch(text):
            raise ValueError(f"its {key} is no RFC 3339 time")
        return datetime.fromisoformat(text).astimezone(UTC)

    def _typed(self, key: str, zero: T, what: str) -> T:
        value: T | None = self._folded.get(key)
        if value is None:
            return zero
        if type(value) is not type(zero):
            raise ValueError(f"its {key} is not {what}")
        return value
