"""LangGraph's checkpointer interface over a journal."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from typing import Any, NoReturn
from weakref import WeakValueDictionary

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

import harness_replay as hr
from harness_replay import operations, seam
from harness_replay.integrations.langgraph.thread import NOTES, Stored, Thread

_PAGE = 100

MakeNote = Callable[[Thread, bool], Stored]


class ThreadSaver(BaseCheckpointSaver[int]):
    """The interface, given a way to read a thread and a way to add a note to it."""

    def __init__(self, serde: SerializerProtocol | None) -> None:
        super().__init__(serde=serde)
        self._writing: set[asyncio.Task[None]] = set()

    async def _read(self, thread_id: str) -> Thread:
        raise NotImplementedError

    async def _write(self, thread_id: str, make: MakeNote) -> None:
        raise NotImplementedError

    def _thread_ids(self) -> AsyncIterator[str]:
        raise NotImplementedError

    async def _whole(self, writing: Coroutine[Any, Any, None]) -> None:
        """A write goes on if it is cancelled, since the next one builds on its pieces."""
        task = asyncio.create_task(writing)
        self._writing.add(task)
        task.add_done_callback(self._writing.discard)
        await asyncio.shield(task)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """The checkpoint that `config` names, or else the thread's last. None if there is none."""
        names = config["configurable"]
        thread = await self._read(str(names["thread_id"]))
        saved = thread.find(names.get("checkpoint_ns", ""), names.get("checkpoint_id") or None)
        return saved and await asyncio.to_thread(thread.load, self.serde, saved)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        """A thread's checkpoints, newest first. With no thread, it reads every session."""
        names = (config or {}).get("configurable", {})
        end = (before or {}).get("configurable", {}).get("checkpoint_id")
        count = itertools.count(1)
        if limit is not None and limit < 1:
            return
        given = [str(names["thread_id"])] if "thread_id" in names else None
        for thread_id in given or [thread_id async for thread_id in self._thread_ids()]:
            thread = await self._read(thread_id)
            for saved in thread.newest_first(names.get("checkpoint_ns")):
                id_ = saved.note.id
                if (end and id_ >= end) or (names.get("checkpoint_id") or id_) != id_:
                    continue
                if filter:
                    metadata = await asyncio.to_thread(thread.metadata, self.serde, saved)
                    if any(metadata.get(key) != value for key, value in filter.items()):
                        continue
                yield await asyncio.to_thread(thread.load, self.serde, saved)
                if next(count) == limit:
                    return

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        """Store a checkpoint durably. If this is cancelled, it is stored all the same."""
        names = config["configurable"]

        def make(thread: Thread, in_turn: bool) -> Stored:
            return thread.checkpoint_note(
                self.serde, in_turn, config, checkpoint, metadata, new_versions
            )

        await self._whole(self._write(str(names["thread_id"]), make))
        place = {"thread_id": names["thread_id"], "checkpoint_ns": names.get("checkpoint_ns", "")}
        return {"configurable": place | {"checkpoint_id": checkpoint["id"]}}

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        """Store a task's writes durably. If this is cancelled, they are stored all the same."""
        given = list(writes)

        def make(thread: Thread, in_turn: bool) -> Stored:
            return thread.writes_note(self.serde, in_turn, config, given, task_id, task_path)

        await self._whole(self._write(str(config["configurable"]["thread_id"]), make))

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        """The journal is asynchronous, so this raises `NotImplementedError`."""
        raise NotImplementedError(
            "JournalSaver is asynchronous; use the graph's ainvoke, astream or aget_state"
        )

    get_tuple = list = put = put_writes = delete_thread = _refuse


class _Snapshot(ThreadSaver):
    def __init__(self, thread: Thread, serde: SerializerProtocol) -> None:
        super().__init__(serde)
        self._thread = thread

    async def _read(self, thread_id: str) -> Thread:
        return self._thread


class JournalSaver(ThreadSaver):
    """A checkpointer for asynchronous graphs. A thread is the session with the same id.

    Equal parts of checkpoints are stored once, so a thread grows in line with its conversation.
    Reading takes no lease. Each write opens the session, unless this harness has it open, and
    raises `LeaseHeldError` if another process keeps it.
    """

    def __init__(self, harness: hr.Harness, *, serde: SerializerProtocol | None = None) -> None:
        if not isinstance(harness, hr.Harness):
            raise TypeError(
                f"JournalSaver needs an open harness, not {type(harness).__name__}; "
                "get one with `async with hr.connect(...) as harness`"
            )
        super().__init__(serde)
        self._harness = harness
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def adelete_thread(self, thread_id: str) -> None:
        """Delete the session. Its id is retired: a later write raises `SessionDeletedError`."""
        async with self._lock(thread_id := str(thread_id)):
            with contextlib.suppress(hr.SessionNotFoundError):
                await operations.delete_session(self._harness, thread_id)

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        """What LangGraph needs to rebuild a `DeltaChannel`, from one read of the journal."""
        thread = await self._read(str(config["configurable"]["thread_id"]))
        snapshot = _Snapshot(thread, self.serde)
        return await snapshot.aget_delta_channel_history(config=config, channels=channels)

    def _lock(self, thread_id: str) -> asyncio.Lock:
        return self._locks.setdefault(thread_id, asyncio.Lock())

    async def _read(self, thread_id: str) -> Thread:
        try:
            folding = seam.fold_notes(self._harness, thread_id, Thread, *NOTES)
            async with self._lock(thread_id), folding as thread:
                return thread
        except hr.SessionDeletedError:
            return Thread(thread_id)

    async def _write(self, thread_id: str, make: MakeNote) -> None:
        async with (
            self._lock(thread_id),
            seam.borrow(self._harness, thread_id) as conversation,
            conversation.fold(Thread, *NOTES) as thread,
        ):
            await thread.write(make, conversation.publish, conversation.loop_id)

    async def _thread_ids(self) -> AsyncIterator[str]:
        after = None
        while page := await self._harness.sessions(after=after, limit=_PAGE):
            for info in page:
                yield (after := info.id)
