"""The messages in a graph's state: which of them a run added, and how to put others in."""

import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from langchain_core.messages import BaseMessage, RemoveMessage, convert_to_messages
from langgraph.channels import BaseChannel, LastValue
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Overwrite


def messages_of(values: object) -> list[Any]:
    messages = values.get("messages") if isinstance(values, Mapping) else None
    return messages if isinstance(messages, list) else []


def ids_of(messages: Sequence[Any]) -> list[str]:
    return [_id_of(place, message) for place, message in enumerate(messages)]


def _id_of(place: int, message: Any) -> str:
    """Only `add_messages` gives ids, and turns dicts and tuples into messages."""
    own = message.get("id") if isinstance(message, Mapping) else getattr(message, "id", None)
    content = getattr(message, "content", message)
    return str(own or f"at-{place}-{zlib.crc32(ascii(content).encode()):x}")


def added(messages: Sequence[Any], given: Collection[str]) -> list[BaseMessage]:
    """Those after the last of the `given` ids that is still there, each with an id."""
    first = len(messages)
    while first and _id_of(first - 1, messages[first - 1]) not in given:
        first -= 1
    return list(_converted(messages, first))


def _converted(messages: Sequence[Any], first: int) -> Iterator[BaseMessage]:
    for place in range(first, len(messages)):
        try:
            (message,) = convert_to_messages([messages[place]])
        except (ValueError, NotImplementedError):
            continue  # A graph may keep anything under that name.
        yield message.model_copy(update={"id": _id_of(place, messages[place])})


def appends(
    channel: BaseChannel[Any, Any, Any], new: Sequence[BaseMessage], gone: Collection[str]
) -> bool:
    """Whether writing the new messages to the channel is all that it takes."""
    return _reduces(channel) and not gone and not (new and _clears(new[0]))


def replacing(
    channel: BaseChannel[Any, Any, Any],
    old: Sequence[Any],
    new: Sequence[BaseMessage],
    gone: Collection[str],
) -> Any:
    """The write that sets the whole list, since not every reducer knows `RemoveMessage`."""
    if new and _clears(new[0]):
        whole = list(new[1:])
    else:
        kept = zip(ids_of(old), old, strict=True)
        whole = [*(message for id_, message in kept if id_ not in gone), *new]
    return Overwrite(whole) if _reduces(channel) else whole


def _reduces(channel: BaseChannel[Any, Any, Any]) -> bool:
    return not isinstance(channel, LastValue)


def _clears(message: BaseMessage) -> bool:
    return isinstance(message, RemoveMessage) and message.id == REMOVE_ALL_MESSAGES
