"""Reading the part of a note that is in a framework's or a provider's own form."""

import contextlib
from collections.abc import Iterator

from harness_replay import ReplayDecodeError

# What code raises when JSON lacks the shape that it expects, is too deep, or names an unknown type.
_WRONG_SHAPE = (
    LookupError,
    TypeError,
    AttributeError,
    ValueError,
    OverflowError,
    RecursionError,
    NotImplementedError,
)


@contextlib.contextmanager
def reading(what: str, session_id: str | None = None, seq: int | None = None) -> Iterator[None]:
    """No type checks that part on its way in, and an export can be edited by hand."""
    try:
        yield
    except _WRONG_SHAPE as error:
        place = "" if seq is None else f" at seq {seq}"
        place += "" if session_id is None else f" of session {session_id!r}"
        raise ReplayDecodeError(
            f"{what}{place} cannot be read ({type(error).__name__}); if it was edited, import "
            "the original, or else use the versions and the serializer that wrote it",
            session_id=session_id,
            seq=seq,
        ) from error
