"""`asyncio.run` ends by cancelling every task, the library's own too."""

import asyncio
import contextlib

import pytest

import harness_replay as hr
from harness_replay.errors import is_transient
from tests.support.events import EVENTS, Note, collect, history, read_to_error


def cancel_all_others():
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()


async def agent(harness, started):
    async with harness.session("chat") as session, harness.watch("chat") as stream:
        started.set()
        while True:
            async with session.turn("hi") as turn:
                turn.delta("so far")
                await turn.publish(Note(text="x" * 5000))
                await session.answer((await turn.open_gate("k", "Go?")).id, "approve")
                await turn.once("k", asyncio.sleep, 0)
            await anext(stream)


def test_an_exit_at_any_moment_leaves_a_whole_journal(tmp_path):
    async def leave_after(turns, root):
        async def serve():
            async with hr.connect(root, events=EVENTS) as harness:
                await agent(harness, started)

        started = asyncio.Event()
        task = asyncio.create_task(serve())
        await started.wait()
        for _ in range(turns):
            await asyncio.sleep(0 if turns % 2 else 0.0001)
        assert not task.done()

    async def check(root):
        async with hr.connect(root, events=EVENTS) as harness:
            transcript = await (await harness.session("chat", wait=0)).transcript()
        paused = {turn.id for turn in transcript.turns if turn.status == "paused"}
        assert {gate.turn_id for gate in transcript.open_gates.values()} <= paused
        assert "running" not in [turn.status for turn in transcript.turns]

    for turns in range(80):
        asyncio.run(leave_after(turns, tmp_path / str(turns)))
        asyncio.run(check(tmp_path / str(turns)))


@pytest.mark.parametrize("turns", range(4))
def test_a_publish_after_the_sweep_gets_its_true_seq_or_an_error(tmp_path, turns):
    async def main():
        async with hr.connect(tmp_path, events=EVENTS) as harness:
            session = await harness.session("chat")
            first = asyncio.create_task(session.publish(Note(text="x" * 5000)))
            for _ in range(turns):
                await asyncio.sleep(0)
            cancel_all_others()
            with contextlib.suppress(hr.WriteError):
                seq = await session.publish(Note(text="last"))
                assert [(e.text, s) for e, s in await history(harness)][-1] == ("last", seq)
            await asyncio.wait([first])
        async with hr.connect(tmp_path, events=EVENTS) as harness:
            await history(harness)

    asyncio.run(main())


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")  # Cancelled before it began.
@pytest.mark.parametrize("turns", range(8))
def test_a_cancelled_repair_is_no_clean_end(turns):
    async def main():
        async with hr.connect("memory:", events=EVENTS) as harness:
            session = await harness.session("chat")
            stream = (await hr.Adapter.restore(session, harness.store)).subscribe()
            for _ in range(3):
                await session.publish(*(Note() for _ in range(1000)))
            await session.aclose()
            seen = [await anext(stream) for _ in range(1000)]
            reading = asyncio.ensure_future(anext(stream))
            for _ in range(turns):
                await asyncio.sleep(0)
            cancel_all_others()
            await asyncio.wait([reading])
            rest, error = await read_to_error(stream)
            seen += ([] if reading.cancelled() else [reading.result()]) + rest
            assert is_transient(error) or seen == await collect(harness.history("chat"))

    asyncio.run(main())
