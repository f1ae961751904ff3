"""One check's session, and the people and the crashes in it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from harness_replay.events import types as ev
from harness_replay.events.turns import TranscriptTurn
from harness_replay.harness import Harness, connect
from harness_replay.session.session import Session
from harness_replay.session.turn import Turn
from harness_replay.testing.checks.script import Script

Run = Callable[[Turn, Script], Awaitable[object]]

_PATIENCE_SECONDS = 60


def expect(what: str, got: object, expected: object) -> None:
    if got != expected:
        raise AssertionError(f"{what}: expected {expected!r}, got {got!r}")


class Trial:
    """The session is opened anew for each stretch of a turn, so nothing is kept in memory."""

    def __init__(self, harness: Harness, run: Run) -> None:
        self.harness = harness
        self.run = run
        self.script = Script()
        # How each gate is answered as it opens. With none left, it stays open.
        self.answers: list[dict[str, Any]] = []
        self.gates: list[ev.Gate] = []
        self.gate_opened = asyncio.Event()

    @classmethod
    @contextlib.asynccontextmanager
    async def of(cls, run: Run) -> AsyncIterator["Trial"]:
        async with connect("memory:") as harness, asyncio.timeout(_PATIENCE_SECONDS):
            yield cls(harness, run)

    async def say(self, prompt: str, **options: Any) -> None:
        """Run a turn to its end."""
        await self.begin(prompt, **options)
        await self.finish()

    async def begin(self, prompt: str, **options: Any) -> None:
        self.script._prompt = prompt
        await self._stretch(lambda session: session.turn(prompt, **options))

    async def finish(self) -> None:
        for _ in range(10):
            if (await self.turns())[-1].status != "paused":
                return
            for gate in await self.harness.open_gates("chat"):
                await self.harness.answer("chat", gate.id, **self.answers.pop(0))
            await self._stretch(lambda session: session.resume())
        raise AssertionError("the turn pauses each time that it is resumed")

    async def cut_off(self, prompt: str, when: asyncio.Event) -> None:
        """Begin a resumable turn, and stop its code as a deploy would."""
        running = asyncio.create_task(self.begin(prompt, resumable=True))
        waiting = asyncio.create_task(when.wait())
        try:
            await asyncio.wait((running, waiting), return_when=asyncio.FIRST_COMPLETED)
        finally:
            running.cancel()
            waiting.cancel()
            await asyncio.wait((running, waiting))
        if not running.cancelled():
            running.result()
        expect("the turn's status after it was cut off", (await self.turns())[-1].status, "paused")

    async def fail(self, prompt: str) -> None:
        """Run a turn that may raise."""
        with contextlib.suppress(Exception):
            await self.say(prompt)

    async def retract(self, event_ids: list[str]) -> None:
        async with self.harness.session("chat") as session:
            await session.publish(ev.MessagesRetracted(event_ids=event_ids))

    async def turns(self) -> list[TranscriptTurn]:
        turns = (await self.harness.transcript("chat")).turns
        return [turn for turn in turns if turn.id and turn.loop_id == ev.MAIN_LOOP]

    async def texts(self) -> list[str]:
        """What people see, apart from calls and results."""
        return [m.text for m in (await self.harness.transcript("chat")).messages() if m.text]

    async def states(self) -> list[str]:
        return [call.state for turn in await self.turns() for call in turn.tool_calls]

    async def _stretch(self, turn_in: Callable[[Session], Turn]) -> None:
        async with self.harness.session("chat") as session:
            answering = asyncio.create_task(self._answer(session.subscribe()))
            try:
                async with turn_in(session) as turn:
                    await self.run(turn, self.script)
            finally:
                await session.aclose()
                await answering

    async def _answer(self, live: AsyncIterator[tuple[Any, Any]]) -> None:
        async for event, _ in live:
            if isinstance(event, ev.GateOpened):
                self.gates.append(event.gate)
                self.gate_opened.set()
                if self.answers and event.gate in await self.harness.open_gates("chat"):
                    await self.harness.answer("chat", event.gate.id, **self.answers.pop(0))
