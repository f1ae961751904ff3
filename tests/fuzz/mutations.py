"""Changes to an input that keep most of its JSON whole, which random bytes seldom do."""

import re

_VALUE = re.compile(rb'"(?:[^"\\\n]|\\.)*"|-?\d[\d.]*|true|false|null|{[^{}\n]*}|\[[^][\n]*]')
_AWKWARD = [
    *rb'null true 0 -1 1.5 1e999 9223372036854775808 "" "\u0000" "\ud800" ".." [] {} [[]]'.split(),
    *rb'"internal" "blob" "fence" "TokenDelta" "TurnResumed" "acme.new" "main" "t2"'.split(),
    b'"0001-01-01T00:00:00+23:59"',
    b'"9999-12-31T23:59:59.9999999-23:59"',
    b'"\xff"',
    b'"%b"' % (b"x" * 300),
    b"9" * 5000,
    b"[" * 200 + b"]" * 200,
    b"[" * 3000 + b"]" * 3000,
]
_AWKWARD_WORDS = [
    *_AWKWARD,
    *b"%00 %ff %ed%a0%80 %0a %25 %22 %27 %5c %c2%b2 %c4%b0 %f0%9f%a6%8a + @ : , [ & = nan".split(),
    *b"9223372036854775807 8999999999999999999 -999999999999999999 2147483648".split(),
    b"",
    b"*" * 200,
    b"> " * 200,
]


def mutate(data, rng):
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        data = data[:1] + rng.choice(_MUTATIONS)(data[1:] or b" ", rng)
    return data


def _replace_a_value(data, rng):
    starts = [found.end() for found in re.finditer(rb'": ?', data)]
    if not starts:
        return _replace_a_word(data, rng)
    if not (value := _VALUE.match(data, rng.choice(starts))):
        return data
    key = data[data.rfind(b'"', 0, max(0, value.start() - 3)) : value.start()]
    # Another value of the same field is the likeliest to pass as valid.
    others = re.findall(b"%b(%b)" % (re.escape(key), _VALUE.pattern), data)
    new = rng.choice(others if others and rng.random() < 0.5 else _AWKWARD)
    return data[: value.start()] + new + data[value.end() :]


def _replace_an_item(data, rng):
    starts = [found.end() for found in re.finditer(rb"[\[,] ?", data)]
    if not (value := _VALUE.match(data, rng.choice(starts or [0]))):
        return data
    return data[: value.start()] + rng.choice(_AWKWARD) + data[value.end() :]


def _replace_a_word(data, rng):
    """For a query, a URL or Markdown."""
    if not (words := list(re.finditer(rb"[\w%-]+", data))):
        return data
    word = rng.choice(words)
    new = rng.choice(words)[0] if rng.random() < 0.3 else rng.choice(_AWKWARD_WORDS)
    return data[: word.start()] + new + data[word.end() :]


def _rename_a_field(data, rng):
    at = rng.choice([found.start() for found in re.finditer(rb'":', data)] or [0])
    return data[:at] + b"_" + data[at:]


def _move_a_line(data, rng):
    lines = data.splitlines(keepends=True)
    line = rng.choice(lines)
    if rng.random() < 0.7:
        lines.remove(line)
    if rng.random() < 0.7:
        lines.insert(rng.randint(0, len(lines)), line)
    return b"".join(lines)


def _flip_a_bit(data, rng):
    at = rng.randrange(len(data))
    return data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]


def _overwrite(data, rng):
    at, length = rng.randrange(len(data)), rng.choice((1, 4, 512))
    new = rng.choice((b"", b"\n", bytes(length), b"\xff" * length, rng.randbytes(length)))
    return data[:at] + new + data[at + length :]


def _cut(data, rng):
    return data[: rng.randrange(len(data))]


_MUTATIONS = (
    [_replace_a_value] * 6
    + [_replace_an_item] * 2
    + [_rename_a_field, _move_a_line, _flip_a_bit, _overwrite, _cut]
)
