"""The values that tools and models deal in, and the JSON that stands for each."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping, MappingView
from itertools import chain, compress, islice
from operator import length_hint
from pathlib import PurePath
from typing import Any, NamedTuple

import msgspec

from harness_replay.limits import MAX_NESTING_LEVELS

_CONTAINERS = frozenset((dict, list, tuple, set, frozenset))
_JSON_TYPES = frozenset((dict, list, tuple, str, int, float, bool, type(None), msgspec.Raw))
_CHUNK = 4096


def as_builtin(value: Any) -> Any:
    """msgspec's hook for a value that it cannot encode by itself."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, bytes):
        return bytes(value)
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (deque, MappingView)):
        return list(value)  # type: ignore[arg-type]
    if _is_pydantic_model(type(value)):
        return value.model_dump(mode="json", by_alias=True)
    if (numpy := sys.modules.get("numpy")) and isinstance(value, (numpy.ndarray, numpy.generic)):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} has no JSON form")


def from_builtin(wanted: Any, value: Any) -> Any:
    """msgspec's hook for a type that it cannot decode by itself."""
    if _is_pydantic_model(wanted):
        return wanted.model_validate(value)
    if isinstance(wanted, type) and issubclass(wanted, (str, int, float, PurePath, deque)):
        return wanted(value)
    raise TypeError(f"JSON cannot be read as {wanted!r}")


def _is_pydantic_model(cls: Any) -> bool:
    pydantic = sys.modules.get("pydantic")  # If it was never imported, there are no such models.
    return pydantic is not None and isinstance(cls, type) and issubclass(cls, pydantic.BaseModel)


class Survey(NamedTuple):
    too_large: bool
    only_json_types: bool


def survey(value: object, max_bytes: int) -> Survey:
    """A look at a value before it is encoded, which stops as soon as it is surely too large.

    A list that holds one long text a million times is small in memory, and its JSON is not.
    """
    size, only_json_types = 0, True
    pending: list[Iterator[Any]] = [iter([value])]
    while pending and size <= max_bytes and len(pending) <= MAX_NESTING_LEVELS:
        if not (chunk := list(islice(pending[-1], _CHUNK))):
            pending.pop()
            continue
        types = list(map(type, chunk))
        only_json_types &= _JSON_TYPES.issuperset(types)
        containers = list(compress(chunk, map(_CONTAINERS.__contains__, types)))
        # Each character and each member takes a byte at least, and so does each bracket.
        size += sum(map(length_hint, chunk)) + 2 * len(containers)
        pending.append(chain.from_iterable(map(_members, filter(None, containers))))
    return Survey(size > max_bytes, only_json_types)


def _members(container: Any) -> Any:
    return chain(container, container.values()) if type(container) is dict else container


def with_key_order(value: Any, model: Any) -> Any:
    """Decoded JSON, with the keys of each object in the order that they have in `model`."""
    if isinstance(value, dict) and isinstance(model, dict) and value.keys() == model.keys():
        return {key: with_key_order(value[key], model[key]) for key in model}
    if isinstance(value, list) and isinstance(model, list):
        return list(map(with_key_order, value, model))
    return value
