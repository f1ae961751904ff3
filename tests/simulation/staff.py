"""What the simulated processes do in a run with workers: send, work and retry."""

import asyncio
import contextlib
import itertools

import harness_replay as hr
from tests.simulation.actors import Actors
from tests.simulation.loop import current_process
from tests.simulation.model import SCRIPT, SECRET, require

_MAX_PROMPTS = 6


class OverloadedError(Exception):
    """What the model raises now and then."""


class Staff(Actors):
    def __init__(self, model, dice, session_id):
        super().__init__(model, dice, session_id)
        self._prompts = map("prompt-{}".format, itertools.count())
        # Kept outside any process, as a client would keep it, to be sent again.
        self._unacknowledged = None

    async def write(self, harness):
        while self._storming():
            await self._attempt(self._send_or_retry(harness))
            await self._rest(0.04)

    async def work(self, harness):
        """Deploys follow one another in the storm. The last worker stays."""
        while not current_process().stopping:
            drain = self._rng.choice((0, 0.005, 1))
            async with hr.Worker(harness, self._agent, drain_seconds=drain, poll_seconds=0.05):
                await self._rest(0.4)
                if self._dice.calm:
                    await asyncio.Event().wait()
            self._dice.count("worker drained")

    async def finish(self, harness):
        """The workers have ended every turn. A lease cuts off a write that was left unfinished."""
        async with harness.session(self._session_id):
            pass

    async def approve_all(self, harness):
        for gate in await harness.open_gates():
            with contextlib.suppress(hr.GateNotOpenError):
                self._model.answered(await harness.answer(gate.session_id, gate.id, "approve"))

    async def _send_or_retry(self, harness):
        turns = (await harness.transcript(self._session_id)).turns
        ended_badly = [turn for turn in turns if turn.status in ("failed", "interrupted")]
        if ended_badly and self._rng.random() < 0.5:
            retried = self._rng.choice(ended_badly).id
            self._model.sent(await harness.retry(self._session_id, retried))
        elif sum(turn.status == "queued" for turn in turns) < _MAX_PROMPTS:
            prompt = self._unacknowledged = self._unacknowledged or next(self._prompts)
            origin = {"by": prompt, "context": {SECRET: prompt}}
            self._model.sent(await harness.send(self._session_id, prompt, turn_id=prompt, **origin))
            if self._unacknowledged == prompt:
                self._unacknowledged = None

    async def _agent(self, turn):
        prompt = turn.prompt
        origin = (turn.by, turn.context)
        require(origin == (prompt, {SECRET: prompt}), f"{prompt} came with {origin}")
        self._dice.count("resumed turns" if turn.resumed else "started turns")
        await self._reply(turn, "before")
        if int(prompt[-1]) % 2:
            answer = await turn.ask("refund", "Refund?", private=SECRET)
            self._model.answered(answer)
            if answer.approved:
                result = await turn.once("refund", self._refund, prompt, SECRET)
                require(result == [prompt, SECRET], f"once gave {result}")
        await self._reply(turn, "after")

    async def _reply(self, turn, key):
        async def call(history):
            self._model.model_called(turn.prompt, key)
            require(sum(m.text == turn.prompt for m in history) == 1, "a history lacks its prompt")
            for start in range(0, 60, 20):
                turn.delta(SCRIPT[start : start + 20])
                await self._rest(0.002)
            if not self._dice.calm and self._rng.random() < 0.15:
                raise OverloadedError
            return hr.Message.assistant(SCRIPT[:60])

        await turn.model(key, call, await turn.history())
        self._model.replied(turn.prompt, key)
