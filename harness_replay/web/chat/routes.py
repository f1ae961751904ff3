"""Send, approve, resume and history."""

import asyncio

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from harness_replay.journal.encoding import to_json
from harness_replay.limits import MAX_SEQ
from harness_replay.web import inputs
from harness_replay.web.chat import posted
from harness_replay.web.chat.client_copy import ClientCopy
from harness_replay.web.chat.stream import Chunks
from harness_replay.web.chat.ui_messages import messages_of
from harness_replay.web.conversation import answering, sending
from harness_replay.web.conversation.exchanges import REPLY_SUFFIX
from harness_replay.web.conversation.following import ReplyResponse
from harness_replay.web.conversation.reading import Chat
from harness_replay.web.problems import bad_request, json_response
from harness_replay.web.service import Service

_SEND_LESS = (
    "; the server needs only the last message, so have the transport's "
    "prepareSendMessagesRequest send that alone, as `message`"
)


async def send(service: Service, request: Request) -> Response:
    body = await inputs.read_body(request, service.limits.body_bytes, _SEND_LESS)
    session_id = inputs.valid_id(body.decode(posted.Address).id, "a chat id")
    await service.access.require(request, session_id, "read")
    post, chat = body.decode(posted.Post), Chat(service, request, session_id)
    approves = post.subject().role == "assistant" and post.trigger == "submit-message"
    await service.access.require(request, session_id, "answer" if approves else "send")
    service.streams.check_room(service.limits)
    return await (_answer if approves else _start)(chat, post)


async def _start(chat: Chat, post: posted.Post) -> Response:
    message, regenerates = post.subject(), post.trigger == "regenerate-message"
    view = sending.View(post.revision)
    if regenerates:
        names_reply = (post.message_id or "").endswith(REPLY_SUFFIX)
        view = sending.View(
            post.revision,
            reply_id=post.message_id if names_reply else None,
            shows_it_last=post.message_id is None,
            regenerates=True,
        )
    again = regenerates or post.message_id == message.id
    turn_id = await sending.send(chat, message.id, posted.prompt_of(message), view, again=again)
    exchange = await chat.read_turn(turn_id)
    assert exchange is not None
    is_behind = post.revision is not None and await chat.revision_before(exchange) > post.revision
    return ReplyResponse(chat, exchange, Chunks(ClientCopy(sdk=_sdk(chat)), is_behind=is_behind))


async def _answer(chat: Chat, post: posted.Post) -> Response:
    message = post.subject()
    if (exchange := await chat.read_turn(message.id.removesuffix(REPLY_SUFFIX))) is None:
        raise bad_request("this chat has no such reply; load its messages again")
    refusals = await answering.answer(chat, list(post.decisions(exchange.reply)))
    copy = ClientCopy((part.as_held() for part in message.parts), sdk=_sdk(chat))
    return ReplyResponse(chat, exchange, Chunks(copy, refusals=refusals))


def _sdk(chat: Chat) -> int:
    """A post does not tell the client's version, and an older client fails at a newer chunk."""
    return 7 if chat.request.query_params.get("sdk") == "7" else 6


async def resume(service: Service, request: Request) -> Response:
    chat = Chat(service, request, await service.session_for(request, "read"))
    exchange = await chat.read_open_turn()
    if exchange is None and request.query_params.get("replay") == "last":
        exchange = next(reversed(await chat.read_last(1)), None)
    elif exchange is None and (turn_id := service.streams.unfinished.peek(chat.session_id)):
        exchange = await chat.read_turn(turn_id)
    if exchange is None or not (exchange.is_shown and exchange.has_reply):
        return Response(status_code=204, headers={"cache-control": "no-store"})
    service.streams.check_room(service.limits)
    if request.method == "HEAD":
        return Response(media_type="text/event-stream")
    return ReplyResponse(chat, exchange, Chunks(ClientCopy(sdk=_sdk(chat)), is_replay=True))


async def messages(service: Service, request: Request) -> Response:
    """The body is a bare array, as the SDK wants it. A `Link` header leads to the page before."""
    chat, limits = (
        Chat(service, request, await service.session_for(request, "read")),
        service.limits,
    )
    limit = inputs.page_size(request, limits.page_items, default=limits.page_items)
    before = inputs.seq_in_query(request, "before")
    page: list[msgspec.Raw] = []
    room, headers = limits.page_bytes, {}
    for exchange in reversed(await chat.read_last(limit, MAX_SEQ if before is None else before)):
        encoded = [to_json(message) for message in messages_of(exchange)]
        room -= sum(map(len, encoded))
        if page and encoded and (room < 0 or len(page) + len(encoded) > limit):
            headers["link"] = f'<?before={before}&limit={limit}>; rel="prev"'
            break
        page[:0], before = map(msgspec.Raw, encoded), exchange.position
        if exchange.is_open:
            service.streams.unfinished.expect(chat.session_id, exchange.id)
        await asyncio.sleep(0)
    return json_response(page, headers=headers)
