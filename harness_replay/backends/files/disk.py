"""Blocking file primitives. They run in threads, never on the event loop."""

import contextlib
import errno
import fcntl
import os
import sys
import time
from collections.abc import Iterator

from harness_replay._ids import new_id

_PROBE_RETRIES = 100
_PROBE_PAUSE_SECONDS = 0.001

_locked_descriptors: set[int] = set()


def _drop_locks_in_child() -> None:
    # A forked child would keep its parent's locks alive. Unlocking would free the parent's.
    while _locked_descriptors:
        os.close(_locked_descriptors.pop())


os.register_at_fork(after_in_child=_drop_locks_in_child)


def explain(error: OSError) -> str:
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return "too many open files; each open session holds one, so raise `ulimit -n`"
    return error.strerror or str(error)


@contextlib.contextmanager
def opened(path: str, flags: int = os.O_RDONLY) -> Iterator[int]:
    fd = os.open(path, flags, 0o600)
    try:
        yield fd
    finally:
        os.close(fd)


def sync(fd: int) -> None:
    if sys.platform == "darwin":
        fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
    else:
        os.fdatasync(fd)


def sync_directory(path: str) -> None:
    with opened(path) as fd:
        os.fsync(fd)


def make_directory(path: str) -> None:
    """Create it for the owner alone, durably. The parent must exist."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o700)
    sync_directory(os.path.dirname(path))


def write_at(fd: int, data: bytes, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        written = os.pwrite(fd, rest, offset)
        rest, offset = rest[written:], offset + written


def replace_file(path: str, data: bytes, *, durable: bool) -> None:
    """Readers see the old file or the new one, never a part."""
    directory = os.path.dirname(path)
    temporary = f"{directory}/.{new_id()}.tmp"
    try:
        with opened(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as fd:
            write_at(fd, data, 0)
            if durable:
                sync(fd)
        os.replace(temporary, path)
    except OSError:
        remove(temporary)
        raise
    if durable:
        sync_directory(directory)


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def names_in(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
    except FileNotFoundError:
        return []


def _try_lock(fd: int, mode: int) -> bool:
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def probe(fd: int) -> Iterator[bool]:
    """Yields whether a writer holds the file. If none does, none can start meanwhile."""
    free = _try_lock(fd, fcntl.LOCK_SH)
    try:
        yield not free
    finally:
        if free:
            fcntl.flock(fd, fcntl.LOCK_UN)


def open_locked(path: str, *, create: bool) -> int | None:
    """Open a journal as its one writer. None if it has another."""
    fd = os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o600)
    _locked_descriptors.add(fd)
    try:
        for _ in range(_PROBE_RETRIES):
            if _try_lock(fd, fcntl.LOCK_EX):
                return fd
            with probe(fd) as held:
                if held:
                    break
            time.sleep(_PROBE_PAUSE_SECONDS)  # Only a probe was in the way.
    except OSError:
        close_locked(fd)
        raise
    close_locked(fd)
    return None


def close_locked(fd: int) -> None:
    if fd in _locked_descriptors:  # Not so in a forked child, where the number may be reused.
        _locked_descriptors.discard(fd)
        with contextlib.suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_UN)
        with contextlib.suppress(OSError):
            os.close(fd)
