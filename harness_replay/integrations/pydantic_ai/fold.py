"""Folding the notes that count for a model into a list of messages."""

from collections.abc import Iterator
from typing import NamedTuple

from harness_replay import Message, StepDone, TurnStarted
from harness_replay.integrations.pydantic_ai.notes import (
    Calls,
    MessagesNote,
    PromptNote,
    ReplyNote,
    RewriteNote,
    SnapshotNote,
    StoredMessage,
)
from harness_replay.seam import History, HistoryEntry, Note

# What reading a note costs beside its text.
NOTE_CHARS = 256


class Reply(NamedTuple):
    turn_id: str
    step_id: str | None
    calls: Calls


class Chain:
    """Messages in order. A dropped one keeps its place, since later notes may name it."""

    def __init__(self) -> None:
        self._messages: dict[str, StoredMessage] = {}
        self._next: dict[str | None, str | None] = {None: None}
        self._last: str | None = None

    def append(self, message: StoredMessage) -> None:
        self.insert(self._last, message)

    def insert(self, after: str | None, message: StoredMessage) -> None:
        if after not in self._next:  # Its turn has been left out, or has moved up to a retry.
            after = self._last
        if message.id not in self._next:
            self._messages[message.id] = message
            self._next[message.id], self._next[after] = self._next[after], message.id
            self._last = message.id if after == self._last else self._last

    def drop(self, id_: str) -> None:
        self._messages.pop(id_, None)

    def __contains__(self, id_: object) -> bool:
        return id_ in self._next

    def __iter__(self) -> Iterator[StoredMessage]:
        id_ = self._next[None]
        while id_ is not None:
            if (message := self._messages.get(id_)) is not None:
                yield message
            id_ = self._next[id_]


class Fold:
    """It lasts from turn to turn, and takes only the entries that are new.

    A run is what one prompt leads to. It goes on in a retry, unless that has a prompt of its own.
    """

    def __init__(self, upgraded: dict[int, list[Note]]) -> None:
        self.upgraded = upgraded
        self.chain = Chain()
        # By the id of the response.
        self.replies: dict[str, Reply] = {}
        self.last_reply: Reply | None = None
        # For each run that has stored messages, the keys that it has given out.
        self.keys: dict[str, set[str]] = {}
        # By turn, the prompts that have not reached the history, and the notes of their media.
        self.unsent: dict[str, Message] = {}
        self.prompts: dict[str, str] = {}
        # What `Turn.compact` put in place of the history, until a run has taken it over.
        self.summary: list[Message] = []
        self.withdrawn: list[StoredMessage] = []
        # The turns of which a request was retracted. It may have held results.
        self.without_results: set[str | None] = set()
        # Messages at the start of the history that were found fit to send as they are.
        self.sound: list[StoredMessage] = []
        self.chars_read = 0
        self._runs: dict[str, str] = {}
        self._entries = self._withdrawals = 0

    def run_of(self, history: History, turn_id: str) -> str:
        """The id of the turn that began the run which this turn holds."""
        first = history.first_attempt(turn_id)
        return self._runs.get(first, first)

    def catch_up(self, history: History) -> None:
        for entry in history.entries[self._entries :]:
            if entry.note is None:
                self._fold_event(history, entry)
            else:
                for note in self.upgraded.get(entry.seq) or (entry.note,):
                    self._fold_note(history, entry, note)
        for entry in history.withdrawn[self._withdrawals :]:
            self._withdraw(history, entry, entry.note)
        self._entries = max(self._entries, len(history.entries))
        self._withdrawals = max(self._withdrawals, len(history.withdrawn))

    def _fold_event(self, history: History, entry: HistoryEntry) -> None:
        event, turn_id = entry.event, entry.event.turn_id or ""
        if isinstance(event, StepDone):
            if not event.partial:  # Something has answered the prompt.
                self.unsent.pop(turn_id, None)
        elif isinstance(event, TurnStarted):
            self._runs[history.first_attempt(turn_id)] = turn_id
            if event.message is not None:
                self.unsent[turn_id] = event.message
        elif (summary := entry.compacted) is not None:
            self.summary = summary

    def _fold_note(self, history: History, entry: HistoryEntry, note: Note) -> None:
        turn_id = entry.event.turn_id
        if self.upgraded and note.shown_by and history.is_retracted(note.shown_by):
            self._withdraw(history, entry, note)
        elif isinstance(note, (MessagesNote, SnapshotNote)):
            self._append(note.messages)
            if isinstance(note, MessagesNote) and note.shown_by and turn_id:
                self.keys.setdefault(self.run_of(history, turn_id), set())
        elif isinstance(note, ReplyNote) and note.message is not None and turn_id:
            self._append([note.message])
            self.last_reply = Reply(turn_id, note.shown_by, note.calls)
            self.replies[note.message.id] = self.last_reply
            keys = self.keys.setdefault(self.run_of(history, turn_id), set())
            keys.update(key for _, key in note.calls)
        elif isinstance(note, RewriteNote) and not history.is_outdated(entry):
            self.summary = []
            self.chars_read += NOTE_CHARS
            for id_ in note.dropped:
                self.chain.drop(id_)
            for after, message in note.inserted:
                self.chain.insert(after, message)
                self.chars_read += len(message.text)
        elif isinstance(note, PromptNote) and turn_id:
            self.prompts[turn_id] = note.request

    def _append(self, added: list[StoredMessage]) -> None:
        self.unsent.clear()
        for message in added:
            self.chain.append(message)
            self.chars_read += len(message.text) + NOTE_CHARS

    def _withdraw(self, history: History, entry: HistoryEntry, note: Note | None) -> None:
        turn_id = entry.event.turn_id
        if isinstance(note, MessagesNote):
            self.withdrawn += note.messages
            self.without_results.add(turn_id)
            self.chars_read += sum(len(message.text) for message in note.messages)
        elif isinstance(note, ReplyNote) and turn_id:
            # A call that is asked for again needs a new approval.
            keys = self.keys.get(self.run_of(history, turn_id), set())
            keys.update(key for _, key in note.calls)
