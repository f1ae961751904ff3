"""What can be said of sessions without reading their records. Blocking."""

import bisect
import contextlib
import os
import time
from collections.abc import Collection, Iterable

from harness_replay._tasks import log
from harness_replay.backends.files import cache, disk
from harness_replay.backends.files.damage_notes import DamageNotes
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
from harness_replay.backends.files.tail import read_tail
from harness_replay.errors import ReplayError
from harness_replay.journal.backend import Checkpoint, SessionStat

_KEEP_ORDER_SECONDS = 30.0
_FINE_TICK_NS = 50_000_000
_COARSE_TICK_NS = 2_000_000_000
_MIN_CHECKS_TO_SAVE = 64
_HEADER_BYTES = 2048

_Fingerprint = tuple[int, int, int, int]


def _stems(directory: str, suffix: str) -> set[str]:
    return {name[: -len(suffix)] for name in disk.names_in(directory) if name.endswith(suffix)}


def version_of(status: os.stat_result) -> object:
    return status.st_size, status.st_mtime_ns


def id_in_header(path: str, name: str) -> str | None:
    """The id of a session whose file name is too short to hold it."""
    try:
        with disk.opened(path) as fd:
            found = JournalFile(fd, os.fstat(fd).st_size).header(name)
    except FileNotFoundError:
        return None
    except (OSError, ReplayError) as error:
        if isinstance(error, OSError) and error.errno in disk.PROCESS_IS_SHORT:
            raise
        cause = disk.explain_in_store(error) if isinstance(error, OSError) else "a damaged header"
        log.warning("the journal %r cannot be listed, since its id is unreadable: %s", name, cause)
        return None
    return found[0].session if found and file_name(found[0].session) == name else None


def id_of(layout: Layout, name: str) -> str | None:
    if HASHED_MARK not in name:
        return id_from_name(name)
    return id_in_header(f"{layout.sessions}/{name}{JOURNAL_SUFFIX}", name)


def _ids_by_name(layout: Layout, names: Iterable[str]) -> dict[str, str]:
    return {name: found for name in names if (found := id_of(layout, name)) is not None}


