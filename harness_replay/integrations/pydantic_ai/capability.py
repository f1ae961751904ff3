"""The hooks that tie a Pydantic AI run to a turn."""

import asyncio
import contextlib
import dataclasses
import itertools
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from pydantic_ai import (
    AgentRunResult,
    CallToolsNode,
    DeferredToolRequests,
    DeferredToolResults,
    ModelRequestNode,
    RunContext,
    ToolApproved,
    ToolDefinition,
    ToolDenied,
    UserPromptNode,
)
from pydantic_ai import messages as ai
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models import ModelRequestContext

from harness_replay.errors import GateNotOpenError
from harness_replay.events import types as ev
from harness_replay.integrations import approvals
from harness_replay.integrations.pydantic_ai import messages, tools
from harness_replay.integrations.pydantic_ai.history import APPROVED, History, PromptNote
from harness_replay.integrations.pydantic_ai.holder import HeldTurn
from harness_replay.integrations.pydantic_ai.recorder import (
    Recorder,
    last_response,
    with_every_call_answered,
)
from harness_replay.session import gates, keys
from harness_replay.session.answering import Answer
from harness_replay.session.session import Session
from harness_replay.session.turn import Turn, run_of


@dataclasses.dataclass
class Journal(AbstractCapability[Any]):
    """Journals a run, and gives it its history from the same journal.

    With a session, a run with a prompt is a new turn, and one without resumes the paused turn.
    With a turn that is open already, the run takes place inside it.
    """

    session: Session | Turn
    _: dataclasses.KW_ONLY
    wait: bool = False
    stream: bool = True
    abandon: bool = False
    deadline: timedelta | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.session, (Session, Turn)):
            raise TypeError(
                f"Journal takes an open session or turn, not {type(self.session).__name__}; "
                "get one with `async with harness.session(id) as session`"
            )
        approvals.check_deadline(self.deadline)

    async def messages(self) -> list[ai.ModelMessage]:
        """The stored history, as `all_messages()` last gave it. Cancelling changes nothing."""
        return await (await _read(self.session)).load()

    @classmethod
    def get_serialization_name(cls) -> None:
        return None  # An open session cannot come from a spec file.

    def get_default_conversation_id(self, run_id: str) -> str:
        return self.session.session_id if isinstance(self.session, Turn) else self.session.id

    async def for_run(self, ctx: RunContext[Any]) -> AbstractCapability[Any]:
        return _Run(self)


async def _read(place: Session | Turn) -> History:
    if isinstance(place, Turn):
        run_of(place).check_running()
    stored = History(
        run_of(place).control if isinstance(place, Turn) else place._control,
        place.loop_id if isinstance(place, Turn) else ev.MAIN_LOOP,
    )
    await stored.catch_up()
    return stored


