"""Spans as turns run, and spans from what a session has stored."""

from collections.abc import Callable, Sequence
from contextlib import closing
from uuid import UUID

from opentelemetry import context, trace

import harness_replay as hr
from harness_replay import seam
from harness_replay.integrations.opentelemetry.spans import Options, Spans

_SCOPE = "harness_replay"


def instrument(
    harness: hr.Harness,
    *,
    tracer_provider: trace.TracerProvider | None = None,
    provider_name: str | None = None,
    content: bool = False,
) -> Callable[[], None]:
    """Trace every turn that this harness runs from now on. Gives a function that stops it.

    A turn has a span for each time that its code runs, under the span that is current then. Spans
    that its code or its tools start become children. `provider_name` names the model's provider,
    such as "openai". Prompts, replies, arguments and results are left out unless `content` is true.
    """
    options = Options(_tracer(tracer_provider), provider_name, content)

    def make(earlier: Sequence[hr.Event]) -> Spans:
        spans = Spans(options, context.get_current(), ends_at_pause=True)
        spans.recall(earlier)
        return spans

    return seam.observe(harness, make)


async def trace_session(
    harness: hr.Harness,
    session_id: str | UUID,
    *,
    tracer_provider: trace.TracerProvider | None = None,
    provider_name: str | None = None,
    content: bool = False,
) -> None:
    """Make the spans of a stored session, with their real times. Each turn is one trace.

    The options are those of `instrument`. If this is cancelled, or meets damage, the spans so far
    have been made, and those that were open end as unfinished.
    """
    options = Options(_tracer(tracer_provider), provider_name, content)
    with closing(Spans(options, context.Context(), ends_at_pause=False)) as spans:
        async with (
            await harness.store.open_internal_event_replayer(session_id).open() as events,
            harness.model_calls(session_id) as calls,
        ):
            call = await anext(calls, None)
            async for event, seq in events:
                spans.stored(event)
                if call is not None and call.seq == seq:
                    spans.called_model(call)
                    call = await anext(calls, None)


def _tracer(provider: trace.TracerProvider | None) -> trace.Tracer:
    return trace.get_tracer(_SCOPE, tracer_provider=provider)
