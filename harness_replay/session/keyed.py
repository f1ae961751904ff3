"""The one primitive under `once`, `repeatable` and `model`: work that a key names.

Work is begun, and then it finishes, fails or is abandoned. Beginning looks at what the key has
stored, and the policy says what an earlier attempt that gave no result means for this one. In a
re-run the policy is a third one: the session's `StandIn` answers from a recording.
"""

import inspect
from collections.abc import Callable
from typing import Any, Generic, Literal, NamedTuple, NoReturn, TypeVar

from harness_replay import _tasks
from harness_replay.errors import HarnessError
from harness_replay.session.current import tool_var
from harness_replay.session.run import TurnRun

T = TypeVar("T")

Policy = Literal["at most once", "repeatable"]


class Finished(NamedTuple, Generic[T]):
    result: T


class KeyedWork(Generic[T]):
    """Once `begin` has given None, call `finish`, `fail` or `abandon`, from any task."""

    def __init__(self, run: TurnRun, key: str, record_id: str, policy: Policy) -> None:
        self.run = run
        self.key = key
        self.policy = policy
        self.record_id = record_id
        self.outer = tool_var.get()
        if self.outer is not None:
            self.outer.inner[record_id] = None
        self._lock = run.lock_of(record_id)
        self._holds_key = False
        # How many answers the turn's code had when it asked for this work.
        self.answers_before = 0

    async def begin(self) -> Finished[T] | None:
        """Gives the stored result, or None if the work is the caller's to do."""
        self.run.check_running()
        self.answers_before = len(self.run.answers)
        await self._lock.acquire()
        self._holds_key = True
        try:
            earlier = await self._earlier()
            if isinstance(earlier, Finished):
                self._release()
                return earlier
            if earlier is not None and self.policy == "at most once":
                raise earlier
            self.run.stop_if_pausing()
            if self.run.in_flight.should_stop_before(self):
                await self.park()
            self.run.check_running()
            self.run.in_flight.begin(self)
            await self._store_start()
            self.run.check_running()
            if (stand_in := self.run.control.stand_in) is not None:
                return await stand_in.begin(self)
        except BaseException:
            self.abandon()
            raise
        return None

    async def finish(self, result: Any) -> T:
        """Store the result, and give it as a later attempt would get it."""
        try:
            if self._must_wait():
                await self.park()
            if (stand_in := self.run.control.stand_in) is not None:
                result = await stand_in.finishing(self, result)
            stored = await self._store_result(result)
        except BaseException:
            self.abandon()
            raise
        self._release()
        return stored

    async def fail(self, error: Exception) -> None:
        try:
            if (stand_in := self.run.control.stand_in) is not None:
                await stand_in.failing(self, error)
            await self._store_failure(error)
        except BaseException:
            self.abandon()
            raise
        self._release()

    async def park(self) -> NoReturn:
        """Pause the turn here, as soon as the work that runs beside this has ended."""
        self.run.in_flight.park(self)
        while True:
            self.run.check_running()
            await self.run.control.gates_changed.wait()

    def abandon(self) -> None:
        """Nobody will learn from this attempt how it ended. It changes no stored outcome."""
        if self._holds_key:
            self._holds_key = False
            if (stand_in := self.run.control.stand_in) is not None:
                stand_in.abandoning(self)
            # After every decision that this attempt has queued, and before the key's next use.
            stored = _tasks.start(self.run.control.ordered(self._store_abandonment))
            stored.add_done_callback(lambda _: self._lock.release())
            self.run.in_flight.end(self)

    async def perform(self, call: Callable[[], Any]) -> T:
        if (finished := await self.begin()) is not None:
            return finished.result
        try:
            result = await self._call(call)
        except Exception as error:
            await self.fail(error)
            raise
        except BaseException:
            self.abandon()
            raise
        return await self.finish(result)

    def _release(self) -> None:
        if self._holds_key:
            self._holds_key = False
            self._lock.release()
            self.run.in_flight.end(self)

    def _must_wait(self) -> bool:
        """Whether what the work gave is no result yet, so that it must be done again later."""
        return False

    async def _call(self, call: Callable[[], Any]) -> Any:
        result = call()
        # A plain function has run by now, and must not count as failed.
        return await result if inspect.isawaitable(result) else result

    async def _earlier(self) -> Finished[T] | HarnessError | None:
        """The result, or why an earlier attempt gave none, or None for a new key."""
        raise NotImplementedError

    async def _store_start(self) -> None:
        raise NotImplementedError

    async def _store_result(self, result: Any) -> T:
        raise NotImplementedError

    async def _store_failure(self, error: Exception) -> None:
        raise NotImplementedError

    async def _store_abandonment(self) -> None:
        """A decision."""
        raise NotImplementedError
