"""Where a turn's run begins or goes on.

A run starts from the turn's input, or from the state that its last pause stored. The SDK then makes
the same calls as before, and gets their stored replies and results.
"""

import copy
from dataclasses import dataclass, field
from typing import Any

from agents import Agent

from harness_replay.integrations.openai_agents import history, items, pauses
from harness_replay.integrations.openai_agents.graph import reachable
from harness_replay.integrations.openai_agents.history import StoredItem
from harness_replay.integrations.openai_agents.items import Item
from harness_replay.integrations.openai_agents.notes import (
    NOTES,
    ItemsNote,
    PauseNote,
    ReplyNote,
    SnapshotNote,
    V1StateNote,
)
from harness_replay.integrations.openai_agents.progress import OUTERMOST, Progress
from harness_replay.integrations.openai_agents.tools import intercept
from harness_replay.seam import Conversation, History, HistoryEntry


@dataclass
class Earlier:
    """What a turn and its earlier attempts have stored."""

    conversation: Conversation
    known: History
    entries: list[HistoryEntry] = field(default_factory=list)
    live: list[StoredItem] = field(default_factory=list)

    @classmethod
    async def read(cls, conversation: Conversation, turn_id: str) -> "Earlier":
        known = await conversation.history(*NOTES, limit=1)
        first = known.first_attempt(turn_id)
        entries = [e for e in known.entries if known.first_attempt(e.event.turn_id or "") == first]
        live = await history.live_items(conversation, known)
        live = [item for item in live if known.first_attempt(item.turn_id or "") == first]
        return cls(conversation, known, [entry for entry in entries if entry.note], live)

    @property
    def pause(self) -> HistoryEntry | None:
        found = (e for e in reversed(self.entries) if isinstance(e.note, PauseNote | V1StateNote))
        return next(found, None)

    @property
    def input(self) -> list[StoredItem]:
        """As the caller gave it, before any callback rewrote it."""
        given: list[StoredItem] = []
        for entry in self.entries:
            if type(entry.note) is not ItemsNote or entry.note.agent is not None:
                break
            given += history.items_in(entry)
        return given


@dataclass
class Start:
    agent: Agent[Any]
    input: str | list[Item] | pauses.State
    # The key of each of a state's interruptions.
    keys: list[str] = field(default_factory=list)


async def start(
    progress: Progress, earlier: Earlier, agent: Agent[Any], context: Any, window: int | None
) -> Start | None:
    """Set `progress` to where the run begins. None if that is the input that the caller gave."""
    recorder, conversation, pause = progress.recorder, earlier.conversation, earlier.pause
    since = [entry for entry in earlier.entries if pause is None or entry.seq > pause.seq]
    later = [item for item in earlier.live if pause is None or item.seq > pause.seq]
    if any(map(_cannot_be_repeated, since)):
        return await _after_the_items(progress, earlier, agent)
    recorder.is_compacted = any(isinstance(entry.note, SnapshotNote) for entry in since)
    later = [] if recorder.is_compacted else later
    if pause is None:
        recorder.expect(later, earlier.input)
        return None
    state = await pauses.load(await pauses.stored_text(conversation, pause, window), agent, context)
    # No hook announces an agent tool that goes on after a pause.
    for tool in (tool for found in reachable(agent) for tool in found.tools):
        intercept(tool)
    note = pause.note
    before = [item for item in earlier.live if item.seq < pause.seq]
    if isinstance(note, PauseNote):
        threads = copy.deepcopy(note.threads)
        own = threads.pop(OUTERMOST)
        thread = progress.threads[OUTERMOST]
        thread.replies, thread.keys, thread.remarks = own.replies, own.keys, own.remarks
        progress.threads |= threads
        recorder.expect([item for item in before if item.place in note.ahead] + later)
    else:
        assert isinstance(note, V1StateNote)
        recorder.expect(history.latest(before, len(note.ahead)) + later)
    return Start(agent, state, note.keys)


def _cannot_be_repeated(entry: HistoryEntry) -> bool:
    """Version 1 stored replies without keys, and a computer's screenshots have no stand-in."""
    note = entry.note
    if isinstance(note, ReplyNote):
        return any('"computer_call"' in text for text in note.items)
    return type(note) is ItemsNote and note.agent is not None


async def _after_the_items(progress: Progress, earlier: Earlier, agent: Agent[Any]) -> Start:
    """Go on as a new run of the SDK, whose history holds all that the turn has stored."""
    recorder, conversation = progress.recorder, earlier.conversation
    left = await history.stand_ins(conversation, earlier.known, earlier.live)
    outputs = history.decoded(conversation, [output for output, _ in left])
    for output, (_, outcome) in zip(outputs, left, strict=True):
        if outcome.state != "done":
            recorder.errors.add(items.call_id_of(output))
    await recorder.add_items(outputs)
    notes = [entry.note for entry in earlier.entries if isinstance(entry.note, ItemsNote)]
    numbers = [note.number for note in notes if type(note) is ReplyNote]
    progress.threads[OUTERMOST].replies = max(numbers, default=-1) + 1
    last = history.decoded(conversation, earlier.live[-1:])
    if not left and last and items.kind_of(last[0]) == "message" and "id" in last[0]:
        progress.v1_answer, recorder.is_compacted = last, True
    name = next((note.agent for note in reversed(notes) if note.agent), None)
    return Start(next((found for found in reachable(agent) if found.name == name), agent), [])
