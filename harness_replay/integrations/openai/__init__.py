"""Journals for your own loop on the `openai` SDK, one for each of its two APIs."""

from harness_replay import MissingExtraError

try:
    import openai  # noqa: F401
except ImportError as error:
    raise MissingExtraError.naming("openai") from error

from harness_replay.integrations.openai.chat import ChatJournal
from harness_replay.integrations.openai.responses import ResponsesJournal

__all__ = ["ChatJournal", "ResponsesJournal"]
