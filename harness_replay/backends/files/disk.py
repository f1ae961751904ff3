"""Blocking file primitives. They run in threads, never on the event loop."""

import contextlib
import errno
import os
import sys
import time
from collections.abc import Iterator

try:
    import fcntl
except ImportError:  # Windows, which has no directory store but writes exports.
    HAS_LOCKS = False
else:
    HAS_LOCKS = True

NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
# These say nothing about the file that was asked for.
PROCESS_IS_SHORT = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)

# How file systems say that they lack a kind of sync. One that fails, as with EIO, is an error.
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.ENOTTY)
_PROBE_RETRIES = 100
_PROBE_PAUSE_SECONDS = 0.001

_locked_descriptors: set[int] = set()


def _drop_locks_in_child() -> None:
    # A forked child would keep its parent's locks alive. Unlocking would free the parent's.
    while _locked_descriptors:
        os.close(_locked_descriptors.pop())


if HAS_LOCKS:
    os.register_at_fork(after_in_child=_drop_locks_in_child)


def explain(error: OSError) -> str:
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return "too many open files; each open session holds one, so raise `ulimit -n`"
    return error.strerror or str(error)


def explain_in_store(error: OSError) -> str:
    """`explain`, for a file of a store."""
    if error.errno != errno.EACCES or not isinstance(error.filename, str):
        return explain(error)
    place = "/".join(error.filename.split("/")[-2:])
    return f"{explain(error)} for {place!r}; the whole store must belong to its user (`chown -R`)"


@contextlib.contextmanager
def opened(path: str, flags: int = os.O_RDONLY) -> Iterator[int]:
    fd = os.open(path, flags)
    try:
        yield fd
    finally:
        os.close(fd)


def sync(fd: int) -> None:
    """The strongest sync that the file system has."""
    try:
        if sys.platform == "darwin":
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
        else:
            getattr(os, "fdatasync", os.fsync)(fd)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        os.fsync(fd)


def sync_directory(path: str) -> None:
    """Does nothing where a directory cannot be opened or synced, as SQLite does."""
    try:
        with opened(path) as fd:
            os.fsync(fd)
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EBADF, errno.EACCES, errno.EPERM):
            raise


def sync_directory_if_present(path: str) -> None:
    """For one that is made on demand, or that anyone may delete, as the caches' is."""
    with contextlib.suppress(FileNotFoundError):
        sync_directory(path)


def write_at(fd: int, data: bytes, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        written = os.pwrite(fd, rest, offset)
        rest, offset = rest[written:], offset + written


def exists(path: str) -> bool:
    """Unlike `os.path.exists`, this raises when it cannot tell."""
    try:
        os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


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


def try_lock(fd: int, *, exclusive: bool) -> bool:
    return _try_lock(fd, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)


def unlock(fd: int) -> None:
    """Closing would not do: a child that was forked meanwhile shares the lock."""
    fcntl.flock(fd, fcntl.LOCK_UN)


@contextlib.contextmanager
def probe(fd: int) -> Iterator[bool]:
    """Yields whether a writer holds the file. If none does, none can start meanwhile."""
    free = _try_lock(fd, fcntl.LOCK_SH)
    try:
        yield not free
    finally:
        if free:
            fcntl.flock(fd, fcntl.LOCK_UN)


def locked(fd: int) -> int | None:
    """Become an open journal's one writer. If it has another, close it and give None."""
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
