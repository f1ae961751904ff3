"""Opening, answering and expiring gates."""

import asyncio
import contextlib
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from functools import partial
from typing import Any

import msgspec

from harness_replay._ids import new_id
from harness_replay.errors import (
    GateNotOpenError,
    HarnessError,
    IdempotencyCollisionError,
)
from harness_replay.events import types as ev
from harness_replay.events.base import now
from harness_replay.journal.encoding import fingerprint
from harness_replay.journal.records import CommandRecord, EventRecord, GatePreparedRecord
from harness_replay.journal.state import STOP_ALLOWING_TOPIC
from harness_replay.journal.store import Journals
from harness_replay.session import endings, keys
from harness_replay.session.answering import Answer, standing_approval
from harness_replay.session.controller import Controller

# Timers run on the monotonic clock and deadlines on the wall clock, which may jump.
_LONGEST_WAIT_SECONDS = 30.0
_LONGEST_DEADLINE = timedelta(days=365_000)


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
    arguments: Mapping[str, Any] | None = None,
    editable: Iterable[str] = (),
    remember_as: str | None = None,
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
    if arguments is not None:
        if not isinstance(arguments, Mapping):
            raise TypeError(f"arguments must be a dict, not {type(arguments).__name__}")
        arguments = msgspec.json.decode(control.encoder.result(arguments))
    if isinstance(editable, str):
        raise TypeError(f"editable must list names, as in editable=[{editable!r}]")
    # A set has another order in every process.
    editable = tuple(sorted(editable) if isinstance(editable, (set, frozenset)) else editable)
    if missing := [name for name in editable if name not in (arguments or {})]:
        raise ValueError(f"{missing[0]!r} is editable, so it must be one of the gate's arguments")
    if (editable or remember_as is not None) and ev.APPROVE not in actions:
        raise ValueError("editable and remember_as need 'approve' among the gate's actions")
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
        arguments=None if arguments is None else dict(arguments),
        editable=editable,
        remember_as=remember_as,
    )
    record = GatePreparedRecord(keys.gate_prepared(gate.id), gate, control.encoder.plain(private))
    return control.encoder.copy(record)


def _question(record: GatePreparedRecord, *, with_arguments: bool) -> bytes:
    # Not the deadline or the call's id: a retry computes the one anew and its model the other.
    gate = record.gate
    arguments = gate.arguments if with_arguments else None
    return fingerprint((gate.title, gate.body, gate.actions, arguments, record.private))


async def find_prepared(
    journals: Journals, session_id: str, gate_id: str
) -> GatePreparedRecord | None:
    found = await journals.find(session_id, keys.gate_prepared(gate_id))
    return found.record if found and isinstance(found.record, GatePreparedRecord) else None


async def open_gate(
    control: Controller,
    record: GatePreparedRecord,
    known: GatePreparedRecord | None,
    answer: ev.GateResolved | None = None,
) -> GatePreparedRecord:
    """A decision. `known` is the gate that has the key already, which then stands.

    A re-run has the `answer` beforehand.
    """
    gate = record.gate
    if known is not None:
        # A deploy may add `arguments=` to a question that is waiting already.
        question = partial(_question, with_arguments=known.gate.arguments is not None)
        if question(known) != question(record):
            raise IdempotencyCollisionError(
                f"the key {gate.key!r} belongs to another question; ask this one under a new key",
                session_id=control.session_id,
            )
        return known
    opened = ev.GateOpened(loop_id=gate.loop_id, turn_id=gate.turn_id, gate=gate)
    allowed = control.state.always_allowed
    answered = [] if answer is None else [answer]
    if not answered and gate.remember_as is not None and gate.remember_as in allowed:
        answered = [standing_approval(gate, allowed[gate.remember_as])]
    await control.commit([record, opened, *answered])
    return record


async def answer(control: Controller, given: Answer) -> ev.GateResolved:
    """A decision."""
    await expire(control)
    gate = control.state.gates.get(given.gate_id)
    if gate is None:
        return await judge_late(control.journals, control.session_id, given)
    resolved = control.encoder.copy(given.event_for(gate))
    intent = {"gate_id": gate.id, "action": given.action, "by": given.by, "answer_id": given.id}
    alike = [
        standing_approval(other, given.by)
        for other in control.state.gates.values()
        if resolved.always and other is not gate and other.remember_as == gate.remember_as
    ]
    await control.commit([CommandRecord(new_id(), "Answer", intent), resolved, *alike])
    return resolved


async def stop_allowing(control: Controller, name: str) -> bool:
    """A decision."""
    if name not in control.state.always_allowed:
        return False
    await control.commit([ev.InternalNote(topic=STOP_ALLOWING_TOPIC, data=name)])
    return True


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
        prepared = await find_prepared(journals, session_id, given.gate_id)
        if given.repeats(winner, prepared.gate if prepared else None):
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
