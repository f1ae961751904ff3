"""Putting a new journal with the same seqs in the place of a session's. Blocking.

What belonged to the old journal can only go after the swap. A note, written before the swap and
removed last, lets another process free it after a kill: see `finish_rewrite`.
"""

import contextlib
import os

from harness_replay.backends.files import cache, disk, lines
from harness_replay.backends.files.catalog import id_of
from harness_replay.backends.files.journal_file import JournalFile
from harness_replay.backends.files.layout import Layout, SessionFiles
from harness_replay.backends.files.lease import Appender, write_failure
from harness_replay.backends.files.staging import FileStaging, stage_journal, sweep_staging
from harness_replay.backends.files.threads import Threads
from harness_replay.backends.sqlite_index.index import SqliteIndex
from harness_replay.errors import ReplayError


def finish_rewrite(files: SessionFiles, fd: int, index: SqliteIndex) -> None:
    """Free what the journal that is open as `fd` has replaced. No other writer may hold it."""
    try:
        with open(files.rewrite_note, "rb") as note:
            edition, *old_blobs = os.fsdecode(note.read()).split("/")
    except FileNotFoundError:
        return
    layout, file = files.layout, JournalFile(fd, os.fstat(fd).st_size)
    found = file.header(files.session_id)
    # A power loss can bring back a note that was dealt with. Later records may use its blobs again.
    if found and edition == f"{found[0].journal} {file.size}":
        disk.sync_directory(layout.sessions)  # Or the old journal could return, without its blobs.
        for name in sorted(set(disk.names_in(files.blobs)).intersection(old_blobs)):
            disk.remove(f"{files.blobs}/{name}")
        cache.forget_contents(files)
        index.scrub([files.session_id])
        layout.remove_leftovers()
        sweep_staging(layout)  # A power loss can bring back what was swept before the rewrite.
        for directory in (files.blobs, layout.cache, layout.inbox, layout.staging, layout.root):
            disk.sync_directory_if_present(directory)
    disk.remove(files.rewrite_note)


def finish_rewrites(layout: Layout, index: SqliteIndex) -> None:
    """Of all sessions. One that is held is left to its writer."""
    for name in disk.names_in(layout.rewrites):
        if (session_id := id_of(layout, name)) is not None:
            files = SessionFiles(layout, session_id)
            with (
                contextlib.suppress(FileNotFoundError, ReplayError),
                disk.opened(files.journal) as fd,
                disk.probe(fd) as held,
            ):
                if not held and os.fstat(fd).st_nlink:
                    finish_rewrite(files, fd, index)


class FileRewrite(FileStaging):
    """It locks both journals, so no writer comes in before the old blobs have gone."""

    def __init__(
        self, threads: Threads, old: Appender, index: SqliteIndex, *, was_active: bool
    ) -> None:
        """Takes `old` over, and closes it if this fails."""
        try:
            new = stage_journal(old.files, lines.next_edition(old.tail.journal_id))
        except BaseException:
            old.close(None)
            raise
        super().__init__(threads, old.files, new)
        self._old = old
        self._index = index
        self._was_active = was_active

    def _commit(self) -> None:
        files, new = self._files, self._appender
        try:
            self._old.refuse_if_behind()
            status = os.fstat(self._old.fd)
            os.utime(new.fd, ns=(status.st_atime_ns, status.st_mtime_ns))
            self._write_note()
            cache.forget_contents(files)
            self._move_in()
            finish_rewrite(files, new.fd, self._index)
        except OSError as error:
            raise write_failure(files, error) from error

    def _write_note(self) -> None:
        files, new = self._files, self._appender
        old_blobs = set(disk.names_in(files.blobs)) - set(disk.names_in(new.files.blobs))
        note = "/".join([f"{new.tail.journal_id} {new.tail.end}", *sorted(old_blobs)])
        files.layout.owner.make_directory(files.layout.rewrites, durable=True)
        files.layout.owner.replace_file(files.rewrite_note, os.fsencode(note), durable=True)

    def _discard(self) -> None:
        if not self._was_active:
            cache.unmark_active(self._files)
        super()._discard()
        self._old.close(None)
