"""What a run stores in the model's history."""

from typing import Any

from harness_replay import seam


class Said(seam.Note, kw_only=True):
    """The exact form of a step's messages, or of a reply that people do not see.

    `key` is set for a reply, and `task` names the graph's task that asked for it.
    """

    topic = "langgraph.v1.said"

    messages: Any
    key: str | None = None
    task: str | None = None
    structured: Any = None
    hidden: bool = False


class Begun(seam.Note, kw_only=True):
    """Stored sessions may have this note. Nothing reads it, and no run writes it."""

    topic = "langgraph.v1.begun"

    after: str | None


class Finished(seam.Note, kw_only=True):
    """The checkpoint whose state holds all of the history up to here.

    `unsendable` has the ids of its replies that say nothing, which providers would refuse.
    """

    topic = "langgraph.v1.finished"

    checkpoint: str
    unsendable: list[str] = []


NOTES = (Said, Begun, Finished)
