"""examples/tui.py under Textual's pilot. Run as a script, this is the process that gets killed."""

import asyncio
import contextlib
import os
import pty
import signal
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

import pytest
from textual.widgets import Input

import harness_replay as hr
from examples import tui

ROOT = Path(__file__).parent.parent
QUESTION = "$40 goes back to the card."


def screen(pilot):
    """The text of a screenshot, row by row."""
    rows = defaultdict(str)
    for text in ElementTree.fromstring(pilot.app.export_screenshot()).iterfind(".//{*}text"):
        rows[text.get("y")] += (text.text or "").replace("\xa0", " ").strip("\n")
    return "\n".join(rows.values())


async def shown(pilot, text, *, present=True):
    try:
        async with asyncio.timeout(60):
            while (text in screen(pilot)) != present:
                await pilot.pause(0.01)
    except TimeoutError:
        pytest.fail(f"waited for {text!r} on:\n{screen(pilot)}")
    # Layout and scrolling may take a few more frames.
    last = None
    while last != (last := screen(pilot)):
        await pilot.pause()
    return last


@contextlib.asynccontextmanager
async def chat(store):
    async with hr.connect(store) as harness:
        session = await harness.session(tui.SESSION)
        async with (
            await hr.Adapter.restore(session, harness.store) as adapter,
            tui.Chat(adapter).run_test(size=(90, 30), notifications=True) as pilot,
        ):
            yield pilot


async def send(pilot, prompt):
    pilot.app.query_one(Input).value = prompt
    await pilot.press("enter")


async def finished(pilot):
    """The screen once the last turn has ended."""
    while pilot.app.adapter.transcript.turns[-1].status in ("running", "paused"):
        await pilot.pause(0.01)
    return await shown(pilot, "▌", present=False)


@pytest.fixture
def refunds(monkeypatch):
    orders = []

    async def refund(order):
        orders.append(order)
        return f"Order {order} is refunded."

    monkeypatch.setattr(tui, "refund", refund)
    return orders


async def test_text_streams_in_before_it_is_stored(tmp_path, monkeypatch):
    go_on = asyncio.Event()

    async def agent(turn):
        turn.delta("First ")
        turn.delta("half")
        await go_on.wait()
        await turn.step("First half, second half.")

    monkeypatch.setattr(tui, "agent", agent)
    async with chat(tmp_path) as pilot:
        await pilot.press(*"hi", "enter")
        await shown(pilot, "First half▌")
        assert pilot.app.query_one(Input).value == ""
        go_on.set()
        assert (await finished(pilot)).count("First half") == 1


async def test_approve_and_deny(tmp_path, refunds):
    async with chat(tmp_path) as pilot:
        await send(pilot, "Refund order 7")
        await shown(pilot, QUESTION)
        assert refunds == []
        await pilot.click("#approve")
        assert "Order 7 is refunded." in await finished(pilot)

        await send(pilot, "And 8")
        await shown(pilot, QUESTION)
        await pilot.press("ctrl+n")
        after = await finished(pilot)
    assert "Refund order 8? deny" in after
    assert QUESTION not in after
    assert refunds == ["7"]


async def test_another_harness_can_answer(tmp_path, refunds, connect):
    async with chat(tmp_path) as pilot:
        await send(pilot, "Refund order 7")
        await shown(pilot, QUESTION)
        other = await connect(tmp_path)
        [gate] = await other.open_gates()
        await other.answer(gate.session_id, gate.id, "approve")
        assert "Order 7 is refunded." in await finished(pilot)


async def test_a_refused_prompt_is_kept_and_escape_makes_room_for_it(tmp_path, refunds):
    async with chat(tmp_path) as pilot:
        await send(pilot, "Refund order 7")
        await shown(pilot, QUESTION)
        await send(pilot, "Hello")
        await shown(pilot, "The agent is not done.")
        await pilot.press("escape")
        assert QUESTION not in await finished(pilot)
        await pilot.press("enter")
        await shown(pilot, "Which number is it?")
    assert refunds == []


