"""The threads of one store."""

import asyncio
import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar, TypeVarTuple

from harness_replay.errors import StoreClosedError

T = TypeVar("T")
Args = TypeVarTuple("Args")

# Started on demand. Enough that sessions on a slow disk sync side by side.
MAX_THREADS = 96

_Job = tuple[asyncio.Future[Any], Callable[..., Any], tuple[Any, ...]]


class _Uncancellable(asyncio.Future[T]):
    def cancel(self, msg: object = None) -> bool:
        return False


def _settle(future: asyncio.Future[Any], result: object, error: BaseException | None) -> None:
    if future.cancelled():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)


def _do(job: _Job, idle: list[None]) -> None:
    future, function, args = job
    result = error = None
    try:
        if not future.cancelled():
            result = function(*args)
    except BaseException as raised:
        error = raised
    idle.append(None)
    with contextlib.suppress(RuntimeError):  # The loop has closed.
        future.get_loop().call_soon_threadsafe(_settle, future, result, error)


def _work(jobs: SimpleQueue[_Job | None], idle: list[None]) -> None:
    while (job := jobs.get()) is not None:
        _do(job, idle)
        del job  # Or an idle thread would keep its page, and the store, alive.
    jobs.put(None)


class Threads:
    """A pool of our own, so that slow syncs and an application's threads never queue together.

    A round trip through a ThreadPoolExecutor costs twice as much, and every append pays for one.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        # One item for each thread that no job has claimed.
        self._idle: list[None] = []
        self._started = 0
        self._pid = os.getpid()
        self.close = weakref.finalize(self, self._jobs.put, None)

    def run(self, function: Callable[[*Args], T], *args: *Args) -> asyncio.Future[T]:
        return self._submit(asyncio.get_running_loop().create_future(), function, args)

    async def run_to_end(self, function: Callable[[*Args], T], *args: *Args) -> T:
        """For owned tasks. No cancellation would stop the thread, so none stops the wait."""
        future: asyncio.Future[T] = self._submit(_Uncancellable(), function, args)
        try:
            return await future
        except asyncio.CancelledError:
            return future.result()

    def _submit(
        self, future: asyncio.Future[T], function: Callable[..., T], args: tuple[Any, ...]
    ) -> asyncio.Future[T]:
        if not self.close.alive:
            raise StoreClosedError("the harness is closed; connect again")
        if os.getpid() != self._pid:  # A fork copies no threads, so the job would wait for good.
            raise StoreClosedError.after_fork()
        if self._idle:
            self._idle.pop()
        elif self._started < MAX_THREADS:
            shared = self._jobs, self._idle
            threading.Thread(target=_work, args=shared, name="harness-replay", daemon=True).start()
            self._started += 1
        self._jobs.put((future, function, args))
        return future
