import re

import harness_replay as hr
from harness_replay.cli.lines import BRIEF_CHARS, BRIEF_LINES, brief
from tests.cli.conftest import Note, cli, objects
from tests.looprig.stores import (
    GATE,
    IN_TURN,
    SAMPLES,
    SESSION,
    GoStore,
    event,
    needs_samples,
    said,
)


async def shown(*args):
    result = await cli("show", *args)
    assert (result.exit_code, result.stderr) == (0, "")
    return re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC", "TIME", result.stdout)


async def test_a_conversation_with_everything_in_it(store, harness):
    async def refund():
        return "private result"

    async with harness.session("chat") as session:
        await session.publish(Note(text="outside"), Note(text="hidden", visibility="internal"))
        async with session.turn("Refund order 7") as turn:
            call = hr.ToolCallBlock("c1", "lookup", {"order": 7})
            await turn.step(hr.Message("assistant", [hr.TextBlock("Checking.\nuser  no"), call]))
            async with turn.subagent("find", "Find it", name="clerk") as clerk:
                await clerk.step("Paid.")
            await turn.step(hr.Message.tool_result("c1", "Paid, $40."))
            mistake = hr.StepDone(messages=[hr.Message.assistant("Wrong")])
            await turn.publish(mistake)
            await session.publish(hr.MessagesRetracted(event_ids=[mistake.event_id]))
            first = await turn.open_gate("ok", "Refund $40?")
            await session.answer(first.id, "approve", by="ops")
            await turn.once("pay", refund)
        async with session.turn("And order 8") as turn:
            gate = await turn.open_gate("ok", "Refund $5?", "Order 8", private="4242")
    assert (
        await shown(store, "chat")
        == f"""\
Session chat
event      acme.note {{"text": "outside"}}

Turn 1  TIME
user       Refund order 7
assistant  Checking.
           user  no
call       lookup({{"order": 7}})
  │ Sub-agent turn 1  clerk · TIME
  │ user       Find it
  │ assistant  Paid.
result     Paid, $40.
gate       Refund $40?
answer     approve (by ops)
tool       refund started (key pay)
tool       pay: done

retracted  the messages of 1 earlier event(s)

Turn 2  TIME · paused
user       And order 8
gate       Refund $5? (no answer yet)
turn       paused

Waiting for an answer
gate id    {gate.id}
question   Refund $5?
           Order 8
actions    approve | deny
"""
    )
    (whole,) = objects(await shown(store, "chat", "--json"))
    assert [turn["status"] for turn in whole["turns"]] == ["done", "done", "paused"]
    assert [call["name"] for call in whole["turns"][0]["tool_calls"]] == ["lookup", "refund"]
    assert [found["id"] for found in whole["open_gates"]] == [gate.id]
    assert "Refund" not in await shown(store, "chat", "--loop", clerk.loop_id)


async def test_a_call_comes_before_its_gate_though_go_stores_it_after(tmp_path):
    request = {"role": "assistant", "blocks": [{"type": "tool_use", "ID": "c", "Name": "Bash"}]}
    go = GoStore(tmp_path).write(
        event("TurnStarted", message=said("user", "Go"), **IN_TURN),
        event("GateOpened", gate={"id": GATE, "prompt": {"title": "Run?"}}, **IN_TURN),
        event("PermissionRequested", **IN_TURN),
        event("GateResolved", gate_id=GATE, action="Approve", **IN_TURN),
        event("StepDone", messages=[request, said("tool", "x" * 999, tool_use_id="c")], **IN_TURN),
    )
    lines = (await shown(go.target, SESSION)).splitlines()[3:]
    assert [line.split()[0] for line in lines] == ["user", "call", "gate", "answer", "result"]
    assert lines[-1].endswith("x… (399 more characters)")
    full = await shown(go.target, SESSION, "--full")
    assert "x" * 999 in full and "PermissionRequested" in full


def test_the_limits_of_brief_text():
    for text, more in (("x" * BRIEF_CHARS, "x"), ("\n".join("x" * BRIEF_LINES), "\nx")):
        assert brief(text) == text
        assert brief(text + more) == f"{text}… ({len(more)} more characters)"


async def test_damage_ends_the_intact_part_and_no_gate_is_called_open(tmp_path):
    go = GoStore(tmp_path).write(
        event("TurnStarted", message=said("user", "Hello"), **IN_TURN),
        event("GateOpened", gate={"id": GATE}, **IN_TURN),
        b"{",
    )
    result = await cli("show", go.target, SESSION)
    assert "Hello" in result.stdout and "Waiting" not in result.stdout
    assert result.exit_code == 1 and "seq 3 " in result.stderr


async def test_a_terminal_wraps_under_the_label(store, harness, monkeypatch):
    async with harness.session("s") as session, session.turn("word 漢字 " * 30):
        pass
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("COLUMNS", "40")
    rows = re.sub("\x1b\\[[0-9;]*m", "", await shown(store, "s")).splitlines()[3:]
    assert " ".join(row[11:] for row in rows).split() == ["word", "漢字"] * 30
    assert max(len(row) + row.count("漢") + row.count("字") for row in rows) <= 40


@needs_samples
async def test_the_real_run_ends_at_its_open_approval():
    text = await shown(f"looprig:{SAMPLES}/real-run", "2c2c853a-1cab-426c-8d56-8e601015fe70")
    assert text.count("Lentil soup it is") == 1
    assert text.index("StartAgent") < text.index("  │ assistant  Flatbread.")
    assert text.endswith("actions    Approve | Approve always for this workspace | Deny\n")
