"""Storing a run that stopped for approvals, and getting it back with their answers."""

import copy
import json
from datetime import timedelta
from typing import Any

import anyio.to_thread
from agents import Agent, RunState, Tool, ToolApprovalItem

from harness_replay import GateResolved, ToolCallBlock
from harness_replay.integrations._stored import reading
from harness_replay.integrations.openai_agents import arguments, items, version1
from harness_replay.integrations.openai_agents.fingerprints import mend_if_redacted
from harness_replay.integrations.openai_agents.items import Item
from harness_replay.integrations.openai_agents.notes import (
    NOTES,
    STATE_CUT,
    PauseNote,
    V1StateNote,
)
from harness_replay.integrations.openai_agents.progress import OUTERMOST, Position, Progress
from harness_replay.integrations.openai_agents.tools import Call, intercept
from harness_replay.seam import (
    Conversation,
    GateFunction,
    HistoryEntry,
    ListDiff,
    Outcome,
    Question,
    apply_diff,
    ask_all,
    call_key,
    diff_lists,
    refusal,
    remark,
    tool_call,
)

State = RunState[Any, Agent[Any]]

_NOT_EDITABLE = "Not run: its arguments were edited, and this tool cannot take edits."


async def store(progress: Progress, state: State, window: int | None) -> tuple[str, list[str]]:
    """Give the state's text and its keys. This comes first, so that any gate can be resumed."""
    conversation, keys = progress.recorder.conversation, _keys(progress, state.get_interruptions())
    data = state.to_json(context_serializer=lambda _: {})
    pauses = await _pauses(conversation, window)
    # A difference is taken only from what the model's history reads anyway.
    base = next(reversed(pauses), None)
    chain = _chain(pauses, base)
    if chain and chain[0].base is not None:
        base, chain = None, []

    def difference() -> tuple[str, ListDiff]:
        _drop_contexts(data)
        text = items.dump(data)
        return text, diff_lists(_pieces([note.state for note in chain]), text.split(STATE_CUT))

    text, diff = await anyio.to_thread.run_sync(difference)
    ahead = [item.place for item in progress.recorder.ahead if item.place]
    threads = copy.deepcopy(progress.threads)
    note = PauseNote(state=diff, base=base, keys=keys, ahead=ahead, threads=threads)
    await progress.turn.publish(note.event())
    return text, keys


async def stored_text(conversation: Conversation, entry: HistoryEntry, window: int | None) -> str:
    if isinstance(entry.note, V1StateNote):
        diffs = await version1.state_diffs(conversation, entry.seq)
    else:
        pauses, diffs = await _pauses(conversation, window), []
        event_id: str | None = entry.event.event_id
        while event_id is not None:
            found = pauses.pop(event_id, None) or await _find(conversation, event_id)
            if found is None or len(diffs) > entry.seq:
                raise version1.unreadable(conversation, entry.seq, "an earlier state is missing")
            diffs.append(found.state)
            event_id = found.base
        diffs.reverse()
    try:
        return STATE_CUT.join(await anyio.to_thread.run_sync(_pieces, diffs))
    except ValueError as error:
        raise version1.unreadable(conversation, entry.seq, str(error)) from error


async def load(text: str, agent: Agent[Any], context: Any) -> State:
    with reading("the state of the paused run"):
        data = await anyio.to_thread.run_sync(_state_data, text)
        await anyio.to_thread.run_sync(mend_if_redacted, data)
    return await RunState.from_json(agent, data, context_override=context)


async def decide(
    progress: Progress,
    state: State,
    keys: list[str],
    *,
    wait: bool,
    gate: GateFunction | None,
    deadline: timedelta | None,
) -> bool:
    """Put the gates' answers into the state. False, with nothing changed, while one is open."""
    waiting = state.get_interruptions()
    questions = [Question(key, _shown(item)) for key, item in zip(keys, waiting, strict=True)]
    answers = await ask_all(progress.turn, questions, wait=wait, gate=gate, deadline=deadline)
    if answers is None:
        return False
    for item, question, answer in zip(waiting, questions, answers, strict=True):
        prefix = question.key[: question.key.rfind("/") + 1]
        call = Call(Position(progress, prefix), question.key, question.call.name, item.call_id)
        # A rejection is the SDK's one way to answer any kind of call without running it.
        if (instead := await _instead(call, item, answer)) is None:
            state.approve(item)
        else:
            state.reject(item, rejection_message=instead)
    return True


