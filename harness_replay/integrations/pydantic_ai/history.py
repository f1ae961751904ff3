"""The notes that hold a Pydantic AI history, and their fold."""

import anyio.to_thread
from pydantic import ValidationError
from pydantic_ai import messages as ai

from harness_replay.errors import ReplayDecodeError
from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.events.messages import Message
from harness_replay.integrations.list_diff import ListDiff, apply_diff
from harness_replay.integrations.notes import Fate, Note, Notes
from harness_replay.integrations.pydantic_ai import messages
from harness_replay.session.controller import Controller

# A tool that asks for approval from inside is started twice: before the gate, and after it.
APPROVED = "-approved"
# Keys are public, so those of private tools are random and say nothing of the call.
PRIVATE = "private-"


class HistoryNote(Note):
    topic = "pydantic_ai.v1.history"

    messages: ListDiff
    # With a new response: the id and the key of each of its tool calls.
    calls: list[tuple[str, str]] | None = None


class PromptNote(Note):
    """A prompt of more than text, which the public `TurnStarted` does not hold in full."""

    topic = "pydantic_ai.v1.prompt"

    request: str


class History(Notes):
    prefix = "pydantic_ai."
    kinds = (HistoryNote, PromptNote)

    def __init__(self, control: Controller, loop_id: str | None) -> None:
        super().__init__(control, loop_id)
        self.texts: list[str] = []
        # The turns that have stored history.
        self.turns: set[str | None] = set()
        # The last response's calls, their turn, and every key that this turn has given out.
        self.calls: list[tuple[str, str]] = []
        self.calls_turn: str | None = None
        self.keys: set[str] = set()
        self._prompts: dict[str | None, str] = {}
        self._notes: list[tuple[HistoryNote, str | None]] = []
        # By turn, in order: how many notes there were when it began, and the unsent prompts.
        self._marks: dict[str | None, tuple[int, dict[str | None, Message]]] = {}

    def fold(self, event: Event) -> None:
        if isinstance(event, ev.TurnStarted):
            self._marks[event.turn_id] = (len(self._notes), dict(self.unsent))
        super().fold(event)

    def fold_note(self, note: Note, turn_id: str | None) -> None:
        if isinstance(note, PromptNote):
            self._prompts[turn_id] = note.request
        elif isinstance(note, HistoryNote):
            self._apply(note, turn_id)
            self.turns.add(turn_id)
            self.unsent.clear()

    def retract(self, event_ids: set[str], turn_ids: set[str | None]) -> None:
        """Later notes build on earlier ones, so the history goes back to before the first turn."""
        marked = list(self._marks)
        first = next((place for place, id_ in enumerate(marked) if id_ in turn_ids), None)
        if first is not None:
            count, unsent = mark = self._marks[marked[first]]
            self._marks.update(dict.fromkeys(marked[first:], mark))
            self.unsent = unsent | self.unsent
            kept, self._notes = self._notes[:count], []
            self.texts, self.calls, self.calls_turn = [], [], None
            for note, turn_id in kept:
                self._apply(note, turn_id)
        super().retract(event_ids, turn_ids)

    def _apply(self, note: HistoryNote, turn_id: str | None) -> None:
        apply_diff(self.texts, note.messages)
        self._notes.append((note, turn_id))
        if note.calls is not None:
            if turn_id != self.calls_turn:
                self.keys = set()
            self.calls, self.calls_turn = note.calls, turn_id
            self.keys.update(key for _, key in note.calls)

    async def load(self) -> list[ai.ModelMessage]:
        try:
            return await anyio.to_thread.run_sync(messages.load, self.texts[:])
        except ValidationError as error:
            session_id = self.control.session_id
            raise ReplayDecodeError(
                f"this Pydantic AI cannot read the history of session {session_id!r}; "
                "install the version that wrote it, or a later one",
                session_id=session_id,
            ) from error

    def prompt_parts(self, turn_id: str | None) -> list[ai.ModelRequestPart]:
        """The prompt of a turn in `unsent`."""
        if turn_id in self._prompts:
            request = messages.load([self._prompts[turn_id]])[0]
            return [part for part in request.parts if isinstance(part, ai.UserPromptPart)]
        return [ai.UserPromptPart(messages.as_prompt(self.unsent[turn_id]))]

    def key_of(self, call_id: str, stem: str) -> str | None:
        keys = (key for id_, key in self.calls if id_ == call_id)
        return next((key for key in keys if key.startswith((stem, PRIVATE))), None)

    def fate_of(self, key: str | None) -> Fate | None:
        fates = self.fates[self.calls_turn]
        return None if key is None else fates.get(key + APPROVED) or fates.get(key)
