"""`Turn.once` for a tool that the SDK calls itself, between two of its hooks."""

import asyncio
from typing import Any

from harness_replay import _tasks
from harness_replay.errors import OutcomeUnknownError, ToolFailedError
from harness_replay.integrations.notes import UNKNOWN, Fate
from harness_replay.session.turn import Turn


class _ToolError(Exception):
    """The SDK has turned the tool's exception into text for the model."""


class Claim:
    def __init__(self, turn: Turn, key: str, tool_name: str, tool_call_id: str | None) -> None:
        loop = asyncio.get_running_loop()
        self._started: asyncio.Future[None] = loop.create_future()
        self._fate: asyncio.Future[Fate] = loop.create_future()
        self._task = _tasks.start(
            turn.once(key, self._tool, tool_name=tool_name, tool_call_id=tool_call_id)
        )

    async def earlier(self) -> Fate | None:
        """None once the start is stored and the tool may run. Else how its earlier start ended."""
        await asyncio.wait((self._started, self._task), return_when=asyncio.FIRST_COMPLETED)
        if not self._task.done():
            return None
        try:
            return Fate("done", self._task.result())
        except OutcomeUnknownError:
            return UNKNOWN
        except ToolFailedError:
            return Fate("failed")

    async def end(self, fate: Fate) -> None:
        """Store the outcome. The first one given counts. If cancelled, it is stored anyway."""
        if not self._fate.done():
            self._fate.set_result(fate)
        await asyncio.wait((self._task,))
        error = None if self._task.cancelled() else self._task.exception()
        if error is not None and fate.status == "done" and not isinstance(error, _ToolError):
            raise error

    async def _tool(self) -> Any:
        self._started.set_result(None)
        fate = await self._fate
        if fate.status == "failed":
            raise _ToolError
        if fate.status != "done":
            raise asyncio.CancelledError  # To `once`, a cancellation is no outcome.
        return fate.result
