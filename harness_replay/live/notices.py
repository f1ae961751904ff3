"""Tells workers, here and in other processes, that a session has work for them."""

import contextlib
from collections.abc import Callable

import msgspec

from harness_replay.journal.backend import Relay
from harness_replay.journal.encoding import CODEC_ERRORS

# No session can have this id.
_CHANNEL = ""

# Gets a session's id, or None when notices may have been missed.
Subscriber = Callable[[str | None], None]


class Notices:
    """Any notice may be lost, so workers also look for themselves."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._subscribers: list[Subscriber] = []

    def post(self, session_id: str) -> None:
        self._tell(session_id)
        self._relay.send(_CHANNEL, msgspec.json.encode(session_id))

    def subscribe(self, subscriber: Subscriber) -> None:
        self._subscribers.append(subscriber)
        self._relay.listen(_CHANNEL, self._receive)

    def unsubscribe(self, subscriber: Subscriber) -> None:
        self._subscribers.remove(subscriber)
        if not self._subscribers:
            self._relay.listen(_CHANNEL, None)

    def _receive(self, message: bytes | None) -> None:
        with contextlib.suppress(*CODEC_ERRORS):
            self._tell(None if message is None else msgspec.json.decode(message, type=str))

    def _tell(self, session_id: str | None) -> None:
        for subscriber in self._subscribers:
            subscriber(session_id)
