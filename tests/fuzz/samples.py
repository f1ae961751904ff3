"""Valid inputs to start from, with every kind of record."""

import json
from datetime import timedelta

import msgspec

import harness_replay as hr
from harness_replay.live import signals
from tests.looprig.stores import GATE, IN_TURN, LOOP, STEP, body, said
from tests.support.events import Note, Ping

SESSION = "chat"


async def lookup(order):
    return {"order": order}


async def record_session(harness):
    """A finished turn, and a paused one with a tool's outcome and a sub-agent's open gate."""
    blocks = [
        hr.ThinkingBlock("Hm", "signed"),
        hr.MediaBlock("image/png", b"\0\xff"),
        hr.ToolCallBlock("c1", "lookup", {"order": 7}),
    ]
    async with harness.session(SESSION) as session:
        await session.publish(hr.SessionStarted(title="Shop"), Note(text="é", data=[1.5, None]))
        async with session.turn("Hello", turn_id="t1") as turn:
            await turn.step("Hi")
        step = (await harness.latest(SESSION, 2))[0].event
        await session.publish(hr.MessagesRetracted(event_ids=[step.event_id]))
        async with session.turn("Refund", turn_id="t2", retry_of="t1") as turn:
            messages = [hr.Message("assistant", blocks), hr.Message.tool_result("c1", "found")]
            await turn.step(messages, key="intro")
            await turn.once("lookup", lookup, 7, tool_call_id="c1")
            gate = await turn.open_gate("why", "Why?", actions=["answer"], private={"card": 1})
            await session.answer(gate.id, "answer", text="Broken", by="ops")
            async with turn.subagent("helper", "Check") as helper:
                await helper.open_gate("go", "Go?", tool_call_id="c1", deadline=timedelta(days=9))


def go_bodies():
    gate = {
        "id": GATE,
        "resolver": "loop",
        "subject": {"tool_execution_id": STEP, "tool_use_id": "c1"},
        "prompt": {"title": "Run?", "body": "ls", "controls": [{"action": "Approve"}]},
    }
    blocks = [
        {"type": "thinking", "Thinking": "Hm", "Signature": "s"},
        {"type": "image", "MediaType": "image/png", "Source": {"Data": "AP8="}},
        {"type": "tool_use", "ID": "c1", "Name": "Bash", "Input": {"n": 1}},
        {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "Text": "ok"}]},
    ]
    prepared = {
        "prepared": body("GatePrepared", gate=gate, **IN_TURN),
        "payload": {"kind": "open", "data": {"payload": {"card": 1}}},
    }
    messages = [{"role": "assistant", "blocks": blocks}, said("tool", "no", tool_use_id="c1")]
    at = "2026-12-31T23:59:59.999999999+01:00"
    records = [
        ("fence", {"epoch": 1}),
        ("event", body("SessionStarted", created_at=at, config={"model": "m"})),
        ("command", {"type": "UserInput", "command_id": STEP, "blocks": blocks[:2]}),
        ("event", body("LoopStarted", loop_id=LOOP, agent_name="cook")),
        ("event", body("TurnStarted", message=said("user", "Go"), **IN_TURN)),
        ("gate_prepared", prepared),
        ("event", body("GateOpened", gate=gate, **IN_TURN)),
        ("event", body("GateResolved", gate_id=GATE, action="Approve", **IN_TURN)),
        ("event", body("StepDone", messages=messages, **IN_TURN)),
        ("event", body("HustleStarted", visibility=1)),
        ("event", body("TurnFailed", err={"message": "no"}, **IN_TURN)),
    ]
    return "".join(f"{kind} {json.dumps(fields)}\n" for kind, fields in records).encode()


def _live(event):
    return signals.encode(signals.Live(0, msgspec.Raw(signals.encode(event))))


_PLACE = {"loop_id": "main", "turn_id": "t", "step_id": "s"}
_MESSAGES = [
    signals.WAKE,
    signals.CHECK_INBOX,
    _live(hr.TokenDelta(text="Hello", **_PLACE)),
    _live(hr.TokenDelta(text="lo é", offset=3, **_PLACE)),
    signals.SEND_DRAFTS,
    _live(hr.DraftDiscarded(**_PLACE)),
    _live(Ping(text="hi")),
    _live(Note(text="durable, so it is not to be believed")),
]
RELAY_FRAMES = b"Hpeer\n+chat\nR\n%b-chat\n" % b"".join(b"Mchat\t%b\n" % m for m in _MESSAGES)
