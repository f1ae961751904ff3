"""One run: a storm of faults, a calm in which everything must settle, and a last audit."""

import asyncio
import contextlib
import contextvars
import logging
import os
import random
import sys
import tempfile
import threading
import time
import warnings
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import anyio.to_thread
import pytest

import harness_replay as hr
from harness_replay.backends.files import backend, layout
from harness_replay.backends.files.threads import Threads
from harness_replay.backends.sqlite_index import index as sqlite_index
from harness_replay.events.base import now
from harness_replay.live.hub import Subscription
from harness_replay.operations.redaction import session as redaction
from harness_replay.worker import crew
from tests.simulation.actors import Actors
from tests.simulation.archive import Archive
from tests.simulation.archivists import Archivists
from tests.simulation.dice import Dice
from tests.simulation.disk import Disk
from tests.simulation.loop import (
    PROCESS,
    Loop,
    Process,
    ThreadLock,
    current_process,
    current_thread,
)
from tests.simulation.model import Model, Reader, Violation, require
from tests.simulation.relay import LossyRelay
from tests.simulation.staff import Staff
from tests.support.events import EVENTS, records

STORM_SECONDS = (0.04, 0.06, 0.1, 0.15, 0.3)
# What the library promises for a watcher to notice a dead writer.
SETTLING_SECONDS = 5.0
# The backoffs of several turns, one after another.
WORKING_SECONDS = 20.0
HANG_SECONDS = 30.0

_EPOCH = datetime(2030, 1, 1, tzinfo=UTC)
# The last makes a header of several sectors.
_SESSION_IDS = ("chat", "chat", "chat", "Chat/é", "語" * 256)
_MISFORTUNES = ("kill", "kill", "power loss", "power loss", "shutdown", "caches deleted")


def cast_of(seed):
    """Processes that run turns by hand, that also fork, redact and search, or that have workers."""
    return (Actors, Archivists, Staff, Actors, Archivists)[seed % 5]


class _Refused(Exception):
    """The journal's end looks like damage, for the one reason that docs/guarantees.md allows."""


