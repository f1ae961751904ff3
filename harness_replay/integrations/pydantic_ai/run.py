"""The hooks that tie one Pydantic AI run to a turn."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterable, Awaitable, Callable
from typing import TYPE_CHECKING, Any

from pydantic_ai import (
    AgentRunResult,
    ApprovalRequired,
    CallToolsNode,
    DeferredToolRequests,
    DeferredToolResults,
    ModelRequestNode,
    PendingModelResponse,
    RunContext,
    ToolDefinition,
    UserPromptNode,
)
from pydantic_ai import messages as ai
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models import Model, ModelRequestContext

from harness_replay import Session, Turn
from harness_replay.integrations.pydantic_ai import endings, messages, tools
from harness_replay.integrations.pydantic_ai.approvals import Approvals, answer_gates
from harness_replay.integrations.pydantic_ai.given import check_given
from harness_replay.integrations.pydantic_ai.history import StoredHistory
from harness_replay.integrations.pydantic_ai.model import Attempt, JournaledModel
from harness_replay.integrations.pydantic_ai.notes import (
    MessagesNote,
    PromptNote,
    StoredMessage,
)
from harness_replay.integrations.pydantic_ai.recorder import Recorder
from harness_replay.integrations.pydantic_ai.workspaces import continue_in_workspace
from harness_replay.seam import Conversation, HeldTurn, ToolClaim, check_one_run

if TYPE_CHECKING:
    from harness_replay.integrations.pydantic_ai.capability import Journal


class JournaledRun(AbstractCapability[Any]):
    _recorder: Recorder
    _approvals: Approvals
    _cancel: Callable[[], object]

    def __init__(
        self,
        options: "Journal",
        conversation: Conversation,
        stored: StoredHistory,
        given: list[ai.ModelMessage],
    ) -> None:
        self._options = options
        self._conversation = conversation
        self._stored = stored
        self._given = given
        # The history as the run began with it.
        self._history: list[ai.ModelMessage] = []
        self._held: HeldTurn | None = None
        self._has_turn = False
        # Nothing tells `compact_history` from a run with no prompt until the model is asked.
        self._may_only_compact = False
        # The turn has stored messages before, and this run goes on from there.
        self._continues = False
        self._has_merged = False
        # What goes before the run's first request: a summary, and prompts that no model has seen.
        self._summary: list[ai.ModelMessage] = []
        self._unsent: list[tuple[ai.ModelRequest, str]] = []
        # A prompt that came with the results of deferred calls.
        self._late_prompt: messages.Prompt | None = None
        self._supplied = DeferredToolResults()
        self._output_call_id: str | None = None
        # The history with the request that is about to be sent.
        self._unstored: list[ai.ModelMessage] | None = None

    @classmethod
    async def prepare(cls, options: "Journal", ctx: RunContext[Any]) -> "JournaledRun":
        conversation = Conversation(options.session)
        stored = await StoredHistory.read(conversation)
        run = cls(options, conversation, stored, list(ctx.messages))
        if history := await stored.load():
            if not ctx.messages:
                continue_in_workspace(ctx, history)
            ctx.messages[:] = history
        return run

    @property
    def has_wrap_run_event_stream(self) -> bool:
        return self._options.stream  # True makes `agent.run` stream from the model.

    # The run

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
        failure: BaseException | None = None
        try:
            result = await handler()
            if self._has_turn:
                await self._end(result)
            elif self._may_only_compact:
                await endings.store_compaction(
                    self._conversation, self._stored, result.all_messages(), in_a_turn=False
                )
            return result
        except BaseException as error:
            # No message is stored here: a failure is recovered from just as a crash is.
            failure = error
            if self._has_turn:
                await self._recorder.end_attempt(error)
            raise
        finally:
            if self._held is not None:
                await self._held.leave(failure)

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
            self._cancel = ctx.cancel
            return await self._begin(ctx, node)
        if isinstance(node, CallToolsNode):
            await self._go_on()
        if not self._has_turn:
            return node
        if self._has_merged:
            self._undo_merging(ctx.messages, node)
        await self._recorder.store_response(ctx.messages)
        if final := getattr(node, "final_result", None):
            # The end of `run_stream`, which asks no handler about its last response's approvals.
            self._output_call_id = final.tool_call_id
            if isinstance(requests := final.output, DeferredToolRequests):
                await self._approvals.ask(
                    ctx, requests.approvals, requests.validated_args, wait=False
                )
        elif isinstance(node, ModelRequestNode):
            await self._approvals.withdraw_unasked(self._conversation)
            self._complete_request(ctx.messages, node.request)
        return node

    async def after_node_run(self, ctx: RunContext[Any], *, node: Any, result: Any) -> Any:
        goes_on = self._continues and self._late_prompt is None
        if isinstance(node, UserPromptNode) and goes_on and not self._may_only_compact:
            self._has_merged = True
            last = ctx.messages[-1] if ctx.messages else None
            asks_again = isinstance(result, ModelRequestNode) and not result.request.parts
            if asks_again and isinstance(last, ai.ModelResponse) and last.state != "suspended":
                return CallToolsNode(last)  # The final answer was stored; only the end was not.
        return result

    def _undo_merging(self, history: list[ai.ModelMessage], node: object) -> None:
        """Each run begins by merging requests. One that only makes up for a crash must not.

        A history processor that counts messages would send something else than with no crash.
        """
        self._has_merged = False
        before, last = self._history[:-1], self._history[-1] if self._history else None
        if isinstance(node, ModelRequestNode) and isinstance(last, ai.ModelRequest):
            history[:], node.request.parts = before, last.parts
        elif isinstance(last, ai.ModelResponse) and history and history[-1].kind == "response":
            keys = (self._recorder.keys.of(call) for call in last.tool_calls)
            if self._options.wait or self._recorder.turn.gates.keys().isdisjoint(keys):
                history[:-1] = before

    # The model

    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: Callable[[ModelRequestContext], Awaitable[ai.ModelResponse]],
    ) -> ai.ModelResponse:
        # A suspended response has left the history, but must stay stored until it is complete.
        is_new = isinstance(request_context.messages[-1], ai.ModelRequest)
        self._unstored = ctx.messages if is_new else None
        if not self._may_only_compact:
            await self._store_request()
        return await handler(request_context)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """A compaction is handed this model, not the one from `get_wrapper_model`."""
        default = AbstractCapability.compact_history
        if any(type(other).compact_history is not default for other in ctx.capabilities.values()):
            model = _without_aside(request_context.model)
            request_context.model = JournaledModel(model, self._begin_aside, aside=True)
        return request_context

    def get_wrapper_model(self, model: Model) -> Model:
        return JournaledModel(_without_aside(model), self._begin_attempt)

    async def _begin_aside(self, *request: Any) -> Attempt | None:
        return await self._recorder.begin_aside(*request) if self._has_turn else None

    async def _begin_attempt(self, *request: Any) -> Attempt:
        if self._may_only_compact:
            await self._go_on()
            await self._store_request()
        return await self._recorder.begin_attempt(*request)

    async def _store_request(self) -> None:
        if self._unstored is not None:
            await self._recorder.store(self._unstored, self._unsent)
        self._unsent = []
        self._recorder.expect_reply()

    async def wrap_run_event_stream(
        self, ctx: RunContext[Any], *, stream: AsyncIterable[ai.AgentStreamEvent]
    ) -> AsyncIterable[ai.AgentStreamEvent]:
        events: Any = super().wrap_run_event_stream(ctx, stream=stream)
        async with contextlib.aclosing(events):
            async for event in events:
                if self._has_turn:
                    self._recorder.on_stream_event(event)
                yield event

    # Tools

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ai.ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: Callable[[dict[str, Any]], Awaitable[Any]],
    ) -> Any:
        recorder, approvals = self._recorder, self._approvals
        await recorder.store_response(ctx.messages)
        key = recorder.keys.of(call)
        if ctx.tool_call_approved:
            args, key = approvals.as_approved(key, args), key + tools.APPROVED
        else:
            await approvals.ask_before_siblings(ctx, self)
        claim = ToolClaim(
            recorder.turn,
            key,
            "private tool" if call.ui_visibility == "private" else call.tool_name,
            messages.jsonable(args),
            tool_call_id=call.tool_call_id,
            repeatable=call.tool_name in self._options.repeatable,
            check_arguments=False,
        )
        try:
            with recorder.keys.running(key):
                result = await tools.run(claim, call, lambda: handler(args))
        except ApprovalRequired:
            await approvals.ask_from_inside(ctx, self, call, args)
            raise
        last = ctx.messages[-1] if ctx.messages else None
        if isinstance(last, ai.ModelResponse) and ctx.workspace.ref and not last.workspace_ref:
            # The tool has made the workspace, and a resumed turn must find it again.
            last.workspace_ref = ctx.workspace.ref
            await recorder.store(ctx.messages)
        return result

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        await self._recorder.store_response(ctx.messages)
        results = await self._approvals.ask(
            ctx, requests.approvals, requests.validated_args, wait=self._options.wait
        )
        # What the caller supplied is for the calls that were waiting, not for later ones.
        supplied, self._supplied = self._supplied, DeferredToolResults()
        results.calls, results.metadata = supplied.calls, supplied.metadata
        return results if results.approvals or results.calls else None

    # The beginning

    async def _begin(self, ctx: RunContext[Any], node: UserPromptNode[Any, Any]) -> Any:
        place, given = self._options.session, self._given
        prompt, supplied = node.user_prompt, node.deferred_tool_results
        check_given(given, self._stored.loaded(), exact=supplied is not None)
        # A conversation from before the journal is taken over as it stands.
        adopts = bool(given) and not (self._stored.messages or self._stored.summary)
        has_input = prompt is not None or supplied is not None
        self._may_only_compact = bool(given) and not (has_input or adopts)
        if isinstance(place, Turn):
            check_one_run(place, prompt if supplied is None else None)
            turn = place
        elif self._may_only_compact:
            history = self._stored.loaded()
            goes_on = self._conversation.paused_turn_id is not None or _is_suspended(history)
            self._history = ctx.messages[:] = await self._stored.sendable(history, goes_on=goes_on)
            return node
        else:
            opening = prompt if has_input or not adopts else _last_prompt(given)
            resumes = not adopts and self._resumes(prompt, supplied)
            turn = self._turn_in(place, opening, resumes=resumes)
        if supplied is not None and not adopts:
            turn_id = place.id if isinstance(place, Turn) else self._conversation.paused_turn_id
            await answer_gates(self._conversation, self._stored.last_reply, turn_id or "", supplied)
        if adopts:
            prompt = await self._adopt(turn, has_input) or prompt
        if turn is not place:
            self._held = await HeldTurn.enter(turn, ctx.cancel)
        # Another turn may have ended meanwhile, and a retry brings back its earlier attempts.
        stored = self._stored = await self._stored.refreshed(self._conversation)
        self._continues = stored.run_of(turn.id) in stored.keys
        if prompt is None and not self._continues:
            prompt = stored.prompt_of(turn)
        goes_on = self._continues or supplied is not None or prompt is None
        self._history = ctx.messages[:] = await stored.sendable(stored.loaded(), goes_on=goes_on)
        self._record(turn)
        if self._continues:
            return self._continued(node)
        if supplied is None:
            self._recall_foreign_messages(turn)
        if not goes_on and stored.is_due_a_snapshot(turn.id):
            await self._recorder.snapshot(self._history)
        if turn.message is None and prompt is not None:
            self._recorder.unshown.append(messages.shown_prompt(prompt))
        return dataclasses.replace(node, user_prompt=prompt)

    def _resumes(self, prompt: object, supplied: DeferredToolResults | None) -> bool:
        is_paused = self._conversation.paused_turn_id is not None
        if supplied is not None:
            return is_paused or bool(supplied.approvals)
        return prompt is None and (is_paused or not _is_suspended(self._stored.loaded()))

    def _turn_in(self, session: Session, prompt: messages.Prompt | None, *, resumes: bool) -> Turn:
        if resumes:
            return session.resume(self._conversation.turn_to_resume())
        notes = []
        if prompt is not None and not isinstance(prompt, str):
            request = ai.ModelRequest([ai.UserPromptPart(prompt)])
            notes.append(PromptNote(request=messages.dump(request)).event())
        message = None if prompt is None else messages.shown_prompt(prompt)
        return session.turn(message, abandon=self._options.abandon, events=notes)

    async def _adopt(self, turn: Turn, has_input: bool) -> messages.Prompt | None:
        """Store the given history outside the turn, so that it stays whatever becomes of that.

        If it ends with the turn's own prompt, gives that one, which the run then stores.
        """
        history = list(self._given)
        prompt = None if has_input else _last_prompt(history)
        is_open = turn is self._options.session
        if prompt is not None and is_open and messages.shown_prompt(prompt).text != turn.prompt:
            prompt = None
        if prompt is not None:
            parts: Any = (last := history.pop()).parts[:-1]
            history += [dataclasses.replace(last, parts=parts)] if parts else []
        loop_id = self._conversation.loop_id
        if notes := [MessagesNote(messages=[stored]) for stored in map(StoredMessage.of, history)]:
            await self._conversation.publish(*(note.event(loop_id=loop_id) for note in notes))
        return prompt

    def _record(self, turn: Turn) -> None:
        self._recorder = Recorder(turn, self._stored, self._history)
        self._approvals = Approvals(self._recorder, self._options.gate, self._options.deadline)
        self._has_turn = True

    async def _go_on(self) -> None:
        """The run is no mere compaction, so it needs its turn."""
        place, self._may_only_compact = self._options.session, False
        if self._has_turn or isinstance(place, Turn):
            return
        turn = self._turn_in(place, None, resumes=self._resumes(None, None))
        self._held = await HeldTurn.enter(turn, self._cancel)
        stored = await self._stored.refreshed(self._conversation)
        self._stored.check_unchanged_in(stored)
        self._stored = stored
        self._record(turn)

    def _continued(self, node: UserPromptNode[Any, Any]) -> UserPromptNode[Any, Any]:
        prompt, supplied = node.user_prompt, node.deferred_tool_results
        if supplied is not None:
            self._supplied = DeferredToolResults(
                calls=dict(supplied.calls), metadata=dict(supplied.metadata)
            )
            self._late_prompt = prompt
        return dataclasses.replace(node, user_prompt=None, deferred_tool_results=None)

    def _recall_foreign_messages(self, turn: Turn) -> None:
        stored, summary = self._stored, list(self._stored.summary)
        if summary and summary[-1] == turn.message:
            summary.pop()  # The run brings the prompt itself.
        self._summary = messages.from_public(summary)
        others = (id_ for id_ in stored.unsent if id_ != stored.run_of(turn.id))
        self._unsent = [(stored.unsent_prompt(turn_id), turn_id) for turn_id in others]

    def _complete_request(self, history: list[ai.ModelMessage], request: ai.ModelRequest) -> None:
        """Only now, since Pydantic AI adds its system prompt to an empty history alone."""
        if self._late_prompt is not None:
            request.parts = [*request.parts, ai.UserPromptPart(self._late_prompt)]
            self._recorder.unshown.append(messages.shown_prompt(self._late_prompt))
        summary, self._summary, self._late_prompt = self._summary, [], None
        earlier = [*summary, *(prompt for prompt, _ in self._unsent)]
        if earlier and not history and (system := messages.system_parts(request)):
            request.parts = [part for part in request.parts if part not in system]
            if isinstance(earlier[0], ai.ModelRequest):
                earlier[0].parts = [*system, *earlier[0].parts]
            else:
                earlier.insert(0, ai.ModelRequest(system))
        self._recorder.know(summary)
        history += earlier

    # The end

    async def _end(self, result: AgentRunResult[Any]) -> None:
        history, output, recorder = result.all_messages(), result.output, self._recorder
        if self._may_only_compact:
            await endings.store_compaction(
                self._conversation, self._stored, history, in_a_turn=True
            )
            return
        await recorder.store_response(history)
        await recorder.store(history)
        await self._approvals.withdraw_unasked(self._conversation)
        if isinstance(output, PendingModelResponse):
            return
        if not isinstance(output, DeferredToolRequests):
            endings.set_output(recorder.turn, output, messages.last_response(history))
        elif output.approvals:
            return  # A paused turn gets its other calls' results when it is resumed.
        if parts := await endings.last_results(recorder, history, output, self._output_call_id):
            await recorder.store([*history, messages.results_request(parts)])


def _without_aside(model: Model) -> Model:
    return model.wrapped if isinstance(model, JournaledModel) and model.aside else model


def _is_suspended(history: list[ai.ModelMessage]) -> bool:
    return bool(history) and history[-1].state == "suspended"


def _last_prompt(history: list[ai.ModelMessage]) -> messages.Prompt | None:
    last = history[-1].parts[-1] if history[-1].parts else None
    return last.content if isinstance(last, ai.UserPromptPart) else None
