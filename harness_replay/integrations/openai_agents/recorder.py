"""The session and the hooks of one run inside one turn.

The SDK hands a response to its session only after the response's tools have run. A crash in a
tool would leave no trace of the call, so such a response is stored ahead, and left out when the
SDK hands it over.
"""

import asyncio
import json
from typing import Any

from agents import (
    Agent,
    FunctionTool,
    ItemHelpers,
    ModelResponse,
    RawResponsesStreamEvent,
    RunContextWrapper,
    RunHooks,
    SessionSettings,
    StreamEvent,
    Tool,
    ToolOriginType,
    TResponseInputItem,
    default_tool_error_function,
)
from agents.tool import default_tool_timeout_error_message, get_function_tool_origin
from agents.tool_context import ToolContext

from harness_replay._ids import new_id
from harness_replay.errors import TurnStateError
from harness_replay.events import types as ev
from harness_replay.integrations.notes import UNKNOWN, Fate
from harness_replay.integrations.openai_agents import items
from harness_replay.integrations.openai_agents.claims import Claim
from harness_replay.integrations.openai_agents.history import History, ItemsNote, RemovedNote
from harness_replay.integrations.openai_agents.items import Item
from harness_replay.integrations.openai_agents.session import latest
from harness_replay.journal.encoding import mend_text
from harness_replay.session import keys
from harness_replay.session.turn import Turn, run_of

_CHANNELS: dict[str, ev.Channel] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_summary_text.delta": "thinking",
    "response.reasoning_text.delta": "thinking",
}


