"""JSON values that mean the same after a browser has parsed them. No I/O."""

import contextlib
import re
from decimal import Decimal, InvalidOperation
from typing import Any

import msgspec

from harness_replay.journal.encoding import CODEC_ERRORS, to_json

Json = dict[str, Any]

_LARGEST_EXACT_INTEGER = 2**53 - 1
_MANY_DIGITS = re.compile(rb"[0-9]{16}")
# The AI SDK's parser throws at these keys, anywhere in a chunk.
_FATAL_KEYS = (b'"__proto__":', b'"prototype":')


def present(**fields: Any) -> Json:
    """Clients refuse null in a field that is optional."""
    return {name: value for name, value in fields.items() if value is not None}


def output_of(text: str | None) -> Any:
    """What a tool in a browser gave. An AG-UI client sends text, which need not be JSON."""
    try:
        return msgspec.json.decode(text or "")
    except CODEC_ERRORS:
        return text


def for_browser(value: object) -> msgspec.Raw:
    """An integer that JavaScript would round becomes a string of its digits."""
    data = to_json(value)
    if _MANY_DIGITS.search(data):
        with contextlib.suppress(*CODEC_ERRORS):
            data = to_json(_with_exact_integers(msgspec.json.decode(data)))
    if any(key in data for key in _FATAL_KEYS):
        data = to_json(data.decode())
    return msgspec.Raw(data)


def parsed(text: str, *, any_value: bool = False) -> object:
    """Front ends read fields from a tool's output, so a JSON object or array becomes its value."""
    if any_value or text.startswith(("{", "[")):
        with contextlib.suppress(*CODEC_ERRORS, InvalidOperation):
            return _decode_exactly(text)
    return text


def same_value(one: object, other: object) -> bool:
    """A browser that posts a value back may have spelled its JSON differently."""
    if one == other:
        return True
    if (
        isinstance(one, msgspec.Raw)
        and isinstance(other, msgspec.Raw)
        and len(one) < 8 * len(other)
    ):
        with contextlib.suppress(*CODEC_ERRORS):
            return bool(msgspec.json.decode(one) == msgspec.json.decode(other))
    return False


def restored(edited: Any, shown: Any) -> Any:
    """Undoes `for_browser` in a value that a person has edited, going by the one they saw."""
    if isinstance(edited, dict) and isinstance(shown, dict):
        return {key: restored(item, shown.get(key)) for key, item in edited.items()}
    if isinstance(edited, list) and isinstance(shown, list) and shown:
        return [restored(item, shown[min(n, len(shown) - 1)]) for n, item in enumerate(edited)]
    if isinstance(edited, str) and _is_rounded(shown) and re.fullmatch(r"-?[0-9]{1,100}", edited):
        return int(edited)
    return edited


def _is_rounded(value: object) -> bool:
    return type(value) is int and abs(value) > _LARGEST_EXACT_INTEGER


def _with_exact_integers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_exact_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_exact_integers(item) for item in value]
    return str(value) if _is_rounded(value) else value


def _exact_float(digits: str) -> float | str:
    return float(digits) if Decimal(repr(float(digits))) == Decimal(digits) else digits


_decode_exactly = msgspec.json.Decoder(float_hook=_exact_float).decode
