"""The built-in events. Their tags and field names are part of the stored format."""

from typing import Any, Literal

import msgspec

from harness_replay.events.base import EphemeralEvent, Event, Instant, Visibility
from harness_replay.events.messages import Message

MAIN_LOOP = "main"
APPROVE, DENY = APPROVE_OR_DENY = ("approve", "deny")
# A gate that offers this action is a free question, and takes the answer as `text`.
FREE_ANSWER = "answer"
# A gate with these actions waits for a browser to run a tool. `text` is the output, or the error.
TOOL_OUTPUT, TOOL_ERROR = TOOL_OUTCOMES = ("tool-output", "tool-error")

# What a redaction leaves in place of a text. Part of the stored format.
REDACTED = "[redacted]"

Channel = Literal["text", "thinking"]
ToolEnding = Literal["done", "failed", "unknown"]
Resolution = Literal["answered", "expired", "interrupted", "abandoned"]


class SessionStarted(Event, frozen=True, kw_only=True):
    """An application may publish this first, to give a session its title and metadata."""

    title: str | None = None
    metadata: dict[str, Any] = {}


class SessionStopped(Event, frozen=True, kw_only=True):
    """The application considers the conversation over. Closing a session does not write this."""


class LoopStarted(Event, frozen=True, kw_only=True):
    """A sub-agent began. `tool_call_id` names the call of its parent's that it serves."""

    name: str | None = None
    parent_loop_id: str | None = None
    tool_call_id: str | None = None


class TurnQueued(Event, frozen=True, kw_only=True):
    """A prompt waits for a worker. Its `TurnStarted` follows, unless an interrupt withdraws it.

    `by` names the sender, and `agent_name` the workers that may take it.
    """

    message: Message | None = None
    retry_of: str | None = None
    by: str | None = None
    agent_name: str | None = None


class TurnStarted(Event, frozen=True, kw_only=True):
    """A turn's code begins. A crash or a shutdown only pauses a turn that is `resumable`."""

    message: Message | None = None
    retry_of: str | None = None
    parent_turn_id: str | None = None
    # The turn that owns this one's keys, where that is another: the first of its retries.
    keys_of: str | None = None
    by: str | None = None
    agent_name: str | None = None
    resumable: bool = False


class TurnResumed(Event, frozen=True, kw_only=True):
    """A turn's code runs again from the top, and gets the results that it had stored."""

    parent_turn_id: str | None = None
    keys_of: str | None = None


class TurnPaused(Event, frozen=True, kw_only=True):
    """No code runs the turn, and it can be resumed."""

    # The gates whose approval the turn's code had read when it chose to stop here.
    approvals_read: list[str] = []
    # Its writer died; or it was cut off by a fork, and no worker takes it up unasked.
    reason: Literal["crashed", "forked"] | None = None


class TurnDone(Event, frozen=True, kw_only=True):
    """The turn ended well. `output` is the value that it gave to `Turn.set_output`, as JSON."""

    output: Any = None


class TurnFailed(Event, frozen=True, kw_only=True):
    """`error` is the exception's class. Its text may hold secrets, so it is stored internally."""

    error: str = ""


class TurnInterrupted(Event, frozen=True, kw_only=True):
    """The turn ended early: it was stopped, cancelled, replaced, or its process died."""

    reason: Literal["interrupted", "cancelled", "abandoned", "crashed"] = "interrupted"
    by: str | None = None


class Streamed(msgspec.Struct, frozen=True):
    """How a step's text reached live readers, so that later readers can show it in its place."""

    first_token_at: Instant
    # A resumed turn does not make a finished model call again, so it streams no repeat of it.
    model_call: bool = False


class StepDone(Event, frozen=True, kw_only=True):
    """Finished messages. `partial` marks text that was cut off."""

    messages: list[Message] = []
    key: str | None = None
    partial: bool = False
    streamed: Streamed | msgspec.UnsetType = msgspec.UNSET


class MessagesRetracted(Event, frozen=True, kw_only=True):
    """Takes the messages of earlier events out of the transcript. The journal keeps them."""

    event_ids: list[str]


class ToolStarted(Event, frozen=True, kw_only=True):
    """A tool is about to be called. Its arguments are stored apart, and are internal."""

    key: str
    name: str
    tool_call_id: str | None = None


class ToolFinished(Event, frozen=True, kw_only=True):
    """A tool call ended. A later one for the same key can replace the outcome "unknown".

    With `put_off`, it stopped only so that its turn could pause, and it goes on with the turn.
    """

    key: str
    outcome: ToolEnding
    tool_call_id: str | None = None
    put_off: bool = False


class Gate(msgspec.Struct, frozen=True, kw_only=True):
    """A question that waits for a person.

    `arguments` are those that the call will run with, and an approver may change the ones named
    in `editable`. With `remember_as`, an approver may allow all gates of that name at once.
    """

    id: str
    key: str
    session_id: str
    loop_id: str | None = None
    turn_id: str | None = None
    title: str = ""
    body: str = ""
    actions: tuple[str, ...] = APPROVE_OR_DENY
    tool_call_id: str | None = None
    deadline: Instant | None = None
    arguments: dict[str, Any] | None = None
    editable: tuple[str, ...] = ()
    remember_as: str | None = None


class GateOpened(Event, frozen=True, kw_only=True):
    """A question began to wait for a person. A `GateResolved` with its id closes it."""

    gate: Gate


class GateResolved(Event, frozen=True, kw_only=True):
    """A gate closed. `action` is None unless someone answered.

    An approval has all of the gate's `arguments`, with the approver's edits. With `always`, it
    holds for every gate of the session that has the same `remember_as`.
    """

    gate_id: str
    action: str | None = None
    text: str | None = None
    by: str | None = None
    reason: Resolution = "answered"
    answer_id: str | None = None
    arguments: dict[str, Any] | None = None
    always: bool = False

    @property
    def approved(self) -> bool:
        """Whether the answer was "approve". No other action, and no lack of one, is approval."""
        return self.action == APPROVE


class InternalNote(Event, frozen=True, kw_only=True):
    """Data that no public view shows: a tool's arguments or result, a framework's own state."""

    visibility: Visibility = "internal"
    topic: str
    data: Any = None


class TokenDelta(EphemeralEvent, frozen=True, kw_only=True):
    """More text of an open step. `offset` counts the characters of its channel before it."""

    text: str
    channel: Channel = "text"
    offset: int = 0


class DraftDiscarded(EphemeralEvent, frozen=True, kw_only=True):
    """The open step's tokens came to nothing, as when a resumed turn repeats a stored step."""


TURN_ENDS = (TurnDone, TurnFailed, TurnInterrupted)

BUILT_IN: tuple[type[Event], ...] = (
    SessionStarted,
    SessionStopped,
    LoopStarted,
    TurnQueued,
    TurnStarted,
    TurnResumed,
    TurnPaused,
    *TURN_ENDS,
    StepDone,
    MessagesRetracted,
    ToolStarted,
    ToolFinished,
    GateOpened,
    GateResolved,
    InternalNote,
    TokenDelta,
    DraftDiscarded,
)
