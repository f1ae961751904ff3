"""What can be said of sessions without reading their records. Blocking."""

import contextlib
import os
from collections.abc import Collection, Iterable

from harness_replay._tasks import log
from harness_replay.backends.files import cache, disk
from harness_replay.backends.files.journal_file import JournalFile
from harness_replay.backends.files.layout import (
    HASHED_MARK,
    IDLE_SUFFIX,
    JOURNAL_SUFFIX,
    Layout,
    SessionFiles,
    file_name,
    id_from_name,
)
from harness_replay.backends.files.staging import version_of
from harness_replay.backends.files.tail import read_tail
from harness_replay.backends.paging import page_of_ids
from harness_replay.errors import ReplayError
from harness_replay.journal.backend import Checkpoint, Head


def _stems(directory: str, suffix: str) -> set[str]:
    return {name[: -len(suffix)] for name in disk.names_in(directory) if name.endswith(suffix)}


def _id_of(layout: Layout, name: str) -> str | None:
    if HASHED_MARK not in name:
        return id_from_name(name)
    try:
        with disk.opened(f"{layout.sessions}/{name}{JOURNAL_SUFFIX}") as fd:
            found = JournalFile(fd, os.fstat(fd).st_size).header(name)
    except FileNotFoundError:
        return None
    except ReplayError:
        log.warning("the journal %r has a damaged header, so its session cannot be listed", name)
        return None
    return found[0].session if found and file_name(found[0].session) == name else None


def _ids_by_name(layout: Layout, names: Iterable[str]) -> dict[str, str]:
    return {name: found for name in names if (found := _id_of(layout, name)) is not None}


def session_ids(layout: Layout, after: str | None, limit: int, recent: bool) -> list[str]:
    written_at = {}
    for name, session_id in _ids_by_name(layout, _stems(layout.sessions, JOURNAL_SUFFIX)).items():
        with contextlib.suppress(FileNotFoundError):
            path = f"{layout.sessions}/{name}{JOURNAL_SUFFIX}"
            written_at[session_id] = os.stat(path).st_mtime_ns if recent else 0
    return page_of_ids(written_at, after=after, limit=limit, recent=recent)


def unsettled_ids(layout: Layout) -> list[str]:
    names = _stems(layout.sessions, JOURNAL_SUFFIX) - _stems(layout.cache, IDLE_SUFFIX)
    return sorted(_ids_by_name(layout, names).values())


def heads(layout: Layout, session_ids: Collection[str], checkpoints: bool) -> dict[str, Head]:
    found = {}
    for session_id in session_ids:
        files = SessionFiles(layout, session_id)
        with contextlib.suppress(FileNotFoundError), disk.opened(files.journal) as fd:
            with disk.probe(fd) as held:
                status = os.fstat(fd)
            saved = (
                cache.saved_state(files, JournalFile(fd, status.st_size)) if checkpoints else None
            )
            found[session_id] = Head(
                status.st_size,
                version_of(status),
                held,
                checkpoint=saved.checkpoint if saved else None,
                current=saved is not None and saved.stamp.offset == status.st_size,
            )
        if files.is_deleted:
            found[session_id] = Head(0, None, held=False, deleted=True)
    return found


def remember(files: SessionFiles, checkpoint: Checkpoint) -> None:
    with (
        contextlib.suppress(OSError, ReplayError),
        disk.opened(files.journal, os.O_RDWR) as fd,
        disk.probe(fd) as held,
    ):
        if held or files.is_deleted:
            return
        tail = read_tail(fd, files)
        if tail.seq and tail.seq == checkpoint.seq and not tail.damaged:
            file, status = JournalFile(fd, tail.end), os.fstat(fd)
            try:
                file.write_again(tail.synced)
            finally:
                os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))
            closing = file.closing_before(tail.end)
            stamp = cache.Stamp(tail.seq, tail.end, closing)
            saved = cache.SavedState(
                stamp, tail.journal_id, tail.synced, checkpoint.state, checkpoint.idle
            )
            cache.save_state(files, saved)
