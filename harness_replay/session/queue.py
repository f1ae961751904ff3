"""Prompts and retries on their way into a session's queue."""

from collections.abc import Mapping
from typing import Any

import msgspec

from harness_replay.errors import IdempotencyCollisionError, QueueFullError, TurnStateError
from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.events.messages import Message
from harness_replay.events.open_turns import ENDED_STATUSES, STATUS_AFTER
from harness_replay.journal.encoding import Encoder
from harness_replay.journal.state import SessionState
from harness_replay.journal.store import Journals
from harness_replay.session import keys, origins
from harness_replay.session.controller import Controller
from harness_replay.session.origins import Beginning, Origin
from harness_replay.session.starts import as_message


class Send(msgspec.Struct, frozen=True, tag="send"):
    turn_id: str
    message: Message | None
    retry_of: str | None
    origin: Origin

    def events(self) -> list[Event]:
        by, context, agent_name = self.origin
        queued = ev.TurnQueued(
            event_id=keys.turn_queued(self.turn_id),
            loop_id=ev.MAIN_LOOP,
            turn_id=self.turn_id,
            message=self.message,
            retry_of=self.retry_of,
            by=by,
            agent_name=agent_name,
        )
        return [queued, *origins.context_notes(self.turn_id, ev.MAIN_LOOP, context)]


def prompt(
    journals: Journals,
    session_id: str,
    turn_id: str,
    content: str | Message,
    by: str | None,
    context: Mapping[str, Any] | None,
    agent: str | None,
) -> Send:
    """Refuses here what the writer would refuse, since that has no way to tell the sender."""
    if content is None:
        raise TypeError("a prompt must be text or a Message, not None")
    encoder = Encoder(journals.registry, journals.limits, session_id)
    send = Send(turn_id, as_message(content), None, Origin.checked(encoder, by, context, agent))
    queued, *_ = map(encoder.copy, send.events())
    assert isinstance(queued, ev.TurnQueued)
    origin = send.origin._replace(by=queued.by)
    return msgspec.structs.replace(send, message=queued.message, origin=origin)


async def retry(journals: Journals, session_id: str, turn_id: str) -> Send:
    """A retry's id follows from the turn that it retries, so two requests make one."""
    begun = await origins.find_beginning(journals, session_id, turn_id)
    if begun is None:
        raise origins.no_such_turn(session_id, turn_id)
    first = begun.event
    if first.loop_id != ev.MAIN_LOOP or getattr(first, "parent_turn_id", None):
        raise TurnStateError(
            f"turn {turn_id!r} is not in the main conversation; retry the turn that began it",
            session_id=session_id,
        )
    status, started = await _status(journals, session_id, begun)
    if status not in ("failed", "interrupted"):
        raise TurnStateError(
            f"turn {turn_id!r} is {status}; only a failed or interrupted turn is retried",
            session_id=session_id,
        )
    # A prompt that was withdrawn has no keys of its own.
    retry_of, new_id = turn_id if started else first.retry_of, keys.retry_turn(turn_id)
    while later := await origins.find_beginning(journals, session_id, new_id):
        status, started = await _status(journals, session_id, later)
        if status not in ("failed", "interrupted"):
            break
        retry_of, new_id = new_id if started else retry_of, keys.retry_turn(new_id)
    origin = await origins.inherited(journals, session_id, Origin(), first)
    return Send(new_id, first.message, retry_of, origin)


async def _status(journals: Journals, session_id: str, begun: Beginning) -> tuple[str, bool]:
    """A turn's status, and whether it ever started."""
    status, started = "queued", False
    async with journals.events(session_id, begun.seq) as cursor:
        async for event, _ in cursor:
            if event.turn_id == begun.event.turn_id and type(event) in STATUS_AFTER:
                status = STATUS_AFTER[type(event)]
                started = started or status == "running"
                if status in ENDED_STATUSES:
                    break
    return status, started


async def is_stored(journals: Journals, session_id: str, send: Send) -> bool:
    """Raises if the id belongs to another prompt."""
    known = await origins.find_beginning(journals, session_id, send.turn_id)
    if known is not None and known.event.message != send.message:
        raise IdempotencyCollisionError(
            f"turn {send.turn_id!r} was sent with another prompt; use a new id",
            session_id=session_id,
            seq=known.seq,
        )
    return known is not None


def check_room(journals: Journals, session_id: str, state: SessionState) -> None:
    if len(state.queue) >= journals.limits.queued_prompts:
        raise QueueFullError(
            f"session {session_id!r} has {len(state.queue)} prompts waiting, which is "
            "Limits.queued_prompts; let a worker run them, or withdraw some with interrupt()",
            session_id=session_id,
        )


async def decide_send(control: Controller, send: Send) -> None:
    if not await origins.is_known(control.journals, control.session_id, send.turn_id):
        await control.commit(send.events())
