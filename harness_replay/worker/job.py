"""A worker's hold on one session: running its turns, one after another."""

import asyncio
import contextlib
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial

from harness_replay import _tasks
from harness_replay._tasks import log
from harness_replay.errors import (
    HarnessError,
    LeaseLostError,
    NothingToResumeError,
    ReplayError,
    SessionClosedError,
    TurnInterruptedError,
    is_transient,
    may_pass,
)
from harness_replay.events import types as ev
from harness_replay.session import endings, starts
from harness_replay.session.raised import describe
from harness_replay.session.run import TurnRun
from harness_replay.session.session import Session, controller_of
from harness_replay.session.turn import Turn, run_of
from harness_replay.worker.choices import Choice

Agent = Callable[[Turn], Awaitable[object]]

# The `error` of a turn that was given up. Part of the stored format.
GAVE_UP = "TooManyAttemptsError"
# For a queued prompt that the disk fails to give. It has no attempts yet that could be counted.
_TRIES_TO_START = 3
# How long a session is kept open for tools that have outlived their turn.
_STRAGGLER_SECONDS = 30.0


class Job:
    def __init__(self, session_id: str, agent: Agent, *, resumable: bool) -> None:
        self.session_id = session_id
        self.session: Session | None = None
        # While the agent runs.
        self.run: TurnRun | None = None
        self._agent = agent
        self._resumable = resumable
        self._agent_task: asyncio.Task[None] | None = None
        self._draining = False
        self._failed_starts: Counter[str] = Counter()

    @property
    def attempts(self) -> int:
        """How often the running turn has been resumed since it last made progress."""
        turn = self.run and self.run.control.state.turns.get(self.run.place.turn_id)
        return turn.attempts if turn else 0

    def drain(self) -> None:
        """A turn that could not be resumed is left to run on."""
        self._draining = True
        if run := self.run:
            turn = run.control.state.turns.get(run.place.turn_id)
            if turn is not None and turn.outlives_its_code:
                run.in_flight.drain()

    def cancel(self) -> None:
        if self._agent_task is not None:
            self._agent_task.cancel()

    async def carry_out(self, session: Session, choice: Choice) -> None:
        control, turn_id = controller_of(session), choice.turn_id
        if choice.action == "give up":
            await self._give_up(session, turn_id)
            return
        turn = session.resume(turn_id)
        if choice.action == "start":
            start = partial(starts.queued_turn, control, turn_id, self._resumable)
            turn = Turn(TurnRun(control, start))
        try:
            await self.drive(turn)
        except (NothingToResumeError, TurnInterruptedError):
            pass  # Someone ended it first.
        except HarnessError as error:
            if is_transient(error) or isinstance(error, (LeaseLostError, SessionClosedError)):
                raise
            self._failed_starts[turn_id] += 1
            is_early = self._failed_starts[turn_id] < _TRIES_TO_START
            if choice.action == "start" and is_early and may_pass(error):
                return
            log.warning("session %r: turn %r cannot be run: %s", session.id, turn_id, error)
            await control.in_order(partial(_note_refusal, session, turn_id, error))

    async def drive(self, turn: Turn, on_entry: Callable[[], object] = lambda: None) -> None:
        """Only a failure to enter the turn is raised."""
        # In a task of its own: the agent may let a cancellation out, or set context variables.
        task = self._agent_task = _tasks.start(self._drive(turn, on_entry))
        try:
            await asyncio.wait((task,))
        finally:
            self._agent_task = None
            task.cancel()
        await _wait_for_stragglers(run_of(turn))
        if not task.cancelled():
            task.result()

    async def _drive(self, turn: Turn, on_entry: Callable[[], object]) -> None:
        entered = False
        try:
            async with turn:
                entered, self.run = True, run_of(turn)
                on_entry()
                if self._draining:
                    self.drain()
                await self._agent(turn)
        except Exception as error:
            if not entered:
                raise
            _log_end(turn, error)
        finally:
            self.run = None

    async def _give_up(self, session: Session, turn_id: str) -> None:
        control = controller_of(session)

        async def decide() -> None:
            if turn := control.state.turns.get(turn_id):
                problem = (
                    f"turn {turn_id!r} was resumed {turn.attempts} times in a row without "
                    "progress, so it is given up; mend the cause, then retry it"
                )
                detail = f"{GAVE_UP}: {problem}"
                await control.commit(endings.fail(control.state, turn_id, GAVE_UP, detail))
                log.error("session %r: %s", session.id, problem)

        await control.in_order(decide)


async def _wait_for_stragglers(run: TurnRun) -> None:
    """When one branch of a `gather` raises, the others run on. A retry needs their outcomes."""
    if run.in_flight and not run.control.closing:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STRAGGLER_SECONDS):
                await run.in_flight.side_effects_ended()


async def _note_refusal(session: Session, turn_id: str, error: HarnessError) -> None:
    """A paused turn whose records cannot be read uses up an attempt: they may yet be restored."""
    control = controller_of(session)
    state, turn = control.state, control.state.turns.get(turn_id)
    if turn is not None and isinstance(error, ReplayError):
        attempt = (ev.TurnResumed, ev.TurnPaused)
        await control.commit([kind(loop_id=turn.loop_id, turn_id=turn_id) for kind in attempt])
    elif turn is not None or turn_id in state.queue:
        await control.commit(endings.fail(state, turn_id, type(error).__name__, describe(error)))


def _log_end(turn: Turn, error: Exception) -> None:
    if isinstance(error, (TurnInterruptedError, SessionClosedError)):
        return
    # An exception's text may quote the conversation. The journal keeps it, as an internal event.
    place = (turn.session_id, turn.id, type(error).__name__)
    if turn.id in run_of(turn).control.state.turns and (
        may_pass(error) or isinstance(error, LeaseLostError)
    ):
        log.warning("session %r: turn %r was stopped by %s", *place)
        return
    log.error(
        "session %r: turn %r failed with %s; 'harness-replay replay --view internal' has its text"
        "\n%s",
        *place,
        "".join(traceback.format_tb(error.__traceback__)).rstrip(),
    )