class _Run(AbstractCapability[Any]):
    def __init__(self, options: Journal) -> None:
        self._options = options
        self._held: HeldTurn | None = None
        self._recorder: Recorder
        self._begun = False
        # The turn has stored history before, and this run goes on from there.
        self._continues = False
        # Prompts for the next request, which Pydantic AI itself does not know of.
        self._prompts: list[ai.ModelRequestPart] = []
        self._supplied = DeferredToolResults()
        self._output_call_id: str | None = None

    @property
    def has_wrap_run_event_stream(self) -> bool:
        return self._options.stream  # True makes `agent.run` stream from the model.

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: Callable[[], Awaitable[AgentRunResult[Any]]]
    ) -> AgentRunResult[Any]:
        try:
            return await self._run_and_leave(handler)
        except asyncio.CancelledError:
            # An interrupt that lands after the run's last node does not reach `on_run_error`.
            self._raise_if_stopped()
            raise

    async def _run_and_leave(
        self, handler: Callable[[], Awaitable[AgentRunResult[Any]]]
    ) -> AgentRunResult[Any]:
        try:
            result = await handler()
            if self._begun:
                await self._end(result)
        except BaseException as error:
            # Nothing is stored here: a failure is recovered from just as a crash is.
            if self._held is not None:
                await self._held.leave(error)
            raise
        if self._held is not None:
            await self._held.leave(None)
        return result

    async def on_run_error(
        self, ctx: RunContext[Any], *, error: BaseException
    ) -> AgentRunResult[Any]:
        self._raise_if_stopped()
        raise error

    def _raise_if_stopped(self) -> None:
        if self._held is not None and self._held.stopped is not None:
            raise self._held.stopped from None

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        if isinstance(node, UserPromptNode):
            return await self._begin(ctx, node)
        await self._recorder.store_response(ctx.messages)
        if final := getattr(node, "final_result", None):
            # The end of `run_stream`, which asks no handler about its last response's approvals.
            self._output_call_id = final.tool_call_id
            if isinstance(final.output, DeferredToolRequests):
                await self._ask(final.output, wait=False)
        elif isinstance(node, ModelRequestNode) and self._prompts:
            parts = list(node.request.parts)
            own = parts and isinstance(parts[-1], ai.UserPromptPart) and not self._continues
            place = len(parts) - bool(own)
            node.request.parts = [*parts[:place], *self._prompts, *parts[place:]]
            self._prompts = []
        return node

    async def after_node_run(self, ctx: RunContext[Any], *, node: Any, result: Any) -> Any:
        if isinstance(node, UserPromptNode) and self._continues and not self._prompts:
            last = ctx.messages[-1] if ctx.messages else None
            asks_again = isinstance(result, ModelRequestNode) and not result.request.parts
            if asks_again and isinstance(last, ai.ModelResponse) and last.state != "suspended":
                return CallToolsNode(last)  # The final answer was stored; only the end was not.
        return result

    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: Callable[[ModelRequestContext], Awaitable[ai.ModelResponse]],
    ) -> ai.ModelResponse:
        await self._recorder.store(ctx.messages)
        self._recorder.request_sent()
        response = await handler(request_context)
        self._recorder.response_received()
        return response

    async def wrap_run_event_stream(
        self, ctx: RunContext[Any], *, stream: AsyncIterable[ai.AgentStreamEvent]
    ) -> AsyncIterable[ai.AgentStreamEvent]:
        events: Any = super().wrap_run_event_stream(ctx, stream=stream)
        async with contextlib.aclosing(events):
            async for event in events:
                self._recorder.on_stream_event(event)
                yield event

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ai.ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: Callable[[dict[str, Any]], Awaitable[Any]],
    ) -> Any:
        recorder = self._recorder
        await recorder.store_response(ctx.messages)
        key = recorder.key_of(call) + (APPROVED if ctx.tool_call_approved else "")
        return await tools.run_once(recorder.turn, key, call, lambda: handler(args))

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        await self._recorder.store_response(ctx.messages)
        answers = await self._ask(requests, wait=self._options.wait)
        # What the caller supplied is for the calls that were waiting, not for later ones.
        results, self._supplied = self._supplied, DeferredToolResults()
        for call, answer in zip(requests.approvals, answers or (), strict=False):
            refusal = approvals.refusal(answer)
            results.approvals[call.tool_call_id] = True if refusal is None else ToolDenied(refusal)
            if answer.by is not None:
                results.answered_by[call.tool_call_id] = answer.by
        return results if results.approvals or results.calls else None

    async def _ask(
        self, requests: DeferredToolRequests, *, wait: bool
    ) -> list[ev.GateResolved] | None:
        recorder = self._recorder
        questions = [
            approvals.Question(
                recorder.key_of(call),
                call.tool_name,
                messages.arguments_of(call),
                call.tool_call_id,
            )
            for call in requests.approvals
        ]
        return await approvals.ask_all(
            recorder.turn, questions, wait=wait, deadline=self._options.deadline
        )

    async def _end(self, result: AgentRunResult[Any]) -> None:
        history, output = result.all_messages(), result.output
        await self._recorder.store(history)
        # A paused turn gets its other calls' results when it is resumed.
        if not (isinstance(output, DeferredToolRequests) and output.approvals):
            await self._recorder.store_last_results(history, output, self._output_call_id)

    async def _begin(self, ctx: RunContext[Any], node: UserPromptNode[Any, Any]) -> Any:
        place, prompt, supplied = (
            self._options.session,
            node.user_prompt,
            node.deferred_tool_results,
        )
        stored = await _read(place)
        texts, history = stored.texts[:], await stored.load()
        _check_given(ctx.messages, history, exact=supplied is not None)
        # A conversation from before the journal is taken over as it stands.
        adopted = not history and bool(ctx.messages)
        if adopted:
            history = list(ctx.messages)
        if isinstance(place, Turn):
            turn = place
            approvals.check_one_run(turn, prompt if supplied is None else None)
        elif supplied is None and not adopted:
            turn = approvals.resumed(place) if prompt is None else self._new_turn(place, prompt)
        elif not adopted and (
            approvals.paused_turn_id(place) or (supplied is not None and supplied.approvals)
        ):
            turn = approvals.resumed(place)
        else:
            turn = self._new_turn(place, prompt)
        if supplied is not None and not adopted:
            await _answer_gates(stored, supplied)
        if turn is not place:
            self._held = HeldTurn(turn, ctx.cancel)
            await self._held.entered()
        await stored.catch_up()
        if stored.texts != texts:  # Another turn ended while this one was starting.
            history = await stored.load()
        self._continues = turn.id in stored.turns
        if supplied is None and not self._continues and not (adopted and prompt is None):
            history = with_every_call_answered(history, stored)
        self._recorder, self._begun = Recorder(turn, stored, history), True
        ctx.messages[:] = history
        if self._continues:
            return self._continued(node)
        for turn_id in stored.unsent:
            if turn_id != turn.id:
                self._prompts += stored.prompt_parts(turn_id)
        if turn.message is None:
            if prompt is not None:
                self._recorder.unshown.append(messages.shown_prompt(prompt))
        elif prompt is None:
            return dataclasses.replace(node, user_prompt=messages.as_prompt(turn.message))
        return node

    def _continued(self, node: UserPromptNode[Any, Any]) -> UserPromptNode[Any, Any]:
        prompt, supplied = node.user_prompt, node.deferred_tool_results
        if supplied is not None:
            self._supplied = DeferredToolResults(
                calls=dict(supplied.calls), metadata=dict(supplied.metadata)
            )
            if prompt is not None:
                self._prompts.append(ai.UserPromptPart(prompt))
                self._recorder.unshown.append(messages.shown_prompt(prompt))
        return dataclasses.replace(node, user_prompt=None, deferred_tool_results=None)

    def _new_turn(self, session: Session, prompt: messages.Prompt | None) -> Turn:
        notes = []
        if prompt is not None and not isinstance(prompt, str):
            request = ai.ModelRequest([ai.UserPromptPart(prompt)])
            notes.append(PromptNote(request=messages.dump(request)).event())
        message = None if prompt is None else messages.shown_prompt(prompt)
        return session.turn(message, abandon=self._options.abandon, events=notes)


