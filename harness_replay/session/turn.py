"""A turn as its own code sees it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from datetime import datetime, timedelta
from functools import partial
from types import TracebackType
from typing import Any, Self, TypeVar

import msgspec

from harness_replay._ids import Id, checked_id, checked_limit
from harness_replay.errors import HarnessError, TurnInterruptedError, TurnPausedError
from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.events.history import COMPACTION_TOPIC, Compaction, HistoryKind, copied
from harness_replay.events.messages import Message
from harness_replay.events.model_calls import ModelReply
from harness_replay.session import gates, keys, starts
from harness_replay.session.answers import NotedAnswers
from harness_replay.session.current import turn_var
from harness_replay.session.keyed import Policy
from harness_replay.session.models import ModelWork
from harness_replay.session.run import TurnRun
from harness_replay.session.tools import ToolWork

Request = TypeVar("Request")


def _is_only(error: BaseException, kinds: tuple[type[BaseException], ...]) -> bool:
    """A task group in the block may have wrapped what stopped it."""
    if isinstance(error, BaseExceptionGroup):
        return error.split(kinds)[1] is None
    return isinstance(error, kinds)


class Turn:
    """Get one from `Session.turn`, `Session.resume` or `Turn.subagent`, and enter it.

    Leaving the block stores how the turn ended, even if the task is being cancelled.
    """

    def __init__(self, run: TurnRun) -> None:
        self._run = run
        self._cancels_at_entry = 0
        self._cancelled_by_us = False
        self._outer: Turn | None = None
        self._observed: ExitStack | None = None
        run.turn = self

    @property
    def id(self) -> str:
        """The turn's id, once it has been entered."""
        return self._run.place.turn_id

    @property
    def loop_id(self) -> str | None:
        """The conversation that the turn belongs to: "main", or a sub-agent's own."""
        return self._run.place.loop_id

    @property
    def message(self) -> Message | None:
        """The message that began the turn."""
        return self._run.message

    @property
    def resumed(self) -> bool:
        """Whether the turn's code has run before, and now runs again from the top."""
        return self._run.resumed

    @property
    def by(self) -> str | None:
        """Who sent the turn's prompt, if that was given. It is public."""
        return self._run.by

    @property
    def context(self) -> dict[str, Any]:
        """What the sender passed as `context`, as JSON holds it. No public view shows it.

        It is the same after a restart and in a sub-agent. Changes to it are not stored.
        """
        return self._run.context

    @property
    def session_id(self) -> str:
        """The id of the session that the turn belongs to."""
        return self._run.control.session_id

    @property
    def prompt(self) -> str:
        """The text of the message that began the turn."""
        return self.message.text if self.message else ""

    @property
    def gates(self) -> Mapping[str, ev.Gate]:
        """The turn's gates by key, open or not, with those from before a pause or a retry."""
        return {key: record.gate for key, record in self._run.gates.items()}

    @property
    def private(self) -> Mapping[str, Any]:
        """Those gates' private payloads, by key."""
        return {key: record.private for key, record in self._run.gates.items()}

    @property
    def answers(self) -> Mapping[str, ev.GateResolved]:
        """By key, the answers that were there on entering or that `ask` has returned."""
        run = self._run
        return NotedAnswers(run.answers, run.records.answers_read) if run.answers else {}

    async def history(self, *, limit: int | None = None) -> list[Message]:
        """The conversation of this turn's loop, as a model should be sent it.

        With a `limit`, about that many of the last messages. Cancelling it changes nothing.
        """
        run = self._run
        run.check_running()
        limit = None if limit is None else checked_limit(limit)
        history = await run.control.recall.history(HistoryKind(self.loop_id), limit)
        return [copied(message) for message in history.messages(limit)]

    async def compact(self, key: str, messages: Iterable[Message]) -> None:
        """Replace the model's history so far with `messages`. The transcript does not change.

        With a known key nothing is stored. If cancelled, it is stored all the same.
        """
        run = self._run
        run.check_running()
        control, key = run.control, keys.checked_key(key)
        if isinstance(messages, (str, Message)):
            raise TypeError("pass a list of messages, as in compact(key, [Message.user(summary)])")
        note = ev.InternalNote(
            event_id=keys.compaction(run.place.keys_of, key),
            loop_id=self.loop_id,
            turn_id=self.id,
            topic=COMPACTION_TOPIC,
            data=control.encoder.typed(Compaction(key, list(messages))),
        )

        async def decide() -> None:
            run.check_not_stopped()
            if run.records.seq_of(note.event_id) is None:
                await control.commit([note])

        await control.in_order(decide)

    def delta(self, text: str, *, channel: ev.Channel = "text") -> None:
        """Send more of the open step's text to live readers. Never waits, never stored."""
        self._run.check_running()
        if not isinstance(text, str):
            raise TypeError(f"a delta must be text, not {type(text).__name__}")
        self._run.steps.delta(text, channel)
        self._run.in_flight.streamed()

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
        self._run.check_running()
        key = None if key is None else keys.checked_key(key)
        self._run.in_flight.stopped_streaming()
        return await self._run.steps.store(content, key, events)

    def set_output(self, value: object) -> None:
        """Give the turn a result, such as a model's structured answer. It is public.

        It is stored as JSON when the turn ends well, and readers find it in `TurnDone.output` and
        `TranscriptTurn.output`. Raises `InvalidEventError` for a value that cannot be stored.
        """
        run = self._run
        run.check_running()
        done = ev.TurnDone(output=msgspec.json.decode(run.control.encoder.result(value)))
        run.output = run.control.encoder.copy(done).output

    async def publish(self, event: Event, *more: Event) -> int:
        """`Session.publish`, with the turn's loop and turn ids filled in."""
        self._run.check_running()
        events = starts.stamped([event, *more], self.loop_id, self.id)
        return await self._run.control.publish(events)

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
        arguments: Mapping[str, Any] | None = None,
        editable: Iterable[str] = (),
        remember_as: str | None = None,
    ) -> ev.Gate:
        """Store a question, as `ask` does, and go on. If cancelled, the gate may have opened."""
        run = self._run
        run.check_running()
        record = gates.prepare(
            run.control,
            run.place,
            key,
            title,
            body,
            actions,
            private,
            tool_call_id,
            deadline,
            arguments,
            editable,
            remember_as,
        )
        return await run.open_gate(record)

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
        arguments: Mapping[str, Any] | None = None,
        editable: Iterable[str] = (),
        remember_as: str | None = None,
    ) -> ev.GateResolved:
        """Open a gate and wait until it closes. With a known key, gives that gate's answer.

        `tool_call_id` names the call that waits for it, and `arguments` are those that the call
        will run with. An approver may change the ones in `editable`, so run the call with the
        answer's `arguments`. With `remember_as`, usually the tool's name, an approver may allow
        it for the rest of the session. If cancelled, the gate stays open.
        """
        gate = await self.open_gate(
            key,
            title,
            body,
            actions=actions,
            private=private,
            tool_call_id=tool_call_id,
            deadline=deadline,
            arguments=arguments,
            editable=editable,
            remember_as=remember_as,
        )
        answer = await self._run.wait_for_answer(gate)
        if answer.approved and answer.arguments is None and arguments is not None:
            # The gate was opened, or answered, by code that knew no arguments.
            return msgspec.structs.replace(answer, arguments=dict(arguments))
        return answer

    async def model(
        self, key: str, call: Callable[[Request], Awaitable[Message | ModelReply]], request: Request
    ) -> Message:
        """Await `call(request)`, which may stream with `delta`, and store its reply as a step.

        With a key that has a reply, gives that one and calls nothing. A call that raised, or was
        cut off, is made again.
        """
        self._run.check_running()
        if not callable(call):
            raise TypeError("pass the function and its request, as in model(key, ask, request)")
        work = ModelWork(self._run, keys.checked_key(key), request)
        return await work.perform(lambda: call(request))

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
        return await self._call_tool(
            "at most once", key, tool, args, kwargs, type, tool_name, tool_call_id
        )

    async def repeatable(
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
        """`once` for a tool that is safe to call again: a read, a clock, a sub-agent.

        With a key that has a result, gives that one. A call that raised, or was cut off, is made
        again.
        """
        return await self._call_tool(
            "repeatable", key, tool, args, kwargs, type, tool_name, tool_call_id
        )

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
        run = self._run
        run.check_running()
        message, key = starts.as_message(prompt), keys.checked_key(key)
        turn_id = keys.subagent_turn(run.place.keys_of, key)
        loop = ev.LoopStarted(
            loop_id=turn_id if loop_id is None else checked_id(loop_id, "a loop id"),
            name=name or key,
            parent_loop_id=self.loop_id,
            tool_call_id=tool_call_id,
        )
        start = partial(starts.subagent_turn, run.control, self.id, turn_id, message, loop)
        return Turn(TurnRun(run.control, start, run))

    async def __aenter__(self) -> Self:
        """If cancelled, a turn that was started is ended as cancelled."""
        await self._run.enter(self._cancel_block)
        if task := asyncio.current_task():
            self._run.task, self._cancels_at_entry = task, task.cancelling()
        self._outer = turn_var.get()
        turn_var.set(self)
        self._observed = self._run.observed()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        turn_var.set(self._outer)
        if self._observed is not None:
            self._observed.close()
        task = self._run.task
        stops: tuple[type[BaseException], ...] = (TurnInterruptedError,)
        if self._cancelled_by_us and task is not None and task.uncancel() <= self._cancels_at_entry:
            stops += (asyncio.CancelledError,)
        stopped_by_us = error is not None and _is_only(error, stops)
        refusal = await self._run.leave(error if kind is None or error is not None else kind())
        if refusal is not None and (error is None or stopped_by_us):
            raise refusal.with_traceback(None) from None
        return stopped_by_us and self._run.pausing

    def _cancel_block(self, error: HarnessError) -> None:
        stops_block = isinstance(error, (TurnInterruptedError, TurnPausedError))
        if self._run.task is not None and stops_block and not self._cancelled_by_us:
            self._cancelled_by_us = self._run.task.cancel()

    async def _call_tool(
        self,
        policy: Policy,
        key: str,
        tool: Callable[..., Awaitable[Any]],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result_type: Any,
        tool_name: str | None,
        tool_call_id: str | None,
    ) -> Any:
        self._run.check_running()
        if not callable(tool):
            raise TypeError("pass the tool and its arguments, as in once(key, refund, 7)")
        key = keys.checked_key(key)
        work = ToolWork(
            self._run,
            key,
            policy,
            name=tool_name or str(getattr(tool, "__name__", key)),
            arguments={"args": args, "kwargs": kwargs},
            tool_call_id=tool_call_id,
            result_type=result_type,
        )
        return await work.perform(lambda: tool(*args, **kwargs))


def run_of(turn: Turn) -> TurnRun:
    """For the rest of the package; no part of the public API."""
    return turn._run
