"""The worker as an application sees it."""

import inspect
import math
from typing import Self

from harness_replay._ids import checked_seq
from harness_replay.harness import Harness, journals_of
from harness_replay.session.origins import checked_agent
from harness_replay.worker.choices import Chooser, Takes
from harness_replay.worker.crew import Crew, Settings
from harness_replay.worker.job import Agent

DRAIN_SECONDS = 30.0
MAX_ATTEMPTS = 5
MAX_RUNNING_TURNS = 1000


def checked_settings(
    agent: Agent,
    *,
    agent_name: str | None,
    takes: Takes | None,
    resumable: bool,
    drain_seconds: float,
    max_attempts: int,
    max_running_turns: int,
    poll_seconds: float,
) -> Settings:
    if not callable(agent):
        raise TypeError("agent must be an async function of one turn")
    if takes is not None and (not callable(takes) or inspect.iscoroutinefunction(takes)):
        raise TypeError("takes must be a plain function of one ResumableTurn, not an async one")
    if not 0 <= drain_seconds < math.inf:
        raise ValueError("drain_seconds must be zero or more seconds")
    if not poll_seconds > 0:
        raise ValueError("poll_seconds must be above zero")
    for what, count in (("max_attempts", max_attempts), ("max_running_turns", max_running_turns)):
        if checked_seq(count, what) == 0:
            raise ValueError(f"{what} must be at least 1")
    chooser = Chooser(checked_agent(agent_name), takes, max_attempts)
    return Settings(agent, chooser, resumable, drain_seconds, max_running_turns, poll_seconds)


class Worker:
    """Runs `await agent(turn)` for queued prompts and for paused turns. Use `async with`.

    Any number of workers, in any processes, can share a store. After a crash or a shutdown one of
    them runs the agent again from the top, and what the turn's keys have stored is not repeated.

    A worker takes the turns that were sent with its `agent_name`, unless `takes(turn)` says
    no, and runs up to `max_running_turns` at once. A turn that is resumed `max_attempts` times in
    a row without progress fails. Every `poll_seconds` it looks for the turns of workers that died.
    """

    def __init__(
        self,
        harness: Harness,
        agent: Agent,
        *,
        drain_seconds: float = DRAIN_SECONDS,
        max_attempts: int = MAX_ATTEMPTS,
        agent_name: str | None = None,
        takes: Takes | None = None,
        max_running_turns: int = MAX_RUNNING_TURNS,
        poll_seconds: float = 1.0,
    ) -> None:
        self._journals = journals_of(harness)
        self._harness = harness
        self._settings = checked_settings(
            agent,
            agent_name=agent_name,
            takes=takes,
            resumable=True,
            drain_seconds=drain_seconds,
            max_attempts=max_attempts,
            max_running_turns=max_running_turns,
            poll_seconds=poll_seconds,
        )
        self._crew: Crew | None = None

    async def __aenter__(self) -> Self:
        """Begin to take turns."""
        if self._crew is not None and not self._crew.closed:
            raise RuntimeError("this worker is running already; make another for more")
        await self._journals.backend.relay.start()
        self._crew = Crew(self._harness, self._settings)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Take no new turn, and pause each running one before its next model call or tool.

        Calls that are running get `drain_seconds` to finish, and are then cancelled. Safe to
        repeat. If cancelled, closing goes on.
        """
        if self._crew is not None:
            await self._crew.aclose()
