"""Each call of a tool as keyed work.

The SDK has no hook that can give a result in a tool's place, and copies of agents would not be the
caller's own objects. So a tool's callable is wrapped where it is, once. Outside a journaled run,
the wrapper only passes the call on.
"""

import asyncio
import copy
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from agents import (
    ApplyPatchTool,
    CustomTool,
    FunctionTool,
    LocalShellTool,
    ShellTool,
    Tool,
    ToolOriginType,
    default_tool_error_function,
)
from agents.tool import (
    get_function_tool_origin,
    resolve_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext

from harness_replay.integrations.openai_agents import arguments, results
from harness_replay.integrations.openai_agents.progress import (
    OUTERMOST,
    Position,
    position,
    working_for,
)
from harness_replay.seam import Outcome, ToolClaim, parse_arguments, tool_call

_WRAPPED_FIELDS = {
    FunctionTool: "on_invoke_tool",
    CustomTool: "on_invoke_tool",
    ShellTool: "executor",
    LocalShellTool: "executor",
    ApplyPatchTool: "editor",
}

_failures: ContextVar[tuple[object, list[Exception]] | None] = ContextVar("failures", default=None)


def noticing_failures(formatter: Callable[[Any], Any] | None) -> Callable[[Any], Any]:
    """A run's `tool_error_formatter`, which alone sees what a tool with default settings raised."""

    def notice(problem: Any) -> Any:
        watched = _failures.get()
        if problem.kind == "tool_exception" and watched and watched[0] is problem.run_context:
            watched[1].append(problem.error)
        return None if formatter is None else formatter(problem)

    return notice


def intercept(tool: Tool) -> bool:
    """Whether the tool's calls go through the journal from now on."""
    field = next((f for kind, f in _WRAPPED_FIELDS.items() if isinstance(tool, kind)), None)
    if field is None or (target := getattr(tool, field)) is None:
        return False
    if issubclass(type(target), _Wrapper):
        if target.wrapped_tool is tool:
            return True
        target = target.wrapped_target  # The tool is a copy of one that was wrapped.
    wrapper = (
        _Editor if field == "editor" else _Function if isinstance(tool, FunctionTool) else _Raw
    )
    setattr(tool, field, wrapper(tool, target))
    return True


class Call:
    """One call of a tool by a thread of a journaled run."""

    def __init__(self, where: Position, key: str, name: str, call_id: str | None) -> None:
        self.where = where
        self.key = key
        self.name = name
        self.call_id = call_id
        self.known = tool_call(where.progress.turn, key)

    @classmethod
    def find(cls, name: str, call_id: str | None) -> "Call | None":
        """None for a call that no journaled run has asked for."""
        if (where := position.get()) is None:
            return None
        key = where.thread.keys.get(call_id or "") or where.progress.approved.get((name, call_id))
        return None if key is None else cls(where, key, name, call_id)

    async def begin(
        self, given: Any, *, repeatable: bool = False, delegates: bool = False
    ) -> ToolClaim | Outcome:
        progress = self.where.progress
        if begun := progress.unreported.pop(self.key, None) or progress.suspended.pop(
            self.key, None
        ):
            return begun
        claim = ToolClaim(
            progress.turn,
            self.key,
            self.name,
            given,
            tool_call_id=self.call_id,
            repeatable=repeatable or self.name in progress.repeatable,
            check_arguments=False,
            delegates=delegates,
        )
        if (earlier := await claim.begin()) is not None and earlier.state != "done":
            self.mark_as_error()
        return earlier or claim

    async def perform(
        self, claim: ToolClaim, body: Callable[[], Any], inner: Position | None = None
    ) -> Any:
        try:
            with claim.running(), working_for(inner):
                return await _awaited(body())
        except Exception as error:
            self.mark_as_error()
            await claim.fail(error)
            raise
        except BaseException:
            self.mark_as_error()
            claim.abandon()
            raise

    def mark_as_error(self) -> None:
        if self.where.prefix == OUTERMOST and self.call_id is not None:
            self.where.progress.recorder.errors.add(self.call_id)


async def _awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


class _Wrapper:
    """To the SDK it looks like what it wraps, whose class decides how approvals are checked."""

    def __init__(self, tool: Any, target: Any) -> None:
        self.wrapped_tool = tool
        self.wrapped_target = target

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        target = self.wrapped_target
        return type(self) if inspect.isroutine(target) else type(target)

    def __getattr__(self, name: str) -> Any:
        if name == "wrapped_target" or inspect.isroutine(self.wrapped_target):
            raise AttributeError(name)
        return getattr(self.wrapped_target, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _unwrapped, (self.wrapped_target,)


def _unwrapped(target: Any) -> Any:
    return target


class _Function(_Wrapper):
    async def __call__(self, context: ToolContext[Any], text: str) -> Any:
        tool = self.wrapped_tool
        call = Call.find(tool.name, getattr(context, "tool_call_id", None))
        if call is None:
            return await self.wrapped_target(context, text)
        text = arguments.as_approved(text, call.known)
        progress = call.where.progress
        inner = Position(progress, f"{call.key}/") if _runs_an_agent(tool) else None
        can_go_on = inner is not None and await progress.has_inner_run(inner.prefix)
        try:
            given = parse_arguments(text)
            claim = await call.begin(given, repeatable=can_go_on, delegates=inner is not None)
        except TimeoutError:  # In a re-run, the recorded call never ended.
            if tool.timeout_seconds is not None:
                await asyncio.Event().wait()  # The SDK's own timeout says what follows.
            raise
        if isinstance(claim, Outcome):
            if can_go_on:  # The SDK holds the agent's interruptions until it has got past them.
                with working_for(inner):
                    await self.wrapped_target(context, text)
            return await results.for_function(tool, context, claim)
        failures: list[Exception] = []
        result = await call.perform(claim, lambda: self._invoke(context, text, failures), inner)
        if failures:
            call.mark_as_error()
            await claim.fail(failures[0], told=str(result))
        elif inner is not None and result is None:
            progress.suspended[call.key] = claim  # It has stopped for an approval.
            await progress.note_inner_run(inner.prefix)
        elif tool.tool_output_guardrails and call.where.prefix == OUTERMOST:
            progress.unreported[call.key] = claim  # What they refuse must not be stored.
        else:
            await claim.finish(results.storable(tool, context, result))
        return result

    async def _invoke(self, context: ToolContext[Any], text: str, failures: list[Exception]) -> Any:
        """The SDK turns an exception into text. `failures` gets the exception itself."""
        tool = self.wrapped_tool
        explain = resolve_function_tool_failure_error_function(tool, context)
        if explain is None or explain is default_tool_error_function:
            _failures.set((context, failures))  # The SDK gives each call a task of its own.
            return await self.wrapped_target(context, text)

        def notice(failed_context: Any, error: Exception) -> Any:
            failures.append(error)
            return explain(failed_context, error)

        watched = copy.copy(tool)
        set_function_tool_failure_error_function(watched, notice)
        invoke = watched.on_invoke_tool
        return await (self.wrapped_target if invoke is self else invoke)(context, text)


def _runs_an_agent(tool: FunctionTool) -> bool:
    origin = get_function_tool_origin(tool)
    return origin is not None and origin.type == ToolOriginType.AGENT_AS_TOOL


class _Raw(_Wrapper):
    """A shell's executor, or a custom tool's function."""

    def __call__(self, request: Any, *text: str) -> Any:
        call_id = request.tool_call_id if text else request.data.call_id
        if (call := Call.find(self.wrapped_tool.name, call_id)) is None:
            return self.wrapped_target(request, *text)
        given = text[0] if text else results.plain(request.data.action)
        return _once(call, given, lambda: self.wrapped_target(request, *text), results.for_shell)


class _Editor(_Wrapper):
    def create_file(self, operation: Any) -> Any:
        return self._apply(self.wrapped_target.create_file, operation)

    def update_file(self, operation: Any) -> Any:
        return self._apply(self.wrapped_target.update_file, operation)

    def delete_file(self, operation: Any) -> Any:
        return self._apply(self.wrapped_target.delete_file, operation)

    def _apply(self, method: Callable[[Any], Any], operation: Any) -> Any:
        if (call := Call.find(self.wrapped_tool.name, operation.call_id)) is None:
            return method(operation)
        given = {"type": operation.type, "path": operation.path, "diff": operation.diff}
        # One call may hold several operations.
        if number := next(call.where.progress.operations[call.key]):
            call = Call(call.where, f"{call.key}-{number}", call.name, None)
        return _once(call, given, lambda: method(operation), results.for_editor)


async def _once(
    call: Call, given: Any, body: Callable[[], Any], restore: Callable[[Outcome], Any]
) -> Any:
    if isinstance(claim := await call.begin(given), Outcome):
        if claim.state == "failed":
            raise results.same_error(claim)  # The SDK gives the model its text.
        return restore(claim)
    result = await call.perform(claim, body)
    await claim.finish(results.plain(result))
    return result
