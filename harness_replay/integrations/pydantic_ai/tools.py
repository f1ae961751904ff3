"""Running a Pydantic AI tool under a claim, and answering a call from what the journal knows."""

from collections.abc import Awaitable, Callable
from typing import Any

from pydantic_ai import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed, ToolReturn
from pydantic_ai import messages as ai

from harness_replay import ToolCall
from harness_replay.integrations.pydantic_ai import messages
from harness_replay.seam import Outcome, ToolClaim

# A tool that asks for approval from inside is started twice: before the gate, and after it.
APPROVED = "-approved"
UNKNOWN = Outcome("unknown", ToolCall("", "", state="unknown").explanation)

# The one field of a stored result. Anything else was given to `Session.settle`.
_RESULT = "pydantic_ai.v1"
# What a tool raises to speak to the model.
_FOR_THE_MODEL = (ModelRetry, ToolFailed)


async def run(claim: ToolClaim, call: ai.ToolCallPart, tool: Callable[[], Awaitable[Any]]) -> Any:
    """The first run gives the tool's own object or exception; a repeat, the stored copy."""
    if (earlier := await claim.begin()) is not None:
        result = _restored(earlier.result) if earlier.has_result else _without_result(earlier)
        if isinstance(result, Exception):
            raise result
        return result
    try:
        try:
            with claim.running():
                result = await tool()
        except (ApprovalRequired, CallDeferred) as deferral:
            kind = deferral.kind if isinstance(deferral, CallDeferred) else "approval"
            metadata = messages.jsonable(deferral.metadata)
            await claim.finish({_RESULT: {"deferred": kind, "metadata": metadata}})
            raise
        except Exception as error:
            kinds = (kind(str(error)) for kind in _FOR_THE_MODEL if isinstance(error, kind))
            await claim.fail(next(kinds, error))
            raise
        await claim.finish({_RESULT: _stored(call, result)})
        return result
    finally:
        claim.abandon()


def _without_result(outcome: Outcome) -> Exception | ToolReturn[Any]:
    return _raised_in(outcome) or (
        ToolReturn(outcome.explanation)
        if outcome.state == "done"
        else ToolFailed(outcome.explanation)
    )


def _raised_in(outcome: Outcome) -> Exception | None:
    name, _, text = (outcome.error or "").partition(": ")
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


def _stored(call: ai.ToolCallPart, result: Any) -> dict[str, Any]:
    whole = result if isinstance(result, ToolReturn) else ToolReturn(result)
    parts: list[ai.ModelRequestPart] = [
        ai.ToolReturnPart(
            call.tool_name, whole.return_value, call.tool_call_id, metadata=whole.metadata
        )
    ]
    if whole.content:
        parts.append(ai.UserPromptPart(whole.content))
    try:
        return {"request": messages.dump(ai.ModelRequest(parts)), "tools": whole.tools}
    except (ValueError, RecursionError):  # The tool has run all the same; that must be recorded.
        return {}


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
