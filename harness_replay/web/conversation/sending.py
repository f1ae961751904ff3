"""A user's message: new, edited, or sent again for another reply."""

from collections.abc import Sequence
from functools import partial
from itertools import dropwhile
from typing import NamedTuple

from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.events.messages import Message
from harness_replay.limits import MAX_ID_CHARS
from harness_replay.web import inputs
from harness_replay.web.conversation.exchanges import VERSION, Exchange
from harness_replay.web.conversation.media import with_stored_media
from harness_replay.web.conversation.reading import Chat
from harness_replay.web.problems import Refusal, bad_request
from harness_replay.web.runs import NewTurn, Started

_MAX_MESSAGE_ID_CHARS = MAX_ID_CHARS - 16


class View(NamedTuple):
    """What a post tells of the chat as its page showed it, before the page dropped anything."""

    revision: int | None = None
    # The reply that is to be replaced.
    reply_id: str | None = None
    shows_it_last: bool = False
    # It asks for another reply, and says nothing of an edit.
    regenerates: bool = False


async def send(chat: Chat, message_id: str, prompt: Message, view: View, *, again: bool) -> str:
    """Gives the turn's id. With `again`, it replaces that message's turn and all later ones."""
    service, session_id = chat.service, chat.session_id
    runs, harness = service.required_runs(), service.harness
    prompt = await with_stored_media(harness, session_id, chat.links, prompt)
    versions: list[Started] = []
    while found := await chat.find(_version(message_id, len(versions) + 1)):
        versions.append(found)
    saw_latest = bool(versions) and (view.revision or 0) >= versions[-1].seq
    if again and len(versions) > 1 and versions[-1].event.message == prompt and not saw_latest:
        # A retry looks like a second regeneration. While the first one runs, it is a retry.
        again = versions[-1].event.turn_id not in await chat.open_turn_ids()
    # The stop button only drops the connection, so a new message may well find a turn open.
    waits = runs.queues and not (again and versions)
    interrupt = not waits and await service.access.allows(chat.request, session_id, "interrupt")
    turn_id = _version(message_id, len(versions) + (again or not versions))
    by, context = await service.access.who(chat.request), await runs.context_of(chat.request)
    new = NewTurn(session_id, turn_id, prompt, interrupt, by, context)
    new = new._replace(owner=await service.access.owner(chat.request))
    if again and versions:
        retraction = partial(_retraction, chat, versions, prompt, view)
        await retraction()  # A post that is refused must not interrupt a turn first.
        new = new._replace(events=retraction)
    await runs.start(new)
    return turn_id


def _version(message_id: str, version: int) -> str:
    inputs.valid_id(message_id, "a message id")
    if len(message_id) > _MAX_MESSAGE_ID_CHARS or VERSION.search(message_id):
        raise bad_request(
            f"a message id has {_MAX_MESSAGE_ID_CHARS} characters at most, "
            "and does not end in '#v' and a number"
        )
    return message_id if version == 1 else f"{message_id}#v{version}"


async def _retraction(
    chat: Chat, versions: list[Started], prompt: Message, view: View
) -> Sequence[Event]:
    *older, latest = versions
    dropped = await chat.read_since(latest.seq)
    is_outdated = prompt != latest.event.message and any(v.event.message == prompt for v in older)
    replaced = chat.conversation.exchange_of(latest.event.turn_id)
    dropped = list(dropwhile(lambda exchange: exchange is not replaced, dropped))
    is_outdated = (is_outdated and view.shows_it_last) or (
        view.regenerates and _was_redacted(prompt, latest.event.message)
    )
    if not dropped or _would_lose(dropped, view) or is_outdated:
        message = "the chat has changed since this page showed it; load its messages again"
        if view.revision is None:
            message += ", and post the revision that they have"
        raise Refusal(409, "ChatChanged", message)
    # A prompt that waits in the queue stays there.
    event_ids = [id_ for old in dropped if not old.is_queued for id_ in old.event_ids]
    return [ev.MessagesRetracted(event_ids=event_ids)]


def _was_redacted(posted: Message, stored: Message | None) -> bool:
    """A redaction moves no revision, and a page that stayed open would post the text again."""
    if stored is None or stored.text == posted.text or ev.REDACTED not in stored.text:
        return False
    text, position = posted.text, 0
    for piece in stored.text.split(ev.REDACTED):
        if (position := text.find(piece, position)) < 0:
            return False
        position += len(piece)
    return True


def _would_lose(dropped: list[Exchange], view: View) -> bool:
    """Whether something would go that the page may never have shown."""
    replaced, *later = dropped
    if view.revision is not None:
        return any(exchange.said_at > view.revision for exchange in dropped)
    if view.reply_id not in (None, replaced.reply_id) or (later and view.shows_it_last):
        return True
    # An edit says nothing of what followed. What a person has decided is not dropped on a guess.
    return any(q.is_answered for exchange in later for q in exchange.reply.questions.values())
