import asyncio
import json
import signal

import harness_replay as hr
from harness_replay.cli.tail import RECENT_RECORDS
from tests.cli.conftest import Note, cli, objects
from tests.looprig.stores import FENCE, SESSION, GoStore, event, frame


async def until(process, text):
    async with asyncio.timeout(60):
        return (await process.stdout.readuntil(text.encode())).decode()


async def test_tokens_show_as_they_come_and_once_and_ctrl_c_is_quiet(store, harness, spawn):
    process = await spawn("tail", store, "chat", "--wait")
    async with harness.session("chat") as session, session.turn("Hello") as turn:
        text = await until(process, "Hello")
        turn.delta("Let me ")
        text += await until(process, "Let me ")
        turn.delta("check\x1b.")
        text += await until(process, "check")
        await turn.step()
        await turn.step("Not streamed.")
    text += await until(process, "done\n")
    assert text.splitlines()[1:] == [
        "user       Hello",
        "assistant  Let me check\\x1b.",
        "assistant  Not streamed.",
        "turn       done",
    ]
    process.send_signal(signal.SIGINT)
    assert (*await process.communicate(), process.returncode) == (b"", b"", 130)


async def test_it_starts_near_the_end_and_follows_a_later_writer(store, harness, spawn):
    async with harness.session("s") as session:
        last = await session.publish(*(Note(text="old") for _ in range(RECENT_RECORDS + 5)))
    process = await spawn("tail", store, "s", "--json", "--loop", "mine")
    seqs = [json.loads(await until(process, "\n"))["seq"] for _ in range(RECENT_RECORDS)]
    assert seqs == list(range(last - RECENT_RECORDS + 1, last + 1))
    async with harness.session("s") as session:
        seq = await session.publish(Note(text="no", loop_id="other"), Note(text="new"))
    item = json.loads(await until(process, "\n"))
    assert (item["seq"], item["type"], item["body"]["text"]) == (seq, "acme.note", "new")


async def test_it_recovers_when_asked_to(store, harness, spawn):
    async with harness.session("s") as session:
        await session.publish(hr.TurnStarted(turn_id="t", loop_id="main"))
    await until(await spawn("tail", store, "s", "--recover"), "stopped    crashed")


async def test_damage_comes_after_the_intact_events(tmp_path):
    go = GoStore(tmp_path).write(FENCE, event(), event())
    go.append(frame(9, event()))
    result = await cli("tail", go.target, SESSION, "--json")
    assert [item["seq"] for item in objects(result.stdout)] == [2, 3]
    assert (result.exit_code, objects(result.stderr)[-1]["seq"]) == (1, 4)
