"""The seam between the journal and its storage. Private: it may change in any release.

A backend holds bytes and numbers. Visibility, offload, hashing, comparing repeated events and
recovery are written once, above it. Its methods raise HarnessErrors only. Methods that change
something are called from owned tasks, so only the end of the event loop cancels them.
"""

from collections.abc import AsyncIterator, Callable, Collection, Sequence
from typing import NamedTuple, Protocol

import msgspec

from harness_replay.errors import ReplayError
from harness_replay.events.registry import Registry
from harness_replay.journal.index import Index
from harness_replay.journal.records import Record

PAGE_BYTES = 1024 * 1024


class Entry(msgspec.Struct, frozen=True, gc=False):
    """A record on its way in. `body` is JSON on one line; `end` closes an atomic batch."""

    kind: str
    id: str
    body: bytes
    end: bool = True


def open_line(seq: int, entry: Entry) -> bytes:
    """A record's line without its closing brace, so that a backend can add fields."""
    return b'{"seq":%d,"kind":"%b","id":%b,"body":%b' % (
        seq,
        entry.kind.encode(),
        msgspec.json.encode(entry.id),
        entry.body,
    )


def whole_line(seq: int, entry: Entry) -> bytes:
    return open_line(seq, entry) + (b',"end":true}\n' if entry.end else b"}\n")


# Consecutive records: lines that each end in a newline or, for a foreign dialect, a list.
Page = bytes | Sequence[bytes]


class KnownIdsError(Exception):
    """`Lease.append` met ids that the journal has already, and wrote nothing."""

    def __init__(self, seqs: dict[str, int]) -> None:
        super().__init__()
        self.seqs = seqs


class Checkpoint(NamedTuple):
    """The session's folded state up to `seq`. A cache: it may be lost, never wrong."""

    seq: int
    state: bytes
    # No turn and no gate is open, so searches for pending work can pass the session by.
    idle: bool
    # Nothing in it can go on until a person acts or a deadline passes.
    at_rest: bool = False


class SessionStat(NamedTuple):
    """What can be said of an existing or deleted session without reading its records."""

    size_bytes: int
    # Differs whenever the journal has changed.
    version: object
    held: bool
    deleted: bool = False
    checkpoint: Checkpoint | None = None
    # The checkpoint is known to reflect the tip.
    current: bool = False
    # Seqs that could not be read, though they may have been mended since. Given with checkpoints.
    damage_met_at: tuple[int, ...] = ()
    # When it was last written, on a scale of the store's own. A deleted session keeps it.
    written_at: int = 0
    # Differs once the journal has been rewritten. Given with checkpoints.
    edition: object = None


class Snapshot(Protocol):
    """A journal up to one moment. It holds no file or connection between calls."""

    @property
    def tip(self) -> int:
        """The last durable seq; 0 for an unknown session."""

    @property
    def fault(self) -> ReplayError | None:
        """Damage directly after `tip`, which a reader gets in place of the end."""

    async def read(self, first: int, last: int) -> Page:
        """About PAGE_BYTES of checked records from `first`: at least one, none past the tip.

        `last` is the last that the caller wants; more do no harm. The page stops before a
        damaged record, and the call raises ReplayReadError only when that record is `first`.
        """

    def read_at_once(self, first: int, last: int) -> bytes | bytearray:
        """Like `read`, for lines that take no waiting. Empty where `read` is needed."""


class Lease(Protocol):
    """The right to append to one session. One call at a time changes it."""

    @property
    def tip(self) -> int: ...

    def on_lost(self, callback: Callable[[], None]) -> None:
        """Be told when the lease turns out to be lost between appends."""

    async def append(self, entries: Sequence[Entry]) -> None:
        """Store entries after the tip, durably. Each batch is all or nothing.

        Raises KnownIdsError, after which the lease is as it was, or else LeaseLostError or
        WriteError, after which it can only be released.
        """

    async def put_blob(self, sha256: str, data: bytes) -> None:
        """Store a blob durably, replacing any copy."""

    async def save(self, checkpoint: Checkpoint) -> None:
        """Keep a checkpoint of the tip, without marking the session idle. Never raises."""

    async def release(self, checkpoint: Checkpoint | None) -> None:
        """Give the lease up, with a checkpoint of the tip after a clean run. Never raises."""


class Staging(Protocol):
    """A new journal that nobody sees until it is whole."""

    async def append(self, entries: Sequence[Entry]) -> None: ...

    async def put_blob(self, sha256: str, data: bytes) -> None: ...

    async def commit(self) -> None:
        """Make it the session. Raises SessionExistsError or SessionDeletedError."""

    async def discard(self) -> None:
        """Free whatever was not committed. Always called last. Never raises."""


# Gets a message from another process, or None when messages may have been missed.
Listener = Callable[[bytes | None], None]


class Relay(Protocol):
    """Best-effort messages between the harnesses of one store. Nothing durable depends on it.

    Messages are UTF-8 JSON on one line, of at most `max_message_bytes`. Those of one sender
    arrive in order, though any may be lost. A sender does not hear itself.
    """

    @property
    def max_message_bytes(self) -> int: ...

    async def start(self) -> None:
        """Join the others. Called often; quick after the first time. Never raises."""

    def listen(self, session_id: str, listener: Listener | None) -> None:
        """Set the one listener of a session, or remove it."""

    def has_audience(self, session_id: str) -> bool:
        """False when it is certain that nobody else listens to the session."""

    def send(self, session_id: str, message: bytes) -> None:
        """Never waits and never raises. Drops the message when too much is queued."""


