"""`Runner.run` as a turn, with interruptions as gates."""

import asyncio
import contextlib
import dataclasses
import inspect
import json
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any

from agents import (
    Agent,
    Handoff,
    ItemHelpers,
    RunConfig,
    RunHooks,
    Runner,
    RunResult,
    RunResultStreaming,
    StreamEvent,
    TResponseInputItem,
)
from agents.testing import ScriptedModel
from openai.types.responses import ResponseOutputMessage

from harness_replay._ids import new_id
from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.events.messages import Message
from harness_replay.integrations import approvals
from harness_replay.integrations.openai_agents import items, pauses
from harness_replay.integrations.openai_agents.history import History, ItemsNote, one_by_one
from harness_replay.integrations.openai_agents.items import Item
from harness_replay.integrations.openai_agents.recorder import Recorder
from harness_replay.integrations.openai_agents.session import JournalSession
from harness_replay.session import keys
from harness_replay.session.session import Session
from harness_replay.session.turn import Turn, run_of

Input = str | list[TResponseInputItem]
Result = RunResult | RunResultStreaming
OnEvent = Callable[[StreamEvent], Awaitable[object]]


async def run(
    agent: Agent[Any],
    input: Input | None = None,
    *,
    session: Session | JournalSession | Turn,
    wait: bool = False,
    stream: bool = True,
    abandon: bool = False,
    deadline: timedelta | None = None,
    on_event: OnEvent | None = None,
    hooks: RunHooks[Any] | None = None,
    **options: Any,
) -> Result:
    """Run an agent as a turn. `options` go to the SDK's `Runner`.

    With a session, input starts a new turn, and no input resumes the paused one. With a turn
    that is open already, the run takes place inside it. If cancelled, a turn that has opened a
    gate is paused and any other is ended; a tool that was running has an unknown outcome.
    """
    if not isinstance(input, (str, list, type(None))):
        raise TypeError(
            f"input is text, a list of items or None, not {type(input).__name__}; "
            "to resume, answer the gates and call run() with no input"
        )
    if on_event is not None and not stream:
        raise ValueError("on_event needs stream=True")
    approvals.check_deadline(deadline)
    _check_options(options)
    settings = None
    if isinstance(session, JournalSession):
        settings, session = session.session_settings, session._session
    if isinstance(session, Turn):
        run_of(session).check_running()
    elif not isinstance(session, Session):
        raise TypeError(
            f"run() takes an open session or turn, not {type(session).__name__}; "
            "get one with `async with harness.session(id) as session`"
        )
    loop_id = session.loop_id if isinstance(session, Turn) else ev.MAIN_LOOP
    stored = History(
        run_of(session).control if isinstance(session, Turn) else session._control, loop_id
    )
    await stored.catch_up()
    async with contextlib.AsyncExitStack() as stack:
        if isinstance(session, Turn):
            turn, input = session, await _join(session, stored, input)
        elif input is None:
            if approvals.paused_turn_id(session) in stored.pauses:
                # Once the turn is resumed, an agent that does not fit its state would fail it.
                await pauses.last_state(stored, agent, options.get("context"))
            turn = await stack.enter_async_context(approvals.resumed(session))
            input = await _join(turn, stored, None)
        else:
            turn = await stack.enter_async_context(_new_turn(session, stored, input, abandon))
        await stored.catch_up()
        recorder = Recorder(turn, stored, settings, hooks, stream=stream)
        stack.push_async_callback(recorder.give_up_claims)
        return await _Run(agent, recorder, wait, stream, deadline, on_event, options).go(input)


def _check_options(options: dict[str, Any]) -> None:
    """The SDK would refuse these only once an approved call's start had been stored."""
    if unknown := options.keys() - inspect.signature(Runner.run).parameters.keys():
        raise TypeError(f"neither run() nor the SDK's Runner has an option {min(unknown)!r}")
    for name in ("conversation_id", "previous_response_id", "auto_previous_response_id"):
        if options.get(name) not in (None, False):
            raise ValueError(
                f"{name} keeps history at the provider, and the journal supplies it; leave it out"
            )


def _loose_ends(stored: History, turn_id: str) -> list[Event]:
    """What earlier turns left: calls with no output, and prompts that reached no history."""
    left = [output for output, _ in stored.stand_ins(turn_id)]
    events: list[Event] = [ItemsNote(items=[*map(items.dump, left)]).event()] if left else []
    for earlier, message in stored.unsent.items():
        if earlier is not None and earlier != turn_id:
            text = items.dump(items.as_item(message))
            events.append(ItemsNote(items=[text], shown_by=keys.turn_started(earlier)).event())
    return events


def _prompt_note(prompt: Item, turn_id: str) -> Event:
    return ItemsNote(items=[items.dump(prompt)], shown_by=keys.turn_started(turn_id)).event()


