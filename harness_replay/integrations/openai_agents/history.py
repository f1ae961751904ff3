"""The items that a model is sent, from the notes of a history."""

import itertools
import json
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from harness_replay import Event, MessagesRetracted, StepDone, ToolCall, TurnStarted
from harness_replay.integrations.openai_agents import items, version1
from harness_replay.integrations.openai_agents.items import Item
from harness_replay.integrations.openai_agents.notes import (
    NOTES,
    DroppedNote,
    InnerReplyNote,
    ItemsNote,
    KeptNote,
    Place,
    ReplyNote,
    SnapshotNote,
    V1RemovedNote,
)
from harness_replay.integrations.openai_agents.shown import shown
from harness_replay.seam import Conversation, History, HistoryEntry, Outcome, start_id

_UNKNOWN = Outcome("unknown", ToolCall("", "", state="unknown").explanation)


class StoredItem(NamedTuple):
    text: str
    # None for an item that no note holds, such as the output of a call that never got one.
    place: Place | None
    shown_by: str | None
    turn_id: str | None
    seq: int = 0


def items_in(entry: HistoryEntry) -> list[StoredItem]:
    event, seq, note = entry
    if not isinstance(note, ItemsNote) or isinstance(note, InnerReplyNote):
        return []
    name = (isinstance(note, ReplyNote) and note.shown_by) or event.event_id
    turn_id = note.turn_id if isinstance(note, KeptNote) else event.turn_id
    return [
        StoredItem(text, (name, index), note.shown_by, turn_id, seq)
        for index, text in enumerate(note.items)
    ]


async def live_items(conversation: Conversation, history: History) -> list[StoredItem]:
    """The items that have not been dropped or retracted, in order."""
    found: list[StoredItem] = []
    dropped: set[Place] = set()
    # Turns that began with a prompt, and in which nothing has answered it or passed it on.
    unsent: dict[str | None, int] = {}
    has_v1_removal = False
    for entry in history.entries:
        event, _, note = entry
        if isinstance(note, ItemsNote):
            unsent.pop(event.turn_id, None)
            # A note with nothing to show goes with its turn.
            if note.shown_by or not history.is_retracted(start_id(event.turn_id or "")):
                found += items_in(entry)
        elif isinstance(note, DroppedNote):
            dropped.update(note.places)
        elif isinstance(note, V1RemovedNote):
            has_v1_removal = True
        elif isinstance(event, TurnStarted):
            unsent[event.turn_id] = len(found)
            found.append(StoredItem("", None, event.event_id, event.turn_id))
        elif isinstance(event, StepDone):
            if not event.partial:
                unsent.pop(event.turn_id, None)
        elif (summary := entry.compacted) is not None:
            found += (
                StoredItem(items.dump(item), (event.event_id, index), None, None)
                for index, item in enumerate(items.from_messages(summary))
            )
    if has_v1_removal:
        dropped |= await version1.removed_places(conversation)
    _fill_in_prompts(history, found, unsent)
    return [item for item in found if item.text and item.place not in dropped]


def _fill_in_prompts(
    history: History, found: list[StoredItem], unsent: dict[str | None, int]
) -> None:
    """A turn may have been cut off before its run stored the prompt as an item."""
    for turn_id, index in unsent.items():
        start = found[index].shown_by or ""
        if history.status(turn_id or "") != "interrupted" or history.notes_of(start):
            continue
        event = next(event for event, _, _ in history.entries if event.event_id == start)
        if isinstance(event, TurnStarted) and event.message is not None:
            found[index] = found[index]._replace(text=items.dump(items.as_item(event.message)))


