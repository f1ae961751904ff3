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
    ModelRequestContext,
    ModelRequestParameters,
    StreamedResponse,
)
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from harness_replay import Message, Turn, Usage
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
        self.is_sending = False

    @classmethod
    async def begin(
        cls, turn: Turn, stem: str, number: int, request: object
    ) -> "tuple[int, Attempt]":
        """Under the first number from this one on that has no reply yet."""
        for free in itertools.count(number):
            key = f"{stem}{free}"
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

    async def accept(self, response: ai.ModelResponse, note: ReplyNote) -> None:
        if self.original and note.message and _parts(self.original) != _parts(note.message.text):
            note.original = self.original
        shown = Message("assistant", [])
        if response.state == "suspended":  # The response that completes it has all of it again.
            self.claim.withdraw_text()
        else:
            shown = messages.shown_response(response)
        await self._finish(response, shown, note)

    async def reject(self) -> None:
        """Keep it out of the history. Its usage counts and a re-run needs it, so it is stored."""
        self.claim.withdraw_text()
        if self.original is None:
            self.claim.abandon()
        else:
            note = ReplyNote(original=self.original)
            await self._finish(_response(self.original), Message("assistant", []), note)

    async def _finish(self, response: ai.ModelResponse, shown: Message, note: ReplyNote) -> None:
        used = response.usage
        usage = Usage(input_tokens=used.input_tokens, output_tokens=used.output_tokens)
        model = response.model_name
        await self.claim.finish(shown, exact=note, model=model, usage=usage)


Begin = Callable[
    [Model, list[ai.ModelMessage], ModelSettings | None, ModelRequestParameters],
    Awaitable[Attempt | None],
]


@dataclasses.dataclass(init=False)
class JournaledModel(WrapperModel):
    """It sees a request after every hook, history processor and compaction.

    A request that is made `aside`, as for a summary, is stored as soon as it has its response.
    """

    def __init__(self, wrapped: Model, begin: Begin, *, aside: bool = False) -> None:
        super().__init__(wrapped)
        self._begin = begin
        self.aside = aside

    async def request(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ai.ModelResponse:
        given = (messages, model_settings, model_request_parameters)
        attempt = await self._begin(self.wrapped, *given)
        return await self._respond(attempt, lambda: self.wrapped.request(*given))

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> ai.ModelResponse:
        asked = request_context
        parts = [ai.InstructionPart(instructions)] if instructions else []
        parameters = dataclasses.replace(asked.model_request_parameters, instruction_parts=parts)
        attempt = await self._begin(self.wrapped, asked.messages, asked.model_settings, parameters)
        return await self._respond(
            attempt, lambda: self.wrapped.compact_messages(asked, instructions=instructions)
        )

    @contextlib.asynccontextmanager
    async def request_stream(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse, None]:
        given = (messages, model_settings, model_request_parameters)
        if (attempt := await self._begin(self.wrapped, *given)) is None:
            async with self.wrapped.request_stream(*given, run_context) as stream:
                yield stream
        elif (response := attempt.recorded_response()) is not None:
            attempt.stream = CompletedStreamedResponse(
                response, model_request_parameters=model_request_parameters, replay_events=True
            )
            yield attempt.stream
        else:
            async with self._sending(attempt):
                async with self.wrapped.request_stream(*given, run_context) as attempt.stream:
                    yield attempt.stream
                attempt.received(attempt.stream.get())

    async def _respond(
        self, attempt: Attempt | None, ask: Callable[[], Awaitable[ai.ModelResponse]]
    ) -> ai.ModelResponse:
        if attempt is None:
            return await ask()
        if (response := attempt.recorded_response()) is None:
            async with self._sending(attempt):
                attempt.received(response := await ask())
        return response

    @contextlib.asynccontextmanager
    async def _sending(self, attempt: Attempt) -> AsyncGenerator[None, None]:
        attempt.is_sending = True
        try:
            yield
            if self.aside:
                await attempt.reject()
        except Exception as error:
            await attempt.claim.fail(error)
            raise
        finally:
            attempt.is_sending = False
            if self.aside:
                attempt.claim.abandon()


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
