"""Calling a tool at most once: its start is stored before the call, and its outcome after."""

from typing import Any, NamedTuple

import msgspec

from harness_replay.errors import (
    IdempotencyCollisionError,
    OutcomeUnknownError,
    ReplayDecodeError,
    ToolFailedError,
    TurnStateError,
)
from harness_replay.events import types as ev
from harness_replay.journal.encoding import fingerprint
from harness_replay.session import keys
from harness_replay.session.controller import Controller

ARGUMENTS_TOPIC = "tool.arguments"
OUTCOME_TOPIC = "tool.outcome"
_ARGUMENT_FIELDS = {"arguments", "tool_call_id"}


class Outcome(NamedTuple):
    result: Any = None
    error: str | None = None


class ToolRun:
    """One key of one turn. Its methods are decisions."""

    def __init__(self, control: Controller, keys_of: str, key: str) -> None:
        self._control = control
        self._key = key
        self._arguments_id = keys.tool_arguments(keys_of, key)
        self._outcome_id = keys.tool_outcome(keys_of, key)

    async def _note(self, event_id: str) -> ev.InternalNote | None:
        control = self._control
        note = await control.journals.find_event(control.session_id, event_id, ev.InternalNote)
        fields = _ARGUMENT_FIELDS if event_id == self._arguments_id else set(Outcome._fields)
        if note is not None and not (isinstance(note.data, dict) and note.data.keys() >= fields):
            raise ReplayDecodeError(
                f"the stored call with key {self._key!r} lacks some of {sorted(fields)}, as after "
                "an edit of an export; it is not called again, so abandon the turn",
                session_id=control.session_id,
            )
        return note

    async def claim(self, started: ev.ToolStarted, arguments: Any) -> Outcome | None:
        """None if the tool is ours to call. Otherwise the outcome of the call that was made."""
        session_id = self._control.session_id
        known = await self._note(self._arguments_id)
        if known is None:
            data = {"key": self._key, "tool_call_id": started.tool_call_id, "arguments": arguments}
            note = ev.InternalNote(
                event_id=self._arguments_id,
                loop_id=started.loop_id,
                turn_id=started.turn_id,
                topic=ARGUMENTS_TOPIC,
                data=data,
            )
            await self._control.commit([note, started])
            return None
        if fingerprint(known.data["arguments"]) != fingerprint(arguments):
            raise IdempotencyCollisionError(
                f"the key {self._key!r} was used with other arguments; give this call a new key",
                session_id=session_id,
            )
        if outcome := await self._note(self._outcome_id):
            return Outcome(outcome.data["result"], outcome.data["error"])
        raise OutcomeUnknownError(
            f"the tool with key {self._key!r} started and its outcome is unknown, so it is not "
            "called again; find out what happened and record it with session.settle()",
            session_id=session_id,
        )

    async def record(self, started: ev.ToolStarted, outcome: Outcome) -> None:
        note = ev.InternalNote(
            event_id=self._outcome_id,
            loop_id=started.loop_id,
            turn_id=started.turn_id,
            topic=OUTCOME_TOPIC,
            data={"key": self._key, **outcome._asdict()},
        )
        status: ev.ToolEnding = "done" if outcome.error is None else "failed"
        await self._control.commit([note, _finished(started, status)])

    async def give_up(self, started: ev.ToolStarted) -> None:
        """The call was cut off, so nobody will learn its outcome from it."""
        turn = self._control.state.turns.get(started.turn_id or "")
        if turn is not None and self._key in turn.running_tools:
            await self._control.commit([_finished(started, "unknown")])

    async def settle(self, outcome: Outcome) -> None:
        control = self._control
        known = await self._note(self._arguments_id)
        turn = control.state.turns.get(known.turn_id or "") if known else None
        if known is None or (turn is not None and self._key in turn.running_tools):
            problem = "never started" if known is None else "is still running"
            raise TurnStateError(
                f"the tool with key {self._key!r} {problem}; only an unknown outcome is settled",
                session_id=control.session_id,
            )
        if stored := await self._note(self._outcome_id):
            if Outcome(stored.data["result"], stored.data["error"]) != outcome:
                raise IdempotencyCollisionError(
                    f"the tool with key {self._key!r} has another outcome already, which stands",
                    session_id=control.session_id,
                )
            return
        started = ev.ToolStarted(
            loop_id=known.loop_id,
            turn_id=known.turn_id,
            key=self._key,
            name="",
            tool_call_id=known.data["tool_call_id"],
        )
        await self.record(started, outcome)

    def unwrap(self, outcome: Outcome, result_type: Any) -> Any:
        if outcome.error is not None:
            raise ToolFailedError(
                f"the tool with key {self._key!r} failed when it was called: {outcome.error}",
                session_id=self._control.session_id,
            )
        try:
            return msgspec.json.decode(msgspec.json.encode(outcome.result), type=result_type)
        except msgspec.ValidationError as error:
            raise TypeError(
                f"the result for key {self._key!r} is stored, but does not fit type=: {error}"
            ) from error


def _finished(started: ev.ToolStarted, outcome: ev.ToolEnding) -> ev.ToolFinished:
    return ev.ToolFinished(
        loop_id=started.loop_id,
        turn_id=started.turn_id,
        key=started.key,
        tool_call_id=started.tool_call_id,
        outcome=outcome,
    )
