"""Where a Go store keeps its files, under either generation of names."""

import errno
import os
import re
import stat
from collections.abc import Sequence
from typing import BinaryIO, Self

from harness_replay.errors import StoreError

UUID_TEXT = re.compile("[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")

# Newest first. One fsstore commit mixes the generations, so each file is probed on its own.
_LEDGER_SUFFIXES = ("@log", ".log")
_BLOB_SUFFIXES = ("@blob", "")
_FOLDERS = {"streams", "leases", "blobs", "kv"}


class Layout:
    """Its methods block. None of them opens a file outside the root."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._ledgers = os.path.join(root, "streams", "sessions")

    @classmethod
    def at(cls, path: str) -> Self:
        try:
            names = {name for name in os.listdir(path) if not name.startswith(".")}
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise StoreError(
                f"cannot open the looprig store {path!r} ({cause}); check the path"
            ) from error
        # Go makes its folders as it needs them, so a store with no session may have none.
        if not (os.path.isdir(os.path.join(path, "streams")) or names <= _FOLDERS):
            raise StoreError(
                f"{path!r} is no looprig store; name the directory that holds 'streams', "
                "or leave out 'looprig:' for a store of this library"
            )
        return cls(os.path.realpath(path))

    def session_ids(self) -> set[str]:
        try:
            names = os.listdir(self._ledgers)
        except FileNotFoundError:
            return set()
        return {
            name[:36]
            for name in names
            if name[36:] in _LEDGER_SUFFIXES and UUID_TEXT.fullmatch(name[:36])
        }

    def ledger_stat(self, session_id: str) -> os.stat_result | None:
        try:
            return os.stat(self._ledger_path(session_id))
        except FileNotFoundError:
            return None

    def open_ledger(self, session_id: str) -> BinaryIO:
        return self._open(self._ledger_path(session_id))

    def open_blob(self, key: str) -> BinaryIO:
        if "\0" in key or {"", ".", ".."} & set(key.split("/")):
            raise OSError(errno.EINVAL, "its key is no path inside the store")
        return self._open(_first_present(os.path.join(self.root, "blobs", key), _BLOB_SUFFIXES))

    def _ledger_path(self, session_id: str) -> str:
        if not UUID_TEXT.fullmatch(session_id):
            raise FileNotFoundError(errno.ENOENT, "Go names every session by a UUID")
        return _first_present(os.path.join(self._ledgers, session_id), _LEDGER_SUFFIXES)

    def _open(self, path: str) -> BinaryIO:
        path = os.path.realpath(path)
        if os.path.commonpath((self.root, path)) != self.root:
            raise OSError(errno.EACCES, "a link leads out of the store")
        if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a pipe would wait for good.
            raise OSError(errno.EINVAL, "it is no regular file")
        return open(path, "rb")


def _first_present(stem: str, suffixes: Sequence[str]) -> str:
    return next((stem + s for s in suffixes if os.path.lexists(stem + s)), stem + suffixes[-1])
