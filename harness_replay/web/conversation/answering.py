"""Answers to a reply's gates, from a person or from a tool in their browser."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from harness_replay._ids import derived_id
from harness_replay.errors import GateNotOpenError, InvalidAnswerError
from harness_replay.events import types as ev
from harness_replay.journal.encoding import to_json
from harness_replay.web.conversation.reading import Chat
from harness_replay.web.conversation.values import restored
from harness_replay.web.problems import Problem, bad_request, problem_of


class Decision(NamedTuple):
    gate_id: str
    action: str
    text: str | None = None
    arguments: Any = None
    always: bool = False


def action_for(gate: ev.Gate | None, approved: bool, text: str | None) -> str:
    """For a client that only says yes or no. No action is guessed: the gate refuses a wrong one."""
    offered = gate.actions if gate else ()
    plain = ev.APPROVE if approved else ev.DENY
    if plain in offered:
        return plain
    if text in offered and (approved or text not in (ev.APPROVE, ev.FREE_ANSWER)):
        return str(text)
    return ev.FREE_ANSWER if approved and ev.FREE_ANSWER in offered else plain


def tool_outcome(gate: ev.Gate, output: str, error: str | None) -> Decision:
    if error is not None:
        return Decision(gate.id, ev.TOOL_ERROR, error)
    return Decision(gate.id, ev.TOOL_OUTPUT, output)


async def answer(chat: Chat, decisions: Sequence[Decision]) -> list[Problem]:
    """Gives the answers that were refused. Their gates stay open, and the reply asks again."""
    service, refusals = chat.service, []
    by = await service.access.who(chat.request)
    try:
        for decision in decisions:
            try:
                await _store(chat, decision, by)
            except InvalidAnswerError as error:
                refusals.append(problem_of(error))
            except GateNotOpenError as error:
                if error.seq is None:
                    raise
                # It closed first. The reply shows how.
    finally:
        service.wake(chat.session_id)
    await chat.read_on()
    return refusals


async def _store(chat: Chat, decision: Decision, by: str | None) -> None:
    gate_id, action, text, arguments, always = decision
    if not isinstance(arguments, dict | None):
        raise bad_request("an answer's arguments must be an object")
    gate = chat.conversation.open_gate(gate_id)
    if gate is None and chat.conversation.has_closed(gate_id):
        return
    await chat.service.harness.answer(
        chat.session_id,
        gate_id,
        action,
        text=text,
        by=by,
        answer_id=derived_id("chat answer", to_json(decision).decode()),
        arguments=restored(arguments, gate and gate.arguments),
        always=always,
    )
