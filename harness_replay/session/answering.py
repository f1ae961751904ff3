"""A person's answer, and whether a gate can take it. No I/O."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec

from harness_replay._ids import Id, checked_id, id_text, new_id
from harness_replay.errors import InvalidAnswerError
from harness_replay.events import types as ev
from harness_replay.journal.encoding import CODEC_ERRORS, mend_text, to_json
from harness_replay.session import keys

_KINDS: dict[type, str] = {
    bool: "true or false",
    int: "a number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}


class Answer(msgspec.Struct, frozen=True, tag="answer", omit_defaults=True):
    id: str
    gate_id: str
    action: str
    text: str | None
    by: str | None
    arguments: dict[str, Any] | None = None
    always: bool = False

    @staticmethod
    def checked(
        gate_id: Id,
        action: str,
        text: str | None,
        by: str | None,
        answer_id: Id | None,
        arguments: Mapping[str, Any] | None = None,
        always: bool = False,
    ) -> "Answer":
        if not isinstance(action, str):
            raise TypeError(f"an action must be text, not {type(action).__name__}")
        if not isinstance(always, bool):
            raise TypeError(f"always must be True or False, not {type(always).__name__}")
        return (AnswerWithTerms if arguments or always else Answer)(
            new_id() if answer_id is None else checked_id(answer_id, "an answer id"),
            mend_text(id_text(gate_id, "a gate id")),
            mend_text(action),
            optional_text(text, "text"),
            optional_text(by, "by"),
            None if arguments is None else _as_json(arguments),
            always,
        )

    def event_for(self, gate: ev.Gate) -> ev.GateResolved:
        if problem := self._problem_with(gate):
            raise InvalidAnswerError(f"gate {gate.id!r} {problem}", session_id=gate.session_id)
        return ev.GateResolved(
            event_id=keys.gate_resolved(gate.id),
            loop_id=gate.loop_id,
            turn_id=gate.turn_id,
            gate_id=gate.id,
            action=self.action,
            text=self.text,
            by=self.by,
            answer_id=self.id,
            arguments=self._approved_arguments(gate),
            always=self.always,
        )

    def repeats(self, stored: ev.GateResolved, gate: ev.Gate | None) -> bool:
        if (stored.action, stored.text, stored.always) != (self.action, self.text, self.always):
            return False
        if gate is None or stored.arguments is None:
            return not (self.arguments and stored.approved)
        return stored.arguments == self._approved_arguments(gate)

    def _approved_arguments(self, gate: ev.Gate) -> dict[str, Any] | None:
        if self.action != ev.APPROVE or gate.arguments is None:
            return None
        # Equal values stay as asked: a browser sends 5.0 back as 5.
        return gate.arguments | self._edits(gate)

    def _edits(self, gate: ev.Gate) -> dict[str, Any]:
        asked = gate.arguments or {}
        return {
            name: value
            for name, value in (self.arguments or {}).items()
            if name not in asked or value != asked[name] or _kinds_differ(asked[name], value)
        }

    def _problem_with(self, gate: ev.Gate) -> str | None:
        if self.action not in gate.actions:
            offered = ", ".join(map(repr, gate.actions))
            return f"does not offer {self.action!r}; choose one of {offered}"
        if self.action == ev.FREE_ANSWER and self.text is None:
            return "is a free question; give the answer as text"
        edits = self._edits(gate)
        if (edits or self.always) and self.action != ev.APPROVE:
            return "takes edits and always only with 'approve'; leave them out"
        if self.always and gate.remember_as is None:
            return "must be approved each time; leave always out, or ask with remember_as="
        for name, value in edits.items():
            if name not in gate.editable or gate.arguments is None:
                editable = ", ".join(map(repr, gate.editable)) or "none"
                return f"does not let an approver change {name!r}; the editable ones: {editable}"
            if _kinds_differ(asked := gate.arguments[name], value):
                return f"needs {_KINDS[type(asked)]} for {name!r}, not {_KINDS[type(value)]}"
        return None


class AnswerWithTerms(Answer, frozen=True, tag="answer with terms"):
    """Its own tag keeps a writer that knows no edits from taking it for a plain approval."""


def standing_approval(gate: ev.Gate, by: str | None) -> ev.GateResolved:
    """The answer that a gate gets because `by` said to allow its kind always."""
    approval = Answer(new_id(), gate.id, ev.APPROVE, None, by, always=True).event_for(gate)
    return msgspec.structs.replace(approval, answer_id=None)


def optional_text(value: str | None, name: str) -> str | None:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"{name} must be text or None, not {type(value).__name__}")
    return None if value is None else mend_text(value)


def _kinds_differ(asked: object, value: object) -> bool:
    return asked is not None and value is not None and _KINDS[type(asked)] != _KINDS[type(value)]


def _as_json(arguments: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(arguments, Mapping):
        raise TypeError(f"arguments must be a dict, not {type(arguments).__name__}")
    for name, value in arguments.items():
        # JSON would make it null, and the call would be approved with None.
        if isinstance(value, float) and not math.isfinite(value):
            raise InvalidAnswerError(f"the argument {name!r} is {value}; give a finite number")
    try:
        return msgspec.json.decode(to_json(arguments), type=dict[str, Any])
    except CODEC_ERRORS as error:
        raise InvalidAnswerError(f"the arguments cannot be stored as JSON: {error}") from error
