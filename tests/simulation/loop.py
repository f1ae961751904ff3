"""An event loop with a virtual clock, whose threads and processes a seed schedules.

A thread is a greenlet that gives way at each system call, so blocking code interleaves as it
does on a real machine, yet in the same order every time.
"""

import asyncio
import contextvars

import greenlet

TICK_SECONDS = 5e-6

PROCESS = contextvars.ContextVar("process", default=None)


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


class Thread(greenlet.greenlet):
    def __init__(self, loop, process, work, future):
        super().__init__()
        self.loop, self.process, self._work = loop, process, work
        self.future = future
        process.threads[self] = None
        self._timer = loop.call_later(loop.latency(), self.switch)

    def run(self):
        try:
            if not self.future.cancelled():
                result = self._work()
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
        self._timer = self.loop.call_later(seconds or self.loop.latency(), self.switch)
        self.parent.switch()

    def stop(self):
        self._timer.cancel()
        asyncio.Future.cancel(self.future)  # Even one whose class refuses.
        del self.process.threads[self]
        if self:  # It has started.
            self.throw(Killed)


def current_thread():
    thread = greenlet.getcurrent()
    return thread if isinstance(thread, Thread) else None


def current_process():
    thread = current_thread()
    return PROCESS.get() if thread is None else thread.process


class Loop(asyncio.BaseEventLoop):
    def __init__(self, rng):
        super().__init__()
        self._rng = rng
        self._now = 0.0
        self._selector = self
        self.set_task_factory(self._make_task)

    def time(self):
        return self._now

    def latency(self):
        """Mostly short. Now and then a thread stalls while whole commits go by."""
        chance = self._rng.random()
        return self._rng.random() * (0.03 if chance < 0.01 else 2e-3 if chance < 0.1 else 1e-4)

    def run_in_executor(self, executor, function, *args):
        return self.submit(self.create_future(), function, args)

    def submit(self, future, function, args):
        process = PROCESS.get()
        thread = Thread(self, process, lambda: function(*args), future)
        if not process.alive:
            thread.stop()
        return future

    def select(self, timeout):
        if timeout is None:
            raise RuntimeError("every task waits, and no timer is set")
        self._now += max(timeout, TICK_SECONDS)

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass

    @staticmethod
    def _make_task(loop, work, **options):
        task = asyncio.Task(work, loop=loop, **options)
        if process := PROCESS.get():
            process.tasks[task] = None
            task.add_done_callback(process.tasks.pop)
            if not process.alive and len(process.tasks) == 1:
                loop.call_soon(process._cancel_tasks)
        return task
