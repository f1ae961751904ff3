"""Sessions, open gates and resumable turns, from checkpoints and the few records after them."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from datetime import datetime
from typing import Literal, NamedTuple

import msgspec

from harness_replay._tasks import log
from harness_replay.errors import (
    JournalTruncatedError,
    ReplayError,
    SessionDeletedError,
    spares_other_sessions,
)
from harness_replay.events.base import now
from harness_replay.events.open_turns import is_overdue
from harness_replay.events.types import Gate
from harness_replay.journal import catalog
from harness_replay.journal.backend import SessionStat
from harness_replay.journal.damage import note_mended
from harness_replay.journal.state import SessionState
from harness_replay.journal.store import Journals

Condition = Literal["idle", "running", "waiting", "ready", "stuck", "damaged"]


class SessionInfo(msgspec.Struct, frozen=True, kw_only=True):
    """One line of a listing. docs/turns.md explains the states."""

    id: str
    state: Condition
    last_seq: int
    size_bytes: int
    last_activity: datetime | None
    open_gates: int


class ResumableTurn(msgspec.Struct, frozen=True, kw_only=True):
    """A turn whose gates are all closed and whose code is not running."""

    session_id: str
    turn_id: str
    loop_id: str | None


class _Found(NamedTuple):
    session_id: str
    head: SessionStat
    state: SessionState
    damage: ReplayError | None

    @property
    def gates(self) -> list[Gate]:
        at = now()
        return [gate for gate in self.state.gates.values() if not is_overdue(gate, at)]


async def _look_at(journals: Journals, session_ids: Sequence[str]) -> AsyncGenerator[_Found, None]:
    for chunk in catalog.in_pages(session_ids):
        heads = await journals.reader.heads(chunk, checkpoints=True)
        for session_id in chunk:
            head = heads.get(session_id)
            if head and not head.deleted and (found := await _current(journals, session_id, head)):
                yield found


async def _current(journals: Journals, session_id: str, head: SessionStat) -> _Found | None:
    state = SessionState.from_checkpoint(head.checkpoint)
    if not (head.current and state.seq):
        try:
            await state.catch_up(journals, session_id)
        except SessionDeletedError:
            return None
        except ReplayError as error:
            if not spares_other_sessions(error):
                raise
            return _Found(session_id, head, state, error)
        if journals.writable and not head.held:
            await journals.backend.remember(session_id, state.checkpoint())
    return _Found(session_id, head, state, None)


async def _is_still_damaged(journals: Journals, found: _Found) -> bool:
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


def _condition(found: _Found) -> Condition:
    if found.damage:
        return "damaged"
    if found.gates:
        return "waiting"
    if found.state.mid_turn:
        return "running" if found.head.held else "stuck"
    return "ready" if found.state.turns or found.state.queue else "idle"


async def describe(journals: Journals, session_ids: Sequence[str]) -> list[SessionInfo]:
    return [
        SessionInfo(
            id=found.session_id,
            state="damaged" if await _is_still_damaged(journals, found) else _condition(found),
            last_seq=found.state.seq,
            size_bytes=found.head.size_bytes,
            last_activity=found.state.last_activity,
            open_gates=len(found.gates),
        )
        async for found in _look_at(journals, session_ids)
    ]


async def walk(
    journals: Journals, *, after: str | None = None, recent: bool, expected: int | None
) -> AsyncGenerator[SessionInfo, None]:
    """Every session after one. `expected` is how many the caller will probably take."""
    pages = catalog.session_pages(journals.reader, after=after, recent=recent, expected=expected)
    async with aclosing(pages):
        async for ids in pages:
            for info in await describe(journals, ids):
                yield info


async def list_sessions(
    journals: Journals, after: str | None, limit: int, recent: bool
) -> list[SessionInfo]:
    infos: list[SessionInfo] = []
    async with aclosing(walk(journals, after=after, recent=recent, expected=limit)) as found:
        async for info in found:
            infos.append(info)
            if len(infos) == limit:
                break
    return infos


async def _pending(journals: Journals, session_id: str | None) -> list[_Found]:
    """One damaged session must not hide the gates of all others. Asked for by name, it raises."""
    ids = await journals.reader.unsettled_ids() if session_id is None else [session_id]
    pending = []
    async for found in _look_at(journals, ids):
        if isinstance(found.damage, JournalTruncatedError):
            # All that is left of it is whole, and after a restore people still wait at its gates.
            log.warning("a listing met a session that cannot go on as it is: %s", found.damage)
        elif found.damage and session_id is not None:
            raise found.damage
        elif found.damage:
            log.warning("a listing passed over a damaged session: %s", found.damage)
            continue
        if found.state.turns or found.state.gates:
            pending.append(found)
    return pending


async def list_open_gates(journals: Journals, session_id: str | None) -> list[Gate]:
    return [gate for found in await _pending(journals, session_id) for gate in found.gates]


async def list_resumable(journals: Journals, session_id: str | None) -> list[ResumableTurn]:
    at = now()
    return [
        ResumableTurn(session_id=found.session_id, turn_id=turn.id, loop_id=turn.loop_id)
        for found in await _pending(journals, session_id)
        for turn in found.state.roots()
        # Recovery will pause such a turn if its writer has died.
        if turn.paused or (turn.outlives_its_code and not found.head.held)
        if all(is_overdue(gate, at) for gate in found.state.gates_under(turn.id))
    ]
