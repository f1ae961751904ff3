"""How a run's list of messages differs from what is stored of it."""

import asyncio
import hashlib
import itertools
import operator
import secrets
from collections.abc import Container, Sequence

import msgspec
from pydantic_ai import messages as ai

from harness_replay.integrations.pydantic_ai import messages, requests
from harness_replay.integrations.pydantic_ai.history import MESSAGES_AT_A_TIME
from harness_replay.integrations.pydantic_ai.notes import StoredMessage

# Pydantic AI itself changes only the last few messages in place.
_RECENT = 3


class Mirror:
    """What is stored of a run's history, with the run's own object for each message."""

    def __init__(self, stored: list[StoredMessage], taken: Container[str] = ()) -> None:
        self.stored = stored
        self._taken = taken
        self.follow(secrets.token_hex())
        # Older messages that a hook has changed in place.
        self._changed: set[StoredMessage] = set()

    def follow(self, event_id: str) -> None:
        """New messages get ids from this event's, so that a re-run gives them the same ones."""
        stem = hashlib.sha256(event_id.encode()).hexdigest()[:12]
        self._ids = (f"{stem}.{number}" for number in itertools.count())

    def new(self, text: str) -> StoredMessage:
        return StoredMessage(next(id_ for id_ in self._ids if id_ not in self._taken), text)

    async def as_sent(self, history: Sequence[ai.ModelMessage]) -> list[msgspec.Raw]:
        """A request's messages as they are recorded. This is where changes in place are noticed."""
        known = {id(message.live): message for message in self.stored}
        sent = []
        for place, message in enumerate(list(history), 1):
            stored = known.get(id(message))
            if stored is None:
                sent.append(requests.as_sent(messages.dump(message)))
            elif stored.is_intact():
                stored.sent = stored.sent or requests.as_sent(stored.text)
                sent.append(stored.sent)
            else:
                sent.append(requests.as_sent(text := messages.dump(message)))
                if text == stored.text:
                    stored.hold(message)
                else:
                    self._changed.add(stored)
            if not place % MESSAGES_AT_A_TIME:
                await asyncio.sleep(0)
        return sent

    async def match(self, history: list[ai.ModelMessage]) -> list[StoredMessage]:
        """For each message the stored one that has its text, or else a new one, in order."""
        old = self.stored
        same = 0
        if not self._changed:
            matches = list(map(operator.is_, history, [message.live for message in old]))
            same = max(0, (matches.index(False) if False in matches else len(matches)) - _RECENT)
        rest = old[same:]
        places = {message: place for place, message in enumerate(rest)}
        by_object = {id(message.live): message for message in rest}
        by_text: dict[str, StoredMessage] | None = None
        new, reached = old[:same], -1
        for place, message in enumerate(history[same:], same):
            found = by_object.get(id(message))
            is_recent = place >= len(history) - 2 * _RECENT
            if found is None or found in self._changed or (is_recent and not found.is_intact()):
                by_text = by_text or {stored.text: stored for stored in rest}
                text = messages.dump(message)
                found = by_text.get(text) or self.new(text)
                if places.get(found, len(rest)) > reached:
                    found.hold(message)
                if not place % MESSAGES_AT_A_TIME:
                    await asyncio.sleep(0)
            if found in places and places[found] <= reached:  # Moved, or there twice.
                (found := self.new(found.text)).hold(message)
            reached = places.get(found, reached)
            new.append(found)
        self._changed.clear()
        return new
