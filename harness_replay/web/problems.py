"""The one shape of an error, and what a client may learn of each."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.responses import Response

from harness_replay import errors
from harness_replay._tasks import log
from harness_replay.journal.encoding import to_json

RETRY_SECONDS = 1

# A message may quote the request.
_MESSAGE_CHARS = 2000
_PRIVATE = {"cache-control": "no-store", "x-content-type-options": "nosniff"}

# The errors whose own text speaks of nothing but the request. The first match counts.
_STATUSES: tuple[tuple[type[Exception], int], ...] = (
    (errors.SessionNotFoundError, 404),
    (errors.SessionDeletedError, 410),
    (errors.InvalidAnswerError, 422),
    (errors.InvalidEventError, 422),
    (errors.SeqOutOfRangeError, 422),
    (errors.SessionExistsError, 409),
    (errors.GateNotOpenError, 409),
    (errors.IdempotencyCollisionError, 409),
    (errors.TurnStateError, 409),
    (errors.TurnInterruptedError, 409),
    (errors.ReplayGapError, 409),
    (errors.LeaseHeldError, 503),
    (errors.LeaseLostError, 503),
    (errors.SessionClosedError, 503),
)


class Refusal(Exception):
    """A request that is turned down before it reaches the store."""

    def __init__(self, status: int, name: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.name = name


def bad_request(message: str) -> Refusal:
    return Refusal(400, "BadRequest", message)


def shutting_down() -> Refusal:
    return Refusal(503, "ShuttingDown", "the server is shutting down; try again")


class Problem(NamedTuple):
    status: int
    error: str
    message: str
    seq: int | None = None
    headers: Mapping[str, str] | None = None

    @property
    def passing(self) -> bool:
        """The same request may well succeed later."""
        return self.status in (429, 503)

    def fields(self) -> dict[str, object]:
        return {"error": self.error, "seq": self.seq, "message": self.message[:_MESSAGE_CHARS]}

    def response(self) -> Response:
        retry = {"retry-after": str(RETRY_SECONDS)} if self.passing else {}
        own = {name.lower(): value for name, value in (self.headers or {}).items()}
        return json_response(self.fields(), self.status, retry | own)


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(value), status, {**_PRIVATE, **(headers or {})}, "application/json")


def problem_of(error: Exception) -> Problem:
    """What to tell the client. Text that may name a path, a host or a record goes to the log."""
    if isinstance(error, Refusal):
        return Problem(error.status, error.name, str(error))
    if isinstance(error, HTTPException):
        phrase = next((s.phrase for s in HTTPStatus if s == error.status_code), "Error")
        name = "".join(filter(str.isalpha, phrase))
        return Problem(error.status_code, name, str(error.detail), headers=error.headers)
    if not isinstance(error, errors.HarnessError):
        log.error("a request failed", exc_info=error)
        return Problem(500, "InternalError", "the server failed; its log has the cause")
    name, seq = type(error).__name__, error.seq
    for kind, status in _STATUSES:
        if isinstance(error, kind):
            return Problem(status, name, str(error), seq)
    if isinstance(error, errors.ReadOnlyError):
        return Problem(403, name, "the store is open for reading only")
    if not isinstance(error, errors.StoreClosedError):
        log.warning("a request failed: %s", error)
    if errors.is_transient(error):
        return Problem(503, name, "the store is not available; try again", seq)
    if isinstance(error, errors.ReplayError):
        place = "" if seq is None else f" at seq {seq}"
        message = f"the journal cannot be read{place}; the server's log has the cause"
        return Problem(500, name, message, seq)
    return Problem(500, name, "the server failed; its log has the cause", seq)
