"""Gap repair as a pure state machine. The stream does what it says.

The hub gives two numbers: a subscription's `head`, the last public seq when it began, and each
delivery's `after`, the public seq before it. `position` is the last seq that was forwarded.

| State      | Input                                      | Action                        |
|------------|--------------------------------------------|-------------------------------|
| connecting | subscribed, head > position                | replay (position, head]       |
| connecting | subscribed, head <= position               | listen, with no journal read  |
| replaying  | seq at or before the last one read         | drop                          |
| replaying  | the cursor passes head, or ends before it  | ReplayGapError                |
| listening  | after > position, or the hub drops us      | subscribe again               |
| listening  | seq <= position                            | drop                          |
| listening  | ephemeral with after < position            | drop                          |
| listening  | a token that repeats text or leaves a hole | trim it, or drop it           |
| listening  | anything else                              | forward                       |

A replay needs `head`, so it cannot come before subscribing.
"""

from typing import cast

from harness_replay.errors import ReplayGapError
from harness_replay.events.base import Delivery, Event
from harness_replay.events.drafts import ENDS_DRAFTS, DraftKey, ends_draft, unseen_part
from harness_replay.events.types import TokenDelta
from harness_replay.live.hub import Queued


class Repair:
    __slots__ = ("_head", "_read", "_seen_chars", "_session_id", "position")

    def __init__(self, session_id: str, position: int) -> None:
        self._session_id = session_id
        self.position = position
        self._head = self._read = position
        self._seen_chars: dict[DraftKey, int] = {}

    def subscribed(self, head: int, tip: int) -> None:
        if self.position > tip:
            raise self._gap(f"ends at seq {tip}, before the position {self.position}", tip + 1)
        # A position on a private record stands for the public one before it.
        self.position = self._read = min(self.position, head)
        self._head = head

    @property
    def replaying(self) -> bool:
        return self._read < self._head

    def read(self, seq: int | None) -> bool:
        """Whether the cursor's next event belongs to the gap. None is the cursor's end."""
        if seq is None or seq > self._head:
            problem = f"lacks the events from seq {self._read + 1} to {self._head}"
            raise self._gap(problem, self._read + 1)
        if seq <= self._read:
            return False
        self._read = seq
        return True

    def forward(self, deliveries: list[Delivery]) -> list[Delivery]:
        """Events other than tokens are on their way to the reader."""
        self.position = deliveries[-1].seq or self.position
        if self._seen_chars:
            for event, _ in deliveries:
                self._end_drafts(event)
        return deliveries

    def live(self, item: Queued) -> list[Delivery] | None:
        """What of an item to forward. None means: subscribe again."""
        if item.after != self.position:
            # The hub's chain has no holes, so an earlier `after` means an earlier event.
            return None if item.after > self.position else []
        key = item.draft
        if key is None:
            return self.forward(item.deliveries)
        seen = self._seen_chars.get(key, 0)
        if not item.start <= seen < item.end:
            return []
        self._seen_chars[key] = item.end
        if item.start == seen:
            return item.deliveries
        tokens = (cast(TokenDelta, event) for event, _ in item.deliveries)
        parts = (unseen_part(token, max(seen, token.offset)) for token in tokens)
        return [Delivery(part, None) for part in parts if part is not None]

    def _end_drafts(self, event: Event) -> None:
        if isinstance(event, ENDS_DRAFTS):
            self._seen_chars = {
                key: chars for key, chars in self._seen_chars.items() if not ends_draft(event, key)
            }

    def _gap(self, problem: str, seq: int) -> ReplayGapError:
        return ReplayGapError(
            f"the journal of session {self._session_id!r} {problem}; read it again from the start",
            session_id=self._session_id,
            seq=seq,
        )
