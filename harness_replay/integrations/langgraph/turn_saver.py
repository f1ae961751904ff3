"""The checkpointer of one run, which reads and writes through the run's turn."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Self

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

import harness_replay as hr
from harness_replay import seam
from harness_replay.integrations.langgraph.saver import MakeNote, ThreadSaver
from harness_replay.integrations.langgraph.thread import NOTES, Thread


class Place:
    """Where a run is in its thread. LangGraph copies savers, and the copies share this."""

    def __init__(self, thread: Thread) -> None:
        self.thread = thread
        # The checkpoint that the run goes on from, which need not be the thread's last.
        self.head: str | None = None
        self.on_checkpoint: Callable[[str, Checkpoint, str | None], Awaitable[None]] | None = None
        self.lock = asyncio.Lock()
        self.failure: Exception | None = None


class TurnSaver(ThreadSaver):
    def __init__(self, turn: hr.Turn, thread: Thread, serde: SerializerProtocol | None) -> None:
        super().__init__(serde)
        self._turn = turn
        self.place = Place(thread)

    @classmethod
    @contextlib.asynccontextmanager
    async def of(cls, turn: hr.Turn, serde: SerializerProtocol | None) -> AsyncIterator[Self]:
        async with seam.Conversation(turn).fold(Thread, *NOTES) as thread:
            saver = cls(turn, thread, serde)
            try:
                yield saver
            finally:  # A cancelled graph may have left writes under way.
                await asyncio.shield(asyncio.gather(*saver._writing, return_exceptions=True))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        names = config["configurable"]
        if not (names.get("checkpoint_ns") or names.get("checkpoint_id")):
            if self.place.head is None:
                return None
            config = self.place.thread.config("", self.place.head)
        return await super().aget_tuple(config)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        stored = await super().aput(config, checkpoint, metadata, new_versions)
        if not (ns := stored["configurable"]["checkpoint_ns"]):
            self.place.head = checkpoint["id"]
        if self.place.on_checkpoint is not None:
            await self.place.on_checkpoint(ns, checkpoint, metadata.get("source"))
        return stored

    async def _read(self, thread_id: str) -> Thread:
        return self.place.thread

    async def _write(self, thread_id: str, make: MakeNote) -> None:
        place, turn = self.place, self._turn
        async with place.lock:
            if place.failure is not None:  # The thread has pieces that the journal may lack.
                raise place.failure
            try:
                await place.thread.write(make, turn.publish, turn.loop_id, turn.id)
            except Exception as error:
                place.failure = error
                raise
