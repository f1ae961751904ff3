"""The text so far of open steps. The hub, streams and the transcript all follow these rules."""

import msgspec

from harness_replay.events.base import Event
from harness_replay.events.types import (
    TURN_ENDS,
    DraftDiscarded,
    StepDone,
    TokenDelta,
    TurnPaused,
)

# Loop, turn, step and channel.
DraftKey = tuple[str | None, str | None, str | None, str]

_ENDS_ONE_STEP = (StepDone, DraftDiscarded)
ENDS_DRAFTS = (*_ENDS_ONE_STEP, TurnPaused, *TURN_ENDS)


def draft_key(delta: TokenDelta) -> DraftKey:
    return (delta.loop_id, delta.turn_id, delta.step_id, delta.channel)


def ends_draft(event: Event, key: DraftKey) -> bool:
    """Whether an event, one of ENDS_DRAFTS, closes the draft with this key."""
    if key[:2] != (event.loop_id, event.turn_id):
        return False
    if isinstance(event, _ENDS_ONE_STEP) and event.step_id and key[2]:
        return event.step_id == key[2]
    return True


def unseen_part(delta: TokenDelta, seen_chars: int) -> TokenDelta | None:
    """What a delta adds to a draft of this length. None if it repeats text or leaves a hole."""
    if delta.offset == seen_chars:
        return delta
    if not delta.offset < seen_chars < delta.offset + len(delta.text):
        return None
    return msgspec.structs.replace(
        delta, text=delta.text[seen_chars - delta.offset :], offset=seen_chars
    )


class Draft:
    """One channel of one step. Past `max_chars` it only counts."""

    __slots__ = ("_max_chars", "_parts", "chars")

    def __init__(self, max_chars: float = float("inf")) -> None:
        self._max_chars = max_chars
        self._parts: list[str] = []
        self.chars = 0

    def add(self, text: str) -> None:
        if self.chars < self._max_chars:
            self._parts.append(text)
        self.chars += len(text)

    @property
    def text(self) -> str:
        if len(self._parts) != 1:
            self._parts = ["".join(self._parts)]
        return self._parts[0]
