"""Making a whole journal out of sight, and deleting one."""

import contextlib
import os
import shutil
from collections.abc import Sequence

from harness_replay._ids import new_id
from harness_replay.backends.files import cache, disk
from harness_replay.backends.files.layout import Layout, SessionFiles
from harness_replay.backends.files.lease import Appender, lock_journal, write_failure
from harness_replay.backends.files.snapshot import durable_tail
from harness_replay.backends.files.threads import Threads
from harness_replay.errors import LeaseHeldError, SessionExistsError
from harness_replay.journal.backend import Entry


def _staging_root(files: SessionFiles) -> str:
    return f"{files.layout.root}/staging"


def _sweep(files: SessionFiles) -> None:
    """Remove what killed imports of this session left behind."""
    for name in disk.names_in(_staging_root(files)):
        if name.startswith(f"{files.name}."):
            staged = SessionFiles(Layout(f"{_staging_root(files)}/{name}"), files.session_id)
            with (
                contextlib.suppress(FileNotFoundError),
                disk.opened(staged.journal) as fd,
                disk.probe(fd) as held,
            ):
                if not held:
                    shutil.rmtree(staged.layout.root, ignore_errors=True)


def begin_staging(files: SessionFiles) -> Appender:
    """Blocking. The new journal is written to a small store of its own inside this one."""
    if durable_tail(files).seq:
        raise SessionExistsError.naming(files.session_id)
    _sweep(files)
    disk.make_directory(_staging_root(files))
    layout = Layout(f"{_staging_root(files)}/{files.name}.{new_id()}")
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
        if if_version not in (None, version_of(os.fstat(fd))):
            return False
        cache.unsettle(files)
        disk.make_directory(files.layout.deleted)
        disk.replace_file(files.tombstone, b"", durable=True)
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(files.blobs)
        _sweep(files)
        for path in (files.open_state, files.ids, files.journal):
            disk.remove(path)
        disk.sync_directory(files.layout.sessions)
        return True
    finally:
        disk.close_locked(fd)
