"""Checking a `message_history` that comes with a run against the journal's."""

import itertools
from collections.abc import Iterable, Sequence
from datetime import datetime

from pydantic_ai import messages as ai

from harness_replay.integrations.pydantic_ai import messages


def check_given(
    given: Sequence[ai.ModelMessage], stored: Sequence[ai.ModelMessage], *, exact: bool
) -> None:
    """The journal's history is used, so a given one must not hold anything else."""
    if not stored:
        return
    last = messages.last_response(given)
    unanswered = itertools.takewhile(lambda message: message is not last, reversed(given))
    if (times := _prompt_times(unanswered)) and not times <= _prompt_times(stored):
        raise ValueError(
            "message_history ends with a prompt that this session's journal lacks, and the "
            "journal supplies the history; give it as the run's prompt"
        )
    if last is None:
        return
    known: Sequence[object] = [messages.last_response(stored)] if exact else stored
    if not any(
        isinstance(message, ai.ModelResponse)
        and (message.run_id, message.timestamp) == (last.run_id, last.timestamp)
        for message in reversed(known)
    ):
        raise ValueError(
            "message_history does not match this session's journal, which supplies the history; "
            "leave it out, or use a new session"
        )


def _prompt_times(history: Iterable[ai.ModelMessage]) -> set[datetime]:
    parts = (part for message in history for part in message.parts)
    return {part.timestamp for part in parts if isinstance(part, ai.UserPromptPart)}
