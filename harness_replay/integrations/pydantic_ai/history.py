"""The notes that hold a Pydantic AI history, and their fold."""

import anyio.to_thread
from pydantic import ValidationError
from pydantic_ai import messages as ai

from harness_replay.errors import ReplayDecodeError
from harness_replay.integrations.notes import Fate, Note, Notes
from harness_replay.integrations.pydantic_ai import messages
from harness_replay.integrations.splices import Splice, apply_splice
from harness_replay.session.controller import Controller

# A tool that asks for approval from inside is started twice: before the gate, and after it.
APPROVED = "-approved"


class HistoryNote(Note):
    topic = "pydantic_ai.v1.history"

    messages: Splice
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

    def fold_note(self, note: Note, turn_id: str | None) -> None:
        if isinstance(note, PromptNote):
            self._prompts[turn_id] = note.request
        elif isinstance(note, HistoryNote):
            apply_splice(self.texts, note.messages)
            self.turns.add(turn_id)
            self.unsent.clear()
            self._prompts.clear()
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
        return next((k for i, k in self.calls if i == call_id and k.startswith(stem)), None)

    def fate_of(self, key: str | None) -> Fate | None:
        fates = self.fates[self.calls_turn]
        return None if key is None else fates.get(key + APPROVED) or fates.get(key)