async def _instead(call: Call, item: ToolApprovalItem, answer: GateResolved) -> str | None:
    """What the model is told in place of a result, or None if the SDK is to make the call."""
    progress, kind, tool = call.where.progress, items.kind_of(_raw(item)), _tool_of(item)
    is_intercepted = (tool is not None and intercept(tool)) or (
        kind == "function_call" and call.key in progress.threads[OUTERMOST].keys.values()
    )
    refused = refusal(answer)
    if not refused and call.known and call.known.edits:
        refused = None if is_intercepted and kind == "function_call" else _NOT_EDITABLE
    if refused:
        call.mark_as_error()
        return refused
    progress.approved[call.name, call.call_id] = call.key
    if call.call_id is not None and (said := remark(progress.turn, call.key)):
        call.where.thread.remarks[call.call_id] = said
    if is_intercepted:
        return None
    # It runs out of sight, at the provider or in another agent, so its start is stored now.
    begun = await call.begin(items.arguments_of(_raw(item)))
    if not isinstance(begun, Outcome):
        progress.unreported[call.key] = begun
        return None
    # The stored reply that follows has a hosted call's result.
    return None if kind == "mcp_approval_request" and begun.state == "done" else items.told(begun)


def _keys(progress: Progress, waiting: list[ToolApprovalItem]) -> list[str]:
    keys: list[str] = []
    for item in waiting:
        asked = (
            thread.keys.get(item.call_id or "") for _, thread in sorted(progress.threads.items())
        )
        unused = (key for key in asked if key and key not in keys and _is_unasked(progress, key))
        # An agent with a run config of its own calls its model unseen, so its calls have no keys.
        taken = {*keys, *progress.turn.gates}
        call = _raw(item)
        keys.append(next(unused, None) or call_key(_name_of(item), items.arguments_of(call), taken))
    return keys


def _is_unasked(progress: Progress, key: str) -> bool:
    return tool_call(progress.turn, key) is None


def _raw(item: ToolApprovalItem) -> Item:
    raw: Any = item.raw_item
    return raw if isinstance(raw, dict) else raw.model_dump(mode="json", exclude_unset=True)


def _name_of(item: ToolApprovalItem) -> str:
    return item.name or items.kind_of(_raw(item))


def _tool_of(item: ToolApprovalItem) -> Tool | None:
    named = [tool for tool in item.agent.tools if tool.name == item.name]
    exact = (tool for tool in named if getattr(tool, "qualified_name", None) == item.qualified_name)
    return next(exact, named[0] if named else None)


def _shown(item: ToolApprovalItem) -> ToolCallBlock:
    given = arguments.validated(_tool_of(item), items.arguments_of(_raw(item)))
    return ToolCallBlock(item.call_id or "", _name_of(item), given)


async def _pauses(conversation: Conversation, window: int | None) -> dict[str, PauseNote]:
    entries = (await conversation.history(*NOTES, limit=window)).entries
    return {event.event_id: note for event, _, note in entries if isinstance(note, PauseNote)}


async def _find(conversation: Conversation, event_id: str) -> PauseNote | None:
    found = await conversation.find(event_id, *NOTES)
    return found.note if found and isinstance(found.note, PauseNote) else None


def _chain(pauses: dict[str, PauseNote], last: str | None) -> list[PauseNote]:
    """The note and those that it builds on, oldest first, as far as they are among `pauses`."""
    chain = []
    while last is not None and (note := pauses.pop(last, None)):
        chain.append(note)
        last = note.base
    return chain[::-1]


def _pieces(diffs: list[ListDiff]) -> list[str]:
    pieces: list[str] = []
    for diff in diffs:
        apply_diff(pieces, diff)
    return pieces


def _state_data(text: str) -> Any:
    """The SDK refuses its own state if it lists a finished call that a handoff's filter removed."""
    answered: set[str] = set()
    ledgers: list[dict[str, Any]] = []

    def look_at(value: dict[str, Any]) -> dict[str, Any]:
        if items.is_output(value):
            answered.add(items.call_id_of(value))
        elif isinstance(value.get("tool_invocations"), dict) and "approvals" in value:
            ledgers.append(value["tool_invocations"])
        return value

    data = json.loads(text, object_hook=look_at)
    for ledger in ledgers:
        for call_id in ledger.keys() - answered:
            if ledger[call_id].get("completed"):
                del ledger[call_id]
    return data


def _drop_contexts(value: Any) -> None:
    """The application's context may hold secrets and live objects; each run is given it anew."""
    if isinstance(value, dict):
        if value.keys() >= {"context", "context_meta", "approvals"}:
            value["context"] = None
        value = list(value.values())
    if isinstance(value, list):
        for member in value:
            _drop_contexts(member)
