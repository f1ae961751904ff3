"""What a message is made of, in no protocol's words. No I/O.

Parts are compared and hashed by identity. `version` grows whenever one changes.
"""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from harness_replay.events import types as ev
from harness_replay.events.drafts import Draft
from harness_replay.events.messages import Citation
from harness_replay.events.pairing import CallNode
from harness_replay.events.tool_calls import answers_a_question, explain, state_after
from harness_replay.web.conversation.values import for_browser, parsed

Phase = Literal["running", "asking", "approved", "in browser", "done", "denied", "failed"]
SETTLED: tuple[Phase, ...] = ("done", "denied", "failed")


@dataclass(eq=False, kw_only=True)
class Part:
    # When readers first saw it.
    at: datetime
    # The event whose retraction takes it away.
    event_id: str | None = None
    starts_step: bool = False
    # Whether some tool part was unsettled when this one was added.
    busy_before: bool = False
    version: int = 0


@dataclass(eq=False, kw_only=True)
class Text(Part):
    channel: ev.Channel
    content: Draft = field(default_factory=Draft)

    @property
    def streaming(self) -> bool:
        return self.event_id is None


@dataclass(eq=False, kw_only=True)
class File(Part):
    media_type: str
    url: str
    name: str | None = None


@dataclass(eq=False, kw_only=True)
class Source(Part):
    citation: Citation


@dataclass(eq=False, kw_only=True)
class Data(Part):
    """An application's event or value, or the progress of a sub-agent."""

    name: str
    id: str | None
    data: Any


@dataclass(eq=False)
class Question:
    """A gate, and how it closed."""

    gate: ev.Gate
    answer: ev.GateResolved | None = None

    @property
    def is_for_browser(self) -> bool:
        return self.gate.actions == ev.TOOL_OUTCOMES

    @property
    def is_answered(self) -> bool:
        return self.answer is not None and self.answer.action is not None

    @property
    def status(self) -> str:
        """One of "open", "approved", "denied", "answered", "expired" and "interrupted"."""
        if self.answer is None:
            return "open"
        if answers_a_question(self.gate, self.answer):
            return "answered"
        return state_after(self.answer)

    def fields(self) -> dict[str, object]:
        """All that a page needs to ask it, and to say what came of it."""
        gate, answer = self.gate, self.answer
        return {
            "status": self.status,
            "title": gate.title,
            "body": gate.body,
            "actions": gate.actions,
            "arguments": for_browser(gate.arguments),
            "editable": gate.editable,
            "rememberAs": gate.remember_as,
            "deadline": gate.deadline,
            "answer": answer
            and {
                "action": answer.action,
                "text": answer.text,
                "by": answer.by,
                "arguments": for_browser(answer.arguments),
            },
        }


@dataclass(eq=False, kw_only=True)
class Tool(Part):
    """A call, a question, or a call with the question that holds it back."""

    id: str
    node: CallNode | None = None
    question: Question | None = None
    # The gate at which the call waits for a browser to run it.
    errand: Question | None = None
    # The stored result's content.
    content: list[Text | File] = field(default_factory=list)
    # A message is still to bring the result of a tool that has finished.
    expects_result: bool = False

    @property
    def name(self) -> str:
        own = self.node and self.node.call.name
        return own or (self.errand.gate.title if self.errand else "approval")

    @property
    def input(self) -> object:
        if self.errand is not None:
            return self.errand.gate.arguments or {}
        if self.node is not None and self.node.call.name:
            arguments = self.node.call.arguments
            return {} if arguments is None else arguments
        gate = self.question.gate if self.question else None
        return {"title": gate.title, "body": gate.body, "actions": gate.actions} if gate else {}

    @property
    def phase(self) -> Phase:
        if self.errand is not None and self.errand.answer is None:
            return "in browser"
        asked = self.question.status if self.question else None
        if asked == "open":
            return "asking"
        if self.node is None or self._is_question_alone:
            return self._phase_with_no_call(asked)
        call = self.node.call
        if call.state == "done" and not (call.result is None and self.expects_result):
            return "done"
        if call.state == "denied" and asked == "denied":
            return "denied"
        under_way = call.state in ("requested", "waiting", "approved", "running", "done")
        if under_way or (call.state == "denied" and asked == "answered" and self.expects_result):
            return "approved" if asked in ("approved", "answered") else "running"
        return "failed"

    @property
    def _is_question_alone(self) -> bool:
        """Its gate may have named a call which no model asked for, and which never ran."""
        call = self.node.call if self.node else None
        return call is None or (not call.name and call.state == "never_started")

    def _phase_with_no_call(self, asked: str | None) -> Phase:
        if self.errand is not None and self.errand.answer is not None:
            return "done" if self.errand.answer.action == ev.TOOL_OUTPUT else "failed"
        if asked == "denied":
            return "denied"
        return "done" if asked in ("approved", "answered") else "failed"

    @property
    def result_text(self) -> str | None:
        """The stored result, or else what the browser sent."""
        if self.node is not None and self.node.call.result is not None:
            return self.node.call.result.text
        return self.errand.answer.text if self.errand and self.errand.answer else None

    @property
    def output(self) -> object:
        """For the phase "done"."""
        if self.errand and self.errand.answer and self.errand.answer.action == ev.TOOL_OUTPUT:
            return parsed(self.errand.answer.text or "null", any_value=True)
        if (text := self.result_text) is not None:
            return parsed(text)
        if self._is_question_alone and self.question and (answer := self.question.answer):
            return {"action": answer.action, "text": answer.text, "by": answer.by}
        return None

    @property
    def error(self) -> str:
        """For the phases "denied" and "failed": the result, or what stands in for it."""
        answer = next((q.answer for q in (self.errand, self.question) if q and q.answer), None)
        if self.node is None:
            assert answer is not None
            return self.result_text or explain(state_after(answer), answer)
        call = self.node.call
        # An application's own words may call an expired gate a denial.
        closed = call.state in ("expired", "interrupted")
        return call.explanation if closed else self.result_text or call.explanation
