"""Sessions, open gates and resumable turns, from checkpoints and the few records after them."""

from collections.abc import AsyncGenerator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from harness_replay._tasks import log
from harness_replay.errors import (
    JournalTruncatedError,
    ReplayError,
    SessionDeletedError,
    spares_other_sessions,
)
from harness_replay.events.base import now
from harness_replay.events.model_calls import Usage
from harness_replay.events.open_turns import TurnStatus, is_overdue
from harness_replay.events.types import Gate
from harness_replay.journal import catalog
from harness_replay.journal.backend import SessionStat
from harness_replay.journal.damage import note_mended
from harness_replay.journal.state import SessionState
from harness_replay.journal.store import Journals
from harness_replay.session.filters import Condition


class SessionInfo(msgspec.Struct, frozen=True, kw_only=True):
    """One line of a listing. docs/finding.md explains the states.

    `usage` is the total of the recorded model calls, with those of sub-agents and failed turns.
    `last_turn` is the status of the latest turn that is no sub-agent's. `forked_from` is the id
    of the session that this one was forked from, and the last seq that they share.
    """

    id: str
    state: Condition
    last_seq: int
    size_bytes: int
    last_activity: datetime | None
    open_gates: int
    title: str | None = None
    owner: str | None = None
    metadata: dict[str, Any] = {}
    usage: Usage = msgspec.field(default_factory=Usage)
    last_turn: TurnStatus | None = None
    forked_from: tuple[str, int] | None = None


class ResumableTurn(msgspec.Struct, frozen=True, kw_only=True):
    """A turn whose gates are all closed and whose code is not running."""

    session_id: str
    turn_id: str
    loop_id: str | None


class Found(NamedTuple):
    session_id: str
    head: SessionStat
    state: SessionState
    damage: ReplayError | None

    @property
    def gates(self) -> list[Gate]:
        at = now()
        return [gate for gate in self.state.gates.values() if not is_overdue(gate, at)]


async def look_at(journals: Journals, session_ids: Sequence[str]) -> AsyncGenerator[Found, None]:
    for chunk in catalog.in_pages(session_ids):
        heads = await journals.reader.heads(chunk, checkpoints=True)
        for session_id in chunk:
            head = heads.get(session_id)
            if head and not head.deleted and (found := await _current(journals, session_id, head)):
                yield found


async def _current(journals: Journals, session_id: str, head: SessionStat) -> Found | None:
    state = SessionState.from_checkpoint(head.checkpoint)
    if not (head.current and state.seq):
        try:
            await state.catch_up(journals, session_id)
        except SessionDeletedError:
            return None
        except ReplayError as error:
            if not spares_other_sessions(error):
                raise
            return Found(session_id, head, state, error)
        if journals.writable and not head.held:
            await journals.backend.remember(session_id, state.checkpoint(), head.edition)
    return Found(session_id, head, state, None)


async def _is_still_damaged(journals: Journals, found: Found) -> bool:
    """A checkpoint hides the records before it, so read those again that once failed."""
    for seq in found.head.damage_met_at:
        try:
            # From the one before it: a line can be intact and yet out of place.
            async with journals.records(found.session_id, seq - 1, seq) as cursor:
                async for _ in cursor:
                    pass
        except SessionDeletedError:
            return False
        except ReplayError as error:
            if not spares_other_sessions(error):
                raise
            return True
        await note_mended(journals.reader, found.session_id, seq)
    return False


def _condition(found: Found) -> Condition:
    if found.damage:
        return "damaged"
    if found.gates:
        return "waiting"
    if found.state.mid_turn:
        return "running" if found.head.held else "stuck"
    return "ready" if found.state.turns or found.state.queue else "idle"


async def info_of(journals: Journals, found: Found) -> SessionInfo:
    state, details = found.state, found.state.details
    return SessionInfo(
        id=found.session_id,
        state="damaged" if await _is_still_damaged(journals, found) else _condition(found),
        last_seq=state.seq,
        size_bytes=found.head.size_bytes,
        last_activity=state.last_activity,
        open_gates=len(found.gates),
        title=details.title,
        owner=details.owner,
        metadata=details.metadata,
        usage=state.usage,
        last_turn=state.last_turn,
        forked_from=details.forked_from,
    )


async def describe(journals: Journals, session_ids: Sequence[str]) -> list[SessionInfo]:
    return [await info_of(journals, found) async for found in look_at(journals, session_ids)]


async def pending(
    journals: Journals, session_ids: Sequence[str], *, by_name: bool = False
) -> AsyncGenerator[Found, None]:
    """One damaged session must not hide the gates of all others. Asked for by name, it raises."""
    async for found in look_at(journals, session_ids):
        if isinstance(found.damage, JournalTruncatedError):
            # All that is left of it is whole, and after a restore people still wait at its gates.
            log.warning("a listing met a session that cannot go on as it is: %s", found.damage)
        elif found.damage and by_name:
            raise found.damage
        elif found.damage:
            log.warning("a listing passed over a damaged session: %s", found.damage)
            continue
        if found.state.turns or found.state.gates:
            yield found


async def _pending(journals: Journals, session_id: str | None) -> list[Found]:
    ids = await journals.reader.unsettled_ids() if session_id is None else [session_id]
    return [found async for found in pending(journals, ids, by_name=session_id is not None)]


async def list_resumable(journals: Journals, session_id: str | None) -> list[ResumableTurn]:
    at = now()
    return [
        ResumableTurn(session_id=found.session_id, turn_id=turn.id, loop_id=turn.loop_id)
        for found in await _pending(journals, session_id)
        for turn in found.state.roots()
        # Recovery will pause such a turn if its writer has died.
        if turn.paused or (turn.outlives_its_code and not found.head.held)
        if not turn.is_forked
        if all(is_overdue(gate, at) for gate in found.state.gates_under(turn.id))
    ]
