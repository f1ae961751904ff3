"""Markdown as a tree of plain values. No HTML is made, so none can be injected.

A node is a text, or `[tag, attribute, *children]`. The attribute is a link's address, a list's
first number, a cell's alignment, a code block's language or a span's class.
"""

import functools
import re
from itertools import groupby
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments import token as kinds
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

Node = str | list[Any]

_MAX_NESTING = 20
# Lexers are regular expressions, and some take quadratic time or worse on a long line.
_HIGHLIGHT_CHARS = 20_000
_HIGHLIGHT_LINE_CHARS = 400
_LANGUAGE = re.compile(r"[\w+#.-]{1,30}")
_FOLLOWABLE = re.compile(r"https?://|mailto:", re.IGNORECASE)
# The first that fits counts.
_CLASSES = (
    (kinds.Comment, "comment"),
    (kinds.Keyword, "keyword"),
    (kinds.Operator.Word, "keyword"),
    (kinds.String, "string"),
    (kinds.Number, "numeral"),
    (kinds.Name.Builtin, "numeral"),
    (kinds.Name.Function, "title"),
    (kinds.Name.Class, "title"),
    (kinds.Name.Decorator, "title"),
    (kinds.Name.Tag, "title"),
    (kinds.Generic.Subheading, "title"),
    (kinds.Generic.Inserted, "added"),
    (kinds.Generic.Deleted, "removed"),
)


@functools.cache
def _parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"html": False, "maxNesting": _MAX_NESTING})
    # It compiles its rules on first use, which two threads must not do at once.
    parser.enable(["table", "strikethrough"]).parse("*a*")
    return parser


# A live page asks for the same messages again with each event.
@functools.lru_cache(maxsize=512)
def tree_of(text: str) -> list[Node]:
    tokens = _parser().parse(text)
    # The parser drops what lies deeper, and a text that defines only links has no tokens.
    if not tokens or any(token.level >= _MAX_NESTING - 1 for token in tokens):
        return [["p", None, text]]
    return _nodes(tokens)


def _nodes(tokens: list[Token]) -> list[Node]:
    open_nodes: list[list[Any]] = [[]]
    too_deep = 0
    for token in tokens:
        if token.hidden:
            continue
        if token.nesting == 0:
            open_nodes[-1] += _leaves(token)
        elif too_deep or (token.nesting > 0 and len(open_nodes) > _MAX_NESTING):
            too_deep += token.nesting  # Emphasis nests without bound.
        elif token.nesting > 0:
            open_nodes[-1].append(node := _opened(token))
            open_nodes.append(node)
        else:
            open_nodes.pop()
    return open_nodes[0]


def _opened(token: Token) -> list[Any]:
    if token.tag == "a":
        return _link(str(token.attrs["href"]))
    alignment = str(token.attrs.get("style", "")).removeprefix("text-align:")
    return [token.tag, token.attrs.get("start", alignment or None)]


def _link(address: str) -> list[Any]:
    return ["a", address] if _FOLLOWABLE.match(address) else ["abbr", address[:200]]


def _leaves(token: Token) -> list[Node]:
    match token.type:
        case "inline":
            return _nodes(token.children or [])
        case "fence" | "code_block":
            language = found[0] if (found := _LANGUAGE.match(token.info.strip())) else ""
            return [["pre", language, *_highlighted(token.content.removesuffix("\n"), language)]]
        case "code_inline":
            return [["code", None, token.content]]
        case "image":
            return [[*_link(str(token.attrs["src"])), f"[image: {token.content or 'not fetched'}]"]]
        case "softbreak" | "hardbreak":
            return ["\n"]
        case "hr":
            return [["hr", None]]
    return [token.content]


def _highlighted(code: str, language: str) -> list[Node]:
    if len(code) > _HIGHLIGHT_CHARS or max(map(len, code.split("\n"))) > _HIGHLIGHT_LINE_CHARS:
        return [code]
    try:
        lexer = get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return [code]
    runs = groupby(lexer.get_tokens(code + "\n"), lambda pair: _class_of(pair[0]))
    pieces = [(name, "".join(text for _, text in run)) for name, run in runs]
    if "".join(text for _, text in pieces) != code + "\n":  # A few lexers tidy what they read.
        return [code]
    pieces[-1] = (pieces[-1][0], pieces[-1][1][:-1])
    return [["span", name, text] if name else text for name, text in pieces]


@functools.cache
def _class_of(kind: Any) -> str | None:
    return next((name for family, name in _CLASSES if kind in family), None)
