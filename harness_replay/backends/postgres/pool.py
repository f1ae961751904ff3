"""Lending a pooled connection to one statement, with a way for renewals to go ahead of the rest."""

import asyncio
import contextlib
import functools
import time
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import asyncpg

from harness_replay import _tasks
from harness_replay.backends.postgres.servers import Servers, StandbyError, within
from harness_replay.errors import StoreClosedError

T = TypeVar("T")
Use = Callable[[Any], Awaitable[T]]

CLOSE_SECONDS = 2.0
RELEASE_SECONDS = 2.0
# After the server has refused a connection, the pool makes do with those it has for this long.
CROWDED_SECONDS = 10.0
CROWDED_PAUSE_SECONDS = 0.02

# A plan that is cached while a table is small would go on scanning it as it grows. The penalty
# that rules such plans out would in turn set off JIT where there is no index.
_PLANNER_SETTINGS = {"enable_seqscan": "off", "jit": "off"}


class _Places:
    """Admits statements to all connections but one, so renewals never queue behind slow reads."""

    def __init__(self, connections: int) -> None:
        self._count = max(connections - 1, 1)
        self._free = asyncio.Semaphore(self._count)
        self._withheld = 0
        self._surplus = 0
        self._crowded_until = 0.0

    async def take(self) -> None:
        await self._free.acquire()

    def give_back(self) -> None:
        self._withheld += 1
        surplus = self._surplus if time.monotonic() < self._crowded_until else 0
        while self._withheld > surplus:
            self._withheld -= 1
            self._free.release()

    def make_do_with(self, connections: int) -> None:
        self._surplus = self._count - max(connections - 1, 1)
        self._crowded_until = time.monotonic() + CROWDED_SECONDS


async def _keep_state(connection: object) -> None:
    """In place of the pool's reset, which costs a round trip: we leave nothing to reset."""


class Pool:
    """The application's pool, or one of our own."""

    def __init__(self, servers: Servers, pool: "asyncpg.Pool") -> None:
        self.behind_pooler = False
        self._servers = servers
        self._pool = pool
        # Only a pool of our own has them.
        self._places: _Places | None = None
        self._own_connections: weakref.WeakSet[Any] = weakref.WeakSet()
        self._busy_pids: list[int] = []
        self._running: set[asyncio.Task[Any]] = set()
        self._closed = False

    @classmethod
    async def create(cls, servers: Servers, size: int, *, behind_pooler: bool) -> "Pool":
        async def connect(*args: object, **options: object) -> Any:
            connection = await servers.connect(
                # A pooler's next server connection would not know a named statement.
                statement_cache_size=0 if behind_pooler else 100,
                server_settings=None if behind_pooler else _PLANNER_SETTINGS,
            )
            self._own_connections.add(connection)
            return connection

        pool = asyncpg.create_pool(min_size=0, max_size=size, connect=connect, reset=_keep_state)
        self = cls(servers, await pool)
        self._places = _Places(size)
        return self

    async def aclose(self) -> None:
        self._closed = True
        if self._running:
            await asyncio.wait(self._running, timeout=CLOSE_SECONDS)
        for task in list(self._running):
            await _tasks.stop(task)
        if self._places is not None:
            self._pool.terminate()

    async def run(self, use: Use[T], seconds: float, *, reserved: bool = False) -> T:
        """Call `use` with a connection. If cancelled, a call that has begun goes on.

        A `reserved` call does not wait for other statements, ours or the application's.
        """
        if self._closed:
            raise StoreClosedError("the harness is closed; connect again")
        if reserved and self._application_has_every_connection():
            # The server may have no room for another, and then the pool is the only way.
            with contextlib.suppress(asyncpg.PostgresError):
                return await self._run_outside(use, seconds)
        places = None if reserved else self._places
        async with asyncio.timeout(max(seconds, self._servers.patience_seconds)):
            connection = await self._acquire(places)
        # In a task of its own: cancelling a query costs the driver a new connection, on which
        # it would wait for a silent server without end.
        task = _tasks.start(self._use(connection, use, seconds))
        self._running.add(task)
        task.add_done_callback(functools.partial(self._use_ended, connection, places))
        return await _tasks.result_of(task)

    def _application_has_every_connection(self) -> bool:
        return self._places is None and not (self._pool.get_idle_size() or self._pool.is_closing())

    async def _run_outside(self, use: Use[T], seconds: float) -> T:
        async with asyncio.timeout(seconds):
            connection = await self._servers.connect(primary_only=True)
        try:
            return await within(seconds, connection, use(connection))
        finally:
            connection.terminate()

    async def _acquire(self, places: _Places | None) -> Any:
        while True:
            if places is not None:
                await places.take()
            try:
                return await self._pool.acquire()
            except BaseException as error:
                self._servers.note(error)
                can_wait = self._make_do_after(error)
                if places is not None:
                    places.give_back()
                if not can_wait:
                    raise
            await asyncio.sleep(CROWDED_PAUSE_SECONDS)

    def _make_do_after(self, error: BaseException) -> bool:
        """Whether the server only allows no more connections, and we have some to wait for."""
        if self._places is None or not isinstance(error, asyncpg.TooManyConnectionsError):
            return False
        if size := self._pool.get_size():
            self._places.make_do_with(size)
        return size > 0

    def _use_ended(self, connection: Any, places: _Places | None, task: asyncio.Task[Any]) -> None:
        """A shutdown can cancel the task, or the pool's own for the release, before it begins."""
        self._running.discard(task)
        if task.cancelled():
            with contextlib.suppress(asyncpg.InterfaceError):  # The pool has it back.
                connection.terminate()
        if places is not None:
            places.give_back()

    async def _use(self, connection: Any, use: Use[T], seconds: float) -> T:
        pid = None
        try:
            self._busy_pids.append(pid := connection.get_server_pid())
            if self._servers.needs_primary and self._is_at_standby(connection):
                raise StandbyError
            return await within(seconds, connection, use(connection))
        except asyncpg.InterfaceError:
            if _is_closed(connection):
                raise ConnectionResetError("the connection was closed") from None
            raise
        except (StandbyError, asyncpg.ReadOnlySQLTransactionError) as error:
            # It would stay with that server after the address had moved on.
            self._servers.note(error)
            with contextlib.suppress(asyncpg.InterfaceError):
                connection.terminate()
            self._drop_resting_connections()
            raise
        except TimeoutError:
            self._drop_resting_connections()
            raise
        finally:
            if pid is not None:
                self._busy_pids.remove(pid)
            # The pool drops a connection that it fails to reset; the result stands.
            with contextlib.suppress(Exception):
                await self._pool.release(connection, timeout=RELEASE_SECONDS)

    def _is_at_standby(self, connection: Any) -> bool:
        """Costs no round trip: from version 14 on, the server reports it unasked."""
        if self.behind_pooler:
            return False
        return getattr(connection.get_settings(), "in_hot_standby", None) == "on"

    def _drop_resting_connections(self) -> None:
        """What befell one connection has likely befallen those that rest in the pool."""
        for other in list(self._own_connections):
            if not other.is_closed() and other.get_server_pid() not in self._busy_pids:
                other.terminate()


def _is_closed(connection: Any) -> bool:
    try:
        return bool(connection.is_closed())
    except asyncpg.InterfaceError:  # Its pool has taken it back already.
        return True
