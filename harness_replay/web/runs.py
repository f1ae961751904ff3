"""Turns that requests start. They run in the background, on the app's own worker or others."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from starlette.requests import Request

from harness_replay import _tasks
from harness_replay.errors import (
    HarnessError,
    IdempotencyCollisionError,
    LeaseHeldError,
    TurnExistsError,
    TurnInProgressError,
    TurnPausedError,
)
from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.events.messages import Message
from harness_replay.events.open_turns import OpenTurn, OpenTurns
from harness_replay.harness import Harness, journals_of, leases_of
from harness_replay.journal.records import EventRecord
from harness_replay.journal.state import load_state
from harness_replay.session import keys, queue, starts
from harness_replay.session.origins import Beginning as Started
from harness_replay.session.origins import find_beginning
from harness_replay.session.session import Session, controller_of
from harness_replay.session.updates import Update, opening_update
from harness_replay.web.problems import Refusal, shutting_down
from harness_replay.worker.crew import Crew, Settings
from harness_replay.worker.job import Job

__all__ = ["Context", "NewTurn", "Running", "Runs", "Started", "find_start", "open_turns"]

Context = Callable[[Request], Awaitable[Mapping[str, Any] | None]]

_LEASE_SECONDS = 5.0
_LEASE_TRY_SECONDS = 0.1


class Running(NamedTuple):
    """How an app runs its agent."""

    # None if it only queues prompts, for workers in other processes.
    settings: Settings | None
    agent_name: str | None
    queues: bool
    context: Context | None


class NewTurn(NamedTuple):
    session_id: str
    turn_id: str
    message: Message
    # End the open turn and withdraw the queued ones first, in the name of `by`.
    interrupt: bool = False
    by: str | None = None
    context: Mapping[str, Any] | None = None
    # Called under the lease; gives events to store with the start. Such a turn waits for none.
    events: Callable[[], Awaitable[Sequence[Event]]] | None = None
    # Who owns the session if this is its first message. Without one, the sender does.
    owner: str | None = None

    @property
    def opening(self) -> Update:
        return opening_update(self.message.text, self.by if self.owner is None else self.owner)


async def find_start(harness: Harness, session_id: str, turn_id: str) -> Started | None:
    """The turn's `TurnStarted` or, until it has one, its `TurnQueued`. Needs no lease."""
    journals = journals_of(harness)
    found = await journals.find(session_id, keys.turn_started(turn_id))
    event = found.record.event if found and isinstance(found.record, EventRecord) else None
    if found and isinstance(event, ev.TurnStarted):
        return Started(event, found.seq)
    return await find_beginning(journals, session_id, turn_id)


async def open_turns(harness: Harness, session_id: str) -> list[OpenTurn]:
    """Without those of sub-agents."""
    return (await load_state(journals_of(harness), session_id)).roots()