class Envelope(NamedTuple):
    """A record whose body is not decoded yet. The kind "blob" is a pointer."""

    kind: str
    id: str
    body: bytes
    # None where the backend has checked it already.
    seq: int | None = None
    # It closes an atomic batch.
    end: bool = True


class BlobPointer(NamedTuple):
    key: str
    size: int
    sha256: str


class Dialect(Protocol):
    """How one format spells records. Methods raise ValueError or a msgspec error for bad bytes."""

    def envelope(self, raw: bytes) -> Envelope: ...

    def pointer(self, envelope: Envelope) -> BlobPointer: ...

    def record(self, envelope: Envelope, registry: Registry, *, keep_unknown: bool) -> Record: ...

    def type_name(self, envelope: Envelope, record: Record) -> str:
        """The record's type as the format names it."""


class Reader(Protocol):
    """The half of a backend that changes nothing."""

    @property
    def dialect(self) -> Dialect: ...

    @property
    def relay(self) -> Relay: ...

    @property
    def index(self) -> Index | None: ...

    async def snapshot(self, session_id: str) -> Snapshot:
        """Raises SessionDeletedError or a ReplayError."""

    async def get_blob(self, session_id: str, pointer: BlobPointer) -> bytes:
        """Raises OSError, LookupError or StoreError. May stop one byte past `pointer.size`."""

    async def session_ids(self, *, after: str | None, limit: int, recent: bool) -> list[str]:
        """A page of ids: by code point or, with `recent`, the last written first."""

    async def unsettled_ids(self) -> list[str]:
        """Every session that is not known to be idle, sorted."""

    async def heads(
        self, session_ids: Collection[str], *, checkpoints: bool = False
    ) -> dict[str, SessionStat]:
        """Unknown sessions are left out."""

    async def aclose(self) -> None: ...


class Backend(Reader, Protocol):
    async def acquire(self, session_id: str) -> Lease | None:
        """Take the lease, creating the session if need be. None if someone holds it.

        From here on the session is unsettled, crash or not, until a release says it is idle.
        Raises SessionDeletedError, or a ReplayError if the journal's end is damaged.
        """

    async def active_ids(self, seconds: float) -> list[str]:
        """The sessions that are held, whose holder died, or that got work in the last `seconds`.

        It may name more, but not all that wait for a person. It is a hint: see `unsettled_ids`.
        """

    async def find(self, session_id: str, record_ids: Collection[str]) -> dict[str, int]:
        """The seqs of the durable records that have these ids."""

    async def remember(
        self, session_id: str, checkpoint: Checkpoint, edition: object = None
    ) -> None:
        """Keep a reader's checkpoint if it reflects the tip and no lease is held. Never raises.

        `edition` is that of a head from before the reader began.
        """

    async def post(self, session_id: str, request_id: str, request: bytes) -> None:
        """Leave a request for the lease holder. `request_id` is a UUID. It need not be synced."""

    async def inbox(self, session_id: str) -> dict[str, bytes]:
        """The session's requests by id, oldest first."""

    async def withdraw(self, session_id: str, request_id: str) -> None:
        """Remove a request, if it is still there."""

    async def ids_with_requests(self, session_ids: Collection[str]) -> list[str]: ...

    async def stage(self, session_id: str) -> Staging:
        """Raises SessionExistsError or SessionDeletedError."""

    async def rewrite(self, session_id: str) -> Staging | None:
        """Take the lease, and begin a journal that replaces the session's when it is committed.

        It must get the same seqs and ids: snapshots go on in it. The commit frees the old records,
        blobs, checkpoints and index entries, and keeps the inbox and `written_at`. After a kill,
        the next backend that is opened for writing frees them. None if the lease is held.
        """

    async def delete(self, session_id: str, *, if_version: object = None) -> bool:
        """Free a session's records, blobs and caches, and retire its id for good.

        False if there is no such session or, given `if_version`, its version is another.
        Raises LeaseHeldError.
        """

    async def retired_names(self, *, after: str | None, limit: int) -> list[str]:
        """A sorted page of the `retired_name`s of the deleted sessions."""

    async def retire(self, names: Collection[str]) -> None:
        """Retire the ids that have these `retired_name`s. No session may have one of them."""

    async def sweep(self) -> None:
        """Free what killed stagings, rewrites and deletes left behind."""

    def scavenge(self, session_id: str) -> AsyncIterator[bytes]:
        """Each record line that passes its checksum, in order, going on past damage.

        Last comes b"" if something unreadable follows the last of them.
        """


class NoRelay:
    """For stores that no other process writes to."""

    max_message_bytes = PAGE_BYTES

    async def start(self) -> None:
        pass

    def listen(self, session_id: str, listener: Listener | None) -> None:
        pass

    def has_audience(self, session_id: str) -> bool:
        return False

    def send(self, session_id: str, message: bytes) -> None:
        pass
