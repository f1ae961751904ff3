"""Keeping a turn open from hooks.

Pydantic AI calls `wrap_run` in a task of its own, where the cancellation that an interrupt sends
would not reach the run. So the turn gets a task too, and that one tells the run to stop.
"""

import asyncio
from collections.abc import Callable

from harness_replay import _tasks
from harness_replay.errors import HarnessError
from harness_replay.session.turn import Turn


class HeldTurn:
    def __init__(self, turn: Turn, stop_run: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()
        self._entered: asyncio.Future[None] = loop.create_future()
        self._left = asyncio.Event()
        self._error: BaseException | None = None
        self._stop_run = stop_run
        # Why the turn was taken away from the run, if it was.
        self.stopped: HarnessError | None = None
        self._task = _tasks.start(self._hold(turn))

    async def entered(self) -> None:
        await asyncio.wait((self._entered, self._task), return_when=asyncio.FIRST_COMPLETED)
        if self._task.done():
            self._task.result()

    async def leave(self, error: BaseException | None) -> None:
        """End the turn as leaving its block with `error` would, even if this is cancelled."""
        self._error = error
        self._left.set()
        await asyncio.wait((self._task,))
        if error is None:
            self._task.result()

    async def _hold(self, turn: Turn) -> None:
        try:
            async with turn:
                self._entered.set_result(None)
                await self._left.wait()
                if isinstance(self._error, Exception):
                    raise self._error
                if self._error is not None:
                    raise asyncio.CancelledError
        except HarnessError as error:
            if self._entered.done() and not self._left.is_set():
                self.stopped = error
                self._stop_run()
            raise
