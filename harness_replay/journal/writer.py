"""Group commit and idempotent appends, for the holder of a lease."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable

import msgspec

from harness_replay import _tasks
from harness_replay.errors import HarnessError, IdempotencyCollisionError, ReplayError, WriteError
from harness_replay.events.base import Event
from harness_replay.journal.backend import Entry, KnownIdsError, Lease
from harness_replay.journal.cursor import take_slice
from harness_replay.journal.encoding import Encoded, fingerprint, offload
from harness_replay.journal.records import EventRecord, Record
from harness_replay.journal.state import SessionState
from harness_replay.journal.store import Journals
from harness_replay.limits import MAX_INLINE_BYTES, MIB

# How much history a new writer, a watcher or a listing must fold after a crash.
_CHECKPOINT_BYTES = 2 * MIB


# What is made for each record and can be in no cycle is kept from the garbage collector, whose
# passes otherwise take a third of a busy writer's time.
class Committed(msgspec.Struct, gc=False):
    record: Record
    seq: int
    size: int


class _Batch(msgspec.Struct):
    records: list[Encoded]
    size: int
    result: asyncio.Future[int]

    def fail(self, error: HarnessError) -> None:
        if not self.result.done():
            self.result.set_exception(error)


def _same_content(stored: Record, new: Record) -> bool:
    first, again = (r.event if isinstance(r, EventRecord) else r for r in (stored, new))
    if isinstance(first, Event) and isinstance(again, Event):
        first = msgspec.structs.replace(first, created_at=again.created_at)
    try:
        return fingerprint(first) == fingerprint(again)
    except TypeError:  # Keys or members that msgspec cannot sort.
        return first == again


class Writer:
    """Batches that wait together share one write and one sync."""

    def __init__(
        self,
        journals: Journals,
        session_id: str,
        lease: Lease,
        state: SessionState,
        on_commit: Callable[[list[Committed]], None],
        on_failure: Callable[[HarnessError], None],
    ) -> None:
        limits = journals.limits
        self._journals = journals
        self._session_id = session_id
        self._lease = lease
        self._state = state
        self._on_commit = on_commit
        self._on_failure = on_failure
        self._offload_bytes = min(limits.offload_bytes, MAX_INLINE_BYTES)
        # A group is broadcast at once, and must not overflow a subscriber that keeps up.
        self._group_records = limits.subscriber_events // 4
        self._group_bytes = min(limits.subscriber_bytes // 2, 4 * MIB)
        self._queue: deque[_Batch] = deque()
        self._flushing: asyncio.Task[None] | None = None
        self._group_ended = _tasks.Doorbell()
        self._unsaved_bytes = 0
        self._retired: HarnessError | None = None
        self.failure: HarnessError | None = None

    def submit(self, records: list[Encoded]) -> asyncio.Future[int]:
        """Queue an atomic batch. Cancelling the future does not take it back."""
        if refusal := self.failure or self._retired:
            raise refusal.with_traceback(None)
        self._journals.refuse_if_unusable()
        ids, size = set(), 0
        for record in records:
            ids.add(record.id)
            size += len(record.body)
        if len(ids) < len(records):
            raise self._collision("one event id is in the batch twice")
        result = asyncio.get_running_loop().create_future()
        self._queue.append(_Batch(records, size, result))
        if self._flushing is None:
            self._start_flush()
        return result

    @property
    def closed(self) -> bool:
        return self._retired is not None

    async def finish_write(self) -> None:
        """Wait for the append that is under way, if there is one."""
        if self._flushing is not None:
            await self._group_ended.wait()

    async def drain(self) -> None:
        """Wait until nothing is queued. For owned tasks: it cannot be cancelled."""
        while self._flushing is not None:
            with contextlib.suppress(asyncio.CancelledError):
                await self._group_ended.wait()

    async def close(self, refusal: HarnessError) -> None:
        """Refuse further batches, and finish those that are queued."""
        self._retired = refusal
        await self.drain()

    def fail(self, error: HarnessError) -> None:
        """End this writer. Nothing that is still queued is written."""
        if self.failure is None:
            self.failure = error
            while self._queue:
                self._queue.popleft().fail(error)
            self._on_failure(error)

    def _start_flush(self) -> None:
        self._flushing = _tasks.background(self._flush())
        self._flushing.add_done_callback(self._flush_ended)

    def _flush_ended(self, task: object) -> None:
        """Also called for a task that a shutdown cancelled before it began."""
        if self._flushing is task:
            self._flushing = None
            if self._queue:
                self._start_flush()
            self._group_ended.ring()

    async def _flush(self) -> None:
        while self._queue:
            group = self._take_group()
            try:
                await self._commit(group)
                if self._unsaved_bytes > _CHECKPOINT_BYTES:
                    self._unsaved_bytes = 0
                    await self._lease.save(self._state.checkpoint())
            except (Exception, asyncio.CancelledError) as error:
                failure = error if isinstance(error, HarnessError) else self._unexpected(error)
                for batch in group:
                    batch.fail(failure)
                self.fail(failure)
            self._group_ended.ring()
            if self._queue:
                await asyncio.sleep(0)  # Readers catch up, and publishers join the next group.
        self._flush_ended(self._flushing)

    def _take_group(self) -> list[_Batch]:
        group: list[_Batch] = []
        ids: set[str] = set()
        size = 0
        while self._queue:
            batch = self._queue[0]
            size += batch.size
            own = [record.id for record in batch.records]
            if group and (
                size > self._group_bytes
                or len(ids) + len(own) > self._group_records
                or not ids.isdisjoint(own)  # A repeat waits until its twin is stored.
            ):
                break
            ids.update(own)
            group.append(self._queue.popleft())
        return group

    async def _commit(self, group: list[_Batch]) -> None:
        while group:
            try:
                await self._lease.append(await self._entries(group))
                break
            except KnownIdsError as known:
                group = [batch for batch in group if not await self._settle(batch, known.seqs)]
        state = self._state
        committed = []
        for batch in group:
            for encoded in batch.records:
                state.apply(encoded.record, state.seq + 1)
                committed.append(Committed(encoded.record, state.seq, len(encoded.body)))
            self._unsaved_bytes += batch.size
            if not batch.result.done():
                batch.result.set_result(state.seq)
        if committed:
            self._on_commit(committed)

    async def _entries(self, group: list[_Batch]) -> list[Entry]:
        entries = [
            Entry(record.kind, record.id, record.body, record is batch.records[-1])
            for batch in group
            for record in batch.records
        ]
        large = [n for n, entry in enumerate(entries) if len(entry.body) > self._offload_bytes]
        if large:
            ids = [entry.id for entry in entries]
            # Look first, so that a repeat leaves no blob behind.
            if known := await self._journals.backend.find(self._session_id, ids):
                raise KnownIdsError(known)
            for n in large:
                entries[n] = await offload(entries[n], self._lease)
        return entries

    async def _settle(self, batch: _Batch, known: dict[str, int]) -> bool:
        """Answer a batch that repeats stored ids. False if it has none of them."""
        seqs = [known[record.id] for record in batch.records if record.id in known]
        if not seqs:
            return False
        try:
            if len(seqs) < len(batch.records):
                raise self._collision("part of the batch is stored already", seqs[0])
            stored: dict[int, Record] = {}
            for new, seq in zip(batch.records, seqs, strict=True):
                if seq not in stored:
                    async with self._journals.records(self._session_id, seq, max(seqs)) as cursor:
                        stored = {at: record for record, at in await take_slice(cursor)}
                if not _same_content(stored[seq], new.record):
                    raise self._collision(f"event {new.id!r} is stored with other content", seq)
        except (IdempotencyCollisionError, ReplayError) as error:
            batch.fail(error)
        if not batch.result.done():
            batch.result.set_result(max(seqs))
        return True

    def _collision(self, problem: str, seq: int | None = None) -> IdempotencyCollisionError:
        return IdempotencyCollisionError(
            f"{problem}, so nothing was written; repeat a batch exactly, or use new event ids",
            session_id=self._session_id,
            seq=seq,
        )

    def _unexpected(self, cause: BaseException) -> WriteError:
        error = WriteError(
            f"a write to session {self._session_id!r} failed ({type(cause).__name__}) and is "
            "maybe written; open the session again and publish the same events",
            session_id=self._session_id,
        )
        error.__cause__ = cause
        return error
