"""Reading model calls back, and rebuilding their requests from the stored differences."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import msgspec

from harness_replay.errors import ReplayDecodeError, ReplayError, is_transient
from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.events.history import copied
from harness_replay.events.messages import Message
from harness_replay.events.model_calls import ModelCallNote, Usage, call_noted_in
from harness_replay.events.request_diff import (
    Reference,
    encode,
    held_values,
    rebuilt,
    references_in,
)
from harness_replay.journal.backwards import Windows, snapshot_through
from harness_replay.journal.records import EventRecord, RecordDelivery, Unfetched
from harness_replay.journal.store import Journals
from harness_replay.limits import MAX_SEQ

_KEPT_EVENTS = 1024
_KEPT_REQUESTS = 64
# A chain of differences leads backwards, so the records before a missing one are read with it.
_WINDOW_RECORDS = 64
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError)

# Takes a seq and a count. Gives that record, after those of so many before it that are at hand.
ReadThrough = Callable[[int, int], Awaitable[Iterable[RecordDelivery]]]


class Rebuilt(NamedTuple):
    """`value` shares its parts with other requests and with events, so nobody may change it."""

    value: Any
    # The whole request that its chain of differences begins with.
    root: Reference
    links: int
    chain_bytes: int


class RequestReader:
    """Rebuilds one session's requests. What it has not been given or has dropped, it reads."""

    def __init__(self, session_id: str, read: ReadThrough) -> None:
        self._read = read
        self._session_id = session_id
        # Recent events that a request may refer to. The one that was used last comes last.
        self.events: OrderedDict[Reference, Event] = OrderedDict()
        self._requests: OrderedDict[Reference, Rebuilt] = OrderedDict()

    def add(self, event: Event, seq: int) -> None:
        if isinstance(event, (ev.TurnStarted, ev.StepDone, ev.InternalNote)):
            self.events[Reference.to(event, seq)] = event
            if len(self.events) > _KEPT_EVENTS:
                self.events.popitem(last=False)

    async def request(self, note: Reference) -> Rebuilt:
        """The request of the call that this note records."""
        chain: dict[Reference, ModelCallNote] = {}
        at: Reference | None = note
        while at is not None and at not in self._requests:
            call = call_noted_in(await self._event(at, note))
            if call is None or call.request is msgspec.UNSET:
                raise self._unreadable(note, f"seq {at.seq} holds no request")
            if at in chain:
                raise self._unreadable(note, "its differences lead in a circle")
            chain[at] = call
            at = None if call.base is None else Reference(*call.base)
        request = Rebuilt(None, [*chain][-1], -1, 0) if at is None else self._requests[at]
        if at is not None:
            self._requests.move_to_end(at)
        for at, call in reversed(chain.items()):
            request = self._requests[at] = await self._next(request, call, note)
            if len(self._requests) > _KEPT_REQUESTS:
                self._requests.popitem(last=False)
        return request

    async def _next(self, base: Rebuilt, call: ModelCallNote, note: Reference) -> Rebuilt:
        try:
            sources = sorted(set(references_in(call.request)), reverse=True)
            held = {source: held_values(await self._event(source, note)) for source in sources}
            value = rebuilt(call.request, base.value, held)
        except ReplayError:
            raise
        except _MALFORMED as error:
            raise self._unreadable(note, "a difference does not fit its base") from error
        size = 0 if call.base is None else len(encode(call.request))
        return Rebuilt(value, base.root, base.links + 1, base.chain_bytes + size)

    async def _event(self, wanted: Reference, note: Reference) -> Event:
        if wanted not in self.events and wanted.seq > 0:
            for record, seq in await self._read(min(wanted.seq, note.seq), _WINDOW_RECORDS):
                if type(record) is EventRecord:
                    self.add(record.event, seq)
        # A salvage gives the records after a hole other seqs.
        moved = (at for at in self.events if at.check == wanted.check)
        if (found := wanted if wanted in self.events else next(moved, None)) is None:
            raise self._unreadable(note, f"the record that it needs from seq {wanted.seq} is gone")
        self.events.move_to_end(found)
        return self.events[found]

    def _unreadable(self, note: Reference, why: str) -> ReplayDecodeError:
        return ReplayDecodeError(
            f"the request at seq {note.seq} of session {self._session_id!r} cannot be rebuilt: "
            f"{why}, as after a salvage or an edit of an export",
            session_id=self._session_id,
            seq=note.seq,
        )


