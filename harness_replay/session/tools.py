"""A tool call as keyed work: its start is stored before the call, and its outcome after."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import msgspec

from harness_replay._ids import new_id
from harness_replay.errors import (
    HarnessError,
    IdempotencyCollisionError,
    InvalidEventError,
    OutcomeUnknownError,
    ReplayDecodeError,
    ResultNotStoredError,
    ToolFailedError,
    TurnStateError,
)
from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.journal.encoding import fingerprint, to_json
from harness_replay.journal.values import from_builtin
from harness_replay.session import keys
from harness_replay.session.controller import Controller
from harness_replay.session.current import tool_var, turn_var
from harness_replay.session.keyed import Finished, KeyedWork, Policy
from harness_replay.session.raised import Raised, describe, details_of
from harness_replay.session.run import TurnRun

# These topics, and the fields of their notes, are part of the stored format.
ARGUMENTS_TOPIC = "tool.arguments"
OUTCOME_TOPIC = "tool.outcome"

FindNote = Callable[[str], Awaitable[ev.InternalNote | None]]


def is_repeatable(event: Event) -> bool:
    """Whether this is the note of the arguments of a tool that may be called again."""
    if type(event) is not ev.InternalNote or event.topic != ARGUMENTS_TOPIC:
        return False
    return isinstance(event.data, dict) and "repeatable" in event.data


class ToolOutcome(msgspec.Struct):
    """With `unstored`, the tool finished, and `error` says why its result is not here."""

    result: Any = None
    error: str | None = None
    unstored: bool = False


class ToolNotes:
    """The notes of one key. Its first outcome stands, unless it is a failure to give a result."""

    def __init__(self, session_id: str, keys_of: str, key: str, find: FindNote) -> None:
        self._session_id = session_id
        self._key = key
        self._find = find
        self.arguments_id = keys.tool_arguments(keys_of, key)
        self._keys_of = keys_of
        # The id that the key's next lasting outcome gets.
        self.outcome_id = keys.tool_outcome(keys_of, key)

    async def arguments(self) -> ev.InternalNote | None:
        return await self._note(self.arguments_id, {"arguments", "tool_call_id"})

    async def outcome(self) -> ToolOutcome | None:
        outcome = await self._outcome_under(keys.tool_outcome(self._keys_of, self._key))
        if outcome is not None and outcome.error is not None:
            self.outcome_id = keys.later_tool_outcome(self._keys_of, self._key)
            return await self._outcome_under(self.outcome_id) or outcome
        return outcome

    def ending(
        self, started: ev.ToolStarted, outcome: ToolOutcome, *, lasts: bool, **details: object
    ) -> list[Event]:
        data = {"key": self._key, "result": outcome.result, "error": outcome.error}
        data |= {name: value for name, value in details.items() if value not in (None, [])}
        note = ev.InternalNote(
            event_id=self.outcome_id if lasts else new_id(),
            loop_id=started.loop_id,
            turn_id=started.turn_id,
            topic=OUTCOME_TOPIC,
            data=data | {"unstored": True} if outcome.unstored else data,
        )
        failed = outcome.error is not None and not outcome.unstored
        return [note, _finished(started, "failed" if failed else "done")]

    async def _outcome_under(self, event_id: str) -> ToolOutcome | None:
        if (note := await self._note(event_id, {"result", "error"})) is None:
            return None
        return ToolOutcome(note.data["result"], note.data["error"], "unstored" in note.data)

    async def _note(self, event_id: str, fields: set[str]) -> ev.InternalNote | None:
        note = await self._find(event_id)
        if note is not None and not (isinstance(note.data, dict) and note.data.keys() >= fields):
            raise ReplayDecodeError(
                f"the stored call with key {self._key!r} lacks some of {sorted(fields)}, as after "
                "an edit of an export; it is not called again, so abandon the turn",
                session_id=self._session_id,
            )
        return note


class ToolWork(KeyedWork[Any]):
    def __init__(
        self,
        run: TurnRun,
        key: str,
        policy: Policy,
        *,
        name: str,
        arguments: object,
        tool_call_id: str | None,
        result_type: Any = Any,
    ) -> None:
        control, (loop_id, turn_id, keys_of) = run.control, run.place
        self._notes = ToolNotes(
            control.session_id, keys_of, key, lambda id_: run.records.find(id_, ev.InternalNote)
        )
        super().__init__(run, key, self._notes.arguments_id, policy)
        self.arguments = control.encoder.plain(arguments)
        self.started = ev.ToolStarted(
            loop_id=loop_id, turn_id=turn_id, key=key, name=name, tool_call_id=tool_call_id
        )
        self._result_type = result_type
        self._is_new = True
        # The ids of the keyed work, the gates and the sub-agents that the tool's own code began.
        self.inner: dict[str, None] = {}
        self.checks_arguments = True
        # The exception's class and text, once `begin` has found that an earlier attempt raised.
        self.earlier_error: str | None = None
        # What a framework gave the model in place of the result of the attempt that raised.
        self.told: Any = None
        # What people should read as the result, if that is stored in a framework's own form.
        self.shown: str | None = None
        # Set if the call stops only so that its turn can pause.
        self.is_put_off = False
        # Set if the tool only runs an agent whose own calls are keyed work.
        self.delegates = False
        self._earlier_subagents = len(run.subagents)

    @property
    def answer(self) -> ev.GateResolved | None:
        """How the gate of this call closed, once the call has started."""
        machine = self.run.records.machine
        node = machine.node(self.run.place.turn_id)
        call = machine.call_with_key(node, self.key) if node else None
        return call.call.answer if call else None

    @contextlib.contextmanager
    def body(self) -> Iterator[None]:
        """Around the tool's own code, so that `current_turn` and `current_answer` work there."""
        turn, tool = turn_var.set(self.run.turn), tool_var.set(self)
        try:
            with self.run.observed(self.key):
                yield
        finally:
            tool_var.reset(tool)
            turn_var.reset(turn)

    async def _call(self, call: Callable[[], Any]) -> Any:
        with self.body():
            return await super()._call(call)

    def _must_wait(self) -> bool:
        """A sub-agent that it ran has paused, and only another call of the tool gets back there."""
        if self.policy != "repeatable":
            return False
        open_turns = self.run.control.state.turns
        return any(
            tool in (self, None) and turn_id in open_turns and open_turns[turn_id].paused
            for turn_id, tool in self.run.subagents[self._earlier_subagents :]
        )

    async def _earlier(self) -> Finished[Any] | HarnessError | None:
        if (known := await self._notes.arguments()) is None:
            return None
        self._is_new = False
        arguments = known.data["arguments"]
        if self.checks_arguments and fingerprint(arguments) != fingerprint(self.arguments):
            raise IdempotencyCollisionError(
                f"the key {self.key!r} was used with other arguments; give this call a new key",
                session_id=self.run.control.session_id,
            )
        if (outcome := await self._notes.outcome()) is None:
            return self.unknown_error()
        if outcome.unstored:
            return self._not_stored(outcome)
        if outcome.error is not None:
            self.told = outcome.result
            return self.failed_error(outcome.error)
        return Finished(self._decoded(to_json(outcome.result)))

    async def _store_start(self) -> None:
        started = self.started
        note = ev.InternalNote(
            event_id=self._notes.arguments_id,
            loop_id=started.loop_id,
            turn_id=started.turn_id,
            topic=ARGUMENTS_TOPIC,
            data={
                "key": self.key,
                "tool_call_id": started.tool_call_id,
                "arguments": self.arguments,
                **({"repeatable": True} if self.policy == "repeatable" else {}),
            },
        )

        async def decide() -> None:
            self.run.check_not_stopped()
            await self.run.control.commit([note, started] if self._is_new else [started])

        await self.run.control.in_order(decide)

    async def _store_result(self, result: Any) -> Any:
        try:
            body = self.run.control.encoder.result(result)
            await self._store(ToolOutcome(msgspec.Raw(body)))
        except InvalidEventError as refusal:
            raise await self.store_without_result(describe(refusal)) from refusal
        return self._decoded(body)

    async def store_without_result(self, why: str) -> ResultNotStoredError:
        await self._store(outcome := ToolOutcome(error=why, unstored=True))
        return self._not_stored(outcome)

    async def _store_failure(self, error: Exception) -> None:
        await self._store(ToolOutcome(self.told, describe(error)), details_of(error))

    async def _store(self, outcome: ToolOutcome, raised: Raised | None = None) -> None:
        control = self.run.control
        lasts = outcome.error is None or self.policy == "at most once"
        shown = self.shown if outcome.error is None else None
        events = self._notes.ending(
            self.started, outcome, lasts=lasts, raised=raised, inner=list(self.inner), shown=shown
        )
        await control.in_order(lambda: control.commit(events))

    async def _store_abandonment(self) -> None:
        control, turn_id = self.run.control, self.run.place.turn_id
        turn = control.state.turns.get(turn_id)
        # If this run has been stopped, a later one may have started the key again.
        is_ours = control.runs.get(turn_id) is self.run
        if is_ours and turn is not None and self.key in turn.running_tools:
            put_off = self.is_put_off or (self.policy == "repeatable" and self.run.root.pausing)
            await control.commit([_finished(self.started, "unknown", put_off=put_off)])

    def failed_error(self, description: str) -> ToolFailedError:
        self.earlier_error = description
        return ToolFailedError(
            f"the tool with key {self.key!r} failed when it was called: {description}",
            session_id=self.run.control.session_id,
        )

    def unknown_error(self) -> OutcomeUnknownError:
        return OutcomeUnknownError(
            f"the tool with key {self.key!r} started and its outcome is unknown, so it is not "
            "called again; find out what happened and record it with session.settle()",
            session_id=self.run.control.session_id,
        )

    def _not_stored(self, outcome: ToolOutcome) -> ResultNotStoredError:
        return ResultNotStoredError(
            f"the tool with key {self.key!r} ran to its end, but its result could not be stored "
            f"({outcome.error}); record one that can be with session.settle()",
            session_id=self.run.control.session_id,
        )

    def _decoded(self, body: bytes) -> Any:
        try:
            return msgspec.json.decode(body, type=self._result_type, dec_hook=from_builtin)
        except msgspec.ValidationError as error:
            raise TypeError(
                f"the result for key {self.key!r} is stored, but does not fit type=: {error}"
            ) from error


