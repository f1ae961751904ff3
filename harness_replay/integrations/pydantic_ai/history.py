"""A Pydantic AI history, folded from the notes that count for a model."""

import asyncio
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_ai import messages as ai

from harness_replay import Message, ReplayDecodeError, StepDone, Turn, TurnStarted
from harness_replay.integrations.pydantic_ai import messages, tools
from harness_replay.integrations.pydantic_ai.notes import (
    NOTES,
    Calls,
    MessagesNote,
    OldHistoryNote,
    PromptNote,
    ReplyNote,
    RewriteNote,
    SnapshotNote,
    StoredMessage,
)
from harness_replay.integrations.pydantic_ai.upgrade import upgraded_notes
from harness_replay.seam import Conversation, History, HistoryEntry, Note, Outcome

# Other tasks get to run after so many messages.
MESSAGES_AT_A_TIME = 128
# A snapshot is due once what is read in vain outweighs the history by this much.
_SLACK_CHARS = 8192
_NOTE_CHARS = 256


class Reply(NamedTuple):
    turn_id: str
    step_id: str | None
    calls: Calls


class _Chain:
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


class StoredHistory:
    """Get one from `read`. A turn's run goes on in its retries, unless they have a new prompt."""

    def __init__(self, session_id: str, history: History, old: dict[int, list[Note]]) -> None:
        self._session_id = session_id
        self._history = history
        self._chain = _Chain()
        # Of messages that are in the history, or were.
        self.ids: Container[str] = self._chain
        # By the id of the response.
        self._replies: dict[str, Reply] = {}
        self.last_reply: Reply | None = None
        # By the turn that began each run that has stored messages, the keys that it has given out.
        self.keys: dict[str, set[str]] = {}
        # The starts of turns that ended before their prompt reached the history.
        self.unsent: dict[str, TurnStarted] = {}
        # What `Turn.compact` put in place of the history, until a run has taken it over.
        self.summary: list[Message] = []
        self._runs: dict[str, str] = {}
        self._prompts: dict[str, str] = {}
        self._withdrawn: list[StoredMessage] = []
        # The turns of which a request was retracted. It may have held results.
        self._without_results: set[str | None] = set()
        self._is_old, self._chars_read = bool(old), 0
        for entry in history.entries:
            if entry.note is None:
                self._fold_event(entry)
            else:
                for note in old.get(entry.seq) or (entry.note,):
                    self._fold(entry, note)
        for entry in history.withdrawn:
            self._withdraw(entry, entry.note)
        self.messages = list(self._chain)

    @classmethod
    async def read(cls, conversation: Conversation) -> "StoredHistory":
        old: dict[int, list[Note]] = {}
        history = await conversation.history(*NOTES)
        if any(type(entry.note) is OldHistoryNote for entry in history.entries):
            old = await upgraded_notes(conversation)
        return cls(conversation.session_id, history, old)

    async def refreshed(self, conversation: Conversation) -> "StoredHistory":
        """The history as it is now, loaded. What `load` gave is not checked again."""
        now = await self.read(conversation)
        if now.messages != self.messages:
            await now.load()
        return now

    def run_of(self, turn_id: str) -> str:
        """The turn that began the run which this turn holds."""
        first = self._history.first_attempt(turn_id)
        return self._runs.get(first, first)

    def is_due_a_snapshot(self, turn_id: str) -> bool:
        """Only before a turn's first message, so that all of a run lies after it."""
        first_attempt = self._history.first_attempt(turn_id)
        if first_attempt != turn_id or self.summary or self.unsent.keys() - {turn_id}:
            return False
        chars = sum(len(message.text) + _NOTE_CHARS for message in self.messages)
        return self._is_old or self._chars_read > 2 * chars + _SLACK_CHARS

    def _fold_event(self, entry: HistoryEntry) -> None:
        event, turn_id = entry.event, entry.event.turn_id or ""
        if isinstance(event, StepDone):
            if not event.partial:  # Something has answered the prompt.
                self.unsent.pop(turn_id, None)
        elif isinstance(event, TurnStarted):
            self._runs[self._history.first_attempt(turn_id)] = turn_id
            if event.message is not None and self._history.status(turn_id) != "done":
                self.unsent[turn_id] = event
        elif (summary := entry.compacted) is not None:
            self.summary = summary

    def _fold(self, entry: HistoryEntry, note: Note) -> None:
        turn_id = entry.event.turn_id
        if self._is_old and note.shown_by and self._history.is_retracted(note.shown_by):
            self._withdraw(entry, note)
        elif isinstance(note, (MessagesNote, SnapshotNote)):
            self._append(note.messages)
            if isinstance(note, MessagesNote) and note.shown_by and turn_id:
                self.keys.setdefault(self.run_of(turn_id), set())
        elif isinstance(note, ReplyNote) and note.message is not None and turn_id:
            self._append([note.message])
            self.last_reply = Reply(turn_id, note.shown_by, note.calls)
            self._replies[note.message.id] = self.last_reply
            keys = self.keys.setdefault(self.run_of(turn_id), set())
            if note.calls:
                keys.update(key for _, key in note.calls)
        elif isinstance(note, RewriteNote) and not self._history.is_outdated(entry):
            self.summary = []
            self._chars_read += _NOTE_CHARS
            for id_ in note.dropped:
                self._chain.drop(id_)
            for after, message in note.inserted:
                self._chain.insert(after, message)
                self._chars_read += len(message.text)
        elif isinstance(note, PromptNote) and turn_id:
            self._prompts[turn_id] = note.request

    def _append(self, added: list[StoredMessage]) -> None:
        self.unsent.clear()
        for message in added:
            self._chain.append(message)
            self._chars_read += len(message.text) + _NOTE_CHARS

    def _withdraw(self, entry: HistoryEntry, note: Note | None) -> None:
        if isinstance(note, MessagesNote):
            self._withdrawn += note.messages
            self._without_results.add(entry.event.turn_id)
            self._chars_read += sum(len(message.text) for message in note.messages)
        elif isinstance(note, ReplyNote) and entry.event.turn_id:
            # A call that is asked for again needs a new approval.
            keys = self.keys.get(self.run_of(entry.event.turn_id), set())
            keys.update(key for _, key in note.calls)

    async def copies(self) -> list[ai.ModelMessage]:
        """The messages, as objects that nothing else has."""
        return self._with_system_prompt(await self._load(self.messages))

    async def load(self) -> list[ai.ModelMessage]:
        """The messages, as objects that earlier runs in this process may have had too."""
        unloaded = [message for message in self.messages if message.pristine is None]
        for message, loaded in zip(unloaded, await self._load(unloaded), strict=True):
            message.pristine = loaded
        for place, message in enumerate(self.messages, 1):
            if not message.is_intact():
                message.live = messages.copied(message.pristine)
            if not place % MESSAGES_AT_A_TIME:
                await asyncio.sleep(0)
        return self.loaded()

    def loaded(self) -> list[ai.ModelMessage]:
        """What `load` gave."""
        return self._with_system_prompt([m.live for m in self.messages if m.live is not None])

    async def _load(self, stored: Sequence[StoredMessage]) -> list[ai.ModelMessage]:
        loaded: list[ai.ModelMessage] = []
        try:
            for start in range(0, len(stored), MESSAGES_AT_A_TIME):
                loaded += messages.load(m.text for m in stored[start : start + MESSAGES_AT_A_TIME])
                await asyncio.sleep(0)
        except ValidationError as error:
            raise ReplayDecodeError(
                f"this Pydantic AI cannot read the history of session {self._session_id!r}; "
                "install the version that wrote it, or a later one",
                session_id=self._session_id,
            ) from error
        return loaded

    def _with_system_prompt(self, history: list[ai.ModelMessage]) -> list[ai.ModelMessage]:
        """It was stored with the first prompt, and must stay when that one is retracted."""
        if history and self._withdrawn and not messages.system_parts(history[0]):
            texts = (m.text for m in self._withdrawn if '"system-prompt"' in m.text)
            for text in texts:
                if parts := messages.system_parts(messages.load([text])[0]):
                    return [ai.ModelRequest(parts), *history]
        return history

    def prompt_of(self, turn: Turn) -> messages.Prompt | None:
        """With the media that its public message may lack."""
        if (run_id := self.run_of(turn.id)) in self._prompts:
            part: Any = self.unsent_prompt(run_id).parts[0]
            prompt: messages.Prompt = part.content
            return prompt
        return None if turn.message is None else messages.as_prompt(turn.message)

    def unsent_prompt(self, turn_id: str) -> ai.ModelRequest:
        """The prompt of a turn in `unsent`."""
        if turn_id in self._prompts:
            request = messages.load([self._prompts[turn_id]])[0]
            return ai.ModelRequest([p for p in request.parts if isinstance(p, ai.UserPromptPart)])
        message = self.unsent[turn_id].message
        return ai.ModelRequest([ai.UserPromptPart(messages.as_prompt(message))] if message else [])

    async def sendable(
        self, history: list[ai.ModelMessage], *, goes_on: bool
    ) -> list[ai.ModelMessage]:
        """The history with a result for each call, and without the responses that say nothing.

        If the run `goes_on` from the last response, that one is left to it.
        """
        replies = {id(m.live): self._replies.get(m.id) for m in self.messages}
        last = messages.last_response(history)
        sendable: list[ai.ModelMessage] = []
        for place, message in enumerate(history):
            if not isinstance(message, ai.ModelResponse) or (goes_on and message is last):
                sendable.append(message)
                continue
            reply = replies.get(id(message)) or (self.last_reply if message is last else None)
            if self._is_worth_sending(message, reply):
                sendable.append(message)
                if calls := messages.unanswered(history, place):
                    sendable.append(await self._results(calls, reply))
        return sendable

    def _is_worth_sending(self, response: ai.ModelResponse, reply: Reply | None) -> bool:
        if response.state == "suspended":
            return False
        thinks = False
        for part in response.parts:
            if isinstance(part, ai.ThinkingPart):
                thinks = True
            elif not isinstance(part, ai.TextPart) or part.content.strip():
                return True
        return thinks and (reply is None or self._history.status(reply.turn_id) == "done")

    async def _results(self, calls: list[ai.ToolCallPart], reply: Reply | None) -> ai.ModelRequest:
        parts: list[ai.ModelRequestPart] = []
        keys = list(reply.calls) if reply else []
        for call in calls:
            pair = next((pair for pair in keys if pair[0] == call.tool_call_id), None)
            outcome = tools.UNKNOWN
            if reply is not None and pair is not None:
                keys.remove(pair)
                outcome = await self.outcome(reply.turn_id, pair[1])
            parts += tools.stand_in(call, outcome)
        return messages.results_request(parts)

    async def outcome(self, turn_id: str, key: str) -> Outcome:
        """What became of a call, which starts under another key once it has been approved."""
        outcome = await self._history.outcome(turn_id, key + tools.APPROVED)
        if outcome.state == "never_started":
            outcome = await self._history.outcome(turn_id, key)
        if outcome.state == "never_started" and self._history.status(turn_id) == "done":
            return tools.UNKNOWN  # The caller was given it, to run it elsewhere.
        if turn_id in self._without_results:
            return outcome._replace(has_result=False, result=None)
        return outcome
