"""The ways into a turn: a new one, a queued one, a paused one, and a sub-agent's.

Each is part of a decision, and gives the events that its caller commits.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from harness_replay._ids import new_id
from harness_replay.errors import (
    IdempotencyCollisionError,
    NothingToResumeError,
    TurnExistsError,
    TurnInProgressError,
    TurnPausedError,
    TurnStateError,
)
from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.events.messages import Message
from harness_replay.journal.records import CommandRecord, Record
from harness_replay.session import endings, keys, origins
from harness_replay.session.controller import Controller
from harness_replay.session.origins import Origin


class Place(NamedTuple):
    loop_id: str | None
    turn_id: str
    # The turn that owns this one's keys: itself, or the first of its attempts.
    keys_of: str


class Start(NamedTuple):
    place: Place
    message: Message | None
    resumed: bool
    events: Sequence[Event | Record]
    # A sub-agent has those of its parent.
    by: str | None = None
    context: dict[str, Any] | None = None


def as_message(prompt: str | Message | None) -> Message | None:
    if isinstance(prompt, str):
        return Message.user(prompt)
    if prompt is not None and not isinstance(prompt, Message):
        raise TypeError(f"a prompt must be text or a Message, not {type(prompt).__name__}")
    return prompt


def stamped(events: Sequence[Event], loop_id: str | None, turn_id: str) -> list[Event]:
    """The events, placed in a turn unless they say otherwise."""
    events = tuple(events)
    if not all(isinstance(event, Event) for event in events):
        raise TypeError("only events can be published")
    replace = msgspec.structs.replace
    return [replace(e, loop_id=e.loop_id or loop_id, turn_id=e.turn_id or turn_id) for e in events]


async def find_start(control: Controller, turn_id: str) -> ev.TurnStarted | None:
    event_id = keys.turn_started(turn_id)
    return await control.journals.find_event(control.session_id, event_id, ev.TurnStarted)


async def _required_start(control: Controller, turn_id: str) -> ev.TurnStarted:
    if (started := await find_start(control, turn_id)) is None:
        raise origins.no_such_turn(control.session_id, turn_id)
    return started


async def keys_owner(control: Controller, turn_id: str) -> str:
    return (await _required_start(control, turn_id)).keys_of or turn_id


def _clear_the_loop(control: Controller, loop_id: str | None, *, abandon: bool) -> list[Event]:
    events: list[Event] = []
    for turn in control.state.turns.values():
        if turn.loop_id != loop_id:
            continue
        if not turn.paused:
            raise TurnInProgressError(
                f"loop {loop_id!r} is running turn {turn.id!r}; wait for it, or interrupt it",
                session_id=control.session_id,
            )
        if not (abandon or turn.is_forked):
            raise TurnPausedError(
                f"turn {turn.id!r} is paused; go on with session.resume(), or pass abandon=True",
                session_id=control.session_id,
            )
        events += endings.interrupt(control.state, turn.id, "abandoned", None)
    return events


async def new_turn(
    control: Controller,
    turn_id: str,
    loop_id: str,
    message: Message | None,
    retry_of: str | None,
    abandon: bool,
    events: Sequence[Event],
    origin: Origin,
    resumable: bool,
) -> Start:
    journals, session_id = control.journals, control.session_id
    if await origins.is_known(journals, session_id, turn_id):
        raise TurnExistsError(
            f"turn {turn_id!r} was started before; a new turn needs a new id",
            session_id=session_id,
        )
    if retry_of is not None:
        retried = await _required_start(control, retry_of)
        origin = await origins.inherited(journals, session_id, origin, retried)
    start = await _first_start(control, turn_id, loop_id, message, retry_of, origin, resumable)
    batch: list[Event | Record] = [
        *_clear_the_loop(control, loop_id, abandon=abandon),
        CommandRecord(new_id(), "Prompt", {"turn_id": turn_id, "loop_id": loop_id}),
        *start.events,
        *origins.context_notes(turn_id, loop_id, origin.context),
        *stamped(events, loop_id, turn_id),
    ]
    return start._replace(events=batch)


async def queued_turn(control: Controller, turn_id: str, resumable: bool) -> Start:
    journals, session_id = control.journals, control.session_id
    queued = await journals.find_event(session_id, keys.turn_queued(turn_id), ev.TurnQueued)
    context = await origins.find_context(journals, session_id, turn_id)
    head = control.state.next_in_queue()
    if head is None or head.id != turn_id:
        raise NothingToResumeError(
            f"turn {turn_id!r} is not next in the queue", session_id=session_id
        )
    if queued is None:
        raise TurnStateError(
            f"turn {turn_id!r} was queued by a published event; queue prompts with send()",
            session_id=session_id,
        )
    origin = Origin(queued.by, context, queued.agent_name)
    start = await _first_start(
        control, turn_id, queued.loop_id, queued.message, queued.retry_of, origin, resumable
    )
    cleared = _clear_the_loop(control, queued.loop_id, abandon=False)
    return start._replace(events=[*cleared, *start.events])


async def _first_start(
    control: Controller,
    turn_id: str,
    loop_id: str | None,
    message: Message | None,
    retry_of: str | None,
    origin: Origin,
    resumable: bool,
) -> Start:
    started = control.encoder.copy(
        ev.TurnStarted(
            event_id=keys.turn_started(turn_id),
            loop_id=loop_id,
            turn_id=turn_id,
            message=message,
            retry_of=retry_of,
            keys_of=None if retry_of is None else await keys_owner(control, retry_of),
            by=origin.by,
            agent_name=origin.agent_name,
            resumable=resumable,
        )
    )
    place = Place(loop_id, turn_id, started.keys_of or turn_id)
    context = copy.deepcopy(origin.context)
    return Start(place, started.message, False, [started], started.by, context)


async def resumed_turn(control: Controller, turn_id: str | None) -> Start:
    state = control.state
    paused = [turn for turn in state.roots() if turn.paused and turn_id in (None, turn.id)]
    if not paused:
        raise NothingToResumeError(
            f"session {control.session_id!r} has no paused turn"
            + (f" {turn_id!r}" if turn_id else "")
            + "; start a new one with session.turn()",
            session_id=control.session_id,
        )
    turn = min(paused, key=lambda turn: bool(state.gates_under(turn.id)))
    started = await find_start(control, turn.id)
    return Start(
        Place(turn.loop_id, turn.id, turn.keys_of),
        started.message if started else None,
        resumed=True,
        events=[ev.TurnResumed(loop_id=turn.loop_id, turn_id=turn.id)],
        by=started.by if started else None,
        context=await origins.find_context(control.journals, control.session_id, turn.id),
    )


async def subagent_turn(
    control: Controller, parent_id: str, turn_id: str, message: Message | None, loop: ev.LoopStarted
) -> Start:
    """With a known key this goes back into the same turn, whose own keys then replay its work."""
    started = control.encoder.copy(
        ev.TurnStarted(
            event_id=keys.turn_started(turn_id),
            loop_id=loop.loop_id,
            turn_id=turn_id,
            message=message,
            parent_turn_id=parent_id,
        )
    )
    known = await find_start(control, turn_id)
    if known is None:
        cleared = _clear_the_loop(control, loop.loop_id or "", abandon=False)
        place = Place(loop.loop_id, turn_id, turn_id)
        return Start(place, started.message, resumed=False, events=[*cleared, loop, started])
    if known.message != started.message:
        raise IdempotencyCollisionError(
            "this key belongs to a sub-agent with another prompt; give this one a new key",
            session_id=control.session_id,
        )
    if turn_id in control.runs:
        raise TurnInProgressError(
            "the sub-agent with this key is running; give this one a new key",
            session_id=control.session_id,
        )
    resumed = ev.TurnResumed(loop_id=known.loop_id, turn_id=turn_id, parent_turn_id=parent_id)
    place = Place(known.loop_id, turn_id, turn_id)
    return Start(place, known.message, resumed=True, events=[resumed])
