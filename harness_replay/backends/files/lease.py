"""Writing a journal. The lease is an exclusive `flock` on the file itself.

Some file systems grant that lock to everyone, so no write relies on it. A journal is open for
appending only, and a writer checks the file before each write and its own bytes after it.
"""

import contextlib
import os
from collections.abc import Callable, Collection, Sequence
from functools import partial

from harness_replay._tasks import log
from harness_replay.backends.files import cache, disk, lines
from harness_replay.backends.files.id_index import IdIndex, slot_of
from harness_replay.backends.files.journal_file import JournalFile
from harness_replay.backends.files.layout import SessionFiles
from harness_replay.backends.files.snapshot import unreadable
from harness_replay.backends.files.tail import Tail, read_tail, unchanged
from harness_replay.backends.files.threads import Threads
from harness_replay.errors import LeaseLostError, WriteError
from harness_replay.journal.backend import Checkpoint, Entry, KnownIdsError
from harness_replay.limits import KIB, MIB

# Whoever opens a journal checks its last write, so a larger one is finished by a small one.
_LARGE_WRITE_BYTES = 512 * KIB
# Saving the id index costs its whole size; not saving it costs the next writer this much reading.
_UNINDEXED_BYTES_AT_RELEASE = 256 * KIB
_UNINDEXED_BYTES_WHILE_HELD = 32 * MIB


_APPENDING = os.O_RDWR | os.O_APPEND


def write_failure(files: SessionFiles, error: OSError) -> WriteError:
    return _doubtful_write(files, disk.explain_in_store(error))


def _doubtful_write(files: SessionFiles, cause: str) -> WriteError:
    return WriteError(
        f"a write to session {files.session_id!r} failed ({cause}) and is maybe "
        "written; mend the cause, open the session again and publish the same events",
        session_id=files.session_id,
    )


def _overtaken(files: SessionFiles) -> LeaseLostError:
    return LeaseLostError(
        f"something else has changed the journal of session {files.session_id!r}, so nothing was "
        "written; open the session again. If it was another writer, this file system's locks do "
        "not work: keep the store on a local disk or in a Docker volume",
        session_id=files.session_id,
    )


class Appender:
    """An open journal and its id index. Blocking."""

    def __init__(self, fd: int, files: SessionFiles, new_id: str | None = None) -> None:
        """Make the file ready for appends: cut what is unfinished, and refuse damage."""
        self.fd = fd
        self.files = files
        states, before = cache.SavedStates(files), os.fstat(fd)
        tail = read_tail(fd, files, states)
        if fault := tail.fault(files):
            raise fault
        file = JournalFile(fd, tail.end)
        states.unsettle(file)
        cache.mark_active(files)
        if (unfinished := max(0, before.st_size - tail.end)) > 0:
            if not unchanged(fd, before):  # Its writer is alive.
                raise _overtaken(files)
            log.info(
                "session %r: cut %d bytes of an unfinished write", files.session_id, unfinished
            )
            os.ftruncate(fd, tail.end)
        saved = states.fitting(file)
        if not tail.start:
            if os.fstat(fd).st_size:
                raise _overtaken(files)
            self._write(lines.header_line(files.session_id, new_id), 0)
            tail = read_tail(fd, files, states)
            file = JournalFile(fd, tail.end)
        elif unfinished or not (saved and saved.clean_close and saved.stamp.offset == tail.end):
            with disk.opened(files.journal, os.O_RDWR) as in_place:
                JournalFile(in_place, tail.end).write_again(tail.synced if tail.seq else 0)
            disk.sync_directory(files.layout.sessions)  # Whoever moved it in may have died first.
        if not tail.seq:
            files.layout.sync_way_to_journals()
        self.tail = tail
        self.index = IdIndex.load(files, file, tail)
        self._closing = file.closing_before(tail.end)

    def append(self, entries: Sequence[Entry]) -> None:
        slots = [slot_of(entry.id) for entry in entries]
        may_hold = self.index.may_hold
        suspects = [entry.id for entry, slot in zip(entries, slots, strict=True) if may_hold(slot)]
        if suspects and (known := self.find(suspects)):
            raise KnownIdsError(known)
        tail, closing = self.tail, self._closing
        large = sum([len(entry.body) for entry in entries[:-1]]) > _LARGE_WRITE_BYTES
        seq, end = tail.seq, tail.end
        try:
            self.refuse_if_behind()
            for part in (entries[:-1], entries[-1:]) if large else (entries,):
                synced = end
                data = lines.frame(part, seq + 1, lines.seed_after(closing) or 0, synced)
                self._write(data, end)
                seq, end, closing = seq + len(part), end + len(data), data[-lines.CLOSING_BYTES :]
        except OSError as error:
            raise write_failure(self.files, error) from error
        self.tail, self._closing = Tail(tail.start, end, seq, synced, tail.journal_id), closing
        for seq, slot in enumerate(slots, tail.seq + 1):
            self.index.add(slot, seq)

    def refuse_if_behind(self) -> None:
        tail, status = self.tail, os.fstat(self.fd)
        if status.st_size == tail.end and status.st_nlink:
            return
        if disk.exists(self.files.journal) and os.stat(self.files.journal).st_size < tail.end:
            # Nobody else knows how far it went. An empty state is one that has to be rebuilt.
            self._save_state(b"", idle=False, clean_close=False)
        raise _overtaken(self.files)

    def _write(self, data: bytes, offset: int) -> None:
        """If a rival came first, the bytes land after the rival's and not on them."""
        disk.write_at(self.fd, data, offset)
        disk.sync(self.fd)
        closing = data[-lines.CLOSING_BYTES :]
        if os.pread(self.fd, len(closing), offset + len(data) - len(closing)) == closing:
            return
        # There they fail their checksum, so nobody can have built on them.
        start = os.fstat(self.fd).st_size - len(data)
        if start >= 0 and os.pread(self.fd, len(data), start) == data:
            os.ftruncate(self.fd, start)
        raise _doubtful_write(self.files, "another writer wrote at the same moment")

    def find(self, record_ids: Collection[str]) -> dict[str, int]:
        try:
            # A descriptor of its own, since the lease's may be closed while this runs.
            with disk.opened(self.files.journal) as fd:
                file = JournalFile(fd, os.fstat(fd).st_size)
                return self.index.find(record_ids, self.files.session_id, file, self.tail.start)
        except OSError as error:
            raise unreadable(self.files, 1, error) from error

    def put_blob(self, sha256: str, data: bytes) -> None:
        try:
            self.files.put_blob(sha256, data)
        except OSError as error:
            raise write_failure(self.files, error) from error

    def save(self, checkpoint: Checkpoint, *, releasing: bool) -> None:
        tail = self.tail
        if checkpoint.seq != tail.seq:
            return
        allowed = _UNINDEXED_BYTES_AT_RELEASE if releasing else _UNINDEXED_BYTES_WHILE_HELD
        if tail.end - self.index.stamp.offset > allowed:
            self.index.stamp = self._stamp
            cache.store(self.files.layout, self.files.ids, self.index)
        idle = checkpoint.idle and releasing
        self._save_state(checkpoint.state, idle=idle, clean_close=releasing)

    @property
    def _stamp(self) -> cache.Stamp:
        return cache.Stamp(self.tail.seq, self.tail.end, self._closing)

    def _save_state(self, state: bytes, *, idle: bool, clean_close: bool) -> None:
        tail = self.tail
        saved = cache.SavedState(
            self._stamp, tail.journal_id, tail.synced, state, idle, clean_close
        )
        cache.save_state(self.files, saved)

    def close(self, checkpoint: Checkpoint | None) -> None:
        try:
            if checkpoint is not None:
                self.save(checkpoint, releasing=True)
                if checkpoint.at_rest:
                    cache.unmark_active(self.files)
        finally:
            disk.close_locked(self.fd)


