"""Where a re-run's values differ from the recorded ones, and how that is put to a person."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from harness_replay.errors import HarnessError
from harness_replay.events.request_diff import encode

Normalize = Callable[[str, Any], Any]

_SHOWN_CHARS = 200
_LEAD_CHARS = 60
_SHOWN_LINES = 12
_SHOWN_GROUPS = 20
_SHOWN_SEQS = 8
# Past this many items or lines, lining two lists up costs more than it explains.
_MAX_ALIGNED = 2000
_INDEX = re.compile(r"\[\d+\]")
_FIRST_NAME = re.compile(
    r"(?:request|tool|arguments|question|order|call|ending|output|result|error|outcome)\b"
)
_ABSENT: Any = object()


@dataclass(frozen=True, kw_only=True)
class Difference:
    """One thing that a re-run did otherwise than the recording. `str()` gives a short diff.

    `seq` is the place in the recording, and `path` the place in the call, such as
    "request.tools[0].description". If `kind` is "missing", `got` is None, and if it is "extra",
    `expected` is.
    """

    seq: int
    path: str
    expected: Any
    got: Any
    kind: Literal["changed", "missing", "extra"] = "changed"

    def __str__(self) -> str:
        return f"seq {self.seq}: {description(self)}"


class DivergenceError(HarnessError, AssertionError):
    """A re-run differs from its recording.

    `seq`, `path`, `expected` and `got` are those of the first of `differences`, which has the
    others too if `all_differences=True` asked for them.
    """

    def __init__(
        self, differences: Sequence[Difference] = (), *, session_id: str | None = None
    ) -> None:
        self.differences = list(differences)
        first = self.differences[0] if differences else None
        self.path = first.path if first else ""
        self.expected = first.expected if first else None
        self.got = first.got if first else None
        message = f"session {session_id!r} no longer runs as recorded (- recorded, + now)"
        super().__init__(
            "\n".join([message, *_summary(self.differences)]),
            session_id=session_id,
            seq=first.seq if first else None,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), {**vars(self), "args": self.args}


class NoRecordedRequestsError(HarnessError):
    """The session does not hold what its models were sent, so a re-run has nothing to compare."""


def likeness(difference: Difference) -> tuple[str, str]:
    """Equal for one change that shows in many calls, wherever in their lists it lies."""
    return _INDEX.sub("[*]", difference.path), "\n".join(_diff_lines(difference))


def description(difference: Difference) -> str:
    verb = {"changed": "changed", "missing": "is missing", "extra": "is new"}[difference.kind]
    lines = (f"  {line}" for line in _diff_lines(difference))
    return "\n".join([f"{difference.path} {verb}", *lines])


def _summary(differences: Iterable[Difference]) -> Iterator[str]:
    groups: dict[tuple[str, str], list[Difference]] = {}
    for difference in differences:
        groups.setdefault(likeness(difference), []).append(difference)
    for first, *others in list(groups.values())[:_SHOWN_GROUPS]:
        yield str(first)
        if others:
            seqs = ", ".join(str(other.seq) for other in others[:_SHOWN_SEQS])
            yield f"  (also at seq {seqs}{', …' if len(others) > _SHOWN_SEQS else ''})"
    if len(groups) > _SHOWN_GROUPS:
        yield f"… and {len(groups) - _SHOWN_GROUPS:,} more, in the error's `differences`"


def _diff_lines(difference: Difference) -> list[str]:
    expected, got = difference.expected, difference.got
    if difference.kind != "changed":
        return [f"- {_cut(expected)}" if difference.kind == "missing" else f"+ {_cut(got)}"]
    if not (isinstance(expected, str) and isinstance(got, str)):
        return [f"- {_cut(expected)}", f"+ {_cut(got)}"]
    old, new = expected.split("\n"), got.split("\n")
    lines: list[str] = []
    for old_at, new_at in _unequal_runs(old, new):
        removed, added = [old[i] for i in old_at], [new[i] for i in new_at]
        start = _shared_start(removed[0], added[0]) if removed and added else 0
        start = max(start - _LEAD_CHARS, 0)
        for sign, run in (("-", removed), ("+", added)):
            lines += (f"{sign} {_cut(line, 0 if n else start)}" for n, line in enumerate(run))
    return lines if len(lines) <= _SHOWN_LINES else [*lines[:_SHOWN_LINES], "…"]


def _cut(value: object, start: int = 0) -> str:
    """`repr` escapes whatever a terminal would act on."""
    if isinstance(value, str):
        end = start + _SHOWN_CHARS
        return f"{'…' if start else ''}{value[start:end]!r}{'…' if len(value) > end else ''}"
    text = repr(value)
    return text if len(text) <= _SHOWN_CHARS else f"{text[:_SHOWN_CHARS]}…"


def _shared_start(old: Sequence[object], new: Sequence[object]) -> int:
    unequal = (n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(unequal, min(len(old), len(new)))


def _unequal_runs(old: Sequence[object], new: Sequence[object]) -> Iterator[tuple[range, range]]:
    start = _shared_start(old, new)
    end = _shared_start(old[start:][::-1], new[start:][::-1])
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    if max(len(old), len(new)) > _MAX_ALIGNED:
        yield range(start, start + len(old)), range(start, start + len(new))
        return
    for tag, i, j, k, m in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if tag != "equal":
            yield range(start + i, start + j), range(start + k, start + m)


class Comparer:
    """Compares JSON values, but for what the user has said is no difference."""

    def __init__(
        self,
        ignore: Iterable[str],
        mask: Iterable[str | re.Pattern[str]],
        normalize: Normalize | None,
    ) -> None:
        self._ignored = [_path_pattern(pattern) for pattern in listed(ignore, "ignore")]
        self._masks = [_mask_pattern(pattern) for pattern in listed(mask, "mask")]
        self._normalize = normalize

    def ignores(self, path: str) -> bool:
        return any(pattern.match(path) for pattern in self._ignored)

    def differences(self, seq: int, path: str, expected: Any, got: Any) -> Iterator[Difference]:
        if self.ignores(path):
            return
        if expected is _ABSENT:
            yield Difference(seq=seq, path=path, expected=None, got=got, kind="extra")
        elif got is _ABSENT:
            yield Difference(seq=seq, path=path, expected=expected, got=None, kind="missing")
        elif _is_same(expected, got):
            return
        elif isinstance(expected, dict) and isinstance(got, dict):
            for name in {**expected, **got}:
                pair = expected.get(name, _ABSENT), got.get(name, _ABSENT)
                yield from self.differences(seq, path + _member(name), *pair)
        elif isinstance(expected, list) and isinstance(got, list):
            for index, *items in _lined_up(expected, got):
                yield from self.differences(seq, f"{path}[{index}]", *items)
        elif not _is_same(self._normal(path, expected), self._normal(path, got)):
            yield Difference(seq=seq, path=path, expected=expected, got=got)

    def _normal(self, path: str, value: Any) -> Any:
        if isinstance(value, str):
            for pattern in self._masks:
                value = pattern.sub("\0", value)
        return value if self._normalize is None else self._normalize(path, value)


def listed(values: Iterable[Any], name: str) -> list[Any]:
    if isinstance(values, (str, re.Pattern)):
        raise TypeError(f"{name} takes a list, as in {name}=[{values!r}]")
    return list(values)


def _is_same(expected: Any, got: Any) -> bool:
    """To Python, `True` equals 1. To a model it does not."""
    if isinstance(expected, (dict, list)):
        return bool(expected == got) and encode(expected) == encode(got)
    return bool(expected == got) and isinstance(expected, bool) == isinstance(got, bool)


def _lined_up(expected: list[Any], got: list[Any]) -> Iterator[tuple[int, Any, Any]]:
    """So that one removed item is one difference, and not one for each item after it."""
    if len(expected) == len(got):
        yield from zip(range(len(got)), expected, got, strict=True)
        return
    for old, new in _unequal_runs([*map(encode, expected)], [*map(encode, got)]):
        yield from ((i, expected[i], got[k]) for i, k in zip(old, new, strict=False))
        yield from ((i, expected[i], _ABSENT) for i in old[len(new) :])
        yield from ((k, _ABSENT, got[k]) for k in new[len(old) :])


def _member(name: object) -> str:
    return f".{name}" if isinstance(name, str) and name.isidentifier() else f"[{name!r}]"


def _path_pattern(pattern: str) -> re.Pattern[str]:
    """It also matches what lies inside that place, and may leave out the path's first name."""
    body = ".*".join(map(re.escape, pattern.split("*")))
    first = "" if _FIRST_NAME.match(pattern) else r"(?:\w+\.)?"
    return re.compile(rf"{first}{body}(?:$|[.\[])", re.DOTALL)


def _mask_pattern(pattern: str | re.Pattern[str]) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"the mask {pattern!r} is no regular expression: {error}") from error
