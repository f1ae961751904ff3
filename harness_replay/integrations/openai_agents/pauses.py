"""Storing a run that stopped for approvals, and getting it back with their answers."""

import json
from datetime import timedelta
from typing import Any

import anyio.to_thread
from agents import Agent, RunState, ToolApprovalItem

from harness_replay.integrations import approvals
from harness_replay.integrations.list_diff import diff_lists
from harness_replay.integrations.openai_agents import items
from harness_replay.integrations.openai_agents.history import STATE_SEAM, History, StateNote, told
from harness_replay.integrations.openai_agents.recorder import Recorder

State = RunState[Any, Agent[Any]]


async def store(recorder: Recorder, state: State) -> None:
    """Before any gate opens, so that whatever can be approved can be resumed."""
    stored = recorder.stored
    await stored.catch_up()
    taken, keys = set(stored.fates[recorder.turn.id]), []
    for item in state.get_interruptions():
        keys.append(approvals.free_key(approvals.key_stem(*_call_of(item)), taken))
        taken.add(keys[-1])
    data = state.to_json(context_serializer=lambda _: {})

    def difference() -> StateNote:
        _drop_contexts(data)
        pieces = items.dump(data).split(STATE_SEAM)
        return StateNote(
            state=diff_lists(stored.state_pieces, pieces), keys=keys, ahead=recorder.ahead
        )

    await recorder.turn.publish((await anyio.to_thread.run_sync(difference)).event())
    await stored.catch_up()


async def load(recorder: Recorder, agent: Agent[Any], context: Any) -> State:
    stored = recorder.stored
    ahead = stored.pauses[recorder.turn.id].ahead
    recorder.ahead = [place for place in ahead if place < len(stored.entries)]
    return await last_state(stored, agent, context)


async def last_state(stored: History, agent: Agent[Any], context: Any) -> State:
    data = await anyio.to_thread.run_sync(json.loads, STATE_SEAM.join(stored.state_pieces))
    return await RunState.from_json(agent, data, context_override=context)


async def decide(
    recorder: Recorder, state: State, *, wait: bool, deadline: timedelta | None
) -> bool:
    """Put the gates' answers into the state. False, with nothing changed, while one is open."""
    turn, waiting = recorder.turn, state.get_interruptions()
    questions = [
        approvals.Question(key, *_call_of(item), item.call_id)
        for key, item in zip(recorder.stored.pauses[turn.id].keys, waiting, strict=True)
    ]
    answers = await approvals.ask_all(turn, questions, wait=wait, deadline=deadline)
    if answers is None:
        return False
    for item, question, answer in zip(waiting, questions, answers, strict=True):
        instead, is_result = approvals.refusal(answer), False
        if instead is None:
            earlier = await recorder.claim_approved(question.key, question.tool_name, item.call_id)
            if earlier is None:
                state.approve(item)
                continue
            # A rejection is the SDK's one way to answer a call without running it.
            instead, is_result = told(earlier), earlier.status == "done"
        state.reject(item, rejection_message=instead)
        if not is_result and item.call_id is not None:
            recorder.errors.add(item.call_id)
    return True


def _call_of(item: ToolApprovalItem) -> tuple[str, Any]:
    raw: Any = item.raw_item
    call = raw if isinstance(raw, dict) else raw.model_dump(mode="json", exclude_unset=True)
    return item.name or items.kind_of(call), items.arguments_of(call)


def _drop_contexts(value: Any) -> None:
    """The application's context may hold secrets and live objects; each run is given it anew."""
    if isinstance(value, dict):
        if value.keys() >= {"context", "context_meta", "approvals"}:
            value["context"] = None
        value = list(value.values())
    if isinstance(value, list):
        for member in value:
            _drop_contexts(member)
