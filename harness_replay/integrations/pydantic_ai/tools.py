"""Running a Pydantic AI tool at most once, and answering a call from what the journal knows."""

from collections.abc import Awaitable, Callable
from typing import Any

from pydantic_ai import ApprovalRequired, CallDeferred, ToolFailed, ToolReturn
from pydantic_ai import messages as ai
from pydantic_core import PydanticSerializationError, to_jsonable_python

from harness_replay.errors import OutcomeUnknownError, ToolFailedError
from harness_replay.integrations.approvals import key_stem
from harness_replay.integrations.notes import UNKNOWN, Fate
from harness_replay.integrations.pydantic_ai import messages
from harness_replay.session.turn import Turn

# The one field of a stored outcome. Anything else is a result given to `Session.settle`.
_OUTCOME = "pydantic_ai.v1"


def stem_of(call: ai.ToolCallPart) -> str:
    return key_stem(call.tool_name, messages.arguments_of(call))


async def run_once(
    turn: Turn, key: str, call: ai.ToolCallPart, tool: Callable[[], Awaitable[Any]]
) -> Any:
    """The first run gives the tool's own object or exception; a repeat, the stored copy."""
    returned: list[Any] = []
    started = False

    async def stored_outcome() -> dict[str, Any]:
        nonlocal started
        started = True
        try:
            returned.append(await tool())
        except (ApprovalRequired, CallDeferred) as deferral:
            returned.append(deferral)
            kind = deferral.kind if isinstance(deferral, CallDeferred) else "approval"
            metadata = to_jsonable_python(deferral.metadata, fallback=str, bytes_mode="base64")
            return {_OUTCOME: {"deferred": kind, "metadata": metadata}}
        return {_OUTCOME: _stored(call, returned[0])}

    name = "private tool" if call.ui_visibility == "private" else call.tool_name
    try:
        outcome = await turn.once(
            key, stored_outcome, tool_name=name, tool_call_id=call.tool_call_id
        )
    except (OutcomeUnknownError, ToolFailedError) as error:
        if started:  # The tool's own error, from a journal that it uses itself.
            raise
        fate = UNKNOWN if isinstance(error, OutcomeUnknownError) else Fate("failed")
        raise ToolFailed(fate.told) from None
    result = returned[0] if returned else _restored(outcome)
    if isinstance(result, (ApprovalRequired, CallDeferred)):
        raise result
    return result


def stand_in(call: ai.ToolCallPart, fate: Fate) -> list[ai.ModelRequestPart]:
    """The result of a call whose turn ended without one."""
    part = ai.ToolReturnPart(
        call.tool_name, fate.told, call.tool_call_id, ui_visibility=call.ui_visibility
    )
    result = _restored(fate.result) if fate.status == "done" else None
    if isinstance(result, ToolReturn):
        part.content, part.metadata = result.return_value, result.metadata
        return [part, *([ai.UserPromptPart(result.content)] if result.content else [])]
    if result is not None:
        part.content = (Fate("held") if isinstance(result, ApprovalRequired) else UNKNOWN).told
    part.outcome = "failed" if fate.status == "failed" else "interrupted"
    return [part]


def after_the_end(call: ai.ToolCallPart, is_output: bool) -> ai.ToolReturnPart:
    """The result of a call that came with the final answer, and that no tool ran for."""
    part = ai.ToolReturnPart(
        call.tool_name,
        "Final result processed.",
        call.tool_call_id,
        ui_visibility=call.ui_visibility,
    )
    if not is_output:
        part.content, part.outcome = "Not run: the run had its final result.", "skipped"
    return part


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
    except PydanticSerializationError:  # The tool has run all the same; that must be recorded.
        return {}


def _restored(outcome: Any) -> ToolReturn[Any] | ApprovalRequired | CallDeferred:
    if not (isinstance(outcome, dict) and outcome.keys() == {_OUTCOME}):
        return ToolReturn(outcome)
    stored = outcome[_OUTCOME]
    if stored.get("deferred") == "approval":
        return ApprovalRequired(stored["metadata"])
    if "deferred" in stored:
        return CallDeferred(stored["metadata"], kind=stored["deferred"])
    if "request" not in stored:
        return ToolReturn(Fate("done").told)
    parts: Any = messages.load([stored["request"]])[0].parts
    return ToolReturn(
        parts[0].content,
        content=parts[1].content if len(parts) > 1 else None,
        metadata=parts[0].metadata,
        tools=stored["tools"],
    )
