"""The routes that list, search, rename and delete sessions."""

import re
from contextlib import aclosing
from functools import partial

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from harness_replay.events.types import Gate
from harness_replay.harness import finder_of, journals_of
from harness_replay.journal.index import Place
from harness_replay.operations.deleting import delete_session
from harness_replay.operations.source import existing_head
from harness_replay.session.filters import Filters, typed_value
from harness_replay.session.finder import Listed
from harness_replay.session.passages import needle_of
from harness_replay.session.search import SearchHit, Spot, search
from harness_replay.web import inputs
from harness_replay.web.problems import bad_request, json_response
from harness_replay.web.service import Service

_CURSOR = re.compile(r"(-?[0-9]{1,18}|[0-8][0-9]{18})\.([0-9]{1,18})\.(.*)", re.DOTALL)
_METADATA = "metadata."
_DEFAULT_HITS = 20
_DELETE_SECONDS = 5.0


class _Rename(msgspec.Struct, forbid_unknown_fields=True):
    title: str | None


async def filters_of(service: Service, request: Request) -> Filters | None:
    """None if the request asks for another owner's sessions than those that it may list."""
    await service.access.require(request, None, "list")
    query, owner = request.query_params, await service.access.owner(request)
    try:
        filters = Filters.checked(
            query.get("owner") if owner is None else owner,
            query.get("prefix"),
            query.getlist("state"),
            query.get("last_turn"),
            {
                name.removeprefix(_METADATA): typed_value(text)
                for name, text in query.items()
                if name.startswith(_METADATA)
            },
        )
    except (TypeError, ValueError) as error:
        raise bad_request(str(error)) from None
    return filters if query.get("owner") in (None, filters.owner) else None


def _cursor(request: Request) -> Spot | None:
    if (text := request.query_params.get("cursor")) is None:
        return None
    if not (found := _CURSOR.fullmatch(text)) or "after" in request.query_params:
        raise bad_request("cursor must be the 'next' of an earlier page, and takes no 'after'")
    return Spot(Place(inputs.valid_id(found[3], "a cursor's id"), int(found[1])), int(found[2]))


def _page(name: str, items: object, last: Spot | None = None) -> Response:
    if last is None:
        return json_response({name: items, "more": False})
    cursor = f"{last.place.written_at}.{last.seq}.{last.place.session_id}"
    return json_response({name: items, "more": True, "next": cursor})


async def sessions(service: Service, request: Request) -> Response:
    access, finder = service.access, finder_of(service.harness)
    filters = await filters_of(service, request)
    limit = inputs.page_size(request, service.limits.page_items)
    order, after = request.query_params.get("order", "id"), request.query_params.get("after")
    if order not in ("id", "recent"):
        raise bad_request("order must be 'id' or 'recent'")
    cursor, recent = _cursor(request), order == "recent"
    if after is not None:
        inputs.valid_id(after, "after")
        if recent:  # The page would tell when that session was last active.
            await access.require(request, after, "read")
    if filters is None:
        return _page("sessions", [])
    start = cursor.place if cursor else await finder.place_of(after, recent)
    # Read on until the page is full: a position to go on from must not name a hidden session.
    shown: list[Listed] = []
    last = None
    async with aclosing(finder.walk(filters, start, recent=recent, expected=limit + 1)) as found:
        async for listed in found:
            if await access.allows(request, listed.info.id, "read"):
                if len(shown) == limit:
                    last = Spot(shown[-1].place, 0)
                    break
                shown.append(listed)
    if recent:
        finder.page_given([listed.place for listed in shown])
    return _page("sessions", [listed.info for listed in shown], last)


async def all_gates(service: Service, request: Request) -> Response:
    filters = await filters_of(service, request)
    limit = inputs.page_size(request, service.limits.page_items)
    if after := request.query_params.get("after"):
        inputs.valid_id(after, "after")
    shown: list[Gate] = []
    if filters is not None:
        found = finder_of(service.harness).gates(None, filters.owner, after, limit + 1)
        async with aclosing(found):
            async for gates in found:
                if await service.access.allows(request, gates[0].session_id, "read"):
                    if len(shown) >= limit:
                        return json_response({"gates": shown, "more": True})
                    shown += gates
    return json_response({"gates": shown, "more": False})


async def hits(service: Service, request: Request) -> Response:
    filters = await filters_of(service, request)
    limit = inputs.page_size(request, service.limits.page_items, _DEFAULT_HITS)
    try:
        needle = needle_of(request.query_params.get("q", ""))
    except ValueError as error:
        raise bad_request(str(error)) from None
    shown: list[SearchHit] = []
    last = _cursor(request)
    if filters is not None:
        may_read = partial(service.access.allows, request, action="read")
        found = search(finder_of(service.harness), needle, filters, last, limit + 1, may_read)
        async with aclosing(found):
            async for hit, spot in found:
                if len(shown) == limit:
                    return _page("hits", shown, last)
                shown.append(hit)
                last = spot
    return _page("hits", shown)


async def rename(service: Service, request: Request) -> Response:
    session_id, harness = await service.session_for(request, "rename"), service.harness
    body = await inputs.read_json(request, _Rename, service.limits.body_bytes)
    await existing_head(journals_of(harness).reader, session_id)
    try:
        await harness.update_session(session_id, title=(body.title or "").strip() or None)
    except ValueError as error:
        raise bad_request(str(error)) from None
    return json_response(await harness.session_info(session_id))


async def delete(service: Service, request: Request) -> Response:
    session_id, harness = await service.session_for(request, "delete"), service.harness
    by = await service.access.who(request)
    deleted = await delete_session(harness, session_id, interrupt=True, wait=_DELETE_SECONDS, by=by)
    return json_response({"deleted": deleted})