def _written_at(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:  # A link that leads nowhere, or to a place that is closed to us.
        return os.lstat(path).st_mtime_ns


def _deleted_at(files: SessionFiles) -> int:
    try:
        return _written_at(files.readable_tombstone)
    except FileNotFoundError:
        return _written_at(files.tombstone)


class Pages:
    """Pages of session ids. A listing is kept, or each page would cost the whole directory."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._by_id: tuple[int | None, list[str]] = (None, [])
        self._by_time: tuple[float, list[str], dict[str, int]] = (0.0, [], {})

    def page(self, after: str | None, limit: int, recent: bool) -> list[str]:
        if recent:
            listed_at, ids, places = self._by_time
            # Whatever was written since belongs before `after`, so an earlier order can go on.
            if after not in places or time.monotonic() - listed_at > _KEEP_ORDER_SECONDS:
                _, ids, places = self._by_time = self._list_by_time()
            start = 0 if after is None else places.get(after, -1) + 1
        else:
            ids = self._list_by_id()
            start = 0 if after is None else bisect.bisect_right(ids, after)
        return ids[start : start + limit]

    def _list_by_id(self) -> list[str]:
        try:
            changed_at = os.stat(self._layout.sessions).st_ctime_ns
        except FileNotFoundError:
            return []
        version, ids = self._by_id
        if version != changed_at:
            # Within one tick of the file system's clock, a later change would leave no trace.
            tick = _FINE_TICK_NS if changed_at % 10**9 else _COARSE_TICK_NS
            settled = time.time_ns() - changed_at > tick
            names = _stems(self._layout.sessions, JOURNAL_SUFFIX)
            found = _ids_by_name(self._layout, names)
            ids = sorted(found.values())
            headless = any(HASHED_MARK in name for name in names - found.keys())
            self._by_id = changed_at if settled and not headless else None, ids
        return ids

    def _list_by_time(self) -> tuple[float, list[str], dict[str, int]]:
        written = []
        for session_id in self._list_by_id():
            with contextlib.suppress(FileNotFoundError):
                path = f"{self._layout.sessions}/{file_name(session_id)}{JOURNAL_SUFFIX}"
                written.append((-_written_at(path), session_id))
        ids = [session_id for _, session_id in sorted(written)]
        return time.monotonic(), ids, {session_id: n for n, session_id in enumerate(ids)}


class IdleMarks:
    """Tells the sessions that are idle by a mark which describes their journal as it is now."""

    def __init__(self, layout: Layout, *, read_only: bool) -> None:
        self._layout = layout
        self._read_only = read_only
        # The fingerprints of the journals whose marks were found true. Saved for the next harness:
        # no copy of a journal has the same one, so it can mislead none. It names no session,
        # because a deleted session's id must not stay behind.
        self._checked: set[_Fingerprint] = set()
        self._path = f"{layout.cache}/checked-marks"
        self._unsaved = 0

    def unsettled_ids(self) -> list[str]:
        layout = self._layout
        names = _stems(layout.sessions, JOURNAL_SUFFIX)
        marked: set[str] = set()
        with contextlib.suppress(PermissionError, NotADirectoryError):
            marked = names & _stems(layout.cache, IDLE_SUFFIX)
        self._checked = self._checked or cache.load(self._path, set[_Fingerprint]) or set()
        idle = self._check(sorted(marked)) if marked else {}
        self._checked = set(idle.values())
        if self._unsaved >= max(_MIN_CHECKS_TO_SAVE, len(idle) // 16) and not self._read_only:
            self._unsaved = 0
            cache.store(layout, self._path, self._checked)
        return sorted(_ids_by_name(layout, names - idle.keys()).values())

    def _check(self, names: list[str]) -> dict[str, _Fingerprint]:
        """Costs one stat for each journal that has not changed since the last search."""
        idle = {}
        with disk.opened(self._layout.sessions) as directory:
            for name in names:
                try:
                    status = os.stat(name + JOURNAL_SUFFIX, dir_fd=directory)
                    seen = cache.fingerprint(status)
                    if seen in self._checked:
                        idle[name] = seen
                    elif self._mark_fits(name, status.st_size):
                        idle[name] = seen
                        self._unsaved += 1
                except OSError:
                    continue  # It gets a look, which tells what is wrong.
        return idle

    def _mark_fits(self, name: str, size: int) -> bool:
        saved = cache.load(f"{self._layout.cache}/{name}{IDLE_SUFFIX}", cache.SavedState)
        with disk.opened(f"{self._layout.sessions}/{name}{JOURNAL_SUFFIX}") as fd:
            return bool(saved and saved.idle and saved.stamp.is_tip_of(JournalFile(fd, size)))


def active_ids(layout: Layout) -> list[str]:
    with contextlib.suppress(PermissionError, NotADirectoryError):
        return list(_ids_by_name(layout, disk.names_in(layout.active)).values())
    return []


def heads(
    layout: Layout, session_ids: Collection[str], checkpoints: bool, notes: DamageNotes
) -> dict[str, SessionStat]:
    found = {}
    for session_id in session_ids:
        files = SessionFiles(layout, session_id)
        try:
            with contextlib.suppress(FileNotFoundError):
                found[session_id] = _head(files, checkpoints, notes)
            if files.is_deleted:
                found[session_id] = SessionStat(
                    0, None, held=False, deleted=True, written_at=_deleted_at(files)
                )
        except OSError as error:
            if error.errno in disk.PROCESS_IS_SHORT:
                raise
            # It is not absent, and is no reason to fail the others. Whoever reads it learns why.
            size = found[session_id].size_bytes if session_id in found else 0
            found[session_id] = head = SessionStat(size, error.errno, held=False)
            with contextlib.suppress(OSError):
                found[session_id] = head._replace(written_at=_written_at(files.journal))
    return found


def _head(files: SessionFiles, checkpoints: bool, notes: DamageNotes) -> SessionStat:
    with disk.opened(files.journal) as fd:
        with disk.probe(fd) as held:
            status = os.fstat(fd)
        head = SessionStat(status.st_size, version_of(status), held, written_at=status.st_mtime_ns)
        if not checkpoints:
            return head
        saved = cache.SavedStates(files).fitting(JournalFile(fd, status.st_size))
        edition = _edition_of(fd)
    return head._replace(
        checkpoint=saved.checkpoint if saved else None,
        current=saved is not None and saved.stamp.offset == status.st_size,
        damage_met_at=notes.seqs(files),
        edition=edition,
    )


def _edition_of(fd: int) -> bytes:
    """The header, which has the journal's random id."""
    return os.pread(fd, _HEADER_BYTES, 0).partition(b"\n")[0]


def remember(files: SessionFiles, checkpoint: Checkpoint, edition: object) -> None:
    with (
        contextlib.suppress(OSError, ReplayError),
        disk.opened(files.journal, os.O_RDWR) as fd,
        disk.probe(fd) as held,
    ):
        if held or files.is_deleted or edition not in (None, _edition_of(fd)):
            return
        if not os.fstat(fd).st_nlink:  # It was replaced since we opened it.
            return
        tail = read_tail(fd, files, cache.SavedStates(files))
        if tail.seq and tail.seq == checkpoint.seq and not tail.fault(files):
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
