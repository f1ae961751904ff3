"""The keys under which an index finds text: small hashes of its runs of one to three characters.

Any part of a text has only grams that the whole has too, so this finds parts of words and of ids,
and needs no spaces. The recipe is part of the stored indexes.
"""

import functools
import operator
import re
import zlib

# Alone or in pairs, these are in nearly every passage, so they would narrow nothing down.
_COMMON = re.compile(r"[a-z0-9 .,\n]*")
# More of a needle's grams would take longer to intersect than they save.
_MAX_WANTED = 24


@functools.lru_cache(maxsize=1 << 16)
def _number(gram: str) -> int:
    """From -32767 to 32767, or 0 for a gram that is left out."""
    if len(gram) < 3 and _COMMON.fullmatch(gram):
        return 0
    return zlib.crc32(gram.encode()) % 65535 - 32767


def grams_of(text: str) -> list[int]:
    pairs = list(map(operator.add, text, text[1:]))
    runs = {*text, *pairs, *map(operator.add, pairs, text[2:])}
    return list(set(map(_number, runs)) - {0})


def wanted_grams(needle: str) -> list[int]:
    """Empty for a needle too short to have any. Then the text itself has to be looked through."""
    return sorted(grams_of(needle))[:_MAX_WANTED]
