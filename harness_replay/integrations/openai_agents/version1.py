"""Version 1 of the format named items and states by counting from the journal's start."""

from contextlib import aclosing

from harness_replay import MessagesRetracted, ReplayDecodeError
from harness_replay.integrations.openai_agents.notes import (
    NOTES,
    ItemsNote,
    Place,
    V1RemovedNote,
    V1StateNote,
)
from harness_replay.seam import Conversation, HistoryEntry, ListDiff, start_id


async def removed_places(conversation: Conversation) -> set[Place]:
    """The items that notes of the kind "so many leave the end" have removed."""
    live: list[tuple[Place, str]] = []
    removed: set[Place] = set()
    follows_removal = False
    for event, seq, note in await _from_the_start(conversation):
        if type(note) is ItemsNote:
            shown_by = note.shown_by or start_id(event.turn_id or "")
            live += (((event.event_id, index), shown_by) for index in range(len(note.items)))
        elif isinstance(note, V1RemovedNote):
            if not 0 < note.count <= len(live):
                raise unreadable(conversation, seq, "it removes items that no earlier note holds")
            removed.update(place for place, _ in live[-note.count :])
            del live[-note.count :]
        elif isinstance(event, MessagesRetracted) and not follows_removal:
            gone = set(event.event_ids)
            live = [(place, shown_by) for place, shown_by in live if shown_by not in gone]
        follows_removal = isinstance(note, V1RemovedNote)
    return removed


async def state_diffs(conversation: Conversation, last_seq: int) -> list[ListDiff]:
    """Each state is a difference from the loop's state before it."""
    entries = await _from_the_start(conversation)
    return [e.note.state for e in entries if isinstance(e.note, V1StateNote) and e.seq <= last_seq]


def unreadable(conversation: Conversation, seq: int, reason: str) -> ReplayDecodeError:
    session_id = conversation.session_id
    return ReplayDecodeError(
        f"the note at seq {seq} of session {session_id!r} cannot be read: {reason}",
        session_id=session_id,
        seq=seq,
    )


async def _from_the_start(conversation: Conversation) -> list[HistoryEntry]:
    async with aclosing(conversation.backwards(*NOTES, events=(MessagesRetracted,))) as found:
        return [entry async for entry in found][::-1]
