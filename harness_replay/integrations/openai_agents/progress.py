"""What the model calls, the tools and the approvals of one run share."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from harness_replay import Turn
from harness_replay.integrations.openai_agents.items import Item
from harness_replay.integrations.openai_agents.notes import InnerRunNote, Thread
from harness_replay.integrations.openai_agents.recorder import Recorder
from harness_replay.seam import ModelClaim, ToolClaim, start_id

# The keys of an agent that is used as a tool begin with the key of that tool's call.
OUTERMOST = ""


@dataclass
class Progress:
    turn: Turn
    recorder: Recorder
    threads: dict[str, Thread]
    repeatable: frozenset[str]
    # The turn whose keys this one uses: itself, or its first attempt.
    first_attempt: str
    # By thread, the model call that has begun and has no stored reply.
    model_calls: dict[str, ModelClaim] = field(default_factory=dict)
    # By name and call id, the key of each call that was approved.
    approved: dict[tuple[str, str | None], str] = field(default_factory=dict)
    # By key, the calls whose end is yet to be reported: by a hook, or by the run going on.
    unreported: dict[str, ToolClaim] = field(default_factory=dict)
    # By key, the calls of agents that have stopped for an approval.
    suspended: dict[str, ToolClaim] = field(default_factory=dict)
    # By key, a count of the operations that a patch has applied.
    operations: defaultdict[str, Iterator[int]] = field(
        default_factory=lambda: defaultdict(itertools.count)
    )
    # The outputs of the outermost thread's last calls, whatever a handoff's filter does to them.
    outputs: list[Item] = field(default_factory=list)
    # The calls of its last reply.
    calls: list[Item] = field(default_factory=list)
    # A final answer that version 1 of the format stored, for the SDK to parse once more.
    v1_answer: list[Item] | None = None

    async def end_unreported(self, prefix: str = OUTERMOST) -> None:
        """A thread has got past its calls, so they have run to their ends."""
        for key in [key for key in self.unreported if key.startswith(prefix)]:
            await self.unreported.pop(key).finish(None)

    def give_up(self, *, pausing: bool) -> None:
        for model_call in self.model_calls.values():
            model_call.abandon()
        for claim in self.unreported.values():
            claim.abandon()
        for claim in self.suspended.values():
            claim.abandon(put_off=pausing)

    async def has_inner_run(self, prefix: str) -> bool:
        return await self.recorder.conversation.find(self._inner_run_id(prefix)) is not None

    async def note_inner_run(self, prefix: str) -> None:
        if not await self.has_inner_run(prefix):
            await self.turn.publish(InnerRunNote().event(event_id=self._inner_run_id(prefix)))

    def _inner_run_id(self, prefix: str) -> str:
        return start_id(f"{self.first_attempt}/openai_agents/{prefix}")


class Position(NamedTuple):
    """The run and the thread that the current task works for."""

    progress: Progress
    prefix: str

    @property
    def thread(self) -> Thread:
        return self.progress.threads.setdefault(self.prefix, Thread())


position: ContextVar[Position | None] = ContextVar("openai_agents_position", default=None)


@contextlib.contextmanager
def working_for(where: Position | None) -> Iterator[None]:
    token = position.set(where)
    try:
        yield
    finally:
        position.reset(token)
