import json
from datetime import UTC, datetime

import pytest

import harness_replay as hr
from tests.looprig.stores import (
    FENCE,
    GATE,
    IN_TURN,
    LOOP,
    NIL,
    OTHER_LOOP,
    SESSION,
    STEP,
    body,
    envelope,
    event,
    outcome,
    read,
    said,
)

GO_GATE = {
    "id": GATE,
    "resolver": "loop",
    "subject": {"tool_execution_id": STEP, "tool_use_id": "c1"},
    "prompt": {"title": "Run?", "body": "rm", "controls": [{"action": "Approve"}]},
}


def raw_event(more):
    """An event with JSON that `json.dumps` would not write."""
    return envelope("event", "id", json.dumps(body("SessionIdle")).encode()[:-1] + more + b"}")


def step(*blocks):
    return event("StepDone", messages=[{"role": "assistant", "blocks": blocks}], **IN_TURN)


async def only_event(go, payload, **options):
    ((found, _),), error = await read(go.write(payload).target, view="internal", **options)
    assert error is None
    return found


async def test_a_conversation_folds_with_no_message_twice_and_none_missing(go):
    call = {"type": "tool_use", "ID": "c1", "Name": "Bash", "Input": {"id": 1, "ID": 2}}
    go.write(
        event("LoopStarted", loop_id=LOOP, agent_name="cook", cause={"loop_id": OTHER_LOOP}),
        event("TurnStarted", message=said("user", "Go"), **IN_TURN),
        event("GateOpened", gate=GO_GATE, **IN_TURN),
        event(
            "StepDone",
            messages=[
                {"role": "assistant", "blocks": [call]},
                said("tool", "no", tool_use_id="c1", is_error=True),
            ],
            **IN_TURN,
        ),
        event("TurnFoldedInto", message=said("user", "Also"), **IN_TURN),
        event("StepDone", messages=[said("assistant", "Done")], **IN_TURN),
        event("TurnDone", message=said("assistant", "Done"), **IN_TURN),
    )
    transcript = hr.Transcript((await read(go.target, view="public"))[0])
    assert transcript.messages() == [
        hr.Message.user("Go"),
        hr.Message("assistant", [hr.ToolCallBlock("c1", "Bash", {"id": 1, "ID": 2})]),
        hr.Message.tool_result("c1", "no", is_error=True),
        hr.Message.user("Also"),
        hr.Message.assistant("Done"),
    ]
    assert [turn.status for turn in transcript.turns] == ["done"]
    loop = transcript.loops[LOOP]
    assert (loop.name, loop.parent_loop_id) == ("cook", OTHER_LOOP)
    gate = transcript.open_gates[GATE]
    assert (gate.title, gate.body, gate.actions) == ("Run?", "rm", ("Approve",))
    assert (gate.key, gate.tool_call_id, gate.loop_id) == (STEP, "c1", LOOP)
    async with hr.connect(go.target) as harness:
        types = [record.type async for record in harness._journals.stored(SESSION, 5, 6)]
    assert types == ["TurnFoldedInto", "StepDone"]


async def test_every_kind_of_block(go):
    nested = {"type": "tool_result", "is_error": True, "content": [{"type": "text", "Text": "in"}]}
    found = await only_event(
        go,
        step(
            {"type": "refusal", "Text": "no"},
            {"type": "thinking", "Thinking": "hm", "Signature": "s"},
            {"type": "image", "MediaType": "image/png", "Source": {"URL": "u", "Data": None}},
            {"type": "audio", "MediaType": "audio/wav", "Data": "AP8="},
            {"type": "document", "MediaType": "text/plain", "Name": "a", "Text": "hi"},
            {"type": "tool_result", "tool_use_id": "c", "content": [nested]},
            {"type": "tool_use", "ID": "c", "Name": "n", "Input": ["\ud83d", "🍲", 2**53 + 1]},
        ),
    )
    assert found.messages[0].blocks == [
        hr.TextBlock("no"),
        hr.ThinkingBlock("hm", "s"),
        hr.MediaBlock("image/png", url="u"),
        hr.MediaBlock("audio/wav", b"\x00\xff"),
        hr.MediaBlock("text/plain", b"hi", name="a"),
        hr.ToolResultBlock("c", [hr.TextBlock("in")], is_error=True),
        hr.ToolCallBlock("c", "n", ["\ufffd", "🍲", 2**53 + 1]),
    ]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (
            {"reason": "answered", "action": "answer", "audit": {"data": {"answer_preview": "a"}}},
            ("answered", "answer", "a", None),
        ),
        (
            {"reason": "policy_response", "action": "Deny", "source": {"kind": "policy"}},
            ("answered", "Deny", None, "policy"),
        ),
        ({"reason": "owner_closed"}, ("abandoned", None, None, None)),
    ],
)
async def test_resolutions(go, fields, expected):
    found = await only_event(go, event("GateResolved", gate_id=GATE, **IN_TURN, **fields))
    assert (found.reason, found.action, found.text, found.by) == expected


