"""The hooks of `create_agent`: each model call is recorded, and each tool starts at most once."""

from collections.abc import Awaitable, Callable, Collection
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.messages import ToolMessage
from langchain_core.tools import ToolException
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command

import harness_replay as hr
from harness_replay import seam
from harness_replay.integrations.langgraph import requests, results
from harness_replay.integrations.langgraph.interrupts import current_gates
from harness_replay.integrations.langgraph.messages import result_message, with_remark
from harness_replay.integrations.langgraph.recorder import Recorder, current, inside_tool

_Result = ToolMessage | Command[Any]
_RunTool = Callable[[ToolCallRequest], Awaitable[_Result]]


class JournalMiddleware(AgentMiddleware[Any, Any, Any]):
    """Records an agent's model calls, and runs each of its tool calls at most once, under `run`.

    Put it last in `middleware`, where it sees what the model and the tools really get. The tools
    named in `repeatable` are run again if they were cut off or raised. `agents` names the tools
    that do nothing but run an agent with this middleware: they are repeatable, and a re-run enters
    them.
    """

    def __init__(self, *, repeatable: Collection[str] = (), agents: Collection[str] = ()) -> None:
        for names in (repeatable, agents):
            if isinstance(names, str):
                raise TypeError(f"give a collection of tools' names, as in {{{names!r}}}")
        super().__init__()
        self._agents = frozenset(agents)
        self._repeatable = self._agents.union(repeatable)

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        """Give the stored reply, or call the model and store its reply."""
        described = requests.of_agent(request)
        return await _recorder().call_model(described, lambda: handler(request), hidden=False)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: _RunTool) -> _Result:
        """Give what is known of the call, or run it. A `ToolNode` takes this too."""
        recorder, call = _recorder(), request.tool_call
        turn, call_id, state = recorder.turn, call["id"] or "", request.state
        messages = state.get("messages") if isinstance(state, dict) else None
        messages = messages or getattr(state, "messages", state if isinstance(state, list) else [])
        key = recorder.find_call(messages, call) or seam.call_key(
            call["name"], [inside_tool.get(), call_id, call["args"]]
        )
        if key not in turn.gates:
            return await self._once(recorder, key, request, handler)
        question = seam.Question(key, hr.ToolCallBlock(call_id, call["name"]))
        (answer,) = await seam.ask_all(turn, [question], wait=True) or []
        if reason := seam.refusal(answer):
            return result_message(call_id, reason, failed=True, name=call["name"])
        if answer.arguments is not None and answer.arguments != turn.gates[key].arguments:
            request = request.override(tool_call={**call, "args": answer.arguments})
        result = await self._once(recorder, key, request, handler)
        if answer.text and isinstance(result, ToolMessage):
            return with_remark(result, seam.remark(turn, key, result.text))
        return result

    async def _once(
        self, recorder: Recorder, key: str, request: ToolCallRequest, handler: _RunTool
    ) -> _Result:
        call, serde = request.tool_call, recorder.serde
        name, call_id = call["name"], call["id"] or ""
        earlier = seam.tool_call(recorder.turn, key)
        # A tool that stopped at an interrupt is still under way, and LangGraph enters it again.
        is_put_off = earlier is not None and earlier.state == "running"
        claim = seam.ToolClaim(
            recorder.turn,
            key,
            name,
            call["args"],
            tool_call_id=call_id
            if inside_tool.get() is None or key in recorder.turn.gates
            else None,
            repeatable=is_put_off or name in self._repeatable,
            delegates=name in self._agents,
        )
        if outcome := await claim.begin():
            stored: _Result = results.restored(serde, outcome, call_id, name)
            return stored
        inside = inside_tool.set(key)
        try:
            with claim.running():
                result = await _call(key, request, handler)
            if isinstance(result, ToolMessage) and result.status == "error":
                await claim.fail(ToolException(str(result.text)), told=str(result.text))
            else:
                await results.store(claim, serde, result, call_id, name)
            return result
        except GraphBubbleUp as signal:
            if isinstance(signal, ParentCommand):
                await results.store(claim, serde, signal.args[0], call_id, name)
            claim.abandon(put_off=True)
            raise
        except Exception as error:
            await claim.fail(error)
            raise
        finally:
            inside_tool.reset(inside)
            claim.abandon()


async def _call(key: str, request: ToolCallRequest, handler: _RunTool) -> _Result:
    gates = current_gates.get()
    await gates.enter(key)
    try:
        return await handler(request)
    except GraphInterrupt as stop:
        await gates.open_inside(key, stop.args[0])
        raise


def _recorder() -> Recorder:
    if (recorder := current.get()) is None:
        raise hr.TurnStateError(
            "an agent with JournalMiddleware needs a turn; call `await run(agent, turn)` "
            "from harness_replay.integrations.langgraph in place of `agent.ainvoke`"
        )
    return recorder
