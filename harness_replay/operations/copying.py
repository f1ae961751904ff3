"""Copying between stores. What the target has already is compared, and the rest is added."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

import msgspec

from harness_replay import _tasks
from harness_replay._ids import Id, retired_name, session_id_text
from harness_replay.errors import (
    HarnessError,
    LeaseHeldError,
    ReplayError,
    SessionDeletedError,
    SessionExistsError,
    SessionNotFoundError,
    WriteError,
    spares_other_sessions,
)
from harness_replay.harness import Harness, journals_of
from harness_replay.journal import catalog
from harness_replay.journal.backend import Backend, KnownIdsError, Lease, Snapshot
from harness_replay.journal.cursor import Cursor
from harness_replay.journal.records import StoredRecord
from harness_replay.operations.arguments import check_callbacks, tell
from harness_replay.operations.progress import Meter, Progress
from harness_replay.operations.sink import Sink, Target, new_session, save_checkpoint
from harness_replay.operations.source import (
    entry_of,
    existing_head,
    native_backend,
    read_stored,
    whole_snapshot,
)

# Enough to overlap the syncs and round trips of small sessions.
SESSIONS_AT_ONCE = 4
_LEASE_PAUSE_SECONDS = 0.1
_LEASE_MARGIN_SECONDS = 5.0
# What stops one session, and need not stop the others.
_OWN_TROUBLE = (
    ReplayError,
    SessionExistsError,
    SessionDeletedError,
    SessionNotFoundError,
    LeaseHeldError,
)


class CopyResult(msgspec.Struct, frozen=True, kw_only=True):
    """`records` were written this time. "ahead": the target has all of the source, and more."""

    session_id: str
    outcome: Literal["copied", "extended", "unchanged", "ahead"]
    records: int
    last_seq: int


class CopyReport(msgspec.Struct, kw_only=True):
    """`sessions` are verified in the target. `failed` has the others, by id."""

    sessions: int = 0
    records: int = 0
    failed: dict[str, HarnessError] = {}


async def copy_session(
    source: Harness, target: Harness, session_id: Id, *, progress: Progress | None = None
) -> CopyResult:
    """Give the target the session's records under the same seqs, and read them back.

    If this is cancelled or killed, the target has whole batches only. Run it again.
    """
    session_id = session_id_text(session_id)
    check_callbacks(progress)
    reader = native_backend(journals_of(source))
    _ = journals_of(target).backend  # A read-only target refuses before anything is read.
    await existing_head(reader, session_id)
    snapshot = await whole_snapshot(reader, session_id)
    return await _Copy(reader, target, session_id, snapshot, progress).run()


async def copy_store(
    source: Harness,
    target: Harness,
    *,
    only: Iterable[Id] | None = None,
    on_session: Callable[[CopyResult], object] | None = None,
    progress: Progress | None = None,
) -> CopyReport:
    """`copy_session` for the sessions in `only`, or for all: then deleted ids are retired too.

    A session that cannot be copied is reported, and the rest go on; an outage is raised. After
    that, or if this is cancelled or killed, run it again.
    """
    check_callbacks(progress, on_session)
    reader, backend = native_backend(journals_of(source)), journals_of(target).backend
    if isinstance(only, str):
        raise TypeError("only must be a list of session ids; copy_session takes a single one")
    named = None if only is None else list(dict.fromkeys(map(session_id_text, only)))
    report, total = CopyReport(), 0
    if progress is not None:
        async for sizes in catalog.size_pages(reader, named):
            total += sum(sizes.values())
    meter = Meter(progress, total)

    async def work_through(queue: Iterator[tuple[str, int]]) -> None:
        for session_id, size in queue:
            part = meter.part(size)
            try:
                result = await copy_session(source, target, session_id, progress=part)
            except _OWN_TROUBLE as error:
                if not spares_other_sessions(error):
                    raise
                if named or not await _is_deleted(reader, session_id):
                    report.failed[session_id] = error.with_traceback(None)
                continue
            report.sessions += 1
            report.records += result.records
            await tell(on_session, result)

    async for sizes in catalog.size_pages(reader, named):
        queue = iter(sizes.items())
        workers = [_tasks.start(work_through(queue)) for _ in range(SESSIONS_AT_ONCE)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.wait(workers)
    if named is None:
        for session_id in await _copy_retired_ids(reader, backend):
            report.failed[session_id] = SessionExistsError(
                f"session {session_id!r} is deleted in the source, but the target has it; "
                "delete it there too",
                session_id=session_id,
            )
    meter.finish()
    return report


async def _is_deleted(reader: Backend, session_id: str) -> bool:
    return any(head.deleted for head in (await reader.heads([session_id])).values())


async def _copy_retired_ids(source: Backend, target: Backend) -> list[str]:
    """Gives the ids that have records in the target: those stay."""
    if not await source.retired_names(after=None, limit=1):
        return []
    in_use = []
    async for ids in catalog.session_pages(target):
        for session_id, head in (await source.heads(ids)).items():
            if head.deleted and not await _tasks.result_of(
                _tasks.start(_delete_if_empty(target, session_id))
            ):
                in_use.append(session_id)
    spared = set(map(retired_name, in_use))
    async for names in catalog.retired_pages(source):
        await _tasks.result_of(_tasks.start(target.retire(set(names) - spared)))
    return in_use


async def _delete_if_empty(backend: Backend, session_id: str) -> bool:
    try:
        head = await existing_head(backend, session_id)
        is_empty = not (await whole_snapshot(backend, session_id)).tip
        return is_empty and await backend.delete(session_id, if_version=head.version)
    except SessionDeletedError:
        return True
    except (ReplayError, LeaseHeldError):
        return False


class _Copy:
    def __init__(
        self,
        reader: Backend,
        target: Harness,
        session_id: str,
        snapshot: Snapshot,
        progress: Progress | None,
    ) -> None:
        self._reader = reader
        self._journals = journals_of(target)
        self._session_id = session_id
        self._snapshot = snapshot
        self._progress = progress

    async def run(self) -> CopyResult:
        tip, found = self._snapshot.tip, (await self._target_snapshot()).tip
        shared = min(tip, found)
        meter = Meter(self._progress, shared + 2 * (tip - shared))
        await self._check_shared(1, shared, meter)
        outcome: Literal["copied", "extended", "unchanged", "ahead"]
        if found >= tip:
            outcome = "ahead" if found > tip else "unchanged"
        elif found:
            outcome, shared = "extended", await self._extend(shared, meter)
        else:
            outcome = "copied"
            async with new_session(self._journals, self._session_id) as sink:
                await self._write(sink, 1, meter)
        if (seq := await self._first_difference(shared + 1, tip, meter)) is not None:
            raise WriteError(
                f"the copy of session {self._session_id!r} differs from its source at seq {seq}; "
                "check the target's storage, and copy to a new store",
                session_id=self._session_id,
                seq=seq,
            )
        meter.finish()
        return CopyResult(
            session_id=self._session_id, outcome=outcome, records=tip - shared, last_seq=tip
        )

    async def _extend(self, compared: int, meter: Meter) -> int:
        """Gives the seq after which it wrote. It writes no fence: that would take a seq."""
        lease = await self._acquire()
        sink = Sink(self._journals, lease)
        try:
            shared = min(lease.tip, self._snapshot.tip)
            await self._check_shared(compared + 1, shared, meter)
            await self._write(sink, shared + 1, meter)
        finally:
            await sink.close(lambda: lease.release(None))
        await save_checkpoint(self._journals, self._session_id)
        return shared

    async def _acquire(self) -> Lease:
        """Long enough for the lease of a copy that was killed to run out."""

        async def undo(lease: Lease | None) -> None:
            if lease is not None:
                await lease.release(None)

        seconds = self._journals.limits.lease_seconds + _LEASE_MARGIN_SECONDS
        for _ in range(int(seconds / _LEASE_PAUSE_SECONDS)):
            lease = await _tasks.acquire(self._journals.backend.acquire(self._session_id), undo)
            if lease is not None:
                return lease
            await asyncio.sleep(_LEASE_PAUSE_SECONDS)
        raise LeaseHeldError.naming(self._session_id)

    async def _write(self, sink: Sink[Target], first: int, meter: Meter) -> None:
        tip = self._snapshot.tip
        # Nobody sees a first copy until it is whole. An extension is seen as it is written.
        unseen = first == 1
        async with self._source(first, tip) as records:
            async for stored in records:
                await sink.add(entry_of(stored))
                if stored.seq == tip or (sink.is_full and (stored.end or unseen)):
                    try:
                        await sink.flush()
                    except KnownIdsError:
                        raise ReplayError(
                            f"session {self._session_id!r} holds one record id twice; salvage it",
                            session_id=self._session_id,
                            seq=stored.seq,
                        ) from None
                meter.advance()

    def _source(self, first: int, last: int) -> Cursor[StoredRecord]:
        return read_stored(self._reader, self._session_id, self._snapshot, first, last)

    async def _check_shared(self, first: int, last: int, meter: Meter) -> None:
        if (seq := await self._first_difference(first, last, meter)) is not None:
            raise SessionExistsError(
                f"the target has another session {self._session_id!r}: it differs from seq {seq} "
                "on, and was left as it is. Use export and import to keep both",
                session_id=self._session_id,
                seq=seq,
            )

    async def _first_difference(self, first: int, last: int, meter: Meter) -> int | None:
        if first > last:
            return None
        snapshot = await self._target_snapshot()
        copies = read_stored(
            self._journals.reader, self._session_id, snapshot, first, min(last, snapshot.tip)
        )
        async with copies, self._source(first, last) as records:
            async for stored in records:
                try:
                    copy = await anext(copies, None)
                except ReplayError as error:
                    raise _in_target(error) from error
                if copy is None or entry_of(copy) != entry_of(stored):
                    return stored.seq
                meter.advance()
        return None

    async def _target_snapshot(self) -> Snapshot:
        try:
            return await whole_snapshot(self._journals.reader, self._session_id)
        except (ReplayError, SessionDeletedError) as error:
            raise _in_target(error) from error


def _in_target(error: HarnessError) -> HarnessError:
    return type(error)(f"in the target, {error}", session_id=error.session_id, seq=error.seq)
