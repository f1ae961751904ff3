"""The parts of one reply, in the order in which readers first saw them. No I/O.

A client can only add to a message, and it posts an approval only when every other tool part of the
message's last step is settled. Three rules follow:

- A call gets its part when something first happens to it, not when a model asks for it.
- An open question is in the last step, with no unsettled part beside it.
- The order depends on stored events alone, so that it is the same after a reload.
"""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from harness_replay.events import types as ev
from harness_replay.events.pairing import CallNode
from harness_replay.web.conversation.parts import SETTLED, Data, File, Part, Question, Text, Tool

_UNDER_WAY = ("running", "approved")


class Reply:
    def __init__(self) -> None:
        self.parts: list[Part] = []
        # By gate id, with those for a browser.
        self.questions: dict[str, Question] = {}
        self.open_questions: dict[str, Question] = {}
        self.metadata: dict[str, Any] = {}
        self._tools: dict[CallNode, Tool] = {}
        self._asked_by: dict[str, Tool] = {}
        self._tool_ids: set[str] = set()
        self._unsettled: set[Tool] = set()
        self._results: dict[CallNode, list[Text | File]] = {}
        self._data: dict[tuple[str, str | None], Data] = {}
        # By step id.
        self._drafts: dict[str | None, list[Text]] = {}

    def tool_for(self, question: Question) -> Tool:
        return self._asked_by[question.gate.id]

    def errands(self) -> Iterator[tuple[str, ev.Gate]]:
        """The calls that wait for a browser: each one's id, and its gate."""
        for question in self.open_questions.values():
            if question.is_for_browser:
                yield self.tool_for(question).id, question.gate

    def append(self, part: Part, *, new_step: bool = False) -> None:
        part.busy_before = bool(self._unsettled)
        part.starts_step |= new_step and not part.busy_before
        self.parts.append(part)

    def insert(self, part: Part, *, new_step: bool) -> None:
        """Streamed text comes before whatever was stored while it streamed."""
        place = len(self.parts)
        while place and self.parts[place - 1].at > part.at:
            place -= 1
        later = self.parts[place : place + 1]
        part.busy_before = later[0].busy_before if later else bool(self._unsettled)
        part.starts_step = new_step and not part.busy_before
        self.parts.insert(place, part)

    def retract(self, event_id: str) -> None:
        self.parts = [part for part in self.parts if part.event_id != event_id]
        self._data = {key: part for key, part in self._data.items() if part.event_id != event_id}

    def retract_from(self, node: CallNode) -> None:
        """The message that asked for this call is retracted, or the one with its result."""
        if (tool := self._tools.get(node)) is None:
            return
        if node.is_listed or tool.question or tool.errand:
            tool.expects_result = False
            self._refresh(tool)
        else:
            self.parts.remove(self._tools.pop(node))
            self._unsettled.discard(tool)

    # Text

    def add_token(self, delta: ev.TokenDelta) -> None:
        draft = self._drafts.setdefault(delta.step_id, [])
        if not draft or draft[-1].channel != delta.channel:
            draft.append(Text(at=draft[0].at if draft else delta.created_at, channel=delta.channel))
            self.insert(draft[-1], new_step=len(draft) == 1)
        draft[-1].content.add(delta.text)
        draft[-1].version += 1

    def end_draft(self, step_id: str | None) -> None:
        for part in self._drafts.pop(step_id, ()):
            self.parts.remove(part)

    def set_data(self, part: Data) -> None:
        """One with a known name and id changes the part that has them."""
        known = self._data.get((part.name, part.id)) if part.id is not None else None
        if known is None:
            self.append(part)
            self._data[part.name, part.id] = part
        else:
            known.data, known.version = part.data, known.version + 1

    def data_of(self, name: str, part_id: str | None) -> Any:
        known = self._data.get((name, part_id))
        return known and known.data

    # Calls

    def note_result(self, node: CallNode, content: list[Text | File]) -> None:
        self._results[node] = content

    def update_call(self, node: CallNode, at: datetime, *, show: bool) -> None:
        """Without `show`, a call that has no part yet gets none."""
        tool = self._tools.get(node) or self._tool_of(node, at)
        if self.open_questions and node.call.state == "done":
            tool.expects_result = False
        if node not in self._tools:
            if not show or (self.open_questions and tool.phase not in SETTLED):
                return
            self._add_tool(tool)
        self._refresh(tool)

    def stop_expecting_results(self) -> None:
        """A part that stayed open would spin for ever, or keep an approval from being posted."""
        for tool in list(self._unsettled):
            if tool.node is not None and tool.node.call.state in ("done", "denied"):
                tool.expects_result = False
                self._refresh(tool)

    def _tool_of(self, node: CallNode | None, at: datetime, gate_id: str = "") -> Tool:
        if node is None:
            return Tool(at=at, id=gate_id)
        return Tool(at=at, id=node.call.id, node=node, expects_result=_is_a_models(node))

    def _add_tool(self, tool: Tool) -> None:
        stem, count = tool.id or "call", 1
        tool.id = stem
        while tool.id in self._tool_ids:
            count += 1
            tool.id = f"{stem}#{count}"
        self._tool_ids.add(tool.id)
        if tool.node is not None:
            self._tools[tool.node] = tool
        self.append(tool)

    def _refresh(self, tool: Tool) -> None:
        tool.version += 1
        if tool.node is not None:
            tool.content = self._results.get(tool.node, []) if tool.node.call.result else []
        if tool.phase in SETTLED:
            self._unsettled.discard(tool)
        else:
            self._unsettled.add(tool)

    # Gates

    def open_gate(self, gate: ev.Gate, node: CallNode | None, at: datetime) -> None:
        question = Question(gate)
        self.stop_expecting_results()
        tool = self._tools.get(node) if node else None
        if tool is None or not self._can_carry(tool, question):
            tool = self._tool_of(node if tool is None else None, at, gate.id)
            tool.starts_step = not self.open_questions and any(self._in_the_way(tool))
            if question.is_for_browser and tool.id != gate.id:
                # A client gives an output to the first call of the whole chat that has the id.
                tool.id += f"@{gate.id[:8]}"
            self._add_tool(tool)
        if question.is_for_browser:
            tool.errand = question
        else:
            tool.question = question
            tool.expects_result = tool.node is not None and _is_a_models(tool.node)
        self.questions[gate.id] = self.open_questions[gate.id] = question
        self._asked_by[gate.id] = tool
        self._refresh(tool)

    def close_gate(self, answer: ev.GateResolved) -> None:
        if (question := self.open_questions.pop(answer.gate_id, None)) is not None:
            question.answer = answer
            tool = self._asked_by[answer.gate_id]
            tool.expects_result &= not question.is_for_browser
            self._refresh(tool)

    def _can_carry(self, tool: Tool, question: Question) -> bool:
        taken = tool.errand or tool.question or question.is_for_browser
        return not taken and tool in self._last_step() and not any(self._in_the_way(tool))

    def _in_the_way(self, tool: Tool) -> Iterator[Tool]:
        for other in self._last_step():
            if isinstance(other, Tool) and other is not tool and other.phase in _UNDER_WAY:
                yield other

    def _last_step(self) -> Iterator[Part]:
        for part in reversed(self.parts):
            if not (isinstance(part, Text) and part.streaming):
                yield part
                if part.starts_step:
                    return


def _is_a_models(node: CallNode) -> bool:
    """A call that `Turn.once` made under no id but its key has no result in any message."""
    return node.in_message or node.call.id != node.call.key
