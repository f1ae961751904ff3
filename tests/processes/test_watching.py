import asyncio
import signal

import pytest

import harness_replay as hr
from tests.processes import programs
from tests.processes.programs import SESSION, order
from tests.support.events import Ping, collect, until

# Five seconds from the end of the lease, which on files is the kill.
RECOVERY_SECONDS = 5


def durable(deliveries):
    return [delivery for delivery in deliveries if delivery.seq is not None]


async def read_text(stream, expected, seen):
    """Read until tokens have added this text."""
    text = ""
    while len(text) < len(expected):
        seen += await until(stream, hr.TokenDelta)
        text += seen[-1].event.text
    assert text == expected


async def test_a_watcher_gets_the_text_so_far_and_carries_on_with_the_next_writer(
    shared_target, spawn, onlooker
):
    seen = []
    first = spawn(programs.obey, shared_target)
    await order(first, "turn")
    await order(first, "delta", "Once upon ")
    await order(first, "delta", "a time")

    async with onlooker.watch(SESSION) as stream:
        await read_text(stream, "Once upon a time", seen)
        await order(first, "delta", ", they say")
        await read_text(stream, ", they say", seen)
        await order(first, "close")

        second = spawn(programs.obey, shared_target)
        await order(second, "turn")
        await order(second, "delta", "Another")
        await read_text(stream, "Another", seen)
        await order(second, "close")
        seen += await until(stream, hr.TurnDone)

    assert durable(seen) == await collect(onlooker.history(SESSION))
    assert [turn.status for turn in hr.Transcript(seen).turns] == ["done", "done"]


@pytest.mark.parametrize("gated", [False, True])
async def test_a_watcher_gets_the_end_or_pause_of_a_dead_writers_turn(
    shared_target, spawn, connect, gated
):
    harness = await connect(shared_target)
    writer = spawn(programs.obey, shared_target)
    await order(writer, "turn")
    gates = [await order(writer, "gate", "a")] if gated else []
    await order(writer, "delta", "Half a")
    lease_seconds = programs.LEASE_SECONDS * shared_target.startswith("postgresql:")

    async with harness.watch(SESSION) as stream:
        seen = await until(stream, hr.TokenDelta)
        await writer.kill()
        async with asyncio.timeout(lease_seconds + RECOVERY_SECONDS):
            seen += await until(stream, (hr.TurnPaused, hr.TurnInterrupted))

    [turn] = (transcript := hr.Transcript(seen)).turns
    assert (turn.status, turn.draft) == ("paused" if gated else "interrupted", "")
    assert list(transcript.open_gates) == gates
    assert durable(seen) == await collect(harness.history(SESSION))


async def test_with_the_relay_dead_events_arrive_and_answers_land(
    shared_target, spawn, connect, ledger
):
    harness = await connect(shared_target)
    writer = spawn(programs.refund, shared_target, ledger, dead_relay=True, notes=50)
    await writer.hear()

    async with harness.watch(SESSION) as stream:
        writer.tell()
        seen = await until(stream, hr.GateOpened)
        await harness.answer(SESSION, seen[-1].event.gate.id, "approve")
        seen += await until(stream, hr.TurnDone)

    assert seen == await collect(harness.history(SESSION))  # So no token came through.
    assert await writer.hear() == "done"
    assert len(ledger.read_text().split()) == 1


async def test_with_the_relay_flooded_events_arrive_and_answers_land(
    shared_target, spawn, connect, ledger
):
    harness = await connect(shared_target)
    writer = spawn(programs.refund, shared_target, ledger, flood=True, notes=50)
    await writer.hear()
    frozen = spawn(programs.watch_to_the_end, shared_target)
    await frozen.hear()
    frozen.signal(signal.SIGSTOP)  # What is sent to it piles up, and is then dropped.

    async with harness.watch(SESSION) as stream:
        writer.tell()
        seen = await until(stream, hr.GateOpened)
        await until(stream, Ping)  # The flood is on.
        await harness.answer(SESSION, seen[-1].event.gate.id, "approve")
        seen += await until(stream, hr.TurnDone)
    assert await writer.hear() == "done"
    frozen.signal(signal.SIGCONT)

    history = await collect(harness.history(SESSION))
    assert durable(seen) == history
    assert await frozen.hear() == [seq for _, seq in history]
    assert len(ledger.read_text().split()) == 1
