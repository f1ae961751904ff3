"""Noticing that a watched session's writer has died, and closing what it left open."""

import asyncio
from collections.abc import Awaitable, Callable

from harness_replay import _tasks
from harness_replay._ids import new_id
from harness_replay._tasks import log
from harness_replay.errors import HarnessError
from harness_replay.events.base import now
from harness_replay.journal.records import FenceRecord
from harness_replay.journal.state import SessionState
from harness_replay.live.feed import Feed
from harness_replay.session import endings, gates
from harness_replay.session.controller import Controller
from harness_replay.session.inbox import Inbox


async def take_over(control: Controller, inbox: Inbox) -> None:
    """Write the fence, close whatever a dead writer left open, and apply waiting requests."""
    session_id, state = control.session_id, control.state

    async def decide() -> None:
        if state.mid_turn:
            log.warning("session %r: recovering from a writer that died mid-turn", session_id)
        await control.commit([FenceRecord(new_id(), state.epoch + 1), *endings.recover(state)])
        await gates.expire(control)

    await control.ordered(decide)
    log.info("session %r: lease taken, epoch %d at seq %d", session_id, state.epoch, state.seq)
    if not state.idle:
        inbox.check_inbox()
        # A queued prompt can as well be withdrawn a moment later, so its start does not wait.
        if inbox.task is not None and (state.turns or state.gates):
            await _tasks.result_of(inbox.task)


def _needs_a_writer(state: SessionState) -> bool:
    return state.mid_turn or bool(state.overdue_gates(now()))


class Orphans:
    """Watched sessions that nobody writes. `recover` takes one's lease for a moment."""

    def __init__(self, recover: Callable[[str], Awaitable[None]]) -> None:
        self._recover = recover
        self._recovering: dict[str, asyncio.Task[None]] = {}
        self._closed = False

    def notice(self, session_id: str, feed: Feed, requested: bool) -> None:
        """Start a recovery if the session needs one, or if a request waits in its inbox."""
        if self._closed or session_id in self._recovering:
            return
        if requested or _needs_a_writer(feed.state):
            work = self._tend(session_id, feed, requested)
            self._recovering[session_id] = _tasks.background(work)

    async def aclose(self) -> None:
        self._closed = True
        for task in list(self._recovering.values()):
            await _tasks.stop(task)

    async def _tend(self, session_id: str, feed: Feed, requested: bool) -> None:
        try:
            await feed.refresh()  # The writer may have finished properly since the last read.
            if not feed.hub.closed and (requested or _needs_a_writer(feed.state)):
                await self._recover(session_id)
        except HarnessError as error:
            log.warning("session %r could not be recovered: %s", session_id, error)
        finally:
            del self._recovering[session_id]
