"""Running statements: a time limit on each attempt, and retries through an outage.

Every operation of this backend is made of single statements that are safe to repeat. With no
transaction left open between round trips, a frozen client cannot hold a row lock, and a pooler
may give each statement another server connection.
"""

import asyncio
import contextlib
import functools
import random
import time
import weakref
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

import asyncpg

from harness_replay import _tasks
from harness_replay.backends.postgres.redaction import describe, passwords_in
from harness_replay.errors import StoreClosedError, StoreError
from harness_replay.limits import MIB

T = TypeVar("T")
Rows = list[asyncpg.Record]

POOL_CONNECTIONS = 10
MIN_ATTEMPT_SECONDS = 2.0
# One silent connection costs this much at most, however long an outage may last.
MAX_FIRST_ATTEMPT_SECONDS = 10.0
# An attempt gets more time for what it has to send.
SLOWEST_BYTES_PER_SECOND = MIB
MIN_PAUSE_SECONDS = 0.01
MAX_PAUSE_SECONDS = 0.5
CLOSE_SECONDS = 2.0
_LONG_AGO_SECONDS = 1e9

# A condition that is always true. It makes the statement's commit wait for the disk even where
# the server, the role or the connection says otherwise; stronger settings are left as they are.
DURABLY = """(SELECT CASE current_setting('synchronous_commit')
    WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END IS DISTINCT FROM '')"""

# A plan that is cached while a table is small would go on scanning it as it grows. The penalty
# that rules such plans out would in turn set off JIT where there is no index.
_PLANNER_SETTINGS = {"enable_seqscan": "off", "jit": "off"}

_WORTH_RETRYING = (
    OSError,
    EOFError,
    asyncpg.InternalClientError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.TooManyConnectionsError,
    asyncpg.TransactionRollbackError,
    asyncpg.LockNotAvailableError,
    asyncpg.TargetServerAttributeNotMatched,
)
_SERVER_IS_DOWN = (ConnectionRefusedError, asyncpg.CannotConnectNowError)


class DatabaseError(StoreError):
    """A failed statement. Its message is safe to show."""

    def __init__(
        self, message: str = "", *, transient: bool = False, kind: type[BaseException] = Exception
    ) -> None:
        super().__init__(message)
        self.transient = transient
        self.kind = kind


class Retries:
    """Paces attempts for some time after the first failure."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline: float | None = None
        self._pause_seconds = MIN_PAUSE_SECONDS

    @property
    def seconds_left(self) -> float:
        return self._seconds if self._deadline is None else self._deadline - time.monotonic()

    async def pause(self) -> bool:
        """Wait until the next attempt is due. False if there is to be none."""
        if self._deadline is None:
            # Not from the start: a process that was itself frozen deserves another try.
            self._deadline = time.monotonic() + self._seconds
        elif self.seconds_left <= 0:
            return False
        await asyncio.sleep(self._pause_seconds * random.uniform(0.5, 1))
        self._pause_seconds = min(2 * self._pause_seconds, MAX_PAUSE_SECONDS)
        return True


def numbers(values: Iterable[int]) -> str:
    """An argument for `$n::text::bigint[]`.

    Statements take no array but text[]. For any other, asyncpg first looks the type up with JIT
    turned off for the session, and behind a pooler that setting stays on a shared connection.
    """
    return "{" + ",".join(map(str, values)) + "}"


async def _keep_state(connection: object) -> None:
    """In place of the pool's reset, which costs a round trip: we leave nothing to reset."""


