"""The viewer's two routes: its page, and a window of a session for it to draw."""

import asyncio
import base64
import functools
import hashlib
from contextlib import aclosing
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import Response

from harness_replay.errors import ReplayError, is_transient
from harness_replay.events import types as ev
from harness_replay.events.base import Delivery
from harness_replay.harness import Harness, journals_of
from harness_replay.limits import MAX_SEQ
from harness_replay.web import inputs
from harness_replay.web.frames import event_json
from harness_replay.web.problems import json_response, problem_of
from harness_replay.web.reading import backwards
from harness_replay.web.service import Service
from harness_replay.web.viewer_items import ViewerItems

# In this order they make one module. One response holds the whole page, so `authorize` guards all
# of it and no file is fetched without the page's token.
_SCRIPTS = ("dom.js", "api.js", "transcript.js", "raw.js", "session.js", "list.js", "main.js")
# How far back a window may reach in order to begin with a turn's start.
_SLACK_EVENTS = 200


def _allowed(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


@functools.cache
def _assemble() -> tuple[str, dict[str, str]]:
    static = files(__package__) / "static"
    style = (static / "viewer.css").read_text("utf-8")
    script = "\n".join((static / name).read_text("utf-8") for name in _SCRIPTS)
    html = (static / "index.html").read_text("utf-8")
    policy = (
        f"default-src 'none'; script-src {_allowed(script)}; style-src {_allowed(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    )
    return html.replace("/*style*/", style).replace("/*script*/", script), {
        "content-security-policy": policy,
        "referrer-policy": "same-origin",
        "cache-control": "no-store",
        "x-content-type-options": "nosniff",
    }


async def page(service: Service, request: Request) -> Response:
    await service.access.require(request, None, "list")
    html, headers = await asyncio.to_thread(_assemble)
    return Response(html, headers=headers, media_type="text/html")


async def view(service: Service, request: Request) -> Response:
    """The last events up to a seq, folded. The cost does not grow with the journal."""
    session_id, harness = await service.session_for(request, "read"), service.harness
    limits = service.limits
    limit = min(inputs.seq_in_query(request, "events") or 1, limits.page_items)
    at, damage = inputs.seq_in_query(request, "at"), None
    while True:
        try:
            window, earlier = await _window(harness, session_id, at, limit, limits.page_bytes)
            break
        except ReplayError as error:
            if is_transient(error) or not error.seq or (at is not None and error.seq > at):
                raise
            at, damage = error.seq - 1, problem_of(error).fields()
    can = {
        action: journals_of(harness).writable
        and await service.access.allows(request, session_id, action)
        for action in ("answer", "interrupt")
    }
    picture = ViewerItems(window)
    return json_response(
        {
            "items": picture.items(),
            "open_gates": list(picture.open_gates),
            "first_seq": window[0].seq if window else 0,
            "last_seq": window[-1].seq if window else 0,
            "earlier": earlier,
            "max_events": limits.page_items,
            "cut_short": len(window) < limit,
            "damage": damage,
            "can": can,
        }
    )


async def _window(
    harness: Harness, session_id: str, at: int | None, limit: int, max_bytes: int
) -> tuple[list[Delivery], bool]:
    """The events, and whether there are earlier ones."""
    before = None if at is None else min(at + 1, MAX_SEQ)
    found: list[Delivery] = []
    async with aclosing(backwards(harness, session_id, before)) as deliveries:
        async for delivery in deliveries:
            max_bytes -= len(event_json(*delivery))
            full = len(found) >= limit + _SLACK_EVENTS or max_bytes < 0
            if found and (full or (len(found) >= limit and _begins_turn(found[-1], delivery))):
                return found[::-1], True
            found.append(delivery)
    return found[::-1], False


def _begins_turn(delivery: Delivery, previous: Delivery) -> bool:
    """A user's turn, that is. In Go's journals only its loop marks a sub-agent's."""
    event, loop = delivery.event, previous.event
    delegated = isinstance(loop, ev.LoopStarted) and loop.parent_loop_id is not None
    return isinstance(event, ev.TurnStarted) and event.parent_turn_id is None and not delegated
