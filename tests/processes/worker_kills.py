"""SIGKILL a worker with full queues at random moments, and let another finish its work."""

import asyncio
import contextlib
import itertools
import random
from collections import Counter
from functools import partial

import harness_replay as hr
from tests.processes import programs
from tests.processes.children import PATIENCE_SECONDS, Child
from tests.support.events import collect

SESSIONS = ("ann", "bob")
_MAX_WAITING = 3
# A kill inside a tool, and kills that come again and again in one turn.
_GOOD_CAUSES = ("OutcomeUnknownError", "TooManyAttemptsError")


async def _agent(ledger, tell, turn):
    def log(what):
        with ledger.open("a") as file:
            file.write(f"{what} {turn.prompt}\n")
        tell({})

    async def model(history):
        log("asked")
        assert sum(message.text == turn.prompt for message in history) == 1
        turn.delta("Let me check.")
        await asyncio.sleep(0.001)
        return hr.Message.assistant("Let me check.")

    async def refund(order):
        log("tool")
        await asyncio.sleep(0.001)
        return order

    await turn.model("reply", model, await turn.history())
    log("stored")
    if int(turn.prompt[-1]) % 2:
        assert (await turn.ask("refund", "Refund?", private=programs.CARD)).approved
    assert await turn.once("refund", refund, turn.prompt) == turn.prompt


async def _approve_all(harness):
    for gate in await harness.open_gates():
        with contextlib.suppress(hr.GateNotOpenError):
            await harness.answer(gate.session_id, gate.id, "approve")


async def _unfinished(harness, session_id):
    turns = (await harness.transcript(session_id)).turns
    return sum(turn.status in ("queued", "running", "paused") for turn in turns)


async def work_and_send(link, target, ledger, life):
    """Tells each prompt that was queued, with its session, and `{}` at each step of a turn."""
    async with (
        programs.connect(target, programs.UNCONTESTED_LEASE_SECONDS) as harness,
        hr.Worker(harness, partial(_agent, ledger, link.tell), poll_seconds=0.1),
    ):
        prompts = (f"prompt-{life}-{number}" for number in itertools.count())
        while True:
            for session_id in SESSIONS:
                if await _unfinished(harness, session_id) < _MAX_WAITING:
                    prompt = next(prompts)
                    await harness.send(session_id, prompt, turn_id=prompt)
                    link.tell({prompt: session_id})
            await _approve_all(harness)
            await asyncio.sleep(0.02)


async def survive_worker_kills(target, ledger, seed, kills):
    rng, sent, tally = random.Random(seed), {}, Counter()
    for life in range(kills):
        with Child(work_and_send, target, ledger, life) as worker:
            for queued in await worker.kill_after(rng.randrange(1, 12), rng.random() * 0.01):
                sent |= queued
    agent = partial(_agent, ledger, lambda message: None)
    async with programs.connect(target) as harness:
        async with asyncio.timeout(PATIENCE_SECONDS), hr.Worker(harness, agent, poll_seconds=0.1):
            while any([await _unfinished(harness, session_id) for session_id in SESSIONS]):
                await _approve_all(harness)
                await asyncio.sleep(0.1)
        histories = {id_: await collect(harness.history(id_)) for id_ in SESSIONS}

    lines = ledger.read_text().splitlines()
    for session_id, history in histories.items():
        events = [event for event, _ in history]
        queued = [event.turn_id for event in events if isinstance(event, hr.TurnQueued)]
        due = [prompt for prompt in sent if sent[prompt] == session_id]
        assert [prompt for prompt in queued if prompt in sent] == due
        bounds = [e for e in events if isinstance(e, (hr.TurnStarted, hr.TurnDone, hr.TurnFailed))]
        assert [event.turn_id for event in bounds] == [id_ for id_ in queued for _ in range(2)]
        for end in bounds[1::2]:
            starts, is_done = lines.count(f"tool {end.turn_id}"), isinstance(end, hr.TurnDone)
            assert starts == 1 if is_done else starts <= 1 and end.error in _GOOD_CAUSES, end
            if (stored := f"stored {end.turn_id}") in lines:
                assert f"asked {end.turn_id}" not in lines[lines.index(stored) :]
            tally[f"prompts: {'done' if is_done else end.error}"] += 1
            tally["tool starts"] += starts
    return tally
