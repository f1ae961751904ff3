"""Tasks that the library owns, so that a caller's cancellation cannot cut their work short.

An anyio shield does not stop `Task.cancel()` or `asyncio.timeout`. A task of our own does.
Even those are cancelled when a program shuts down, and must then leave the store whole.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import anyio
from anyio.abc import TaskGroup

T = TypeVar("T")

log = logging.getLogger("harness_replay")

_FIRST_PAUSE_SECONDS = 0.002
_LONGEST_PAUSE_SECONDS = 0.05

# The loop holds tasks weakly.
_running: set[asyncio.Task[Any]] = set()


def ignore_outcome(future: asyncio.Future[Any]) -> None:
    """A done callback. Its waiter may have left, which is no reason for asyncio to complain."""
    if not future.cancelled():
        future.exception()


def _forget(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    ignore_outcome(task)


def _report(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled() and (error := task.exception()):
        log.error("a background task failed", exc_info=error)


def start(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start work whose result, or error, a caller collects with `result_of`."""
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_forget)
    return task


def background(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start work that handles its own errors. One that escapes is a bug, and is logged."""
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_report)
    return task


async def result_of(task: asyncio.Future[T]) -> T:
    """Wait for a task. If the caller is cancelled, the task goes on."""
    if not task.done():
        await asyncio.wait((task,))
    return task.result()


async def cleanup(task: asyncio.Future[T]) -> T:
    """`result_of` for the end of a block, which a cancelled anyio scope should also wait for."""
    with anyio.CancelScope(shield=True):
        await asyncio.wait((task,))
    return task.result()


async def stop(task: asyncio.Task[Any] | None) -> None:
    """Cancel a task and wait until it has gone."""
    if task is not None and not task.done():
        task.cancel()
        await asyncio.wait((task,))


def pauses(total_seconds: float) -> Iterator[float]:
    """Growing waits between tries, until the time is up."""
    deadline, pause = time.monotonic() + total_seconds, _FIRST_PAUSE_SECONDS
    while (left := deadline - time.monotonic()) > 0:
        yield min(pause, left)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


class Doorbell:
    """Wakes whoever is waiting. It carries no data, so a cancelled waiter loses none."""

    __slots__ = ("_event",)

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def ring(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    def wait(self) -> Awaitable[None]:
        if self._event is None:
            self._event = anyio.Event()
        return self._event.wait()


class _Child(NamedTuple):
    run: Callable[[], Awaitable[None]]
    on_end: Callable[[], None]


class Host:
    """An anyio task group inside a private task, so that any task may start children in it.

    The private task exists only while there are children. They must not raise.
    """

    def __init__(self) -> None:
        self._queued: list[_Child] = []
        self._children: dict[_Child, None] = {}
        self._group: TaskGroup | None = None
        self._task: asyncio.Task[None] | None = None

    def start_soon(self, run: Callable[[], Awaitable[None]], on_end: Callable[[], None]) -> None:
        """`on_end` is called even if the child is cancelled before it begins."""
        if self._group is not None and self._children:
            self._adopt(self._group, _Child(run, on_end))
            return
        self._queued.append(_Child(run, on_end))
        if self._task is None:
            self._start()

    async def join(self) -> None:
        while self._task is not None:
            await asyncio.wait((self._task,))

    def _start(self) -> None:
        self._task = background(self._run())
        self._task.add_done_callback(self._ended)

    def _adopt(self, group: TaskGroup, child: _Child) -> None:
        async def run() -> None:
            try:
                await child.run()
            finally:
                del self._children[child]
                child.on_end()

        self._children[child] = None
        group.start_soon(run)

    async def _run(self) -> None:
        try:
            async with anyio.create_task_group() as self._group:
                while self._queued:
                    self._adopt(self._group, self._queued.pop())
        finally:
            self._group = None

    def _ended(self, _: object) -> None:
        self._task = None
        while self._children:
            self._children.popitem()[0].on_end()
        if self._queued:
            self._start()


class _Closable(Protocol):
    async def aclose(self) -> None: ...


C = TypeVar("C", bound=_Closable)


class Opening(Generic[C]):
    """Use with `async with`, or await it and call `aclose()` yourself."""

    def __init__(self, open_: Callable[[], Coroutine[Any, Any, C]]) -> None:
        self._open = open_
        self._entered: list[C] = []

    def __await__(self) -> Generator[Any, None, C]:
        return self._open().__await__()

    async def __aenter__(self) -> C:
        self._entered.append(await self._open())
        return self._entered[-1]

    async def __aexit__(self, *exc_info: object) -> None:
        await self._entered.pop().aclose()


async def acquire(work: Coroutine[Any, Any, T], undo: Callable[[T], Awaitable[None]]) -> T:
    """Get a resource. If the caller is cancelled meanwhile, `undo` gives it back."""
    task = start(work)

    async def give_back() -> None:
        await asyncio.wait((task,))
        if not task.cancelled() and task.exception() is None:
            await undo(task.result())

    try:
        return await result_of(task)
    except asyncio.CancelledError:
        background(give_back())
        raise
