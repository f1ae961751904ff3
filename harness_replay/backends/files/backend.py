"""The file store's side of the backend seam."""

import contextlib
import os
from collections.abc import AsyncIterator, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

import aiofiles

from harness_replay.backends.files import catalog, deleting, disk, inbox, lines
from harness_replay.backends.files.changes import JournalChanges
from harness_replay.backends.files.damage_notes import DamageNotes
from harness_replay.backends.files.id_index import IdIndex, slot_of
from harness_replay.backends.files.index_file import IndexFile
from harness_replay.backends.files.journal_file import JournalFile
from harness_replay.backends.files.layout import Layout, SessionFiles
from harness_replay.backends.files.lease import (
    Appender,
    FileLease,
    lock_journal,
    warn_if_lock_is_shared,
    write_failure,
)
from harness_replay.backends.files.relay import SocketRelay
from harness_replay.backends.files.rewriting import FileRewrite, finish_rewrite, finish_rewrites
from harness_replay.backends.files.snapshot import FileSnapshot, durable_tail, tail_in
from harness_replay.backends.files.staging import FileStaging, begin_staging
from harness_replay.backends.files.threads import Threads
from harness_replay.backends.sqlite_index.index import SqliteIndex
from harness_replay.errors import JournalTruncatedError, LeaseHeldError, ReplayError, StoreError
from harness_replay.journal.backend import BlobPointer, Checkpoint, SessionStat
from harness_replay.journal.damage import note_damage
from harness_replay.journal.dialect import NATIVE

T = TypeVar("T")
Args = TypeVarTuple("Args")


async def open_files(path: str, *, read_only: bool) -> "FileBackend":
    if not disk.HAS_LOCKS:
        raise StoreError(
            "a directory store needs POSIX file locks, which Windows lacks; use 'postgresql://…' "
            "or 'memory:', or run under WSL with the store on its Linux file system"
        )

    def prepare() -> Layout:
        layout = Layout(os.path.realpath(os.path.expanduser(path)))
        try:
            layout.prepare(read_only=read_only)
        except OSError as error:
            raise StoreError(f"no store can be at {path!r}: {disk.explain(error)}") from error
        return layout

    def tidy(layout: Layout, index: SqliteIndex) -> None:
        """The next writer, or a prune, comes back to what fails here."""
        with contextlib.suppress(OSError):
            deleting.hide_deleted_ids(layout)
        with contextlib.suppress(OSError, StoreError):
            finish_rewrites(layout, index)

    threads = Threads()
    try:
        layout = await threads.run(prepare)
        backend = FileBackend(threads, layout, read_only=read_only)
        if not read_only:
            await threads.run(tidy, layout, backend.index)
        return backend
    except BaseException:
        threads.close()
        raise


def _find(files: SessionFiles, record_ids: Collection[str]) -> dict[str, int]:
    tail = durable_tail(files)
    if not tail.seq:
        return {}
    with disk.opened(files.journal) as fd:
        tail = tail_in(fd, files, tail)
        file = JournalFile(fd, tail.end)
        return IdIndex.load(files, file, tail).find(record_ids, files.session_id, file, tail.start)


def _scavenge(files: SessionFiles, offset: int) -> tuple[int, bytes]:
    files.refuse_if_deleted()
    try:
        with disk.opened(files.journal) as fd:
            return JournalFile(fd, os.fstat(fd).st_size).scavenge(offset)
    except FileNotFoundError:
        return offset, b""


def _was_truncated(files: SessionFiles) -> bool:
    try:
        return isinstance(durable_tail(files).fault(files), JournalTruncatedError)
    except ReplayError:
        return False


