"""Messages in the order that model APIs demand, for the transcript and a model's history alike."""

from collections.abc import Callable, Iterable

from harness_replay.events import types as ev
from harness_replay.events.base import Event
from harness_replay.events.messages import Message, TextBlock, ToolCallBlock, ToolResultBlock
from harness_replay.events.tool_calls import ToolCall, remark
from harness_replay.events.turns import MessageAdded, TurnMachine, TurnNode


def result_of(call: ToolCall) -> ToolResultBlock:
    """The stored result, or else a stand-in that says what is known."""
    return call.result or ToolResultBlock(
        call.id, [TextBlock(call.explanation)], is_error=call.state != "done"
    )


def result_for_model(call: ToolCall) -> ToolResultBlock:
    """A model cannot see a gate, so the result tells it what the approver said and changed."""
    result = result_of(call)
    if call.answer is None:
        return result
    text = "".join(part.text for part in result.content if type(part) is TextBlock)
    if (said := remark(call.gate, call.answer, text)) is None:
        return result
    content = [*result.content, TextBlock(f"\n\n{said}" if text else said)]
    return ToolResultBlock(result.tool_call_id, content, result.is_error)


def with_results(
    added: Iterable[MessageAdded], result: Callable[[ToolCall], ToolResultBlock] = result_of
) -> list[Message]:
    """Each call's own result comes directly after its message. A result with no call goes."""
    messages = []
    for _, message, blocks in added:
        rest = [block for block in message.blocks if type(block) is not ToolResultBlock]
        if rest:
            whole = len(rest) == len(message.blocks)
            messages.append(message if whole else Message(message.role, rest))
        for block, node in blocks:
            if node is not None and type(block) is ToolCallBlock:
                messages.append(Message("tool", [result(node.call)]))
    return messages


def earlier_attempt(machine: TurnMachine, node: TurnNode) -> TurnNode | None:
    """The turn that this one tries again. A retry with a prompt of its own has none."""
    started = node.started
    if started is None or started.retry_of is None:
        return None
    earlier = machine.node(started.retry_of)
    if earlier is None or earlier.first_seq >= node.first_seq:
        return None
    return earlier if started.message in (None, _prompt_of(machine, earlier)) else None


def _prompt_of(machine: TurnMachine, node: TurnNode | None) -> Message | None:
    while node is not None and (started := node.started) is not None:
        if started.message is not None:
            return started.message if machine.shows(started.event_id) else None
        node = earlier_attempt(machine, node)
    return None


def repeats_prompt(machine: TurnMachine, event: Event) -> bool:
    """Whether this is the start of a retry, whose prompt an earlier attempt shows already."""
    if type(event) is not ev.TurnStarted or event.retry_of is None:
        return False
    node = machine.node(event.turn_id)
    return node is not None and earlier_attempt(machine, node) is not None
