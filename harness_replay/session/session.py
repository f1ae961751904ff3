"""A session while this process holds its lease."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import Self

import msgspec

from harness_replay import _tasks
from harness_replay._ids import Id, checked_id, id_text, new_id, optional_id
from harness_replay._tasks import log
from harness_replay.errors import HarnessError
from harness_replay.events import types as ev
from harness_replay.events.base import EphemeralEvent, Event
from harness_replay.events.messages import Message
from harness_replay.events.transcript import Transcript
from harness_replay.journal.backend import Lease
from harness_replay.journal.encoding import CODEC_ERRORS
from harness_replay.journal.history import read_transcript
from harness_replay.journal.records import CommandRecord, FenceRecord
from harness_replay.journal.state import SessionState
from harness_replay.journal.store import Journals
from harness_replay.live.hub import EventFilter, Hub, Subscription
from harness_replay.live.router import Router
from harness_replay.session import endings, gates, keys, starts
from harness_replay.session.controller import Controller
from harness_replay.session.gates import Answer
from harness_replay.session.tools import Outcome, ToolRun
from harness_replay.session.turn import Turn, interrupted_error


class Interrupt(msgspec.Struct, frozen=True, tag="interrupt"):
    # Named, so that a request which is read late cannot hit a later turn.
    turn_ids: list[str]
    by: str | None


Request = Answer | Interrupt

_request_decoder: msgspec.json.Decoder[Request] = msgspec.json.Decoder(Request)


def turns_to_interrupt(state: SessionState, turn_id: str | None) -> list[str]:
    if turn_id is None:
        return [turn.id for turn in state.roots()]
    return [turn_id] if turn_id in state.turns else []


class _Inbox:
    """Applies the requests that other processes leave for the lease holder."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._wanted = False
        self.task: asyncio.Task[None] | None = None

    @property
    def hub(self) -> Hub:
        return self._session._control.hub

    async def finish_write(self) -> None:
        await self._session._control.writer.finish_write()

    def check_inbox(self) -> None:
        self._wanted = True
        if self.task is None or self.task.done():
            self.task = _tasks.background(self._drain())

    async def _drain(self) -> None:
        control = self._session._control
        # After any failure the request stays, and the timer or the next writer comes back to it.
        with contextlib.suppress(HarnessError):
            while self._wanted:
                self._wanted = False
                backend = control.journals.backend
                for request_id, request in (await backend.inbox(control.session_id)).items():
                    # A refusal is no failure: the sender reads the verdict from the journal.
                    with contextlib.suppress(HarnessError, *CODEC_ERRORS):
                        await self._session._apply(_request_decoder.decode(request))
                    control.check_open()
                    await backend.withdraw(control.session_id, request_id)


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
    ) -> None:
        self.id = session_id
        self._control = Controller(journals, router, session_id, lease, state, self._start_closing)
        self._router = router
        self._lease = lease
        self._on_closed = on_closed
        self._inbox = _Inbox(self)
        self._closing: asyncio.Task[None] | None = None
        self._deadlines = _tasks.background(gates.keep_deadlines(self._control))
        router.add_writer(session_id, self._inbox)

    @property
    def last_seq(self) -> int:
        """The seq of the last durable record, of any kind."""
        return self._control.state.seq

    @property
    def open_gates(self) -> list[ev.Gate]:
        return list(self._control.state.gates.values())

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
    ) -> Turn:
        """A new turn, which starts when it is entered. `events` are stored with its start."""
        start = partial(
            starts.new_turn,
            self._control,
            new_id() if turn_id is None else checked_id(turn_id, "a turn id"),
            checked_id(loop_id, "a loop id"),
            starts.as_message(prompt),
            optional_id(retry_of),
            abandon,
            tuple(events),
        )
        return Turn(self._control, start)

    def resume(self, turn_id: Id | None = None) -> Turn:
        """A paused turn, which goes on when it is entered. By default, one that is ready."""
        return Turn(
            self._control, partial(starts.resumed_turn, self._control, optional_id(turn_id))
        )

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
        """Open a gate that belongs to no turn. If cancelled, it may have opened."""
        control = self._control
        record = gates.prepare(
            control, (None, None, ""), key, title, body, actions, private, tool_call_id, deadline
        )
        return (await control.in_order(lambda: gates.open_gate(control, record))).gate

    async def answer(
        self,
        gate_id: Id,
        action: str,
        *,
        text: str | None = None,
        by: str | None = None,
        answer_id: Id | None = None,
    ) -> ev.GateResolved:
        """Answer a gate. If cancelled, it may have counted: repeat it under one `answer_id`."""
        return await self._answer(Answer.checked(gate_id, action, text, by, answer_id))

    async def interrupt(self, turn_id: Id | None = None, *, by: str | None = None) -> bool:
        """End one open turn, or all. False if none was open. If cancelled, it still happens."""
        wanted, by = optional_id(turn_id), gates.optional_text(by, "by")
        control = self._control
        return await control.in_order(
            lambda: self._interrupt(Interrupt(turns_to_interrupt(control.state, wanted), by))
        )

    async def settle(
        self, turn_id: Id, key: str, *, result: object = None, error: str | None = None
    ) -> None:
        """Record what an unknown outcome turned out to be. Safe to repeat, as after a cancel."""
        control, turn, key = self._control, id_text(turn_id), keys.checked_key(key)
        outcome = Outcome(control.encoder.plain(result), gates.optional_text(error, "error"))

        async def decide() -> None:
            await ToolRun(control, await starts.keys_owner(control, turn), key).settle(outcome)

        await control.in_order(decide)

    async def aclose(self) -> None:
        """Finish queued writes, pause or end running turns, and give the lease up.

        Safe to repeat. If cancelled, closing goes on.
        """
        await _tasks.cleanup(self._start_closing())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _take_over(self) -> None:
        """Write the fence, and close whatever a dead writer left open."""
        control = self._control
        state = control.state

        async def decide() -> None:
            if state.mid_turn:
                log.warning("session %r: recovering from a writer that died mid-turn", self.id)
            await control.commit([FenceRecord(new_id(), state.epoch + 1), *endings.recover(state)])
            await gates.expire(control)

        await control.ordered(decide)
        log.info("session %r: lease taken, epoch %d at seq %d", self.id, state.epoch, state.seq)
        if state.turns or state.gates:
            self._inbox.check_inbox()
            if self._inbox.task is not None:
                await _tasks.result_of(self._inbox.task)

    async def _apply(self, request: Request) -> None:
        if isinstance(request, Answer):
            await self._answer(request)
        else:
            await self._control.in_order(lambda: self._interrupt(request))

    async def _answer(self, answer: Answer) -> ev.GateResolved:
        control = self._control
        resolved = await control.in_order(lambda: gates.answer(control, answer))
        caller = asyncio.current_task()
        if any(block._task is caller for block in control.blocks.values()):
            control.unseen_gates.discard(resolved.gate_id)  # The turn's own code answered.
        return resolved

    async def _interrupt(self, request: Interrupt) -> bool:
        control = self._control
        turn_ids = [turn_id for turn_id in request.turn_ids if turn_id in control.state.turns]
        if not turn_ids:
            return False
        intent = control.encoder.copy(
            CommandRecord(new_id(), "Interrupt", {"turn_ids": turn_ids, "by": request.by})
        )
        events: list[Event] = []
        for turn_id in turn_ids:
            events += control.stop_blocks(turn_id, interrupted_error(control, turn_id))
            events += endings.interrupt(control.state, turn_id, "interrupted", request.by)
        await control.commit([intent, *events])
        return True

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
                if turn.id in control.blocks:
                    error = control.writer.failure or control.closed_error()
                    events += control.stop_blocks(turn.id, error)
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
            control.hub.close()
            control.gates_changed.ring()
            self._router.remove_writer(self.id, self._inbox)
            try:
                await self._lease.release(control.state.checkpoint() if clean else None)
            finally:
                self._on_closed(self)
            log.info("session %r: lease released at seq %d", self.id, control.state.seq)
