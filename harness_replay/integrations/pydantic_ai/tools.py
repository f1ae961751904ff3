"""Running a Pydantic AI tool under a claim, and answering a call from what the journal knows."""

import json
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any, cast

from pydantic_ai import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed, ToolReturn
from pydantic_ai import messages as ai
from pydantic_ai.exceptions import SkipToolExecution, ToolFailedError, ToolRetryError
from pydantic_core import PydanticCustomError, ValidationError

from harness_replay import ToolCall
from harness_replay.integrations.pydantic_ai import messages
from harness_replay.seam import Outcome, ToolClaim, mend_text, parse_arguments

# A tool that asks for approval from inside is started twice: before the gate, and after it.
APPROVED = "-approved"
UNKNOWN = Outcome("unknown", ToolCall("", "", state="unknown").explanation)

# The one field of a stored result. Anything else is the tool's text, or was given to
# `Session.settle`.
_RESULT = "pydantic_ai.v1"
# Nothing reads the times in it, and a re-run compares it with what the tool gives then.
_NO_TIME = datetime(1970, 1, 1, tzinfo=UTC)


class ToolValidationError(Exception):
    """How a `ValidationError` in a tool is stored: the model is sent its details, not its text."""


# The errors that the model is told of, while the run goes on.
_FOR_THE_MODEL = (ModelRetry, ToolFailed, ToolValidationError)


async def run(claim: ToolClaim, call: ai.ToolCallPart, tool: Callable[[], Awaitable[Any]]) -> Any:
    """The first run gives the tool's own object or exception; a repeat, the stored copy."""
    try:
        earlier = await claim.begin()
    except _FOR_THE_MODEL as recorded:  # In a re-run.
        raise _as_raised(f"{type(recorded).__name__}: {recorded}") or recorded from None
    if earlier is not None:
        result = _restored(earlier.result) if earlier.has_result else _without_result(earlier)
        if isinstance(result, Exception):
            raise result
        return result
    try:
        try:
            with claim.running():
                result = await tool()
        except SkipToolExecution as skip:  # A hook has answered in the tool's place.
            await _finish(claim, call, skip.result)
            raise
        except (ApprovalRequired, CallDeferred) as deferral:
            kind = deferral.kind if isinstance(deferral, CallDeferred) else "approval"
            metadata = messages.jsonable(deferral.metadata)
            deferred = {_RESULT: {"deferred": kind, "metadata": metadata}}
            await claim.finish(deferred, shown=f"Deferred ({kind}).")
            raise
        except Exception as error:
            await claim.fail(_as_stored(error))
            raise
        await _finish(claim, call, result)
        return result
    finally:
        claim.abandon()


def _without_result(outcome: Outcome) -> Exception | ToolReturn[Any]:
    if outcome.state == "done":
        return ToolReturn(outcome.explanation)
    return _as_raised(outcome.error or "") or ToolFailed(outcome.explanation)


def _as_stored(error: Exception) -> Exception:
    """An error for the model, as one that can be raised again from its class and its text."""
    is_wrapper = isinstance(error, (ToolRetryError, ToolFailedError))
    if is_wrapper and isinstance(error.__cause__, Exception):
        error = error.__cause__
    if isinstance(error, ValidationError):
        details = error.errors(include_url=False, include_context=False)
        return ToolValidationError(json.dumps(messages.jsonable(details)))
    return next((kind(str(error)) for kind in _FOR_THE_MODEL if isinstance(error, kind)), error)


def _as_raised(description: str) -> Exception | None:
    name, _, text = description.partition(": ")
    if name == ToolValidationError.__name__:
        details = parse_arguments(text)
        if not isinstance(details, list):  # It was too long, and has been cut.
            return ModelRetry(text)
        errors: list[Any] = [
            d | {"type": PydanticCustomError(d["type"], d["msg"]), "loc": tuple(d["loc"])}
            for d in details
        ]
        return ValidationError.from_exception_data("tool", errors)
    return next((kind(text) for kind in _FOR_THE_MODEL if kind.__name__ == name), None)


def stand_in(call: ai.ToolCallPart, outcome: Outcome) -> list[ai.ModelRequestPart]:
    """The result of a call that has none in the history."""
    part = _result_of(call, outcome.explanation)
    parts: list[ai.ModelRequestPart] = [part]
    result = _restored(outcome.result) if outcome.has_result else None
    if isinstance(result, ToolReturn):
        part.content, part.metadata = result.return_value, result.metadata
        parts += [ai.UserPromptPart(result.content)] if result.content else []
    elif result is not None:
        waits = isinstance(result, ApprovalRequired)
        part.content = ToolCall("", "").explanation if waits else UNKNOWN.explanation
        part.outcome = "interrupted"
    elif outcome.state != "done":
        part.outcome = "failed" if outcome.state == "failed" else "interrupted"
    add_remark(part, outcome.remark)
    return parts


def after_the_end(call: ai.ToolCallPart, is_output: bool) -> ai.ToolReturnPart:
    """The result of a call that came with the final answer, and that no tool ran for."""
    part = _result_of(call, "Final result processed.")
    if not is_output:
        part.content, part.outcome = "Not run: the run had its final result.", "skipped"
    return part


def add_remark(part: ai.ToolReturnPart, remark: str | None) -> None:
    if remark is None:
        return
    if isinstance(part.content, str):
        part.content = f"{part.content}\n\n{remark}"
    elif isinstance(part.content, list) and part.files:  # Files count only at the top of a list.
        part.content = [*part.content, remark]
    else:
        part.content = [part.content, remark]


def _result_of(call: ai.ToolCallPart, text: str) -> ai.ToolReturnPart:
    return ai.ToolReturnPart(
        call.tool_name, text, call.tool_call_id, ui_visibility=call.ui_visibility
    )


async def _finish(claim: ToolClaim, call: ai.ToolCallPart, result: Any) -> None:
    if type(result) is str:
        await claim.finish(mend_text(result))
        return
    whole = result if isinstance(result, ToolReturn) else ToolReturn(result)
    returned = ai.ToolReturnPart(
        call.tool_name,
        whole.return_value,
        call.tool_call_id,
        metadata=whole.metadata,
        timestamp=_NO_TIME,
    )
    parts: list[ai.ModelRequestPart] = [returned]
    if whole.content:
        parts.append(ai.UserPromptPart(whole.content, timestamp=_NO_TIME))
    try:
        request = messages.dump(ai.ModelRequest(parts))
        stored = {"request": request, "tools": whole.tools}
        # From the stored copy, in which every value has a JSON form.
        shown = cast(ai.ToolReturnPart, messages.load([request])[0].parts[0]).model_response_str()
    except (ValueError, RecursionError):  # The tool has run all the same; that must be recorded.
        stored, shown = {}, ToolCall("", "", state="done").explanation
    await claim.finish({_RESULT: stored}, shown=shown)


def _restored(result: Any) -> ToolReturn[Any] | ApprovalRequired | CallDeferred:
    if not (isinstance(result, dict) and result.keys() == {_RESULT}):
        return ToolReturn(result)
    stored = result[_RESULT]
    if stored.get("deferred") == "approval":
        return ApprovalRequired(stored["metadata"])
    if "deferred" in stored:
        return CallDeferred(stored["metadata"], kind=stored["deferred"])
    if "request" not in stored:
        return ToolReturn(ToolCall("", "", state="done").explanation)
    parts: Any = messages.load([stored["request"]])[0].parts
    return ToolReturn(
        parts[0].content,
        content=parts[1].content if len(parts) > 1 else None,
        metadata=parts[0].metadata,
        tools=stored["tools"],
    )
