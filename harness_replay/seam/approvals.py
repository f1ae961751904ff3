"""A framework's tool approvals as gates."""

import inspect
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import msgspec

from harness_replay.events import tool_calls
from harness_replay.events import types as ev
from harness_replay.events.messages import ToolCallBlock
from harness_replay.session import keys
from harness_replay.session.current import tool_var
from harness_replay.session.run import TurnRun
from harness_replay.session.turn import Turn, run_of

_NAME_CHARS = 64


class GateOptions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How a tool call is put to a person. A `gate=` function returns this, or a dict of its fields.

    The default title is "Run NAME?", and the default body is the arguments as JSON. `editable`
    names the arguments that the approver may change. With `remember_as`, usually the tool's name,
    the approver may allow it for the rest of the session.
    """

    title: str | None = None
    body: str | None = None
    actions: Sequence[str] = ev.APPROVE_OR_DENY
    editable: Sequence[str] = ()
    remember_as: str | None = None


_Options = GateOptions | Mapping[str, Any] | None
GateFunction = Callable[[ToolCallBlock], _Options | Awaitable[_Options]]


class Question(NamedTuple):
    """A call that needs approval, with the arguments that will run, and the key of its gate."""

    key: str
    call: ToolCallBlock


async def ask_all(
    turn: Turn,
    questions: Sequence[Question],
    *,
    wait: bool,
    gate: GateFunction | None = None,
    deadline: timedelta | None = None,
) -> list[ev.GateResolved] | None:
    """Open a gate for each question whose key has none yet, and give all the answers in order.

    Without `wait`, gives None while any gate is open; the turn then pauses when it is left. Run a
    call only if its answer is `approved`, and with the answer's `arguments` where it has them.
    If this is cancelled, the gates that were opened stay open.
    """
    run = run_of(turn)
    run.check_running()
    gates = []
    for key, call in questions:
        known = run.gates.get(keys.checked_key(key))
        if known is None:
            gates.append(await _open(turn, key, call, await _options(gate, call), deadline))
        else:  # What was shown stands, even if validation now gives other values.
            gates.append(await run.open_gate(known))
    if not wait and any(_is_unanswered(run, opened) for opened in gates):
        return None
    return [await run.wait_for_answer(opened) for opened in gates]


def _is_unanswered(run: TurnRun, gate: ev.Gate) -> bool:
    """A framework that is resumed may build other requests, so a re-run pauses where it did."""
    stand_in = run.control.stand_in
    if stand_in is not None and gate.key not in run.answers and tool_var.get() is None:
        return stand_in.paused_at(gate) or gate.id in run.control.state.gates
    return gate.id in run.control.state.gates


def check_deadline(deadline: object) -> None:
    """Raise `TypeError` for a bad `deadline` before a run: at a gate it would cost the turn."""
    if deadline is not None and not isinstance(deadline, timedelta):
        raise TypeError(
            f"deadline is a timedelta or None, not {type(deadline).__name__}; "
            "write timedelta(seconds=30)"
        )


def refusal(answer: ev.GateResolved) -> str | None:
    """What a model is told of a call that this answer does not let run. None if it may run."""
    return None if answer.approved else tool_calls.explain(tool_calls.state_after(answer), answer)


def remark(turn: Turn, key: str, result_text: str = "") -> str | None:
    """What a model should read after the result of the call that this key's gate held back.

    It gives the approver's edits, and their note unless `result_text` has it. None if neither.
    """
    run = run_of(turn)
    if (record := run.gates.get(keys.checked_key(key))) is None:
        return None
    return tool_calls.remark(record.gate, run.records.answer_to(record.gate.id), result_text)


async def _options(gate: GateFunction | None, call: ToolCallBlock) -> GateOptions:
    given = None if gate is None else gate(call)
    options: object = await given if inspect.isawaitable(given) else given
    if isinstance(options, Mapping):
        return GateOptions(**options)
    if not (options is None or isinstance(options, GateOptions)):
        raise TypeError(
            f"a gate function returns GateOptions, a dict or None, not {type(options).__name__}"
        )
    return options or GateOptions()


async def _open(
    turn: Turn, key: str, call: ToolCallBlock, options: GateOptions, deadline: timedelta | None
) -> ev.Gate:
    return await turn.open_gate(
        key,
        f"Run {call.name[:_NAME_CHARS]}?" if options.title is None else options.title,
        _body(call.arguments) if options.body is None else options.body,
        actions=options.actions,
        tool_call_id=call.id,
        deadline=deadline,
        arguments=call.arguments if isinstance(call.arguments, dict) else None,
        editable=options.editable,
        remember_as=options.remember_as,
    )


def _body(arguments: Any) -> str:
    if isinstance(arguments, str):
        return arguments
    return json.dumps(arguments, sort_keys=True, ensure_ascii=False, default=str)