def _new_turn(session: Session, stored: History, input: Input, abandon: bool) -> Turn:
    turn_id, listed = new_id(), ItemHelpers.input_to_new_input_list(input)
    events = _loose_ends(stored, turn_id)
    message: Message | None = None
    # The turn's message is its first shown one, if that is the user's.
    for place, item in enumerate(listed):
        if shown := items.shown([json.loads(items.dump(item))]):
            if shown[0].role == "user":
                events += [*one_by_one(listed[:place]), _prompt_note(item, turn_id)]
                message, listed = shown[0], listed[place + 1 :]
            break
    events += one_by_one(listed)
    return session.turn(message, turn_id=turn_id, abandon=abandon, events=events)


async def _join(turn: Turn, stored: History, input: Input | None) -> Input | None:
    """Store the input in a turn that has begun. None if the turn has a run to go on with."""
    approvals.check_one_run(turn, input)
    if turn.id in stored.agents:
        return None
    if input is None:
        input = [] if turn.message is None else [items.as_item(turn.message)]
    listed = ItemHelpers.input_to_new_input_list(input)
    events = _loose_ends(stored, turn.id)
    if turn.message is not None and listed:
        events.append(ItemsNote(items=[*map(items.dump, listed[:-1])]).event())
        events.append(_prompt_note(listed[-1], turn.id))
    else:
        events += one_by_one(listed)
    if events:
        await turn.publish(*events)
    return input


@dataclasses.dataclass
class _Run:
    agent: Agent[Any]
    recorder: Recorder
    wait: bool
    stream: bool
    deadline: timedelta | None
    on_event: OnEvent | None
    options: dict[str, Any]

    async def go(self, input: Input | None) -> Result:
        recorder, stored = self.recorder, self.recorder.stored
        result: Result | None = None
        if input is not None:
            recorder.expect_input(len(ItemHelpers.input_to_new_input_list(input)))
            result = await self._run(self.agent, input)
        elif recorder.turn.id not in stored.pauses:
            result = await self._go_on_from_items()
        while result is None or result.interruptions:
            if result is not None:
                await pauses.store(recorder, result.to_state())
            state = await pauses.load(recorder, self.agent, self.options.get("context"))
            if not await pauses.decide(recorder, state, wait=self.wait, deadline=self.deadline):
                # With no answer in the state, the SDK only gives its interruptions again.
                return result or await self._run(self.agent, state)
            result = await self._run(self.agent, state)
        return result

    async def _go_on_from_items(self) -> Result:
        """The run got past its last stored state before it was cut off."""
        recorder, stored = self.recorder, self.recorder.stored
        if left := stored.stand_ins(recorder.turn.id):
            recorder.errors |= {items.call_id_of(o) for o, fate in left if fate.status != "done"}
            await recorder.store([output for output, _ in left])
        agent = _named(self.agent, stored.agents[recorder.turn.id])
        last: Item = json.loads(stored.entries[-1].text) if stored.entries else None
        if items.kind_of(last) == "message" and last.get("role") == "assistant" and "id" in last:
            # The final answer was stored; only the end was not. The SDK parses it once more.
            model = ScriptedModel([[ResponseOutputMessage.model_validate(last)]])
            again = agent.clone(model=model, input_guardrails=[], output_guardrails=[])
            config = RunConfig(tracing_disabled=True)
            return await Runner.run(
                again, "", context=self.options.get("context"), run_config=config
            )
        return await self._run(agent, [])

    async def _run(self, agent: Agent[Any], input: Input | pauses.State) -> Result:
        recorder = self.recorder
        options: dict[str, Any] = {**self.options, "session": recorder, "hooks": recorder}
        if not isinstance(input, (str, list)):
            options.pop("context", None)  # The state has it, with the approvals.
        result: Result
        if self.stream:
            result = Runner.run_streamed(agent, input, **options)
            await self._follow(result)
        else:
            result = await Runner.run(agent, input, **options)
        await recorder.end_approved()
        return result

    async def _follow(self, result: RunResultStreaming) -> None:
        events: Any = result.stream_events()
        try:
            async for event in events:
                self.recorder.on_stream_event(event)
                if self.on_event is not None:
                    await self.on_event(event)
        except BaseException:
            result.cancel()
            if result.run_loop_task is not None:
                await asyncio.wait((result.run_loop_task,))
            with contextlib.suppress(Exception):
                await events.aclose()
            raise


def _named(start: Agent[Any], name: str | None) -> Agent[Any]:
    """The agent that a handoff had reached. One that only a callback can name is not found."""
    agents = [start]
    for agent in agents:
        if agent.name == name:
            return agent
        for handoff in agent.handoffs:
            if isinstance(handoff, Handoff):
                target = handoff._agent_ref and handoff._agent_ref()
            else:
                target = handoff
            if isinstance(target, Agent) and not any(target is known for known in agents):
                agents.append(target)
    return start