class Recorder(RunHooks[Any]):
    def __init__(
        self,
        turn: Turn,
        stored: History,
        settings: SessionSettings | None,
        hooks: RunHooks[Any] | None,
        *,
        stream: bool,
    ) -> None:
        self.turn = turn
        self.stored = stored
        self.session_id = turn.session_id
        self.session_settings = settings
        # The places of the items that are stored, and that the SDK has yet to hand over.
        self.ahead: list[int] = []
        # The ids of the calls whose next output is no result.
        self.errors: set[str] = set()
        self._input_is_next = False
        self._hooks = hooks or RunHooks()
        self._agent = stored.agents.get(turn.id)
        self._approved: dict[tuple[str, str | None], Claim] = {}
        self._claims: list[Claim] = []
        self._running: dict[int, Claim] = {}
        self._stream = stream
        self._tokens_sent = asyncio.Event()
        self._tokens_sent.set()

    def expect_input(self, count: int) -> None:
        """The last items stored are the run's input, which the SDK will hand over first."""
        end = len(self.stored.entries)
        self.ahead, self._input_is_next = list(range(end - count, end)), count > 0

    async def store(self, new: list[Item]) -> None:
        """Store items and the step that shows them, in one batch."""
        note = ItemsNote(items=[items.dump(item) for item in new], agent=self._agent)
        if messages := items.shown(map(json.loads, note.items), self.errors):
            key = new_id()
            note.shown_by = keys.step(run_of(self.turn).place.keys_of, key)
            await self.turn.step(messages, key=key, events=[note.event()])
        else:
            await self.turn.publish(note.event())
        self.errors -= {items.call_id_of(item) for item in new if items.is_output(item)}
        await self.stored.catch_up()

    async def claim_approved(self, key: str, name: str, call_id: str | None) -> Fate | None:
        """Store the start of an approved call, of any kind of tool, before the SDK learns of it."""
        claim = self._claim(key, name, call_id)
        earlier = await claim.earlier()
        if earlier is None:
            self._approved[name, call_id] = claim
        return earlier

    async def end_approved(self) -> None:
        """The run has got past them. Hosted tools and those of inner agents report nothing."""
        approved, self._approved = self._approved, {}
        for claim in approved.values():
            await claim.end(Fate("done"))

    async def give_up_claims(self) -> None:
        claims, self._claims = self._claims, []
        await asyncio.gather(*(claim.end(UNKNOWN) for claim in claims))

    def on_stream_event(self, event: StreamEvent) -> None:
        if isinstance(event, RawResponsesStreamEvent):
            data: Any = event.data
            if data.type in _CHANNELS:
                self.turn.delta(data.delta, channel=_CHANNELS[data.type])
            elif data.type == "response.completed":
                self._tokens_sent.set()

    def _claim(self, key: str, name: str, call_id: str | None) -> Claim:
        self._claims.append(Claim(self.turn, key, name, call_id))
        return self._claims[-1]

    # The SDK's `Session` protocol.

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        entries, ahead = enumerate(self.stored.entries), set(self.ahead)
        return latest([entry for place, entry in entries if place not in ahead], limit)

    async def add_items(self, new: list[TResponseInputItem]) -> None:
        if self._input_is_next and new:
            await self._take_input(new)
            return
        entries, fresh = self.stored.entries, []
        waiting: dict[str, list[int]] = {}
        for place in self.ahead:
            waiting.setdefault(items.identity(json.loads(entries[place].text)), []).append(place)
        for item in new:
            if places := waiting.get(items.identity(item)):
                places.pop(0)
            else:
                fresh.append(item)
        self.ahead = sorted(place for places in waiting.values() for place in places)
        for output in filter(items.is_output, fresh):
            await self._end_by_output(output)
        if fresh:
            await self.store(fresh)

    async def pop_item(self) -> TResponseInputItem | None:
        raise self._no_removal()

    async def clear_session(self) -> None:
        raise self._no_removal()

    def _no_removal(self) -> TurnStateError:
        return TurnStateError(
            "items cannot be removed during a run; use JournalSession once it has ended",
            session_id=self.session_id,
        )

    async def _take_input(self, new: list[Item]) -> None:
        """A `session_input_callback` may have rewritten it, for the model and not for readers."""
        given = self.stored.entries[self.ahead[0] :]
        self.ahead, self._input_is_next = [], False
        if new != latest(given, None):
            note = ItemsNote(items=[*map(items.dump, new)], shown_by=given[-1].shown_by)
            await self.turn.publish(RemovedNote(count=len(given)).event(), note.event())
            await self.stored.catch_up()

    async def _end_by_output(self, output: Item) -> None:
        call_id = items.call_id_of(output)
        for name in [name for name, approved_id in self._approved if approved_id == call_id]:
            failed = output.get("status") == "failed"
            await self._approved.pop((name, call_id)).end(Fate("failed" if failed else "done"))

    # The SDK's hooks. The caller's own follow ours.

    async def on_llm_start(
        self,
        context: RunContextWrapper[Any],
        agent: Agent[Any],
        system_prompt: str | None,
        input_items: list[TResponseInputItem],
    ) -> None:
        self._agent = agent.name
        if self._stream:
            self._tokens_sent.clear()
        await self._hooks.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(
        self, context: RunContextWrapper[Any], agent: Agent[Any], response: ModelResponse
    ) -> None:
        self._input_is_next = False
        await self._tokens_sent.wait()  # They come through a queue, and belong before the step.
        await self.end_approved()
        output = response.to_input_items()
        # A final answer waits for the SDK, whose output guardrails may yet refuse it.
        if any(items.is_call(item) and "call_id" in item for item in output):
            await self.store(output)
            end = len(self.stored.entries)
            self.ahead += range(end - len(output), end)
        await self._hooks.on_llm_end(context, agent, response)

    async def on_tool_start(
        self, context: RunContextWrapper[Any], agent: Agent[Any], tool: Tool
    ) -> None:
        if isinstance(context, ToolContext) and not _is_agent(tool):
            claim = self._approved.pop((tool.name, context.tool_call_id), None)
            if claim is None:
                claim = self._claim(new_id(), tool.name, context.tool_call_id)
                await claim.earlier()
            self._running[id(context)] = claim
        await self._hooks.on_tool_start(context, agent, tool)

    async def on_tool_end(
        self, context: RunContextWrapper[Any], agent: Agent[Any], tool: Tool, result: object
    ) -> None:
        if isinstance(context, ToolContext) and (claim := self._running.pop(id(context), None)):
            fate = _fate_of(context, tool, result)
            if fate.status != "done":
                self.errors.add(context.tool_call_id)
            await claim.end(fate)
        await self._hooks.on_tool_end(context, agent, tool, result)

    async def on_agent_start(self, context: Any, agent: Agent[Any]) -> None:
        self._agent = agent.name
        await self._hooks.on_agent_start(context, agent)

    async def on_agent_end(self, context: Any, agent: Agent[Any], output: Any) -> None:
        await self._hooks.on_agent_end(context, agent, output)

    async def on_handoff(
        self, context: RunContextWrapper[Any], from_agent: Agent[Any], to_agent: Agent[Any]
    ) -> None:
        self._agent = to_agent.name
        await self._hooks.on_handoff(context, from_agent, to_agent)


def _is_agent(tool: Tool) -> bool:
    """An agent used as a tool can pause halfway, which no outcome describes."""
    origin = get_function_tool_origin(tool) if isinstance(tool, FunctionTool) else None
    return origin is not None and origin.type == ToolOriginType.AGENT_AS_TOOL


def _fate_of(context: ToolContext[Any], tool: Tool, result: object) -> Fate:
    """The SDK reports a failure or a timeout only as its own text in place of a result."""
    if not isinstance(result, str):
        if context.tool_call is None:
            return Fate("done")
        return Fate("done", ItemHelpers.tool_call_output_item(context.tool_call, result)["output"])
    if result == default_tool_error_function(context, Exception()):
        return Fate("failed")
    if isinstance(tool, FunctionTool) and tool.timeout_seconds is not None:
        timed_out = default_tool_timeout_error_message(
            tool_name=tool.name, timeout_seconds=tool.timeout_seconds
        )
        if result == timed_out:
            return UNKNOWN
    return Fate("done", mend_text(result))
