"""Every error that the library raises, apart from ValueError and TypeError for wrong arguments.

HarnessError
├── InvalidEventError
│   └── ResultNotStoredError
├── InvalidExportError
├── IdempotencyCollisionError
├── MissingExtraError
├── StoreError
│   ├── StoreClosedError
│   ├── ReadOnlyError
│   └── WriteError
├── LeaseHeldError
├── LeaseLostError
├── SessionClosedError
├── SessionDeletedError
├── SessionExistsError
├── SessionNotFoundError
├── FollowUnsupportedError
├── SubscriptionLossError
├── ReplayError
│   ├── ReplayReadError
│   │   └── JournalTruncatedError
│   ├── ReplayDecodeError
│   ├── ReplayGapError
│   ├── BlobUnavailableError
│   ├── BlobIntegrityError
│   └── BlobPointerIDMismatchError
├── GateNotOpenError
├── InvalidAnswerError
├── TurnStateError
│   ├── TurnInProgressError
│   ├── TurnPausedError
│   ├── TurnExistsError
│   ├── QueueFullError
│   └── NothingToResumeError
├── TurnInterruptedError
├── ApprovalUnusedError
├── OutcomeUnknownError
└── ToolFailedError
"""

import errno

_LOST_FOR_GOOD = (errno.ENOENT, errno.EIO, errno.EISDIR, errno.ENOTDIR, errno.ELOOP)


class HarnessError(Exception):
    """The root of the tree. `session_id` and `seq` name the place, where there is one."""

    def __init__(
        self, message: str = "", *, session_id: str | None = None, seq: int | None = None
    ) -> None:
        super().__init__(message)
        self.session_id = session_id
        self.seq = seq


class InvalidEventError(HarnessError):
    """The value could not be replayed, so it was not stored. The session goes on."""


class ResultNotStoredError(InvalidEventError):
    """A tool ran to its end, and that is recorded, but what it returned could not be stored."""


