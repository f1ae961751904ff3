"""A model's history with an integration's notes in it."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.events.history import (
    COMPACTION_TOPIC,
    HistoryKind,
    ModelHistory,
    compacted_messages,
    copied,
)
from harness_replay.events.messages import Message, ToolCallBlock
from harness_replay.events.open_turns import TurnStatus
from harness_replay.events.ordering import result_for_model, with_results
from harness_replay.events.tool_calls import ToolCall, explain, remark
from harness_replay.seam.notes import Note, NoteReader
from harness_replay.seam.tool_claim import Outcome, call_with_key
from harness_replay.session.controller import Controller
from harness_replay.session.tools import ToolNotes


class HistoryEntry(NamedTuple):
    """A turn's start, a step, a compaction or a note. `note` is set for an integration's note."""

    event: Event
    seq: int
    note: Note | None

    @property
    def compacted(self) -> list[Message] | None:
        """If `Turn.compact` stored this entry, the messages that replace all earlier ones."""
        if isinstance(self.event, ev.InternalNote) and self.event.topic == COMPACTION_TOPIC:
            return compacted_messages(self.event, self.seq)
        return None


class _Kind(HistoryKind, frozen=True):
    snapshots: frozenset[str] = frozenset()

    def compacts(self, event: Event) -> bool:
        return type(event) is ev.InternalNote and (
            event.topic == COMPACTION_TOPIC or event.topic in self.snapshots
        )


class _Decoded:
    """A writer keeps its histories between turns, so each note need be decoded only once."""

    def __init__(self) -> None:
        self.entries: list[HistoryEntry] = []
        self.withdrawn: list[HistoryEntry] = []
        self.memo: dict[object, Any] = {}
        # The entries with notes, by the id of the event that shows them.
        self.shown_by: dict[str, list[HistoryEntry]] = {}
        self.seq: int | None = None

    def catch_up(self, history: ModelHistory, reader: NoteReader) -> None:
        newer = history.entries() if self.seq is None else history.entries_after(self.seq)
        for entry in [HistoryEntry(e, seq or 0, reader.decode(e, seq)) for e, seq in newer]:
            shown_by = None if entry.note is None else entry.note.shown_by
            is_gone = shown_by in history.retracted
            (self.withdrawn if is_gone else self.entries).append(entry)
            if shown_by is not None and not is_gone:
                self.shown_by.setdefault(shown_by, []).append(entry)
        self.seq = history.machine.last_seq


_decoded: WeakKeyDictionary[ModelHistory, dict[NoteReader, _Decoded]] = WeakKeyDictionary()


async def read_history(
    control: Controller, loop_id: str | None, reader: NoteReader, limit: int | None
) -> "History":
    kind = _Kind(loop_id, reader.prefixes, reader.snapshots)
    history = await control.recall.history(kind, limit)
    decoded = _decoded.setdefault(history, {}).setdefault(reader, _Decoded())
    decoded.catch_up(history, reader)
    return History(control, history, decoded)


class History:
    """What counts for a model, by the rules of `Turn.history`. `Conversation.history` gives it.

    `entries` are in the order in which a model reads them, from the last snapshot or compaction
    on. Turns that failed before a reply are left out, a retry follows its earlier attempts, and
    what was retracted has gone. `withdrawn` holds the notes that a retraction took with it.
    Entries are shared between reads, so do not change them.

    `memo` is a dict for what you work out from the entries. A later read has the same dict only if
    its entries are these and more, so you can go on where you stopped. Keep no `History` in it.
    """

    def __init__(self, control: Controller, history: ModelHistory, decoded: _Decoded) -> None:
        self._control = control
        self._history = history
        self.entries: list[HistoryEntry] = decoded.entries[:]
        self.withdrawn: list[HistoryEntry] = decoded.withdrawn[:]
        self.memo = decoded.memo
        self._shown_by, self._seq = decoded.shown_by, decoded.seq or 0

    def is_retracted(self, event_id: str) -> bool:
        """Whether a retraction in the part of the journal that was read names this event."""
        return event_id in self._history.retracted

    def is_outdated(self, entry: HistoryEntry) -> bool:
        """Whether something that came before the entry was retracted after it.

        Ignore such a note if it sums up or rewrites earlier messages: it may hold what has gone.
        """
        return self._history.is_outdated(entry.seq)

    def messages_of(self, entry: HistoryEntry) -> list[Message]:
        """An entry's public messages as a model is sent them.

        Each call is followed by its own result, or by what is known of it. So a step that holds
        only results gives nothing.
        """
        messages = with_results(self._history.sendable(entry.event), result_for_model)
        return [copied(message) for message in messages]

    def calls_of(self, entry: HistoryEntry) -> list[tuple[ToolCall, str | None]]:
        """The calls that an entry's messages ask for, each with the id of its result's event."""
        return [
            (node.call, node.result_event_id if node.call.result else None)
            for added in self._history.machine.added_by(entry.event)
            for block, node in added.blocks
            if node is not None and isinstance(block, ToolCallBlock)
        ]

    def notes_of(self, event_id: str) -> list[Note]:
        """The notes that this event shows, such as the exact form of a reply."""
        entries = self._shown_by.get(event_id, ())
        return [note for _, seq, note in entries if note is not None and seq <= self._seq]

    def status(self, turn_id: str) -> TurnStatus | None:
        """A turn's status. None for a turn that lies before the part that was read."""
        node = self._history.machine.node(turn_id)
        return node.turn.status if node else None

    def first_attempt(self, turn_id: str) -> str:
        """The id of the turn that this one is a retry of, however many lie between, or its own."""
        node = self._history.machine.node(turn_id)
        return (node and node.keys_of) or turn_id

    async def outcome(self, turn_id: str, key: str) -> Outcome:
        """What became of the call whose start or gate has this key, with its stored result.

        Cancelling it changes nothing.
        """
        call = call_with_key(self._history.machine, turn_id, key)
        if call is None:
            return Outcome("never_started", explain("never_started"))
        known = Outcome(
            call.state, call.explanation, remark=remark(call.gate, call.answer, call.explanation)
        )
        if call.key is None or call.state != "done":
            return known
        journals, session_id = self._control.journals, self._control.session_id
        stored = await ToolNotes(
            session_id,
            self.first_attempt(turn_id),
            call.key,
            lambda id_: journals.find_event(session_id, id_, ev.InternalNote),
        ).outcome()
        if stored is None or stored.error is not None:
            return known
        return known._replace(has_result=True, result=stored.result)