async def test_stored_text_is_never_markup_or_a_terminal_command(tmp_path):
    text = "[b]x[/b] [/] [@click=app.quit]y :smile: \x1b[2J\x9b\u202e"
    async with hr.connect(tmp_path) as harness, harness.session(tui.SESSION) as session:
        async with session.turn(text) as turn:
            await turn.step(text)
        await session.open_gate("odd", text, text, actions=["[/]"])
    async with chat(tmp_path) as pilot:
        before = await shown(pilot, ":smile:")
        await pilot.press("ctrl+y")
        await shown(pilot, "'[/]'")  # The refusal quotes the gate's actions.
    assert before.count("[b]x[/b] [/] [@click=app.quit]y :smile:") == 4
    assert before.count(r"\x1b[2J\x9b\u202e") == 4


async def test_quitting_at_a_gate_keeps_it(tmp_path):
    async with chat(tmp_path) as pilot:
        await send(pilot, "Refund order 7")
        before = await shown(pilot, QUESTION)
        await pilot.press("ctrl+q")
    async with chat(tmp_path) as pilot:
        assert await shown(pilot, QUESTION) == before


async def die(store, moment):
    def kill():
        print(screen(pilot), end="", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

    async def refund(order):
        kill()

    async def say(turn, text, key):
        turn.delta("Half a thought")
        await shown(pilot, "Half a thought")
        kill()

    async with chat(store) as pilot:
        await send(pilot, "Hello")
        await shown(pilot, "Which number is it?")
        await finished(pilot)
        tui.refund = refund
        if moment == "mid-step":
            tui.say = say
        await send(pilot, "Refund order 7")
        await shown(pilot, QUESTION)
        if moment == "at the gate":
            kill()
        await pilot.press("ctrl+y")
        await asyncio.Event().wait()


async def killed(store, moment):
    """The last screen of a process that died there."""
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "tests.test_tui", store, moment, cwd=ROOT, stdout=subprocess.PIPE
    )
    output, _ = await child.communicate()
    assert child.returncode == -signal.SIGKILL
    return output.decode()


async def test_the_screen_is_the_same_after_a_kill(tmp_path, refunds):
    before = await killed(tmp_path, "at the gate")
    async with chat(tmp_path) as pilot:
        assert await shown(pilot, QUESTION) == before
        await pilot.click("#approve")
        after = await finished(pilot)
    assert "Which number is it?" in before
    assert after.count("paid in full") == after.count("Order 7 is refunded.") == 1
    assert refunds == ["7"]


@pytest.mark.parametrize(
    ("moment", "outcome"), [("in the tool", "refund: unknown"), ("mid-step", "crashed")]
)
async def test_a_kill_elsewhere_is_shown_and_repeats_nothing(tmp_path, refunds, moment, outcome):
    await killed(tmp_path, moment)
    async with chat(tmp_path) as pilot:
        await shown(pilot, outcome)
        assert "Which number is it?" in await finished(pilot)
    assert refunds == []


async def test_it_runs_in_a_real_terminal(tmp_path):
    ours, theirs = pty.openpty()
    output = asyncio.StreamReader(limit=2**24)
    pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(output), os.fdopen(ours, "rb", 0)
    )
    terminal = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    child = await asyncio.create_subprocess_exec(sys.executable, tui.__file__, tmp_path, **terminal)
    try:
        await output.readuntil(b"Interrupt")
        os.write(ours, b"order 7\r")
        await output.readuntil(QUESTION.encode())
        os.write(ours, b"\x19")  # Ctrl+Y
        await output.readuntil(b"refunded.")
        os.write(ours, b"\x11")  # Ctrl+Q
        assert await child.wait() == 0
    finally:
        if child.returncode is None:
            child.kill()
            await child.wait()
        pipe.close()
        os.close(theirs)


if __name__ == "__main__":
    asyncio.run(die(*sys.argv[1:]))
