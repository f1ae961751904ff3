"""A journal for your own loop on the `anthropic` SDK."""

from harness_replay import MissingExtraError

try:
    import anthropic  # noqa: F401
except ImportError as error:
    raise MissingExtraError.naming("anthropic") from error

from harness_replay.integrations.anthropic.messages import Journal

__all__ = ["Journal"]
