"""The sessions that one worker holds: which get a job, how many, and how they are let go."""

import asyncio
import contextlib
import sys
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from contextvars import Context
from typing import Any, NamedTuple

from harness_replay import _tasks
from harness_replay._tasks import log
from harness_replay.errors import (
    LeaseLostError,
    SessionClosedError,
    SessionDeletedError,
    StoreClosedError,
    is_transient,
)
from harness_replay.events.base import now
from harness_replay.harness import Harness, journals_of, leases_of
from harness_replay.journal.state import SessionState
from harness_replay.session import gates
from harness_replay.session.session import Session, controller_of
from harness_replay.worker.choices import Choice, Chooser, backoff_seconds
from harness_replay.worker.job import Agent, Job
from harness_replay.worker.scout import Scout

# How long a cancelled agent gets to leave its block.
_STOP_SECONDS = 3.0
# A resumable turn that has waited this long for a person is paused, and then costs nothing.
_HOLD_SECONDS = 5.0
# A suspect that has run this long without a crash no longer keeps other suspects waiting.
_PROBATION_SECONDS = 60.0
# How often to ask again for room while sessions wait for it, and how often for all else.
_RECHECK_SECONDS = 0.1
_TICK_SECONDS = 0.5
_LOOKS_AT_ONCE = 8
# Timers run on the monotonic clock and deadlines on the wall clock, which may jump.
_LONGEST_TIMER_SECONDS = 3600.0
# A turn holds a journal, and perhaps a model's connection and a client's. The rest is for others.
_DESCRIPTORS_PER_TURN = 4


Work = Callable[[Job], Coroutine[Any, Any, None]]


class Settings(NamedTuple):
    agent: Agent
    chooser: Chooser
    resumable: bool
    drain_seconds: float
    max_running_turns: int
    poll_seconds: float