class Runs:
    def __init__(self, harness: Harness, running: Running) -> None:
        self.queues = running.queues
        self._harness = harness
        self._context = running.context
        self._agent_name = running.agent_name
        self._crew = running.settings and Crew(harness, running.settings)
        self._waking: set[asyncio.Task[None]] = set()

    async def context_of(self, request: Request) -> Mapping[str, Any] | None:
        return None if self._context is None else await self._context(request)

    async def start(self, new: NewTurn) -> tuple[Started, bool]:
        """The turn's first event, and whether this call stored it.

        If cancelled, it may still start.
        """
        if (known := await self._known(new)) is not None:
            return known, False
        made = await self._start_or_queue(new)
        if (known := await self._known(new)) is None:
            raise shutting_down()
        return known, made

    def wake(self, session_id: str) -> None:
        """After an answer. The turn had been let in before, so it goes on even at the limit."""

        async def resume(crew: Crew) -> None:
            with contextlib.suppress(HarnessError):  # The worker comes to it in its own time.
                if await self._harness.resumable_turns(session_id):
                    await crew.take_at_once(session_id)

        if self._crew is not None and not self._crew.closed:
            self._waking.add(task := _tasks.background(resume(self._crew)))
            task.add_done_callback(self._waking.discard)

    async def aclose(self) -> None:
        """A turn that is resumable or has opened a gate is paused; any other ends as cancelled."""
        for task in self._waking:
            task.cancel()
        if self._crew is not None:
            await self._crew.aclose()

    def _may_wait(self, new: NewTurn) -> bool:
        return self.queues and new.events is None

    async def _start_or_queue(self, new: NewTurn) -> bool:
        crew, may_wait = self._crew, self._may_wait(new)
        if crew is None and not may_wait:
            return await self._queue_with_events(new)
        has_room = crew is not None and await crew.make_room()
        if crew is not None and crew.closed:
            raise shutting_down()
        if crew is not None and has_room:
            try:
                return await self._start_here(crew, new)
            except (TurnInProgressError, TurnPausedError, LeaseHeldError):
                if not may_wait:
                    raise
        elif crew is not None and not may_wait:
            message = f"this worker runs its limit of {crew.settings.max_running_turns} turns"
            raise Refusal(503, "TooManyTurns", f"{message}; try again")
        elif new.interrupt:
            await self._clear(await load_state(journals_of(self._harness), new.session_id), new)
        await leases_of(self._harness).update(new.session_id, new.opening)
        await self._harness.send(
            new.session_id,
            new.message,
            turn_id=new.turn_id,
            by=new.by,
            context=new.context,
            agent_name=self._agent_name,
        )
        return True

    async def _queue_with_events(self, new: NewTurn) -> bool:
        """At the head of an empty queue, so that no other turn comes between it and its events."""
        journals = journals_of(self._harness)
        send = queue.prompt(
            journals,
            new.session_id,
            new.turn_id,
            new.message,
            new.by,
            new.context,
            self._agent_name,
        )
        if (session := await self._lease_for(new)) is None:
            return False
        async with session:
            events = () if new.events is None else await new.events()
            await session.publish(
                *send.events(), *starts.stamped(events, ev.MAIN_LOOP, new.turn_id)
            )
        return True

    async def _start_here(self, crew: Crew, new: NewTurn) -> bool:
        begun: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        begun.add_done_callback(_tasks.ignore_outcome)
        run = crew.hire(new.session_id, partial(self._run, new, crew.settings.resumable, begun))
        run.add_done_callback(lambda _: _refuse_if_pending(begun))
        return await _tasks.result_of(begun)

    async def _known(self, new: NewTurn) -> Started | None:
        known = await find_beginning(journals_of(self._harness), new.session_id, new.turn_id)
        if known is not None and known.event.message != new.message:
            raise IdempotencyCollisionError(
                f"turn {new.turn_id!r} was started with another prompt; use a new id",
                session_id=new.session_id,
                seq=known.seq,
            )
        return known

    async def _run(
        self, new: NewTurn, resumable: bool, begun: asyncio.Future[bool], job: Job
    ) -> None:
        try:
            if (session := await self._lease_for(new)) is None:
                begun.set_result(False)
                return
            async with session:
                job.session = session
                opening = new.opening.notes(controller_of(session).state)
                turn = session.turn(
                    new.message,
                    turn_id=new.turn_id,
                    events=[*opening, *(() if new.events is None else await new.events())],
                    resumable=resumable,
                    by=new.by,
                    context=new.context,
                    agent_name=self._agent_name,
                )
                await job.drive(turn, lambda: begun.set_result(True))
        except TurnExistsError:
            begun.set_result(False)
        except Exception as error:
            if begun.done():
                raise
            begun.set_exception(error)

    async def _lease_for(self, new: NewTurn) -> Session | None:
        """None if a twin of this request has started the turn meanwhile."""
        harness, session_id = self._harness, new.session_id
        # A prompt that can be queued need not wait for the lease.
        patient = new.interrupt or not self._may_wait(new)
        deadline = time.monotonic() + patient * _LEASE_SECONDS
        while True:
            session = None
            with contextlib.suppress(LeaseHeldError):
                session = await harness.session(session_id, wait=patient * _LEASE_TRY_SECONDS)
            try:
                # In this order: what is open now and is not ours must be in the way.
                state = await load_state(journals_of(harness), session_id)
                if await self._known(new):
                    return None
                await self._clear(state, new)
                if session is not None:
                    leased, session = session, None
                    return leased
            finally:
                if session is not None:
                    await session.aclose()
            if time.monotonic() >= deadline:
                raise LeaseHeldError.naming(session_id)

    async def _clear(self, state: OpenTurns, new: NewTurn) -> None:
        in_the_way = {
            turn.id: "paused" if turn.paused else "running"
            for turn in state.roots()
            if turn.loop_id == ev.MAIN_LOOP
        } | dict.fromkeys(state.queue, "queued")
        if in_the_way and not new.interrupt:
            turn_id, status = next(iter(in_the_way.items()))
            raise (TurnPausedError if status == "paused" else TurnInProgressError)(
                f"turn {turn_id!r} is {status}; let it end, or interrupt it",
                session_id=new.session_id,
            )
        for turn_id in reversed(in_the_way):  # Or the end of one would start the next.
            await self._harness.interrupt(new.session_id, turn_id, by=new.by)


def _refuse_if_pending(begun: asyncio.Future[bool]) -> None:
    if not begun.done():
        begun.set_exception(shutting_down())
