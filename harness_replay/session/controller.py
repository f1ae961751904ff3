"""What a session and its turns share while the lease is held: the writer, the hub and the state."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import msgspec

from harness_replay import _tasks
from harness_replay._tasks import log
from harness_replay.errors import (
    HarnessError,
    IdempotencyCollisionError,
    InvalidEventError,
    LeaseLostError,
    SessionClosedError,
)
from harness_replay.events import types as ev
from harness_replay.events.base import EphemeralEvent, Event
from harness_replay.journal.backend import Lease
from harness_replay.journal.encoding import Encoder
from harness_replay.journal.records import EventRecord, Record, RecordDelivery
from harness_replay.journal.state import SessionState
from harness_replay.journal.store import Journals
from harness_replay.journal.writer import Committed, Writer
from harness_replay.live.hub import Hub
from harness_replay.live.router import Router
from harness_replay.session import keys
from harness_replay.session.recall import Recall

if TYPE_CHECKING:
    from harness_replay.session.keyed import Finished, KeyedWork

T = TypeVar("T")


class TurnCode(Protocol):
    """The code that runs a turn in this process."""

    task: asyncio.Task[Any] | None

    def stop(self, error: HarnessError) -> list[Event]:
        """Refuse its further calls with this error. Gives the step that keeps its partial text."""


class StandIn(Protocol):
    """What takes the place of models, tools and people in a re-run."""

    async def begin(self, work: "KeyedWork[T]") -> "Finished[T] | None":
        """Finish or fail work that has just started. None leaves it to its caller."""

    async def finishing(self, work: "KeyedWork[Any]", result: Any) -> Any:
        """Gives the result to store."""

    async def failing(self, work: "KeyedWork[Any]", error: Exception) -> None: ...

    def abandoning(self, work: "KeyedWork[Any]") -> None: ...

    async def open_gate(
        self,
        key_id: str,
        gate: ev.Gate,
        store: Callable[[ev.GateResolved | None], Awaitable[ev.Gate]],
    ) -> ev.Gate:
        """Await `store` with the gate's answer, or with None to leave it open.

        `key_id` is the id that its key gives. A gate that is asked again has another.
        """

    def paused_at(self, gate: ev.Gate) -> bool:
        """Whether the recorded turn paused before this gate had its answer."""

    async def wait_for_answer(self, gate: ev.Gate) -> None: ...


class Controller:
    def __init__(
        self,
        journals: Journals,
        router: Router,
        session_id: str,
        lease: Lease,
        state: SessionState,
        edition: object,
        on_failure: Callable[[], object],
    ) -> None:
        self.journals = journals
        self.session_id = session_id
        self.state = state
        self.hub = Hub(session_id, journals.limits, head=state.head, tip=state.seq)
        self.encoder = Encoder(journals.registry, journals.limits, session_id)
        self.writer = Writer(journals, session_id, lease, state, self._committed, self._failed)
        self.runs: dict[str, TurnCode] = {}
        self.recall = Recall(journals, session_id, state, edition)
        # Each is told of every commit, before anyone who waits for that commit goes on.
        self.followers: dict[object, Callable[[Sequence[RecordDelivery]], None]] = {
            self.recall: self.recall.committed
        }
        # Gates whose answer the running code has not looked at yet.
        self.unseen_gates: set[str] = set()
        # Rings when a gate opens or closes, and when the session ends.
        self.gates_changed = _tasks.Doorbell()
        self.closing = False
        self.stand_in: StandIn | None = None
        self._router = router
        self._on_failure = on_failure
        self._order = asyncio.Lock()
        lease.on_lost(self._deposed)

    def check_open(self) -> None:
        if self.writer.failure is not None:
            raise self.writer.failure.with_traceback(None)
        if self.closing:
            raise self.closed_error()

    def closed_error(self) -> SessionClosedError:
        return SessionClosedError(
            f"session {self.session_id!r} is closed; open it again with harness.session()",
            session_id=self.session_id,
        )

    def commit(self, items: Iterable[Event | Record]) -> asyncio.Future[int]:
        """Queue one atomic batch. It is stored even if nobody waits for the result."""
        return self.writer.submit([self.encoder.record(item) for item in items])

    async def publish(self, events: Sequence[Event]) -> int:
        """`commit` for an application's events."""
        for event in events:
            if not isinstance(event, Event):
                raise InvalidEventError(
                    f"{type(event).__name__} is no Event; pass each event as its own argument",
                    session_id=self.session_id,
                )
            if type(event) is ev.GateOpened:
                await self._refuse_reopening(self.encoder.copy(event))
        return await self.commit(events)

    async def _refuse_reopening(self, opened: ev.GateOpened) -> None:
        """A gate closes under an id derived from its own, so a second one could never close."""
        closing_id = keys.gate_resolved(opened.gate.id)
        known = await self.journals.backend.find(self.session_id, [closing_id, opened.event_id])
        if known.keys() == {closing_id}:
            raise IdempotencyCollisionError(
                f"gate {opened.gate.id!r} is closed; a new gate needs a new id",
                session_id=self.session_id,
            )

    def emit(self, event: Event) -> None:
        self.check_open()
        if not isinstance(event, EphemeralEvent):
            raise InvalidEventError(
                f"{type(event).__name__} is no EphemeralEvent; pass a durable one to publish()",
                session_id=self.session_id,
            )
        event, body = self.encoder.event(event)
        if event.visibility != "public":
            return
        if isinstance(event, ev.TokenDelta):
            if not event.text:
                return
            event = msgspec.structs.replace(event, offset=self.hub.draft_chars(event))
        self.hub.emit(event, len(body))
        self._router.emitted(self.session_id, event, self.hub.head, len(body))

    async def in_order(self, decide: Callable[[], Awaitable[T]]) -> T:
        """Read the state and commit, with no other decision in between.

        If the caller is cancelled, the decision is still made and stored.
        """
        self.check_open()
        return await _tasks.result_of(_tasks.start(self.ordered(decide)))

    async def ordered(self, decide: Callable[[], Awaitable[T]]) -> T:
        """`in_order` for callers that are owned tasks already."""
        async with self._order:
            try:
                return await decide()
            except asyncio.CancelledError:  # By a shutdown. The next must see what this one queued.
                await self.writer.drain()
                raise

    def stop_runs(self, turn_id: str, error: HarnessError) -> list[Event]:
        """Take a turn and its sub-agents away from their code. Gives their partial steps."""
        runs = (self.runs.pop(turn.id, None) for turn in self.state.family(turn_id))
        return [event for run in runs if run is not None for event in run.stop(error)]

    def _committed(self, records: list[Committed]) -> None:
        deliveries = [RecordDelivery(committed.record, committed.seq) for committed in records]
        for follow in self.followers.values():
            follow(deliveries)
        self.hub.publish(records)
        self._router.committed(self.session_id, records)
        for committed in records:
            record = committed.record
            if type(record) is EventRecord and type(record.event) in _GATE_EVENTS:
                self.gates_changed.ring()

    def _deposed(self) -> None:
        message = f"another writer took session {self.session_id!r} over; open it again to go on"
        self.writer.fail(LeaseLostError(message, session_id=self.session_id))

    def _failed(self, error: HarnessError) -> None:
        log.warning("session %r: the writer has ended: %s", self.session_id, error)
        self.hub.close(error)
        self.gates_changed.ring()
        self._on_failure()


_GATE_EVENTS = (ev.GateOpened, ev.GateResolved)
