"""The viewer's page, and the one that a browser gets when it is refused."""

import asyncio
import base64
import functools
import gzip
import hashlib
import html
import re
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import Response

from harness_replay.web.problems import Problem, problem_of
from harness_replay.web.service import Service

_STATIC = files("harness_replay.web") / "static"
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w-]+\.js)";\n', re.MULTILINE)
_STYLES = ("frame.css", "transcript.css", "details.css")
_REFUSAL_STYLE = (
    ":root{color-scheme:light dark}"
    "body{max-width:34em;margin:20vh auto;padding:0 20px;font:16px/1.5 system-ui,sans-serif}"
)


def _allowed(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _headers(policy: str) -> dict[str, str]:
    rest = "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    return {
        "content-security-policy": f"default-src 'none'; {policy}; {rest}",
        "referrer-policy": "same-origin",
        "cache-control": "no-store",
        "x-content-type-options": "nosniff",
    }


def _joined(module: str, taken: set[str]) -> str:
    """A module after those that it imports. So no two may have a top-level name in common."""
    if module in taken:
        return ""
    taken.add(module)
    source = (_STATIC / module).read_text("utf-8")
    imported = [_joined(name, taken) for name in _IMPORT.findall(source)]
    return "".join([*imported, _IMPORT.sub("", source)])


@functools.cache
def _assemble() -> tuple[str, dict[str, str]]:
    """One response holds the whole page, so `authorize` guards all of it."""
    style = "".join((_STATIC / name).read_text("utf-8") for name in _STYLES)
    script = _joined("main.js", set())
    text = (_STATIC / "index.html").read_text("utf-8")
    policy = (
        f"script-src {_allowed(script)}; style-src {_allowed(style)}; "
        "connect-src 'self'; img-src data: blob:"
    )
    return text.replace("/*style*/", style).replace("/*script*/", script), _headers(policy)


async def page(service: Service, request: Request) -> Response:
    try:
        await service.access.require(request, None, "list")
    except Exception as error:
        return refusal_for(request, problem_of(error))
    text, headers = await asyncio.to_thread(_assemble)
    if "gzip" not in request.headers.get("accept-encoding", ""):
        return Response(text, headers=headers, media_type="text/html")
    packed = await asyncio.to_thread(gzip.compress, text.encode())
    return Response(packed, 200, {**headers, "content-encoding": "gzip"}, "text/html")


def refusal_for(request: Request, problem: Problem) -> Response:
    """A sentence for a person who followed a link, and the usual JSON for a program."""
    if "text/html" not in request.headers.get("accept", ""):
        return problem.response()
    sentence = html.escape(f"{problem.message[:1].upper()}{problem.message[1:]}.")
    text = (
        '<!doctype html><html lang="en"><meta name="viewport" content="width=device-width">'
        f"<title>harness-replay</title><style>{_REFUSAL_STYLE}</style>"
        f"<h1>This link does not open the viewer</h1><p>{sentence}</p></html>"
    )
    headers = {**(problem.headers or {}), **_headers(f"style-src {_allowed(_REFUSAL_STYLE)}")}
    return Response(text, problem.status, headers, "text/html")
