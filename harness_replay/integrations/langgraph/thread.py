"""A thread's checkpoints and writes: the notes that store them, and what those add up to."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from msgspec.structs import replace

import harness_replay as hr
from harness_replay import seam
from harness_replay.integrations._stored import reading
from harness_replay.integrations.langgraph import values
from harness_replay.integrations.langgraph.pieces import Pieces


class Stored(seam.Note, kw_only=True):
    """`pieces` are those that it adds, numbered from `first`. Its topic is in no history."""

    id: str
    ns: str = ""
    first: int = 0
    pieces: list[Any] = []


class CheckpointNote(Stored, kw_only=True):
    topic = "langgraph_saver.v1.checkpoint"

    parent: str | None
    rest: Any
    metadata: Any
    values: dict[str, Any]


class WritesNote(Stored, kw_only=True):
    topic = "langgraph_saver.v1.writes"

    task: str
    path: str
    writes: list[tuple[str, Any]]


NOTES = (CheckpointNote, WritesNote)


class Saved(NamedTuple):
    note: CheckpointNote
    entry: seam.HistoryEntry
    pieces: Pieces


class _Write(NamedTuple):
    path: str
    channel: str
    tree: Any
    pieces: Pieces


class _Versions(msgspec.Struct):
    """What every checkpoint has."""

    channel_versions: dict[str, str | int | float]
    versions_seen: dict[str, dict[str, Any]] = {}


class Thread:
    """The newest checkpoint is the last one stored, whatever the clocks of its writers said."""

    def __init__(self, thread_id: str) -> None:
        self.id = thread_id
        self._saved: dict[tuple[str, str], Saved] = {}
        self._order: list[tuple[str, str]] = []
        self._writes: dict[tuple[str, str], dict[tuple[str, int], _Write]] = defaultdict(dict)
        # A re-run writes the notes of turns anew and copies the others, so they share no pieces.
        self._pieces = {True: Pieces(), False: Pieces()}
        # The notes that were made here and have not been read back. None is one not yet stored.
        self._own: deque[str | None] = deque()

    def read(self, entries: Sequence[seam.HistoryEntry]) -> bool:
        """False unless they begin with the notes that were made here, whose pieces it has."""
        for entry in entries:
            assert isinstance(entry.note, Stored)
            if self._own:
                if self._own.popleft() != entry.event.event_id:
                    return False
                continue
            try:
                self._pieces[bool(entry.event.turn_id)].extend(entry.note.first, entry.note.pieces)
            except ValueError as error:
                raise hr.ReplayDecodeError(
                    f"the note at seq {entry.seq} of session {self.id!r} cannot be read: {error}",
                    session_id=self.id,
                    seq=entry.seq,
                ) from error
            self._add(entry)
        return not self._own

    async def write(
        self,
        make: Callable[["Thread", bool], Stored],
        publish: Callable[[hr.Event], Awaitable[int]],
        loop_id: str | None,
        turn_id: str | None = None,
    ) -> None:
        """One at a time. After an error, it may have pieces that the journal lacks."""
        self._own.append(None)
        note = await asyncio.to_thread(make, self, turn_id is not None)
        event = note.event(loop_id=loop_id, turn_id=turn_id)
        self._add(seam.HistoryEntry(event, await publish(event), note))
        self._own[-1] = event.event_id

    def _add(self, entry: seam.HistoryEntry) -> None:
        """Take in a note whose pieces are here already."""
        note, pieces = entry.note, self._pieces[bool(entry.event.turn_id)]
        if isinstance(note, CheckpointNote):
            if (note.ns, note.id) not in self._saved:
                self._order.append((note.ns, note.id))
            # A thread stays in memory, so it holds its pieces only once.
            note, event = replace(note, pieces=[]), replace(entry.event, data=None)
            self._saved[note.ns, note.id] = Saved(
                note, entry._replace(event=event, note=note), pieces
            )
        elif isinstance(note, WritesNote):
            writes = self._writes[note.ns, note.id]
            for place, (channel, tree) in enumerate(note.writes):
                key = (note.task, WRITES_IDX_MAP.get(channel, place))
                if key[1] < 0 or key not in writes:
                    writes[key] = _Write(note.path, channel, tree, pieces)

    def newest_first(self, ns: str | None = "") -> Iterator[Saved]:
        return (self._saved[key] for key in reversed(self._order) if ns in (None, key[0]))

    def find(self, ns: str, checkpoint_id: str | None) -> Saved | None:
        if checkpoint_id is None:
            return next(self.newest_first(ns), None)
        return self._saved.get((ns, checkpoint_id))

    def config(self, ns: str, checkpoint_id: str) -> RunnableConfig:
        names = {"thread_id": self.id, "checkpoint_ns": ns, "checkpoint_id": checkpoint_id}
        return {"configurable": names}

    def _value(self, serde: SerializerProtocol, pieces: Pieces, tree: Any, shape: Any = Any) -> Any:
        with reading("a checkpoint", self.id):
            value = serde.loads_typed(pieces.fetch(tree))
            msgspec.convert(value, shape)
            return values.checked(value)

    def metadata(self, serde: SerializerProtocol, saved: Saved) -> Any:
        return self._value(serde, saved.pieces, saved.note.metadata, dict)

    def pending(self, serde: SerializerProtocol, saved: Saved) -> list[tuple[str, str, Any]]:
        writes = [*self._writes.get((saved.note.ns, saved.note.id), {}).items()]
        writes.sort(key=lambda item: (item[1].path, item[0]))
        return [
            (task, write.channel, self._value(serde, write.pieces, write.tree))
            for (task, _), write in writes
        ]

    def load(self, serde: SerializerProtocol, saved: Saved) -> CheckpointTuple:
        note, _, pieces = saved
        checkpoint = self._value(serde, pieces, note.rest, _Versions)
        checkpoint["id"] = note.id
        checkpoint["channel_values"] = {
            channel: self._value(serde, pieces, tree) for channel, tree in note.values.items()
        }
        return CheckpointTuple(
            self.config(note.ns, note.id),
            checkpoint,
            self.metadata(serde, saved),
            None if note.parent is None else self.config(note.ns, note.parent),
            self.pending(serde, saved),
        )

    def checkpoint_note(
        self,
        serde: SerializerProtocol,
        in_turn: bool,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        changed: ChannelVersions,
    ) -> CheckpointNote:
        pieces, names = self._pieces[in_turn], config["configurable"]
        first, ns = len(pieces), names.get("checkpoint_ns", "")
        parent = self._saved.get((ns, names.get("checkpoint_id", "")))
        kept = {}
        if parent is not None and parent.pieces is pieces:
            before = self._value(serde, pieces, parent.note.rest, _Versions)["channel_versions"]
            now = checkpoint["channel_versions"]
            same = {name for name in before if now.get(name) == before[name]} - changed.keys()
            kept = {name: tree for name, tree in parent.note.values.items() if name in same}

        def store(value: object) -> Any:
            return pieces.store(*serde.dumps_typed(value))

        return CheckpointNote(
            id=checkpoint["id"],
            ns=ns,
            parent=names.get("checkpoint_id"),
            rest=store({k: v for k, v in checkpoint.items() if k not in ("id", "channel_values")}),
            metadata=store(get_checkpoint_metadata(config, metadata)),
            values={
                name: kept[name] if name in kept else store(value)
                for name, value in checkpoint["channel_values"].items()
            },
            first=first,
            pieces=pieces.since(first),
        )

    def writes_note(
        self,
        serde: SerializerProtocol,
        in_turn: bool,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task: str,
        path: str,
    ) -> WritesNote:
        pieces, names = self._pieces[in_turn], config["configurable"]
        first = len(pieces)
        return WritesNote(
            id=names["checkpoint_id"],
            ns=names.get("checkpoint_ns", ""),
            task=task,
            path=path,
            writes=[(name, pieces.store(*serde.dumps_typed(value))) for name, value in writes],
            first=first,
            pieces=pieces.since(first),
        )
