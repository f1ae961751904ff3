"""Running an agent's code against a recording, one turn after another.

A turn that ran as recorded leaves its own records for the next to build on, so a change to what
it stores shows in a later request. After any other turn, the recorded ones take their place. That
keeps one difference from causing many, and brings along what no code can redo, such as a crash.
A turn's recorded notes may refer to those of earlier turns, so all of these are put back with it.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass

from harness_replay import _tasks
from harness_replay.events import types as ev
from harness_replay.session.session import Session, controller_of
from harness_replay.session.turn import Turn, run_of
from harness_replay.testing.differences import (
    Comparer,
    Difference,
    DivergenceError,
    NoRecordedRequestsError,
    listed,
)
from harness_replay.testing.recorded import (
    Contents,
    ModelAttempt,
    Question,
    RecordedTurn,
    ToolAttempt,
    has_request,
    recorded_turns,
    requests_of,
)
from harness_replay.testing.stage import stage_for
from harness_replay.testing.stand_in import TurnStandIn

Agent = Callable[[Turn], Awaitable[object]]


@dataclass(kw_only=True)
class RerunResult:
    """How much a re-run compared.

    `unchecked` counts the recorded calls and questions that it did not compare: those that a
    tool's own code made, unless `run_tools` names that tool, and model calls with no request.
    """

    turns: int = 0
    model_calls: int = 0
    tool_calls: int = 0
    questions: int = 0
    unchecked: int = 0


class Rerun:
    def __init__(
        self,
        contents: Contents,
        agent: Agent,
        comparer: Comparer,
        run_tools: Iterable[str],
        agent_name: str | None,
    ) -> None:
        if not callable(agent):
            raise TypeError("pass the agent's function, as in rerun(agent), without calling it")
        self._contents = contents
        self._agent = agent
        self._agent_name = agent_name
        self._comparer = comparer
        self._run_tools = frozenset(listed(run_tools, "run_tools"))
        self._requests = requests_of(contents)
        self._errors: dict[int, Exception] = {}
        self.result = RerunResult()
        self.differences: list[Difference] = []
        # By the seq of their notes.
        self.new_requests: dict[int, bytes] = {}

    async def run(self, *, all_differences: bool) -> None:
        session_id, records = self._contents.session_id, self._contents.records
        name = self._agent_name
        turns = [turn for turn in recorded_turns(records) if name in (None, turn.start.agent_name)]
        if not any(has_request(attempt) for turn in turns for attempt in turn.attempts):
            whose = "" if name is None else f" of the agent {name!r}"
            raise NoRecordedRequestsError(
                f"session {session_id!r} has no recorded requests{whose}; record one whose model "
                "calls go through turn.model() or an integration, with record_requests left on",
                session_id=session_id,
            )
        async with stage_for(self._contents) as stage:
            for turn in turns:
                await stage.move_to(turn.seq - 1)
                if await self._run_turn(stage.session, turn):
                    stage.keep_in_place_of(turn.last_seq)
                elif self.differences and not all_differences:
                    return
                else:
                    await stage.go_back()

    def error(self, differences: list[Difference]) -> DivergenceError:
        error = DivergenceError(differences, session_id=self._contents.session_id)
        raised = (self._errors.get(d.seq) for d in differences if d.path == "ending")
        error.__cause__ = next(filter(None, raised), None)
        return error

    async def _run_turn(self, session: Session, turn: RecordedTurn) -> bool:
        """True if its own records can stand for the recorded ones."""
        stand_in = controller_of(session).stand_in = TurnStandIn(
            turn, self._requests, self._comparer, self._run_tools, lambda: code.cancel()
        )
        # In a task of its own, so that it can be cancelled where the recording ends.
        code: asyncio.Task[object] = asyncio.create_task(self._play(session, turn))
        try:
            await asyncio.wait((code,))
        finally:
            await _tasks.stop(code)
        if stand_in.fault is not None:
            raise stand_in.fault
        error = None if code.cancelled() else code.exception()
        if not isinstance(error, (Exception, type(None))):
            raise error
        found = stand_in.judge_ending(error, None if code.cancelled() or error else code.result())
        kept = (difference for difference in found if not self._comparer.ignores(difference.path))
        self.differences += sorted(kept, key=lambda difference: difference.seq)
        self.new_requests |= stand_in.new_requests
        if error is not None:
            self._errors |= dict.fromkeys((difference.seq for difference in found), error)
        self._count(turn, stand_in)
        ran_whole = len(stand_in.used) == len(turn.attempts) and not stand_in.has_stopped
        is_done = isinstance(turn.ending, ev.TurnDone) and error is None
        is_done &= turn.id not in controller_of(session).state.turns
        return ran_whole and is_done and turn.stands_alone and not found

    async def _play(self, session: Session, recorded: RecordedTurn) -> object:
        """Gives the turn's output."""
        start, state = recorded.start, controller_of(session).state
        turn = session.turn(
            start.message,
            turn_id=recorded.id,
            loop_id=start.loop_id or ev.MAIN_LOOP,
            retry_of=start.retry_of,
            events=recorded.start_events,
            resumable=start.resumable,
            by=start.by,
            context=recorded.context,
            agent_name=start.agent_name,
        )
        async with turn:
            await self._agent(turn)
        # Code that opens a gate and returns gets its answer only when it is resumed.
        for _ in range(recorded.resumes):
            if recorded.id not in state.turns or state.gates_under(recorded.id):
                break
            async with session.resume(recorded.id) as turn:
                await self._agent(turn)
        return run_of(turn).output

    def _count(self, turn: RecordedTurn, stand_in: TurnStandIn) -> None:
        result, used = self.result, stand_in.used
        compared = [a for a in used if has_request(a) or not isinstance(a, ModelAttempt)]
        result.turns += 1
        result.model_calls += sum(isinstance(attempt, ModelAttempt) for attempt in compared)
        result.tool_calls += sum(isinstance(attempt, ToolAttempt) for attempt in compared)
        result.questions += sum(isinstance(attempt, Question) for attempt in compared)
        result.unchecked += len(turn.attempts) - len(compared)
