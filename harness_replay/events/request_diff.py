"""A model's request as its difference from an earlier one. No I/O.

A difference is JSON, and is part of the stored format:

    a scalar                    itself
    {key: difference, ...}      an object
    [LIST, difference, ...]     a list
    [VERBATIM, value]           the value
    [HELD, seq, check, *path]   a value that an earlier event holds; see `held_values`
    [SAME]                      the base
    [EDIT, piece, ...]          a list or an object like the base, made of these pieces:
        [COPY, start, stop]         the base's members in that range; with no stop, to its end
        [CHANGE, place, difference] the base's member at that place, changed
        a difference                a new item, or an object of new members

A string is never split, a path holds only places, and nothing is derived from content. So a
redaction may replace text in any string, and every request can still be rebuilt.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from harness_replay.events import messages as blocks
from harness_replay.events.base import Event
from harness_replay.events.model_calls import MODEL_CALL_TOPIC
from harness_replay.events.turns import messages_in
from harness_replay.events.types import InternalNote

SAME, LIST, VERBATIM, HELD, EDIT, COPY, CHANGE = range(7)

# A shorter value is cheaper to repeat than to refer to.
MIN_HELD_BYTES = 28
# Deeper values are stored whole.
MAX_LEVELS = 8

encode = msgspec.json.Encoder().encode
_items = msgspec.json.Decoder(list[msgspec.Raw]).decode
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Reference(NamedTuple):
    """An earlier event. `check` tells it from another one after a salvage has moved the seqs."""

    seq: int
    check: int

    @classmethod
    def to(cls, event: Event, seq: int) -> "Reference":
        return cls(seq, zlib.crc32(event.event_id.encode()))


# Takes a value's JSON, and gives the reference and the path of an event that holds it.
FindHeld = Callable[[bytes], Sequence[int] | None]


def held_values(event: Event) -> list[Any]:
    """What a request may refer to in an event. The order is part of the stored format."""
    if type(event) is InternalNote:
        return [] if event.topic == MODEL_CALL_TOPIC else [event.data]
    return [_held_by(block) for message in messages_in(event) for block in message.blocks]


def _held_by(block: object) -> Any:
    match block:
        case blocks.TextBlock():
            return block.text
        case blocks.ThinkingBlock():
            return [block.text, block.signature]
        case blocks.MediaBlock():
            return [msgspec.to_builtins(block.data), block.url]
        case blocks.ToolCallBlock():
            return [block.id, block.arguments]
        case blocks.ToolResultBlock():
            return [_held_by(part) for part in block.content]
    return None


def value_at(value: Any, path: Sequence[int]) -> Any:
    for place in path:
        value = list(value.values())[place] if type(value) is dict else value[place]
    return value


def parts_of(value: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], bytes]]:
    """The path and the JSON of each member that is worth referring to, at any depth."""
    for place, member in enumerate(value.values() if type(value) is dict else value):
        if isinstance(member, (str, list, dict)) and len(body := encode(member)) >= MIN_HELD_BYTES:
            yield (*path, place), body
            if not isinstance(member, str) and len(path) < MAX_LEVELS:
                yield from parts_of(member, (*path, place))


def difference(new: bytes, base: bytes | None, find: FindHeld, level: int = 0) -> Any:
    """Both are compact JSON. Comparing that keeps 1 apart from true, and keys in their order."""
    if new == base:
        return [SAME]
    if len(new) >= MIN_HELD_BYTES and (held := find(new)):
        return [HELD, *held]
    if new[:1] not in b"[{":
        return msgspec.Raw(new)
    if len(new) < MIN_HELD_BYTES or level == MAX_LEVELS:
        return [VERBATIM, msgspec.Raw(new)]
    if base is not None and base[0] == new[0]:
        pieces = (_list_pieces if new[:1] == b"[" else _object_pieces)(new, base, find, level + 1)
        if any(type(piece) is list and piece[0] in (COPY, CHANGE) for piece in pieces):
            return [EDIT, *pieces]
    if b'"' not in new:
        return [VERBATIM, msgspec.Raw(new)]
    if new[:1] == b"[":
        items = [difference(bytes(item), None, find, level + 1) for item in _items(new)]
        return [VERBATIM, msgspec.Raw(new)] if all(map(_is_literal, items)) else [LIST, *items]
    members = {k: difference(bytes(v), None, find, level + 1) for k, v in _members(new).items()}
    return [VERBATIM, msgspec.Raw(new)] if all(map(_is_literal, members.values())) else members


def _is_literal(part: Any) -> bool:
    return type(part) is msgspec.Raw or (type(part) is list and part[0] == VERBATIM)


def _list_pieces(new: bytes, base: bytes, find: FindHeld, level: int) -> list[Any]:
    if new.startswith(base[:-1] + b","):  # A history that grew: its old part need not be split.
        added = _items(b"[" + new[len(base) :])
        return [[COPY, 0], *(difference(bytes(item), None, find, level) for item in added)]
    old = list(map(bytes, _items(base)))
    first_places = {item: place for place, item in reversed(list(enumerate(old)))}
    pieces: list[Any] = []
    expected = 0
    for item in map(bytes, _items(new)):
        in_step = old[expected] if expected < len(old) else None
        if (place := expected if item == in_step else first_places.get(item)) is not None:
            _copy(pieces, place)
            expected = place + 1
            continue
        part = difference(item, in_step, find, level)
        pieces.append([CHANGE, expected, part] if _is_edit(part) else part)
        expected += 1
    return pieces


def _object_pieces(new: bytes, base: bytes, find: FindHeld, level: int) -> list[Any]:
    old = {key: (place, bytes(value)) for place, (key, value) in enumerate(_members(base).items())}
    pieces: list[Any] = []
    for key, value in _members(new).items():
        place, before = old.get(key, (0, None))
        part = difference(bytes(value), before, find, level)
        if part == [SAME]:
            _copy(pieces, place)
        elif _is_edit(part):
            pieces.append([CHANGE, place, part])
        elif pieces and type(pieces[-1]) is dict:
            pieces[-1][key] = part
        else:
            pieces.append({key: part})
    return pieces


def _is_edit(part: Any) -> bool:
    return type(part) is list and part[0] == EDIT


def _copy(pieces: list[Any], place: int) -> None:
    last = pieces[-1] if pieces else None
    if type(last) is list and last[0] == COPY and last[2] == place:
        last[2] += 1
    else:
        pieces.append([COPY, place, place + 1])


def references_in(part: Any) -> Iterator[Reference]:
    if type(part) is dict:
        for member in part.values():
            yield from references_in(member)
    elif type(part) is list and part[0] == HELD:
        yield Reference(part[1], part[2])
    elif type(part) is list and part[0] != VERBATIM:
        for member in part[1:]:
            yield from references_in(member)


def with_literals(part: Any, change: Callable[[Any, str], Any], name: str = "") -> Any:
    """The difference with its own values changed. `change` also gets the name of their field."""
    match part:
        case dict():
            names = change(dict.fromkeys(part), name)
            members = (with_literals(member, change, key) for key, member in part.items())
            return dict(zip(names, members, strict=True))
        case [code, value] if code == VERBATIM:
            return [code, change(value, name)]
        case [code, place, inner] if code == CHANGE:
            return [code, place, with_literals(inner, change)]
        case [code, *items] if code in (LIST, EDIT):
            return [code, *(with_literals(item, change, name) for item in items)]
        case list():
            return part
    return change(part, name)


def rebuilt(part: Any, base: Any, held: dict[Reference, list[Any]]) -> Any:
    """The value that a difference stands for. It shares its parts with the other arguments."""
    match part:
        case dict():
            return {key: rebuilt(member, None, held) for key, member in part.items()}
        case [code, *rest] if code == EDIT:
            return _edited(rest, base, held)
        case [code, seq, check, *path] if code == HELD:
            return value_at(held[Reference(seq, check)], path)
        case [code, value] if code == VERBATIM:
            return value
        case [code, *items] if code == LIST:
            return [rebuilt(item, None, held) for item in items]
        case [code] if code == SAME:
            return base
        case list():
            raise ValueError("its difference is of an unknown kind")
    return part


def _edited(pieces: list[Any], base: Any, held: dict[Reference, list[Any]]) -> Any:
    is_object = type(base) is dict
    old = list(base.items()) if is_object else base
    members: list[Any] = []
    for piece in pieces:
        code = piece[0] if type(piece) is list else None
        if code == COPY:
            members += old[piece[1] : piece[2]] if len(piece) > 2 else old[piece[1] :]
        elif code == CHANGE and is_object:
            key, before = old[piece[1]]
            members.append((key, rebuilt(piece[2], before, held)))
        elif code == CHANGE:
            members.append(rebuilt(piece[2], old[piece[1]], held))
        elif is_object:
            members += rebuilt(piece, None, held).items()
        else:
            members.append(rebuilt(piece, None, held))
    return dict(members) if is_object else members
