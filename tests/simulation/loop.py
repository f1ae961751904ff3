"""An event loop with a virtual clock, whose threads and processes a seed schedules.

A thread is a greenlet that gives way at each system call, so blocking code interleaves as it
does on a real machine, yet in the same order every time.
"""

import asyncio
import contextvars
import itertools
from heapq import heappop, heappush

import greenlet

TICK_SECONDS = 5e-6

PROCESS = contextvars.ContextVar("process", default=None)
_NO_CONTEXT = contextvars.Context()


class Killed(BaseException):
    """Unwinds a thread of a dead process. The disk takes no more changes from it."""


class Process:
    def __init__(self, name):
        self.name = name
        self.alive = True
        self.stopping = False
        self.tasks = {}
        self.threads = {}

    def start(self, work):
        context = contextvars.copy_context()
        context.run(PROCESS.set, self)
        return context.run(asyncio.create_task, work)

    def kill(self):
        """Its tasks still unwind, but they can reach neither disk, relay nor model."""
        self.alive = False
        for thread in list(self.threads):
            thread.stop()
        self._cancel_tasks()

    def _cancel_tasks(self):
        for task in self.tasks:
            task.cancel()
        if self.tasks:
            asyncio.get_running_loop().call_later(1e-3, self._cancel_tasks)


class _Stack(greenlet.greenlet):
    """Runs one thread after another, since a new greenlet costs more than most of them do."""

    thread = None

    def run(self):
        while True:
            self.thread.run()
            self.thread = None
            _idle_stacks.append(self)
            self.parent.switch()


_idle_stacks = []


class Thread:
    def __init__(self, loop, process, future, function, args):
        self.loop, self.process, self.future = loop, process, future
        self._function, self._args, self._stack = function, args, None
        process.threads[self] = None
        self._timer = loop.call_later(loop.latency(), self._start, context=_NO_CONTEXT)

    def _start(self):
        self._stack = _idle_stacks.pop() if _idle_stacks else _Stack()
        self._stack.thread = self
        self._stack.switch()

    def run(self):
        try:
            if not self.future.cancelled():
                result = self._function(*self._args)
                if not self.future.done():
                    self.future.set_result(result)
        except Killed:
            pass
        except Exception as error:
            if not self.future.done():
                self.future.set_exception(error)
        finally:
            self.process.threads.pop(self, None)

    def pause(self, seconds=None):
        if not self.process.alive:
            raise Killed
        loop, stack = self.loop, self._stack
        self._timer = loop.call_later(seconds or loop.latency(), stack.switch, context=_NO_CONTEXT)
        stack.parent.switch()

    def stop(self):
        self._timer.cancel()
        asyncio.Future.cancel(self.future)  # Even one whose class refuses.
        del self.process.threads[self]
        if self._stack is not None:
            self._stack.throw(Killed)


class ThreadLock:
    """A real lock would stop every simulated thread."""

    _held = False

    def __enter__(self):
        while self._held:
            current_thread().pause()
        self._held = True

    def __exit__(self, *exc_info):
        self._held = False


def current_thread():
    return getattr(greenlet.getcurrent(), "thread", None)


def current_process():
    thread = current_thread()
    return PROCESS.get() if thread is None else thread.process


class _Call:
    """What asyncio calls a handle."""

    __slots__ = ("args", "context", "function")

    def __init__(self, function, args, context):
        self.function, self.args = function, args
        self.context = contextvars.copy_context() if context is None else context

    def cancel(self):
        self.function = self.args = None

    def cancelled(self):
        return self.function is None


class Loop(asyncio.BaseEventLoop):
    """It keeps its own queues, since asyncio's took a fifth of a run's time."""

    def __init__(self, rng):
        super().__init__()
        self._random = rng.random
        self._now = 0.0
        self._calls = []
        self._timers = []
        self._numbers = itertools.count()
        self.set_task_factory(self._make_task)

    def time(self):
        return self._now

    def latency(self):
        """Mostly short. Now and then a thread stalls while whole commits go by."""
        chance = self._random()
        return self._random() * (0.03 if chance < 0.01 else 2e-3 if chance < 0.1 else 1e-4)

    def run_in_executor(self, executor, function, *args):
        return self.submit(self.create_future(), function, args)

    def submit(self, future, function, args):
        process = PROCESS.get()
        thread = Thread(self, process, future, function, args)
        if not process.alive:
            thread.stop()
        return future

    def call_soon(self, function, *args, context=None):
        self._calls.append(call := _Call(function, args, context))
        return call

    call_soon_threadsafe = call_soon

    def call_at(self, when, function, *args, context=None):
        call = _Call(function, args, context)
        heappush(self._timers, (when, next(self._numbers), call))
        return call

    def call_later(self, delay, function, *args, context=None):
        call = _Call(function, args, context)
        heappush(self._timers, (self._now + delay, next(self._numbers), call))
        return call

    def _run_once(self):
        timers = self._timers
        while not self._stopping:
            calls, self._calls = self._calls, []
            now = self._now + TICK_SECONDS
            if not calls:
                while timers and timers[0][2].function is None:
                    heappop(timers)
                if not timers:
                    raise RuntimeError("every task waits, and no timer is set")
                now = max(now, timers[0][0])
            self._now = now
            while timers and timers[0][0] <= now:
                calls.append(heappop(timers)[2])
            for call in calls:
                if call.function is not None:
                    try:
                        call.context.run(call.function, *call.args)
                    except (Exception, asyncio.CancelledError) as error:
                        failure = {"message": "a callback failed", "exception": error}
                        self.call_exception_handler(failure)

    get_debug = bool  # False, and asked for each future.

    @staticmethod
    def _make_task(loop, work, **options):
        task = asyncio.Task(work, loop=loop, **options)
        if process := PROCESS.get():
            process.tasks[task] = None
            task.add_done_callback(process.tasks.pop)
            if not process.alive and len(process.tasks) == 1:
                loop.call_soon(process._cancel_tasks)
        return task