class World:
    def __init__(self, seed, base):
        self.dice = dice = Dice(seed)
        self.rng = rng = dice.rng
        self.loop = Loop(rng)
        self.disk = Disk(base, dice)
        self._store = f"{base}/store"
        self._session_id = rng.choice(_SESSION_IDS)
        self._files = layout.SessionFiles(layout.Layout(self._store), self._session_id)
        cast = cast_of(seed)
        self.has_workers, self._has_chores = cast is Staff, cast is Archivists
        if self._has_chores:
            self.model = Archive(self.disk, self._files, dice)
        else:
            self.model = Model(self.disk, self._files.journal, dice)
        if self.has_workers and rng.random() < 0.4:  # A turn reads little, so it is seldom hit.
            dice.rates["failed open"] = 0.02
        self._actors = cast(self.model, dice, self._session_id)
        self._limits = hr.Limits(
            subscriber_events=rng.choice((2, 4, 8, 1024)),
            offload_bytes=2000 if self._has_chores else rng.choice((2000, 100_000)),
            poll_seconds=0.05,
            request_seconds=0.2,
        )
        self._readers = [
            Reader(self.model) for _ in range(2 if self._has_chores else rng.randint(2, 3))
        ]
        self._processes = {}
        # Everything but the watchers, which ends by itself in the calm.
        self._jobs = []
        self._failure = self.loop.create_future()

    def fail(self, error):
        process = current_process()
        if not self._failure.done() and (process is None or process.alive):
            self._failure.set_result(error)

    async def run(self):
        story = asyncio.create_task(self._story())
        both = (story, self._failure)
        await asyncio.wait(both, timeout=HANG_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        hung = not (story.done() or self._failure.done())
        self._failure.cancel()
        story.cancel()
        self._kill_all()
        await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()} | {story})
        require(not hung, "the run hangs")
        error = story.exception() if self._failure.cancelled() else self._failure.result()
        if isinstance(error, _Refused):
            self.dice.count("half-written sector refused (not promised)")
        elif error is not None:
            raise error

    async def _story(self):
        misfortunes = self.rng.sample(_MISFORTUNES, self.rng.randint(0, 4))
        seconds = self.rng.choice(STORM_SECONDS) * (2 if self.has_workers else 1)
        self._boot()
        while self.loop.time() < seconds:
            await self._bad_moment()
            match self.rng.choice(misfortunes or [None]):
                case "kill":
                    self.dice.count("killed process")
                    self._kill(self.rng.choice(list(self._processes)))
                case "shutdown":
                    self.dice.count("every task cancelled")
                    await self._shut_down(self.rng.choice(list(self._processes)))
                case "power loss":
                    await self._lose_power()
                case "caches deleted":
                    self.dice.count("caches deleted")
                    await self._as_operator(asyncio.to_thread(self._delete_caches))
            self._boot()
        self.dice.calm = True
        await self._as_operator(self._settle())
        turns, gates = await self._lose_power()
        require(not turns and not gates, f"turns {turns} and gates {gates} could not be finished")
        await self._as_operator(self._rot())

    async def _bad_moment(self):
        """Return at a random time, or directly after one of the next changes to the disk."""
        if self.rng.random() < 0.3:
            return await asyncio.sleep(self.rng.random() * 0.1)
        changes, reached = int(2 ** self.rng.uniform(0, 8)), asyncio.Event()
        swaps = self.disk.swaps
        if self._has_chores and self.rng.random() < 0.6:  # Count from the next swap of a journal.
            changes, swaps = self.rng.choice((1, 1, 2, 3, 8)), swaps + 1

        def count_down():
            nonlocal changes
            changes -= self.disk.swaps >= swaps
            if not changes:
                reached.set()
            return not changes

        self.disk.on_change = count_down
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.1):
                await reached.wait()
        return None

    def _boot(self):
        for number, reader in enumerate(self._readers):
            if number not in self._processes:
                process = self._processes[number] = Process(number)
                process.start(self._guarded(self._serve(number, reader)))

    async def _serve(self, number, reader):
        actors, harness = self._actors, None
        while harness is None:
            with self.model.typed_errors():
                harness = await self._connect()
        roles = []
        if number == 0 or self.rng.random() < 0.5:
            roles.append(actors.write(harness))
        if number == 1 or self.rng.random() < 0.3:
            roles.append(actors.approve(harness))
        if self.rng.random() < 0.4:
            roles.append(actors.replay(harness))
        if self._has_chores:
            roles.append(actors.do_chores(harness))
        async with harness, asyncio.TaskGroup() as tasks:
            tasks.create_task(self._guarded(actors.watch(harness, reader)))
            if self.has_workers and (number == 0 or self.rng.random() < 0.5):
                tasks.create_task(self._guarded(actors.work(harness)))
            self._jobs += [tasks.create_task(self._guarded(role)) for role in roles]

    async def _guarded(self, work):
        try:
            await work
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            self.fail(error)

    def _connect(self, **options):
        return hr.connect(self._store, events=EVENTS, limits=self._limits, **options)

    async def _as_operator(self, work):
        process = self._processes["operator"] = Process("operator")
        try:
            return await process.start(work)
        finally:
            self._kill("operator")

    async def _shut_down(self, name):
        """As `asyncio.run` ends: cancel every task, the library's too, and wait for them."""
        process = self._processes[name]
        process.stopping, tasks = True, list(process.tasks)
        for task in self.rng.sample(tasks, len(tasks)):
            task.cancel()
        _, left = await asyncio.wait(tasks, timeout=SETTLING_SECONDS)
        require(not left, f"a shutdown waits for ever for {left}")
        self._kill(name)

    def _kill(self, name):
        if process := self._processes.pop(name, None):
            process.kill()
            self.disk.close_all(process)

    def _kill_all(self):
        for name in list(self._processes):
            self._kill(name)

    def _delete_caches(self):
        cache = self._files.layout.cache
        with contextlib.suppress(OSError):  # The store goes on using the directory.
            for name in os.listdir(cache):
                os.unlink(f"{cache}/{name}")
            os.rmdir(cache)

    async def _lose_power(self):
        self.dice.count("power loss")
        self._kill_all()
        safe = self.model.before_power_loss()
        for reader in self._readers:
            reader.position = min(reader.position, safe)
        self.disk.lose_power()
        calm, self.dice.calm = self.dice.calm, True
        found = await self._as_operator(self._audit(safe))
        self.dice.calm = calm
        return found

    async def _audit(self, safe):
        """The journal and the listings, as the crash left them."""
        if (journal := self.disk.find(self._files.journal)) is None:
            return self.model.audit([])
        async with self._connect(read_only=True) as harness:
            stored, error = await self._read_records(harness)
            if error is not None:
                require(journal.half_written, f"a power loss left damage: {error!r}")
                self.model.audit(stored[:safe])
                raise _Refused
            (turns, gates), ours = self.model.audit(stored), self._session_id
            listed = {gate.id for gate in await harness.open_gates() if gate.session_id == ours}
            lasting = {
                record.gate.id
                for record, _ in stored
                if isinstance(record, hr.GatePreparedRecord)
                and (record.gate.deadline is None or record.gate.deadline > now())
            }
            require(gates & lasting <= listed <= gates, f"{listed} are listed; {gates} are open")
            tips = [info.last_seq for info in await harness.sessions() if info.id == ours]
            require(sum(tips) == len(stored), f"the listing says {tips} of {len(stored)} records")
        await self.model.audit_store(self._connect, stored, safe)
        return turns, gates

    async def _settle(self):
        """Watchers alone must bring every turn to a pause or an end, and then see all of it."""
        # A store that never held a session may have gone with the power, and is made again here.
        async with self._connect() as harness:
            deadline = self.loop.time() + WORKING_SECONDS
            while self.has_workers and await self._has_work(harness):
                require(self.loop.time() < deadline, "the workers leave a turn undone")
                await self._actors.approve_all(harness)
                await asyncio.sleep(0.05)
        async with self._connect(read_only=True) as harness:
            deadline = self.loop.time() + SETTLING_SECONDS
            while problem := await self._unsettled(harness):
                require(self.loop.time() < deadline, problem)
                await asyncio.sleep(0.05)
        for number in range(len(self._readers)):
            self._kill(number)
        async with self._connect() as harness:
            await self._actors.finish(harness)

    async def _has_work(self, harness):
        if not all(job.done() for job in self._jobs):
            return True
        turns = (await harness.transcript(self._session_id)).turns
        return any(turn.status in ("queued", "running", "paused") for turn in turns)

    async def _unsettled(self, harness):
        if not all(job.done() for job in self._jobs):
            return "a call never returns"
        transcript = await harness.transcript(self._session_id)
        if any(turn.status == "running" for turn in transcript.turns):
            return "a turn with no writer is left running"
        behind = [r.position for r in self._readers if r.position < transcript.last_seq]
        return behind and f"watchers are stuck at {behind}, before seq {transcript.last_seq}"

    async def _rot(self):
        """Flip one stored bit. A reader must get the records before it, and then an error."""
        async with self._connect(read_only=True) as harness:
            whole = await records(harness, self._session_id)
        journal = Path(self._files.journal)
        lines = journal.read_bytes()
        blobs = [p for p in sorted(Path(self._files.blobs).glob("*")) if p.name.encode() in lines]
        path = self.rng.choice([journal] * 3 + blobs[:1])
        data = bytearray(path.read_bytes())
        data[self.rng.randrange(len(data))] ^= 1 << self.rng.randrange(8)
        path.write_bytes(data)
        self.dice.count("flipped bit")
        async with self._connect(read_only=True) as harness:
            got, error = await self._read_records(harness)
        require(error is not None and got == whole[: len(got)], "a flipped bit went unnoticed")

    async def _read_records(self, harness):
        got, replayer = [], harness.store.open_internal_record_replayer(self._session_id)
        try:
            async for item in await replayer.open():
                got.append(item)
        except hr.ReplayError as error:
            return got, error
        return got, None


