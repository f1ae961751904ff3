"""`Runner.run` as a turn, with interruptions as gates."""

import asyncio
import contextlib
import dataclasses
import inspect
import json
import uuid
from collections.abc import Awaitable, Callable, Iterable
from datetime import timedelta
from typing import Any

import agents
from agents import (
    Agent,
    ItemHelpers,
    OpenAIResponsesCompactionSession,
    RunConfig,
    RunHooks,
    Runner,
    RunResult,
    RunResultStreaming,
    SessionSettings,
    StreamEvent,
    TResponseInputItem,
)

from harness_replay import Event, InvalidEventError, Message, Session, Turn
from harness_replay.integrations.openai_agents import history, items, pauses, resuming
from harness_replay.integrations.openai_agents.hooks import Hooks
from harness_replay.integrations.openai_agents.items import Item
from harness_replay.integrations.openai_agents.models import Models
from harness_replay.integrations.openai_agents.notes import ItemsNote, Thread
from harness_replay.integrations.openai_agents.progress import (
    OUTERMOST,
    Position,
    Progress,
    working_for,
)
from harness_replay.integrations.openai_agents.recorder import Recorder
from harness_replay.integrations.openai_agents.resuming import Earlier
from harness_replay.integrations.openai_agents.session import JournalSession, serving
from harness_replay.integrations.openai_agents.shown import shown
from harness_replay.seam import Conversation, GateFunction, check_deadline, check_one_run, start_id

Input = str | list[TResponseInputItem]
Result = RunResult | RunResultStreaming
OnEvent = Callable[[StreamEvent], Awaitable[object]]

_TRIPWIRES = (
    agents.InputGuardrailTripwireTriggered,
    agents.OutputGuardrailTripwireTriggered,
    agents.ToolInputGuardrailTripwireTriggered,
    agents.ToolOutputGuardrailTripwireTriggered,
)


async def run(
    agent: Agent[Any],
    input: Input | None = None,
    *,
    session: Session | JournalSession | OpenAIResponsesCompactionSession | Turn,
    wait: bool = False,
    stream: bool = True,
    abandon: bool = False,
    deadline: timedelta | None = None,
    on_event: OnEvent | None = None,
    hooks: RunHooks[Any] | None = None,
    repeatable: Iterable[str] = (),
    gate: GateFunction | None = None,
    **options: Any,
) -> Result:
    """Run an agent as a turn. `options` go to the SDK's `Runner`.

    With a session, input starts a new turn, and no input resumes the paused one. With a turn
    that is open already, the run takes place inside it. A resumed or retried turn uses its stored
    replies and results again. A tool runs at most once unless `repeatable` names it. `gate` gives
    the title, actions and editable arguments of a call's approval.

    If cancelled, a turn that can be resumed is paused and any other is ended; a tool that was
    running has an unknown outcome.
    """
    _check_arguments(input, options, repeatable)
    if on_event is not None and not stream:
        raise ValueError("on_event needs stream=True")
    check_deadline(deadline)
    own_items, sdk_session = _sessions(session)
    place, config = own_items.journal, options.pop("run_config", None)
    owns_provider = config is None or (isinstance(config, dict) and "model_provider" not in config)
    config = config if isinstance(config, RunConfig) else RunConfig(**(config or {}))
    limit = (own_items.session_settings or SessionSettings()).resolve(config.session_settings).limit
    window = None if limit is None or limit < 0 else limit + 1
    async with contextlib.AsyncExitStack() as stack:
        if owns_provider:
            stack.push_async_callback(config.model_provider.aclose)
        if isinstance(place, Turn):
            turn = place
        elif input is None:
            turn_id = await _turn_to_resume(Conversation(place), agent, options, window)
            turn = await stack.enter_async_context(place.resume(turn_id))
        else:
            turn = await stack.enter_async_context(_new_turn(place, input, abandon))
        check_one_run(turn, input)
        earlier = await _with_input(turn, input)
        threads = {OUTERMOST: Thread()}
        recorder = Recorder(turn, threads[OUTERMOST])
        first_attempt = earlier.known.first_attempt(turn.id)
        progress = Progress(turn, recorder, threads, frozenset(repeatable), first_attempt)
        stack.enter_context(serving(own_items, recorder))
        models = Models(config)
        stack.callback(models.release)
        options.update(session=sdk_session, hooks=Hooks(progress, hooks), run_config=models.config)
        running = _Run(agent, progress, wait, stream, deadline, gate, on_event, window, options)
        return await running.go(earlier, input)


def _check_arguments(input: object, options: dict[str, Any], repeatable: object) -> None:
    """Before the turn starts or resumes, so that a mistake does not cost it."""
    if not isinstance(input, (str, list, type(None))):
        raise TypeError(
            f"input is text, a list of items or None, not {type(input).__name__}; "
            "to resume, answer the gates and call run() with no input"
        )
    if isinstance(repeatable, str):
        raise TypeError(f"repeatable is a set of tool names; write repeatable={{{repeatable!r}}}")
    if unknown := options.keys() - inspect.signature(Runner.run).parameters.keys():
        raise TypeError(f"neither run() nor the SDK's Runner has an option {min(unknown)!r}")
    for name in ("conversation_id", "previous_response_id", "auto_previous_response_id"):
        if options.get(name) not in (None, False):
            raise ValueError(
                f"{name} keeps history at the provider, and the journal supplies it; leave it out"
            )


def _sessions(given: Any) -> tuple[JournalSession, agents.Session]:
    """The journal's items, and the session that the SDK is given."""
    if isinstance(given, OpenAIResponsesCompactionSession):
        if not isinstance(given.underlying_session, JournalSession):
            raise TypeError("a compaction session for run() must wrap a JournalSession")
        return given.underlying_session, given
    if isinstance(given, JournalSession):
        own = JournalSession(given.journal, session_settings=given.session_settings)
    else:
        own = JournalSession(given)
    return own, own


