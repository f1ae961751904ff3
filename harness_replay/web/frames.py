"""Deliveries as Server-Sent Events. No I/O."""

import operator
from collections.abc import Iterator
from itertools import groupby

import msgspec

from harness_replay.events.base import Delivery, Event, event_body
from harness_replay.events.drafts import draft_key
from harness_replay.events.types import TokenDelta
from harness_replay.journal.encoding import to_json
from harness_replay.limits import MIB

HEARTBEAT = b":\n\n"

_CACHE_BYTES = 4 * MIB


def event_json(event: Event, seq: int | None) -> bytes:
    """Always one line: a line break in the data could forge a field of the frame."""
    return to_json({"seq": seq, "type": event.type, "body": event_body(event)})


def named_frame(name: str, data: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), to_json(data))


def retry_frame(seconds: float) -> bytes:
    return b"retry: %d\n\n" % (seconds * 1000)


def _draft_of(delivery: Delivery) -> object:
    return draft_key(delivery.event) if isinstance(delivery.event, TokenDelta) else None


def merge_tokens(batch: list[Delivery]) -> Iterator[Delivery]:
    """Neighbouring tokens of one draft as one. A stream leaves no holes between them."""
    for key, group in groupby(batch, _draft_of):
        if key is None:
            yield from group
            continue
        tokens = [event for event, _ in group if isinstance(event, TokenDelta)]
        text = "".join([token.text for token in tokens])
        yield Delivery(msgspec.structs.replace(tokens[0], text=text), None)


class Frames:
    """Encodes each durable event once, however many clients it goes to."""

    def __init__(self) -> None:
        self._durable: dict[tuple[str, int], tuple[Event, bytes]] = {}
        self._bytes = 0
        # Clients that keep up all get the same batch, one after the other.
        self._last_batch: list[Delivery] = []
        self._last_encoded = b""

    def clear(self) -> None:
        self._durable.clear()
        self._bytes, self._last_batch, self._last_encoded = 0, [], b""

    def encode(self, session_id: str, batch: list[Delivery]) -> bytes:
        last = self._last_batch
        # By identity: the hub shares its deliveries, and equal events may encode differently.
        same = len(batch) == len(last) and batch[-1] is last[-1]
        if not (same and (len(batch) == 1 or all(map(operator.is_, batch, last)))):
            frames = [self._frame(session_id, event, seq) for event, seq in merge_tokens(batch)]
            self._last_batch, self._last_encoded = batch, b"".join(frames)
        return self._last_encoded

    def _frame(self, session_id: str, event: Event, seq: int | None) -> bytes:
        if seq is None:
            return b"data: %b\n\n" % event_json(event, None)
        known, frame = self._durable.get((session_id, seq), (None, b""))
        if known is not event and known != event:  # A redaction keeps the seq and the id.
            if self._bytes > _CACHE_BYTES:
                self.clear()
            frame = b"id: %d\ndata: %b\n\n" % (seq, event_json(event, seq))
            self._durable[session_id, seq] = event, frame
            self._bytes += len(frame)
        return frame
