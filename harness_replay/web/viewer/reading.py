"""The routes that the page reads a session with."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from harness_replay.events import messages as blocks
from harness_replay.events import types as ev
from harness_replay.events.base import Event, event_body, now
from harness_replay.events.turns import messages_in
from harness_replay.harness import finder_of, journals_of
from harness_replay.journal.dialect import NATIVE
from harness_replay.journal.records import EventRecord
from harness_replay.limits import MAX_SEQ
from harness_replay.web import inputs
from harness_replay.web.access import Action
from harness_replay.web.finding import filters_of
from harness_replay.web.problems import Refusal, bad_request, json_response, problem_of
from harness_replay.web.service import Service
from harness_replay.web.viewer import values
from harness_replay.web.viewer.items import Items, event_item, gate_item, media_item, own_fields
from harness_replay.web.viewer.picture import Picture
from harness_replay.web.viewer.timeline import timeline_of
from harness_replay.web.viewer.window import Window, Wish, read_window

# A window reaches this many pages of events in each direction.
_WINDOW_PAGES = 2


async def built(build: Callable[[], object]) -> Response:
    """Folding, Markdown and encoding take a while, so they leave the event loop."""
    return await asyncio.to_thread(lambda: json_response(build()))


async def _abilities(service: Service, request: Request, session_id: str) -> dict[str, bool]:
    journals = journals_of(service.harness)

    async def may_write(action: Action) -> bool:
        return journals.writable and await service.access.allows(request, session_id, action)

    inspect = await service.may_inspect(request, session_id)
    return {
        "answer": await may_write("answer"),
        "interrupt": await may_write("interrupt"),
        "retry": service.offers_retries and await may_write("send"),
        "inspect": inspect,
        "export": inspect and journals.reader.dialect is NATIVE,
        "fork": inspect and await may_write("fork"),
    }


async def view(service: Service, request: Request) -> Response:
    session_id = await service.session_for(request, "read")
    can, who = await _abilities(service, request, session_id), await service.access.who(request)
    most = _WINDOW_PAGES * service.limits.page_items
    at, around, back, forward, damaged = (
        inputs.seq_in_query(request, name)
        for name in ("at", "around", "events", "forward", "damaged")
    )
    counts = min(1 if back is None else back, most), min(forward or 0, most)
    wish = Wish(at, around, *counts, service.limits.page_bytes, can["inspect"], damaged)
    window = await read_window(journals_of(service.harness), session_id, wish)

    def may_retry(sender: str | None) -> bool:
        return can["retry"] and (sender == who or can["answer"])

    def build() -> object:
        picture = Picture(window)
        raw = request.query_params.get("tab") == "events"
        return {
            **_frame(window),
            "items": None if raw else Items(picture, may_retry).all(),
            "events": list(map(event_item, window.shown)) if raw else None,
            "max_events": most,
            "can": can,
            "inspect_is_on": service.inspect,
        }

    return await built(build)


def _frame(window: Window) -> dict[str, Any]:
    seqs = [seq for event, seq in window.shown if event.visibility == "public"]
    return {
        "info": window.info,
        "busy": window.busy,
        "writer_died": window.writer_died,
        "at": window.at,
        "end": window.end,
        "first_seq": seqs[0] if seqs else 0,
        "last_seq": seqs[-1] if seqs else 0,
        "count": len(seqs),
        "earlier": window.earlier,
        "later": window.later,
        "damage": window.damage and problem_of(window.damage).fields(),
    }


async def timeline(service: Service, request: Request) -> Response:
    """Of the turn that begins at `seq`."""
    session_id = await service.session_for(request, "read")
    seq, at = required_seq(request), inputs.seq_in_query(request, "at")
    internal = await service.may_inspect(request, session_id)
    wish = Wish(at, max(seq - 1, 0), 0, 1, service.limits.page_bytes, internal)
    window = await read_window(journals_of(service.harness), session_id, wish)

    def build() -> object:
        picture = Picture(window)
        turn_ids = (event.turn_id for event, at in window.shown if at == seq and event.turn_id)
        node = next(map(picture.machine.node, turn_ids), None)
        if node is None or picture.latest is None:
            raise Refusal(404, "NotFound", f"no turn begins at seq {seq}")
        goes_on = window.at == window.end and not window.writer_died
        return timeline_of(picture, node, now() if goes_on else picture.latest.time)

    return await built(build)


def required_seq(request: Request) -> int:
    return inputs.number(request.query_params.get("seq", ""), "seq", 1)


async def event_at(service: Service, session_id: str, seq: int, *, internal: bool) -> Event:
    async with journals_of(service.harness).records(session_id, seq, seq) as records:
        async for record, _ in records:
            if type(record) is EventRecord and (internal or record.event.visibility == "public"):
                return record.event
    raise Refusal(404, "NotFound", f"there is nothing to show at seq {seq}; reload the page")


async def part(service: Service, request: Request) -> Response:
    """All of a public event, or of one block of its messages."""
    session_id = await service.session_for(request, "read")
    numbers = request.query_params.get("place", "").split(".")
    if len(numbers) not in (1, 3):
        raise bad_request("place must be a seq, or a seq, a message and a block, as in 12.0.1")
    seq, *inner = (inputs.number(text, "each part of place") for text in numbers)
    event = await event_at(service, session_id, seq, internal=False)
    if not inner:
        return await built(lambda: _whole_event(event))
    queued = [event.message] if isinstance(event, ev.TurnQueued) and event.message else []
    try:
        block = (queued or messages_in(event))[inner[0]].blocks[inner[1]]
    except IndexError:
        raise Refusal(404, "NotFound", "the event has no such block; reload the page") from None
    return await built(lambda: _whole_block(block, ".".join(numbers)))


def _whole_event(event: Event) -> object:
    fields = values.as_fields(own_fields(event))
    return {"json": values.as_json(event_body(event)), "fields": fields}


def _whole_block(block: blocks.Block, place: str) -> object:
    match block:
        case blocks.ToolCallBlock():
            return {"fields": values.as_fields(block.arguments)}
        case blocks.ToolResultBlock():
            content = enumerate(block.content)
            return {"content": [_whole_block(each, f"{place}.{n}") for n, each in content]}
        case blocks.MediaBlock():
            return media_item(block, place)
    return {"text": block.text}


async def approvals(service: Service, request: Request) -> Response:
    """The open gates of the whole store, by session."""
    harness, access, most = service.harness, service.access, service.limits.page_items
    filters = await filters_of(service, request)
    limit = min(inputs.page_size(request, MAX_SEQ), most)
    sessions: list[dict[str, Any]] = []
    more = False
    if filters is not None:
        async with aclosing(
            finder_of(harness).gates(None, filters.owner, None, limit + 1)
        ) as found:
            async for gates in found:
                session_id = gates[0].session_id
                if not await access.allows(request, session_id, "read"):
                    continue
                if more := len(sessions) == limit:
                    break
                writable = journals_of(harness).writable
                may = writable and await access.allows(request, session_id, "answer")
                if info := await harness.session_info(session_id):
                    items = [gate_item(gate, None) for gate in gates]
                    sessions.append({"info": info, "can_answer": may, "gates": items})
    return json_response({"sessions": sessions, "more": more, "max_sessions": most})