async def _turn_to_resume(
    conversation: Conversation, agent: Agent[Any], options: dict[str, Any], window: int | None
) -> str:
    turn_id = conversation.turn_to_resume()
    if pause := (await Earlier.read(conversation, turn_id)).pause:
        # Once the turn is resumed, an agent that does not fit its state would fail it.
        text = await pauses.stored_text(conversation, pause, window)
        await pauses.load(text, agent, options.get("context"))
    return turn_id


def _prompt_note(prompt: Item, turn_id: str) -> Event:
    return ItemsNote(items=[items.dump(prompt)], shown_by=start_id(turn_id)).event()


def _new_turn(session: Session, input: Input, abandon: bool) -> Turn:
    turn_id, listed = uuid.uuid4().hex, ItemHelpers.input_to_new_input_list(input)
    events: list[Event] = []
    message: Message | None = None
    # The turn's message is its first shown one, if that is the user's.
    for place, item in enumerate(listed):
        if messages := shown([json.loads(items.dump(item))]):
            if messages[0].role == "user":
                events += [*history.one_by_one(listed[:place]), _prompt_note(item, turn_id)]
                message, listed = messages[0], listed[place + 1 :]
            break
    events += history.one_by_one(listed)
    return session.turn(message, turn_id=turn_id, abandon=abandon, events=events)


async def _with_input(turn: Turn, input: Input | None) -> Earlier:
    """What the turn has stored, once that includes its input."""
    conversation = Conversation(turn)
    earlier = await Earlier.read(conversation, turn.id)
    if earlier.entries:
        return earlier
    if input is None:
        input = [] if turn.message is None else [items.as_item(turn.message)]
    if not (listed := ItemHelpers.input_to_new_input_list(input)):
        return earlier
    if turn.message is None:
        await turn.publish(*history.one_by_one(listed))
    else:
        before = [ItemsNote(items=[items.dump(item)]).event() for item in listed[:-1]]
        await turn.publish(*before, _prompt_note(listed[-1], turn.id))
    return await Earlier.read(conversation, turn.id)


@dataclasses.dataclass
class _Run:
    agent: Agent[Any]
    progress: Progress
    wait: bool
    stream: bool
    deadline: timedelta | None
    gate: GateFunction | None
    on_event: OnEvent | None
    window: int | None
    options: dict[str, Any]

    async def go(self, earlier: Earlier, input: Input | None) -> Result:
        progress, pausing = self.progress, False
        try:
            result = await self._until_stopped(earlier, input)
            if not (pausing := bool(result.interruptions)):
                await progress.recorder.finish()
                await progress.end_unreported()
                self._set_output(result.final_output)
            return result
        except BaseException as error:
            await self._withdraw_unchecked(error)
            raise
        finally:
            progress.give_up(pausing=pausing)

    async def _until_stopped(self, earlier: Earlier, input: Input | None) -> Result:
        progress, context = self.progress, self.options.get("context")
        start = await resuming.start(progress, earlier, self.agent, context, self.window)
        if start is None:
            stored = history.decoded(earlier.conversation, earlier.input)
            start = resuming.Start(self.agent, input if isinstance(input, str) else stored)
        result, state, keys = None, start.input, start.keys
        while True:
            if not isinstance(state, (str, list)) and not await pauses.decide(
                progress, state, keys, wait=self.wait, gate=self.gate, deadline=self.deadline
            ):
                # With no answer in the state, the SDK only gives its interruptions again.
                return result or await self._run(self.agent, state)
            result = await self._run(start.agent if result is None else self.agent, state)
            if not result.interruptions:
                return result
            await progress.end_unreported()
            text, keys = await pauses.store(progress, result.to_state(), self.window)
            state = await pauses.load(text, self.agent, context)

    async def _run(self, agent: Agent[Any], input: Input | pauses.State) -> Result:
        options = dict(self.options)
        if not isinstance(input, (str, list)):
            options.pop("context", None)  # The state has it, with the approvals.
        with working_for(Position(self.progress, OUTERMOST)):
            if not self.stream:
                return await Runner.run(agent, input, **options)
            result = Runner.run_streamed(agent, input, **options)
        await self._follow(result)
        return result

    async def _follow(self, result: RunResultStreaming) -> None:
        events: Any = result.stream_events()
        try:
            async for event in events:
                if self.on_event is not None:
                    await self.on_event(event)
        except BaseException:
            result.cancel()
            if result.run_loop_task is not None:
                await asyncio.wait((result.run_loop_task,))
            with contextlib.suppress(Exception):
                await events.aclose()
            raise

    async def _withdraw_unchecked(self, error: BaseException) -> None:
        """Neither readers nor the model keep what a guardrail has refused, or never passed."""
        progress, tripped = self.progress, isinstance(error, _TRIPWIRES)
        claim = progress.model_calls.get(OUTERMOST)
        if claim is not None and (tripped or progress.recorder.held):
            claim.withdraw_text()
        if claim is not None and isinstance(error, Exception):
            await claim.fail(error)
        if tripped:
            await progress.end_unreported()
            refused_input = isinstance(error, agents.InputGuardrailTripwireTriggered)
            await progress.recorder.take_back(keep_input=not refused_input)

    def _set_output(self, output: object) -> None:
        if output is not None and not isinstance(output, str):
            # A tool's result may be the output, and be any object. The caller still gets it.
            with contextlib.suppress(InvalidEventError):
                self.progress.turn.set_output(output)
