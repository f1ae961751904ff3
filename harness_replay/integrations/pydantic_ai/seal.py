"""Noticing that a message was changed in place, for far less than it costs to dump it."""

from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

_UNCHANGING = frozenset({type(None), str, bytes, int, float, bool, datetime, timedelta, Decimal})


class Seal:
    """Each list, dict and dataclass in a value, with a shallow copy of it.

    Python compares members by identity first, so an unchanged value is checked without a call.
    """

    __slots__ = ("_containers", "_copies")

    def __init__(self, containers: list[Any]) -> None:
        self._containers = containers
        self._copies = [container.copy() for container in containers]

    @classmethod
    def on(cls, value: object) -> "Seal | None":
        """None if the value holds an object whose changes would not show."""
        containers: list[Any] = []
        pending: list[Any] = [value]
        seen: set[int] = set()
        while pending:
            kind = type(item := pending.pop())
            if id(item) in seen:
                continue
            seen.add(id(item))
            if hasattr(kind, "__dataclass_fields__") and hasattr(item, "__dict__"):
                item = vars(item)
            elif kind not in (dict, list, tuple):
                return None
            if kind is not tuple:
                containers.append(item)
            members = item.values() if isinstance(item, dict) else item
            pending += [member for member in members if type(member) not in _UNCHANGING]
        return cls(containers)

    def is_unbroken(self) -> bool:
        try:
            return self._containers == self._copies
        except (TypeError, ValueError):  # Such as a new array, whose == gives no truth value.
            return False
