"""Making a whole journal out of sight."""

import contextlib
import os
import shutil
import time
from collections.abc import Sequence

from harness_replay._ids import new_id
from harness_replay.backends.files import disk
from harness_replay.backends.files.layout import Layout, SessionFiles
from harness_replay.backends.files.lease import Appender, lock_journal, write_failure
from harness_replay.backends.files.snapshot import durable_tail
from harness_replay.backends.files.threads import Threads
from harness_replay.errors import LeaseHeldError, ReplayError, SessionExistsError
from harness_replay.journal.backend import Entry

# How long a staging directory may go without a locked journal, at its start and at its end.
_SETTING_UP_SECONDS = 600


def sweep_staging(layout: Layout) -> None:
    """Remove what killed imports left behind."""
    names: list[str] = []
    with contextlib.suppress(PermissionError):  # Another user's leftovers must not stop a delete.
        names = disk.names_in(layout.staging)
    for name in names:
        staged = Layout(f"{layout.staging}/{name}")
        with contextlib.suppress(FileNotFoundError, PermissionError):
            if _is_abandoned(staged):
                shutil.rmtree(staged.root, ignore_errors=True)


def _is_abandoned(staged: Layout) -> bool:
    # Both are made once the journal is locked, and may outlast it: in a swap, or a power loss.
    had_begun = disk.exists(staged.active) or disk.exists(staged.blobs)
    for name in disk.names_in(staged.sessions):
        with disk.opened(f"{staged.sessions}/{name}") as fd:
            if had_begun or os.fstat(fd).st_size:  # Its writer locks it before the first byte.
                with disk.probe(fd) as held:
                    return not held
    return had_begun or time.time() - os.stat(staged.root).st_mtime > _SETTING_UP_SECONDS


def _check_vacant(files: SessionFiles) -> None:
    try:
        tail = durable_tail(files)
    except ReplayError as error:
        raise SessionExistsError.naming(files.session_id) from error
    if tail.seq or tail.fault(files):
        raise SessionExistsError.naming(files.session_id)


def begin_staging(files: SessionFiles) -> Appender:
    _check_vacant(files)
    return stage_journal(files, None)


def stage_journal(files: SessionFiles, journal_id: str | None) -> Appender:
    """Blocking. The new journal is written to a small store of its own inside this one."""
    sweep_staging(files.layout)
    owner, root = files.layout.owner, files.layout.staging
    layout = Layout(f"{root}/{new_id()}", owner)
    for directory in (root, layout.root, layout.sessions):
        owner.make_directory(directory, durable=False)
    appender = lock_journal(SessionFiles(layout, files.session_id), journal_id)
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
        files = self._files
        placeholder = lock_journal(files)
        try:
            if placeholder is None or placeholder.tail.seq:
                raise SessionExistsError.naming(files.session_id)
            self._move_in()
        except OSError as error:
            raise write_failure(files, error) from error
        finally:
            if placeholder is not None:
                placeholder.close(None)

    def _move_in(self) -> None:
        files, staged = self._files, self._appender.files
        if blobs := disk.names_in(staged.blobs):
            files.make_blob_directory()
            for name in blobs:
                os.replace(f"{staged.blobs}/{name}", f"{files.blobs}/{name}")
            disk.sync_directory(files.blobs)
        os.replace(staged.journal, files.journal)
        disk.sync_directory(files.layout.sessions)

    def _discard(self) -> None:
        shutil.rmtree(self._appender.files.layout.root, ignore_errors=True)
        self._appender.close(None)
