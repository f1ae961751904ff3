"""`work`, `send` and `retry` as commands, and workers that are restarted or killed."""

import asyncio
import re
import signal
from collections import defaultdict

import pytest

import harness_replay as hr
from tests.cli.conftest import cli, objects
from tests.worker.shop import texts, types, until


async def test_a_rolling_restart_finishes_every_conversation(shared_target, connect, work, ledger):
    harness, sessions = await connect(shared_target), [f"chat-{n}" for n in range(50)]
    workers = await asyncio.gather(*(work(shared_target, "conversation") for _ in range(3)))
    ledger.touch()
    for prompt in "012":
        await asyncio.gather(*(harness.send(id_, prompt, turn_id=prompt) for id_ in sessions))
        while len(busy := re.findall(rf" {prompt} 0 (\d+)", ledger.read_text())) < len(sessions):
            await asyncio.sleep(0.05)
        oldest = next(worker for worker in workers if str(worker.pid) in busy)
        oldest.terminate()
        assert await oldest.stderr.readline() == b"stopping; running calls may finish first\n"
        ledger.with_suffix(f".{prompt}").touch()
        assert (await oldest.communicate(), oldest.returncode) == ((None, b""), 0)
        workers.append(await work(shared_target, "conversation"))
    await asyncio.gather(*(harness.wait(id_, "2") for id_ in sessions))

    calls, paused = defaultdict(list), 0
    for session_id, prompt, tool, _ in map(str.split, ledger.read_text().splitlines()):
        calls[session_id].append(prompt + tool)
    for session_id in sessions:
        turns = (await harness.transcript(session_id)).turns
        assert [(turn.id, turn.status) for turn in turns] == [(id_, "done") for id_ in "012"]
        assert [call.state for turn in turns for call in turn.tool_calls] == ["done"] * 6
        assert calls[session_id] == ["00", "01", "10", "11", "20", "21"]
        expected = [f"{p}{reply}" for p in "012" for reply in ("", ".0", ".1", ".2")]
        assert await texts(harness, session_id) == expected
        paused += (await types(harness, session_id)).count("TurnPaused")
    assert paused >= 3


@pytest.mark.parametrize("way", ["kill", "exit"])
async def test_a_turn_that_kills_its_process_is_given_up_and_its_neighbours_are_not(
    tmp_path, connect, work, ledger, way
):
    store, sessions = str(tmp_path / "store"), ["a", "poison", "z"]
    harness = await connect(store)
    for session_id in sessions:
        await harness.send(session_id, way, turn_id="t")
    ended = asyncio.gather(*(harness.wait(session_id, "t") for session_id in sessions))
    while not ended.done():
        worker = await work(store, "poisoned", "--max-attempts", "2")
        await asyncio.wait(
            [ended, asyncio.ensure_future(worker.wait())], return_when=asyncio.FIRST_COMPLETED
        )
    outcomes = [(turn.status, turn.error) for turn in ended.result()]
    assert outcomes == [("done", None), ("failed", "TooManyAttemptsError"), ("done", None)]
    assert ledger.read_text().split().count("poison") == 3


async def test_a_running_worker_goes_on_with_the_turn_of_one_that_died(tmp_path, connect, work):
    store = str(tmp_path / "store")
    harness, doomed = await connect(store), await work(store, "echo")
    turn_id = await harness.send("chat", "ask")
    gate = (await until(harness, hr.GateOpened)).gate
    doomed.send_signal(signal.SIGSTOP)
    ran = asyncio.Queue()
    async with hr.Worker(harness, ran.put, poll_seconds=0.05):
        await harness.wait("other", await harness.send("other", "hi"))
        assert (await ran.get()).session_id == "other"
        doomed.kill()
        while "TurnPaused" not in await types(harness):  # A watch would recover it itself.
            await asyncio.sleep(0.02)
        await harness.answer("chat", gate.id, "approve")
        assert (await ran.get()).id == turn_id


async def test_send_and_retry_reach_a_worker_from_the_command_line(tmp_path, work):
    store = str(tmp_path / "store")
    options = (
        "--by",
        "ada",
        "--context",
        '{"tenant": 7}',
        "--agent-name",
        "shop",
        "--turn-id",
        "t",
    )
    assert (await cli("send", store, "chat", "fail", *options)).stdout == "t\n"
    assert "queued" in (await cli("show", store, "chat")).stdout
    await work(store, "echo", "--agent-name", "shop")
    failed = await cli("send", store, "chat", "fail", *options, "--wait")
    assert (failed.exit_code, "ConnectionError" in failed.stdout) == (1, True)
    (turn,) = objects((await cli("retry", store, "chat", "--wait", "--json")).stdout)
    assert turn["status"] == "done"
    assert turn["messages"][-1]["blocks"][0]["text"] == "fail from ada with {'tenant': 7}"
    refused = await cli("retry", store, "chat")
    assert (refused.exit_code, "is done" in refused.stderr) == (1, True)
    asking = await cli("send", store, "chat", "ask", "--agent-name", "shop", "--wait")
    assert (asking.exit_code, asking.stdout.count("Go on?")) == (0, 1)


async def test_work_names_an_agent_that_it_cannot_import(tmp_path):
    refused = await cli("work", tmp_path / "store", "--agent", "tests.worker.programs:nobody")
    assert (refused.exit_code, "cannot be imported" in refused.stderr) == (2, True)
    assert not (tmp_path / "store").exists()
