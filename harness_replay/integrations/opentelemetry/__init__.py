"""OpenTelemetry spans for turns, model calls, tools and gates, under the GenAI conventions."""

from harness_replay import MissingExtraError

try:
    import opentelemetry.trace  # noqa: F401
except ImportError as error:
    raise MissingExtraError.naming("opentelemetry") from error

from harness_replay.integrations.opentelemetry.tracing import instrument, trace_session

__all__ = ["instrument", "trace_session"]
