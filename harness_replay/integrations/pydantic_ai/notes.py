"""The notes that hold a Pydantic AI history. Their topics and fields are the stored format."""

import secrets
from collections.abc import Sequence

import msgspec
from pydantic_ai import messages as ai

from harness_replay.integrations.pydantic_ai import messages
from harness_replay.integrations.pydantic_ai.seal import Seal
from harness_replay.seam import ListDiff, Note

# The id and the key of each tool call of a response.
Calls = list[tuple[str, str]]


class StoredMessage(msgspec.Struct, array_like=True, dict=True, eq=False):
    """One message's JSON. What is made from it is kept here for as long as the note is in memory.

    Loading or dumping a long history would cost each turn more than the run itself does.
    """

    id: str
    text: str

    def __post_init__(self) -> None:
        # The object that runs are handed, and may change in place.
        self.live: ai.ModelMessage | None = None
        self._seal: Seal | None = None
        # The message as a recorded request holds it.
        self.sent: msgspec.Raw | None = None

    @classmethod
    def of(cls, message: ai.ModelMessage) -> "StoredMessage":
        """For a message that is stored outside any run."""
        return cls(secrets.token_hex(8), messages.dump(message))

    def hold(self, live: ai.ModelMessage) -> None:
        """This object is the stored text, as it stands now."""
        self.live, self._seal = live, Seal.on(live)

    def is_intact(self) -> bool:
        """False if `live` may have been changed."""
        return self._seal is not None and self._seal.is_unbroken()


class MessagesNote(Note):
    """Messages at the end of the history: requests, or a history that was taken over."""

    topic = "pydantic_ai.v2.messages"

    messages: list[StoredMessage]


class ReplyNote(Note):
    """A model's response. With no `message`, it was rejected and is no part of the history."""

    topic = "pydantic_ai.v2.reply"

    message: StoredMessage | None = None
    calls: Calls = []
    # The response as the model gave it, if a hook changed or rejected it.
    original: str | None = None


class RewriteNote(Note):
    """How earlier messages were changed, as a history processor or a compaction does."""

    topic = "pydantic_ai.v2.rewrite"

    dropped: list[str] = []
    # Each message with the id of the one that it follows.
    inserted: list[tuple[str | None, StoredMessage]] = []

    @classmethod
    def between(
        cls, old: Sequence[StoredMessage], new: Sequence[StoredMessage]
    ) -> "RewriteNote | None":
        """The messages that both lists have must be in the same order."""
        if old == new:
            return None
        before, after = set(old), set(new)
        return cls(
            dropped=[message.id for message in old if message not in after],
            inserted=[
                (new[place - 1].id if place else None, message)
                for place, message in enumerate(new)
                if message not in before
            ],
        )


class SnapshotNote(Note):
    """The whole history, so that reading need not go further back."""

    topic = "pydantic_ai.v2.snapshot"
    is_snapshot = True

    messages: list[StoredMessage]


class PromptNote(Note):
    """A prompt of more than text, which the public `TurnStarted` does not hold in full."""

    topic = "pydantic_ai.v1.prompt"

    request: str


class OldHistoryNote(Note):
    """What the first version stored: the whole history, as its difference from the one before."""

    topic = "pydantic_ai.v1.history"

    messages: ListDiff
    calls: Calls | None = None


NOTES = (MessagesNote, ReplyNote, RewriteNote, SnapshotNote, PromptNote, OldHistoryNote)
