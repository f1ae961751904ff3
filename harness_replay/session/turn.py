"""A turn as its own code sees it."""

import asyncio
import contextlib
import inspect
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from types import TracebackType
from typing import Any, Self

from harness_replay import _tasks
from harness_replay._ids import Id, checked_id, new_id
from harness_replay.errors import (
    GateNotOpenError,
    HarnessError,
    IdempotencyCollisionError,
    InvalidEventError,
    TurnInterruptedError,
    TurnStateError,
)
from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.events.drafts import Draft
from harness_replay.events.messages import Block, Message, TextBlock, ThinkingBlock
from harness_replay.journal.history import read_transcript
from harness_replay.journal.records import GatePreparedRecord
from harness_replay.session import endings, gates, keys, starts
from harness_replay.session.controller import Controller
from harness_replay.session.tools import Outcome, ToolRun

_MAX_ERROR_CHARS = 10_000


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:_MAX_ERROR_CHARS]


def _is_only(error: BaseException, kinds: tuple[type[BaseException], ...]) -> bool:
    """A task group in the block may have wrapped what stopped it."""
    if isinstance(error, BaseExceptionGroup):
        return error.split(kinds)[1] is None
    return isinstance(error, kinds)


class Turn:
    """Get one from `Session.turn`, `Session.resume` or `Turn.subagent`, and enter it.

    Leaving the block stores how the turn ended, even if the task is being cancelled.
    """

    id: str
    loop_id: str | None
    message: Message | None
    resumed: bool

    def __init__(self, control: Controller, start: Callable[[], Awaitable[starts.Start]]) -> None:
        self._control = control
        self._start: Callable[[], Awaitable[starts.Start]] | None = start
        self._keys_of = ""
        self._step_id = new_id()
        self._drafts: dict[str, Draft] = {}
        self._prepared: dict[str, GatePreparedRecord] = {}
        self._answers: dict[str, ev.GateResolved] = {}
        self._tool_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._task: asyncio.Task[Any] | None = None
        self._cancels_at_entry = 0
        self._cancelled_by_us = False
        self._refusal: HarnessError | None = self._misuse("enter it with `async with` first")

    @property
    def session_id(self) -> str:
        return self._control.session_id

    @property
    def prompt(self) -> str:
        """The text of the message that began the turn."""
        return self.message.text if self.message else ""

    @property
    def gates(self) -> Mapping[str, ev.Gate]:
        """The turn's gates by key, open or not, including those from before a pause."""
        return {key: record.gate for key, record in self._prepared.items()}

    @property
    def private(self) -> Mapping[str, Any]:
        """Those gates' private payloads, by key."""
        return {key: record.private for key, record in self._prepared.items()}

    @property
    def answers(self) -> Mapping[str, ev.GateResolved]:
        """By key, the answers that were there on resuming or that `ask` has returned."""
        return dict(self._answers)

    async def history(self) -> list[Message]:
        """The conversation of this turn's loop, for a model. Cancelling it changes nothing."""
        self._check_running()
        control = self._control
        return (await read_transcript(control.journals, control.session_id)).messages(self.loop_id)

    def delta(self, text: str, *, channel: ev.Channel = "text") -> None:
        """Send more of the open step's text to live readers. Never waits, never stored."""
        self._check_running()
        if not isinstance(text, str):
            raise TypeError(f"a delta must be text, not {type(text).__name__}")
        self._control.emit(
            ev.TokenDelta(
                loop_id=self.loop_id,
                turn_id=self.id,
                step_id=self._step_id,
                text=text,
                channel=channel,
            )
        )
        self._drafts.setdefault(channel, Draft()).add(text)

    async def step(
        self,
        content: str | Message | Iterable[Message] | None = None,
        *,
        key: str | None = None,
        events: Sequence[Event] = (),
    ) -> int:
        """Store the open step, and `events` with it. By default it holds the text of its deltas.

        With a known key nothing is stored. Gives the last seq, or with a known key the step's.
        If cancelled, the step is stored all the same.
        """
        self._check_running()
        control, step_id = self._control, self._step_id
        key = None if key is None else keys.checked_key(key)
        step = ev.StepDone(
            event_id=new_id() if key is None else keys.step(self._keys_of, key),
            loop_id=self.loop_id,
            turn_id=self.id,
            step_id=step_id,
            messages=self._as_messages(content),
            key=key,
        )
        stored = control.commit([step, *starts.stamped(events, self.loop_id, self.id)])
        drafted, self._drafts, self._step_id = self._drafts, {}, new_id()
        try:
            return await stored
        except IdempotencyCollisionError:
            known = await control.journals.backend.find(control.session_id, [step.event_id])
            if drafted:
                control.emit(
                    ev.DraftDiscarded(loop_id=self.loop_id, turn_id=self.id, step_id=step_id)
                )
            if not known:
                raise
            return known[step.event_id]

    async def publish(self, event: Event, *more: Event) -> int:
        """`Session.publish`, with the turn's loop and turn ids filled in."""
        self._check_running()
        return await self._control.publish(starts.stamped([event, *more], self.loop_id, self.id))

    async def open_gate(
        self,
        key: str,
        title: str,
        body: str = "",
        *,
        actions: Iterable[str] = ev.APPROVE_OR_DENY,
        private: object = None,
        tool_call_id: str | None = None,
        deadline: datetime | timedelta | None = None,
    ) -> ev.Gate:
        """Store a question and go on. If cancelled, the gate may have opened."""
        self._check_running()
        control, place = self._control, (self.loop_id, self.id, self._keys_of)
        record = gates.prepare(
            control, place, key, title, body, actions, private, tool_call_id, deadline
        )

        async def decide() -> ev.Gate:
            self._check_not_stopped()
            stored = self._prepared[record.gate.key] = await gates.open_gate(control, record)
            if stored.gate.id in control.state.gates:
                control.unseen_gates.add(stored.gate.id)
            return stored.gate

        return await control.in_order(decide)

    async def ask(
        self,
        key: str,
        title: str,
        body: str = "",
        *,
        actions: Iterable[str] = ev.APPROVE_OR_DENY,
        private: object = None,
        tool_call_id: str | None = None,
        deadline: datetime | timedelta | None = None,
    ) -> ev.GateResolved:
        """Open a gate and wait until it closes. If cancelled, the gate stays open."""
        gate = await self.open_gate(
            key,
            title,
            body,
            actions=actions,
            private=private,
            tool_call_id=tool_call_id,
            deadline=deadline,
        )
        control = self._control
        while gate.id in control.state.gates:
            self._check_running()
            await control.gates_changed.wait()
        answer = await self._load_answer(gate)
        self._check_running()
        if answer is None:
            raise GateNotOpenError(
                f"gate {gate.id!r} was closed by a published event; close gates with answer()",
                session_id=control.session_id,
            )
        return answer

    async def once(
        self,
        key: str,
        tool: Callable[..., Awaitable[Any]],
        /,
        *args: Any,
        type: Any = Any,
        tool_name: str | None = None,
        tool_call_id: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """Await `tool(*args, **kwargs)` at most once for this key, and store its outcome.

        Gives the stored result, decoded as `type`. If cancelled, the outcome is unknown.
        """
        self._check_running()
        if not callable(tool):
            raise TypeError("pass the tool and its arguments, as in once(key, refund, 7)")
        control, key = self._control, keys.checked_key(key)
        run = ToolRun(control, self._keys_of, key)
        arguments = control.encoder.plain({"args": args, "kwargs": kwargs})
        started = ev.ToolStarted(
            loop_id=self.loop_id,
            turn_id=self.id,
            key=key,
            name=tool_name or str(getattr(tool, "__name__", key)),
            tool_call_id=tool_call_id,
        )

        async def claim() -> Outcome | None:
            self._check_not_stopped()
            return await run.claim(started, arguments)

        async with self._tool_locks[key]:
            try:
                outcome = await control.in_order(claim)
                if outcome is None:
                    outcome = await self._call(run, started, lambda: tool(*args, **kwargs))
            except (asyncio.CancelledError, InvalidEventError):
                _tasks.start(control.ordered(lambda: run.give_up(started)))
                raise
        return run.unwrap(outcome, type)

    def subagent(
        self,
        key: str,
        prompt: str | Message | None = None,
        *,
        name: str | None = None,
        loop_id: Id | None = None,
        tool_call_id: str | None = None,
    ) -> "Turn":
        """A turn in a loop of its own, under this one. It pauses and ends when this one does."""
        self._check_running()
        message, key = starts.as_message(prompt), keys.checked_key(key)
        turn_id = keys.subagent_turn(self._keys_of, key)
        loop = ev.LoopStarted(
            loop_id=turn_id if loop_id is None else checked_id(loop_id, "a loop id"),
            name=name or key,
            parent_loop_id=self.loop_id,
            tool_call_id=tool_call_id,
        )

        async def start() -> starts.Start:
            self._check_not_stopped()
            return await starts.subagent_turn(self._control, self.id, turn_id, message, loop)

        return Turn(self._control, start)

    async def __aenter__(self) -> Self:
        """If cancelled, a turn that was started is ended as cancelled."""
        start, self._start = self._start, None
        if start is None:
            raise self._misuse("it can be entered once only")
        control = self._control
        try:
            await control.in_order(lambda: self._begin(start))
            self._check_not_stopped()
            if task := asyncio.current_task():
                self._task, self._cancels_at_entry = task, task.cancelling()
            if self.resumed:
                await self._load_gates()
        except BaseException as error:
            # Decisions keep their order, so this comes after the start and before a next turn.
            await self.__aexit__(asyncio.CancelledError, error, None)
            raise
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        task, self._task = self._task, None
        failure = error if kind is not None and issubclass(kind, Exception) else None
        cancelled = kind is not None and failure is None
        stops: tuple[type[BaseException], ...] = (TurnInterruptedError,)
        if self._cancelled_by_us and task is not None and task.uncancel() <= self._cancels_at_entry:
            stops += (asyncio.CancelledError,)
        leaving = self._control.ordered(lambda: self._leave(failure, cancelled))
        refusal = await _tasks.cleanup(_tasks.start(leaving))
        if refusal is not None and (error is None or _is_only(error, stops)):
            raise refusal.with_traceback(None) from None

    async def _begin(self, start: Callable[[], Awaitable[starts.Start]]) -> None:
        control = self._control
        control.check_open()
        self.id, self.message, self.resumed = await start()
        turn = control.state.turns[self.id]
        self.loop_id, self._keys_of, self._refusal = turn.loop_id, turn.keys_of, None
        control.blocks[self.id] = self
        for member in control.state.family(self.id):
            control.unseen_gates.difference_update(member.gate_ids)
        control.unseen_gates.update(gate.id for gate in control.state.gates_under(self.id))

    async def _load_gates(self) -> None:
        control = self._control
        for gate_id in list(control.state.turns[self.id].gate_ids):
            if record := await gates.find_prepared(control, gate_id):
                self._prepared[record.gate.key] = record
                await self._load_answer(record.gate)

    async def _load_answer(self, gate: ev.Gate) -> ev.GateResolved | None:
        control, event_id = self._control, keys.gate_resolved(gate.id)
        answer = await control.journals.find_event(control.session_id, event_id, ev.GateResolved)
        if answer is not None:
            self._answers[gate.key] = answer
            control.unseen_gates.discard(gate.id)
        return answer

    async def _leave(self, failure: BaseException | None, cancelled: bool) -> HarnessError | None:
        """A decision. Gives the error that kept the block from ending the turn itself, if any."""
        if self._refusal is not None:
            return self._refusal
        control, state = self._control, self._control.state
        gate_ids = {gate_id for turn in state.family(self.id) for gate_id in turn.gate_ids}
        # An answer that came while the block was leaving must still be acted on.
        waiting = bool(gate_ids & (state.gates.keys() | control.unseen_gates))
        control.unseen_gates -= set() if waiting else gate_ids
        del control.blocks[self.id]
        events = control.stop_blocks(self.id, interrupted_error(control, self.id))
        events += self._end_step(partial=cancelled or failure is not None)
        self._refusal = self._misuse("its block has been left")
        control.gates_changed.ring()
        if failure is not None:
            detail = ev.InternalNote(topic="turn.error", data=_describe(failure))
            events += starts.stamped([detail], self.loop_id, self.id)
            name = type(failure).__name__
            final: Event = ev.TurnFailed(loop_id=self.loop_id, turn_id=self.id, error=name)
            events += endings.finish(state, self.id, final)
        elif cancelled or waiting:
            events += endings.suspend(state, self.id, "cancelled")
        else:
            final = ev.TurnDone(loop_id=self.loop_id, turn_id=self.id)
            events += endings.finish(state, self.id, final)
        try:
            if events:
                await control.commit(events)
        except HarnessError as error:
            return error
        return None

    async def _call(
        self, run: ToolRun, started: ev.ToolStarted, call: Callable[[], Awaitable[Any]]
    ) -> Outcome:
        control = self._control
        self._check_running()
        try:
            result = call()
            if inspect.isawaitable(result):  # Otherwise it has run, and must not count as failed.
                result = await result
        except Exception as error:
            failed = Outcome(error=_describe(error))
            await control.in_order(lambda: run.record(started, failed))
            raise
        outcome = Outcome(control.encoder.plain(result))
        await control.in_order(lambda: run.record(started, outcome))
        return outcome

    def _stop(self, error: HarnessError) -> list[Event]:
        self._refusal = error
        if self._task is not None and isinstance(error, TurnInterruptedError):
            self._cancelled_by_us = self._task.cancel()
        self._control.gates_changed.ring()
        return self._end_step(partial=True)

    def _end_step(self, *, partial: bool) -> list[Event]:
        """Text that was streamed and never stored is kept as a last step."""
        messages = self._as_messages(None)
        self._drafts = {}
        step = ev.StepDone(
            loop_id=self.loop_id,
            turn_id=self.id,
            step_id=self._step_id,
            messages=messages,
            partial=partial,
        )
        with contextlib.suppress(InvalidEventError):  # Too large to keep; the turn must still end.
            return [self._control.encoder.copy(step)] if messages else []
        return []

    def _as_messages(self, content: str | Message | Iterable[Message] | None) -> list[Message]:
        if isinstance(content, str):
            return [Message.assistant(content)]
        if content is not None:
            return [content] if isinstance(content, Message) else list(content)
        drafts = {channel: draft.text for channel, draft in self._drafts.items() if draft.chars}
        blocks: list[Block] = [
            make(drafts[channel])
            for channel, make in (("thinking", ThinkingBlock), ("text", TextBlock))
            if channel in drafts
        ]
        return [Message("assistant", blocks)] if blocks else []

    def _check_not_stopped(self) -> None:
        if self._refusal is not None:
            raise self._refusal.with_traceback(None)

    def _check_running(self) -> None:
        self._check_not_stopped()
        self._control.check_open()

    def _misuse(self, advice: str) -> TurnStateError:
        return TurnStateError(
            f"this turn is not running: {advice}", session_id=self._control.session_id
        )


def interrupted_error(control: Controller, turn_id: str) -> TurnInterruptedError:
    return TurnInterruptedError(f"turn {turn_id!r} was interrupted", session_id=control.session_id)
