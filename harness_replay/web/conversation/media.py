"""Images and files by address: making addresses, and serving what they name."""

import base64
import binascii
import re
import zlib
from typing import TypeVar
from urllib.parse import quote

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from harness_replay.events import types as ev
from harness_replay.events.base import Delivery, Event
from harness_replay.events.messages import Block, MediaBlock, Message, ToolResultBlock
from harness_replay.events.turns import messages_in
from harness_replay.harness import Harness, journals_of
from harness_replay.web.problems import Refusal, bad_request
from harness_replay.web.service import Service

B = TypeVar("B", bound=Block)
# An event's seq, a message in it, a block in that and, in a tool's result, a block of its content.
Place = tuple[int, ...]

# A picture this small is hardly longer than its address.
_INLINE_BYTES = 256
_PLACE = re.compile(r"[1-9][0-9]{0,17}(\.[0-9]{1,9}){2,3}")
_DATA_URL = re.compile(r"data:[^,]*;base64,")
_RANGE = re.compile(r"bytes=([0-9]{0,18})-([0-9]{0,18})")
_PICTURE = re.compile(r"image/(png|jpeg|gif|webp|avif|bmp)")
_SOUND_OR_FILM = re.compile(r"(audio|video)/[a-z0-9.-]{1,60}")
# These keep their type, so that an <img> or a saved file works, but open only as downloads.
_DOWNLOADS = ("image/svg+xml", "application/pdf", "text/plain", "text/csv", "application/json")
_RUNS_CODE = re.compile(r"[\x00-\x20]*(javascript|vbscript):", re.IGNORECASE)
_HEADERS = {
    "accept-ranges": "bytes",
    "cache-control": "private, no-store",
    "content-security-policy": "default-src 'none'; sandbox",
    "x-content-type-options": "nosniff",
}


class Links:
    """The addresses of one session's media, for one client."""

    def __init__(self, prefix: str = "", session_id: str = "") -> None:
        self._route = f"/chat/{quote(session_id, safe='')}/media?at="
        self._prefix = prefix

    @classmethod
    def for_request(cls, request: Request, session_id: str) -> "Links":
        prefix = quote(request.scope.get("root_path", "").removesuffix("/"))
        # Behind a proxy the server's own name may be unknown, so give it only where it is needed.
        if request.headers.get("sec-fetch-site") in ("same-site", "cross-site"):
            prefix = f"{request.url.scheme}://{request.url.netloc}{prefix}"
        return cls(prefix, session_id)

    def url(self, block: MediaBlock, place: Place) -> str:
        """Empty if the journal holds neither the data nor an address that is safe to follow."""
        if block.data is None:
            return safe_url(block.url or "")
        if len(block.data) <= _INLINE_BYTES and _PICTURE.fullmatch(block.media_type):
            return f"data:{block.media_type};base64,{base64.b64encode(block.data).decode()}"
        return self._prefix + self._route + ".".join(map(str, place))

    def place_in(self, url: str) -> Place | None:
        _, route, place = url.rpartition(self._route)
        return _parse(place) if route else None


def safe_url(url: str) -> str:
    # A browser skips tabs and line breaks in an address.
    return "" if _RUNS_CODE.match(re.sub(r"[\t\n\r]", "", url)) else url


def shown_messages(event: Event) -> list[Message]:
    if isinstance(event, ev.TurnQueued) and event.message is not None:
        return [event.message]
    return messages_in(event)


def shortened(delivery: Delivery) -> Delivery:
    """A reader that only links to media keeps enough of the data to tell it from other data."""
    event, seq = delivery
    if isinstance(event, ev.StepDone):
        return Delivery(replace(event, messages=list(map(_short_message, event.messages))), seq)
    if isinstance(event, (ev.TurnStarted, ev.TurnQueued)) and event.message is not None:
        return Delivery(replace(event, message=_short_message(event.message)), seq)
    return delivery


