"""One call of a model as keyed work."""

import contextlib
import dataclasses
import json
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Literal, cast

import agents
from agents import ModelResponse
from openai.types.responses import Response, ResponseCompletedEvent

from harness_replay import Message, Usage
from harness_replay.integrations._stored import reading
from harness_replay.integrations.openai_agents import items
from harness_replay.integrations.openai_agents.notes import InnerReplyNote, ReplyNote
from harness_replay.integrations.openai_agents.progress import OUTERMOST, Position
from harness_replay.integrations.openai_agents.requests import recorded_request
from harness_replay.integrations.openai_agents.shown import as_reply
from harness_replay.integrations.openai_agents.tools import intercept
from harness_replay.seam import ModelClaim

_CHANNELS: dict[str, Literal["text", "thinking"]] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_summary_text.delta": "thinking",
    "response.reasoning_text.delta": "thinking",
}


class ModelCall:
    """The call that a thread is about to make. The SDK may attempt it several times."""

    def __init__(
        self, where: Position, agent: str, name: str | None, instructions: str | None, guarded: bool
    ) -> None:
        self._where = where
        self._agent = agent
        self._name = name
        self._instructions = instructions
        self._is_outermost = where.prefix == OUTERMOST
        self._is_guarded = guarded
        self._is_asking = False
        self._has_reply = False

    def awaits(self, given: dict[str, Any]) -> bool:
        """Whether these are its arguments. A guardrail may call the same model meanwhile."""
        is_due = not (self._is_asking or self._has_reply)
        return is_due and given.get("system_instructions") == self._instructions

    async def get_response(self, ask: Callable[[], Any], given: dict[str, Any]) -> ModelResponse:
        claim, stored = await self._begin(given)
        if stored is not None:
            response = _as_response(stored)
            return ModelResponse(response.output, _sdk_usage(stored.usage), stored.response_id)
        try:
            with self._asking():
                reply: ModelResponse = await ask()
        except Exception as error:
            await claim.fail(error)
            raise
        await self._finish(claim, reply.output, reply.response_id, reply.usage)
        return reply

    async def stream_response(
        self, ask: Callable[[], Any], given: dict[str, Any]
    ) -> AsyncIterator[Any]:
        claim, stored = await self._begin(given)
        if stored is not None:
            yield ResponseCompletedEvent.construct(
                type="response.completed", response=_as_response(stored), sequence_number=0
            )
            return
        finished_items = []
        try:
            async with contextlib.AsyncExitStack() as stack:
                stack.enter_context(self._asking())
                events = ask()
                if hasattr(events, "aclose"):
                    stack.push_async_callback(events.aclose)
                async for event in events:
                    if event.type in _CHANNELS and self._is_outermost:
                        claim.delta(event.delta, channel=_CHANNELS[event.type])
                    elif event.type == "response.output_item.done":
                        finished_items.append(event.item)
                    elif event.type == "response.completed":
                        done = event.response
                        await self._finish(
                            claim, done.output or finished_items, done.id, done.usage
                        )
                    yield event
        except Exception as error:
            await claim.fail(error)
            raise

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        """A model may ask other models, or itself in another way. That is all one call."""
        self._is_asking = True
        try:
            yield
        finally:
            self._is_asking = False

    async def _begin(self, given: dict[str, Any]) -> tuple[ModelClaim, ReplyNote | None]:
        (progress, prefix), thread = self._where, self._where.thread
        for tool in given["tools"]:
            intercept(tool)
        if self._is_outermost:
            await progress.recorder.before_model_call()
            outputs, progress.outputs = progress.outputs, []
            await progress.recorder.show_results(outputs, f"results-{thread.replies}")
        elif thread.replies == 0:
            await progress.note_inner_run(prefix)
        if earlier := progress.model_calls.pop(prefix, None):
            earlier.abandon()  # The SDK gave up on it, and tries again.
        exact = ReplyNote if self._is_outermost else InnerReplyNote
        key, request = f"{prefix}reply-{thread.replies}", recorded_request(self._name, given)
        claim = progress.model_calls[prefix] = ModelClaim(progress.turn, key, request, exact=exact)
        if (answer := progress.v1_answer) is not None:
            progress.v1_answer, self._has_reply = None, True
            return claim, ReplyNote(items=[*map(items.dump, answer)], number=thread.replies)
        had_reply = claim.has_reply  # In a re-run, the recording stores it only now.
        if (stored := await claim.begin()) is None:
            return claim, None
        note = cast(ReplyNote, stored.exact)
        with reading(f"the reply {key!r}", progress.turn.session_id):
            output = [{**json.loads(text)} for text in note.items]
        if self._is_outermost:
            progress.recorder.replied(output, note.items, claim.step_id, is_new=not had_reply)
        await self._advance(note)
        return claim, note

    async def _finish(
        self, claim: ModelClaim, output: list[Any], response_id: str | None, usage: Any
    ) -> None:
        self._has_reply = True
        listed = ModelResponse(output, agents.Usage(), None).to_input_items()
        note = (ReplyNote if self._is_outermost else InnerReplyNote)(
            items=[items.dump(item) for item in listed],
            agent=self._agent,
            number=self._where.thread.replies,
            response_id=response_id,
            usage=_counts(usage),
        )
        listed = [json.loads(text) for text in note.items]
        tokens = {name: note.usage.get(name, 0) for name in ("input_tokens", "output_tokens")}

        async def store() -> None:
            message = as_reply(listed) if self._is_outermost else Message("assistant", [])
            if self._is_outermost:  # First, since a cancelled call's reply is stored all the same.
                self._where.progress.recorder.replied(
                    listed, note.items, claim.step_id, is_new=True
                )
            await claim.finish(message, exact=note, model=self._name, usage=Usage(**tokens))
            await self._advance(note)

        if self._is_outermost and self._is_guarded and not any(map(items.is_local_call, listed)):
            self._where.progress.recorder.held = (listed, store)
        else:
            await store()

    async def _advance(self, note: ReplyNote) -> None:
        (progress, prefix), thread = self._where, self._where.thread
        output = [json.loads(text) for text in note.items]
        calls = [item for item in output if items.is_local_call(item)]
        stem = f"{prefix}call-{thread.replies}"
        thread.keys = {items.call_id_of(call): f"{stem}-{n}" for n, call in enumerate(calls)}
        thread.replies += 1
        self._has_reply = True
        progress.model_calls.pop(prefix, None)
        if self._is_outermost:
            progress.calls = calls
        await progress.end_unreported(prefix)


def _counts(usage: Any) -> dict[str, int]:
    """Of the SDK's usage or of a response's, which have the same names."""
    counts = {
        "input_tokens": getattr(usage, "input_tokens", 0),
        "output_tokens": getattr(usage, "output_tokens", 0),
    }
    return {name: count for name, count in counts.items() if count}


def _sdk_usage(counts: dict[str, Any]) -> agents.Usage:
    return dataclasses.replace(
        agents.Usage(requests=1, total_tokens=sum(counts.values())), **counts
    )


def _as_response(note: ReplyNote) -> Response:
    usage = _sdk_usage(note.usage)
    names: tuple[str, ...] = ("input_tokens", "output_tokens", "total_tokens")
    names += ("input_tokens_details", "output_tokens_details")
    # Not validated: a provider's items need not fit the client's types.
    return Response.construct(
        id=note.response_id,
        status="completed",
        output=[json.loads(text) for text in note.items],
        usage={name: getattr(usage, name) for name in names},
    )