def _open_journal(files: SessionFiles) -> int:
    with contextlib.suppress(FileNotFoundError):
        return os.open(files.journal, _APPENDING)
    cache.forget(files)  # Of a journal that was removed by hand, or that a backup did not have.
    with contextlib.suppress(FileExistsError):
        return files.layout.owner.create_file(files.journal, _APPENDING)
    return os.open(files.journal, _APPENDING)


def warn_if_lock_is_shared(files: SessionFiles) -> None:
    """Blocking. Call it while the journal is locked."""
    with contextlib.suppress(OSError), disk.opened(files.journal) as fd, disk.probe(fd) as held:
        if not held:
            log.warning(
                "file locks exclude nobody in %r, so let only one process use the store, or move "
                "it to a local disk or a Docker volume",
                files.layout.root,
            )


def lock_journal(files: SessionFiles, new_id: str | None = None) -> Appender | None:
    """Blocking. None if another writer holds the journal. `new_id` is for one that is new."""
    try:
        files.refuse_if_deleted()
        fd = disk.locked(_open_journal(files))
        if fd is None:
            return None
        try:
            if files.is_deleted:  # Since the first look, so the open may have made a new file.
                disk.remove(files.journal)
                files.refuse_if_deleted()
            if os.fstat(fd).st_nlink:
                return Appender(fd, files, new_id)
        except BaseException:
            disk.close_locked(fd)
            raise
        disk.close_locked(fd)  # An import replaced the file that we opened.
        return None
    except OSError as error:
        raise WriteError(
            f"session {files.session_id!r} cannot be opened for writing: "
            + disk.explain_in_store(error),
            session_id=files.session_id,
        ) from error


class FileLease:
    """Each call waits for its thread, cancelled or not, so two never touch the file at once."""

    def __init__(self, threads: Threads, appender: Appender, forget: Callable[[], object]) -> None:
        self._threads = threads
        self.appender = appender
        self._forget = forget

    @property
    def tip(self) -> int:
        return self.appender.tail.seq

    def on_lost(self, callback: Callable[[], None]) -> None:
        """The kernel never takes a lock from a living process."""

    async def append(self, entries: Sequence[Entry]) -> None:
        await self._threads.run_to_end(self.appender.append, entries)

    async def put_blob(self, sha256: str, data: bytes) -> None:
        await self._threads.run_to_end(self.appender.put_blob, sha256, data)

    async def save(self, checkpoint: Checkpoint) -> None:
        save = partial(self.appender.save, checkpoint, releasing=False)
        await self._threads.run_to_end(save)

    async def release(self, checkpoint: Checkpoint | None) -> None:
        self._forget()
        await self._threads.run_to_end(self.appender.close, checkpoint)
