"""What harnesses tell each other over a relay. Any signal may be lost."""

from collections.abc import Iterator

import msgspec

from harness_replay.events.base import EphemeralEvent, Event, UnknownEvent
from harness_replay.events.registry import Registry
from harness_replay.events.types import TokenDelta
from harness_replay.journal.encoding import CODEC_ERRORS

_MAX_ESCAPE_BYTES = len(r"\u0000")
_OFFSET_DIGITS = 20


class Wake(msgspec.Struct, tag="wake"):
    """The journal has grown."""


class SendDrafts(msgspec.Struct, tag="drafts"):
    """A follower lacks the text so far."""


class CheckInbox(msgspec.Struct, tag="inbox"):
    """A request waits for the writer."""


class Live(msgspec.Struct, tag="live"):
    """An ephemeral event, and the public seq that it follows."""

    after: int
    event: msgspec.Raw


Signal = Wake | SendDrafts | CheckInbox | Live

encode = msgspec.json.Encoder().encode
_decoder: msgspec.json.Decoder[Signal] = msgspec.json.Decoder(Signal)

WAKE = encode(Wake())
SEND_DRAFTS = encode(SendDrafts())
CHECK_INBOX = encode(CheckInbox())


def decode(message: bytes) -> Signal | None:
    try:
        return _decoder.decode(message)
    except CODEC_ERRORS:
        return None


def live_event(signal: Live, registry: Registry, *, keep_unknown: bool) -> Event | None:
    try:
        event = registry.decode(bytes(signal.event), keep_unknown=keep_unknown)
    except CODEC_ERRORS:
        return None
    ephemeral = isinstance(event, (EphemeralEvent, UnknownEvent))
    return event if ephemeral and event.visibility == "public" else None


def live_messages(event: Event, after: int, max_bytes: int) -> Iterator[bytes]:
    """A token that is too long for one message is split. Any other such event is dropped."""

    def message_for(part: Event) -> bytes:
        return encode(Live(after, msgspec.Raw(encode(part))))

    message = message_for(event)
    if len(message) <= max_bytes:
        yield message
    elif isinstance(event, TokenDelta):
        room = max_bytes - len(message_for(msgspec.structs.replace(event, text="")))
        chars = (room - _OFFSET_DIGITS) // _MAX_ESCAPE_BYTES
        for start in range(0, len(event.text), chars) if chars > 0 else ():
            text = event.text[start : start + chars]
            yield message_for(
                msgspec.structs.replace(event, text=text, offset=event.offset + start)
            )
