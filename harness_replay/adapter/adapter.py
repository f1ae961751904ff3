"""What a user interface holds."""

import asyncio
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

from harness_replay import _tasks
from harness_replay._ids import Id
from harness_replay.adapter.repair import Repair
from harness_replay.adapter.stream import EventStream, Fold, ReplayOpener, end_stream, replay_gap
from harness_replay.errors import SessionClosedError
from harness_replay.events.base import Delivery
from harness_replay.events.transcript import Transcript
from harness_replay.events.types import Gate, GateResolved
from harness_replay.live.hub import (
    ITEMS_PER_CHECKPOINT,
    EventFilter,
    Subscription,
    origin_of,
    unsubscribe,
)
from harness_replay.session.session import Session


class _Streams:
    """An adapter's streams, each with the subscription that was opened for it in advance."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.open: dict[EventStream, Subscription | None] = {}

    async def subscribe(self, stream: EventStream) -> Subscription:
        ready, self.open[stream] = self.open[stream], None
        return ready or self._session.subscribe()

    def release(self, stream: EventStream) -> None:
        if unused := self.open.pop(stream):
            unsubscribe(unused)


class Adapter:
    """A session's backlog, transcript, pending gates and live streams. It owns no storage.

    Make one with `new`, `new_with_replay` or `restore`.
    """

    def __init__(self, session: Session, opener: ReplayOpener | None) -> None:
        self.session = session
        self._fold = Fold()
        self.transcript: Transcript = self._fold.transcript
        self._opener = opener
        self._backlog: list[Delivery] = []
        self._host = _tasks.Host()
        self._streams = _Streams(session)
        self._closing: asyncio.Task[None] | None = None
        # Opened now, so that the first stream misses nothing however late it comes.
        self._first: Subscription | None = session.subscribe()
        self._start = origin_of(self._first).head

    @classmethod
    def new(cls, session: Session) -> Self:
        """Start at the tip, with no history and no way to repair a gap."""
        adapter = cls(session, None)
        adapter.transcript.last_seq = adapter._start
        adapter.transcript.open_gates.update({gate.id: gate for gate in session.open_gates})
        return adapter

    @classmethod
    async def new_with_replay(cls, session: Session, opener: ReplayOpener) -> Self:
        """For a new session whose set-up events are committed already. Works as `restore` does."""
        return await cls.restore(session, opener)

    @classmethod
    async def restore(cls, session: Session, opener: ReplayOpener) -> Self:
        """Read the backlog. A replay error closes the session; a cancellation leaves it open."""
        adapter = cls(session, opener)
        repair = Repair(session.id, 0)
        repair.subscribed(adapter._start, adapter._start)
        try:
            await replay_gap(opener, session.id, repair, adapter._extend_backlog)
        except Exception:
            await adapter.aclose()
            raise
        except BaseException:
            adapter._drop_first()
            raise
        return adapter

    @property
    def backlog(self) -> Sequence[Delivery]:
        """The public events that were durable when the adapter was made."""
        return self._backlog

    @property
    def last_seq(self) -> int:
        """The highest seq that was in the backlog or has been taken from a stream."""
        return self.transcript.last_seq

    @property
    def pending_gates(self) -> Mapping[str, Gate]:
        """The gates that are open as of `last_seq`, by id."""
        return MappingProxyType(self.transcript.open_gates)

    def subscribe(self, filter: EventFilter | None = None) -> EventStream:
        """What follows the backlog. With no opener, a later stream starts at `last_seq`."""
        if self._closing is not None:
            raise SessionClosedError(
                "this adapter is closed; open the session and restore a new one",
                session_id=self.session.id,
            )
        position = self.last_seq if self._opener is None else self._start
        stream = EventStream(
            self.session.id, self._streams, self._host, self._opener, position, filter, self._fold
        )
        self._streams.open[stream] = self._first or self.session.subscribe()
        self._first = None
        return stream

    async def answer(
        self,
        gate_id: Id,
        action: str,
        *,
        text: str | None = None,
        by: str | None = None,
        answer_id: Id | None = None,
        arguments: Mapping[str, Any] | None = None,
        always: bool = False,
    ) -> GateResolved:
        """`Session.answer`. If cancelled, it may have counted."""
        return await self.session.answer(
            gate_id,
            action,
            text=text,
            by=by,
            answer_id=answer_id,
            arguments=arguments,
            always=always,
        )

    async def aclose(self) -> None:
        """Close the streams and the session, once. If cancelled, closing goes on."""
        if self._closing is None:
            self._drop_first()
            for stream in list(self._streams.open):
                end_stream(stream, None)
            self._closing = _tasks.start(self._close())
        await _tasks.cleanup(self._closing)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _close(self) -> None:
        await self.session.aclose()
        await self._host.join()

    def _drop_first(self) -> None:
        if self._first is not None:
            unsubscribe(self._first)
            self._first = None

    async def _extend_backlog(self, part: list[Delivery]) -> None:
        for delivery in part:
            self._backlog.append(delivery)
            self.transcript.apply(delivery)
            if len(self._backlog) % ITEMS_PER_CHECKPOINT == 0:
                await asyncio.sleep(0)
