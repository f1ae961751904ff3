"""Which journals have changed, whichever program changed them. Blocking.

Writers do nothing for this, so an earlier release or a restore is noticed like any other write.
"""

import contextlib
import ctypes
import os
import struct
import sys
import threading
import weakref

import msgspec

from harness_replay.backends.files import cache, disk
from harness_replay.backends.files.catalog import id_of
from harness_replay.backends.files.journal_file import JournalFile
from harness_replay.backends.files.layout import JOURNAL_SUFFIX, Layout, SessionFiles
from harness_replay.backends.files.tail import read_tail
from harness_replay.backends.sqlite_index.index import Version
from harness_replay.errors import ReplayError

# Fewer journals are simply all looked at, since a user can have only so many watches.
MIN_JOURNALS_TO_WATCH = 200
# The kernel queues 16,384 events by default, and each append makes one.
_DRAIN_SECONDS = 0.25

# From <sys/inotify.h>: MODIFY, ATTRIB, MOVED_FROM, MOVED_TO, CREATE and DELETE.
_EVENTS = 0x2 | 0x4 | 0x40 | 0x80 | 0x100 | 0x200
_EVENT_HEADER = struct.Struct("iIII")
_FINGERPRINT = struct.Struct("QQqq")


class _Watch:
    """Collects the names that change in a directory. Raises OSError where that cannot be done."""

    def __init__(self, directory: str) -> None:
        if sys.platform != "linux":
            raise OSError("only Linux has inotify")
        libc = ctypes.CDLL(None)
        self.inode = os.stat(directory).st_ino
        self._fd: int = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd < 0:
            raise OSError("no more watches")
        if libc.inotify_add_watch(self._fd, os.fsencode(directory), _EVENTS) < 0:
            os.close(self._fd)
            raise OSError("no more watches")
        self._names: set[bytes] = set()
        self._lock = threading.Lock()
        self.stopped = threading.Event()
        threading.Thread(target=self._run, name="harness-replay-watch", daemon=True).start()

    def take(self) -> set[str] | None:
        """The names since the last call. None if some may have been missed."""
        with self._lock:
            if self.stopped.is_set():
                return None
            self._drain()
            names, self._names = self._names, set()
        # An event with no name says that the queue overflowed, or is about the directory itself.
        return None if b"" in names else {os.fsdecode(name.rstrip(b"\0")) for name in names}

    def _run(self) -> None:
        while not self.stopped.wait(_DRAIN_SECONDS):
            with self._lock:
                self._drain()
        with self._lock:
            os.close(self._fd)

    def _drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                data, start = os.read(self._fd, 1 << 16), 0
                while start < len(data):
                    end = start + _EVENT_HEADER.size + _EVENT_HEADER.unpack_from(data, start)[3]
                    self._names.add(data[start + _EVENT_HEADER.size : end])
                    start = end


def _version(path: str) -> Version | None:
    try:
        try:
            status = os.stat(path)
        except OSError:  # A link that leads nowhere is listed too, as damaged.
            status = os.lstat(path)
    except FileNotFoundError:
        return None
    return Version(_FINGERPRINT.pack(*cache.fingerprint(status)), status.st_mtime_ns)


class JournalChanges:
    """`changed` costs what has changed on Linux, and elsewhere one stat for each journal."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._watch: _Watch | None = None
        self._ids: dict[str, str] = {}
        # Journals that are links: a watch on the directory does not see them change.
        self._links: set[str] = set()
        self.versions: dict[str, Version] = {}

    def close(self) -> None:
        if self._watch is not None:
            self._watch.stopped.set()
            self._watch = None

    def changed(self) -> set[str]:
        try:
            names = self._names_to_check()
            found = {name: self._look_at(name) for name in names if name.endswith(JOURNAL_SUFFIX)}
        except BaseException:
            self.close()  # What it had collected is lost.
            raise
        changed = set()
        for name, (session_id, version) in found.items():
            if session_id is None or version == self.versions.get(session_id):
                continue
            changed.add(session_id)
            if version is None:
                del self._ids[name], self.versions[session_id]
            else:
                self._ids[name], self.versions[session_id] = session_id, version
        return changed

    def _look_at(self, name: str) -> tuple[str | None, Version | None]:
        session_id = self._ids.get(name) or id_of(self._layout, name.removesuffix(JOURNAL_SUFFIX))
        return session_id, _version(f"{self._layout.sessions}/{name}")

    def _names_to_check(self) -> set[str]:
        directory, watch = self._layout.sessions, self._watch
        try:
            is_watched = watch is not None and watch.inode == os.stat(directory).st_ino
            if watch and is_watched and (names := watch.take()) is not None:
                self._links |= {name for name in names if os.path.islink(f"{directory}/{name}")}
                return names | self._links
            self.close()
            if len(self._ids or os.listdir(directory)) >= MIN_JOURNALS_TO_WATCH:
                with contextlib.suppress(OSError):
                    self._watch = _Watch(directory)
                    weakref.finalize(self, self._watch.stopped.set)
            with os.scandir(directory) as entries:
                is_link = {entry.name: entry.is_symlink() for entry in entries}
        except FileNotFoundError:
            is_link = {}
        self._links = {name for name, link in is_link.items() if link}
        return is_link.keys() | self._ids.keys()

    def version(self, session_id: str) -> Version | None:
        files = SessionFiles(self._layout, session_id)
        return None if files.is_deleted else _version(files.journal)

    def tip(self, session_id: str) -> tuple[int, bytes] | None:
        files = SessionFiles(self._layout, session_id)
        with contextlib.suppress(OSError, ReplayError):
            saved = cache.SavedStates(files)
            with disk.opened(files.journal) as fd:
                tail = read_tail(fd, files, saved)
                closing = JournalFile(fd, tail.end).closing_before(tail.end)
            return tail.seq, msgspec.msgpack.encode(cache.Stamp(tail.seq, tail.end, closing))
        return None

    def has_history(self, session_id: str, stamp: bytes) -> bool:
        journal = SessionFiles(self._layout, session_id).journal
        with contextlib.suppress(FileNotFoundError, PermissionError), disk.opened(journal) as fd:
            file = JournalFile(fd, os.fstat(fd).st_size)
            return msgspec.msgpack.decode(stamp, type=cache.Stamp).fits(file)
        return False
