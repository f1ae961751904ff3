"""What changed between two requests to a model, for a person to read."""

import difflib
from collections.abc import Iterator
from typing import Any

from harness_replay.journal.encoding import fingerprint
from harness_replay.web.viewer.values import as_json, as_lines

Change = dict[str, Any]

_MAX_LEVELS = 12
# Matching is quadratic. Past this many differing items or lines, all of them show as replaced.
_MAX_MATCHED = 1000
_CONTEXT_LINES = 2


def changes_between(old: Any, new: Any, path: str = "", level: int = 0) -> Iterator[Change]:
    """Each has a `path`, a `kind`, and `lines` that begin with "+", "-" or a space."""
    if fingerprint(old) == fingerprint(new):
        return
    if isinstance(old, dict) and isinstance(new, dict) and level < _MAX_LEVELS:
        for name in old | new:
            inner = f"{path}.{name}" if path else name
            if name not in new:
                yield _whole("removed", inner, old[name])
            elif name not in old:
                yield _whole("added", inner, new[name])
            else:
                yield from changes_between(old[name], new[name], inner, level + 1)
    elif isinstance(old, list) and isinstance(new, list) and level < _MAX_LEVELS:
        for gone, come in _differing(list(map(fingerprint, old)), list(map(fingerprint, new))):
            if len(gone) == len(come):
                for a, b in zip(gone, come, strict=True):
                    yield from changes_between(old[a], new[b], f"{path}[{b}]", level + 1)
            else:
                yield from (_whole("removed", f"{path}[{a}]", old[a]) for a in gone)
                yield from (_whole("added", f"{path}[{b}]", new[b]) for b in come)
    else:
        write = as_lines if type(old) is type(new) else as_json  # So that "5" differs from 5.
        lines = _line_changes(write(old).split("\n"), write(new).split("\n"))
        yield {"kind": "changed", "path": path, "lines": list(lines)}


def _whole(kind: str, path: str, value: Any) -> Change:
    sign = "+" if kind == "added" else "-"
    lines = [f"{sign} {line}" for line in as_lines(value).split("\n")]
    return {"kind": kind, "path": path, "lines": lines}


def _differing(old: list[Any], new: list[Any]) -> Iterator[tuple[range, range]]:
    start, old_end, new_end = 0, len(old), len(new)
    while start < min(old_end, new_end) and old[start] == new[start]:
        start += 1
    while start < min(old_end, new_end) and old[old_end - 1] == new[new_end - 1]:
        old_end, new_end = old_end - 1, new_end - 1
    if max(old_end, new_end) - start > _MAX_MATCHED:
        yield range(start, old_end), range(start, new_end)
        return
    matcher = difflib.SequenceMatcher(None, old[start:old_end], new[start:new_end])
    for tag, a, b, c, d in matcher.get_opcodes():
        if tag != "equal":
            yield range(start + a, start + b), range(start + c, start + d)


def _line_changes(old: list[str], new: list[str]) -> Iterator[str]:
    done = 0
    for gone, come in _differing(old, new):
        yield from _unchanged(new[done : come.start], after_change=done > 0, before_change=True)
        yield from (f"- {old[number]}" for number in gone)
        yield from (f"+ {new[number]}" for number in come)
        done = come.stop
    yield from _unchanged(new[done:], after_change=True, before_change=False)


def _unchanged(lines: list[str], *, after_change: bool, before_change: bool) -> list[str]:
    head, tail = _CONTEXT_LINES * after_change, _CONTEXT_LINES * before_change
    if len(lines) > head + tail + 1:
        lines = [*lines[:head], "…", *lines[len(lines) - tail :]]
    return [f"  {line}" for line in lines]
