"""Telling an integration, such as a tracer, what happens in the turns that a harness runs."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import msgspec

from harness_replay._tasks import log
from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.events.model_calls import call_noted_in
from harness_replay.journal.model_calls import ModelCall, model_call_from
from harness_replay.journal.records import EventRecord, RecordDelivery


class Observer(Protocol):
    """Follows one turn and its sub-agents, from its start or resumption until it pauses or ends.

    Its methods are called in the event loop, so they must not wait. What they raise is logged.
    """

    def stored(self, event: Event) -> None:
        """An event of the turn, public or internal, has become durable. Do not change it."""

    def called_model(self, call: ModelCall) -> None:
        """An attempt to call a model has ended, and that is stored."""

    def running(self, turn_id: str, key: str | None) -> contextlib.AbstractContextManager[object]:
        """It is put around the code of the tool with this key, or with None of the turn."""

    def close(self) -> None:
        """The turn's code has been left. After a lost lease, no ending was stored before this."""


# It is given the public events that the turn and its sub-agents stored before they were resumed.
MakeObserver = Callable[[Sequence[Event]], Observer]


@contextlib.contextmanager
def _logged() -> Iterator[None]:
    try:
        yield
    except Exception:
        log.exception("an observer raised; the turn goes on")


class Observation:
    def __init__(self, makers: Sequence[MakeObserver], turn_id: str, earlier: list[Event]) -> None:
        self._observers: list[Observer] = []
        self._turn_ids = {turn_id, *(event.turn_id for event in earlier)}
        self._previous: Event | None = None
        # As JSON, by the id of the note that records the call.
        self.requests: dict[str, bytes] = {}
        for make in makers:
            with _logged():
                self._observers.append(make(earlier))

    def committed(self, records: Sequence[RecordDelivery]) -> None:
        for record, seq in records:
            if type(record) is EventRecord and self._concerns(record.event):
                call = self._call_in(record.event, seq)
                for observer in self._observers:
                    with _logged():
                        observer.stored(record.event)
                        if call is not None:
                            observer.called_model(call)
                self._previous = record.event

    def running(self, turn_id: str, key: str | None) -> contextlib.ExitStack:
        """Entered already."""
        stack = contextlib.ExitStack()
        for observer in self._observers:
            with _logged():
                stack.enter_context(observer.running(turn_id, key))
        return stack

    def close(self) -> None:
        observers, self._observers = self._observers, []
        for observer in observers:
            with _logged():
                observer.close()

    def _concerns(self, event: Event) -> bool:
        enters = isinstance(event, (ev.TurnStarted, ev.TurnResumed))
        if enters and getattr(event, "parent_turn_id", None) in self._turn_ids:
            self._turn_ids.add(event.turn_id)
        # The start of a sub-agent's loop belongs to no turn, and comes just before its own.
        return event.turn_id in self._turn_ids or isinstance(event, ev.LoopStarted)

    def _call_in(self, event: Event, seq: int) -> ModelCall | None:
        if (note := call_noted_in(event)) is None:
            return None
        body = self.requests.pop(event.event_id, b"null")
        return model_call_from(event, seq, note, self._previous, lambda: msgspec.json.decode(body))
