"""Checked values from a request's path, query, headers and body."""

import asyncio
import re
from collections.abc import Sized
from types import UnionType
from typing import Any, TypeVar, overload

import msgspec
from starlette.requests import ClientDisconnect, Request

from harness_replay._ids import checked_id
from harness_replay.journal.encoding import CODEC_ERRORS
from harness_replay.limits import KIB, MAX_SEQ, MIB
from harness_replay.web.problems import Refusal, bad_request

T = TypeVar("T")

DEFAULT_PAGE_ITEMS = 100
MAX_VALUE_BYTES = MIB
MAX_ITEMS = 10_000

_DIGITS = re.compile(r"[0-9]{1,19}")
_HIGH, _LOW = rb"u[dD][89abAB][0-9a-fA-F]{2}", rb"u[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF_CHARACTER = re.compile(rb"\\(?:%b(?!\\%b)|(?<!\\%b\\)%b)" % (_HIGH, _LOW, _HIGH, _LOW))
_BETWEEN_CHARACTERS = re.compile(rb"\\(?<!\\%b\\)|\\(?!%b)" % (_HIGH, _LOW))
_MEND_BYTES = 256 * KIB


def valid_id(value: str, what: str) -> str:
    try:
        return checked_id(value, what)
    except ValueError as error:
        raise bad_request(str(error)) from None


def number(text: str, name: str, least: int = 0, most: int = MAX_SEQ) -> int:
    if not _DIGITS.fullmatch(text) or not least <= int(text) <= most:
        raise bad_request(f"{name} must be a whole number from {least} to {most}")
    return int(text)


def seq_in_query(request: Request, name: str) -> int | None:
    text = request.query_params.get(name)
    return None if text is None else number(text, name)


def page_size(request: Request, most: int, default: int = DEFAULT_PAGE_ITEMS) -> int:
    text = request.query_params.get("limit")
    return min(default, most) if text is None else number(text, "limit", 1, most)


class Body:
    """A request's JSON. Decoding skips what the shape lacks, so a small shape costs little."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    @overload
    def decode(self, shape: type[T]) -> T: ...

    @overload
    def decode(self, shape: UnionType) -> Any: ...

    def decode(self, shape: Any) -> Any:
        try:
            return msgspec.json.decode(self._data, type=shape)
        except msgspec.ValidationError as error:
            raise bad_request(f"the body does not fit this route: {error}") from None
        except CODEC_ERRORS:
            raise bad_request("the body is not valid JSON, or is nested too deeply") from None


async def read_json(request: Request, shape: type[T], max_bytes: int) -> T:
    return (await read_body(request, max_bytes)).decode(shape)


async def read_body(request: Request, max_bytes: int, advice: str = "") -> Body:
    """An empty body counts as `{}`. `advice` ends the refusal of one that is too large."""
    body = await _read_body(request, max_bytes, advice)
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if body and media_type != "application/json":
        raise Refusal(415, "UnsupportedMediaType", "send JSON, as Content-Type: application/json")
    return Body(await _with_whole_characters(body) or b"{}")


def small_value(raw: msgspec.Raw, what: str) -> Any:
    """A value of any shape takes many times its size in memory. None if it was left out."""
    if len(raw) > MAX_VALUE_BYTES:
        raise Refusal(413, "BodyTooLarge", f"{what} can have {MAX_VALUE_BYTES} bytes at most")
    return Body(bytes(raw) or b"null").decode(object)


def check_count(items: Sized, what: str) -> None:
    if len(items) > MAX_ITEMS:
        raise Refusal(413, "BodyTooLarge", f"{what} can number {MAX_ITEMS} at most")


async def _with_whole_characters(body: bytes) -> bytes:
    """JavaScript can cut a string inside a character, and msgspec refuses the half."""
    if b"\\" not in body or b"\0" in body:
        return body
    # Without its escaped backslashes, each one that is left begins an escape.
    body, pieces, start = body.replace(b"\\\\", b"\0"), [], 0
    while start < len(body):
        cut = _BETWEEN_CHARACTERS.search(body, start + _MEND_BYTES)
        end = cut.start() if cut else len(body)
        pieces.append(_HALF_CHARACTER.sub(rb"\\ufffd", body[start:end]).replace(b"\0", b"\\\\"))
        start = end
        await asyncio.sleep(0)
    return b"".join(pieces)


async def _read_body(request: Request, max_bytes: int, advice: str) -> bytes:
    too_large = Refusal(413, "BodyTooLarge", f"a body can have {max_bytes} bytes at most{advice}")
    declared = request.headers.get("content-length", "")
    if _DIGITS.fullmatch(declared) and int(declared) > max_bytes:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > max_bytes:
                raise too_large
    except ClientDisconnect:
        raise bad_request("the body ended early") from None
    whole = bytes(body)
    # As Starlette's `Request.body` does, so that `authorize` can read it too.
    request._body = whole  # noqa: SLF001
    return whole
