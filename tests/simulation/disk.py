"""The system calls under the file store, with faults, and a model of what is on the platter.

The files are real. Beside them this keeps what a power loss would leave, under weak rules:
- a sector of 512 bytes is written whole or not at all, and one that never was reads as zeros;
- until a file is synced, its size and each changed sector survive independently;
- until a directory is synced, each change to its entries survives independently;
- as on Linux, a failed sync may drop changes while reads go on showing them. It is reported to
  the descriptors that were open at the time, and a later sync succeeds without writing them.

SQLite makes its own system calls. What it has written when it closes a file counts as synced.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import sqlite3
from types import SimpleNamespace
from urllib.parse import unquote

from greenlet import getcurrent

from harness_replay.backends.files import disk as primitives
from tests.simulation.loop import Killed, current_thread

SECTOR = 512

_CALLS = (
    *("open", "close", "pread", "pwrite", "ftruncate", "fsync", "fdatasync", "fstat", "stat"),
    *("mkdir", "rmdir", "replace", "unlink", "listdir", "utime"),
)
real = SimpleNamespace(flock=fcntl.flock, rmtree=shutil.rmtree, connect=sqlite3.connect)
vars(real).update({name: getattr(os, name) for name in _CALLS})


def _error(code):
    return OSError(code, os.strerror(code))


def _read(path):
    with open(path, "rb", buffering=0) as file:
        return file.read()


def _sector(data, number):
    return bytes(data[number * SECTOR : (number + 1) * SECTOR]).ljust(SECTOR, b"\0")


class File:
    def __init__(self, content=b""):
        self.live = bytearray(content)
        self.platter = bytearray(content)
        self.platter_size = len(content)
        self.dirty = set()
        self.dropped = set()
        self.failed_syncs = 0
        self.short_write_ends = []
        # A power loss left a sector with the first part of a short write, and zeros after it.
        self.half_written = False
        self.modified_at = 0

    def write(self, data, offset):
        self.live.extend(bytes(max(0, offset - len(self.live))))
        self.live[offset : offset + len(data)] = data
        self._touch(offset, offset + len(data))

    def truncate(self, size):
        self._touch(size, len(self.live))
        del self.live[size:]

    def sync(self):
        self._flush(self.dirty)
        self.dirty.clear()
        self.platter_size = len(self.live)
        sectors = -(-len(self.live) // SECTOR)
        del self.platter[sectors * SECTOR :]
        self.dropped = {number for number in self.dropped if number < sectors}

    def fail_sync(self, rng):
        written = {number for number in sorted(self.dirty) if rng.random() < 0.5}
        self._flush(written)
        self.dropped |= self.dirty - written
        self.dirty.clear()
        self.failed_syncs += 1

    def safe_prefix(self):
        """The leading bytes that no power loss can take."""
        end = min(self.platter_size, len(self.live))
        for number in sorted(self.dirty | self.dropped):
            live, stored = _sector(self.live, number), _sector(self.platter, number)
            if live != stored:
                same = next(n for n in range(SECTOR) if live[n] != stored[n])
                end = min(end, number * SECTOR + same)
                break
        return self.live[:end]

    def after_power_loss(self, rng, count):
        size = self.platter_size
        if self.dirty or size != len(self.live):
            fate = rng.choice(("dropped", "zeroed", "partly kept", "partly kept", "kept"))
            count(f"power loss: unsynced bytes {fate}")
            if fate == "partly kept":
                self._flush(number for number in sorted(self.dirty) if rng.random() < 0.6)
                between = rng.randint(*sorted((size, len(self.live))))
                size = rng.choice((len(self.live), between))
            elif fate != "dropped":
                self._flush(self.dirty if fate == "kept" else ())
                size = len(self.live)
        left = File(self.platter[:size].ljust(size, b"\0"))
        left.modified_at = self.modified_at and rng.choice((0, self.modified_at))
        left.half_written = any(
            end % SECTOR and end < size and left.live[end - 1] and not left.live[end]
            for end in self.short_write_ends
        )
        return left

    def _touch(self, start, end):
        self.dirty.update(range(start // SECTOR, -(-end // SECTOR)))

    def _flush(self, numbers):
        for number in numbers:
            self.platter.extend(bytes(max(0, number * SECTOR - len(self.platter))))
            self.platter[number * SECTOR : (number + 1) * SECTOR] = _sector(self.live, number)
            self.dropped.discard(number)


class Directory:
    def __init__(self, entries=()):
        self.live = dict(entries)
        self.platter = dict(entries)
        self.changes = []

    def change(self, entries):
        """One atomic change. None removes a name."""
        self.live = {name: node for name, node in (self.live | entries).items() if node}
        self.changes.append(entries)

    def sync(self):
        self.platter, self.changes = dict(self.live), []

    def after_power_loss(self, rng, count):
        entries = dict(self.platter)
        for change in self.changes:
            if rng.random() < 0.5:
                entries |= change
            else:
                count("power loss: directory change lost")
        return Directory(
            {name: node.after_power_loss(rng, count) for name, node in entries.items() if node}
        )


class Disk:
    """Simulated threads call these methods in place of the functions of `os` and `fcntl`."""

    def __init__(self, base, dice):
        self._base = base
        self._dice = dice
        self._root = Directory()
        self._open = {}
        # Called after each change, which is where a crash hurts most. True if one is coming.
        self.on_change = lambda: False
        # How many journals a fork or a redaction has moved in.
        self.swaps = 0

    def patches(self):
        for name in _CALLS:
            yield os, name, self._in_threads(name)
        yield fcntl, "flock", self._in_threads("flock")
        yield shutil, "rmtree", self._remove_tree
        yield sqlite3, "connect", self._connect

    def contents(self, node=None, path=""):
        """The path and the bytes of every file."""
        for name, child in (node or self._root).live.items():
            if isinstance(child, File):
                yield f"{path}/{name}", child.live
            else:
                yield from self.contents(child, f"{path}/{name}")

    def find(self, path, view="live"):
        node = self._root
        for name in path[len(self._base) :].split("/")[1:]:
            node = node and getattr(node, view).get(name)
        return node

    def close_all(self, process):
        for fd in [fd for fd, handle in self._open.items() if handle.process is process]:
            del self._open[fd]
            if fd in primitives._locked_descriptors:
                primitives.close_locked(fd)
            else:
                real.close(fd)

    def lose_power(self):
        """Every process must be dead."""
        self._compare(self._root, self._base)
        self._root = self._root.after_power_loss(self._dice.rng, self._dice.count)
        real.rmtree(self._base)
        self._restore(self._root, self._base)

    def _compare(self, node, path):
        if isinstance(node, File):
            assert _read(path) == node.live, f"{path} was changed by a call not modelled here"
            return
        assert set(os.listdir(path)) == set(node.live), f"{path} has entries not modelled here"
        for name, child in node.live.items():
            self._compare(child, f"{path}/{name}")

    def _restore(self, node, path):
        if isinstance(node, File):
            with open(path, "wb", buffering=0) as file:
                file.write(node.live)
            real.utime(path, (node.modified_at, node.modified_at))
            return
        real.mkdir(path)
        for name, child in node.live.items():
            self._restore(child, f"{path}/{name}")

    def _in_threads(self, name):
        plain, random = getattr(real, name), self._dice.rng.random
        simulated = getattr(self, name, plain)
        # A dying thread's `finally` may close and unlock, as the kernel would have.
        only_looks = name in ("pread", "fstat", "stat", "listdir", "flock", "open", "close")

        def call(*args, **options):
            thread = getattr(getcurrent(), "thread", None)
            if thread is None:
                return plain(*args, **options)
            if not thread.process.alive:
                if name not in ("close", "flock"):
                    raise Killed
            elif name != "close" and (not only_looks or random() < 0.2):
                thread.pause()
            result = simulated(*args, **options)
            if not only_looks and (self.on_change() or random() < 0.3):
                thread.pause()
            return result

        return call

    def _parent(self, path):
        parent, name = os.path.split(path)
        return self.find(parent), name

    def _stamp(self, fd):
        now = int(current_thread().loop.time() * 1e9)
        real.utime(fd, ns=(now, now))

    def _remove_tree(self, path, ignore_errors=False):
        with contextlib.suppress(OSError if ignore_errors else ()):
            for name in os.listdir(path):
                with contextlib.suppress(OSError if ignore_errors else ()):
                    if isinstance(self.find(f"{path}/{name}"), Directory):
                        self._remove_tree(f"{path}/{name}", ignore_errors)
                    else:
                        os.unlink(f"{path}/{name}")
            os.rmdir(path)

    def _connect(self, uri, /, **options):
        path = unquote(uri.removeprefix("file:").removesuffix("?mode=rw"))
        node, find = self.find(path), self.find

        class Connection(sqlite3.Connection):
            def close(self):
                super().close()
                if node is not None and node is find(path):
                    node.__init__(_read(path))

        return real.connect(uri, factory=Connection, timeout=0, **options)

    def utime(self, path, *times, **options):
        real.utime(path, *times, **options)
        if times:
            self.find(path).modified_at = times[0][1]

    def open(self, path, flags, mode=0o777):
        if self._dice.strikes("failed open"):
            raise _error(errno.EMFILE)
        fd = real.open(path, flags, mode)
        node = self.find(path)
        if node is None:
            directory, name = self._parent(path)
            directory.change({name: (node := File())})
            self._stamp(fd)
        self._open[fd] = SimpleNamespace(
            node=node,
            process=current_thread().process,
            failed_syncs=getattr(node, "failed_syncs", 0),
        )
        return fd

    def close(self, fd):
        assert self._open.pop(fd).process is current_thread().process
        real.close(fd)

    def listdir(self, path):
        return sorted(real.listdir(path))

    def pread(self, fd, length, offset):
        if self._dice.strikes("failed read"):
            raise _error(errno.EIO)
        return real.pread(fd, length, offset)

    def pwrite(self, fd, data, offset):
        if self._dice.strikes("failed write"):
            raise _error(errno.ENOSPC)
        if len(data) > 1 and self._dice.strikes("short write"):
            data = data[: self._dice.rng.choice((self._dice.rng.randrange(1, len(data)), -1))]
            self._open[fd].node.short_write_ends.append(offset + len(data))
        written = real.pwrite(fd, data, offset)
        self._open[fd].node.write(bytes(data[:written]), offset)
        self._stamp(fd)
        return written

    def ftruncate(self, fd, size):
        if self._dice.strikes("failed write"):
            raise _error(errno.EIO)
        real.ftruncate(fd, size)
        self._open[fd].node.truncate(size)
        self._stamp(fd)

    def fsync(self, fd):
        handle = self._open[fd]
        node = handle.node
        if isinstance(node, Directory):
            if node.changes and self._dice.strikes("failed sync"):
                raise _error(errno.EIO)
            node.sync()
            return
        if node.dirty and self._dice.strikes("failed sync"):
            node.fail_sync(self._dice.rng)
        if handle.failed_syncs != node.failed_syncs:
            handle.failed_syncs = node.failed_syncs
            raise _error(errno.EIO)
        node.sync()

    fdatasync = fsync

    def mkdir(self, path, mode=0o777):
        real.mkdir(path, mode)
        directory, name = self._parent(path)
        directory.change({name: Directory()})

    def unlink(self, path, remove=real.unlink):
        remove(path)
        directory, name = self._parent(path)
        directory.change({name: None})

    def rmdir(self, path):
        self.unlink(path, real.rmdir)

    def replace(self, source, target):
        real.replace(source, target)
        self.swaps += target.endswith(".jsonl")
        (directory, old), (other, new) = self._parent(source), self._parent(target)
        if directory is other:
            directory.change({old: None, new: directory.live[old]})
        else:
            other.change({new: directory.live[old]})
            directory.change({old: None})
