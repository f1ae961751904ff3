"""A tool's result as it is stored, and as the SDK gets it back in place of another call."""

import asyncio
import json
from typing import Any

from agents import ApplyPatchResult, FunctionTool, ItemHelpers, ShellResult
from agents.tool import maybe_invoke_function_tool_failure_error_function
from agents.tool_context import ToolContext
from pydantic_core import to_jsonable_python

from harness_replay.integrations.openai_agents import items
from harness_replay.seam import Outcome


def plain(value: object) -> Any:
    return value if isinstance(value, str) else to_jsonable_python(value, fallback=str)


def storable(tool: FunctionTool, context: ToolContext[Any], result: Any) -> Any:
    """A value from which the SDK makes the same output for the model as it did from `result`."""
    if isinstance(result, str) or context.tool_call is None or tool.output_json_schema is not None:
        return plain(result)
    output = ItemHelpers.tool_call_output_item(context.tool_call, result)["output"]
    try:
        data = json.loads(json.dumps(plain(result), allow_nan=False))
    except ValueError:
        return output
    again = ItemHelpers.tool_call_output_item(context.tool_call, data)["output"]
    return data if again == output and data is not None else output


async def for_function(tool: FunctionTool, context: ToolContext[Any], outcome: Outcome) -> Any:
    if outcome.result is not None:
        return outcome.result
    if tool.output_json_schema is not None:
        # The SDK lets text past an output schema only for a call that it has seen go wrong.
        await maybe_invoke_function_tool_failure_error_function(
            function_tool=tool, context=context, error=asyncio.CancelledError()
        )
    return outcome.explanation


def for_shell(outcome: Outcome) -> Any:
    if isinstance(outcome.result, dict) and "output" in outcome.result:
        return ShellResult(**outcome.result)
    return items.told(outcome)


def for_editor(outcome: Outcome) -> Any:
    if outcome.has_result:
        return outcome.result
    status = "completed" if outcome.state == "done" else "failed"
    return ApplyPatchResult(status=status, output=outcome.explanation)  # type: ignore[arg-type]


def same_error(outcome: Outcome) -> Exception:
    """An exception with the class's name and the text of the one that a call raised."""
    name, _, text = (outcome.error or "").partition(": ")
    error: Exception = type(name or "Exception", (Exception,), {})(text)
    return error
