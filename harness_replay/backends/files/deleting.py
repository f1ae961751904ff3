"""Deleting a session, on a full disk too. Blocking.

A tombstone, an empty file whose name is a hash, retires the id. It comes first, and the journal's
bytes go last, so that a delete which was killed can be told from a finished one and run again.
"""

import contextlib
import os
import shutil

from harness_replay._ids import retired_name
from harness_replay.backends.files import cache, disk, inbox
from harness_replay.backends.files.catalog import id_of, version_of
from harness_replay.backends.files.journal_file import JournalFile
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
from harness_replay.errors import LeaseHeldError, ReplayError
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
        write_tombstone(files.layout, retired_name(files.session_id))
    except OSError as error:
        if error.errno not in disk.NO_SPACE:
            raise
        _move_journal_to_tombstone(files)


def write_tombstone(layout: Layout, name: str) -> None:
    if not disk.exists(path := layout.tombstone(name)):
        layout.owner.make_directory(layout.deleted, durable=True)
        layout.owner.replace_file(path, b"", durable=True)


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
    disk.remove(files.rewrite_note)
    disk.remove(files.journal)
    disk.sync_directory(files.layout.sessions)
    _hide_id(files)


def _hide_id(files: SessionFiles, *, durable: bool = True) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.replace(files.readable_tombstone, files.tombstone)
    if (status := os.stat(files.tombstone)).st_size:
        with disk.opened(files.tombstone, os.O_RDWR) as fd:
            os.ftruncate(fd, 0)
            os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))
            if durable:
                disk.sync(fd)


def hide_deleted_ids(layout: Layout) -> None:
    """The first release named a tombstone as it named the journal, and wrote the id into it."""
    for files in _readable_tombstones(layout):
        with contextlib.suppress(LeaseHeldError):
            is_finished = os.path.getsize(files.readable_tombstone) == len(
                files.session_id.encode()
            )
            if is_finished and not disk.exists(files.journal):
                _hide_id(files, durable=False)  # What a power loss undoes is done again.
            else:
                delete_session(files, None)


def sweep(layout: Layout) -> None:
    """Free what killed imports and deletes left behind."""
    sweep_staging(layout)
    layout.remove_leftovers()
    hide_deleted_ids(layout)
    retired = set(_hashed_names(layout))
    journals = (name.removesuffix(JOURNAL_SUFFIX) for name in disk.names_in(layout.sessions))
    unfinished = [id_of(layout, name) for name in journals] if retired else []
    unfinished += [_id_held_by(layout.tombstone(name)) for name in retired]
    for session_id in unfinished:
        if session_id is not None and retired_name(session_id) in retired:
            with contextlib.suppress(LeaseHeldError):
                delete_session(SessionFiles(layout, session_id), None)


def retired_names(layout: Layout, after: str | None, limit: int) -> list[str]:
    names = [retired_name(files.session_id) for files in _readable_tombstones(layout)]
    names += _hashed_names(layout)
    return page_of_ids(dict.fromkeys(names, 0), after=after, limit=limit, recent=False)


def _hashed_names(layout: Layout) -> list[str]:
    return [name[1:] for name in disk.names_in(layout.deleted) if name.startswith(HASHED_MARK)]


def _readable_tombstones(layout: Layout) -> list[SessionFiles]:
    found = []
    for name in disk.names_in(layout.deleted):
        if not name.startswith(HASHED_MARK):
            session_id = id_from_name(name) or _id_held_by(f"{layout.deleted}/{name}")
            if session_id is not None and file_name(session_id) == name:
                found.append(SessionFiles(layout, session_id))
    return found


def _id_held_by(tombstone: str) -> str | None:
    """It may be a journal that was moved there, or hold the id alone."""
    with contextlib.suppress(FileNotFoundError):
        if size := os.path.getsize(tombstone):
            with disk.opened(tombstone) as fd:
                file = JournalFile(fd, size)
                with contextlib.suppress(ReplayError):
                    if found := file.header(""):
                        return found[0].session
                return file.read(0, 4 * MAX_ID_CHARS).decode(errors="replace")
    return None
