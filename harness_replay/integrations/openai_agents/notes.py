"""The notes that hold an OpenAI Agents session. Topics and fields are part of the stored format."""

from typing import Any

import msgspec

from harness_replay.seam import ListDiff, Note

# An item's place: the id of its note, or of the step that shows a reply, and its index there.
Place = tuple[str, int]
# A run's state is cut here, so that what it shares with the one before is stored once.
STATE_CUT = "},"


class ItemsNote(Note):
    topic = "openai_agents.v1.items"

    # Each item's JSON.
    items: list[str]
    # The agent that was running. Only version 1 of the format sets it.
    agent: str | None = None


class ReplyNote(ItemsNote, kw_only=True):
    topic = "openai_agents.v2.reply"

    # Its number among the turn's replies.
    number: int
    response_id: str | None = None
    usage: dict[str, Any] = {}


class InnerReplyNote(ReplyNote):
    """The reply of an agent that is used as a tool. It is no part of the conversation."""

    topic = "openai_agents.v2.inner_reply"


class KeptNote(ItemsNote, kw_only=True):
    """Input that stays in the history although its turn failed with no reply to show."""

    topic = "openai_agents.v2.kept"

    turn_id: str


class SnapshotNote(ItemsNote):
    topic = "openai_agents.v2.snapshot"
    is_snapshot = True


class DroppedNote(Note):
    topic = "openai_agents.v2.dropped"

    places: list[Place]


class InnerRunNote(Note):
    """The agent that a tool runs has its calls or its state stored, so it can go on."""

    topic = "openai_agents.v2.inner_run"


class Thread(msgspec.Struct, omit_defaults=True):
    """How far one agent loop has got: the run's own, or that of an agent used as a tool."""

    replies: int = 0
    # The key of each call of its last reply, by the call's id.
    keys: dict[str, str] = {}
    # By call id, what the model reads after a result: the approver's edits and note.
    remarks: dict[str, str] = {}


class PauseNote(Note, kw_only=True):
    topic = "openai_agents.v2.pause"

    state: ListDiff
    # The id of the note whose state this one's ranges refer to.
    base: str | None = None
    # The key of each interruption, in the state's order.
    keys: list[str]
    # The items that are stored, and that the SDK has yet to hand over.
    ahead: list[Place] = []
    threads: dict[str, Thread] = {}


class V1RemovedNote(Note):
    topic = "openai_agents.v1.removed"

    count: int


class V1StateNote(Note):
    topic = "openai_agents.v1.state"

    state: ListDiff
    keys: list[str]
    ahead: list[int] = []


NOTES = (
    ItemsNote,
    ReplyNote,
    InnerReplyNote,
    KeptNote,
    SnapshotNote,
    DroppedNote,
    InnerRunNote,
    PauseNote,
    V1RemovedNote,
    V1StateNote,
)
