"""Turns that run in the background: started once, and resumed wherever they become ready."""

import asyncio
import contextlib
import contextvars
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, NamedTuple

from harness_replay import _tasks
from harness_replay._tasks import log
from harness_replay.errors import (
    HarnessError,
    IdempotencyCollisionError,
    LeaseHeldError,
    SessionClosedError,
    StoreClosedError,
    TurnExistsError,
    TurnInProgressError,
    TurnInterruptedError,
    TurnPausedError,
)
from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.events.messages import Message
from harness_replay.events.open_turns import OpenTurn
from harness_replay.harness import Harness, journals_of
from harness_replay.journal.records import EventRecord
from harness_replay.journal.state import load_state
from harness_replay.session import keys
from harness_replay.session.listing import ResumableTurn
from harness_replay.session.session import Session, controller_of
from harness_replay.session.turn import Turn
from harness_replay.web.limits import WebLimits
from harness_replay.web.problems import Refusal, shutting_down

Agent = Callable[[Turn], Awaitable[object]]
Resumes = Callable[[ResumableTurn], bool]

_LEASE_SECONDS = 5.0
_LEASE_TRY_SECONDS = 0.1
# How long a cancelled agent gets to leave its block.
_STOP_SECONDS = 3.0
# Looking for ready turns takes no more than about a twentieth of a worker's time.
_SWEEP_REST_FACTOR = 20


class Started(NamedTuple):
    event: ev.TurnStarted
    seq: int


async def _no_events() -> Sequence[Event]:
    return ()


class NewTurn(NamedTuple):
    session_id: str
    turn_id: str
    message: Message
    # End the open turn first, in the name of `by`.
    interrupt: bool = False
    by: str | None = None
    # Called under the lease; gives events to store with the start.
    events: Callable[[], Awaitable[Sequence[Event]]] = _no_events


async def find_start(harness: Harness, session_id: str, turn_id: str) -> Started | None:
    """Needs no lease, so it works while any worker runs the turn."""
    found = await journals_of(harness).find(session_id, keys.turn_started(turn_id))
    event = found.record.event if found and isinstance(found.record, EventRecord) else None
    return Started(event, found.seq) if found and isinstance(event, ev.TurnStarted) else None


async def open_turns(harness: Harness, session_id: str) -> list[OpenTurn]:
    """Without those of sub-agents."""
    return (await load_state(journals_of(harness), session_id)).roots()


