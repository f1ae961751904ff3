"""The exact forms that are stored beside what people see. They are part of the stored format."""

from typing import Any

from harness_replay.seam import Note

# The keys of the steps that a loop stores, each followed by a number.
REPLY_KEY, ADDED_KEY = "sdk-reply-", "sdk-added-"


class Exact(Note):
    """`api` is the name of the dialect. Another one falls back on the public messages."""

    api: str
    value: dict[str, Any]


class Reply(Exact):
    topic = "sdk.v1.reply"


class Added(Exact):
    topic = "sdk.v1.added"


class Result(Exact):
    """Only for a result that is more than text."""

    topic = "sdk.v1.result"