async def settle(control: Controller, keys_of: str, key: str, outcome: ToolOutcome) -> None:
    """A decision."""
    session_id = control.session_id
    notes = ToolNotes(
        session_id,
        keys_of,
        key,
        lambda id_: control.journals.find_event(session_id, id_, ev.InternalNote),
    )
    known = await notes.arguments()
    turns = (turn for turn in control.state.turns.values() if turn.keys_of == keys_of)
    if known is None or any(key in turn.running_tools for turn in turns):
        problem = "never started" if known is None else "is still running"
        raise TurnStateError(
            f"the tool with key {key!r} {problem}; only an unknown outcome is settled",
            session_id=session_id,
        )
    stored = await notes.outcome()
    if stored is None or stored.unstored:
        started = ev.ToolStarted(
            loop_id=known.loop_id,
            turn_id=known.turn_id,
            key=key,
            name="",
            tool_call_id=known.data["tool_call_id"],
        )
        await control.commit(notes.ending(started, outcome, lasts=True))
    elif stored != outcome:
        raise IdempotencyCollisionError(
            f"the tool with key {key!r} has another outcome already, which stands",
            session_id=session_id,
        )


def _finished(
    started: ev.ToolStarted, outcome: ev.ToolEnding, *, put_off: bool = False
) -> ev.ToolFinished:
    return ev.ToolFinished(
        loop_id=started.loop_id,
        turn_id=started.turn_id,
        key=started.key,
        tool_call_id=started.tool_call_id,
        outcome=outcome,
        put_off=put_off,
    )
