"""Finding a text in a string, however it is escaped or encoded there. No I/O."""

import base64
import html
import itertools
import re
from collections.abc import Iterator

from harness_replay.events.types import REDACTED

# Each level of JSON within JSON doubles the backslashes.
_BACKSLASHES = r"\\{1,64}"
_SHORT_ESCAPES = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}
# A shorter text would be found by chance in every photograph.
_MIN_ENCODED_BYTES = 4
_ENCODED_LEVELS = 2
_DIGIT = "[A-Za-z0-9+/_-]"
_LINE_BREAK = r"(?:\r?\n|(?:\\{1,64}r)?\\{1,64}n)"
_LINE_BREAKS = re.compile(f"({_LINE_BREAK})")
_TO_STANDARD = str.maketrans("-_", "+/")


def _forms_of(char: str) -> Iterator[str]:
    code, units = ord(char), char.encode("utf-16-be").hex(" ", 2).split()
    yield "".join(f"{_BACKSLASHES}u(?i:{unit})" for unit in units)
    yield "".join(f"%(?:25)?(?i:{byte:02x})" for byte in char.encode())
    if char.isascii() and char.isalnum():
        yield char
        return
    yield "".join(f"{_BACKSLASHES}x(?i:{byte:02x})" for byte in char.encode())
    yield f"{_BACKSLASHES}(?:x(?i:{code:02x})|U(?i:{code:08x}))"
    yield f"&#(?:0*{code}|(?i:x0*{code:x}));"
    if (entity := html.escape(char)) != char:
        yield entity
    if char in "\"'/" or char in _SHORT_ESCAPES:
        yield _BACKSLASHES + _SHORT_ESCAPES.get(char, char)
    if char == " ":
        yield r"\+"
    yield re.escape(char)


def _pattern_of(text: str) -> re.Pattern[str]:
    parts = []
    for char, run in itertools.groupby(text):
        count = len(list(run))
        if char == "\\":  # As one run, since each could otherwise take the backslashes of the next.
            doubled = (rf"\\{{{count << level}}}" for level in reversed(range(7)))
            parts.append(
                rf"(?:(?:\\{{1,64}}u005[cC]|%(?:25)?5[cC]){{{count}}}|{'|'.join(doubled)})"
            )
        else:
            parts.append(f"(?:{'|'.join(_forms_of(char))})" + (f"{{{count}}}" if count > 1 else ""))
    return re.compile("".join(parts))


class Spellings:
    """A text as it is, with JSON's, Python's, a URL's or HTML's escapes, or within base64."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.pattern = _pattern_of(text)
        self._wide = text.encode("utf-16-le")
        size = len(text.encode())
        digits = size * 4 // 3
        self._runs = None
        if size >= _MIN_ENCODED_BYTES:
            lines = f"(?:{_DIGIT}{{40,}}+{_LINE_BREAK})++{_DIGIT}*+"
            self._runs = re.compile(f"(?<!{_DIGIT})(?:{lines}|{_DIGIT}{{{digits},}}+)")

    def are_in(self, string: str) -> bool:
        return bool(self.pattern.search(string)) or self._in_base64(string) != string

    def replaced(self, string: str) -> str:
        string, count = self.pattern.subn(REDACTED, string)
        while count and (joined := self.pattern.subn("…", string))[1]:
            string = joined[0]  # The mark and what stands next to it spelled the text anew.
        return self._in_base64(string)

    def _in_base64(self, string: str, levels: int = _ENCODED_LEVELS) -> str:
        if self._runs is None or not levels:
            return string
        return self._runs.sub(lambda run: self._in_lines(run[0], levels), string)

    def _in_lines(self, run: str, levels: int) -> str:
        parts = _LINE_BREAKS.split(run)
        old = digits = "".join(parts[::2])
        for start in range(4):  # A run may begin with letters that are no part of the data.
            digits = digits[:start] + self._in_digits(digits[start:], levels)
        if digits == old:
            return run
        ends = list(itertools.accumulate(map(len, parts[::2]), initial=0))
        parts[::2] = [digits[start:end] for start, end in itertools.pairwise(ends)]
        return "".join(parts)

    def _in_digits(self, digits: str, levels: int) -> str:
        standard = digits[: -1 if len(digits) % 4 == 1 else None].translate(_TO_STANDARD)
        data = base64.b64decode(standard + "==")
        if (masked := self._masked(data, levels - 1)) == data:
            return digits
        encode = base64.urlsafe_b64encode if re.search("[-_]", digits) else base64.b64encode
        before, after = encode(data).decode(), encode(masked).decode()
        changed = zip(digits, before, after, strict=False)
        return "".join([own if a == b else b for own, a, b in changed]) + digits[len(before) :]

    def _masked(self, data: bytes, levels: int) -> bytes:
        """Of the same length, so that a binary format's offsets and counts stay right."""
        data = data.replace(self._wide, _mask(len(self._wide) // 2).encode("utf-16-le"))
        string = data.decode("utf-8", "surrogateescape")
        string = self.pattern.sub(lambda found: _mask(len(found[0].encode())), string)
        return self._in_base64(string, levels).encode("utf-8", "surrogateescape")


def _mask(length: int) -> str:
    return REDACTED.ljust(length, "*") if length >= len(REDACTED) else "*" * length
