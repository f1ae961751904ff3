"""What the simulated processes do. They use the public API alone."""

import asyncio
import contextlib
from datetime import timedelta

import harness_replay as hr
from tests.simulation.loop import current_process
from tests.simulation.model import SCRIPT, SECRET, Reader, require
from tests.support.events import Note


class Actors:
    turn_chance = 0.7

    def __init__(self, model, dice, session_id):
        self._model = model
        self._dice = dice
        self._rng = dice.rng
        self._session_id = session_id
        # Kept outside any process, as a client would keep them, to be published again.
        self.batches = []

    async def write(self, harness):
        while self._storming():
            await self._attempt(self._hold_the_lease(harness))
            await self._rest(0.05)

    async def watch(self, harness, reader):
        while not current_process().stopping:
            reader.reconnect()
            with self._model.typed_errors():
                async with harness.watch(self._session_id, after=reader.position) as stream:
                    ended = await self._read(stream, reader, leave=0.02)
                    require(not ended, "a watch came to a false end")
            await self._rest(0.02)

    async def replay(self, harness):
        while self._storming():
            await self._rest(0.2)
            head = self._model.head
            reader = Reader(self._model, self._rng.randint(max(0, head - 20), head))
            with self._model.typed_errors():
                await self._read(harness.history(self._session_id, after=reader.position), reader)
                self._model.nothing_between(reader.position, head + 1)

    async def approve(self, harness):
        while self._storming():
            await self._rest(0.05)
            await self._attempt(self._answer_or_interrupt(harness))

    async def finish(self, harness):
        """With the faults over, whatever is open must be able to end."""
        for gate in await self._open_gates(harness):
            with contextlib.suppress(hr.GateNotOpenError):  # It may expire just now.
                self._model.answered(await harness.answer(gate.session_id, gate.id, "approve"))
        async with harness.session(self._session_id) as session:
            for paused in await harness.resumable_turns():
                if paused.session_id != self._session_id:
                    continue
                with contextlib.suppress(hr.OutcomeUnknownError):
                    await self._run_turn(session.resume(paused.turn_id))
            for batch in self._rng.sample(self.batches, min(3, len(self.batches))):
                await self._publish(session, batch)

    async def _hold_the_lease(self, harness):
        async with asyncio.TaskGroup() as readers:
            with self._model.typed_errors():
                async with harness.session(self._session_id, wait=0.05) as session:
                    if self._rng.random() < 0.3:
                        readers.create_task(self._adapt(session, harness.store))
                    async with asyncio.TaskGroup() as work:
                        for _ in range(self._rng.randrange(4)):
                            work.create_task(self._publish_some(session))
                        if self._rng.random() < self.turn_chance:
                            work.create_task(self._attempt(self._take_a_turn(session, harness)))
                        if self._rng.random() < 0.1:  # Under the feet of that work.
                            await self._rest(0.01)
                            await session.aclose()

    async def _adapt(self, session, store):
        reader = Reader(self._model)
        with self._model.typed_errors():
            adapter = await hr.Adapter.restore(session, store)
            for delivery in adapter.backlog:
                reader.got(delivery)
            async with adapter.subscribe() as stream:
                await self._read(stream, reader)
            await session.aclose()
            self._model.nothing_between(reader.position, session.last_seq + 1)

    async def _read(self, deliveries, reader, leave=0):
        """True at the end. False if this reader chose to leave."""
        in_batches = isinstance(deliveries, hr.EventStream) and self._rng.random() < 0.3
        while self._dice.calm or self._rng.random() >= leave:
            try:
                async with self._cancelling():
                    got = await deliveries.next_batch() if in_batches else [await anext(deliveries)]
                    if not got:
                        return True
                    for delivery in got:
                        reader.got(delivery)
            except StopAsyncIteration:
                return True
            if self._rng.random() < 0.1:
                await self._rest(0.06)
        return False

    async def _publish_some(self, session):
        for _ in range(self._rng.randrange(1, 4)):
            if self.batches and self._rng.random() < 0.25:
                batch = self._rng.choice(self.batches[-6:])
            else:
                batch = [self._note() for _ in range(self._rng.choice((1, 1, 2, 5)))]
                self.batches.append(batch)
                self._model.offered(batch)
            await self._attempt(self._publish(session, batch))

    async def _publish(self, session, batch):
        self._model.acknowledged(batch, await session.publish(*batch))

    def _note(self):
        text = "x" * self._rng.choice((0, 10, 10, 300, 900, 2500))
        if self._rng.random() < 0.2:
            return Note(session_id=self._session_id, text=text + SECRET, visibility="internal")
        return Note(session_id=self._session_id, text=text)

    async def _take_a_turn(self, session, harness):
        paused = await harness.resumable_turns(self._session_id) or session.open_gates
        if paused and self._rng.random() < 0.9:
            turn = session.resume()
        else:
            turn = session.turn("Refund it", abandon=True)
        with contextlib.suppress(TimeoutError):  # Nobody answers: leave the turn paused.
            async with asyncio.timeout(self._rng.uniform(0.02, 0.15)):
                await self._run_turn(turn)

    async def _run_turn(self, entering):
        async with entering as turn:
            await self._stream_step(turn, "before")
            deadline = timedelta(seconds=0.05) if self._rng.random() < 0.1 else None
            answer = await turn.ask("refund", "Refund?", private=SECRET, deadline=deadline)
            self._model.answered(answer)
            if answer.action == "approve":
                result = await turn.once("refund", self._refund, turn.id, SECRET)
                require(result == [turn.id, SECRET], f"once gave {result}")
            await self._stream_step(turn, "after")

    async def _stream_step(self, turn, key):
        start = 0
        for _ in range(self._rng.randrange(1, 8)):
            end = start + self._rng.randrange(1, 80)
            turn.delta(SCRIPT[start:end])
            start = end
            if self._rng.random() < 0.6:
                await self._rest(0.003)
        await turn.step(key=key)

    async def _refund(self, turn_id, card):
        self._model.tool_started(turn_id)
        await self._rest(0.01)
        return [turn_id, card]

    async def _answer_or_interrupt(self, harness):
        if self._rng.random() < 0.05:
            await harness.interrupt(self._session_id)
        for gate in await self._open_gates(harness):
            self._model.shown(gate)
            action, by = self._rng.choice(("approve", "approve", "deny")), str(self._rng.random())
            for _ in range(2):  # The second time is a retry, or a repeat.
                await self._attempt(self._answer(harness, gate, action, by))

    async def _open_gates(self, harness):
        """From the listing of the whole store, which has the gates of forks too."""
        return [gate for gate in await harness.open_gates() if gate.session_id == self._session_id]

    async def _answer(self, harness, gate, action, by):
        resolved = await harness.answer(gate.session_id, gate.id, action, by=by, answer_id=by)
        require((resolved.action, resolved.by) == (action, by), "a loser was told that it won")
        self._model.answered(resolved)

    def _storming(self):
        return not (self._dice.calm or current_process().stopping)

    async def _attempt(self, work):
        with self._model.typed_errors():
            async with self._cancelling():
                await work

    @contextlib.asynccontextmanager
    async def _cancelling(self):
        """Now and then, cancel the block: at its first wait, or up to 100 ms later."""
        seconds = None
        if self._dice.tempts("cancellation"):
            seconds = 10 ** self._rng.uniform(-5.5, -1) if self._rng.random() < 0.85 else 0
        try:
            async with asyncio.timeout(seconds) as timeout:
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            self._dice.count("cancellation")

    async def _rest(self, up_to_seconds):
        await asyncio.sleep(self._rng.random() * up_to_seconds)
