"""A tool call's arguments as a value, and the key that ties its gate and its start to it."""

import hashlib
import itertools
import json
import re
from collections.abc import Container
from typing import Any

import msgspec

from harness_replay.journal.encoding import mend_text

_DIGEST_CHARS = 20
_NAME_CHARS = 64
_MAX_LEVELS = 64
_JSON_TEXT = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?')


def parse_arguments(arguments: Any) -> Any:
    """A call's arguments as a value that can always be stored.

    JSON text is decoded. Text that is not JSON, or that nests 64 levels deep, stays text.
    """
    if not isinstance(arguments, str):
        return arguments
    try:
        brackets = arguments.count("{") + arguments.count("[")
        shallow = brackets < _MAX_LEVELS or _depth(arguments) < _MAX_LEVELS
        return msgspec.json.decode(arguments or "{}") if shallow else arguments
    except (ValueError, RecursionError):
        return arguments


def _depth(text: str) -> int:
    steps = (1 if char in "{[" else -1 for char in _JSON_TEXT.sub("", text) if char in "{[]}")
    return max(itertools.accumulate(steps), default=0)


def call_key(name: str, arguments: Any, taken: Container[str] = ()) -> str:
    """A key for a tool call: its name, a digest, and the first number that is not `taken`.

    The call's id plays no part, because models repeat ids, and neither does the order of the
    arguments. Pass the keys of the turn's earlier calls, so that an equal call needs an approval of
    its own. The recipe is part of the stored format.
    """
    call = json.dumps([name, arguments], sort_keys=True, default=str)
    digest = hashlib.sha256(call.encode()).hexdigest()[:_DIGEST_CHARS]
    stem = f"{mend_text(name[:_NAME_CHARS])}-{digest}-"
    return next(key for count in itertools.count(1) if (key := f"{stem}{count}") not in taken)
