"""One stretch of a turn in this process, from entering it to leaving it."""

import asyncio
import contextlib
import copy
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import msgspec

from harness_replay import _tasks
from harness_replay.errors import (
    ApprovalUnusedError,
    GateNotOpenError,
    HarnessError,
    TurnInterruptedError,
    TurnPausedError,
    TurnStateError,
    may_pass,
)
from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.events.messages import Message
from harness_replay.journal.records import GatePreparedRecord
from harness_replay.session import endings, gates, starts
from harness_replay.session.answers import waiting_approvals
from harness_replay.session.controller import Controller
from harness_replay.session.current import tool_var
from harness_replay.session.observing import Observation
from harness_replay.session.pausing import Wait, Work, WorkInFlight
from harness_replay.session.raised import describe
from harness_replay.session.starts import Place
from harness_replay.session.steps import Steps
from harness_replay.session.turn_records import TurnRecords

if TYPE_CHECKING:
    from harness_replay.session.turn import Turn


def interrupted_error(control: Controller, turn_id: str) -> TurnInterruptedError:
    return TurnInterruptedError(f"turn {turn_id!r} was interrupted", session_id=control.session_id)


class TurnRun:
    """`enter` and `leave` may be called from different tasks."""

    place: Place
    message: Message | None
    resumed: bool
    by: str | None
    context: dict[str, Any]
    records: TurnRecords
    steps: Steps
    # What the turn's own code holds.
    turn: "Turn | None" = None
    # Of a turn that no other started, if anything observes it.
    observation: Observation | None = None

    def __init__(
        self,
        control: Controller,
        start: Callable[[], Awaitable[starts.Start]],
        parent: "TurnRun | None" = None,
    ) -> None:
        self.control = control
        self.parent = parent
        self.root: TurnRun = parent.root if parent else self
        self.in_flight: WorkInFlight = parent.in_flight if parent else WorkInFlight(self._halt)
        # Its code has been told to stop so that the turn can pause.
        self.pausing = False
        # The sub-agents that it has entered, each with the tool that did so, where that is known.
        self.subagents: list[tuple[str, Work | None]] = []
        # The task that runs the turn's block, if there is one.
        self.task: asyncio.Task[Any] | None = None
        # By key, the answers that were there on entering, or that the code has waited for since.
        self.answers: dict[str, ev.GateResolved] = {}
        self.output: Any = None
        self._start: Callable[[], Awaitable[starts.Start]] | None = start
        self._on_stop: Callable[[HarnessError], object] | None = None
        self._key_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._refusal: HarnessError | None = self._misuse("enter it with `async with` first")

    @property
    def gates(self) -> dict[str, GatePreparedRecord]:
        """By key, with those of earlier attempts."""
        return self.records.gates[self.place.keys_of] if hasattr(self, "place") else {}

    def check_not_stopped(self) -> None:
        if self._refusal is not None:
            raise self._refusal.with_traceback(None)

    def check_running(self) -> None:
        self.check_not_stopped()
        self.control.check_open()

    def stop_if_pausing(self) -> None:
        """A pause is no end, so clean-up code that it sets off may begin no work and no wait."""
        if self.root.pausing:
            raise asyncio.CancelledError

    def lock_of(self, record_id: str) -> asyncio.Lock:
        """Two tasks that use one key take turns, so the second finds what the first stored."""
        return self._key_locks.setdefault(record_id, asyncio.Lock())

    async def enter(self, on_stop: Callable[[HarnessError], object]) -> None:
        """`on_stop` is told when an interrupt, a pause or a close takes the turn from its code.

        If this is cancelled, a turn that was started is ended as cancelled.
        """
        start, self._start = self._start, None
        if start is None:
            raise self._misuse("it can be entered once only")
        try:
            await self.control.in_order(lambda: self._begin(start))
            self.check_not_stopped()
        except BaseException:
            # Decisions keep their order, so this comes after the start and before a next turn.
            await self.leave(asyncio.CancelledError())
            raise
        self._on_stop = on_stop
        if self.parent is not None:
            self.parent.subagents.append((self.place.turn_id, tool := tool_var.get()))
            if tool is not None:
                tool.inner[self.place.turn_id] = None

    async def leave(self, error: BaseException | None) -> HarnessError | None:
        """Store how the turn ended, even if this is cancelled.

        Gives the error that kept it from ending as its code meant it to, if there is one.
        """
        self.task = self._on_stop = None
        leaving = _tasks.start(self.control.ordered(lambda: self._leave(error)))
        leaving.add_done_callback(lambda _: self._end_observation())
        return await _tasks.cleanup(leaving)

    def observed(self, key: str | None = None) -> contextlib.ExitStack:
        """Around the turn's code, or that of its tool with this key. It is entered already."""
        if (observation := self.root.observation) is None:
            return contextlib.ExitStack()
        return observation.running(self.place.turn_id, key)

    def _end_observation(self) -> None:
        if (observation := self.observation) is not None:
            self.control.followers.pop(observation, None)
            observation.close()

    def stop(self, error: HarnessError) -> list[Event]:
        self._refusal = error
        self.control.followers.pop(self, None)
        if self._on_stop is not None:
            self._on_stop(error)
        self.control.gates_changed.ring()
        return self.steps.leftovers(partial=True)

    def pause_if_waiting(self) -> bool:
        """Pause the turn if all that its code does is to wait for a person. Says if it did."""
        if self.only_waits:
            self._halt()
        return self.pausing

    @property
    def only_waits(self) -> bool:
        return self.in_flight.only_waits and self._refusal is None

    def _halt(self) -> None:
        if not self.pausing and self._on_stop is not None:
            self.pausing = True
            self._on_stop(self._paused_error())

    def _paused_error(self) -> TurnPausedError:
        return TurnPausedError(
            f"turn {self.place.turn_id!r} is pausing; it goes on when it is resumed",
            session_id=self.control.session_id,
        )

    async def open_gate(self, record: GatePreparedRecord) -> ev.Gate:
        self.stop_if_pausing()
        key_id, record = record.gate.id, self.records.with_free_id(record)
        if (tool := tool_var.get()) is not None:
            tool.inner[key_id] = None
        if (stand_in := self.control.stand_in) is None or record.gate.key in self.gates:
            return await self._store_gate(record, None)
        return await stand_in.open_gate(key_id, record.gate, partial(self._store_gate, record))

    async def _store_gate(
        self, record: GatePreparedRecord, answer: ev.GateResolved | None
    ) -> ev.Gate:
        control = self.control

        async def decide() -> ev.Gate:
            self.check_not_stopped()
            known = self.gates.get(record.gate.key)
            gate = (await gates.open_gate(control, record, known, answer)).gate
            if known is None or gate.id in control.state.gates:
                control.unseen_gates.add(gate.id)
            return gate

        return await control.in_order(decide)

    async def wait_for_answer(self, gate: ev.Gate) -> ev.GateResolved:
        control = self.control
        if control.stand_in is not None:
            await control.stand_in.wait_for_answer(gate)
        wait = Wait(tool_var.get(), lambda: gate.id in control.state.gates)
        with self.in_flight.waiting(wait):
            while gate.id in control.state.gates:
                self.check_running()
                await control.gates_changed.wait()
        self.check_running()
        if (answer := self._own_answer_to(gate)) is None:
            raise GateNotOpenError(
                f"gate {gate.id!r} was closed by a published event; close gates with answer()",
                session_id=control.session_id,
            )
        self.answers[gate.key] = answer
        self.records.answers_read.add(gate.id)
        control.unseen_gates.discard(gate.id)
        return answer

    def _own_answer_to(self, gate: ev.Gate) -> ev.GateResolved | None:
        """A copy: code may add to its arguments, and readers and the model share the original."""
        return copy.deepcopy(self.records.answer_to(gate.id))

    async def _begin(self, start: Callable[[], Awaitable[starts.Start]]) -> None:
        control = self.control
        control.check_open()
        if self.parent is not None:
            self.parent.check_not_stopped()
        begun = await start()
        try:
            await self._recall(begun)
            await control.commit(begun.events)
        except BaseException:
            control.followers.pop(self, None)
            raise
        self.message, self.resumed, self.place = begun.message, begun.resumed, begun.place
        self.by = self.parent.by if self.parent else begun.by
        self.context = self.parent.context if self.parent else begun.context or {}
        turn_id = self.place.turn_id
        self.steps, self._refusal = Steps(control, self.records, self.place), None
        control.runs[turn_id] = self
        for key, record in self.gates.items():
            if answer := self._own_answer_to(record.gate):
                self.answers[key] = answer
        for member in control.state.family(turn_id):
            control.unseen_gates.difference_update(member.gate_ids)
        control.unseen_gates.update(gate.id for gate in control.state.gates_under(turn_id))

    async def _recall(self, begun: starts.Start) -> None:
        """Before the start is stored, so that a read which fails leaves the turn as it was."""
        if self.parent is not None:
            self.records = self.parent.records
            return
        control, (_, turn_id, keys_of) = self.control, begun.place
        self.records = TurnRecords(control.journals, control.session_id, keys_of)
        control.followers[self] = self.records.committed
        if begun.resumed or keys_of != turn_id:
            await self.records.load(control.state.seq)
        if makers := [*control.journals.observers.values()]:
            self.observation = Observation(makers, turn_id, self.records.public_events(turn_id))
            control.followers[self.observation] = self.observation.committed

    async def _leave(self, error: BaseException | None) -> HarnessError | None:
        """A decision."""
        if self._refusal is not None:
            return self._refusal
        control, state, turn_id = self.control, self.control.state, self.place.turn_id
        gate_ids = [gate_id for turn in state.family(turn_id) for gate_id in turn.gate_ids]
        # An answer that came while the block was leaving must still be acted on.
        waiting = any(id_ in state.gates or id_ in control.unseen_gates for id_ in gate_ids)
        if self.pausing and not isinstance(error, Exception):
            waiting = True
        if not waiting:
            control.unseen_gates.difference_update(gate_ids)
        approvals = waiting_approvals(self.records, gate_ids)
        unused = None if error or waiting else self._unused_approval(approvals)
        del control.runs[turn_id]
        control.followers.pop(self, None)
        events = control.stop_runs(turn_id, interrupted_error(control, turn_id))
        events += self.steps.leftovers(partial=error is not None)
        self._refusal = self._misuse("its block has been left")
        control.gates_changed.ring()
        if self._is_worth_resuming(error):
            events += endings.suspend(state, turn_id, "cancelled", with_root=True)
        elif isinstance(failure := error or unused, Exception):
            events += endings.fail(state, turn_id, type(failure).__name__, describe(failure))
        elif error is not None and not self.pausing:
            events += endings.suspend(state, turn_id, "cancelled", with_root=self.root.pausing)
        elif waiting:
            events += self._pause(approvals)
        else:
            done = ev.TurnDone(loop_id=self.place.loop_id, turn_id=turn_id, output=self.output)
            events += endings.finish(state, turn_id, done)
        try:
            if events:
                await control.commit(events)
        except HarnessError as refusal:
            return refusal
        return unused

    def _unused_approval(self, approvals: list[ev.Gate]) -> ApprovalUnusedError | None:
        unread = [gate for gate in approvals if gate.id not in self.records.answers_read]
        if not (self.resumed and unread):
            return None
        return ApprovalUnusedError(
            f"turn {self.place.turn_id!r} was resumed and finished, but the call that the gate "
            f"with key {unread[0].key!r} approved never ran, and the code never asked for that "
            "answer; make model calls with turn.model(), so that a resumed turn gets the same "
            "reply and comes to the same question, and call a tool that runs a sub-agent with "
            "turn.repeatable(), so that it is entered again",
            session_id=self.control.session_id,
        )

    def _is_worth_resuming(self, error: BaseException | None) -> bool:
        """Trouble that may pass costs a turn no more than a kill would."""
        turns = self.control.state.turns
        own, root = turns.get(self.place.turn_id), turns.get(self.root.place.turn_id)
        return bool(own and root and (own.gated or root.resumable)) and may_pass(error)

    def _pause(self, approvals: list[ev.Gate]) -> list[Event]:
        """Code that read an approval and went on to pause need not read it again."""
        events = endings.suspend(self.control.state, self.place.turn_id, "cancelled")
        read = [gate.id for gate in approvals if gate.id in self.records.answers_read]
        if read and isinstance(events[-1], ev.TurnPaused):
            events[-1] = msgspec.structs.replace(events[-1], approvals_read=read)
        return events

    def _misuse(self, advice: str) -> TurnStateError:
        return TurnStateError(
            f"this turn is not running: {advice}", session_id=self.control.session_id
        )
