"""Send, approve, resume and history."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import aclosing
from functools import partial

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from harness_replay._ids import derived_id
from harness_replay.errors import GateNotOpenError
from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.harness import Harness
from harness_replay.journal.encoding import to_json
from harness_replay.web import inputs
from harness_replay.web.chat import posted
from harness_replay.web.chat.family import by_root_turn, retracted_ids
from harness_replay.web.chat.history import ui_messages
from harness_replay.web.chat.stream import ReplyResponse
from harness_replay.web.problems import bad_request, json_response
from harness_replay.web.reading import backwards
from harness_replay.web.runs import NewTurn, Started, find_start, open_turns
from harness_replay.web.service import Service


async def send(service: Service, request: Request) -> Response:
    post = await inputs.read_json(request, posted.Post, service.limits.body_bytes)
    session_id = inputs.valid_id(post.id, "a chat id")
    await service.access.require(request, session_id, "read")
    message = post.subject()
    approves = message.role == "assistant" and post.trigger == "submit-message"
    await service.access.require(request, session_id, "answer" if approves else "send")
    service.streams.check_room(service.limits)
    if approves:
        started = await _answer(service, request, session_id, message)
        return ReplyResponse(service, session_id, started, known=message)
    return ReplyResponse(service, session_id, await _start(service, request, session_id, post))


async def _start(service: Service, request: Request, session_id: str, post: posted.Post) -> Started:
    harness, runs, message = service.harness, service.required_runs(), post.subject()
    prompt = posted.prompt_of(message)
    version, latest = 0, None
    while found := await find_start(
        harness, session_id, posted.version_id(message.id, version + 1)
    ):
        version, latest = version + 1, found
    again = post.trigger == "regenerate-message" or post.message_id == message.id
    if again and latest and version > 1 and latest.event.message == prompt:
        # A retry looks like a second regeneration. While the first one runs, it is a retry.
        again = all(t.id != latest.event.turn_id for t in await open_turns(harness, session_id))
    # The stop button only drops the connection, so a new message may well find a turn open.
    interrupt = await service.access.allows(request, session_id, "interrupt")
    new = NewTurn(
        session_id,
        posted.version_id(message.id, version + (again or latest is None)),
        prompt,
        interrupt,
        await service.access.who(request),
    )
    if again and latest:
        new = new._replace(events=partial(_retract_from, harness, session_id, latest.seq))
    return (await runs.start(new))[0]


async def _retract_from(harness: Harness, session_id: str, seq: int) -> Sequence[Event]:
    """The client has dropped the turn at this seq, and all that followed."""
    async with harness.history(session_id, seq - 1) as cursor:
        holders = (ev.TurnStarted, ev.StepDone)
        event_ids = [event.event_id async for event, _ in cursor if isinstance(event, holders)]
    return [ev.MessagesRetracted(event_ids=event_ids)]


async def _answer(
    service: Service, request: Request, session_id: str, message: posted.UIMessage
) -> Started:
    harness = service.harness
    started = await find_start(harness, session_id, posted.turn_of_reply(message.id))
    if started is None:
        raise bad_request("this chat has no such reply; load its messages again")
    gates = {gate.id: gate for gate in await harness.open_gates(session_id)}
    by = await service.access.who(request)
    try:
        for decision in posted.decisions(message):
            action = posted.action_for(decision, gates.get(decision.id))
            answer_id = derived_id("chat answer", decision.id, action, decision.reason or "")
            try:
                await harness.answer(
                    session_id,
                    decision.id,
                    action,
                    text=decision.reason,
                    by=by,
                    answer_id=answer_id,
                )
            except GateNotOpenError as error:
                if error.seq is None:
                    raise
                # Someone else was first. The reply shows what came of that.
    finally:
        service.wake(session_id)
    return started


async def resume(service: Service, request: Request) -> Response:
    session_id, harness = await service.session_for(request, "read"), service.harness
    turns = await open_turns(harness, session_id)
    started = None
    if turns:
        turn = next((turn for turn in turns if turn.loop_id == ev.MAIN_LOOP), turns[0])
        started = await _last_start(harness, session_id, lambda event: event.turn_id == turn.id)
    elif request.query_params.get("replay") == "last":
        started = await _last_start(harness, session_id, lambda event: not event.parent_turn_id)
    if started is None:
        return Response(status_code=204, headers={"cache-control": "no-store"})
    service.streams.check_room(service.limits)
    if request.method == "HEAD":
        return Response(media_type="text/event-stream")
    return ReplyResponse(service, session_id, started)


async def _last_start(
    harness: Harness, session_id: str, wanted: Callable[[ev.TurnStarted], bool]
) -> Started | None:
    async with aclosing(backwards(harness, session_id, None)) as deliveries:
        async for event, seq in deliveries:
            if seq and isinstance(event, ev.TurnStarted) and wanted(event):
                return Started(event, seq)
    return None


async def messages(service: Service, request: Request) -> Response:
    """The body is a bare array, as the SDK wants it. A `Link` header leads to the page before."""
    session_id, limits = await service.session_for(request, "read"), service.limits
    limit = inputs.page_size(request, limits.page_items, default=limits.page_items)
    before = inputs.seq_in_query(request, "before")
    async with service.harness.history(session_id) as cursor:
        deliveries = [delivery async for delivery in cursor]
    retracted = retracted_ids(deliveries)
    page: list[msgspec.Raw] = []
    room, headers = limits.page_bytes, {}
    for turn in reversed(by_root_turn(deliveries)):
        first_seq = turn[0].seq or 0
        if before is not None and first_seq >= before:
            continue
        encoded = [to_json(message) for message in ui_messages(turn, retracted)]
        room -= sum(map(len, encoded))
        if page and encoded and (room < 0 or len(page) + len(encoded) > limit):
            headers["link"] = f'<?before={before}&limit={limit}>; rel="prev"'
            break
        page[:0], before = map(msgspec.Raw, encoded), first_seq
        await asyncio.sleep(0)
    return json_response(page, headers=headers)