async def stand_ins(
    conversation: Conversation, history: History, listed: list[StoredItem]
) -> list[tuple[StoredItem, Outcome]]:
    """Outputs for the calls among one turn's items that have none, with what is known of each."""
    waiting: dict[str, tuple[StoredItem, Item]] = {}
    for stored, item in zip(listed, decoded(conversation, listed), strict=True):
        if items.is_local_call(item):
            waiting[items.call_id_of(item)] = (stored, item)
        elif items.is_output(item):
            waiting.pop(items.call_id_of(item), None)
    outputs = []
    for call_id, (stored, item) in waiting.items():
        call = _call(history, stored.shown_by, call_id)
        key = call and (call.key or (call.gate and call.gate.key))
        outcome = await history.outcome(stored.turn_id or "", key or "")
        if not key and stored.place is not None and stored.place[0] != stored.shown_by:
            outcome = _UNKNOWN  # No run of ours got this reply, so nothing watched its calls.
        if (output := items.stand_in(item, outcome)) is not None:
            outputs.append((stored._replace(text=items.dump(output), place=None), outcome))
    return outputs


def _call(history: History, step_id: str | None, call_id: str) -> ToolCall | None:
    steps = (entry for entry in reversed(history.entries) if entry.event.event_id == step_id)
    calls = [call for step in itertools.islice(steps, 1) for call, _ in history.calls_of(step)]
    return next((call for call in reversed(calls) if call.id == call_id), None)


async def read_items(
    conversation: Conversation, limit: int | None, without: Container[Place | None] = ()
) -> list[StoredItem]:
    """At least the last `limit` items. As in SQLite, a negative limit is no limit."""
    window = None if limit is None or limit < 0 else limit + 1
    while True:
        history = await conversation.history(*NOTES, limit=window)
        listed = await live_items(conversation, history)
        if without:
            listed = [item for item in listed if item.place not in without]
        listed = await _with_stand_ins(conversation, history, listed)
        # A window counts public messages, and some of those have no item.
        if window is None or len(listed) >= (limit or 0) or _blocks_in(history) < window:
            return listed
        window *= 4


async def _with_stand_ins(
    conversation: Conversation, history: History, listed: list[StoredItem]
) -> list[StoredItem]:
    cut_short = {
        turn_id
        for turn_id in {item.turn_id for item in listed}
        if turn_id is not None and history.status(turn_id) in ("failed", "interrupted")
    }
    if not cut_short:
        return listed
    whole: list[StoredItem] = []
    attempts = itertools.groupby(listed, lambda item: history.first_attempt(item.turn_id or ""))
    for _, group in attempts:
        whole += (own := list(group))
        if own[-1].turn_id in cut_short:
            whole += (output for output, _ in await stand_ins(conversation, history, own))
    return whole


def _blocks_in(history: History) -> int:
    events = [entry.event for entry in history.entries]
    steps = (event for event in events if isinstance(event, StepDone))
    return len(events) + sum(len(message.blocks) for step in steps for message in step.messages)


def latest(listed: list[StoredItem], limit: int | None) -> list[StoredItem]:
    return listed if limit is None or limit < 0 else listed[max(0, len(listed) - limit) :]


def decoded(conversation: Conversation, listed: Iterable[StoredItem]) -> list[Item]:
    found = []
    for item in listed:
        try:
            found.append(json.loads(item.text))
        except (ValueError, RecursionError) as error:
            raise version1.unreadable(conversation, item.seq, str(error)) from error
    return found


def one_by_one(listed: Iterable[Item], **header: Any) -> list[Event]:
    """The events that add items so that each can be retracted alone."""
    events: list[Event] = []
    for item in listed:
        note = ItemsNote(items=[items.dump(item)])
        if messages := shown([json.loads(note.items[0])]):
            events.append(StepDone(messages=messages, **header))
            note.shown_by = events[-1].event_id
        events.append(note.event(**header))
    return events


def removal(listed: list[StoredItem], *steps: str, **header: Any) -> list[Event]:
    """The events that take items out of the history, and their steps out of the transcript."""
    places = [item.place for item in listed if item.place is not None]
    shown_by = [*dict.fromkeys([*steps, *(item.shown_by for item in listed if item.shown_by)])]
    events: list[Event] = [DroppedNote(places=places).event(**header)] if places else []
    return [*events, MessagesRetracted(event_ids=shown_by, **header)] if shown_by else events


def snapshot(listed: Iterable[Item], **header: Any) -> Event:
    return SnapshotNote(items=[items.dump(item) for item in listed]).event(**header)