class Database:
    """In statements, `$schema` stands for the store's schema."""

    def __init__(self, target: "str | asyncpg.Pool", schema: str, outage_seconds: float) -> None:
        self.schema = schema
        self.outage_seconds = outage_seconds
        self.attempt_seconds = min(
            max(outage_seconds / 3, MIN_ATTEMPT_SECONDS), MAX_FIRST_ATTEMPT_SECONDS
        )
        self.behind_pooler = False
        # Set while a reader waits for the first writer to make the tables.
        self.has_tables: Callable[[], Awaitable[bool]] | None = None
        self._url = target if isinstance(target, str) else None
        self._pool = None if isinstance(target, str) else target
        self._passwords = passwords_in(target) if isinstance(target, str) else []
        self._own_connections: weakref.WeakSet[Any] = weakref.WeakSet()
        self._busy_pids: list[int] = []
        # All of our own pool but one connection, so that renewals never queue behind slow reads.
        self._unreserved = asyncio.Semaphore(POOL_CONNECTIONS - 1) if self._url else None
        self._running: set[asyncio.Task[Any]] = set()
        self._down_at = time.monotonic() - _LONG_AGO_SECONDS
        self._closed = False

    @property
    def uptime_seconds(self) -> float:
        """How long ago this harness last found the server down."""
        return time.monotonic() - self._down_at

    async def open(self) -> None:
        """Fails at once where no server listens, but waits for one that is starting or full."""
        retries = Retries(self.outage_seconds)
        while True:
            try:
                await self._probe()
                break
            except DatabaseError as error:
                self._note_if_down(error.kind)
                if error.kind is asyncpg.UndefinedObjectError:
                    raise StoreError(
                        f"cannot connect to {error}; remove that parameter from the URL. asyncpg "
                        "does not know libpq's client options, such as connect_timeout, "
                        "keepalives and channel_binding"
                    ) from None
                absent = issubclass(error.kind, OSError) and error.kind is not ConnectionResetError
                # As which PgBouncer reports a wrong password or database.
                refused = error.kind is asyncpg.ProtocolViolationError
                if absent or refused or not error.transient or not await retries.pause():
                    raise StoreError(
                        f"cannot connect to {error}; check the URL, and that the server is running"
                    ) from None
        if self._url is not None:
            self._pool = await asyncpg.create_pool(
                self._url,
                min_size=0,
                max_size=POOL_CONNECTIONS,
                init=self._adopt,
                reset=_keep_state,
                # A pooler's next server connection would not know a named statement.
                statement_cache_size=0 if self.behind_pooler else 100,
                server_settings=None if self.behind_pooler else _PLANNER_SETTINGS,
            )

    async def aclose(self) -> None:
        self._closed = True
        if self._running:
            await asyncio.wait(self._running, timeout=CLOSE_SECONDS)
        for task in list(self._running):
            await _tasks.stop(task)
        if self._url is not None and self._pool is not None:
            self._pool.terminate()

    async def fetch(
        self,
        statement: str,
        *args: object,
        retries: Retries | None = None,
        sent_bytes: int = 0,
        uptime: bool = False,
        needs_tables: bool = True,
    ) -> Rows:
        """Run a statement until it is answered. If cancelled, it may still take effect.

        `uptime` puts `uptime_seconds`, as it is at each attempt, in front of the arguments.
        """
        if needs_tables and self.has_tables is not None and not await self.has_tables():
            return []
        retries = retries or Retries(self.outage_seconds)
        seconds = self.attempt_seconds
        while True:
            front = (self.uptime_seconds,) if uptime else ()
            try:
                return await self.attempt(
                    statement, *front, *args, seconds=seconds, sent_bytes=sent_bytes
                )
            except DatabaseError as error:
                if not error.transient:
                    raise
                if not await retries.pause():
                    raise DatabaseError(
                        f"gave up on {error}; try again when it is back, "
                        "or raise Limits.outage_seconds",
                        kind=error.kind,
                    ) from None
                if error.kind is TimeoutError:  # It may be slow, not gone.
                    seconds *= 2
                seconds = max(min(seconds, retries.seconds_left), MIN_ATTEMPT_SECONDS)

    async def attempt(
        self,
        statement: str,
        *args: object,
        seconds: float | None = None,
        sent_bytes: int = 0,
        reserved: bool = False,
    ) -> Rows:
        """Run a statement once. If this fails or is cancelled, it may still take effect.

        `reserved` lets it have the connection that is kept for renewing leases.
        """
        sql = self.sql(statement)
        seconds = (seconds or self.attempt_seconds) + sent_bytes / SLOWEST_BYTES_PER_SECOND
        rows: Rows = await self.guarded(
            self._borrow(lambda c: c.fetch(sql, *args), seconds, reserved)
        )
        return rows

    async def run_script(self, script: str) -> None:
        """Run several statements as one transaction, in one round trip."""
        sql = self.sql(script)
        seconds = max(self.attempt_seconds, self.outage_seconds / 3)  # No longer attempt follows.
        await self.guarded(self._borrow(lambda c: c.execute(sql), seconds))

    def sql(self, statement: str) -> str:
        return statement.replace("$schema", f'"{self.schema}"')

    async def connect(self, url: str | None = None) -> "asyncpg.Connection":
        """A connection outside the pool, which the caller ends."""
        url = url or self._url
        async with asyncio.timeout(self.attempt_seconds):
            if url is not None:
                return await asyncpg.connect(url, statement_cache_size=0)
            # Borrowing one for good would starve a small pool, and block its close(). asyncpg
            # has no public way to connect with a pool's settings.
            connection: asyncpg.Connection = await self._pool._get_new_connection()  # type: ignore[union-attr]
            return connection

    def hide_passwords_of(self, url: str) -> None:
        self._passwords += passwords_in(url)

    async def guarded(self, work: Awaitable[T]) -> T:
        """Whatever the driver raises comes out as a DatabaseError."""
        try:
            return await work
        except StoreError:
            raise
        except Exception as error:
            failure = DatabaseError(
                f"PostgreSQL ({describe(error, self._passwords)})",
                transient=isinstance(error, _WORTH_RETRYING),
                kind=type(error),
            )
        raise failure  # Out here, so that it has no __context__.

    def _note_if_down(self, kind: type[BaseException]) -> None:
        """Never for the listening connection: its address can be down while leases are renewed."""
        if issubclass(kind, _SERVER_IS_DOWN):
            self._down_at = time.monotonic()

    async def _probe(self) -> None:
        async def ask(connection: Any) -> None:
            pid, encoding = await connection.fetchrow(
                "SELECT pg_backend_pid(), current_setting('server_encoding')"
            )
            # A pooler greets its clients with a process id of its own making.
            self.behind_pooler = pid != connection.get_server_pid()
            if encoding not in ("UTF8", "SQL_ASCII"):
                raise StoreError(
                    f"the database's encoding is {encoding}, which cannot hold every session id; "
                    "use a database made with ENCODING 'UTF8'"
                )

        if self._url is None:
            await self.guarded(self._borrow(ask, self.attempt_seconds))
            return
        connection = await self.guarded(self.connect())
        try:
            await self.guarded(within(self.attempt_seconds, connection, ask(connection)))
        finally:
            connection.terminate()

    async def _adopt(self, connection: object) -> None:
        self._own_connections.add(connection)

    async def _borrow(
        self, use: Callable[[Any], Awaitable[T]], seconds: float, reserved: bool = False
    ) -> T:
        if self._closed or self._pool is None:
            raise StoreClosedError("the harness is closed; connect again")
        places = None if reserved else self._unreserved
        async with asyncio.timeout(seconds):
            if places is not None:
                await places.acquire()
            try:
                connection = await self._pool.acquire()
            except BaseException as error:
                self._note_if_down(type(error))
                if places is not None:
                    places.release()
                raise
        # In a task of its own: cancelling a query costs the driver a new connection, on which
        # it would wait for a silent server without end.
        task = _tasks.start(self._use(self._pool, connection, use, seconds))
        self._running.add(task)
        task.add_done_callback(functools.partial(self._use_ended, connection, places))
        return await _tasks.result_of(task)

    def _use_ended(
        self, connection: Any, places: asyncio.Semaphore | None, task: asyncio.Task[Any]
    ) -> None:
        """A shutdown can cancel the task, or the pool's own for the release, before it begins."""
        self._running.discard(task)
        if task.cancelled():
            with contextlib.suppress(asyncpg.InterfaceError):  # The pool has it back.
                connection.terminate()
        if places is not None:
            places.release()

    async def _use(
        self,
        pool: "asyncpg.Pool",
        connection: Any,
        use: Callable[[Any], Awaitable[T]],
        seconds: float,
    ) -> T:
        pid = None
        try:
            self._busy_pids.append(pid := connection.get_server_pid())
            return await within(seconds, connection, use(connection))
        except asyncpg.InterfaceError:
            if _is_closed(connection):
                raise ConnectionResetError("the connection was closed") from None
            raise
        except TimeoutError:
            # What silenced one connection has likely silenced those that rest in the pool.
            for other in list(self._own_connections):
                if not other.is_closed() and other.get_server_pid() not in self._busy_pids:
                    other.terminate()
            raise
        finally:
            if pid is not None:
                self._busy_pids.remove(pid)
            # The pool drops a connection that it fails to reset; the result stands.
            with contextlib.suppress(Exception):
                await pool.release(connection, timeout=MIN_ATTEMPT_SECONDS)


def _is_closed(connection: Any) -> bool:
    try:
        return bool(connection.is_closed())
    except asyncpg.InterfaceError:  # Its pool has taken it back already.
        return True


async def within(seconds: float, connection: Any, work: Awaitable[T]) -> T:
    """Await work on a connection. If it is late or cancelled, the connection is ended."""
    try:
        async with asyncio.timeout(seconds):
            return await work
    except (TimeoutError, asyncio.CancelledError):
        with contextlib.suppress(asyncpg.InterfaceError):
            connection.terminate()
        raise
