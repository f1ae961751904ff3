"""A session while this process holds its lease."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Self

import msgspec

from harness_replay import _tasks
from harness_replay._ids import Id, check_type, checked_id, id_text, new_id, optional_id
from harness_replay._tasks import log
from harness_replay.errors import HarnessError
from harness_replay.events import types as ev
from harness_replay.events.base import EphemeralEvent, Event
from harness_replay.events.messages import Message
from harness_replay.events.transcript import Transcript
from harness_replay.journal.backend import Lease
from harness_replay.journal.history import read_transcript
from harness_replay.journal.state import SessionState
from harness_replay.journal.store import Journals
from harness_replay.live.hub import EventFilter, Subscription
from harness_replay.live.router import Router
from harness_replay.session import endings, gates, inbox, keys, recovery, starts, tools
from harness_replay.session.answering import Answer, optional_text
from harness_replay.session.controller import Controller
from harness_replay.session.origins import Origin
from harness_replay.session.run import TurnRun
from harness_replay.session.turn import Turn


class Session:
    """The one writer of a session. Get it from `Harness.session`."""

    def __init__(
        self,
        journals: Journals,
        router: Router,
        session_id: str,
        lease: Lease,
        state: SessionState,
        on_closed: Callable[["Session"], None],
        edition: object = None,
    ) -> None:
        self.id = session_id
        self._control = Controller(
            journals, router, session_id, lease, state, edition, self._start_closing
        )
        self._router = router
        self._lease = lease
        self._on_closed = on_closed
        self._inbox = inbox.Inbox(self._control)
        self._closing: asyncio.Task[None] | None = None
        self._deadlines = _tasks.background(gates.keep_deadlines(self._control))
        router.add_writer(session_id, self._inbox)

    @property
    def last_seq(self) -> int:
        """The seq of the last durable record, of any kind."""
        return self._control.state.seq

    @property
    def open_gates(self) -> list[ev.Gate]:
        """The questions that wait for a person now, oldest first."""
        return list(self._control.state.gates.values())

    @property
    def always_allowed(self) -> list[str]:
        """The `remember_as` names whose gates are approved without asking anyone."""
        return list(self._control.state.always_allowed)

    async def publish(self, event: Event, *more: Event) -> int:
        """Store events, all or none, and give the last seq once they are synced.

        If this is cancelled or fails they may have been written: publish the same ones again.
        """
        self._control.check_open()
        return await self._control.publish((event, *more))

    def emit(self, event: EphemeralEvent) -> None:
        """Send an event to live readers. Never waits, never stored."""
        self._control.emit(event)

    def subscribe(self, filter: EventFilter | None = None) -> Subscription:
        """The public events from now on, with no repair."""
        return self._control.hub.subscribe(filter)

    async def transcript(self) -> Transcript:
        """Fold the whole journal. Cancelling it changes nothing."""
        return await read_transcript(self._control.journals, self.id)

    def turn(
        self,
        prompt: str | Message | None = None,
        *,
        turn_id: Id | None = None,
        loop_id: Id = ev.MAIN_LOOP,
        retry_of: Id | None = None,
        abandon: bool = False,
        events: Sequence[Event] = (),
        resumable: bool = False,
        by: str | None = None,
        context: Mapping[str, Any] | None = None,
        agent_name: str | None = None,
    ) -> Turn:
        """A new turn, which starts when it is entered. `events` are stored with its start.

        A crash or a cancellation pauses a `resumable` turn, and a worker goes on with it.
        `by`, `context` and `agent_name` are as in `Harness.send`; a retry inherits them.
        """
        check_type(resumable, bool, "resumable")
        start = partial(
            starts.new_turn,
            self._control,
            new_id() if turn_id is None else checked_id(turn_id, "a turn id"),
            checked_id(loop_id, "a loop id"),
            starts.as_message(prompt),
            optional_id(retry_of),
            abandon,
            tuple(events),
            Origin.checked(self._control.encoder, by, context, agent_name),
            bool(resumable),
        )
        return Turn(TurnRun(self._control, start))

    def resume(self, turn_id: Id | None = None) -> Turn:
        """A paused turn, which goes on when it is entered. By default, one that is ready."""
        start = partial(starts.resumed_turn, self._control, optional_id(turn_id))
        return Turn(TurnRun(self._control, start))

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
        """Open a gate that belongs to no turn. If cancelled, it may have opened."""
        control = self._control
        record = gates.prepare(
            control,
            (None, None, ""),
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

        async def decide() -> ev.Gate:
            known = await gates.find_prepared(control.journals, self.id, record.gate.id)
            return (await gates.open_gate(control, record, known)).gate

        return await control.in_order(decide)

    async def answer(
        self,
        gate_id: Id,
        action: str,
        *,
        text: str | None = None,
        by: str | None = None,
        answer_id: Id | None = None,
        arguments: Mapping[str, Any] | None = None,
        always: bool = False,
    ) -> ev.GateResolved:
        """`Harness.answer` for this session. If cancelled, it may have counted."""
        answer = Answer.checked(gate_id, action, text, by, answer_id, arguments, always)
        return await inbox.apply_answer(self._control, answer)

    async def stop_allowing(self, name: str) -> bool:
        """Take back an "always allow", so that later gates with this `remember_as` wait again.

        False if there was none. If cancelled, it still happens.
        """
        return await self._control.in_order(lambda: gates.stop_allowing(self._control, name))

    async def interrupt(self, turn_id: Id | None = None, *, by: str | None = None) -> bool:
        """End one open or queued turn, or all. False if none was. If cancelled, it happens."""
        wanted, by = optional_id(turn_id), optional_text(by, "by")
        control = self._control

        async def decide() -> bool:
            turn_ids = inbox.turns_to_interrupt(control.state, wanted)
            return await inbox.decide_interrupt(control, inbox.Interrupt(turn_ids, by))

        return await control.in_order(decide)

    async def settle(
        self, turn_id: Id, key: str, *, result: object = None, error: str | None = None
    ) -> None:
        """Record what an unknown outcome turned out to be. Safe to repeat, as after a cancel."""
        control, turn, key = self._control, id_text(turn_id), keys.checked_key(key)
        stored = msgspec.json.decode(control.encoder.result(result))
        outcome = tools.ToolOutcome(stored, optional_text(error, "error"))

        async def decide() -> None:
            await tools.settle(control, await starts.keys_owner(control, turn), key, outcome)

        await control.in_order(decide)

    async def aclose(self) -> None:
        """Finish queued writes, pause or end running turns, and give the lease up.

        Safe to repeat. If cancelled, closing goes on.
        """
        if not self._control.journals.inherited:
            await _tasks.cleanup(self._start_closing())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def _start_closing(self) -> asyncio.Task[None]:
        if self._closing is None or (self._closing.cancelled() and not self._control.writer.closed):
            self._control.closing = True
            self._closing = _tasks.background(self._close())
        return self._closing

    async def _close(self) -> None:
        control = self._control

        async def suspend_turns() -> None:
            events: list[Event] = []
            for turn in control.state.roots():
                if turn.id in control.runs:
                    error = control.writer.failure or control.closed_error()
                    events += control.stop_runs(turn.id, error)
                    events += endings.suspend(control.state, turn.id, "cancelled")
            if events:
                await control.commit(events)

        try:
            await _tasks.stop(self._deadlines)
            await _tasks.stop(self._inbox.task)
            with contextlib.suppress(HarnessError):  # The next writer recovers what is left.
                await control.ordered(suspend_turns)
        finally:
            await control.writer.close(control.closed_error())
            clean = control.writer.failure is None
            if clean:
                control.recall.shelve()
            control.hub.close()
            control.gates_changed.ring()
            self._router.remove_writer(self.id, self._inbox)
            try:
                await self._lease.release(control.state.checkpoint() if clean else None)
            finally:
                self._on_closed(self)
            log.info("session %r: lease released at seq %d", self.id, control.state.seq)


def controller_of(session: Session) -> Controller:
    """For the rest of the package; no part of the public API."""
    return session._control


async def take_over(session: Session) -> None:
    """The first thing that a new session does."""
    await recovery.take_over(session._control, session._inbox)


def stop_deadlines(session: Session) -> None:
    """Leave overdue gates open, for a playback whose recording says how they closed."""
    session._deadlines.cancel()
