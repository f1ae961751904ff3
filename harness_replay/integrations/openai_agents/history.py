"""The notes that hold an OpenAI Agents session, and their fold."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.integrations.list_diff import ListDiff, apply_diff
from harness_replay.integrations.notes import UNKNOWN, Fate, Note, Notes
from harness_replay.integrations.openai_agents import items
from harness_replay.integrations.openai_agents.items import Item
from harness_replay.session.controller import Controller

# A run's state is cut here, so that what it shares with the one before is stored once.
STATE_SEAM = "},"


class ItemsNote(Note):
    topic = "openai_agents.v1.items"

    items: list[str]
    # The public event that shows them.
    shown_by: str | None = None
    # The agent that was running.
    agent: str | None = None


class RemovedNote(Note):
    topic = "openai_agents.v1.removed"

    count: int


class StateNote(Note):
    topic = "openai_agents.v1.state"

    state: ListDiff
    # The key of each interruption, in the state's order.
    keys: list[str]
    # The places of the items that are stored, and that the SDK has yet to hand over.
    ahead: list[int] = []


class Entry(NamedTuple):
    text: str
    shown_by: str | None
    turn_id: str | None


class History(Notes):
    prefix = "openai_agents."
    kinds = (ItemsNote, RemovedNote, StateNote)

    def __init__(self, control: Controller, loop_id: str | None) -> None:
        super().__init__(control, loop_id)
        self.entries: list[Entry] = []
        self.state_pieces: list[str] = []
        # By turn: its last state, unless the run has got further since; and its last agent.
        self.pauses: dict[str | None, StateNote] = {}
        self.agents: dict[str | None, str | None] = {}
        self._call_keys: dict[tuple[str | None, str | None], tuple[int, str]] = {}
        self._after_removal = False

    def fold(self, event: Event) -> None:
        super().fold(event)
        self._after_removal = (
            isinstance(event, ev.InternalNote) and event.topic == RemovedNote.topic
        )
        if isinstance(event, (ev.ToolStarted, ev.GateOpened)):
            call = event.gate if isinstance(event, ev.GateOpened) else event
            self._call_keys[event.turn_id, call.tool_call_id] = (len(self.entries), call.key)

    def fold_note(self, note: Note, turn_id: str | None) -> None:
        if isinstance(note, ItemsNote):
            for text in note.items:
                json.loads(text)  # Here, a failure can name its seq.
            self.entries += (Entry(text, note.shown_by, turn_id) for text in note.items)
            self.pauses.pop(turn_id, None)
            self.agents[turn_id] = note.agent
            if turn_id is not None:
                self.unsent.clear()
        elif isinstance(note, RemovedNote):
            if not 0 < note.count <= len(self.entries):
                raise ValueError("it removes items that no earlier note holds")
            del self.entries[-note.count :]
            if not self.entries:
                self.unsent.clear()
        elif isinstance(note, StateNote):
            apply_diff(self.state_pieces, note.state)
            self.pauses = {turn_id: note}

    def retract(self, event_ids: set[str], turn_ids: set[str | None]) -> None:
        super().retract(event_ids, turn_ids)
        if not self._after_removal:  # Our own removals say exactly which items go.
            self.entries = [
                entry
                for entry in self.entries
                if not (
                    entry.shown_by in event_ids if entry.shown_by else entry.turn_id in turn_ids
                )
            ]

    def stand_ins(self, for_turn: str) -> list[tuple[Item, Fate]]:
        """Outputs for the calls that unfinished turns left open, with what is known of each."""
        waiting: dict[str, tuple[int, Item]] = {}
        start = len(self.entries)
        while start and self.entries[start - 1].turn_id not in self.done_turns:
            start -= 1
        for place, entry in enumerate(self.entries[start:], start):
            item = json.loads(entry.text)
            if items.is_call(item) and entry.turn_id is not None:
                waiting[items.call_id_of(item)] = (place, item)
            elif items.is_output(item):
                waiting.pop(items.call_id_of(item), None)
        outputs = []
        for call_id, (place, call) in waiting.items():
            turn_id = self.entries[place].turn_id
            if turn_id != for_turn and turn_id in self.control.runs:
                continue  # It is running, and will answer its own calls.
            named_at, key = self._call_keys.get((turn_id, call_id), (0, ""))
            # A key from before the call was stored belongs to an earlier call with its id.
            fate = self.fates[turn_id].get(key, UNKNOWN) if named_at > place else UNKNOWN
            if (output := items.stand_in(call, told(fate))) is not None:
                outputs.append((output, fate))
        return outputs


def told(fate: Fate) -> str:
    if fate.status != "done" or fate.result is None:
        return fate.told
    return fate.result if isinstance(fate.result, str) else items.dump(fate.result)


def one_by_one(
    listed: Iterable[Item], loop_id: str | None = None, turn_id: str | None = None
) -> list[Event]:
    """The events that add items so that each can be retracted alone."""
    events: list[Event] = []
    for item in listed:
        text = items.dump(item)
        note = ItemsNote(items=[text])
        if messages := items.shown([json.loads(text)]):
            events.append(ev.StepDone(loop_id=loop_id, turn_id=turn_id, messages=messages))
            note.shown_by = events[-1].event_id
        events.append(note.event(loop_id=loop_id, turn_id=turn_id))
    return events
