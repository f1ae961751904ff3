"""A stored history as the objects that Pydantic AI is given."""

import asyncio
from collections.abc import Container, Sequence
from typing import Any

from pydantic import ValidationError
from pydantic_ai import messages as ai

from harness_replay import ReplayDecodeError, Turn, TurnStateError
from harness_replay.integrations.pydantic_ai import messages, tools
from harness_replay.integrations.pydantic_ai.fold import NOTE_CHARS, Fold, Reply
from harness_replay.integrations.pydantic_ai.notes import (
    NOTES,
    OldHistoryNote,
    StoredMessage,
)
from harness_replay.integrations.pydantic_ai.upgrade import upgraded_notes
from harness_replay.seam import Conversation, History, Outcome

# Other tasks get to run after so many messages.
MESSAGES_AT_A_TIME = 128
# A snapshot is due once what is read in vain outweighs the history by this much.
_SLACK_CHARS = 8192


class StoredHistory:
    """The history at one moment. Get it from `read`."""

    def __init__(self, session_id: str, history: History, fold: Fold) -> None:
        self._session_id = session_id
        self._history = history
        self._fold = fold
        self.messages = list(fold.chain)
        # Of messages that are in the history, or were.
        self.ids: Container[str] = fold.chain
        self.last_reply, self.keys, self.summary = fold.last_reply, fold.keys, fold.summary
        # The prompts of turns that ended before their prompt reached the history.
        self.unsent = {
            turn_id: prompt
            for turn_id, prompt in fold.unsent.items()
            if history.status(turn_id) != "done"
        }

    @classmethod
    async def read(cls, conversation: Conversation) -> "StoredHistory":
        history = await conversation.history(*NOTES)
        if (fold := history.memo.get(Fold)) is None:
            is_old = any(type(entry.note) is OldHistoryNote for entry in history.entries)
            upgraded = await upgraded_notes(conversation) if is_old else {}
            fold = history.memo.setdefault(Fold, Fold(upgraded))
        fold.catch_up(history)
        return cls(conversation.session_id, history, fold)

    async def refreshed(self, conversation: Conversation) -> "StoredHistory":
        """The history as it is now, loaded. What `load` gave is not checked again."""
        now = await self.read(conversation)
        if now.messages != self.messages:
            await now.load()
        return now

    def check_unchanged_in(self, now: "StoredHistory") -> None:
        if [message.id for message in now.messages] != [message.id for message in self.messages]:
            raise TurnStateError(
                "another run changed the history meanwhile; read it again, and repeat this run",
                session_id=self._session_id,
            )

    def run_of(self, turn_id: str) -> str:
        """The turn that began the run which this turn holds."""
        return self._fold.run_of(self._history, turn_id)

    def is_due_a_snapshot(self, turn_id: str) -> bool:
        """Only before a turn's first message, so that all of a run lies after it."""
        first_attempt = self._history.first_attempt(turn_id)
        if first_attempt != turn_id or self.summary or self.unsent.keys() - {turn_id}:
            return False
        chars = sum(len(message.text) + NOTE_CHARS for message in self.messages)
        return bool(self._fold.upgraded) or self._fold.chars_read > 2 * chars + _SLACK_CHARS

    async def copies(self) -> list[ai.ModelMessage]:
        """The messages, as objects that nothing else has."""
        return self._with_system_prompt(await self._load(self.messages))

    async def load(self) -> list[ai.ModelMessage]:
        """The messages, as objects that earlier runs in this process may have had too."""
        unloaded = [message for message in self.messages if not message.is_intact()]
        for start in range(0, len(unloaded), MESSAGES_AT_A_TIME):
            some = unloaded[start : start + MESSAGES_AT_A_TIME]
            for message, loaded in zip(some, await self._load(some), strict=True):
                message.hold(loaded)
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
        if history and self._fold.withdrawn and not messages.system_parts(history[0]):
            texts = (m.text for m in self._fold.withdrawn if '"system-prompt"' in m.text)
            for text in texts:
                if parts := messages.system_parts(messages.load([text])[0]):
                    return [ai.ModelRequest(parts), *history]
        return history

    def prompt_of(self, turn: Turn) -> messages.Prompt | None:
        """With the media that its public message may lack."""
        if (run_id := self.run_of(turn.id)) in self._fold.prompts:
            part: Any = self.unsent_prompt(run_id).parts[0]
            prompt: messages.Prompt = part.content
            return prompt
        return None if turn.message is None else messages.as_prompt(turn.message)

    def unsent_prompt(self, turn_id: str) -> ai.ModelRequest:
        """The prompt of a turn in `unsent`."""
        if turn_id in self._fold.prompts:
            request = messages.load([self._fold.prompts[turn_id]])[0]
            return ai.ModelRequest([p for p in request.parts if isinstance(p, ai.UserPromptPart)])
        return ai.ModelRequest([ai.UserPromptPart(messages.as_prompt(self.unsent[turn_id]))])

    async def sendable(
        self, history: list[ai.ModelMessage], *, goes_on: bool
    ) -> list[ai.ModelMessage]:
        """The history with a result for each call, and without the responses that say nothing.

        If the run `goes_on` from the last response, that one is left to it.
        """
        fold, last = self._fold, messages.last_response(history)
        is_aligned = len(history) == len(self.messages)
        sound = (
            len(fold.sound) if is_aligned and self.messages[: len(fold.sound)] == fold.sound else 0
        )
        replies = {id(m.live): fold.replies.get(m.id) for m in self.messages[sound:]}
        sendable, is_sound = history[:sound], is_aligned
        for place, message in enumerate(history[sound:], sound):
            if is_sound and message is last:
                fold.sound = self.messages[:place]
            if not isinstance(message, ai.ModelResponse) or (goes_on and message is last):
                sendable.append(message)
                continue
            reply = replies.get(id(message)) or (self.last_reply if message is last else None)
            if not self._is_worth_sending(message, reply):
                is_sound = False
            else:
                sendable.append(message)
                if calls := messages.unanswered(history, place):
                    sendable.append(await self._results(calls, reply))
                    is_sound = False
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
        if turn_id in self._fold.without_results:
            return outcome._replace(has_result=False, result=None)
        return outcome
