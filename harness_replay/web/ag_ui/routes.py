"""The one route: it sends, answers, rejoins, or only gives the history."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from harness_replay.journal.encoding import to_json
from harness_replay.web import inputs
from harness_replay.web.ag_ui import posted
from harness_replay.web.ag_ui.messages import messages_of
from harness_replay.web.ag_ui.stream import Run
from harness_replay.web.connection import STREAM_HEADERS
from harness_replay.web.conversation import answering, sending
from harness_replay.web.conversation.exchanges import Exchange
from harness_replay.web.conversation.following import ReplyResponse
from harness_replay.web.conversation.reading import Chat
from harness_replay.web.conversation.values import Json
from harness_replay.web.problems import Problem
from harness_replay.web.service import Service

_SEND_LESS = "; send large files by address, or load the thread again to get their addresses"


async def run(service: Service, request: Request) -> Response:
    body = await inputs.read_body(request, service.limits.body_bytes, _SEND_LESS)
    session_id = inputs.valid_id(body.decode(posted.Address).thread_id, "a thread id")
    await service.access.require(request, session_id, "read")
    post, chat = body.decode(posted.RunInput), Chat(service, request, session_id)
    inputs.check_count(post.resume or (), "the answers in resume")
    if (message := await _new_message(chat, post)) is not None:
        await service.access.require(request, session_id, "send")
    service.streams.check_room(service.limits)
    exchange = await chat.read_open_turn()
    refusals = await _answer(chat, post, exchange)
    turn_id = exchange.id if exchange else None
    if message is not None:
        prompt, view = posted.prompt_of(message), sending.View(post.props.revision)
        turn_id = await sending.send(chat, message.id, prompt, view, again=post.props.replace)
    await chat.read_last(service.limits.page_items)
    encoder = Run(post, partial(_thread, chat, turn_id), refusals)
    if turn_id is None or (exchange := chat.conversation.exchange_of(turn_id)) is None:
        return Response(encoder.history_alone(), headers=STREAM_HEADERS)
    return ReplyResponse(chat, exchange, encoder)


async def _new_message(chat: Chat, post: posted.RunInput) -> posted.PostedMessage | None:
    """A client that rejoins may hold no more than the prompt. That must not send it again."""
    message = post.user_message
    if message is None or post.props.replace:
        return message
    if (known := await chat.find(message.id)) is None:
        return message
    text = "".join(part.text for part in message.parts())
    prompts = (prompt for e in await chat.read_since(known.seq) for prompt in e.prompts)
    return None if any((p.id, p.message.text) == (message.id, text) for p in prompts) else message


async def _answer(chat: Chat, post: posted.RunInput, exchange: Exchange | None) -> list[Problem]:
    gate_for = chat.conversation.open_gate
    decisions = [entry.decision(gate_for(entry.interrupt_id)) for entry in post.resume or ()]
    decisions += post.tool_outcomes(exchange) if exchange else ()
    if not decisions:
        return []
    await chat.service.access.require(chat.request, chat.session_id, "answer")
    return await answering.answer(chat, decisions)


def _thread(chat: Chat, turn_id: str | None) -> list[Json]:
    """The last turns that fit into a page, and in any case the one that the run follows."""
    shown, followed = chat.conversation.shown(), chat.conversation.exchange_of(turn_id)
    is_owed, room = followed in shown, chat.service.limits.page_bytes
    thread: list[Json] = []
    for exchange in reversed(shown):
        messages = messages_of(exchange)
        room -= len(to_json(messages))
        if thread and room < 0 and not is_owed:
            break
        thread[:0] = messages
        is_owed = is_owed and exchange is not followed
    return thread
