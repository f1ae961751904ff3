"""What a model call gives, and the note that records it."""

from datetime import datetime
from typing import Any

import msgspec

from harness_replay.events.base import Event
from harness_replay.events.messages import Message
from harness_replay.events.types import InternalNote

# The topic, and the fields of `ModelCallNote`, are part of the stored format.
MODEL_CALL_TOPIC = "model.call"


class Usage(msgspec.Struct, frozen=True, kw_only=True):
    """The tokens that one or more model calls took. Two of them can be added."""

    input_tokens: int = 0
    output_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
        )


class ModelReply(msgspec.Struct, frozen=True):
    """What the function given to `Turn.model` returns to record the model's name and usage."""

    message: Message
    model: str | None = None
    usage: Usage | None = None


class ModelCallNote(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One attempt. Its reply is the step that is stored directly before it, in the same batch."""

    key: str
    started_at: datetime
    first_token_at: datetime | None = None
    model: str | None = None
    usage: Usage | None = None
    # The exception's class and text, if the attempt failed or was cut off.
    error: str | None = None
    cut_off: bool = False
    # More of the exception, for a re-run to raise it again.
    raised: Any = None
    # The request's difference from that of the note `base`, or from nothing; see `request_diff`.
    request: Any = msgspec.UNSET
    base: tuple[int, int] | None = None


def call_noted_in(event: Event) -> ModelCallNote | None:
    """None for any other event, and for an application's own note under the same topic."""
    if type(event) is not InternalNote or event.topic != MODEL_CALL_TOPIC:
        return None
    try:
        return msgspec.convert(event.data, ModelCallNote)
    except msgspec.ValidationError:
        return None
