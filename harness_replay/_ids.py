"""Making and checking ids, positions and other arguments."""

import hashlib
import os
import re
from uuid import UUID

from harness_replay.limits import MAX_ID_CHARS, MAX_SEQ

Id = str | UUID

RETIRED_PREFIX = "harness-replay deleted "
_NIL = str(UUID(int=0))
_CONTROL_OR_SURROGATE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def _as_uuid(digits: str) -> str:
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-a{digits[17:20]}-{digits[20:32]}"


def new_id() -> str:
    """A random UUID as text, at a third of the cost of `str(uuid4())`."""
    return _as_uuid(os.urandom(16).hex())


def derived_id(*parts: str) -> str:
    """The same id for the same parts, in any process. Stored journals depend on this recipe."""
    text = "".join(f"{len(part)}:{part}" for part in parts)
    return _as_uuid(hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest())


def id_text(value: Id, what: str = "an id") -> str:
    if isinstance(value, UUID):
        return str(value)
    if not isinstance(value, str):
        raise TypeError(f"{what} must be text or a UUID, not {type(value).__name__}")
    return value


def optional_id(value: Id | None) -> str | None:
    return None if value is None else id_text(value)


def checked_id(value: Id, what: str) -> str:
    """An id that names something: short, and safe to print or to put in a path."""
    text = id_text(value, what)
    if not 1 <= len(text) <= MAX_ID_CHARS:
        raise ValueError(f"{what} must have 1 to {MAX_ID_CHARS} characters, not {len(text)}")
    if text in (".", "..") or _CONTROL_OR_SURROGATE.search(text):
        raise ValueError(
            f"{what} cannot be '.' or '..', or hold control characters or surrogates: {text!r}"
        )
    return text


def retired_name(session_id: str) -> str:
    """All that a store keeps of a deleted session's id. Part of the stored format."""
    return hashlib.sha256(f"{RETIRED_PREFIX}{session_id}".encode()).hexdigest()


def session_id_text(value: Id) -> str:
    return checked_id(value, "a session id")


def loop_to_read(value: Id | None) -> str | None:
    """The loop that a view is narrowed to; None for all of them."""
    text = optional_id(value)
    return None if text == _NIL else text


def check_type(value: object, kind: type, what: str) -> None:
    """None passes."""
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{what} must be of type {kind.__name__}, not {type(value).__name__}")


def checked_seq(value: int, what: str) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{what} must be an integer, not {type(value).__name__}")
    if not 0 <= value <= MAX_SEQ:
        raise ValueError(f"{what} must be between 0 and {MAX_SEQ}")
    return value


def checked_limit(limit: int) -> int:
    if checked_seq(limit, "limit") == 0:
        raise ValueError("limit must be at least 1")
    return limit
