"""Replacing a text in JSON, and in JSON within its strings. No I/O.

Only the tokens that hold the text change. So what was equal before is equal after, a nested
document keeps its spacing, and an object keeps the number and the order of its members.
"""

import itertools
import json
import re
from dataclasses import dataclass, field

from harness_replay.events.types import REDACTED
from harness_replay.operations.redaction.spellings import Spellings

_TOKEN = re.compile(
    r'("[^"\\]*+(?:\\.[^"\\]*+)*+")(\s*:)?|(-?[0-9][0-9.eE+-]*+)|[\[\]{}]', re.DOTALL
)
_OPENS_JSON = re.compile(r"\s*[\[{]")
_WORD = re.compile(r"[a-z_]+")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_TIME = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+)?")
_TEXT_FIELD = re.compile(r'"(?:text|content)\\*":')

# The fields below are those of built-in events, and of the notes of every integration.
# All that is under these is a user's, field names too.
_USERS_VALUES = frozenset(("arguments", "args", "input", "private", "metadata", "result"))
# These are prose, if they are strings.
_PROSE = frozenset(("text", "content", "thinking", "title", "body", "output"))
_KINDS = frozenset(("type", "kind", "part_kind", "role", "status", "state", "outcome", "reason"))
_TIMES = frozenset(("timestamp", "deadline", "created_at", "started_at", "first_token_at"))
# A shorter text is in a random id, or in a count, by chance.
_MIN_CHARS_IN_IDS = 9
_MIN_CHARS_OF_A_START = 4
_LARGE_CHARS = 100_000


@dataclass
class _Container:
    # The field whose value it is, or is an item of.
    name: str
    is_users: bool
    is_list: bool
    # The member that is being read.
    member: str = ""
    # These give places among the document's parts, with what the part there says.
    names: dict[int, str] = field(default_factory=dict)
    texts: dict[int, str] = field(default_factory=dict)
    renamed: list[int] = field(default_factory=list)
    signature: int | None = None
    is_thinking: bool = False
    has_new_prose: bool = False