class _Log(logging.Handler):
    def __init__(self, world):
        super().__init__()
        self._world = world

    def emit(self, record):
        if "failed with" in record.msg or "is given up" in record.getMessage():
            if isinstance(error := sys.exception(), Violation):
                self._world.fail(error)  # The audit judges any other end of a turn.
        elif record.levelno >= logging.ERROR:  # The library logs one only for a bug of its own.
            self._world.fail(_caused(record.getMessage(), record.exc_info and record.exc_info[1]))
        elif "died mid-turn" in record.msg:
            self._world.dice.count("lease taken over mid-turn")


def _refuse_real_threads(thread):
    raise Violation(f"the thread {thread.name!r} would escape the simulation; hook it here")


def _context_of_the_process():
    """A worker's turns begin with an empty context, which would put them outside any process."""
    context = contextvars.Context()
    context.run(PROCESS.set, PROCESS.get())
    return context


def _caused(problem, cause):
    violation = Violation(f"{problem}: {cause!r}")
    violation.__cause__ = cause
    return violation


@contextlib.contextmanager
def _simulated(world, seed):
    """Put the clocks, the random ids, the threads, the disk and the relay under the seed."""
    loop, dice, network = world.loop, world.dice, []
    in_thread = partial(loop.run_in_executor, None)
    pool = SimpleNamespace(submit=in_thread, shutdown=lambda wait: None)
    offer, sleep = Subscription._offer_durable, time.sleep

    def counting_losses(*args):
        kept = offer(*args)
        if not kept:
            dice.count("hub loss")
        return kept

    def show(message):
        try:
            world.model.shown(message)
        except Violation as violation:
            world.fail(violation)

    log = logging.getLogger("harness_replay")
    loop.set_exception_handler(
        lambda _, context: world.fail(_caused(context["message"], context.get("exception")))
    )
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "coroutine .* was never awaited")  # Of a killed process.
        for owner, name, replacement in world.disk.patches():
            patch.setattr(owner, name, replacement)
        patch.setattr(os, "urandom", random.Random(f"ids {seed}").randbytes)
        patch.setattr(time, "monotonic", loop.time)
        patch.setattr(time, "time", loop.time)
        patch.setattr(time, "sleep", lambda s: t.pause(s) if (t := current_thread()) else sleep(s))
        patch.setattr(anyio.to_thread, "run_sync", lambda *call, **_: in_thread(*call))
        patch.setattr(Threads, "_submit", loop.submit)
        patch.setattr(redaction, "ThreadPoolExecutor", lambda *_, **__: pool)
        patch.setattr(sqlite_index, "threading", SimpleNamespace(Lock=ThreadLock))
        patch.setattr(threading.Thread, "start", _refuse_real_threads)
        patch.setattr(backend, "SocketRelay", lambda *_: LossyRelay(network, dice, show))
        patch.setattr(Subscription, "_offer_durable", counting_losses)
        patch.setattr(crew, "Context", _context_of_the_process)
        patch.setattr(log, "handlers", [_Log(world)])
        patch.setattr(log, "propagate", False)
        # Event classes hold this very object as a default factory, so it is changed in place.
        wall_clock = now.__reduce__()[2]
        now.__setstate__((lambda: _EPOCH + timedelta(seconds=loop.time()), (), {}, None))
        try:
            yield
        finally:
            now.__setstate__(wall_clock)


def simulate(seed):
    """Run one seed, and give its world. Raises at the first broken promise."""
    in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=in_memory) as base:
        world = World(seed, os.path.realpath(base))
        try:
            with _simulated(world, seed), contextlib.closing(world.loop):
                world.loop.run_until_complete(world.run())
        except Exception as error:
            error.add_note(f"repeat it: python -m tests.simulation --first {seed} --seeds 1")
            raise
    return world