async def test_keys_in_any_case_nulls_and_nil_ids(go):
    fields = {"TYPE": "StepDone", "Event_ID": GATE.upper(), "SESSION_id": SESSION, "Visibility": 1}
    fields |= IN_TURN | {"step_id": NIL, "MESSAGES": [{"Role": "assistant", "blocks": None}]}
    payload = envelope("event", GATE, fields, extra=1).replace(b'"kind"', b'"Kind"')
    assert await only_event(go, payload) == hr.StepDone(
        event_id=GATE,
        session_id=SESSION,
        **IN_TURN | {"step_id": None},
        created_at=datetime(1970, 1, 1, tzinfo=UTC),
        visibility="internal",
        messages=[hr.Message("assistant", [])],
    )
    assert await outcome(go.target, view="public") == ([], None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2026-12-31T23:59:59.999999999Z", (2026, 12, 31, 23, 59, 59, 999999)),
        ("2026-01-01T05:30:00.5+05:30", (2026, 1, 1, 0, 0, 0, 500000)),
        ("0001-01-01T00:00:00Z", (1970, 1, 1)),
    ],
)
async def test_times(go, text, expected):
    found = await only_event(go, event(created_at=text))
    assert found.created_at == datetime(*expected, tzinfo=UTC)


async def test_known_types_are_opaque_and_unknown_ones_only_when_asked(go):
    found = await only_event(go, event("WorkspaceRestored", ref="r"))
    assert (type(found), found.type, found.body["ref"]) == (
        hr.UnknownEvent,
        "WorkspaceRestored",
        "r",
    )
    assert (await only_event(go, event("Future"), unknown="keep")).type == "Future"
    assert await outcome(go.target) == ([], (hr.ReplayDecodeError, 1))


BAD_EVENTS = {
    "no event id": envelope("event", GATE, {"type": "SessionIdle", "session_id": SESSION}),
    "nil event id": event(event_id=NIL),
    "event id is no UUID": event(event_id="one"),
    "no session id": event(session_id=None),
    "no type": event(""),
    "later version": event(v=2),
    "later version, hidden": event(v=2, visibility=1),
    "visibility 2": event(visibility=2),
    "visibility true": event(visibility=True),
    "visibility in two cases": event(visibility=1, Visibility=0),
    "visibility twice": raw_event(b',"visibility":1,"visibility":0'),
    "number beyond float64": raw_event(b',"n":1e999'),
    "NaN": raw_event(b',"n":NaN'),
    "bad UTF-8": raw_event(b',"n":"\xff"'),
    "endless nesting": raw_event(b',"n":' + b"[" * 200_000),
    "time with no zone": event(created_at="2026-01-01T00:00:00"),
    "session type in a loop": event(loop_id=LOOP),
    "loop type in no loop": event("LoopIdle"),
    "turn type in no turn": event("TurnDone", loop_id=LOOP),
    "a loop's gate in no loop": event("GateOpened", gate=GO_GATE),
    "gate with no id": event("GateOpened", gate={"resolver": "session"}),
    "internal type marked public": event("HustleStarted"),
    "ephemeral type": event("TokenDelta", **IN_TURN),
    "unknown block": step({"type": "hologram"}),
    "null block": step(None),
    "unknown role": event("StepDone", messages=[said("robot", "hi")], **IN_TURN),
    "empty body": envelope("event", GATE, b""),
    "body is a list": envelope("event", GATE, []),
    "envelope version 2": envelope("fence", "1", {"epoch": 1}, v=2),
    "no envelope version": envelope("fence", "1", {"epoch": 1}, v=None),
    "our own kind": envelope("blob", "1", {"key": "k"}),
    "bad base64": b'{"v":1,"kind":"fence","id":"1","body":"e30!"}',
}


@pytest.mark.parametrize("case", BAD_EVENTS)
async def test_a_bad_event_or_envelope_is_a_decode_error_in_every_view(go, case):
    go.write(event(), BAD_EVENTS[case], event())
    for view in ("public", "records"):
        found = await outcome(go.target, view=view, unknown="keep")
        assert found == ([1], (hr.ReplayDecodeError, 2))


PREPARED = {
    "prepared": body("GatePrepared", gate=GO_GATE, **IN_TURN),
    "payload": {"kind": "open", "data": {"gate_id": GATE, "payload": {"kind": "ask_user"}}},
}


async def test_private_records(go):
    command = {"type": "Interrupt", "command_id": STEP}
    go.write(FENCE, envelope("command", STEP, command), envelope("gate_prepared", "p", PREPARED))
    (fence, intent, prepared) = [record for record, _ in (await read(go.target))[0]]
    assert (fence, intent) == (hr.FenceRecord("1", 1), hr.CommandRecord(STEP, "Interrupt", command))
    assert (prepared.id, prepared.gate.id, prepared.private) == ("p", GATE, {"kind": "ask_user"})
    assert await outcome(go.target, view="internal") == ([], None)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("fence", {"epoch": 1, "more": 1}),
        ("fence", {"epoch": "1"}),
        ("command", {"type": "Interrupt"}),
        ("command", {"type": "Future", "command_id": STEP}),
        ("gate_prepared", PREPARED | {"more": 1}),
        ("gate_prepared", PREPARED | {"payload": None}),
    ],
)
async def test_a_bad_private_body_fails_the_record_view_alone(go, kind, fields):
    go.write(envelope(kind, "1", fields), event())
    assert await outcome(go.target) == ([], (hr.ReplayDecodeError, 1))
    assert await outcome(go.target, view="internal") == ([2], None)


async def test_a_loop_view_keeps_session_events_and_session_gates(go):
    go.write(
        event(loop_id=NIL),
        event("LoopIdle", loop_id=OTHER_LOOP),
        event("LoopIdle", loop_id=LOOP),
        event("GateOpened", gate={"id": GATE, "resolver": "session"}),
    )
    assert await outcome(go.target, view="public", loop=LOOP) == ([1, 3, 4], None)
    assert await outcome(go.target, view="public", loop=NIL) == ([1, 2, 3, 4], None)
