"""Everything that is created in a store is created here, so that the store's owner can use it.

A command that root runs, as with `sudo` or `docker exec`, would otherwise leave files that the
application cannot read. Blocking.
"""

import contextlib
import os
from typing import NamedTuple

from harness_replay._ids import new_id
from harness_replay.backends.files import disk


class Owner(NamedTuple):
    # The user and group to give new files to. None: they stay with the user who makes them.
    ids: tuple[int, int] | None = None

    @classmethod
    def of(cls, directory: str) -> "Owner":
        if os.geteuid() != 0:  # Only root can give a file away.
            return cls()
        status = os.stat(directory)
        return cls((status.st_uid, status.st_gid) if status.st_uid else None)

    def create_file(self, path: str, flags: int = os.O_WRONLY) -> int:
        """Open a new, empty file. Raises FileExistsError: what was there is never given away."""
        fd = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            self._take(fd)
        except OSError:
            os.close(fd)
            disk.remove(path)
            raise
        return fd

    def make_directory(self, path: str, *, durable: bool) -> None:
        """Unless it exists. Its parent must."""
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
            if self.ids is not None:
                try:
                    with disk.opened(path, os.O_DIRECTORY | os.O_NOFOLLOW) as fd:
                        self._take(fd)
                except OSError:
                    os.rmdir(path)
                    raise
        if durable:
            disk.sync_directory(os.path.dirname(path))

    def replace_file(self, path: str, data: bytes, *, durable: bool) -> None:
        """Readers see the old file or the new one, never a part."""
        directory = os.path.dirname(path)
        temporary = f"{directory}/.{new_id()}.tmp"
        fd = self.create_file(temporary)
        try:
            try:
                disk.write_at(fd, data, 0)
                if durable:
                    disk.sync(fd)
            finally:
                os.close(fd)
            os.replace(temporary, path)
        except OSError:
            disk.remove(temporary)
            raise
        if durable:
            disk.sync_directory(directory)

    def _take(self, fd: int) -> None:
        if self.ids is not None and os.fstat(fd).st_uid != self.ids[0]:
            os.fchown(fd, *self.ids)
