"""The SDK's hooks for a journaled run. The caller's own follow them."""

import json
from typing import Any

from agents import Agent, ComputerTool, FunctionTool, ItemHelpers, RunHooks, Tool
from agents.tool_context import ToolContext

from harness_replay import TurnStateError
from harness_replay.integrations.openai_agents import items, results
from harness_replay.integrations.openai_agents.progress import Progress
from harness_replay.integrations.openai_agents.tools import Call, intercept
from harness_replay.seam import Outcome, tool_call


class Hooks(RunHooks[Any]):
    def __init__(self, progress: Progress, own: RunHooks[Any] | None) -> None:
        self._progress = progress
        self._own = own or RunHooks()
        self._computer_call: str | None = None

    async def on_tool_start(self, context: Any, agent: Agent[Any], tool: Tool) -> None:
        intercept(tool)  # After a pause, an MCP server's tools are new objects.
        if isinstance(tool, ComputerTool):
            await self._start_computer_call(tool)
        await self._own.on_tool_start(context, agent, tool)

    async def on_tool_end(self, context: Any, agent: Agent[Any], tool: Tool, result: Any) -> None:
        progress = self._progress
        if isinstance(tool, ComputerTool):
            if claim := progress.unreported.pop(self._computer_call or "", None):
                await claim.finish(None)
        elif isinstance(tool, FunctionTool) and isinstance(context, ToolContext):
            call = Call.find(tool.name, context.tool_call_id)
            if call is not None and (claim := progress.unreported.pop(call.key, None)):
                await claim.finish(results.storable(tool, context, result))
            if context.tool_call is not None:
                progress.outputs.append(
                    ItemHelpers.tool_call_output_item(context.tool_call, result)
                )
        await self._own.on_tool_end(context, agent, tool, result)

    async def on_handoff(self, context: Any, from_agent: Agent[Any], to_agent: Agent[Any]) -> None:
        progress = self._progress
        answered = {items.call_id_of(output) for output in progress.outputs}
        for call in progress.calls:
            call_id = items.call_id_of(call)
            if items.kind_of(call) == "function_call" and call_id not in answered:
                found = Call.find(items.name_of(call), call_id)
                if found is not None and found.known is None:
                    message = json.dumps({"assistant": to_agent.name})
                    output = {"type": "function_call_output", "call_id": call_id, "output": message}
                    progress.outputs.append(output)
                    break  # The SDK follows the first handoff of a response.
        await self._own.on_handoff(context, from_agent, to_agent)

    async def on_llm_start(self, *given: Any) -> None:
        await self._own.on_llm_start(*given)

    async def on_llm_end(self, *given: Any) -> None:
        await self._own.on_llm_end(*given)

    async def on_agent_start(self, *given: Any) -> None:
        await self._own.on_agent_start(*given)

    async def on_agent_end(self, *given: Any) -> None:
        await self._own.on_agent_end(*given)

    async def _start_computer_call(self, tool: ComputerTool[Any]) -> None:
        """The SDK makes a response's computer calls in order, and does not say which this is."""
        progress = self._progress
        for item in progress.calls:
            call = Call.find(tool.name, items.call_id_of(item))
            if items.kind_of(item) != "computer_call" or call is None:
                continue
            if tool_call(progress.turn, call.key) is None:
                if isinstance(claim := await call.begin(items.arguments_of(item)), Outcome):
                    raise TurnStateError(
                        "a ComputerTool's screenshots are not recorded, so it cannot be re-run",
                        session_id=progress.turn.session_id,
                    )
                progress.unreported[call.key], self._computer_call = claim, call.key
                return
