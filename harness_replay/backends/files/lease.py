"""Writing a journal. The lease is an exclusive `flock` on the file itself."""

import os
from collections.abc import Callable, Collection, Sequence
from functools import partial

from harness_replay._tasks import log
from harness_replay.backends.files import cache, disk, lines
from harness_replay.backends.files.id_index import IdIndex, slot_of
from harness_replay.backends.files.journal_file import JournalFile, damage
from harness_replay.backends.files.layout import SessionFiles
from harness_replay.backends.files.snapshot import unreadable
from harness_replay.backends.files.tail import Tail, read_tail
from harness_replay.backends.files.threads import Threads
from harness_replay.errors import WriteError
from harness_replay.journal.backend import Checkpoint, Entry, KnownIdsError
from harness_replay.limits import KIB, MIB

# Whoever opens a journal checks its last write, so a larger one is finished by a small one.
_LARGE_WRITE_BYTES = 512 * KIB
# Saving the id index costs its whole size; not saving it costs the next writer this much reading.
_UNINDEXED_BYTES_AT_RELEASE = 256 * KIB
_UNINDEXED_BYTES_WHILE_HELD = 32 * MIB


def write_failure(files: SessionFiles, error: OSError) -> WriteError:
    return WriteError(
        f"a write to session {files.session_id!r} failed ({disk.explain(error)}) and is maybe "
        "written; mend the cause, open the session again and publish the same events",
        session_id=files.session_id,
    )


class Appender:
    """An open journal and its id index. Blocking."""

    def __init__(self, fd: int, files: SessionFiles) -> None:
        """Make the file ready for appends: cut what is unfinished, and refuse damage."""
        self.fd = fd
        self.files = files
        tail = read_tail(fd, files)
        if tail.damaged:
            raise damage(files.session_id, tail.seq + 1, tail.end)
        if (unfinished := os.fstat(fd).st_size - tail.end) > 0:
            log.info(
                "session %r: cut %d bytes of an unfinished write", files.session_id, unfinished
            )
            os.ftruncate(fd, tail.end)
        if not tail.start:
            disk.write_at(fd, lines.header_line(files.session_id), 0)
            tail = read_tail(fd, files)
        file = JournalFile(fd, tail.end)
        saved = cache.saved_state(files, file)
        if saved is None and (known := cache.last_known_seq(files, tail.journal_id)) > tail.seq:
            message = "session %r reached seq %d and now ends at %d: it was cut, or restored"
            log.warning(message, files.session_id, known, tail.seq)
        if unfinished or not (saved and saved.clean_close and saved.stamp.offset == tail.end):
            file.write_again(tail.synced if tail.seq else 0)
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
            for part in (entries[:-1], entries[-1:]) if large else (entries,):
                synced = end
                data = lines.frame(part, seq + 1, lines.seed_after(closing) or 0, synced)
                disk.write_at(self.fd, data, end)
                disk.sync(self.fd)
                seq, end, closing = seq + len(part), end + len(data), data[-lines.CLOSING_BYTES :]
        except OSError as error:
            raise write_failure(self.files, error) from error
        self.tail, self._closing = Tail(tail.start, end, seq, synced, tail.journal_id), closing
        for seq, slot in enumerate(slots, tail.seq + 1):
            self.index.add(slot, seq)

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
        stamp = cache.Stamp(tail.seq, tail.end, self._closing)
        allowed = _UNINDEXED_BYTES_AT_RELEASE if releasing else _UNINDEXED_BYTES_WHILE_HELD
        if tail.end - self.index.stamp.offset > allowed:
            self.index.stamp = stamp
            cache.store(self.files.ids, self.index)
        idle = checkpoint.idle and releasing
        saved = cache.SavedState(stamp, tail.journal_id, tail.synced, checkpoint.state, idle)
        saved.clean_close = releasing
        cache.save_state(self.files, saved)

    def close(self, checkpoint: Checkpoint | None) -> None:
        try:
            if checkpoint is not None:
                self.save(checkpoint, releasing=True)
        finally:
            disk.close_locked(self.fd)


def lock_journal(files: SessionFiles) -> Appender | None:
    """Blocking. None if another writer holds the journal."""
    try:
        files.refuse_if_deleted()
        fd = disk.open_locked(files.journal, create=True)
        if fd is None:
            return None
        try:
            if files.is_deleted:  # Since the first look, so the open may have made a new file.
                disk.remove(files.journal)
                files.refuse_if_deleted()
            if os.fstat(fd).st_nlink:
                cache.unsettle(files)
                return Appender(fd, files)
        except BaseException:
            disk.close_locked(fd)
            raise
        disk.close_locked(fd)  # An import replaced the file that we opened.
        return None
    except OSError as error:
        raise WriteError(
            f"session {files.session_id!r} cannot be opened for writing: {disk.explain(error)}",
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