def _check_given(
    given: Sequence[ai.ModelMessage], stored: Sequence[ai.ModelMessage], *, exact: bool
) -> None:
    """The journal's history is used, so a given one must not hold anything else."""
    if not stored:
        return
    last = last_response(given)
    unanswered = itertools.takewhile(lambda message: message is not last, reversed(given))
    if not _prompt_times(unanswered) <= _prompt_times(stored):
        raise ValueError(
            "message_history ends with a prompt that this session's journal lacks, and the "
            "journal supplies the history; give it as the run's prompt"
        )
    if last is None:
        return
    known = [last_response(stored)] if exact else stored
    if not any(
        isinstance(message, ai.ModelResponse)
        and (message.run_id, message.timestamp) == (last.run_id, last.timestamp)
        for message in known
    ):
        raise ValueError(
            "message_history does not match this session's journal, which supplies the history; "
            "leave it out, or use a new session"
        )


def _prompt_times(history: Iterable[ai.ModelMessage]) -> set[datetime]:
    parts = (part for message in history for part in message.parts)
    return {part.timestamp for part in parts if isinstance(part, ai.UserPromptPart)}


async def _answer_gates(stored: History, supplied: DeferredToolResults) -> None:
    """Approvals that come with the run are answers like any other: the first one wins."""
    control = stored.control
    turn = control.state.turns.get(stored.calls_turn or "")
    keys_by_call = dict(stored.calls)
    answers = []
    for call_id, approval in supplied.approvals.items():
        if turn is None or call_id not in keys_by_call:
            raise GateNotOpenError(
                f"no call {call_id!r} is waiting for approval; list the open gates",
                session_id=control.session_id,
            )
        if isinstance(approval, ToolApproved) and approval.override_args is not None:
            raise ValueError(
                "a gate approves the arguments that it shows, so override_args is refused; "
                "deny the call, and say what should change"
            )
        answers.append(
            Answer.checked(
                keys.gate(turn.keys_of, keys_by_call[call_id]),
                "approve" if approval is True or isinstance(approval, ToolApproved) else "deny",
                approval.message if isinstance(approval, ToolDenied) else None,
                supplied.answered_by.get(call_id),
                None,
            )
        )
    for answer in answers:
        try:
            await control.in_order(partial(gates.answer, control, answer))
        except GateNotOpenError as error:
            if error.action != answer.action:
                raise
