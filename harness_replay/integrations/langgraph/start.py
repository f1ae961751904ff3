"""Where a turn's graph starts: a checkpoint, and the messages that the journal has beyond it.

A run that finishes leaves a note of its checkpoint. What the model's history has after the last
such note came from somewhere else: the new prompt, a failed turn, a plain loop or a compaction.
A retraction outdates the notes after it, so the whole state goes back to before it.
"""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from langchain_core.messages import AIMessage, AnyMessage, BaseMessage, RemoveMessage, ToolMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.graph.message import REMOVE_ALL_MESSAGES

import harness_replay as hr
from harness_replay import seam
from harness_replay.integrations.langgraph import results, values
from harness_replay.integrations.langgraph.messages import native, with_remark
from harness_replay.integrations.langgraph.notes import NOTES, Finished, Said
from harness_replay.integrations.langgraph.thread import Thread


class Start(NamedTuple):
    checkpoint: str | None
    entries: Sequence[seam.HistoryEntry]
    unsendable: Sequence[str] = ()


class Progress(NamedTuple):
    """`is_whole` unless other turns ran between the attempts of this one.

    `own` has the ids of all the checkpoints that these attempts stored, oldest first.
    """

    checkpoint: str
    own: Sequence[str]
    is_whole: bool


def progress(turn: hr.Turn, history: seam.History, thread: Thread) -> Progress | None:
    """How far the turn and its earlier attempts have come. None if their graph has not begun."""
    first = history.first_attempt(turn.id)
    edited, is_whole, own = None, True, list[str]()
    for note, entry, _ in thread.newest_first():
        if (writer := entry.event.turn_id) is None:  # Such as `aupdate_state` during a pause.
            edited = edited if own else edited or note.id
        elif history.first_attempt(writer) == first:
            own.append(note.id)
        elif first == turn.id:
            break
        elif not own:
            is_whole = False
    return Progress((is_whole and edited) or own[0], own[::-1], is_whole) if own else None


async def start(turn: hr.Turn, history: seam.History, thread: Thread) -> Start:
    entries, checkpoint, seq = history.entries, None, 0
    unsendable: Sequence[str] = ()
    for place in reversed(range(len(entries))):
        entry = entries[place]
        if isinstance(entry.note, Finished) and not history.is_outdated(entry):
            entries, checkpoint, seq = entries[place + 1 :], entry.note.checkpoint, entry.seq
            unsendable = entry.note.unsendable
            break
    else:
        if entries and entries[0].compacted is not None:  # It replaces the messages alone.
            checkpoint, seq = await _last_finished(turn, before=entries[0].seq)
    for note, entry, _ in thread.newest_first():
        if entry.seq < seq:
            break
        if entry.event.turn_id is None and not history.is_outdated(entry):
            return Start(note.id, _from_the_next_turn(entries, entry.seq, turn.id))
    return Start(checkpoint, entries, unsendable)


async def _last_finished(turn: hr.Turn, *, before: int) -> tuple[str | None, int]:
    async with contextlib.aclosing(seam.Conversation(turn).backwards(*NOTES)) as entries:
        async for entry in entries:
            if isinstance(entry.note, Finished) and entry.seq < before:
                return entry.note.checkpoint, entry.seq
    return None, 0


def _from_the_next_turn(
    entries: Sequence[seam.HistoryEntry], seq: int, turn_id: str
) -> Sequence[seam.HistoryEntry]:
    """A checkpoint that was written with no run stands for the turns that began before it."""
    for place, entry in enumerate(entries):
        begins = isinstance(entry.event, hr.TurnStarted) or entry.compacted is not None
        if begins and (entry.seq > seq or entry.event.turn_id == turn_id):
            return entries[place:]
    return ()


async def messages_in(
    history: seam.History, entries: Sequence[seam.HistoryEntry], serde: SerializerProtocol
) -> list[BaseMessage]:
    found: list[BaseMessage] = []
    for entry in entries:
        if entry.compacted is not None:
            found = [RemoveMessage(REMOVE_ALL_MESSAGES)]
        shown = [each for message in history.messages_of(entry) for each in native(message)]
        for place, message in enumerate(shown):
            message.id = f"{entry.event.event_id}-{place}"
        exact = _exact(history, entry.event.event_id, serde)
        if shown and exact and isinstance(reply := exact[0], AIMessage):
            shown = [reply, *await _results(history, entry, reply, shown, serde)]
        found += shown
    return found


def _exact(history: seam.History, event_id: str, serde: SerializerProtocol) -> list[AnyMessage]:
    notes = [note for note in history.notes_of(event_id) if isinstance(note, Said)]
    return [message for note in notes for message in values.load_messages(serde, note.messages)]


async def _results(
    history: seam.History,
    entry: seam.HistoryEntry,
    reply: AIMessage,
    shown: list[AnyMessage],
    serde: SerializerProtocol,
) -> list[AnyMessage]:
    """Each call's result: as it was said, or as it was stored, or what is known of the call."""
    known = {each.tool_call_id: each for each in shown if isinstance(each, ToolMessage)}
    for call, event_id in history.calls_of(entry):
        said = _exact(history, event_id, serde) if event_id else []
        known |= {each.tool_call_id: each for each in said if isinstance(each, ToolMessage)}
        if event_id is None and call.key is not None and entry.event.turn_id is not None:
            outcome = await history.outcome(entry.event.turn_id, call.key)
            result = results.restored(serde, outcome, call.id, call.name)
            if outcome.has_result and isinstance(result, ToolMessage):
                known[call.id] = with_remark(result, outcome.remark)
    return [known[id_] for call in reply.tool_calls if (id_ := call["id"]) in known]
