"""Making a whole journal out of sight, and deleting one."""

import contextlib
import os
import shutil
import time
from collections.abc import Sequence

from harness_replay._ids import new_id
from harness_replay.backends.files import cache, disk, inbox
from harness_replay.backends.files.layout import (
    HASHED_MARK,
    JOURNAL_SUFFIX,
    Layout,
    SessionFiles,
    file_name,
    id_from_name,
)
from harness_replay.backends.files.lease import Appender, lock_journal, write_failure
from harness_replay.backends.files.snapshot import durable_tail
from harness_replay.backends.files.threads import Threads
from harness_replay.backends.paging import page_of_ids
from harness_replay.errors import LeaseHeldError, ReplayError, SessionExistsError
from harness_replay.journal.backend import Entry
from harness_replay.limits import MAX_ID_CHARS

# How long a staging directory may go without a locked journal, at its start and at its end.
_SETTING_UP_SECONDS = 600


def _staging_root(layout: Layout) -> str:
    return f"{layout.root}/staging"


def _sweep_staging(layout: Layout) -> None:
    """Remove what killed imports left behind."""
    for name in disk.names_in(_staging_root(layout)):
        staged = Layout(f"{_staging_root(layout)}/{name}")
        with contextlib.suppress(FileNotFoundError):
            if _is_abandoned(staged):
                shutil.rmtree(staged.root, ignore_errors=True)


def _is_abandoned(staged: Layout) -> bool:
    for name in disk.names_in(staged.sessions):
        with disk.opened(f"{staged.sessions}/{name}") as fd:
            if os.fstat(fd).st_size:  # Its writer locks it before the first byte.
                with disk.probe(fd) as held:
                    return not held
    return time.time() - os.stat(staged.root).st_mtime > _SETTING_UP_SECONDS


def sweep(layout: Layout) -> None:
    """Blocking. Free what killed imports and deletes left behind."""
    _sweep_staging(layout)
    journals = set(disk.names_in(layout.sessions))
    for name in disk.names_in(layout.deleted):
        if name + JOURNAL_SUFFIX in journals and (session_id := _deleted_id(layout, name)):
            with contextlib.suppress(LeaseHeldError):
                delete_session(SessionFiles(layout, session_id), None)


def deleted_ids(layout: Layout, after: str | None, limit: int) -> list[str]:
    """Blocking."""
    ids = filter(None, (_deleted_id(layout, name) for name in disk.names_in(layout.deleted)))
    return page_of_ids(dict.fromkeys(ids, 0), after=after, limit=limit, recent=False)


def _deleted_id(layout: Layout, name: str) -> str | None:
    if HASHED_MARK not in name:
        return id_from_name(name)
    with open(f"{layout.deleted}/{name}", encoding="utf-8", errors="replace") as tombstone:
        session_id = tombstone.read(MAX_ID_CHARS)
    return session_id if file_name(session_id) == name else None


def _check_vacant(files: SessionFiles) -> None:
    try:
        tail = durable_tail(files)
    except ReplayError as error:
        raise SessionExistsError.naming(files.session_id) from error
    if tail.seq or tail.damaged:
        raise SessionExistsError.naming(files.session_id)


def begin_staging(files: SessionFiles) -> Appender:
    """Blocking. The new journal is written to a small store of its own inside this one."""
    _check_vacant(files)
    _sweep_staging(files.layout)
    disk.make_directory(_staging_root(files.layout))
    layout = Layout(f"{_staging_root(files.layout)}/{new_id()}")
    layout.prepare(read_only=False)
    appender = lock_journal(SessionFiles(layout, files.session_id))
    if appender is None:
        raise LeaseHeldError.naming(files.session_id)
    return appender


class FileStaging:
    def __init__(self, threads: Threads, files: SessionFiles, appender: Appender) -> None:
        self._threads = threads
        self._files = files
        self._appender = appender

    async def append(self, entries: Sequence[Entry]) -> None:
        await self._threads.run(self._appender.append, entries)

    async def put_blob(self, sha256: str, data: bytes) -> None:
        await self._threads.run(self._appender.put_blob, sha256, data)

    async def commit(self) -> None:
        await self._threads.run(self._commit)

    async def discard(self) -> None:
        await self._threads.run(self._discard)

    def _commit(self) -> None:
        files, staged = self._files, self._appender.files
        placeholder = lock_journal(files)
        try:
            if placeholder is None or placeholder.tail.seq:
                raise SessionExistsError.naming(files.session_id)
            if blobs := disk.names_in(staged.blobs):
                disk.make_directory(files.layout.blobs)
                disk.make_directory(files.blobs)
                for name in blobs:
                    os.replace(f"{staged.blobs}/{name}", f"{files.blobs}/{name}")
                disk.sync_directory(files.blobs)
            os.replace(staged.journal, files.journal)
            disk.sync_directory(files.layout.sessions)
        except OSError as error:
            raise write_failure(files, error) from error
        finally:
            if placeholder is not None:
                placeholder.close(None)

    def _discard(self) -> None:
        shutil.rmtree(self._appender.files.layout.root, ignore_errors=True)
        self._appender.close(None)


def version_of(status: os.stat_result) -> object:
    return status.st_size, status.st_mtime_ns


def delete_session(files: SessionFiles, if_version: object) -> bool:
    """Blocking. The tombstone comes first and the journal goes last, so it can be run again."""
    try:
        fd = disk.open_locked(files.journal, create=False)
    except FileNotFoundError:
        return False
    if fd is None:
        raise LeaseHeldError.naming(files.session_id)
    try:
        status = os.fstat(fd)
        if not status.st_nlink:  # An import replaced the file that we opened, or it was deleted.
            return delete_session(files, if_version)
        if if_version not in (None, version_of(status)):
            return False
        cache.unsettle(files)
        disk.make_directory(files.layout.deleted)
        disk.replace_file(files.tombstone, files.session_id.encode(), durable=True)
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(files.blobs)
        _sweep_staging(files.layout)
        for request_id in inbox.read(files):
            inbox.withdraw(files, request_id)
        for path in (files.open_state, files.ids, files.journal):
            disk.remove(path)
        disk.sync_directory(files.layout.sessions)
        return True
    finally:
        disk.close_locked(fd)