class Runs:
    """One task for each turn that this process runs. It holds the session's lease meanwhile."""

    def __init__(
        self, harness: Harness, agent: Agent, resumes: Resumes | None, limits: WebLimits
    ) -> None:
        self._harness = harness
        self._agent = agent
        self._resumes = resumes
        self._limits = limits
        self._tasks: set[asyncio.Task[None]] = set()
        self._running: dict[asyncio.Task[Any] | None, Session] = {}
        # Sessions whose lease a task is waiting for. It looks again once it has the lease.
        self._resuming: set[str] = set()
        self._closed = False
        self._sweeper = self._detached(self._sweep())

    async def start(self, new: NewTurn) -> tuple[Started, bool]:
        """The turn's start, and whether this call made it. If cancelled, it may still start."""
        if (known := await self._known(new)) is None:
            await self._make_room()
            begun: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
            begun.add_done_callback(_tasks.ignore_outcome)
            run = self._spawn(self._run_new(new, begun))
            run.add_done_callback(lambda _: _refuse_if_pending(begun))
            made = await _tasks.result_of(begun)
            if (known := await self._known(new)) is not None:
                return known, made
            raise shutting_down()
        return known, False

    def wake(self, session_id: str) -> None:
        """Resume the session's turn here, if one is ready."""
        if not self._closed:
            self._spawn(self._run_ready(session_id))

    async def aclose(self) -> None:
        """A turn that has opened a gate is paused; any other ends as cancelled."""
        self._closed = True
        tasks, sessions = {self._sweeper, *self._tasks}, list(self._running.values())
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=_STOP_SECONDS)
        for session in sessions:  # Takes the turn from an agent that ignores its cancellation.
            await session.aclose()

    def _detached(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # A resumed turn has no request, so no turn may come to depend on one's context.
        return contextvars.Context().run(_tasks.background, work)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._detached(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _make_room(self) -> None:
        """At the limit, the turn that has waited longest for a person is paused."""
        while len(self._tasks) >= self._limits.running_turns:
            waiting = (task for task, session in self._running.items() if _only_waits(session))
            if (task := next(waiting, None)) is None:
                message = f"this worker runs its limit of {self._limits.running_turns} turns"
                raise Refusal(503, "TooManyTurns", f"{message}; try again")
            del self._running[task]
            task.cancel()
            await asyncio.wait((task,), timeout=_STOP_SECONDS)
        if self._closed:
            raise shutting_down()

    async def _known(self, new: NewTurn) -> Started | None:
        known = await find_start(self._harness, new.session_id, new.turn_id)
        if known is not None and known.event.message != new.message:
            raise IdempotencyCollisionError(
                f"turn {new.turn_id!r} was started with another prompt; use a new id",
                session_id=new.session_id,
                seq=known.seq,
            )
        return known

    async def _run_new(self, new: NewTurn, begun: asyncio.Future[bool]) -> None:
        try:
            if (session := await self._lease_for(new)) is None:
                begun.set_result(False)
                return
            async with session:
                events = await new.events()
                turn = session.turn(new.message, turn_id=new.turn_id, events=events)
                await self._drive(session, turn, lambda: begun.set_result(True))
        except TurnExistsError:
            begun.set_result(False)
        except Exception as error:
            if begun.done():
                raise
            begun.set_exception(error)
        else:
            self.wake(new.session_id)  # An answer may have come while the turn was pausing.

    async def _lease_for(self, new: NewTurn) -> Session | None:
        """None if a twin of this request has started the turn meanwhile."""
        harness, session_id = self._harness, new.session_id
        deadline = time.monotonic() + _LEASE_SECONDS
        while True:
            session = None
            with contextlib.suppress(LeaseHeldError):
                session = await harness.session(session_id, wait=_LEASE_TRY_SECONDS)
            try:
                # In this order: what is open now and is not ours must be in the way.
                turns = await open_turns(harness, session_id)
                if await self._known(new):
                    return None
                for turn in turns:
                    if turn.loop_id == ev.MAIN_LOOP:
                        await self._clear(turn, new)
                if session is not None:
                    leased, session = session, None
                    return leased
            finally:
                if session is not None:
                    await session.aclose()
            if time.monotonic() > deadline:
                raise LeaseHeldError.naming(session_id)

    async def _clear(self, turn: OpenTurn, new: NewTurn) -> None:
        if not new.interrupt:
            kind = TurnPausedError if turn.paused else TurnInProgressError
            raise kind(
                f"turn {turn.id!r} is {'paused' if turn.paused else 'running'}; "
                "let it end, or interrupt it",
                session_id=new.session_id,
            )
        await self._harness.interrupt(new.session_id, turn.id, by=new.by)

    async def _ready(self, session_id: str | None) -> list[ResumableTurn]:
        return list(filter(self._resumes, await self._harness.resumable_turns(session_id)))

    async def _run_ready(self, session_id: str) -> None:
        try:
            # Each call looks for itself: an earlier look may have just missed the last answer.
            if not await self._ready(session_id) or session_id in self._resuming:
                return
            self._resuming.add(session_id)
            try:
                session = await self._harness.session(session_id, wait=10 * _LEASE_TRY_SECONDS)
            finally:
                self._resuming.discard(session_id)
            async with session:
                # Another worker may have been first, and paused the turn at its next gate.
                ready = await self._ready(session_id)
                ran = bool(ready) and await self._drive(session, session.resume(ready[0].turn_id))
            if ran:
                self.wake(session_id)
        except (LeaseHeldError, StoreClosedError):
            pass  # The sweep comes back to it, if it is still ready then.
        except HarnessError as error:
            log.warning("session %r could not be resumed: %s", session_id, error)

    async def _drive(
        self, session: Session, turn: Turn, on_entry: Callable[[], None] = lambda: None
    ) -> bool:
        """Run the agent; True if it returned. Only a failure to enter the turn is raised."""
        task, entered = asyncio.current_task(), False
        try:
            async with turn:
                entered, self._running[task] = True, session
                on_entry()
                await self._agent(turn)
        except Exception as error:
            if not entered:
                raise
            if not isinstance(error, (TurnInterruptedError, SessionClosedError)):
                _log_failure(turn, error)
            return False
        finally:
            self._running.pop(task, None)
        return True

    async def _sweep(self) -> None:
        """Finds what a restart left, gates that expired, and answers given by other means."""
        while True:
            began = time.monotonic()
            try:
                for turn in await self._ready(None):
                    await self._make_room()
                    self.wake(turn.session_id)
            except StoreClosedError:
                return
            except Refusal:
                pass
            except Exception as error:
                log.warning("the search for ready turns failed: %r", error)
            rest = min(_SWEEP_REST_FACTOR * (time.monotonic() - began), 60)
            await asyncio.sleep(max(self._limits.resume_seconds, rest))


def _refuse_if_pending(begun: asyncio.Future[bool]) -> None:
    if not begun.done():
        begun.set_exception(shutting_down())


def _only_waits(session: Session) -> bool:
    turns = controller_of(session).state.turns.values()
    asking = any(gate.turn_id for gate in session.open_gates)
    return asking and not any(turn.running_tools for turn in turns)


def _log_failure(turn: Turn, error: Exception) -> None:
    # An exception's text may quote the conversation. The journal keeps it, as an internal event.
    log.error(
        "session %r: turn %r failed with %s; 'harness-replay replay --view internal' has its text"
        "\n%s",
        turn.session_id,
        turn.id,
        type(error).__name__,
        "".join(traceback.format_tb(error.__traceback__)).rstrip(),
    )
