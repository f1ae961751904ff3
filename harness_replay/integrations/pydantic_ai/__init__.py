"""A Pydantic AI capability that keeps a run, its approvals and its history in a journal."""

from harness_replay import MissingExtraError

try:
    import pydantic_ai  # noqa: F401
except ImportError as error:
    raise MissingExtraError.naming("pydantic-ai") from error

from harness_replay.integrations.pydantic_ai.capability import Journal
from harness_replay.integrations.pydantic_ai.importing import import_messages

__all__ = ["Journal", "import_messages"]
