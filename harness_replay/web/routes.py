"""The JSON routes and the event stream."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from harness_replay.errors import ReplayError, ReplayGapError, SessionNotFoundError
from harness_replay.events.base import Delivery
from harness_replay.events.messages import Message
from harness_replay.harness import Harness
from harness_replay.web import inputs
from harness_replay.web.frames import event_json
from harness_replay.web.problems import bad_request, json_response
from harness_replay.web.reading import backwards
from harness_replay.web.runs import NewTurn, find_start
from harness_replay.web.service import Service
from harness_replay.web.streams import response_among


class _Prompt(msgspec.Struct, forbid_unknown_fields=True):
    turn_id: str
    prompt: str
    interrupt: bool = False


class _Retry(msgspec.Struct, forbid_unknown_fields=True):
    turn_id: str


class _Answer(msgspec.Struct, forbid_unknown_fields=True):
    gate_id: str
    action: str
    text: str | None = None
    answer_id: str | None = None
    arguments: dict[str, Any] | None = None
    always: bool = False


class _Interrupt(msgspec.Struct, forbid_unknown_fields=True):
    turn_id: str | None = None


async def info(service: Service, request: Request) -> Response:
    session_id = await service.session_for(request, "read")
    if (found := await service.harness.session_info(session_id)) is None:
        raise SessionNotFoundError(f"there is no session {session_id!r}", session_id=session_id)
    return json_response(found)


async def gates(service: Service, request: Request) -> Response:
    session_id = await service.session_for(request, "read")
    return json_response({"gates": await service.harness.open_gates(session_id)})


async def events(service: Service, request: Request) -> Response:
    session_id = await service.session_for(request, "read")
    recheck = partial(service.access.require, request, session_id, "read")
    return response_among(service.streams, service.harness, session_id, service.limits, recheck)


async def history(service: Service, request: Request) -> Response:
    session_id, harness = await service.session_for(request, "read"), service.harness
    limit = inputs.page_size(request, service.limits.page_items)
    after, before = inputs.seq_in_query(request, "after"), inputs.seq_in_query(request, "before")
    if after is not None and before is not None:
        raise bad_request("give after or before, not both")
    page: list[msgspec.Raw] = []
    room, more = service.limits.page_bytes, False
    try:
        async with aclosing(
            backwards(harness, session_id, before, limit + 1)
            if after is None
            else _forwards(harness, session_id, after)
        ) as deliveries:
            async for event, seq in deliveries:
                encoded = event_json(event, seq)
                room -= len(encoded)
                if more := len(page) == limit or (room < 0 and bool(page)):
                    break
                page.append(msgspec.Raw(encoded))
    except ReplayError:
        if not page:
            raise
        more = True  # The intact events come first. The next page is the error.
    return json_response({"events": page[::-1] if after is None else page, "more": more})


async def _forwards(
    harness: Harness, session_id: str, after: int
) -> AsyncGenerator[Delivery, None]:
    empty = True
    async with harness.history(session_id, after) as cursor:
        async for delivery in cursor:
            empty = False
            yield delivery
    if empty and after > (tip := await harness.store.tip(session_id)):
        raise ReplayGapError(
            f"the journal ends at seq {tip}, before the position {after}; "
            "read it again from the start",
            session_id=session_id,
            seq=tip + 1,
        )


async def start_turn(service: Service, request: Request) -> Response:
    session_id = await service.session_for(request, "send")
    runs = service.required_runs()
    body = await inputs.read_json(request, _Prompt, service.limits.body_bytes)
    turn_id = inputs.valid_id(body.turn_id, "a turn id")
    if body.interrupt:
        await service.access.require(request, session_id, "interrupt")
    by, context = await service.access.who(request), await runs.context_of(request)
    new = NewTurn(session_id, turn_id, Message.user(body.prompt), body.interrupt, by, context)
    started, made = await runs.start(new._replace(owner=await service.access.owner(request)))
    return json_response({"turn_id": turn_id, "seq": started.seq}, 202 if made else 200)


async def retry(service: Service, request: Request) -> Response:
    session_id = await service.session_for(request, "send")
    if not service.offers_retries:
        service.required_runs()
    body = await inputs.read_json(request, _Retry, service.limits.body_bytes)
    turn_id = inputs.valid_id(body.turn_id, "a turn id")
    retried = await find_start(service.harness, session_id, turn_id)
    # It runs in its sender's name and context, which nobody else may borrow merely by sending.
    if retried is not None and retried.event.by != await service.access.who(request):
        await service.access.require(request, session_id, "answer")
    return json_response({"turn_id": await service.harness.retry(session_id, turn_id)}, 202)


async def answer(service: Service, request: Request) -> Response:
    session_id = await service.session_for(request, "answer")
    body = await inputs.read_json(request, _Answer, service.limits.body_bytes)
    if body.answer_id is not None:
        inputs.valid_id(body.answer_id, "an answer id")
    resolved = await service.harness.answer(
        session_id,
        body.gate_id,
        body.action,
        text=body.text,
        by=await service.access.who(request),
        answer_id=body.answer_id,
        arguments=body.arguments,
        always=body.always,
    )
    service.wake(session_id)
    return json_response(resolved)


async def interrupt(service: Service, request: Request) -> Response:
    session_id = await service.session_for(request, "interrupt")
    body = await inputs.read_json(request, _Interrupt, service.limits.body_bytes)
    by = await service.access.who(request)
    ended = await service.harness.interrupt(session_id, body.turn_id, by=by)
    return json_response({"interrupted": ended})
