"""Where a store keeps things."""

import contextlib
import hashlib
import math
import os
import re
import time
from urllib.parse import unquote

from harness_replay._ids import retired_name
from harness_replay.backends.files import disk
from harness_replay.backends.files.owner import Owner
from harness_replay.errors import SessionDeletedError, StoreError

JOURNAL_SUFFIX = ".jsonl"
IDLE_SUFFIX = ".idle"
HASHED_MARK = "~"

_MAX_NAME_CHARS = 160
_WRITING_SECONDS = 10
# Capitals are escaped too, since some file systems ignore case.
_UNSAFE = re.compile(r"[^a-z0-9_-]+")


def file_name(session_id: str) -> str:
    """Reversible unless it would be too long. Then the journal's header tells the id."""
    name = _UNSAFE.sub(lambda unsafe: "%" + unsafe[0].encode().hex("%"), session_id)
    if len(name) <= _MAX_NAME_CHARS:
        return name
    return name[:64] + HASHED_MARK + hashlib.sha256(session_id.encode()).hexdigest()


def id_from_name(name: str) -> str | None:
    session_id = unquote(name)
    return session_id if name and name.isascii() and file_name(session_id) == name else None


class Layout:
    def __init__(self, root: str, owner: Owner | None = None) -> None:
        self.root = root
        self.owner = owner or Owner()
        self.sessions = f"{root}/sessions"
        self.blobs = f"{root}/blobs"
        self.deleted = f"{root}/deleted"
        self.inbox = f"{root}/inbox"
        self.cache = f"{root}/cache"
        self.active = f"{root}/active"
        self.staging = f"{root}/staging"
        self.rewrites = f"{root}/rewrites"

    def prepare(self, *, read_only: bool) -> None:
        """Check that the root is a store, making it one if that is allowed."""
        if not (disk.exists(self.sessions) and os.path.isdir(self.sessions)):
            if os.path.isdir(f"{self.root}/streams"):
                raise StoreError(
                    f"{self.root!r} is a looprig store; put 'looprig:' before its path"
                )
            if read_only:
                if os.path.isdir(self.root) and not os.listdir(self.root):
                    return
                raise StoreError(f"there is no store at {self.root!r}; check the path")
            os.makedirs(self.root, 0o700, exist_ok=True)
            with contextlib.suppress(OSError):  # Where root cannot give it away, it is root's.
                Owner.of(self.root).make_directory(self.sessions, durable=False)
            os.makedirs(self.sessions, 0o700, exist_ok=True)
        # Not the root's owner: a mounted volume often belongs to someone else than its user.
        self.owner = Owner.of(self.sessions)
        if not read_only:
            with contextlib.suppress(OSError):  # Now, since a full disk will have no room for it.
                self.owner.make_directory(self.deleted, durable=False)

    def tombstone(self, retired_name: str) -> str:
        return f"{self.deleted}/{HASHED_MARK}{retired_name}"

    def remove_leftovers(self) -> None:
        """The temporary files of killed processes may hold a checkpoint, a prompt or an id."""
        for directory in (self.cache, self.inbox, self.deleted):
            # A cache that is being saved can be done without, and a request is posted again.
            before = time.time() - _WRITING_SECONDS if directory == self.deleted else math.inf
            with contextlib.suppress(PermissionError, NotADirectoryError):
                for name in disk.names_in(directory):
                    with contextlib.suppress(FileNotFoundError):
                        path = f"{directory}/{name}"
                        if name.endswith(".tmp") and os.stat(path).st_mtime <= before:
                            os.unlink(path)

    def sync_way_to_journals(self) -> None:
        """For each new journal: whoever made the directories may not have lived to sync them."""
        disk.sync_directory(self.sessions)
        disk.sync_directory(self.root)
        disk.sync_directory(os.path.dirname(self.root))


class SessionFiles:
    """The paths of one session."""

    def __init__(self, layout: Layout, session_id: str) -> None:
        self.layout = layout
        self.session_id = session_id
        self.name = name = file_name(session_id)
        self.journal = f"{layout.sessions}/{name}{JOURNAL_SUFFIX}"
        self.blobs = f"{layout.blobs}/{name}"
        # What the first release left of a deleted session.
        self.readable_tombstone = f"{layout.deleted}/{name}"
        self.idle_state = f"{layout.cache}/{name}{IDLE_SUFFIX}"
        self.open_state = f"{layout.cache}/{name}.open"
        self.active_mark = f"{layout.active}/{name}"
        self.rewrite_note = f"{layout.rewrites}/{name}"
        self.ids = f"{layout.cache}/{name}.ids"
        self.damage_note = f"{layout.cache}/{name}.damage"

    @property
    def tombstone(self) -> str:
        return self.layout.tombstone(retired_name(self.session_id))

    @property
    def is_deleted(self) -> bool:
        # In this order, since the first may be renamed to the second at any moment.
        return disk.exists(self.readable_tombstone) or disk.exists(self.tombstone)

    def refuse_if_deleted(self) -> None:
        if self.is_deleted:
            raise SessionDeletedError.naming(self.session_id)

    def put_blob(self, sha256: str, data: bytes) -> None:
        self.make_blob_directory()
        self.layout.owner.replace_file(f"{self.blobs}/{sha256}", data, durable=True)

    def make_blob_directory(self) -> None:
        self.layout.owner.make_directory(self.layout.blobs, durable=True)
        self.layout.owner.make_directory(self.blobs, durable=True)
