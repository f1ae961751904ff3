"""Deleting a session, on a full disk too. Blocking.

A tombstone retires the id. It comes first, and the journal's bytes go last, so that a delete which
was killed can be told from a finished one and run again.
"""

import contextlib
import os
import shutil

from harness_replay.backends.files import cache, disk, inbox
from harness_replay.backends.files.catalog import id_in_header, version_of
from harness_replay.backends.files.journal_file import BLOCK_BYTES
from harness_replay.backends.files.layout import (
    HASHED_MARK,
    JOURNAL_SUFFIX,
    Layout,
    SessionFiles,
    file_name,
    id_from_name,
)
from harness_replay.backends.files.staging import sweep_staging
from harness_replay.backends.paging import page_of_ids
from harness_replay.errors import LeaseHeldError
from harness_replay.limits import MAX_ID_CHARS

# How many caches of other sessions may go, to make room for a directory's next block.
_MAX_EVICTIONS = 16


def delete_session(files: SessionFiles, if_version: object) -> bool:
    try:
        fd = disk.locked(os.open(files.journal, os.O_RDWR))
    except FileNotFoundError:
        if files.is_deleted:
            _free(files)
        return False
    if fd is None:
        raise LeaseHeldError.naming(files.session_id)
    try:
        status = os.fstat(fd)
        if not status.st_nlink:  # An import replaced the file that we opened, or it was deleted.
            return delete_session(files, if_version)
        if if_version not in (None, version_of(status)):
            return False
        _retire(files)
        _free(files)
        with contextlib.suppress(OSError):  # A listing can then go on from where the session stood.
            os.utime(files.tombstone, ns=(status.st_atime_ns, status.st_mtime_ns))
        return True
    finally:
        disk.close_locked(fd)


def _retire(files: SessionFiles) -> None:
    try:
        _write_tombstone(files)
    except OSError as error:
        if error.errno not in disk.NO_SPACE:
            raise
        _move_journal_to_tombstone(files)


def _write_tombstone(files: SessionFiles) -> None:
    layout = files.layout
    layout.owner.make_directory(layout.deleted, durable=True)
    layout.owner.replace_file(files.tombstone, files.session_id.encode(), durable=True)


def _move_journal_to_tombstone(files: SessionFiles) -> None:
    """A rename needs no room, unless its directory has to be made or to grow."""
    layout = files.layout
    cache.forget(files)
    spare = sorted(disk.names_in(layout.cache), key=lambda name: name.endswith(".ids"))
    del spare[:-_MAX_EVICTIONS]
    while True:
        try:
            layout.owner.make_directory(layout.deleted, durable=True)
            os.replace(files.journal, files.tombstone)
            return disk.sync_directory(layout.deleted)
        except OSError as error:
            if error.errno not in disk.NO_SPACE or not spare:
                raise
            disk.remove(f"{layout.cache}/{spare.pop()}")


def _free(files: SessionFiles) -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(files.blobs)
    sweep_staging(files.layout)
    for request_id in inbox.read(files):
        inbox.withdraw(files, request_id)
    cache.forget(files)
    disk.remove(files.journal)
    disk.sync_directory(files.layout.sessions)
    if _holds_a_journal(files):
        with disk.opened(files.tombstone, os.O_RDWR) as fd:
            # The header tells the id, in case the room that this makes is taken at once.
            os.ftruncate(fd, os.pread(fd, BLOCK_BYTES, 0).find(b"\n") + 1)
            disk.sync(fd)
        with contextlib.suppress(OSError):
            _write_tombstone(files)


def _holds_a_journal(files: SessionFiles) -> bool:
    return os.stat(files.tombstone).st_size != len(files.session_id.encode())


def sweep(layout: Layout) -> None:
    """Free what killed imports and deletes left behind."""
    sweep_staging(layout)
    journals = set(disk.names_in(layout.sessions))
    for name in disk.names_in(layout.deleted):
        if session_id := _deleted_id(layout, name):
            files = SessionFiles(layout, session_id)
            if name + JOURNAL_SUFFIX in journals or _holds_a_journal(files):
                with contextlib.suppress(LeaseHeldError):
                    delete_session(files, None)


def deleted_ids(layout: Layout, after: str | None, limit: int) -> list[str]:
    ids = filter(None, (_deleted_id(layout, name) for name in disk.names_in(layout.deleted)))
    return page_of_ids(dict.fromkeys(ids, 0), after=after, limit=limit, recent=False)


def _deleted_id(layout: Layout, name: str) -> str | None:
    if HASHED_MARK not in name:
        return id_from_name(name)
    path = f"{layout.deleted}/{name}"
    with open(path, encoding="utf-8", errors="replace") as tombstone:
        session_id = tombstone.read(MAX_ID_CHARS)
    return session_id if file_name(session_id) == name else id_in_header(path, name)
