"""Tool approvals as gates, and the keys that tie a gate and a tool's start to one call."""

import hashlib
import itertools
import json
import re
from collections.abc import Container, Sequence
from datetime import timedelta
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import msgspec

from harness_replay.errors import NothingToResumeError, TurnStateError
from harness_replay.events import types as ev
from harness_replay.journal.encoding import mend_text
from harness_replay.session.session import Session
from harness_replay.session.turn import Turn, run_of

_DIGEST_CHARS = 20
_NAME_CHARS = 64
_MAX_LEVELS = 64
_JSON_TEXT = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?')

_first_prompts: WeakKeyDictionary[Turn, object] = WeakKeyDictionary()


class Question(NamedTuple):
    key: str
    tool_name: str
    arguments: Any
    tool_call_id: str | None


def parsed(arguments: Any) -> Any:
    """A call's arguments as a value. Text that is not JSON stays text."""
    if not isinstance(arguments, str):
        return arguments
    try:
        # Bounded, because no model's output may keep its own step from being stored.
        brackets = arguments.count("{") + arguments.count("[")
        shallow = brackets < _MAX_LEVELS or _depth(arguments) < _MAX_LEVELS
        return msgspec.json.decode(arguments or "{}") if shallow else arguments
    except (ValueError, RecursionError):
        return arguments


def _depth(text: str) -> int:
    steps = (1 if char in "{[" else -1 for char in _JSON_TEXT.sub("", text) if char in "{[]}")
    return max(itertools.accumulate(steps), default=0)


def key_stem(tool_name: str, arguments: Any) -> str:
    """Not from the call's id, which models repeat. This recipe is part of the stored format."""
    call = json.dumps([tool_name, arguments], sort_keys=True, default=str)
    digest = hashlib.sha256(call.encode()).hexdigest()[:_DIGEST_CHARS]
    return f"{mend_text(tool_name[:_NAME_CHARS])}-{digest}-"


def free_key(stem: str, taken: Container[str]) -> str:
    """Equal calls in one turn are numbered, so each needs its own approval."""
    return next(key for count in itertools.count(1) if (key := f"{stem}{count}") not in taken)


def check_deadline(deadline: object) -> None:
    """Before the run: at its first gate, the mistake would cost the turn."""
    if deadline is not None and not isinstance(deadline, timedelta):
        raise TypeError(
            f"deadline is a timedelta or None, not {type(deadline).__name__}; "
            "write timedelta(seconds=30)"
        )


async def ask_all(
    turn: Turn, questions: Sequence[Question], *, wait: bool, deadline: timedelta | None
) -> list[ev.GateResolved] | None:
    """Open every gate, then give their answers. Without `wait`, None while any is open."""
    gates = [
        await turn.open_gate(
            question.key,
            f"Run {question.tool_name[:_NAME_CHARS]}?",
            _body(question.arguments),
            tool_call_id=question.tool_call_id,
            deadline=deadline,
        )
        for question in questions
    ]
    if not wait and any(gate.id in run_of(turn).control.state.gates for gate in gates):
        return None
    return [await turn.ask(gate.key, gate.title, gate.body) for gate in gates]


def _body(arguments: Any) -> str:
    if isinstance(arguments, str):
        return arguments
    return json.dumps(arguments, sort_keys=True, ensure_ascii=False, default=str)


def refusal(answer: ev.GateResolved) -> str | None:
    """What the model is told of a call that may not run. None if it may."""
    if answer.action == "approve":
        return None
    if answer.action is None:
        return f"Not run: nobody approved the call ({answer.reason})."
    return "Not run: the call was denied." + (f" Reason: {answer.text}" if answer.text else "")


def paused_turn_id(session: Session) -> str | None:
    turns = session._control.state.roots()
    return next((t.id for t in turns if t.paused and t.loop_id == ev.MAIN_LOOP), None)


def resumed(session: Session) -> Turn:
    turn_id = paused_turn_id(session)
    if turn_id is None:
        raise NothingToResumeError(
            f"session {session.id!r} has no paused turn; give a prompt to start a new one",
            session_id=session.id,
        )
    return session.resume(turn_id)


def check_one_run(turn: Turn, prompt: object) -> None:
    """A turn's run may be tried again or resumed, with its prompt or with none."""
    first = _first_prompts.setdefault(turn, prompt)
    if prompt is not None and prompt != first:
        raise TurnStateError(
            "a turn holds one run, which is what a resumed turn goes on with; "
            "give this prompt to a new turn, or to turn.subagent()",
            session_id=turn.session_id,
        )
