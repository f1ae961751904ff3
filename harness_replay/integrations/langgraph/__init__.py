"""A LangGraph checkpointer, and what keeps a graph's run and its approvals in a journal."""

from harness_replay import MissingExtraError

try:
    import langchain  # noqa: F401
except ImportError as error:
    raise MissingExtraError.naming("langgraph") from error

from harness_replay.integrations.langgraph.middleware import JournalMiddleware
from harness_replay.integrations.langgraph.model import JournalModel
from harness_replay.integrations.langgraph.runner import run
from harness_replay.integrations.langgraph.saver import JournalSaver

__all__ = ["JournalMiddleware", "JournalModel", "JournalSaver", "run"]