def _short_message(message: Message) -> Message:
    return replace(message, blocks=list(map(_short_block, message.blocks)))


def _short_block(block: B) -> B:
    if isinstance(block, ToolResultBlock):
        return replace(block, content=list(map(_short_block, block.content)))
    if isinstance(block, MediaBlock) and block.data and len(block.data) > _INLINE_BYTES:
        return replace(block, data=block.data[:_INLINE_BYTES] + b"%d" % zlib.crc32(block.data))
    return block


def _parse(text: str) -> Place | None:
    return tuple(map(int, text.split("."))) if _PLACE.fullmatch(text) else None


async def stored_media(harness: Harness, session_id: str, place: Place) -> MediaBlock:
    seq, message, block, *inner = place
    async with journals_of(harness).events(session_id, seq, seq) as cursor:
        async for event, _ in cursor:
            try:
                found = shown_messages(event)[message].blocks[block]
                if inner and isinstance(found, ToolResultBlock):
                    found = found.content[inner[0]]
            except IndexError:
                break
            if isinstance(found, MediaBlock) and found.data is not None:
                return found
    raise Refusal(404, "MediaNotFound", "the chat has no such file; load its messages again")


def posted_media(media_type: str, url: str, name: str | None) -> MediaBlock:
    if not (prefix := _DATA_URL.match(url)):
        return MediaBlock(media_type, url=url, name=name)
    try:
        data = base64.b64decode(url[prefix.end() :], validate=True)
    except (binascii.Error, ValueError):
        raise bad_request("a file's data is not valid base64") from None
    return MediaBlock(media_type, data=data, name=name)


async def with_stored_media(
    harness: Harness, session_id: str, links: Links, prompt: Message
) -> Message:
    """A page that sends a message again has only the addresses of its files."""
    blocks, room = [], journals_of(harness).limits.record_bytes
    for block in prompt.blocks:
        if isinstance(block, MediaBlock) and (place := links.place_in(block.url or "")):
            data = (await stored_media(harness, session_id, place)).data or b""
            if (room := room - len(data)) < 0:
                raise Refusal(413, "BodyTooLarge", "the message's files are too large together")
            block = replace(block, data=data, url=None)
        blocks.append(block)
    return replace(prompt, blocks=blocks)


async def serve(service: Service, request: Request) -> Response:
    """Whoever uploaded a file chose its type and its name, so neither is trusted."""
    session_id = await service.session_for(request, "read")
    if (place := _parse(request.query_params.get("at", ""))) is None:
        raise bad_request("at must be as it is in the address that a message gave")
    block = await stored_media(service.harness, session_id, place)
    media_type = block.media_type.partition(";")[0].strip().lower()
    shown = _PICTURE.fullmatch(media_type) or _SOUND_OR_FILM.fullmatch(media_type)
    if not shown and media_type not in _DOWNLOADS:
        media_type = "application/octet-stream"
    name = f"; filename*=UTF-8''{quote(block.name[:200], safe='')}" if block.name else ""
    disposition = ("inline" if shown else "attachment") + name
    headers = {**_HEADERS, "content-type": media_type, "content-disposition": disposition}
    return _ranged(block.data or b"", request.headers.get("range", ""), headers)


def _ranged(data: bytes, wanted: str, headers: dict[str, str]) -> Response:
    """Players seek with ranges."""
    if not (bounds := _RANGE.fullmatch(wanted)) or not any(bounds.groups()):
        return Response(data, headers=headers)
    size, (first, last) = len(data), bounds.groups()
    start = int(first) if first else max(size - int(last), 0)
    end = min(int(last) + 1, size) if first and last else size
    if start >= end:
        return Response(b"", 416, {**headers, "content-range": f"bytes */{size}"})
    content_range = f"bytes {start}-{end - 1}/{size}"
    return Response(data[start:end], 206, {**headers, "content-range": content_range})
