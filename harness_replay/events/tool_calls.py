"""The part of the state machine that says what became of a tool call.

    requested ──▶ waiting ──▶ approved ──▶ running ──▶ done, failed or unknown
        │            │            │
        │            └──▶ denied, expired or interrupted
        └─────────────────────────┴──▶ never_started

A call with no gate goes from `requested` straight to `running`, or to `done` or `failed` if the
journal is told only its result. Only a call that started can be `unknown`.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import msgspec

from harness_replay.events import types as ev
from harness_replay.events.messages import ToolResultBlock

ToolState = Literal[
    "requested",
    "waiting",
    "approved",
    "denied",
    "expired",
    "interrupted",
    "never_started",
    "running",
    "done",
    "failed",
    "unknown",
]
ToolStatus = Literal["requested", "running", "done", "failed", "unknown"]
Trigger = Literal[
    "gate opened",
    "gate approved",
    "gate denied",
    "gate expired",
    "gate interrupted",
    "started",
    "finished done",
    "finished failed",
    "finished unknown",
    "put off",
    "result",
    "error result",
    "question settled",
    "turn ended",
]

_ANY: tuple[ToolState, ...] = get_args(ToolState)
# A gate closed without letting the call run.
REFUSED: tuple[ToolState, ...] = ("denied", "expired", "interrupted")
NOT_STARTED: tuple[ToolState, ...] = ("requested", "waiting", "approved", "never_started", *REFUSED)
# Something is still to happen to the call.
UNDER_WAY: tuple[ToolState, ...] = ("requested", "waiting", "approved", "running")
_AWAITS_RESULT: tuple[ToolState, ...] = ("requested", "approved", "never_started", "running")

# For each trigger, the states that it moves and where to. It leaves any other state as it is.
TRANSITIONS: dict[Trigger, dict[ToolState, ToolState]] = {
    # From "done" too: a tool may run only to say that it needs approval.
    "gate opened": dict.fromkeys((*NOT_STARTED, "done"), "waiting"),
    "gate approved": {"waiting": "approved"},
    "gate denied": {"waiting": "denied"},
    "gate expired": {"waiting": "expired"},
    "gate interrupted": {"waiting": "interrupted"},
    "started": dict.fromkeys(_ANY, "running"),
    "finished done": dict.fromkeys(_ANY, "done"),
    "finished failed": dict.fromkeys(_ANY, "failed"),
    "finished unknown": dict.fromkeys(_ANY, "unknown"),
    # It is still under way: it goes on when its turn does.
    "put off": {},
    # A result that only reports a refusal, a failure or a doubt does not change those.
    "result": dict.fromkeys(_AWAITS_RESULT, "done"),
    "error result": dict.fromkeys((*_AWAITS_RESULT, "done"), "failed"),
    # The gate offered no "approve", so the result says what the application made of its answer.
    "question settled": {"denied": "requested"},
    "turn ended": {
        "requested": "never_started",
        "approved": "never_started",
        "waiting": "interrupted",
        "running": "unknown",
    },
}

_NEVER_STARTED = "Not run: the call was never started."
_UNKNOWN = (
    "Outcome unknown: the tool may or may not have run. "
    "Do not assume that it succeeded, and do not repeat it without asking."
)
_EXPLANATIONS: dict[ToolState, str] = {
    "requested": _NEVER_STARTED,
    "waiting": "Not run: the call is waiting for an answer.",
    "approved": "Not run: the call was approved, but it has not started.",
    "denied": "Not run: the call was denied, not approved.",
    "expired": "Not run: nobody approved the call (expired).",
    "interrupted": "Not run: nobody approved the call (interrupted).",
    "never_started": _NEVER_STARTED,
    "running": _UNKNOWN,
    "unknown": _UNKNOWN,
    "done": "The tool ran to its end, but its result is not part of this conversation.",
    "failed": "The tool ran and failed.",
}
_STATUSES: dict[ToolState, ToolStatus] = {status: status for status in get_args(ToolStatus)}


@dataclass
class ToolCall:
    """A call that a model asked for, or that `Turn.once` or `Turn.repeatable` made.

    `state` says exactly what became of it. `status` is coarser: a call that has not run is
    "requested", or "failed" once a result has told the model so. `gate` is the latest gate that
    held it back, and `answer` is how that gate closed.
    """

    id: str
    name: str
    arguments: Any = None
    status: ToolStatus = "requested"
    result: ToolResultBlock | None = None
    key: str | None = None
    state: ToolState = field(default="requested", compare=False)
    gate: ev.Gate | None = field(default=None, repr=False, compare=False)
    answer: ev.GateResolved | None = field(default=None, repr=False, compare=False)

    @property
    def explanation(self) -> str:
        """What is known of the call, in the words that a model reads in place of a result."""
        return explain(self.state, self.answer)

    @property
    def edits(self) -> dict[str, Any]:
        """The arguments that the approver changed, with their new values."""
        return edits_of(self.gate, self.answer) if self.gate and self.answer else {}


def edits_of(gate: ev.Gate, answer: ev.GateResolved) -> dict[str, Any]:
    asked, approved = gate.arguments or {}, answer.arguments or {}
    return {name: value for name, value in approved.items() if value != asked.get(name)}


def remark(gate: ev.Gate | None, answer: ev.GateResolved | None, result_text: str) -> str | None:
    """What a model reads after a call's result: the edits, and a note that the result lacks."""
    if gate is None or answer is None or answer.action in (ev.FREE_ANSWER, *ev.TOOL_OUTCOMES):
        return None
    lines = []
    if edits := edits_of(gate, answer):
        changed = msgspec.json.encode(edits).decode()
        lines.append(f"The person who approved this call changed its arguments: {changed}")
    if answer.text and not (answer.text in result_text and not answer.approved):
        verb = "approved" if answer.approved else "did not approve"
        lines.append(f"Note from the person who {verb} this call: {answer.text}")
    return "\n".join(lines) or None


def explain(state: ToolState, answer: ev.GateResolved | None = None) -> str:
    """What a model reads in place of the result of a call in this state.

    `answer` is how the call's gate closed, if it had one. It adds the reason for a denial.
    """
    if state == "denied" and answer is not None and answer.text:
        said = (
            "was not approved. Answer" if answer.action == ev.FREE_ANSWER else "was denied. Reason"
        )
        return f"Not run: the call {said}: {answer.text}"
    return _EXPLANATIONS[state]


def fire(call: ToolCall, trigger: Trigger) -> None:
    call.state = TRANSITIONS[trigger].get(call.state, call.state)
    reported = call.result is not None and call.state in REFUSED
    call.status = _STATUSES.get(call.state, "failed" if reported else "requested")


def trigger_of(answer: ev.GateResolved) -> Trigger:
    if answer.action in ev.TOOL_OUTCOMES:
        return "finished done" if answer.action == ev.TOOL_OUTPUT else "finished failed"
    if answer.action is not None:
        return "gate approved" if answer.approved else "gate denied"
    return "gate expired" if answer.reason == "expired" else "gate interrupted"


def answers_a_question(gate: ev.Gate, answer: ev.GateResolved) -> bool:
    """The gate asked for no approval, and the person did not refuse to answer."""
    return ev.APPROVE not in gate.actions and answer.action not in (None, ev.DENY)


def state_after(answer: ev.GateResolved) -> ToolState:
    """The state in which an answer leaves the call that waited for it."""
    return TRANSITIONS[trigger_of(answer)]["waiting"]
