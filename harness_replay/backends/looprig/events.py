"""Go's events as ours, where we have one of the same meaning, and else as opaque events."""

from typing import Any

from harness_replay.backends.looprig.fields import Fields
from harness_replay.backends.looprig.messages import message
from harness_replay.events import types as ev
from harness_replay.events.base import Event, UnknownEvent
from harness_replay.events.registry import UnregisteredTypeError

_SESSION_TYPES = """
    SessionStarted SessionActive SessionIdle SessionStopped RestoreStarted RestoreDone
    RestoreErrored ConfigurationAdopted WorkspaceCheckpointed WorkspaceRestored ActiveLoopChanged
    DelegateDeliveryStateChanged WorkflowActivity HustleStarted HustleCompleted HustleFailed
"""
_LOOP_TYPES = """
    LoopStarted LoopIdle DelegateRequestAccepted LoopRestoreTombstoned LoopInferenceChanged
    LoopModeChanged LoopExternalToolsetChanged ForeignSessionBound LoopAgentSessionBound
    TurnRejected InputCancelled ContextMeasured CompactionCommitted CompactionRejected
    CompactWaiterResolved CompactWaiterRejected ProcessStarted ProcessBackgrounded
    ProcessCompleted ProcessStopRequested ProcessLost
"""
_TURN_TYPES = """
    TurnStarted TurnFoldedInto StepDone TurnDone TurnFailed TurnInterrupted PermissionRequested
    PermissionDecided UserInputRequested PermissionReviewStarted PermissionReviewCompleted
"""
_GATE_TYPES = "GatePrepared GateOpened GateResolved"
_EPHEMERAL_TYPES = """
    TokenDelta ToolCallStarted ToolCallCompleted InputQueued ContextPressure CompactionStarted
    IntegrationStatus
"""
_SCOPES = {
    name: scope
    for scope, names in {
        "session": _SESSION_TYPES,
        "loop": _LOOP_TYPES,
        "turn": _TURN_TYPES,
        "gate": _GATE_TYPES,
        "ephemeral": _EPHEMERAL_TYPES,
    }.items()
    for name in names.split()
}
_ALWAYS_INTERNAL = ("Hustle", "PermissionReview")


def event(body: Fields, *, keep_unknown: bool) -> Event:
    name = body.text("type")
    header = header_of(body)
    if name not in _SCOPES and not keep_unknown:
        raise UnregisteredTypeError(
            f"the event type {name[:256]!r} is unknown; connect with unknown='keep' to read it"
        )
    match name:
        case "SessionStarted":
            metadata = {key: item for key in ("config", "manifest") if (item := body.value(key))}
            return ev.SessionStarted(metadata=metadata, **header)
        case "SessionStopped":
            return ev.SessionStopped(**header)
        case "LoopStarted":
            return ev.LoopStarted(
                name=body.text("agent_name") or body.text("display_name") or None,
                parent_loop_id=body.object("cause").uuid("loop_id"),
                tool_call_id=body.text("parent_tool_use_id") or None,
                **header,
            )
        case "TurnStarted":
            prompt = body.object("message")
            return ev.TurnStarted(message=message(prompt) if prompt.stored else None, **header)
        case "TurnFoldedInto":  # A user's message that joins a running turn.
            prompt = body.object("message")
            return ev.StepDone(messages=[message(prompt)] if prompt.stored else [], **header)
        case "StepDone":
            return ev.StepDone(messages=[message(m) for m in body.objects("messages")], **header)
        case "TurnDone":  # Its message only repeats the last step's.
            return ev.TurnDone(**header)
        case "TurnFailed":
            error = body.object("err")
            return ev.TurnFailed(error=error.text("message") or error.text("kind"), **header)
        case "TurnInterrupted":
            return ev.TurnInterrupted(**header)
        case "GateOpened":
            return ev.GateOpened(gate=gate(body, header), **header)
        case "GateResolved":
            return _resolution(body, header)
    return UnknownEvent(tag=name, body=body.stored, **header)


def header_of(body: Fields) -> dict[str, Any]:
    """The fields that every event of ours has."""
    if not body.text("type"):
        raise ValueError("its type is missing")
    if (version := body.integer("v")) not in (0, 1):
        raise ValueError(f"its event version is {version}; a later release may read it")
    if (visibility := body.integer("visibility")) not in (0, 1):
        raise ValueError(f"its visibility, {visibility}, is neither 0 nor 1")
    header = {
        "event_id": body.required_uuid("event_id"),
        "session_id": body.required_uuid("session_id"),
        "loop_id": body.uuid("loop_id"),
        "turn_id": body.uuid("turn_id"),
        "step_id": body.uuid("step_id"),
        "created_at": body.time("created_at"),
        "visibility": "internal" if visibility else "public",
    }
    _check_place(body, header)
    return header


def _check_place(body: Fields, header: dict[str, Any]) -> None:
    """Views go by ids and visibility alone, so those must agree with the type, as Go demands."""
    name = body.text("type")
    scope = _SCOPES.get(name)
    if scope == "gate":
        owner = body if name == "GateResolved" else body.object("gate")
        scope = None if owner.text("resolver") == "session" else "turn"
    if scope == "ephemeral":
        raise ValueError(f"{name} is an ephemeral type, which a ledger cannot hold")
    if scope == "session" and (header["loop_id"] or header["turn_id"] or header["step_id"]):
        raise ValueError(f"{name} is session-scoped, yet it names a loop, turn or step")
    if scope in ("loop", "turn") and not header["loop_id"]:
        raise ValueError(f"{name} lacks its loop_id")
    if scope == "turn" and not header["turn_id"]:
        raise ValueError(f"{name} lacks its turn_id")
    if name in _SCOPES and name.startswith(_ALWAYS_INTERNAL) and header["visibility"] == "public":
        raise ValueError(f"{name} must be internal, yet it is marked public")


def gate(body: Fields, header: dict[str, Any]) -> ev.Gate:
    """With no deadline: Go's timeout is a timer of its writer, and the ledger shows its effect."""
    fields = body.object("gate")
    subject, prompt = fields.object("subject"), fields.object("prompt")
    gate_id = fields.required_uuid("id")
    return ev.Gate(
        id=gate_id,
        key=subject.uuid("tool_execution_id") or gate_id,
        session_id=header["session_id"],
        loop_id=header["loop_id"],
        turn_id=header["turn_id"],
        title=prompt.text("title"),
        body=prompt.text("body") or prompt.text("origin"),
        actions=tuple(control.text("action") for control in prompt.objects("controls")),
        tool_call_id=subject.text("tool_use_id") or None,
    )


def _resolution(body: Fields, header: dict[str, Any]) -> ev.GateResolved:
    unanswered = body.text("reason") in ("abandoned", "owner_closed", "restore_unavailable")
    return ev.GateResolved(
        gate_id=body.required_uuid("gate_id"),
        action=None if unanswered else body.text("action") or None,
        text=body.object("audit").object("data").text("answer_preview") or None,
        by=body.object("source").text("kind") or None,
        reason="abandoned" if unanswered else "answered",
        **header,
    )
