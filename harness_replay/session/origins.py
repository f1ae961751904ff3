"""Where a turn comes from: its sender, its context, its agent and its first record."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from harness_replay._ids import checked_id
from harness_replay.errors import TurnStateError
from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.journal.encoding import Encoder
from harness_replay.journal.records import EventRecord
from harness_replay.journal.store import Journals
from harness_replay.session import keys
from harness_replay.session.answering import optional_text

# The note that holds a turn's context, unless that is empty. Part of the stored format.
CONTEXT_TOPIC = "turn.context"


class Origin(NamedTuple):
    """None stands for a value that was not given."""

    by: str | None = None
    context: dict[str, Any] | None = None
    agent_name: str | None = None

    @classmethod
    def checked(
        cls, encoder: Encoder, by: str | None, context: Mapping[str, Any] | None, agent: str | None
    ) -> "Origin":
        stored = None
        if context is not None:
            if not isinstance(context, Mapping):
                raise TypeError(f"context must be a dict, not {type(context).__name__}")
            stored = msgspec.json.decode(encoder.result(dict(context)))
        return cls(optional_text(by, "by"), stored, checked_agent(agent))


class Beginning(NamedTuple):
    event: ev.TurnStarted | ev.TurnQueued
    seq: int


def checked_agent(name: str | None) -> str | None:
    return None if name is None else checked_id(name, "an agent's name")


def no_such_turn(session_id: str, turn_id: str) -> TurnStateError:
    return TurnStateError(
        f"session {session_id!r} has no turn {turn_id!r}; check the id", session_id=session_id
    )


def _first_ids(turn_id: str) -> list[str]:
    return [keys.turn_queued(turn_id), keys.turn_started(turn_id)]


async def is_known(journals: Journals, session_id: str, turn_id: str) -> bool:
    return bool(await journals.backend.find(session_id, _first_ids(turn_id)))


async def find_beginning(journals: Journals, session_id: str, turn_id: str) -> Beginning | None:
    """A turn's first event. It needs no lease, so it works while any worker runs the turn."""
    if not (seqs := await journals.backend.find(session_id, _first_ids(turn_id))):
        return None
    record, seq = await journals.record_at(session_id, min(seqs.values()))
    event = record.event if isinstance(record, EventRecord) else None
    return Beginning(event, seq) if isinstance(event, (ev.TurnQueued, ev.TurnStarted)) else None


def context_notes(turn_id: str, loop_id: str | None, context: dict[str, Any] | None) -> list[Event]:
    if not context:
        return []
    event_id = keys.turn_context(turn_id)
    return [
        ev.InternalNote(
            event_id=event_id, loop_id=loop_id, turn_id=turn_id, topic=CONTEXT_TOPIC, data=context
        )
    ]


async def find_context(journals: Journals, session_id: str, turn_id: str) -> dict[str, Any]:
    note = await journals.find_event(session_id, keys.turn_context(turn_id), ev.InternalNote)
    return note.data if note is not None and isinstance(note.data, dict) else {}


async def inherited(
    journals: Journals, session_id: str, given: Origin, retried: ev.TurnStarted | ev.TurnQueued
) -> Origin:
    """What was not given to a retry is taken from the turn that it retries."""
    context = given.context
    if context is None:
        context = await find_context(journals, session_id, retried.turn_id or "")
    return Origin(given.by or retried.by, context, given.agent_name or retried.agent_name)
