"""Each attempt at a model request as a claim, from the request until its response is judged."""

import contextlib
import dataclasses
import itertools
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Any, Literal

import msgspec
from pydantic_ai import RunContext
from pydantic_ai import messages as ai
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from harness_replay import Event, Message, Turn, Usage
from harness_replay.integrations.pydantic_ai import messages
from harness_replay.integrations.pydantic_ai.notes import ReplyNote
from harness_replay.seam import ModelClaim


class Attempt:
    """One request to one model. A response that is suspended and continued counts as one."""

    def __init__(self, key: str, claim: ModelClaim) -> None:
        self.key = key
        self.claim = claim
        # In a re-run, the recorded reply.
        self.recorded: ReplyNote | None = None
        self.stream: StreamedResponse | None = None
        # The whole response, before any hook saw it.
        self.original: str | None = None
        self.is_continued = False

    @classmethod
    async def begin(cls, turn: Turn, number: int, request: object) -> "tuple[int, Attempt]":
        """Under the first number from this one on that has no reply yet."""
        for free in itertools.count(number):
            key = f"pydantic-ai-{free}"
            attempt = cls(key, ModelClaim(turn, key, request, exact=ReplyNote))
            if not attempt.claim.has_reply:
                break
        if (stored := await attempt.claim.begin()) and isinstance(stored.exact, ReplyNote):
            attempt.recorded = stored.exact
        return free, attempt

    def recorded_response(self) -> ai.ModelResponse | None:
        if (note := self.recorded) is None:
            return None
        return _response(note.original or (note.message.text if note.message else ""))

    def received(self, response: ai.ModelResponse) -> None:
        is_whole = not self.is_continued and response.state != "interrupted"
        self.original = messages.dump(response) if is_whole else None

    def on_stream_event(self, event: ai.AgentStreamEvent) -> None:
        if token := _token_in(event):
            self.claim.delta(token[0], channel=token[1])

    async def accept(self, response: ai.ModelResponse, note: ReplyNote, more: list[Event]) -> None:
        if self.original and note.message and _parts(self.original) != _parts(note.message.text):
            note.original = self.original
        shown = Message("assistant", [])
        if response.state == "suspended":  # The response that completes it has all of it again.
            self.claim.withdraw_text()
        else:
            shown = messages.shown_response(response)
        await self._finish(response, shown, note, more)

    async def reject(self) -> None:
        """Its usage counts, and a re-run must give it to the same hooks, so it is a reply too."""
        self.claim.withdraw_text()
        if self.original is None:
            self.claim.abandon()
        else:
            note = ReplyNote(original=self.original)
            await self._finish(_response(self.original), Message("assistant", []), note, [])

    async def _finish(
        self, response: ai.ModelResponse, shown: Message, note: ReplyNote, more: list[Event]
    ) -> None:
        used = response.usage
        usage = Usage(input_tokens=used.input_tokens, output_tokens=used.output_tokens)
        model = response.model_name
        await self.claim.finish(shown, exact=note, model=model, usage=usage, events=more)


Begin = Callable[
    [Model, list[ai.ModelMessage], ModelSettings | None, ModelRequestParameters], Awaitable[Attempt]
]


@dataclasses.dataclass(init=False)
class JournaledModel(WrapperModel):
    """It sees a request after every hook, history processor and compaction."""

    def __init__(self, wrapped: Model, begin: Begin) -> None:
        super().__init__(wrapped)
        self._begin = begin

    async def request(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ai.ModelResponse:
        given = (messages, model_settings, model_request_parameters)
        attempt = await self._begin(self.wrapped, *given)
        if (response := attempt.recorded_response()) is None:
            try:
                response = await self.wrapped.request(*given)
            except Exception as error:
                await attempt.claim.fail(error)
                raise
            attempt.received(response)
        return response

    @contextlib.asynccontextmanager
    async def request_stream(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse, None]:
        given = (messages, model_settings, model_request_parameters)
        attempt = await self._begin(self.wrapped, *given)
        if (response := attempt.recorded_response()) is not None:
            attempt.stream = CompletedStreamedResponse(
                response, model_request_parameters=model_request_parameters, replay_events=True
            )
            yield attempt.stream
            return
        try:
            async with self.wrapped.request_stream(*given, run_context) as attempt.stream:
                yield attempt.stream
        except Exception as error:
            await attempt.claim.fail(error)
            raise
        attempt.received(attempt.stream.get())


class _Parts(msgspec.Struct):
    parts: Sequence[msgspec.Raw]


def _parts(text: str) -> Sequence[msgspec.Raw]:
    return msgspec.json.decode(text, type=_Parts).parts


def _response(text: str) -> ai.ModelResponse:
    (response,) = messages.load([text])
    assert isinstance(response, ai.ModelResponse)
    return response


def _token_in(event: ai.AgentStreamEvent) -> tuple[str, Literal["text", "thinking"]] | None:
    if isinstance(event, ai.PartStartEvent):
        if isinstance(event.part, ai.TextPart):
            return event.part.content, "text"
        if isinstance(event.part, ai.ThinkingPart):
            return event.part.content, "thinking"
    elif isinstance(event, ai.PartDeltaEvent):
        if isinstance(event.delta, ai.TextPartDelta):
            return event.delta.content_delta, "text"
        if isinstance(event.delta, ai.ThinkingPartDelta):
            return event.delta.content_delta or "", "thinking"
    return None
