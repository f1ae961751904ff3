"""Taking leases, for a caller or for as long as a request or a recovery needs one."""

import asyncio
import contextlib
from collections.abc import Callable
from weakref import WeakValueDictionary

from harness_replay import _tasks
from harness_replay.errors import (
    LeaseHeldError,
    LeaseLostError,
    SessionClosedError,
    StoreClosedError,
    transient_error,
)
from harness_replay.events.types import GateResolved
from harness_replay.journal.encoding import Encoder
from harness_replay.journal.state import SessionState, load_state
from harness_replay.journal.store import Journals
from harness_replay.live.notices import Notices
from harness_replay.live.router import Router
from harness_replay.session import gates, inbox, queue, updates
from harness_replay.session.answering import Answer
from harness_replay.session.inbox import Courier, Interrupt, Request, turns_to_interrupt
from harness_replay.session.recovery import Orphans
from harness_replay.session.session import Session, controller_of, take_over


def _may_need_a_worker(state: SessionState) -> bool:
    expires = any(gate.deadline and gate.turn_id for gate in state.gates.values())
    return expires or not state.at_rest


class Leases:
    """The sessions that one harness writes."""

    def __init__(self, journals: Journals, on_close: Callable[[], None]) -> None:
        self._journals = journals
        self._on_close = on_close
        self._orphans = Orphans(self._recover)
        self.router = Router(journals, self._orphans.notice)
        self.notices = Notices(journals.reader.relay)
        self._courier = Courier(journals, self.router, self._apply_here)
        self._current: dict[str, Session] = {}
        self._unclosed: set[Session] = set()
        self._sending: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._opening = 0
        self._opened = _tasks.Doorbell()
        self._closing = False

    async def open(self, session_id: str, wait_seconds: float) -> Session:
        pauses = _tasks.pauses(wait_seconds)
        while (session := await self.try_open(session_id)) is None:
            if (pause := next(pauses, None)) is None:
                raise LeaseHeldError.naming(session_id)
            await asyncio.sleep(pause)
        return session

    def held(self, session_id: str) -> Session | None:
        return self._current.get(session_id)

    async def send(self, session_id: str, send: queue.Send) -> None:
        """One at a time, so that a burst keeps its order and cannot pass the queue's limit."""
        journals = self._journals
        async with self._sending.setdefault(session_id, asyncio.Lock()):
            state = await self._state_to_change(session_id)
            if not await queue.is_stored(journals, session_id, send):
                queue.check_room(journals, session_id, state)
                await self._courier.deliver(session_id, state, send)
                await queue.is_stored(journals, session_id, send)  # Another may have had the id.

    async def stop_allowing(self, session_id: str, name: str) -> bool:
        state = await self._state_to_change(session_id)
        if is_allowed := name in state.always_allowed:
            await self._courier.deliver(session_id, state, inbox.StopAllowing(name))
        return is_allowed

    async def update(self, session_id: str, update: updates.Update) -> None:
        state = await self._state_to_change(session_id)
        updates.check_room(session_id, state.details, update.change)
        if await updates.is_pending(self._journals, session_id, update, state):
            await self._courier.deliver(session_id, state, update)

    async def answer(self, session_id: str, answer: Answer) -> GateResolved:
        journals = self._journals
        if session := self._current.get(session_id):
            with contextlib.suppress(SessionClosedError, LeaseLostError):
                return await inbox.apply_answer(controller_of(session), answer)
        state = await self._state_to_change(session_id)
        if gate := state.gates.get(answer.gate_id):
            # Refuse here what the writer would refuse: it has no way to tell us.
            Encoder(journals.registry, journals.limits, session_id).event(answer.event_for(gate))
            await self._courier.deliver(session_id, state, answer)
        return await gates.judge_late(journals, session_id, answer)

    async def interrupt(self, session_id: str, turn_id: str | None, by: str | None) -> bool:
        if session := self._current.get(session_id):
            with contextlib.suppress(SessionClosedError, LeaseLostError):
                return await session.interrupt(turn_id, by=by)
        state = await self._state_to_change(session_id)
        if turn_ids := turns_to_interrupt(state, turn_id):
            await self._courier.deliver(session_id, state, Interrupt(turn_ids, by))
        return bool(turn_ids)

    async def aclose(self) -> None:
        self._closing = True
        await self._orphans.aclose()
        while self._opening:
            await self._opened.wait()
        await asyncio.gather(*(session.aclose() for session in list(self._unclosed)))

    async def _state_to_change(self, session_id: str) -> SessionState:
        _ = self._journals.backend  # A read-only harness refuses before it reads.
        return await load_state(self._journals, session_id)

    async def try_open(self, session_id: str) -> Session | None:
        """None if the lease is held."""

        async def undo(session: Session | None) -> None:
            if session is not None:
                await session.aclose()

        return await _tasks.acquire(self._open_if_free(session_id), undo)

    async def _open_if_free(self, session_id: str) -> Session | None:
        if self._closing:
            raise StoreClosedError("the harness is closed; connect again")
        journals = self._journals
        backend = journals.backend
        self._opening += 1
        try:
            await backend.relay.start()
            lease = await backend.acquire(session_id)
            if lease is None:
                return None
            try:
                head = (await backend.heads([session_id], checkpoints=True)).get(session_id)
                state = SessionState.from_checkpoint(head.checkpoint if head else None)
                if state.seq != lease.tip:
                    await state.catch_up(journals, session_id)
                if state.seq != lease.tip:
                    problem = f"session {session_id!r} changed while it was being opened"
                    raise transient_error(problem, session_id, min(state.seq, lease.tip) + 1)
            except BaseException:
                await lease.release(None)
                raise
            edition = head and head.edition
            session = Session(
                journals, self.router, session_id, lease, state, self._forget, edition
            )
            self._current[session_id] = session
            self._unclosed.add(session)
            try:
                await take_over(session)
            except BaseException:
                await session.aclose()
                raise
            return session
        finally:
            self._opening -= 1
            self._opened.ring()

    def _forget(self, session: Session) -> None:
        self._unclosed.discard(session)
        self._on_close()
        if self._current.get(session.id) is session:
            del self._current[session.id]
        if _may_need_a_worker(controller_of(session).state):
            self.notices.post(session.id)

    async def _recover(self, session_id: str) -> None:
        if session := await self.try_open(session_id):
            await session.aclose()

    async def _apply_here(self, session_id: str, request: Request) -> bool:
        """False if the lease is someone else's."""
        with contextlib.suppress(SessionClosedError, LeaseLostError):
            if session := self._current.get(session_id):
                await inbox.apply(controller_of(session), request)
                return True
            if session := await self.try_open(session_id):
                async with session:
                    await inbox.apply(controller_of(session), request)
                return True
        return False
