"""A session for the OpenAI Agents SDK, and a run whose approvals are gates."""

from harness_replay import MissingExtraError

try:
    from agents import Runner  # noqa: F401
except ImportError as error:
    raise MissingExtraError.naming("openai-agents") from error

from harness_replay.integrations.openai_agents.importing import (
    import_sqlite_session,
    sqlite_session_ids,
)
from harness_replay.integrations.openai_agents.runner import run
from harness_replay.integrations.openai_agents.session import JournalSession

__all__ = ["JournalSession", "import_sqlite_session", "run", "sqlite_session_ids"]
