"""Prompts, answers, interrupts and updates: applying them, and getting them to the writer."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

import msgspec

from harness_replay import _tasks
from harness_replay._ids import new_id
from harness_replay.errors import HarnessError, LeaseHeldError, is_transient
from harness_replay.events.base import Event
from harness_replay.events.types import GateResolved
from harness_replay.journal.encoding import CODEC_ERRORS
from harness_replay.journal.records import CommandRecord
from harness_replay.journal.state import SessionState
from harness_replay.journal.store import Journals
from harness_replay.live.hub import Hub
from harness_replay.live.router import Router
from harness_replay.session import endings, gates, origins, updates
from harness_replay.session.answering import Answer, AnswerWithTerms
from harness_replay.session.controller import Controller
from harness_replay.session.queue import Send, decide_send
from harness_replay.session.run import interrupted_error
from harness_replay.session.updates import Update


class Interrupt(msgspec.Struct, frozen=True, tag="interrupt"):
    # Named, so that a request which is read late cannot hit a later turn.
    turn_ids: list[str]
    by: str | None


class StopAllowing(msgspec.Struct, frozen=True, tag="stop allowing"):
    name: str


Request = Answer | StopAllowing | Interrupt | Send | Update

_request_decoder: msgspec.json.Decoder[Request] = msgspec.json.Decoder(Request | AnswerWithTerms)


def turns_to_interrupt(state: SessionState, turn_id: str | None) -> list[str]:
    if turn_id is None:
        return [*(turn.id for turn in state.roots()), *state.queue]
    return [turn_id] if _is_open(state, turn_id) else []


def _is_open(state: SessionState, turn_id: str) -> bool:
    return turn_id in state.turns or turn_id in state.queue


async def apply(control: Controller, request: Request) -> None:
    if isinstance(request, Answer):
        await apply_answer(control, request)
    elif isinstance(request, Send):
        await control.in_order(lambda: decide_send(control, request))
    elif isinstance(request, StopAllowing):
        await control.in_order(lambda: gates.stop_allowing(control, request.name))
    elif isinstance(request, Update):
        await control.in_order(lambda: updates.decide_update(control, request))
    else:
        await control.in_order(lambda: decide_interrupt(control, request))


async def apply_answer(control: Controller, answer: Answer) -> GateResolved:
    resolved = await control.in_order(lambda: gates.answer(control, answer))
    caller = asyncio.current_task()
    if any(run.task is caller for run in control.runs.values()):
        control.unseen_gates.discard(resolved.gate_id)  # The turn's own code answered.
    return resolved


async def decide_interrupt(control: Controller, request: Interrupt) -> bool:
    turn_ids = [turn_id for turn_id in request.turn_ids if _is_open(control.state, turn_id)]
    if not turn_ids:
        return False
    intent = control.encoder.copy(
        CommandRecord(new_id(), "Interrupt", {"turn_ids": turn_ids, "by": request.by})
    )
    events: list[Event] = []
    for turn_id in turn_ids:
        events += control.stop_runs(turn_id, interrupted_error(control, turn_id))
        events += endings.interrupt(control.state, turn_id, "interrupted", request.by)
    await control.commit([intent, *events])
    return True


class Inbox:
    """Applies the requests that other processes leave for the lease holder.

    It is also all that the router knows of a writer.
    """

    def __init__(self, control: Controller) -> None:
        self._control = control
        self._wanted = False
        self.task: asyncio.Task[None] | None = None

    @property
    def hub(self) -> Hub:
        return self._control.hub

    @property
    def state(self) -> SessionState:
        return self._control.state

    async def finish_write(self) -> None:
        await self._control.writer.finish_write()

    def check_inbox(self) -> None:
        self._wanted = True
        if self.task is None or self.task.done():
            self.task = _tasks.background(self._drain())

    async def _drain(self) -> None:
        control = self._control
        # After any failure the request stays, and the timer or the next writer comes back to it.
        with contextlib.suppress(HarnessError):
            while self._wanted:
                self._wanted = False
                backend = control.journals.backend
                for request_id, request in (await backend.inbox(control.session_id)).items():
                    try:
                        await apply(control, _request_decoder.decode(request))
                    except (HarnessError, *CODEC_ERRORS) as error:
                        # A refusal is no failure: the sender reads the verdict from the journal.
                        if is_transient(error):
                            raise
                    control.check_open()
                    await backend.withdraw(control.session_id, request_id)


class Courier:
    """The sending side. `apply_here` applies a request, or says that the lease is another's."""

    def __init__(
        self,
        journals: Journals,
        router: Router,
        apply_here: Callable[[str, Request], Awaitable[bool]],
    ) -> None:
        self._journals = journals
        self._router = router
        self._apply_here = apply_here

    async def deliver(self, session_id: str, state: SessionState, request: Request) -> None:
        """Return once the journal shows that the request, or something else, has settled it."""
        journals, request_id, posted = self._journals, new_id(), None
        pauses = _tasks.pauses(journals.limits.request_seconds)
        try:
            while not await self._apply_here(session_id, request):
                if posted is None:
                    message = msgspec.json.encode(request)
                    posted = _tasks.start(journals.backend.post(session_id, request_id, message))
                    await _tasks.result_of(posted)
                    self._router.announce_request(session_id)
                if (pause := next(pauses, None)) is None:
                    raise LeaseHeldError(
                        f"the writer of session {session_id!r} did not take the request in "
                        f"{journals.limits.request_seconds:g} s, though it still may; try again",
                        session_id=session_id,
                    )
                await asyncio.sleep(pause)
                await state.catch_up(journals, session_id)
                if not await self._is_pending(session_id, request, state):
                    return
        finally:
            if posted is not None:
                await _tasks.result_of(_tasks.start(self._withdraw(session_id, request_id, posted)))

    async def _withdraw(self, session_id: str, request_id: str, posted: asyncio.Task[None]) -> None:
        with contextlib.suppress(HarnessError):
            await posted
            await self._journals.backend.withdraw(session_id, request_id)

    async def _is_pending(self, session_id: str, request: Request, state: SessionState) -> bool:
        if isinstance(request, Answer):
            return request.gate_id in state.gates
        if isinstance(request, StopAllowing):
            return request.name in state.always_allowed
        if isinstance(request, Update):
            return await updates.is_pending(self._journals, session_id, request, state)
        if isinstance(request, Send):
            return not await origins.is_known(self._journals, session_id, request.turn_id)
        return any(_is_open(state, turn_id) for turn_id in request.turn_ids)
