"""The session or the turn that an integration was given, and holding a turn across hooks."""

import asyncio
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Any, Self, TypeVar
from weakref import WeakKeyDictionary

from harness_replay._ids import checked_id, checked_limit
from harness_replay.errors import HarnessError, NothingToResumeError, TurnStateError
from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.journal.backwards import newest_first
from harness_replay.journal.records import EventRecord
from harness_replay.seam.folds import F, kept_fold
from harness_replay.seam.history import History, HistoryEntry, read_history
from harness_replay.seam.notes import Note, NoteReader
from harness_replay.session import inbox, keys
from harness_replay.session.answering import Answer
from harness_replay.session.session import Session, controller_of
from harness_replay.session.turn import Turn, run_of

T = TypeVar("T")

_reader_of = functools.lru_cache(maxsize=64)(NoteReader)
_first_prompts: WeakKeyDictionary[Turn, object] = WeakKeyDictionary()


def start_id(turn_id: str) -> str:
    """The id of the event that starts a turn and shows its prompt, for a note's `shown_by`."""
    return keys.turn_started(turn_id)


def check_one_run(turn: Turn, prompt: object) -> None:
    """Raise `TurnStateError` if an earlier run in this turn had another prompt.

    A turn holds one run. It may be tried again or resumed, with its prompt or with None.
    """
    first = _first_prompts.setdefault(turn, prompt)
    if prompt is not None and prompt != first:
        raise TurnStateError(
            "a turn holds one run, which is what a resumed turn goes on with; "
            "give this prompt to a new turn, or to turn.subagent()",
            session_id=turn.session_id,
        )


