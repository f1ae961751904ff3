"""Checked values from a request's path, query, headers and body."""

import json
import re
from typing import TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request

from harness_replay._ids import checked_id
from harness_replay.journal.encoding import to_json
from harness_replay.limits import MAX_SEQ
from harness_replay.web.problems import Refusal, bad_request

T = TypeVar("T")

DEFAULT_PAGE_ITEMS = 100

_DIGITS = re.compile(r"[0-9]{1,19}")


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


async def read_json(request: Request, shape: type[T], max_bytes: int) -> T:
    """An empty body counts as `{}`."""
    body = await _read_body(request, max_bytes)
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if body and media_type != "application/json":
        raise Refusal(415, "UnsupportedMediaType", "send JSON, as Content-Type: application/json")
    try:
        return _decode(body or b"{}", shape)
    except msgspec.ValidationError as error:
        raise bad_request(f"the body does not fit this route: {error}") from None
    except (ValueError, RecursionError, msgspec.MsgspecError):
        raise bad_request("the body is not valid JSON, or is nested too deeply") from None


def _decode(body: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        # JavaScript can cut a string inside a character. msgspec refuses that; the store mends it.
        return msgspec.json.decode(to_json(json.loads(body)), type=shape)


async def _read_body(request: Request, max_bytes: int) -> bytes:
    too_large = Refusal(413, "BodyTooLarge", f"a body can have {max_bytes} bytes at most")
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