def stored_requests(journals: Journals, session_id: str) -> RequestReader:
    async def read(last: int, count: int) -> list[RecordDelivery]:
        snapshot = await snapshot_through(journals, session_id, last)
        windows = Windows(lambda a, b: journals.sparse(session_id, a, b, snapshot), last)
        *earlier, wanted = await windows.take(count)
        if isinstance(wanted, Unfetched):
            wanted = await journals.record_at(session_id, last, snapshot)
        return [*(found for found in earlier if isinstance(found, RecordDelivery)), wanted]

    return RequestReader(session_id, read)


@dataclass(frozen=True, kw_only=True)
class ModelCall:
    """One attempt to call a model, from `Harness.model_calls`.

    `seq` is that of the step that holds the reply. An attempt that failed or was cut off has the
    seq of its internal note and no `reply`, and `error` has the exception's class and text.
    `model` is the name that the reply gave, or else the request's "model". `first_token_at` is
    None if nothing was streamed.
    """

    seq: int
    turn_id: str | None
    loop_id: str | None
    key: str
    model: str | None
    reply: Message | None
    usage: Usage | None
    error: str | None
    started_at: datetime
    first_token_at: datetime | None
    ended_at: datetime
    _request: Callable[[], Any] = field(repr=False, compare=False)

    @cached_property
    def request(self) -> Any:
        """What the model was given, as JSON holds it. None if requests were not recorded.

        Raises `ReplayError` if a record that the request refers to is lost or damaged.
        """
        return self._request()


class ModelCallCursor:
    """Yields a `ModelCall` for each attempt, in the order of their ends.

    Cancelling a read loses nothing. It holds no file or connection between reads.
    """

    def __init__(
        self,
        journals: Journals,
        session_id: str,
        first: int,
        last: int = MAX_SEQ,
        *,
        requests: bool = True,
    ) -> None:
        self._wants_requests = requests
        self._records = journals.records(session_id, first, last)
        self._requests = stored_requests(journals, session_id)
        self._previous: Event | None = None
        self._pending: tuple[Event, int, ModelCallNote] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ModelCall:
        while self._pending is None:
            record, seq = await anext(self._records)
            if type(record) is EventRecord:
                self._take(record.event, seq)
        event, seq, call = self._pending
        request = await self._request_of(Reference.to(event, seq), call)
        step, self._previous, self._pending = self._previous, None, None
        return model_call_from(event, seq, call, step, request)

    def _take(self, event: Event, seq: int) -> None:
        self._requests.add(event, seq)
        if (call := call_noted_in(event)) is None:
            self._previous = event
        # A read may begin between a reply and its note, and so after that call.
        elif call.error is not None or isinstance(self._previous, ev.StepDone):
            self._pending = event, seq, call

    async def _request_of(self, note: Reference, call: ModelCallNote) -> Callable[[], Any]:
        if call.request is msgspec.UNSET or not self._wants_requests:
            return lambda: None
        try:
            value = (await self._requests.request(note)).value
        except ReplayError as error:
            if is_transient(error):
                raise
            return partial(_raise, error)
        return lambda: msgspec.json.decode(encode(value))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Safe to repeat. The cursor is closed even if this is cancelled."""
        self._pending = None
        await self._records.aclose()


def model_call_from(
    event: Event, seq: int, call: ModelCallNote, step: Event | None, request: Callable[[], Any]
) -> ModelCall:
    """`event` holds the note, and `step` is the event before it."""
    reply = _reply_in(step) if call.error is None else None
    return ModelCall(
        seq=seq if reply is None else seq - 1,
        turn_id=event.turn_id,
        loop_id=event.loop_id,
        key=call.key,
        model=call.model,
        reply=reply,
        usage=call.usage,
        error=call.error,
        started_at=call.started_at,
        first_token_at=call.first_token_at,
        ended_at=event.created_at,
        _request=request,
    )


def _raise(error: ReplayError) -> None:
    raise error.with_traceback(None)


def _reply_in(step: Event | None) -> Message:
    messages = step.messages if isinstance(step, ev.StepDone) else []
    return copied(messages[0]) if messages else Message("assistant", [])


async def read_model_call(journals: Journals, session_id: str, seq: int) -> ModelCall | None:
    async with ModelCallCursor(journals, session_id, seq, min(seq + 1, MAX_SEQ)) as calls:
        call = await anext(calls, None)
    return call if call is not None and call.seq == seq else None
