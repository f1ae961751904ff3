"""Pydantic AI's approvals as gates."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_ai import (
    CallDeferred,
    DeferredToolResults,
    RunContext,
    ToolApproved,
    ToolDenied,
)
from pydantic_ai import messages as ai
from pydantic_ai.capabilities import AbstractCapability

from harness_replay import GateNotOpenError, GateResolved, ToolCallBlock
from harness_replay.integrations.pydantic_ai import messages
from harness_replay.integrations.pydantic_ai.fold import Reply
from harness_replay.integrations.pydantic_ai.recorder import Recorder
from harness_replay.seam import Conversation, GateFunction, Question, ask_all, refusal, tool_call

Arguments = Mapping[str, Any]


class Approvals:
    def __init__(
        self, recorder: Recorder, gate: GateFunction | None, deadline: timedelta | None
    ) -> None:
        self._turn, self._keys = recorder.turn, recorder.keys
        self._gate, self._deadline = gate, deadline
        # By key, the gates that were opened before Pydantic AI asked for them.
        self._early: dict[str, Question] = {}
        self._looked_at: ai.ModelResponse | None = None
        self._looking = asyncio.Lock()

    async def ask(
        self,
        ctx: RunContext[Any],
        calls: Sequence[ai.ToolCallPart],
        validated: Mapping[str, Arguments],
        *,
        wait: bool,
    ) -> DeferredToolResults:
        """The results are empty while a gate is open."""
        questions = []
        for call in calls:
            arguments = validated.get(call.tool_call_id)
            if arguments is None:  # `run_stream` does not validate the calls that it ends on.
                arguments = await _validated(ctx, call)
            questions.append(self._question(call, arguments))
            self._early.pop(questions[-1].key, None)
        results = DeferredToolResults()
        answers = await self._ask(questions, wait=wait)
        for call, (key, _), answer in zip(calls, questions, answers or (), strict=False):
            results.approvals[call.tool_call_id] = self._verdict(ctx, call, key, answer)
            if answer.by is not None:
                results.answered_by[call.tool_call_id] = answer.by
        return results

    async def ask_before_siblings(self, ctx: RunContext[Any], own: AbstractCapability[Any]) -> None:
        """Pydantic AI asks once the other calls have ended, and the process may die before."""
        async with self._looking:
            response = messages.last_response(ctx.messages)
            if response is None or response is self._looked_at:
                return
            self._looked_at = response
            gated = [call for call in response.tool_calls if _kind(ctx, call) == "unapproved"]
            for call in gated if _will_be_asked(ctx, own) else ():
                is_new = self._keys.of(call) not in self._turn.gates
                if is_new and (arguments := await _validated(ctx, call)) is not None:
                    await self._open_early(call, arguments)

    async def ask_from_inside(
        self,
        ctx: RunContext[Any],
        own: AbstractCapability[Any],
        call: ai.ToolCallPart,
        arguments: Arguments,
    ) -> None:
        """A tool has raised `ApprovalRequired`, and its siblings may still be running."""
        response = messages.last_response(ctx.messages)
        calls = response.tool_calls if response else []
        if len(calls) > 1 and call in calls and _will_be_asked(ctx, own):
            await self._open_early(call, arguments)

    async def withdraw_unasked(self, conversation: Conversation) -> None:
        """Pydantic AI has dealt with these calls without an approval, so none must be awaited."""
        while self._early:
            key, question = self._early.popitem()
            with contextlib.suppress(GateNotOpenError):
                reason = "The run went on without this call."
                await conversation.answer(self._turn.id, key, "deny", text=reason)
            await self._ask([question], wait=False)  # An answer that nobody read pauses the turn.

    def as_approved(self, key: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Validation runs again after an approval. Where it now differs, the approval counts."""
        call = tool_call(self._turn, key)
        approved = (call and call.answer and call.answer.arguments) or {}
        return {
            name: _like(value, approved[name])
            if name in approved and messages.jsonable(value) != approved[name]
            else value
            for name, value in arguments.items()
        }

    async def _open_early(self, call: ai.ToolCallPart, arguments: Arguments) -> None:
        question = self._question(call, arguments)
        self._early[question.key] = question
        await self._ask([question], wait=False)

    def _question(self, call: ai.ToolCallPart, arguments: Arguments | None) -> Question:
        shown = messages.arguments_of(call) if arguments is None else messages.jsonable(arguments)
        return Question(
            self._keys.of(call), ToolCallBlock(call.tool_call_id, call.tool_name, shown)
        )

    async def _ask(self, questions: list[Question], *, wait: bool) -> list[GateResolved] | None:
        gate, deadline = self._gate, self._deadline
        return await ask_all(self._turn, questions, wait=wait, gate=gate, deadline=deadline)

    def _verdict(
        self, ctx: RunContext[Any], call: ai.ToolCallPart, key: str, answer: GateResolved
    ) -> ToolApproved | ToolDenied:
        if (reason := refusal(answer)) is not None:
            return ToolDenied(reason)
        known = tool_call(self._turn, key)
        if known is None or not (edits := known.edits):
            return ToolApproved()
        tool = ctx.tool_manager and ctx.tool_manager.get_tool_def(call.tool_name)
        named = tool.parameters_json_schema.get("properties", {}) if tool else edits
        (name, value), *_ = edits.items()
        if len(answer.arguments or ()) == 1 and name not in named and isinstance(value, dict):
            return ToolApproved(override_args=value)  # The model sends one object's fields.
        return ToolApproved(override_args=call.args_as_dict() | edits)


