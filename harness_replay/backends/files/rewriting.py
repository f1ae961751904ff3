"""Putting a new journal with the same seqs in the place of a session's. Blocking."""

import contextlib
import os

from harness_replay.backends.files import cache, disk, lines
from harness_replay.backends.files.layout import SessionFiles
from harness_replay.backends.files.lease import Appender, lock_journal, write_failure
from harness_replay.backends.files.staging import FileStaging, stage_journal
from harness_replay.backends.files.threads import Threads


def begin_rewrite(threads: Threads, files: SessionFiles) -> "FileRewrite | None":
    was_active = disk.exists(files.active_mark)
    if (old := lock_journal(files)) is None:
        return None
    try:
        new = stage_journal(files, lines.next_edition(old.tail.journal_id))
    except BaseException:
        old.close(None)
        raise
    return FileRewrite(threads, old, new, was_active=was_active)


class FileRewrite(FileStaging):
    """It locks both journals, so no writer comes in before the old blobs have gone."""

    def __init__(self, threads: Threads, old: Appender, new: Appender, *, was_active: bool) -> None:
        super().__init__(threads, old.files, new)
        self._old = old
        self._was_active = was_active

    def _commit(self) -> None:
        files = self._files
        try:
            self._old.refuse_if_behind()
            status = os.fstat(self._old.fd)
            os.utime(self._appender.fd, ns=(status.st_atime_ns, status.st_mtime_ns))
            cache.forget_contents(files)
            files.layout.remove_leftovers()
            wanted = self._move_in()
            for name in set(disk.names_in(files.blobs)) - wanted:
                disk.remove(f"{files.blobs}/{name}")
            with contextlib.suppress(FileNotFoundError):
                disk.sync_directory(files.blobs)
        except OSError as error:
            raise write_failure(files, error) from error

    def _discard(self) -> None:
        if not self._was_active:
            cache.unmark_active(self._files)
        super()._discard()
        self._old.close(None)