class FileBackend:
    dialect = NATIVE

    def __init__(self, threads: Threads, layout: Layout, *, read_only: bool) -> None:
        self._threads = threads
        # Not the default executor: the application's threads may fill it, waiting for us.
        self._blob_readers = ThreadPoolExecutor(thread_name_prefix="harness-replay-blobs")
        self._layout = layout
        self._pages = catalog.Pages(layout)
        self._idle_marks = catalog.IdleMarks(layout, read_only=read_only)
        self._read_only = read_only
        self._damage = DamageNotes()
        # These two keep the harness's own writers apart, even where locks do not.
        self._leases: dict[str, FileLease] = {}
        self._acquiring: set[str] = set()
        self._lock_was_tried = False
        self._changes = JournalChanges(layout)
        self.index = SqliteIndex(IndexFile(threads, layout), self._changes, self._is_mid_write)
        self.relay = SocketRelay(threads, layout.root)

    def _files(self, session_id: str) -> SessionFiles:
        return SessionFiles(self._layout, session_id)

    def _is_mid_write(self, session_id: str) -> bool:
        """Blocking. Whether the file goes on beyond where this harness's snapshots end."""
        if (lease := self._leases.get(session_id)) is None:
            return False
        return os.stat(lease.appender.files.journal).st_size > lease.appender.tail.end

    async def _run(self, function: Callable[[*Args], T], *args: *Args) -> T:
        try:
            return await self._threads.run(function, *args)
        except OSError as error:
            raise StoreError(f"the store cannot be used: {disk.explain_in_store(error)}") from error
        except ReplayError as error:
            await note_damage(self, error)
            raise

    async def snapshot(self, session_id: str) -> FileSnapshot:
        if session_id not in self._leases:
            files = self._files(session_id)
            tail = await self._run(durable_tail, files)
            if tail.damaged:
                await note_damage(self, tail.fault(files))
            # A lease taken meanwhile has the last word, or a later snapshot could end earlier.
            if session_id not in self._leases:
                return FileSnapshot(self._threads, files, tail)
        appender = self._leases[session_id].appender
        return FileSnapshot(self._threads, appender.files, appender.tail)

    async def get_blob(self, session_id: str, pointer: BlobPointer) -> bytes:
        files = self._files(session_id)
        try:
            path, pool = f"{files.blobs}/{pointer.key}", self._blob_readers
            async with aiofiles.open(path, "rb", buffering=0, executor=pool) as blob:
                size = await blob.seek(0, os.SEEK_END)
                await blob.seek(0)
                return await blob.read() if size == pointer.size else b""
        except FileNotFoundError:
            await self._run(files.refuse_if_deleted)
            raise

    async def session_ids(self, *, after: str | None, limit: int, recent: bool) -> list[str]:
        return await self._run(self._pages.page, after, limit, recent)

    async def unsettled_ids(self) -> list[str]:
        return await self._run(self._idle_marks.unsettled_ids)

    async def active_ids(self, seconds: float) -> list[str]:
        return await self._run(catalog.active_ids, self._layout)

    async def heads(
        self, session_ids: Collection[str], *, checkpoints: bool = False
    ) -> dict[str, SessionStat]:
        ours = [session_id for session_id in session_ids if session_id in self._leases]
        heads = await self._run(catalog.heads, self._layout, session_ids, checkpoints, self._damage)
        for session_id in heads.keys() & ours:
            heads[session_id] = heads[session_id]._replace(held=True)
        return heads

    def _lock(self, files: SessionFiles) -> Appender | None:
        appender = lock_journal(files)
        if appender is None:
            return None
        try:
            finish_rewrite(files, appender.fd, self.index)
        except BaseException as error:
            appender.close(None)
            if isinstance(error, OSError):
                raise write_failure(files, error) from error
            raise
        if not self._lock_was_tried:
            self._lock_was_tried = True
            warn_if_lock_is_shared(files)
        return appender

    async def acquire(self, session_id: str) -> FileLease | None:
        if session_id in self._leases or session_id in self._acquiring:
            return None
        self._acquiring.add(session_id)
        try:
            appender = await self._run(self._lock, self._files(session_id))
        finally:
            self._acquiring.remove(session_id)
        if appender is None:
            return None
        lease = FileLease(self._threads, appender, lambda: self._leases.pop(session_id, None))
        self._leases[session_id] = lease
        return lease

    async def find(self, session_id: str, record_ids: Collection[str]) -> dict[str, int]:
        lease = self._leases.get(session_id)
        if lease is None:
            return await self._run(_find, self._files(session_id), record_ids)
        suspects = [id_ for id_ in record_ids if lease.appender.index.may_hold(slot_of(id_))]
        return await self._run(lease.appender.find, suspects) if suspects else {}

    async def remember(
        self, session_id: str, checkpoint: Checkpoint, edition: object = None
    ) -> None:
        await self._run(catalog.remember, self._files(session_id), checkpoint, edition)

    async def set_damaged(self, session_id: str, seq: int, *, damaged: bool, save: bool) -> None:
        save = save and not self._read_only
        await self._run(self._damage.set, self._files(session_id), seq, damaged, save)

    async def post(self, session_id: str, request_id: str, request: bytes) -> None:
        await self._run(inbox.post, self._files(session_id), request_id, request)

    async def inbox(self, session_id: str) -> dict[str, bytes]:
        return await self._run(inbox.read, self._files(session_id))

    async def withdraw(self, session_id: str, request_id: str) -> None:
        await self._run(inbox.withdraw, self._files(session_id), request_id)

    async def ids_with_requests(self, session_ids: Collection[str]) -> list[str]:
        return await self._run(inbox.ids_with_requests, self._layout, session_ids)

    async def stage(self, session_id: str) -> FileStaging:
        files = self._files(session_id)
        return FileStaging(self._threads, files, await self._run(begin_staging, files))

    async def rewrite(self, session_id: str) -> FileRewrite | None:
        if session_id in self._leases or session_id in self._acquiring:
            return None
        return await self._run(self._rewrite, self._files(session_id))

    def _rewrite(self, files: SessionFiles) -> FileRewrite | None:
        was_active = disk.exists(files.active_mark)
        if (old := self._lock(files)) is None:
            return None
        return FileRewrite(self._threads, old, self.index, was_active=was_active)

    async def delete(self, session_id: str, *, if_version: object = None) -> bool:
        if session_id in self._leases:
            raise LeaseHeldError.naming(session_id)
        return await self._run(self._delete, self._files(session_id), if_version)

    def _delete(self, files: SessionFiles, if_version: object) -> bool:
        deleted = deleting.delete_session(files, if_version)
        self.index.drop([files.session_id])
        return deleted

    async def retired_names(self, *, after: str | None, limit: int) -> list[str]:
        return await self._run(deleting.retired_names, self._layout, after, limit)

    async def retire(self, names: Collection[str]) -> None:
        for name in names:
            await self._run(deleting.write_tombstone, self._layout, name)

    async def sweep(self) -> None:
        await self._run(deleting.sweep, self._layout)
        await self._run(finish_rewrites, self._layout, self.index)

    async def scavenge(self, session_id: str) -> AsyncIterator[bytes]:
        files, offset = self._files(session_id), 0
        while True:
            start = offset
            offset, data = await self._run(_scavenge, files, start)
            if not data:
                if offset > start or await self._run(_was_truncated, files):
                    yield b""
                return
            for line in data.split(b"\n")[:-1]:
                if lines.seq_at(line) is not None:
                    yield line + b"\n"

    async def aclose(self) -> None:
        try:
            await self.relay.aclose()
        finally:
            self._changes.close()
            self._threads.close()
            self._blob_readers.shutdown(wait=False)