def _turns_that_fit() -> int:
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if limit < 0 else max(1, limit // _DESCRIPTORS_PER_TURN)


class Crew:
    def __init__(self, harness: Harness, settings: Settings) -> None:
        self.settings = settings
        self.closed = False
        self._journals = journals_of(harness)
        self._leases = leases_of(harness)
        self._jobs: dict[Job, asyncio.Task[None]] = {}
        # Sessions to look at, and those that have work and wait for room. Both oldest first.
        self._wanted: dict[str, None] = {}
        self._backlog: dict[str, None] = {}
        # Those that a job of ours is trying to open or holds, and if they were found meanwhile.
        self._taken: dict[str, bool] = {}
        self._failures: Counter[str] = Counter()
        self._waiting_since: dict[Job, float] = {}
        self._next_check = 0.0
        self._suspect: tuple[Job, float] | None = None
        self._to_look, self._to_staff = asyncio.Event(), asyncio.Event()
        self._closing: asyncio.Task[None] | None = None
        # A resumed turn has no caller, so no turn may come to depend on one's context.
        detached = Context().run
        self._scout = detached(
            Scout, self._journals, self._leases.notices, settings.poll_seconds, self.wake
        )
        loops = [self._staff(), *(self._look() for _ in range(_LOOKS_AT_ONCE))]
        self._loops = [detached(_tasks.background, loop) for loop in loops]

    def wake(self, session_id: str) -> None:
        """Run the session's next turn here, if it has one that is ready."""
        if session_id in self._taken:
            self._taken[session_id] = True
        elif session_id not in self._backlog:
            self._wanted[session_id] = None
            self._to_look.set()

    async def take_at_once(self, session_id: str) -> None:
        """`wake`, whether there is room or not."""
        if session_id not in self._taken and await self._has_work(session_id):
            await self.make_room()
            self._assign(session_id)

    async def make_room(self) -> bool:
        """For a turn that a caller starts. False if `max_running_turns` turns are at work."""
        while len(self._jobs) >= self._capacity() and (paused := self._pause_a_waiting_turn()):
            await asyncio.wait((paused,), timeout=_STOP_SECONDS)
        return len(self._jobs) < self.settings.max_running_turns

    def hire(self, session_id: str, work: Work) -> asyncio.Task[None]:
        """Give a job to work that takes the session's lease itself."""
        job = Job(session_id, self.settings.agent, resumable=self.settings.resumable)

        def ended(_: object) -> None:
            del self._jobs[job]
            self._waiting_since.pop(job, None)
            self._to_staff.set()

        task = self._jobs[job] = Context().run(_tasks.background, work(job))
        task.add_done_callback(ended)
        self._to_staff.set()
        return task

    async def aclose(self) -> None:
        if self._closing is None:
            self.closed = True
            if self.settings.drain_seconds:
                self._drain()
            self._closing = _tasks.start(self._close())
        await _tasks.cleanup(self._closing)

    # Looking

    async def _look(self) -> None:
        """Reads a session without its lease, so that one with nothing to do is left untouched."""
        while True:
            while not self._wanted:
                self._to_look.clear()
                await self._to_look.wait()
            del self._wanted[session_id := next(iter(self._wanted))]
            with self._coming_back_after_trouble(session_id):
                if await self._has_work(session_id):
                    self._backlog[session_id] = None
                    self._to_staff.set()

    async def _has_work(self, session_id: str) -> bool:
        heads = await self._journals.reader.heads([session_id], checkpoints=True)
        if (head := heads.get(session_id)) is None or head.deleted:
            return False
        if head.held:
            self._scout.await_release(session_id)
            return False
        state = SessionState.from_checkpoint(head.checkpoint)
        if not (head.current and state.seq):
            await state.catch_up(self._journals, session_id)
        return self._due(session_id, state) is not None

    def _due(self, session_id: str, state: SessionState) -> Choice | None:
        """What to do now. For what is due later, it sets a reminder."""
        choice = self.settings.chooser.choose(session_id, state, now())
        if choice is None:
            self._failures.pop(session_id, None)
            return None
        must_wait = choice.suspect and self._has_suspect()
        if delay := choice.delay or (_TICK_SECONDS if must_wait else 0):
            self._scout.remind(session_id, min(delay, _LONGEST_TIMER_SECONDS))
            return None
        return choice

    def _has_suspect(self) -> bool:
        if self._suspect is None:
            return False
        job, since = self._suspect
        cleared = job.run is not None and not job.attempts
        return not cleared and time.monotonic() - since < _PROBATION_SECONDS

    @contextlib.contextmanager
    def _coming_back_after_trouble(self, session_id: str) -> Iterator[None]:
        try:
            yield
        except (SessionDeletedError, StoreClosedError):
            self._failures.pop(session_id, None)
        except Exception as error:
            self._failures[session_id] += 1
            if self._failures[session_id] == 1:
                log.warning(
                    "session %r could not be run, and is tried again: %r", session_id, error
                )
            seconds = backoff_seconds(self._failures[session_id])
            if is_transient(error) or isinstance(error, (LeaseLostError, SessionClosedError)):
                seconds = min(seconds, self.settings.poll_seconds)
            self._scout.remind(session_id, seconds)

    # Working

    async def _staff(self) -> None:
        """Gives jobs to the backlog as room allows, and lets go of turns that only wait."""
        while True:
            self._to_staff.clear()
            self._pause_long_waits()
            while self._backlog and len(self._jobs) < self._capacity():
                self._assign(next(iter(self._backlog)))
            leaving = sum(bool(job.run and job.run.pausing) for job in self._jobs if self._backlog)
            for _ in range(len(self._backlog) - leaving):
                if not self._pause_a_waiting_turn():
                    break
            seconds = _RECHECK_SECONDS if self._backlog else _TICK_SECONDS if self._jobs else None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._to_staff.wait()

    def _assign(self, session_id: str) -> None:
        self._backlog.pop(session_id, None)
        if session_id in self._taken:
            self._taken[session_id] = True
        elif not self.closed:
            self._taken[session_id] = False
            self.hire(session_id, self._take)

    async def _take(self, job: Job) -> None:
        session_id = job.session_id
        try:
            with self._coming_back_after_trouble(session_id):
                if (session := await self._leases.try_open(session_id)) is None:
                    self._scout.await_release(session_id)
                    return
                async with session:
                    job.session = session
                    await self._run_turns(job, session)
                self._failures.pop(session_id, None)
        finally:
            if self._taken.pop(session_id) and session_id not in self._failures:
                self.wake(session_id)

    async def _run_turns(self, job: Job, session: Session) -> None:
        """It keeps the lease from one turn to the next, unless other sessions wait for room."""
        control = controller_of(session)
        while not self.closed:
            await control.in_order(lambda: gates.expire(control))
            choice = self._due(session.id, control.state)
            if choice is None or choice.action == "recover":
                return
            if choice.suspect:
                self._suspect = (job, time.monotonic())
            try:
                await job.carry_out(session, choice)
            finally:
                if self._suspect is not None and self._suspect[0] is job:
                    self._suspect = None
            if self._backlog:
                return

    def _capacity(self) -> int:
        return min(self.settings.max_running_turns, _turns_that_fit())

    def _pause_a_waiting_turn(self) -> asyncio.Task[None] | None:
        """The one that began first. Gives its job's task."""
        for job, task in self._jobs.items():
            if job.run and not job.run.pausing and job.run.pause_if_waiting():
                return task
        return None

    def _pause_long_waits(self) -> None:
        at = time.monotonic()
        if at < self._next_check:
            return
        self._next_check = at + _TICK_SECONDS
        for job in self._jobs:
            if not (job.run and self.settings.resumable and job.run.only_waits):
                self._waiting_since.pop(job, None)
            elif at - self._waiting_since.setdefault(job, at) >= _HOLD_SECONDS:
                # A paused turn goes on only when all its gates have closed.
                state = job.run.control.state
                if len(state.gates_under(job.run.place.turn_id)) == 1:
                    job.run.pause_if_waiting()

    def _drain(self) -> None:
        for job in self._jobs:
            job.drain()

    async def _close(self) -> None:
        await self._scout.aclose()
        for loop in self._loops:
            await _tasks.stop(loop)
        deadline = time.monotonic() + self.settings.drain_seconds
        while self._jobs and (left := deadline - time.monotonic()) > 0:
            await asyncio.wait(self._jobs.values(), timeout=min(left, _TICK_SECONDS))
            self._drain()  # A turn that has opened a gate since can now be paused.
        jobs = dict(self._jobs)
        for job, task in jobs.items():
            (job if job.run else task).cancel()
        if jobs:
            await asyncio.wait(jobs.values(), timeout=_STOP_SECONDS)
        # Takes the turn from an agent that ignores its cancellation.
        await asyncio.gather(*(job.session.aclose() for job in jobs if job.session))
