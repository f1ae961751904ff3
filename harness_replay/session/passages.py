"""The text that a search looks through. This is the only place that says what is public enough."""

import asyncio
import bisect
import hashlib
import unicodedata
from collections.abc import AsyncGenerator, Iterable, Iterator
from typing import NamedTuple

import msgspec

from harness_replay.events import messages
from harness_replay.events import types as ev
from harness_replay.events.base import Event, UnknownEvent
from harness_replay.events.details import DETAILS_TOPIC, change_noted_in
from harness_replay.events.registry import registry_of
from harness_replay.journal.index import ID_SEQ, Passage
from harness_replay.journal.store import Journals
from harness_replay.session import keys

MAX_QUERY_CHARS = 500
SNIPPET_MARGIN_CHARS = 60
# A long text is cut into pieces, which overlap so that no match is cut in all of them.
_PIECE_CHARS = 8192
_OVERLAP_CHARS = 2 * MAX_QUERY_CHARS
# Between two texts of one event. No needle has it, so no match spans them.
_APART = "\0"

_TITLE_KEY = 1
_NO_KEY = 0
_HEADER_FIELDS = frozenset(("type", *Event.__struct_fields__))


class Piece(NamedTuple):
    passage: Passage
    original: str

    @property
    def texts(self) -> list[str]:
        return self.original.split(_APART)

    @property
    def is_title(self) -> bool:
        return self.passage.key == _TITLE_KEY


def fold(text: str) -> str:
    """Without differences of case, width and spacing. Stored indexes depend on this recipe."""
    folded = unicodedata.normalize("NFKC", text).casefold().replace("i\N{COMBINING DOT ABOVE}", "i")
    return " ".join(folded.split()).replace(_APART, "\n")


def needle_of(query: str) -> str:
    if not isinstance(query, str):
        raise TypeError(f"a query must be text, not {type(query).__name__}")
    if len(query) > MAX_QUERY_CHARS:
        raise ValueError(f"a query can have {MAX_QUERY_CHARS} characters; search for a part of it")
    # Half a character is stored as the replacement character.
    whole = query.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return fold(whole.replace(_APART, " "))


def snippet(original: str, needle: str) -> str:
    """The first match in a piece, as it was written, with the words around it on one line."""
    text = next(part for part in original.split(_APART) if needle in fold(part))
    start, places = fold(text).index(needle), range(len(text) + 1)
    first, last = (
        bisect.bisect_left(places, folded_chars, key=lambda end: len(fold(text[:end])))
        for folded_chars in (start + 1, start + len(needle))
    )
    first, last = max(0, first - 1 - SNIPPET_MARGIN_CHARS), last + SNIPPET_MARGIN_CHARS
    shown = " ".join(text[first:last].split())
    return ("…" if first else "") + shown + ("…" if last < len(text) else "")


def without_app_classes(journals: Journals) -> Journals:
    """Every process must find the same text in a record, whichever classes it knows."""
    return Journals(journals.reader, None, registry_of(()), journals.limits, keep_unknown=True)


async def read_pieces(
    journals: Journals, session_id: str, first: int, last: int
) -> AsyncGenerator[Piece, None]:
    """The text of a range of records, in order. The session's id counts as `ID_SEQ`."""
    if first == ID_SEQ:
        yield Piece(Passage(ID_SEQ, _NO_KEY, fold(session_id)), session_id)
    if last == ID_SEQ:
        return
    plain = without_app_classes(journals)
    async with plain.events(session_id, first, last, view="internal") as cursor:
        async for event, seq in cursor:
            assert seq is not None
            for key in _taken_back(event):
                yield Piece(Passage(seq, key, None), "")
            for key, texts in _texts(event):
                for text in _cut(texts):
                    yield Piece(Passage(seq, key, fold(text)), text)
                    if len(text) > _PIECE_CHARS // 2:
                        await asyncio.sleep(0)


def standing(passages: Iterable[Passage]) -> list[int]:
    """The seqs of the passages that no later record has taken back."""
    found = list(passages)
    taken_back_at = {key: seq for seq, key, text in found if text is None}
    seqs = (s for s, key, text in found if text is not None and s >= taken_back_at.get(key, 0))
    return list(dict.fromkeys(seqs))


def _key(event_id: str) -> int:
    return int.from_bytes(hashlib.blake2b(event_id.encode(), digest_size=8).digest(), signed=True)


def _new_title(event: Event) -> str | None:
    """Empty if the event clears the title."""
    if type(event) is ev.SessionStarted and event.visibility == "public":
        return event.title
    is_note = type(event) is ev.InternalNote and event.visibility != "public"
    if is_note and isinstance(event, ev.InternalNote) and event.topic == DETAILS_TOPIC:
        title = change_noted_in(event).title
        return None if title is msgspec.UNSET else title or ""
    return None


def _taken_back(event: Event) -> list[int]:
    if _new_title(event) is not None:
        return [_TITLE_KEY]
    if event.visibility != "public":
        return []
    if type(event) is ev.MessagesRetracted:
        return [_key(event_id) for event_id in event.event_ids]
    if type(event) is ev.TurnStarted and event.resumable and event.turn_id:
        return [_key(keys.turn_queued(event.turn_id))]  # Its prompt is here again.
    return []


def _texts(event: Event) -> Iterator[tuple[int, Iterable[str | None]]]:
    if title := _new_title(event):
        yield _TITLE_KEY, [title]
    if event.visibility != "public":
        return
    match event:
        case ev.TurnQueued(message=message) | ev.TurnStarted(message=message) if message:
            yield _key(event.event_id), _in_blocks(message.blocks)
        case ev.StepDone():
            yield _key(event.event_id), (t for m in event.messages for t in _in_blocks(m.blocks))
        case ev.ToolStarted(name=text) | ev.TurnFailed(error=text):
            yield _NO_KEY, [text]
        case ev.GateOpened(gate=gate):
            yield _NO_KEY, [gate.title, gate.body, *_in_value(gate.arguments)]
        case ev.GateResolved():
            yield _NO_KEY, [event.text, *_in_value(event.arguments)]
        case ev.TurnDone(output=value) | ev.InternalNote(data=value):
            yield _NO_KEY, _in_value(value)
        case UnknownEvent(body=body) if "." in event.type:
            yield _NO_KEY, _in_value([body[name] for name in body if name not in _HEADER_FIELDS])


def _in_blocks(blocks: Iterable[messages.Block]) -> Iterator[str | None]:
    for block in blocks:
        match block:
            case messages.TextBlock() | messages.ThinkingBlock():
                yield block.text
            case messages.MediaBlock():
                yield block.name
            case messages.ToolCallBlock():
                yield block.name
                yield from _in_value(block.arguments)
            case messages.ToolResultBlock():
                yield from _in_blocks(block.content)


def _in_value(value: object) -> Iterator[str]:
    if isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _in_value(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _cut(texts: Iterable[str | None]) -> Iterator[str]:
    """Short texts share a piece."""
    short: list[str] = []
    chars = 0
    for text in filter(None, texts):
        if short and chars + len(text) > _PIECE_CHARS:
            yield _APART.join(short)
            short, chars = [], 0
        if len(text) <= _PIECE_CHARS:
            short.append(text)
            chars += len(text) + 1
        else:
            for start in range(0, len(text) - _OVERLAP_CHARS, _PIECE_CHARS - _OVERLAP_CHARS):
                yield text[start : start + _PIECE_CHARS]
    if short:
        yield _APART.join(short)