def _kind(ctx: RunContext[Any], call: ai.ToolCallPart) -> str | None:
    tool = ctx.tool_manager and ctx.tool_manager.get_tool_def(call.tool_name)
    return tool.kind if tool else None


def _will_be_asked(ctx: RunContext[Any], own: AbstractCapability[Any]) -> bool:
    """Not if the response may end the run, or another capability may answer in a gate's place."""
    response = messages.last_response(ctx.messages)
    if response is None or any(_kind(ctx, call) == "output" for call in response.tool_calls):
        return False
    default = AbstractCapability.handle_deferred_tool_calls
    return all(
        other is own or type(other).handle_deferred_tool_calls is default
        for other in ctx.capabilities.values()
    )


async def _validated(ctx: RunContext[Any], call: ai.ToolCallPart) -> Arguments | None:
    """None if Pydantic AI will have something to say about them when it comes to the call."""
    if ctx.tool_manager is None:
        return None
    try:
        valid = await ctx.tool_manager.validate_tool_call(call, wrap_validation_errors=False)
    except Exception:
        return None
    return None if isinstance(valid.deferral, CallDeferred) else valid.validated_args


def _like(value: Any, approved: Any) -> Any:
    """The approved JSON as an object of the value's class, or the value if it cannot be one."""
    if value is None or approved is None:
        return approved
    try:
        return TypeAdapter(type(value)).validate_python(approved)
    except (ValidationError, PydanticUserError):
        return value


async def answer_gates(
    conversation: Conversation, reply: Reply | None, turn_id: str, supplied: DeferredToolResults
) -> None:
    """Approvals that come with the run are answers like any other: the first one wins."""
    keys = dict(reply.calls) if reply else {}
    if unknown := supplied.approvals.keys() - keys.keys():
        raise GateNotOpenError(
            f"no call {min(unknown)!r} is waiting for approval; list the open gates",
            session_id=conversation.session_id,
        )
    gates = {gate.key: gate for gate in conversation.open_gates}
    edits: dict[str, dict[str, Any]] = {}
    for call_id, approval in supplied.approvals.items():
        if isinstance(approval, ToolApproved) and approval.override_args is not None:
            gate = gates.get(keys[call_id])
            if gate is None or not gate.editable:
                raise ValueError(
                    "this gate approves the arguments that it shows, so override_args is refused; "
                    "mark the arguments as editable with Journal(gate=...), or deny the call"
                )
            edits[call_id] = messages.jsonable(approval.override_args)
    for call_id, approval in supplied.approvals.items():
        action = "approve" if approval is True or isinstance(approval, ToolApproved) else "deny"
        try:
            await conversation.answer(
                turn_id,
                keys[call_id],
                action,
                text=approval.message if isinstance(approval, ToolDenied) else None,
                by=supplied.answered_by.get(call_id),
                arguments=edits.get(call_id),
            )
        except GateNotOpenError as error:
            if error.action != action:
                raise
