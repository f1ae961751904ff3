"""What a LangGraph serializer writes, as JSON, so that its text can be read and redacted.

A serializer gives a type's name and bytes, which are usually MessagePack. Lists and scalars stay
as they are, and everything else becomes an object with one key:

    {"map": [key, value, ...]}   {"ext": [code, value]}   {"bytes": base64}
    {"float": "nan"}             {"packed": base64}       {"typed": [name, base64]}
"""

import base64
import math
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from msgspec import DecodeError, Raw, Struct, convert, msgpack

from harness_replay.integrations._stored import reading

MSGPACK = "msgpack"
_MAX_LEVELS = 24
_ARRAYS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_MAPS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_items = msgpack.Decoder(list[Raw]).decode


class _Call(Struct):
    id: str | None
    name: str | None
    args: Any


def dump(serde: SerializerProtocol, value: object) -> Any:
    kind, data = serde.dumps_typed(value)
    return _whole(data, 0) if kind == MSGPACK else opaque(kind, data)


def load(serde: SerializerProtocol, tree: Any) -> Any:
    with reading("a stored value of the graph"):
        return checked(serde.loads_typed(typed(tree) or (MSGPACK, pack(tree))))


def checked(value: Any) -> Any:
    """The serializer makes a message without validation if its fields do not fit."""
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, AIMessage):
            convert([*item.tool_calls, *item.invalid_tool_calls], list[_Call])
    return value


def load_messages(serde: SerializerProtocol, tree: Any) -> list[Any]:
    with reading("a stored message of the graph"):
        messages = list(load(serde, tree))
        # The serializer gives plain values for an object that it cannot make.
        if not all(isinstance(message, BaseMessage) for message in messages):
            raise TypeError("it is no message")
        return messages


def opaque(kind: str, data: bytes) -> Any:
    return {"typed": [kind, _text(data)]}


def typed(tree: Any) -> tuple[str, bytes] | None:
    """What `opaque` was given. None for any other tree."""
    if isinstance(tree, dict) and "typed" in tree:
        return tree["typed"][0], base64.b64decode(tree["typed"][1])
    return None


def split(data: bytes) -> tuple[str, list[bytes]] | None:
    """A container's kind and its packed parts. None for a scalar."""
    if data[0] in _ARRAYS:
        return "list", [bytes(item) for item in _items(data)]
    if data[0] in _MAPS:  # Read as an array, since a key may be any value.
        width = {0xDE: 2, 0xDF: 4}.get(data[0], 0)
        pairs = int.from_bytes(data[1 : 1 + width]) if width else data[0] & 0x0F
        array = b"\xdd" + (2 * pairs).to_bytes(4) + data[1 + width :]
        return "map", [bytes(item) for item in _items(array)]
    if isinstance(ext := msgpack.decode(data), msgpack.Ext):
        try:
            return "ext", [msgpack.encode(ext.code), bytes(msgpack.decode(ext.data, type=Raw))]
        except DecodeError:
            return None
    return None


def join(kind: str, parts: list[bytes]) -> bytes:
    if kind == "ext":
        return msgpack.encode(msgpack.Ext(msgpack.decode(parts[0]), parts[1]))
    # The shortest header, as serializers write it, so that an unchanged value has the same bytes.
    size, short, long = (len(parts) // 2, 0x80, 0xDE) if kind == "map" else (len(parts), 0x90, 0xDC)
    if size < 16:
        header = bytes([short + size])
    elif size < 2**16:
        header = bytes([long]) + size.to_bytes(2)
    else:
        header = bytes([long + 1]) + size.to_bytes(4)
    return header + b"".join(parts)


def container(kind: str, parts: list[Any]) -> Any:
    return parts if kind == "list" else {kind: parts}


def scalar(data: bytes) -> Any:
    value = msgpack.decode(data)
    if isinstance(value, bytes):
        return {"bytes": _text(value)}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    return value if isinstance(value, str | int | float | None) else {"packed": _text(data)}


def pack(tree: Any) -> bytes:
    match tree:
        case list():
            return join("list", [pack(part) for part in tree])
        case {"bytes": text}:
            return msgpack.encode(base64.b64decode(text))
        case {"float": text}:
            return msgpack.encode(float(text))
        case {"packed": text}:
            return base64.b64decode(text)
        case dict():
            ((kind, parts),) = tree.items()
            return join(kind, [pack(part) for part in parts])
    return msgpack.encode(tree)


def _whole(data: bytes, level: int) -> Any:
    if (parts := split(data)) is None:
        return scalar(data)
    if level > _MAX_LEVELS:  # A record may nest only so deep.
        return {"packed": _text(data)}
    return container(parts[0], [_whole(part, level + 1) for part in parts[1]])


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()
