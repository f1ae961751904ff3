"""Opening, answering and expiring gates."""

import asyncio
import contextlib
from collections.abc import Iterable
from datetime import datetime, timedelta

import msgspec

from harness_replay._ids import Id, checked_id, id_text, new_id
from harness_replay.errors import (
    GateNotOpenError,
    HarnessError,
    IdempotencyCollisionError,
    InvalidAnswerError,
)
from harness_replay.events import types as ev
from harness_replay.events.base import now
from harness_replay.journal.encoding import fingerprint, mend_text
from harness_replay.journal.records import CommandRecord, EventRecord, GatePreparedRecord
from harness_replay.journal.store import Journals
from harness_replay.session import endings, keys
from harness_replay.session.controller import Controller

# Timers run on the monotonic clock and deadlines on the wall clock, which may jump.
_LONGEST_WAIT_SECONDS = 30.0
_LONGEST_DEADLINE = timedelta(days=365_000)


class Answer(msgspec.Struct, frozen=True, tag="answer"):
    id: str
    gate_id: str
    action: str
    text: str | None
    by: str | None

    @classmethod
    def checked(
        cls, gate_id: Id, action: str, text: str | None, by: str | None, answer_id: Id | None
    ) -> "Answer":
        if not isinstance(action, str):
            raise TypeError(f"an action must be text, not {type(action).__name__}")
        return cls(
            new_id() if answer_id is None else checked_id(answer_id, "an answer id"),
            mend_text(id_text(gate_id, "a gate id")),
            mend_text(action),
            optional_text(text, "text"),
            optional_text(by, "by"),
        )

    def event_for(self, gate: ev.Gate) -> ev.GateResolved:
        if self.action not in gate.actions:
            offered = ", ".join(map(repr, gate.actions))
            raise InvalidAnswerError(
                f"gate {gate.id!r} does not offer {self.action!r}; choose one of {offered}",
                session_id=gate.session_id,
            )
        if self.action == ev.FREE_ANSWER and self.text is None:
            raise InvalidAnswerError(
                f"gate {gate.id!r} is a free question; give the answer as text",
                session_id=gate.session_id,
            )
        return ev.GateResolved(
            event_id=keys.gate_resolved(gate.id),
            loop_id=gate.loop_id,
            turn_id=gate.turn_id,
            gate_id=gate.id,
            action=self.action,
            text=self.text,
            by=self.by,
            answer_id=self.id,
        )


def optional_text(value: str | None, name: str) -> str | None:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"{name} must be text or None, not {type(value).__name__}")
    return None if value is None else mend_text(value)


def prepare(
    control: Controller,
    place: tuple[str | None, str | None, str],
    key: str,
    title: str,
    body: str,
    actions: Iterable[str],
    private: object,
    tool_call_id: str | None,
    deadline: datetime | timedelta | None,
) -> GatePreparedRecord:
    """`place` is the loop, the turn and the owner of the key. Nothing is stored yet."""
    if isinstance(actions, str) or not (actions := tuple(actions)):
        raise ValueError("actions must list at least one; ['answer'] makes a free question")
    if isinstance(deadline, timedelta):
        if abs(deadline) > _LONGEST_DEADLINE:
            raise ValueError("a deadline must be within 1,000 years; leave it out for none")
        deadline = now() + deadline
    elif deadline is not None and not isinstance(deadline, datetime):
        raise TypeError("a deadline must be a datetime or a timedelta")
    elif deadline is not None and deadline.utcoffset() is None:
        raise ValueError("a deadline needs a time zone, as datetime.now(UTC) has")
    loop_id, turn_id, keys_of = place
    key = keys.checked_key(key)
    gate = ev.Gate(
        id=keys.gate(keys_of, key),
        key=key,
        session_id=control.session_id,
        loop_id=loop_id,
        turn_id=turn_id,
        title=title,
        body=body,
        actions=actions,
        tool_call_id=tool_call_id,
        deadline=deadline,
    )
    record = GatePreparedRecord(keys.gate_prepared(gate.id), gate, control.encoder.plain(private))
    return control.encoder.copy(record)


def _question(record: GatePreparedRecord) -> bytes:
    # Not the deadline or the call's id: a retry computes the one anew and its model the other.
    return fingerprint((record.gate.title, record.gate.body, record.gate.actions, record.private))


async def find_prepared(control: Controller, gate_id: str) -> GatePreparedRecord | None:
    found = await control.journals.find(control.session_id, keys.gate_prepared(gate_id))
    return found.record if found and isinstance(found.record, GatePreparedRecord) else None


async def open_gate(
    control: Controller, record: GatePreparedRecord, known: GatePreparedRecord | None
) -> GatePreparedRecord:
    """A decision. `known` is the gate that has the key already, which then stands."""
    gate = record.gate
    if known is not None:
        if _question(known) != _question(record):
            raise IdempotencyCollisionError(
                f"the key {gate.key!r} belongs to another question; ask this one under a new key",
                session_id=control.session_id,
            )
        return known
    opened = ev.GateOpened(loop_id=gate.loop_id, turn_id=gate.turn_id, gate=gate)
    await control.commit([record, opened])
    return record


async def answer(control: Controller, given: Answer) -> ev.GateResolved:
    """A decision."""
    await expire(control)
    gate = control.state.gates.get(given.gate_id)
    if gate is None:
        return await judge_late(control.journals, control.session_id, given)
    resolved = control.encoder.copy(given.event_for(gate))
    intent = {"gate_id": gate.id, "action": given.action, "by": given.by, "answer_id": given.id}
    await control.commit([CommandRecord(new_id(), "Answer", intent), resolved])
    return resolved


async def judge_late(journals: Journals, session_id: str, given: Answer) -> ev.GateResolved:
    """For a gate that is not open: the stored answer if it is this one, or else who won."""
    found = await journals.find(session_id, keys.gate_resolved(given.gate_id))
    winner = found.record.event if found and isinstance(found.record, EventRecord) else None
    if found is None or not isinstance(winner, ev.GateResolved):
        raise GateNotOpenError(
            f"session {session_id!r} has no open gate {given.gate_id!r}; list the open gates",
            session_id=session_id,
        )
    if winner.answer_id == given.id:
        if (winner.action, winner.text) == (given.action, given.text):
            return winner
        raise IdempotencyCollisionError(
            f"the answer id {given.id!r} was used for another answer, which stands",
            session_id=session_id,
            seq=found.seq,
        )
    what = f"is closed ({winner.reason})"
    if winner.action is not None:
        what = f"was answered {winner.action!r}" + (f" by {winner.by!r}" if winner.by else "")
    raise GateNotOpenError(
        f"gate {given.gate_id!r} {what} already, at seq {found.seq}",
        session_id=session_id,
        seq=found.seq,
        action=winner.action,
        by=winner.by,
    )


async def expire(control: Controller) -> None:
    """A decision."""
    if events := endings.expire_gates(control.state, now()):
        await control.commit(events)


async def keep_deadlines(control: Controller) -> None:
    """Runs until it is cancelled or the session ends."""
    with contextlib.suppress(HarnessError):
        while True:
            deadlines = [gate.deadline for gate in control.state.gates.values() if gate.deadline]
            seconds = (min(deadlines) - now()).total_seconds() if deadlines else None
            if seconds is not None and seconds <= 0:
                await control.in_order(lambda: expire(control))
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds and min(seconds, _LONGEST_WAIT_SECONDS)):
                    await control.gates_changed.wait()
