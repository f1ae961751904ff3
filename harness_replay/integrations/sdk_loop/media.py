"""The providers' content parts as blocks for people, and media as the providers want it."""

import base64
import binascii
from typing import Any

import harness_replay as hr

_Shown = hr.TextBlock | hr.MediaBlock


def blocks_of(content: Any) -> list[_Shown]:
    if not isinstance(content, list):
        return [hr.TextBlock(content)] if isinstance(content, str) and content else []
    blocks = (_block_of(part) for part in content if isinstance(part, dict))
    return [block for block in blocks if block is not None]


def _block_of(part: dict[str, Any]) -> _Shown | None:
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            sources = part.get("citations") or part.get("annotations")
            return hr.TextBlock(text, citations_of(sources)) if text else None
        case {"type": "refusal", "refusal": str(text)}:
            return hr.TextBlock(text)
        case {"source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
            return decoded(kind, data, part.get("title"))
        case {"source": {"type": "text", "data": str(text)}}:
            return hr.MediaBlock(
                "text/plain", text.encode(errors="replace"), name=part.get("title")
            )
        case {"type": "image", "source": {"url": str(url)}} | {"image_url": {"url": str(url)}}:
            return _at(url, "image/*")
        case {"image_url": str(url)}:
            return _at(url, "image/*")
        case {"source": {"url": str(url)}} | {"file_url": str(url)} | {"file_data": str(url)}:
            return _at(url, "application/pdf", part.get("filename") or part.get("title"))
        case {"type": "file", "file": dict(file)}:
            return _block_of(file)
        case {"input_audio": {"data": str(data), "format": str(kind)}}:
            return decoded(f"audio/{kind}", data)
    return None


def citations_of(sources: Any) -> tuple[hr.Citation, ...]:
    pages = (source.get("url_citation", source) for source in sources or ())
    return tuple(hr.Citation(page["url"], page.get("title")) for page in pages if page.get("url"))


def _at(url: str, media_type: str, name: str | None = None) -> hr.MediaBlock:
    head, is_inline, data = url.partition(";base64,")
    if is_inline and head.startswith("data:"):
        return decoded(head.removeprefix("data:"), data, name)
    return hr.MediaBlock(media_type, url=url, name=name)


def decoded(media_type: str, data: str, name: str | None = None) -> hr.MediaBlock:
    try:
        return hr.MediaBlock(media_type, base64.b64decode(data), name=name)
    except (binascii.Error, ValueError):  # The provider will say what is wrong with it.
        return hr.MediaBlock(media_type, name=name)


def encoded(block: hr.MediaBlock) -> str:
    return base64.b64encode(block.data or b"").decode()


def address(block: hr.MediaBlock) -> str | None:
    return block.url if block.data is None else f"data:{block.media_type};base64,{encoded(block)}"
