import asyncio

import pytest

import harness_replay as hr
from harness_replay.journal import catalog
from tests.cli.conftest import cli, objects
from tests.looprig.stores import FENCE, GATE, IN_TURN, SESSION, GoStore, event


async def test_a_gate_is_listed_answered_once_and_then_gone(store, gate):
    listed = await cli("gates", store)
    assert gate.id in listed.stdout and "Refund $40?" in listed.stdout
    assert "4242" not in listed.stdout
    assert [found["id"] for found in objects((await cli("gates", store, "--json")).stdout)] == [
        gate.id
    ]
    refused = await cli("answer", store, "chat", gate.id, "maybe")
    assert refused.exit_code == 1 and "'approve', 'deny'" in refused.stderr
    for _ in range(2):
        options = ("--by", "ops", "--text", "fine", "--answer-id", "a1", "--json")
        (won,) = objects((await cli("answer", store, "chat", gate.id, "approve", *options)).stdout)
        assert (won["action"], won["by"], won["text"]) == ("approve", "ops", "fine")
    late = await cli("answer", store, "chat", gate.id, "deny")
    assert late.exit_code == 1 and "'ops'" in late.stderr
    assert (await cli("gates", store, "chat")).stdout == "no open gates\n"


async def test_an_answer_and_an_interrupt_reach_a_live_writer(store, harness):
    async with asyncio.timeout(60), harness.session("chat") as session:
        with pytest.raises(hr.TurnInterruptedError):
            async with session.turn("Go") as turn:
                gate = await turn.open_gate("k", "Sure?")
                assert (await cli("answer", store, "chat", gate.id, "deny")).exit_code == 0
                assert (await turn.ask("k", "Sure?")).action == "deny"
                command = asyncio.create_task(cli("interrupt", store, "chat", "--json"))
                await asyncio.Event().wait()
        assert objects((await command).stdout) == [{"session_id": "chat", "interrupted": True}]
    assert (await cli("interrupt", store, "chat")).stdout == "no open turn to interrupt\n"


async def test_a_looprig_gate_is_listed_past_a_damaged_session_and_cannot_be_answered(tmp_path):
    go = GoStore(tmp_path).write(event("GateOpened", gate={"id": GATE}, **IN_TURN))
    GoStore(tmp_path, session=GATE).write(FENCE, b"{")
    listed = await cli("gates", go.target)
    assert GATE in listed.stdout and listed.stderr.startswith("warning: ")
    refused = await cli("answer", go.target, SESSION, GATE, "Approve", "--json")
    assert objects(refused.stderr)[0]["error"] == "ReadOnlyError"


async def test_ls_shows_who_is_running_waiting_or_stuck(store, harness, gate, monkeypatch):
    monkeypatch.setattr(catalog, "IDS_PER_PAGE", 2)

    async def listed(*options):
        found = objects((await cli("ls", store, "--json", *options)).stdout)
        return [(info["id"], info["state"]) for info in found]

    async with harness.session("quiet"):
        pass
    async with harness.session("left") as session:
        await session.publish(hr.TurnStarted(turn_id="t", loop_id="main"))
    async with harness.session("busy") as session, session.turn("Go"):
        states = [("busy", "running"), ("chat", "waiting"), ("left", "stuck"), ("quiet", "idle")]
        assert await listed() == states
        assert await listed("--state", "stuck", "--state", "waiting") == states[1:3]
        assert await listed("--limit", 3) == states[:3]
        assert await listed("--recent", "--limit", 1) == states[:1]
        rows = (await cli("ls", store)).stdout.splitlines()[1:]
        assert [tuple(row.split()[:2]) for row in rows] == states


async def test_an_answer_edits_arguments_and_allows_a_tool_always(store, harness):
    terms = {"arguments": {"order": 7, "amount": 40}, "editable": ["amount"]}
    async with harness.session("chat") as session:
        gate = await session.open_gate("k", "Refund?", remember_as="refund", **terms)
    approve = ("answer", store, "chat", gate.id, "approve", "--json", "--arguments")
    assert [(await cli(*approve, bad)).exit_code for bad in ("[25]", '{"order": 8}')] == [2, 1]
    (resolved,) = objects((await cli(*approve, '{"amount": 25}', "--always")).stdout)
    assert resolved["arguments"] == {"order": 7, "amount": 25}
    async with harness.session("chat") as session:
        assert session.always_allowed == ["refund"]


async def test_a_body_that_only_repeats_the_arguments_is_shown_once(store, harness):
    async with harness.session("chat") as session:
        for key, body in (("same", '{"order": 7}'), ("other", '{"order": 8}')):
            await session.open_gate(key, "Refund?", body, arguments={"order": 7})
    printed = (await cli("gates", store)).stdout
    assert (printed.count('{"order": 7}'), printed.count('{"order": 8}')) == (2, 1)