class InvalidExportError(HarnessError):
    """The file cannot be imported, and nothing was written. `line` counts from 1."""

    def __init__(self, message: str = "", *, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class IdempotencyCollisionError(HarnessError):
    """A known id or key came back with other content. Nothing was written."""


class MissingExtraError(HarnessError, ImportError):
    """An optional dependency is absent."""

    @classmethod
    def naming(cls, extra: str) -> "MissingExtraError":
        """The error that says how to install this extra."""
        return cls(
            f"this needs the {extra!r} extra: install harness-replay[{extra}] "
            f"(in a checkout: pip install '.[{extra}]')"
        )


class StoreError(HarnessError):
    """The store cannot be opened or reached."""


class StoreClosedError(StoreError):
    """The harness was closed, or belongs to the process that this one was forked from."""

    @classmethod
    def after_fork(cls) -> "StoreClosedError":
        """The error for a harness that was connected before this process forked."""
        return cls(
            "this harness was connected before the process forked, and only the parent can use "
            "it; connect in each worker after the fork, such as in the application's lifespan"
        )


class ReadOnlyError(StoreError):
    """The store was opened for reading only."""


class WriteError(StoreError):
    """A write failed, and may have been written. Reopen the session and publish it again."""


class LeaseHeldError(HarnessError):
    """Another writer holds the session."""

    @classmethod
    def naming(cls, session_id: str) -> "LeaseHeldError":
        """The error for this session."""
        return cls(
            f"another writer holds session {session_id!r}; try again when it has closed",
            session_id=session_id,
        )


class LeaseLostError(HarnessError):
    """Another writer took the session over. Nothing was written."""


class SessionClosedError(HarnessError):
    """The session was closed."""


class SessionDeletedError(HarnessError):
    """The session was deleted, and its id is never used again."""

    @classmethod
    def naming(cls, session_id: str) -> "SessionDeletedError":
        """The error for this session."""
        return cls(
            f"session {session_id!r} was deleted and its id is never reused; choose another id",
            session_id=session_id,
        )


class SessionExistsError(HarnessError):
    """The target of an import, copy or salvage already holds other records."""

    @classmethod
    def naming(cls, session_id: str) -> "SessionExistsError":
        """The error for this session."""
        return cls(
            f"session {session_id!r} exists already; choose another id or another store",
            session_id=session_id,
        )


class SessionNotFoundError(HarnessError):
    """An operation named a session that the store does not have."""


class SeqOutOfRangeError(HarnessError, ValueError):
    """The session ends before the seq that was asked for."""


class FollowUnsupportedError(HarnessError):
    """A cursor was asked to follow; `Harness.watch` does that."""


class SubscriptionLossError(HarnessError):
    """The hub dropped a subscriber whose buffer was full of durable events."""


class ReplayError(HarnessError):
    """The journal cannot supply the record at `seq`."""


class ReplayReadError(ReplayError):
    """An I/O failure, a bad checksum or a wrong seq."""


class JournalTruncatedError(ReplayReadError):
    """The journal ends before `seq`, and the store knows that it once went further.

    It was cut, or restored from a backup. The message says how to go on from what is left.
    """


class ReplayDecodeError(ReplayError):
    """A bad envelope, pointer or body, or an unknown version, kind or type."""


class ReplayGapError(ReplayError):
    """The journal lacks a range that a live reader needs."""


class BlobUnavailableError(ReplayError):
    """The blob of an offloaded record cannot be fetched."""


class BlobIntegrityError(ReplayError):
    """A blob has the wrong size or hash."""


class BlobPointerIDMismatchError(ReplayError):
    """A blob holds a record with another id than its pointer."""


class GateNotOpenError(HarnessError):
    """The gate is unknown or closed. `action` and `by` name the answer that won, if one did."""

    def __init__(
        self,
        message: str = "",
        *,
        session_id: str | None = None,
        seq: int | None = None,
        action: str | None = None,
        by: str | None = None,
    ) -> None:
        super().__init__(message, session_id=session_id, seq=seq)
        self.action = action
        self.by = by


class InvalidAnswerError(HarnessError):
    """The gate does not offer this answer. It stays open."""


class TurnStateError(HarnessError):
    """The call does not fit the state that the turn is in."""


class TurnInProgressError(TurnStateError):
    """The loop is running another turn."""


class TurnPausedError(TurnStateError):
    """The loop has a paused turn, which must be resumed or abandoned first."""


class TurnExistsError(TurnStateError):
    """A turn with this id was started before."""


class QueueFullError(TurnStateError):
    """The session has `Limits.queued_prompts` prompts waiting, so this one was not stored."""


class NothingToResumeError(TurnStateError):
    """No paused turn matches."""


class TurnInterruptedError(HarnessError):
    """Someone interrupted the turn, and its block was cancelled."""


class ApprovalUnusedError(HarnessError):
    """A resumed turn finished without running a call that was approved, or asking about it."""


class OutcomeUnknownError(HarnessError):
    """A tool started and no outcome was recorded, so it is not called again."""


class ToolFailedError(HarnessError):
    """The stored outcome of a tool is an exception."""


def transient_error(problem: str, session_id: str, seq: int | None = None) -> ReplayReadError:
    """A read that failed through no fault of the journal."""
    error = ReplayReadError(f"{problem}; try again", session_id=session_id, seq=seq)
    error.__cause__ = StoreError(problem)
    return error


def is_transient(error: BaseException | None) -> bool:
    """Whether a failed read says nothing about the journal itself.

    An outage, too many open files or a lack of permission must never be reported as damage.
    """
    while isinstance(error, ReplayError):
        error = error.__cause__
    if isinstance(error, OSError):
        return error.errno not in _LOST_FOR_GOOD
    return isinstance(error, StoreError)


def may_pass(error: BaseException | None) -> bool:
    """Whether a turn's code was stopped by trouble that is none of its own, and may go away.

    That is an outage of the store or a lack of descriptors, which a framework may have wrapped.
    """
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, BaseExceptionGroup):
            return all(map(may_pass, error.exceptions))
        if isinstance(error, (StoreError, ReplayError)):
            # A disk that fails one read may serve the next, and a turn's attempts are bounded.
            disk_failed = getattr(error.__cause__, "errno", None) == errno.EIO
            return (disk_failed or is_transient(error)) and not isinstance(error, ReadOnlyError)
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            return True
        error = error.__cause__
    return False


def spares_other_sessions(error: BaseException | None) -> bool:
    """Whether work on many sessions can go on: this one is damaged, or its files are forbidden."""
    cause = error
    while isinstance(cause, ReplayError):
        cause = cause.__cause__
    return isinstance(cause, PermissionError) or not is_transient(error)
