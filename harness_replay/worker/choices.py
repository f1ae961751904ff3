"""What a worker should do next with a session, and when. It does no I/O."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal, NamedTuple

from harness_replay.events.open_turns import OpenTurn, OpenTurns, QueuedTurn
from harness_replay.session.listing import ResumableTurn

Takes = Callable[[ResumableTurn], bool]

FIRST_BACKOFF_SECONDS = 0.5
LONGEST_BACKOFF_SECONDS = 60.0
# After this many attempts that ended in a crash, a turn may be what kills its process.
_CRASHES_TO_SUSPECT = 2


def backoff_seconds(failures: int) -> float:
    return min(FIRST_BACKOFF_SECONDS * 2.0 ** min(failures - 1, 30), LONGEST_BACKOFF_SECONDS)


class Choice(NamedTuple):
    """To "recover" is only to take the lease, which closes what a dead writer left open."""

    action: Literal["start", "resume", "give up", "recover"]
    turn_id: str = ""
    # In how many seconds it is due.
    delay: float = 0.0
    # It must not run beside another suspect, so that a further crash shows which one is to blame.
    suspect: bool = False


@dataclass(frozen=True)
class Chooser:
    name: str | None
    takes: Takes | None
    max_attempts: int

    def choose(self, session_id: str, state: OpenTurns, at: datetime) -> Choice | None:
        """For a session in which no code runs. None if nothing in it is for this worker."""
        ours = [turn for turn in state.roots() if self._is_ours(session_id, turn)]
        # Another agent's dead turn may have no worker left, and would hold our prompts up for ever.
        has_prompts = any(self._is_ours(session_id, queued) for queued in state.queue.values())
        if not all(turn.paused for turn in (state.roots() if has_prompts else ours)):
            return Choice("recover")
        choices = [self._for_paused(state, turn, at) for turn in ours if not turn.is_forked]
        if (queued := state.next_in_queue()) and self._is_ours(session_id, queued):
            choices.append(Choice("start", queued.id))
        return min(filter(None, choices), key=lambda choice: choice.delay, default=None)

    def _is_ours(self, session_id: str, turn: OpenTurn | QueuedTurn) -> bool:
        if turn.agent_name != self.name:
            return False
        offered = ResumableTurn(session_id=session_id, turn_id=turn.id, loop_id=turn.loop_id)
        return self.takes is None or self.takes(offered)

    def _for_paused(self, state: OpenTurns, turn: OpenTurn, at: datetime) -> Choice | None:
        if gates := state.gates_under(turn.id):
            deadlines = [gate.deadline for gate in gates if gate.deadline is not None]
            if len(deadlines) < len(gates):
                return None
            return Choice("resume", turn.id, max(0.0, (max(deadlines) - at).total_seconds()))
        if turn.attempts >= self.max_attempts:
            return Choice("give up", turn.id)
        if not turn.attempts or turn.resumed_at is None:
            return Choice("resume", turn.id)
        backoff = backoff_seconds(turn.attempts)
        delay = (turn.resumed_at + timedelta(seconds=backoff) - at).total_seconds()
        # Another machine's clock may be far ahead.
        delay = delay if 0 < delay <= 2 * backoff else 0.0
        crashes = turn.attempts >= _CRASHES_TO_SUSPECT and turn.pause_reason == "crashed"
        # A turn can also end its process tidily, as with `sys.exit`, which looks like a shutdown.
        is_last = turn.attempts >= self.max_attempts - 1
        return Choice("resume", turn.id, delay, crashes or is_last)