class Documents:
    """`kept` counts the places where the text is part of a format, and so has to stay."""

    def __init__(self, spellings: Spellings) -> None:
        self._spellings = spellings
        self._may_span_tokens = any(char in spellings.text for char in '"{}[]:,')
        self._is_short = len(spellings.text) < _MIN_CHARS_IN_IDS
        self.ids: set[str] = set()
        self.kept = 0

    def may_hold(self, document: str) -> bool:
        has_neighbours = next(itertools.islice(_TEXT_FIELD.finditer(document), 1, None), None)
        is_opaque = has_neighbours or "\\/" in document or "…" in document
        # In a large one, looking costs as much as replacing.
        return bool(is_opaque) or len(document) > _LARGE_CHARS or self._spellings.are_in(document)

    def redacted(self, document: str, name: str = "", *, is_users: bool = False) -> str:
        """`document` is valid JSON, and `name` is the field whose value it is."""
        if not self.may_hold(document):
            return document
        parts: list[str] = []
        open_ones, position = [_Container(name, is_users, is_list=True, member=name)], 0
        for token in _TOKEN.finditer(document):
            parts.append(document[position : token.start()])
            string, colon, number = token.groups()
            inner, position = open_ones[-1], token.end(1) if string else token.end()
            parts.append(string or token[0])
            if colon:
                self._take_name(parts, inner)
            elif string:
                self._take_string(parts, inner)
            elif number:
                is_value = not self._is_short or inner.is_users or inner.member in _USERS_VALUES
                if is_value and self._spellings.text in number:
                    parts[-1] = f'"{REDACTED}"'
            elif token[0] in "[{":
                open_ones.append(_opened(inner, is_list=token[0] == "["))
            else:
                self._close(parts, open_ones.pop(), open_ones[-1])
        return "".join(parts) + document[position:]

    def _take_name(self, parts: list[str], inner: _Container) -> None:
        inner.member = name = _decoded(parts[-1])
        if (new := self._spellings.replaced(name)) != name:
            if not inner.is_users and _WORD.fullmatch(name):
                self.kept += 1
            else:
                parts[-1], name = _encoded(new, parts[-1]), new
                inner.renamed.append(len(parts) - 1)
        inner.names[len(parts) - 1] = name

    def _take_string(self, parts: list[str], inner: _Container) -> None:
        place, old = len(parts) - 1, _decoded(parts[-1])
        if (new := self._string(old, inner.member, inner.is_users)) != old:
            parts[place] = _encoded(new, parts[place])
            inner.has_new_prose |= inner.member in _PROSE
        inner.is_thinking |= inner.member in _KINDS and old == "thinking"
        if inner.member == "signature" and not inner.is_users:
            inner.signature = place
        elif inner.member in ("text", "content") and not inner.is_list:
            inner.texts[place] = new

    def _string(self, string: str, name: str, is_users: bool) -> str:
        if not is_users and name in _TIMES and _TIME.fullmatch(string):
            return string
        if self._is_short and _UUID.fullmatch(string):
            return string
        if name == "title":
            string = self._without_its_start(string)
        if _OPENS_JSON.match(string) and self.may_hold(string) and _is_json(string):
            is_prose = name in _PROSE or (is_users and name not in _USERS_VALUES)
            is_users = is_users or is_prose or name in _USERS_VALUES
            string = self.redacted(string, name, is_users=is_users)
            if not (is_prose and self._may_span_tokens):
                return string
        new = self._spellings.replaced(string)
        is_kind = name in _KINDS and _WORD.fullmatch(string.replace("-", "_"))
        if new != string and not is_users and (is_kind or string in self.ids):
            self.kept += 1
            return string
        return new

    def _without_its_start(self, title: str) -> str:
        """A title that was made from a message may be cut off within the text."""
        text = " ".join(self._spellings.text.split())
        for length in range(min(len(text), len(title)), _MIN_CHARS_OF_A_START - 1, -1):
            if title.endswith(text[:length] + "…"):
                return title[: -length - 1] + REDACTED + "…"
        return title

    def _close(self, parts: list[str], closed: _Container, outer: _Container) -> None:
        if closed.is_list:
            self._between_texts(parts, closed.texts)
            return
        if outer.is_list:
            outer.texts |= closed.texts
        # A provider's signature holds the thinking that it signs, and fits no other.
        if closed.signature is not None and closed.is_thinking and closed.has_new_prose:
            parts[closed.signature] = "null"
        for place in closed.renamed:
            name = closed.names.pop(place)
            numbered = (name if n == 1 else f"{name} {n}" for n in itertools.count(1))
            taken = set(closed.names.values())
            closed.names[place] = free = next(new for new in numbered if new not in taken)
            parts[place] = _encoded(free, parts[place])

    def _between_texts(self, parts: list[str], texts: dict[int, str]) -> None:
        """Readers join a message's blocks, so the text may begin in one and end in another."""
        if len(texts) < 2 or any(_OPENS_JSON.match(t) and _is_json(t) for t in texts.values()):
            return
        found = list(self._spellings.pattern.finditer("".join(texts.values())))
        start = 0
        for place, old in texts.items():
            new = old
            for match in reversed(found):
                first, end = match.start() - start, match.end() - start
                if first < len(old) and end > 0 and (first < 0 or end > len(old)):
                    new = new[: max(first, 0)] + REDACTED + new[end:]
            if new != old:
                parts[place] = _encoded(new, parts[place])
            start += len(old)


def _opened(outer: _Container, *, is_list: bool) -> _Container:
    name = outer.member
    # A list of `input` or of `content` holds a framework's items, and an object a tool's values.
    has_items = (is_list or outer.is_list) and name in ("input", "content")
    is_users = outer.is_users or (name in {*_USERS_VALUES, "content"} and not has_items)
    return _Container(name, is_users, is_list, member=name if is_list else "")


def _decoded(token: str) -> str:
    return str(json.loads(token)) if "\\" in token else token[1:-1]


def _encoded(string: str, like: str) -> str:
    token = json.dumps(string, ensure_ascii=like.isascii())
    return token.encode("utf-8", "backslashreplace").decode()


def _is_json(string: str) -> bool:
    try:
        json.loads(string, parse_int=str)
    except (ValueError, RecursionError):
        return False
    return True