class Conversation:
    """One loop of an open session: a turn's own, or else `loop_id`, by default the main one.

    Raises `TypeError` unless `place` is a `Session` or a `Turn`. Reading changes nothing, so it
    can be cancelled. Damage, and a note that cannot be decoded, raise a `ReplayError`.
    """

    def __init__(self, place: Session | Turn, *, loop_id: str = ev.MAIN_LOOP) -> None:
        if isinstance(place, Turn):
            run_of(place).check_running()
            self._control, self._loop_id = run_of(place).control, place.loop_id
        elif isinstance(place, Session):
            self._control, self._loop_id = controller_of(place), checked_id(loop_id, "a loop id")
        else:
            raise TypeError(
                f"an open session or turn is needed, not {type(place).__name__}; "
                "get one with `async with harness.session(id) as session`"
            )

    @property
    def session_id(self) -> str:
        """The id of the session."""
        return self._control.session_id

    @property
    def loop_id(self) -> str | None:
        """The id of the loop."""
        return self._loop_id

    @property
    def paused_turn_id(self) -> str | None:
        """The loop's paused turn, if it has one."""
        turns = self._control.state.roots()
        return next((t.id for t in turns if t.paused and t.loop_id == self._loop_id), None)

    @property
    def open_gates(self) -> list[ev.Gate]:
        """The loop's open gates."""
        gates = self._control.state.gates.values()
        return [gate for gate in gates if gate.loop_id == self._loop_id]

    def turn_to_resume(self) -> str:
        """`paused_turn_id`, for `Session.resume`. Raises `NothingToResumeError` if it is None."""
        if (turn_id := self.paused_turn_id) is None:
            raise NothingToResumeError(
                f"session {self.session_id!r} has no paused turn; give a prompt to start a new one",
                session_id=self.session_id,
            )
        return turn_id

    async def history(self, *notes: type[Note], limit: int | None = None) -> History:
        """The model's history, with the notes of these classes in it.

        It is read back from the end, as far as the last snapshot or compaction. With a `limit`,
        reading stops at the start of a turn once it has passed that many public messages.
        """
        self._control.check_open()
        limit = None if limit is None else checked_limit(limit)
        return await read_history(self._control, self._loop_id, _reader_of(notes), limit)

    async def backwards(
        self, *notes: type[Note], events: tuple[type[Event], ...] = ()
    ) -> AsyncGenerator[HistoryEntry, None]:
        """The loop's notes of these classes and its public `events`, newest first, as stored.

        No rule of a history applies. Reading goes no further back than you do, so close the
        generator with `contextlib.aclosing`. Retractions count as part of every loop.
        """
        control, reader = self._control, _reader_of(notes)
        control.check_open()
        tags = {cls.__struct_config__.tag for cls in events}

        def needs(event_type: str, loop_id: str | None, topic: str | None) -> bool:
            if loop_id != self._loop_id and event_type != "MessagesRetracted":
                return False
            return event_type in tags if topic is None else topic.startswith(reader.prefixes)

        found = newest_first(control.journals, self.session_id, control.state.seq, needs)
        async with aclosing(found):
            async for event, seq in found:
                yield HistoryEntry(event, seq or 0, reader.decode(event, seq))

    def fold(self, new: Callable[[str], F], *notes: type[Note]) -> AbstractAsyncContextManager[F]:
        """A block that has an object which has read all of the loop's notes of these classes.

        `new(session_id)` makes the object. Its `read(entries)` takes the next notes, oldest first,
        and returns False if it needs to be made anew. No rule of a history applies. If the block
        ends with no error, the harness keeps the object within `Limits.history_bytes`, and a later
        block reads only the newer notes, unless the journal was redacted or replaced. Telling
        that takes the random ids which `Note.event` gives by default.
        """
        self._control.check_open()
        return kept_fold(self._control.journals, self.session_id, self._loop_id, new, notes)

    async def find(self, event_id: str, *notes: type[Note]) -> HistoryEntry | None:
        """The session's event with this id, however old. It is decoded if it is one of `notes`."""
        found = await self._control.journals.find(self.session_id, event_id)
        if found is None or not isinstance(found.record, EventRecord):
            return None
        event = found.record.event
        return HistoryEntry(event, found.seq, _reader_of(notes).decode(event, found.seq))

    async def publish(self, event: Event, *more: Event) -> int:
        """`Session.publish`. The events keep their own loop and turn ids, even inside a turn."""
        self._control.check_open()
        return await self._control.publish((event, *more))

    async def in_order(self, decide: Callable[[], Awaitable[T]]) -> T:
        """Await `decide()`, which may read and `publish`, with no turn, reply or answer between.

        It must call nothing else of the session. If this is cancelled, `decide` still runs.
        """
        return await self._control.in_order(decide)

    async def answer(
        self,
        turn_id: str,
        key: str,
        action: str,
        *,
        text: str | None = None,
        by: str | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> ev.GateResolved:
        """`Session.answer` for the gate that has this key in an open turn."""
        state, key = self._control.state, keys.checked_key(key)
        turn = state.turns.get(turn_id)
        open_ids = (g.id for g in state.gates.values() if (g.turn_id, g.key) == (turn_id, key))
        gate_id = next(open_ids, keys.gate(turn.keys_of if turn else turn_id, key))
        given = Answer.checked(gate_id, action, text, by, None, arguments)
        return await inbox.apply_answer(self._control, given)


class HeldTurn:
    """A turn that is entered in one hook and left in another. Get it from `HeldTurn.enter`.

    `stopped` is None until an interrupt, a pause or a closing session takes the turn away from its
    run. Then it is the error that the run should end with.
    """

    def __init__(self, turn: Turn, on_stop: Callable[[], object] | None) -> None:
        self.turn = turn
        self.stopped: HarnessError | None = None
        self._on_stop = on_stop

    @classmethod
    async def enter(cls, turn: Turn, on_stop: Callable[[], object] | None = None) -> Self:
        """Enter a turn as `async with` would. `on_stop` should cancel the framework's run.

        If this is cancelled, a turn that was started is ended as cancelled.
        """
        held = cls(turn, on_stop)
        await run_of(turn).enter(held._stop)
        return held

    async def leave(self, error: BaseException | None = None) -> None:
        """End or pause the turn as leaving its block with `error` would, even if cancelled.

        With no `error`, raises what kept the turn from ending well, if anything did.
        """
        # Whatever a stopped run raises is no failure of the turn.
        cause = asyncio.CancelledError() if error and self.stopped else error
        refusal = await run_of(self.turn).leave(cause)
        if refusal is not None and error is None:
            raise refusal.with_traceback(None)

    def _stop(self, error: HarnessError) -> None:
        self.stopped = error
        if self._on_stop is not None:
            self._on_stop()
