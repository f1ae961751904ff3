"""The items that a model is sent, from the notes of a history."""

import contextlib
import itertools
import json
from collections.abc import Container, Iterable, Sequence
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


class _Fold:
    """It lasts from turn to turn, and takes only the entries that are new."""

    def __init__(self) -> None:
        self.items: list[StoredItem] = []
        self.dropped: set[Place] = set()
        # By turn, the prompts that nothing has answered or passed on, each with its index.
        self.unsent: dict[str | None, tuple[int, TurnStarted]] = {}
        self.has_v1_removal = False
        self._entries = 0

    def catch_up(self, history: History) -> None:
        for entry in history.entries[self._entries :]:
            self._add(history, entry)
        self._entries = max(self._entries, len(history.entries))

    def _add(self, history: History, entry: HistoryEntry) -> None:
        event, _, note = entry
        if isinstance(note, ItemsNote):
            self.unsent.pop(event.turn_id, None)
            # A note with nothing to show goes with its turn.
            if note.shown_by or not history.is_retracted(start_id(event.turn_id or "")):
                self.items += items_in(entry)
        elif isinstance(note, DroppedNote):
            self.dropped.update(note.places)
        elif isinstance(note, V1RemovedNote):
            self.has_v1_removal = True
        elif isinstance(event, TurnStarted):
            self.unsent[event.turn_id] = (len(self.items), event)
        elif isinstance(event, StepDone):
            if not event.partial:
                self.unsent.pop(event.turn_id, None)
        elif (summary := entry.compacted) is not None:
            self.items += (
                StoredItem(items.dump(item), (event.event_id, index), None, None)
                for index, item in enumerate(items.from_messages(summary))
            )


async def live_items(conversation: Conversation, history: History) -> list[StoredItem]:
    """The items that have not been dropped or retracted, in order."""
    fold = history.memo.get(_Fold) or history.memo.setdefault(_Fold, _Fold())
    fold.catch_up(history)
    found: list[StoredItem] = fold.items[:]
    # A turn may have been cut off before its run stored the prompt as an item.
    for turn_id, (index, start) in reversed(fold.unsent.items()):
        was_cut_off = history.status(turn_id or "") == "interrupted"
        if was_cut_off and start.message is not None and not history.notes_of(start.event_id):
            text = items.dump(items.as_item(start.message))
            found.insert(index, StoredItem(text, None, start.event_id, turn_id))
    if fold.has_v1_removal:
        fold.dropped |= await version1.removed_places(conversation)
        fold.has_v1_removal = False
    return [item for item in found if item.place not in fold.dropped] if fold.dropped else found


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


def decoded(conversation: Conversation, listed: Sequence[StoredItem]) -> list[Item]:
    with contextlib.suppress(ValueError, RecursionError):  # At once is quicker by far.
        found: list[Item] = json.loads(f"[{','.join([item.text for item in listed])}]")
        if len(found) == len(listed):
            return found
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
