"""Deleting sessions, by id or by age."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Literal

import msgspec

from harness_replay import _tasks
from harness_replay._ids import Id, session_id_text
from harness_replay.errors import (
    LeaseHeldError,
    ReplayError,
    SessionDeletedError,
    spares_other_sessions,
)
from harness_replay.events.base import now
from harness_replay.harness import Harness, journals_of
from harness_replay.journal import catalog, damage
from harness_replay.journal.backend import Backend, Reader, SessionStat
from harness_replay.journal.records import EventRecord
from harness_replay.journal.store import Journals
from harness_replay.operations.arguments import check_callbacks, check_wait, tell
from harness_replay.operations.progress import Meter, Progress
from harness_replay.operations.source import not_found, read_stored, whole_snapshot
from harness_replay.session import listing
from harness_replay.session.listing import SessionInfo

Verdict = Literal["deleted", "in_use", "unfinished", "damaged"]


class PruneResult(msgspec.Struct, frozen=True, kw_only=True):
    """An old session, and "deleted" or the reason why it is kept. A dry run deletes none."""

    session_id: str
    outcome: Verdict
    last_activity: datetime | None
    size_bytes: int
    dry_run: bool


class PruneReport(msgspec.Struct, kw_only=True):
    """Counts of the old sessions. `size_bytes` is that of the deleted journals, without blobs."""

    deleted: int = 0
    kept: int = 0
    size_bytes: int = 0


async def delete_session(
    harness: Harness,
    session_id: Id,
    *,
    interrupt: bool = False,
    wait: float = 0.0,
    by: str | None = None,
) -> bool:
    """Free a session's records and blobs, and retire its id. False if it was deleted already.

    Raises `LeaseHeldError` if a writer still has the session after `wait` seconds. With
    `interrupt`, its turns are ended meanwhile, in the name of `by`. If this is cancelled while
    it waits, nothing is deleted; after that, deleting goes on.
    """
    session_id, journals = session_id_text(session_id), journals_of(harness)
    backend = journals.backend
    check_wait(wait)
    head = (await backend.heads([session_id])).get(session_id)
    if head is None:
        raise not_found(session_id)
    pauses = _tasks.pauses(wait)
    while True:
        try:
            # Also where it is marked as deleted: a killed attempt may have left its records.
            return await _delete(journals, session_id, None) and not head.deleted
        except LeaseHeldError:
            if (pause := next(pauses, None)) is None:
                raise
        if interrupt:
            with suppress(SessionDeletedError, ReplayError):  # Neither stops the next attempt.
                await harness.interrupt(session_id, by=by)
        await asyncio.sleep(pause)


async def sweep(backend: Backend) -> None:
    await _tasks.result_of(_tasks.start(backend.sweep()))


async def prune_sessions(
    harness: Harness,
    *,
    older_than: timedelta,
    dry_run: bool = False,
    unfinished: bool = False,
    on_session: Callable[[PruneResult], object] | None = None,
    progress: Progress | None = None,
) -> PruneReport:
    """Delete the sessions whose events are all older than `older_than`.

    One with an open turn or gate goes only with `unfinished`; one that is in use or damaged,
    never. If this is cancelled, each session is either whole or deleted.
    """
    if not isinstance(older_than, timedelta):
        raise TypeError(f"older_than must be a timedelta, not {type(older_than).__name__}")
    if older_than < timedelta(0):
        raise ValueError("older_than cannot be negative")
    check_callbacks(progress, on_session)
    journals = journals_of(harness)
    if not dry_run:
        await sweep(journals.backend)
        return await _prune(journals, older_than, unfinished, on_session, progress)
    # Without a backend, a listing saves no checkpoints.
    reading = Journals(journals.reader, None, journals.registry, journals.limits, keep_unknown=True)
    with damage.notes_unsaved():
        return await _prune(reading, older_than, unfinished, on_session, progress)


async def _prune(
    journals: Journals,
    older_than: timedelta,
    unfinished: bool,
    on_session: Callable[[PruneResult], object] | None,
    progress: Progress | None,
) -> PruneReport:
    report, started, dry_run = PruneReport(), now(), not journals.writable
    pages = catalog.session_pages(journals.reader)
    meter = Meter(progress, sum([len(ids) async for ids in pages]) if progress else 0)
    # Each head is read before its age, so a record that comes after either stops the delete.
    async for heads in catalog.stat_pages(journals.reader):
        infos = await listing.describe(journals, list(heads))
        for info in infos:
            meter.advance()
            if _is_older(info, started, older_than) and info.state != "damaged":
                try:
                    info = await _read_through(journals.reader, info)
                except SessionDeletedError:
                    continue
            if info.state != "damaged" and not _is_older(info, started, older_than):
                continue
            verdict = _verdict(info, heads[info.id], unfinished)
            if verdict == "deleted" and not dry_run:
                verdict = await _delete_if_unchanged(journals, info.id, heads[info.id])
            if verdict == "deleted":
                report.deleted += 1
                report.size_bytes += info.size_bytes
            else:
                report.kept += 1
            result = PruneResult(
                session_id=info.id,
                outcome=verdict,
                last_activity=info.last_activity,
                size_bytes=info.size_bytes,
                dry_run=dry_run,
            )
            await tell(on_session, result)
    meter.finish()
    return report


def _is_older(info: SessionInfo, at: datetime, age: timedelta) -> bool:
    return info.last_activity is not None and at - info.last_activity > age


async def _read_through(reader: Reader, info: SessionInfo) -> SessionInfo:
    """A listing trusts a checkpoint, and knows only the last event's time, which its writer chose.

    So before a session is deleted, its records give its newest time and show any damage.
    """
    newest = info.last_activity
    try:
        snapshot = await whole_snapshot(reader, info.id)
        last = min(info.last_seq, snapshot.tip)
        async with read_stored(reader, info.id, snapshot, 1, last) as records:
            async for stored in records:
                if isinstance(stored.record, EventRecord):
                    at = stored.record.event.created_at
                    newest = max(newest or at, at)
    except ReplayError as error:
        if not spares_other_sessions(error):
            raise
        return msgspec.structs.replace(info, state="damaged")
    return msgspec.structs.replace(info, last_activity=newest)


def _verdict(info: SessionInfo, head: SessionStat, unfinished: bool) -> Verdict:
    if info.state == "damaged":
        return "damaged"
    if head.held:
        return "in_use"
    return "deleted" if unfinished or info.state == "idle" else "unfinished"


async def _delete_if_unchanged(journals: Journals, session_id: str, head: SessionStat) -> Verdict:
    try:
        if await _delete(journals, session_id, head.version):
            return "deleted"
    except LeaseHeldError:
        return "in_use"
    heads = await journals.backend.heads([session_id])
    return "deleted" if heads[session_id].deleted else "in_use"


async def _delete(journals: Journals, session_id: str, version: object) -> bool:
    journals.shelf.forget(session_id)
    deleting = journals.backend.delete(session_id, if_version=version)
    return await _tasks.result_of(_tasks.start(deleting))
