"""Reading the first version's notes as today's."""

import contextlib

import msgspec

from harness_replay import MessagesRetracted, ReplayDecodeError, StepDone, TurnStarted
from harness_replay.integrations.pydantic_ai.notes import (
    NOTES,
    MessagesNote,
    OldHistoryNote,
    ReplyNote,
    RewriteNote,
    StoredMessage,
)
from harness_replay.seam import Conversation, HistoryEntry, ListDiff, Note


class _Kind(msgspec.Struct):
    kind: str


async def upgraded_notes(conversation: Conversation) -> dict[int, list[Note]]:
    """By the seq of each old note. Each builds on all before it, even on those of failed turns."""
    reading = conversation.backwards(*NOTES, events=(TurnStarted, StepDone, MessagesRetracted))
    async with contextlib.aclosing(reading):
        entries = [entry async for entry in reading]
    upgraded: dict[int, list[Note]] = {}
    history: list[StoredMessage] = []
    # By the id of each turn's start, the history before it. The old notes went back to that.
    before: dict[str, list[StoredMessage]] = {}
    shown_by: str | None = None
    turns: set[str | None] = set()
    for entry in reversed(entries):
        event = entry.event
        if isinstance(event, TurnStarted):
            before[event.event_id], shown_by = history, event.event_id
        elif isinstance(event, StepDone):
            shown_by = shown_by if event.partial else event.event_id
        elif isinstance(event, MessagesRetracted):
            starts, retracted = list(before), set(event.event_ids)
            if gone := [place for place, id_ in enumerate(starts) if id_ in retracted]:
                history = before[starts[gone[0]]]
                before.update(dict.fromkeys(starts[gone[0] :], history))
        elif isinstance(entry.note, OldHistoryNote):
            try:
                old, history = history, _applied(history, entry.note.messages, entry.seq)
                is_first = event.turn_id not in turns
                upgraded[entry.seq] = _notes(entry.note, old, history, shown_by, is_first)
                turns.add(event.turn_id)
            except (ValueError, RecursionError) as error:
                raise _unreadable(entry, error) from error
    return upgraded


def _applied(old: list[StoredMessage], pieces: ListDiff, seq: int) -> list[StoredMessage]:
    new: list[StoredMessage] = []
    reached = 0
    for piece in pieces:
        if isinstance(piece, str):
            texts = [piece]
        elif not 0 <= piece[0] < piece[1] <= len(old):
            raise ValueError("it refers to text that no earlier note holds")
        elif piece[0] >= reached:
            new += old[piece[0] : piece[1]]
            reached, texts = piece[1], []
        else:  # Moved or repeated, so these are other messages with the same text.
            texts = [message.text for message in old[piece[0] : piece[1]]]
        for text in texts:
            new.append(StoredMessage(f"{seq}.{len(new)}", text))
    return new


def _notes(
    note: OldHistoryNote,
    old: list[StoredMessage],
    new: list[StoredMessage],
    shown_by: str | None,
    is_first_of_turn: bool,
) -> list[Note]:
    last, notes = note.messages[-1] if note.messages else None, list[Note]()
    # A note added one message at the end. If it dropped the last one, it only replaced that.
    if note.calls is not None and isinstance(last, str) and _is_response(last):
        notes.append(ReplyNote(message=new[-1], calls=note.calls, shown_by=shown_by))
    elif isinstance(last, str) and (is_first_of_turn or not old or old[-1] in new[-3:]):
        notes.append(MessagesNote(messages=new[-1:], shown_by=shown_by))
    earlier = new[:-1] if notes else new
    if not old and earlier:  # A history that was taken over, which no event shows.
        return [MessagesNote(messages=earlier), *notes]
    return [*notes, *filter(None, [RewriteNote.between(old, earlier)])]


def _is_response(text: str) -> bool:
    return msgspec.json.decode(text, type=_Kind).kind == "response"


def _unreadable(entry: HistoryEntry, error: Exception) -> ReplayDecodeError:
    session_id = entry.event.session_id
    return ReplayDecodeError(
        f"the note at seq {entry.seq} of session {session_id!r} cannot be read: {error}",
        session_id=session_id,
        seq=entry.seq,
    )
