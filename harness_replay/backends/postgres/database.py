"""Running statements: a time limit on each attempt, and retries through an outage.

Every operation of this backend is made of single statements that are safe to repeat. With no
transaction left open between round trips, a frozen client cannot hold a row lock, and a pooler
may give each statement another server connection.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

import asyncpg

from harness_replay._tasks import log
from harness_replay.backends.postgres.address import Address
from harness_replay.backends.postgres.pool import Pool
from harness_replay.backends.postgres.redaction import describe
from harness_replay.backends.postgres.servers import Servers, StandbyError, within
from harness_replay.backends.postgres.tls import tls_problem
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

# A condition that is always true. It makes the statement's commit wait for the disk even where
# the server, the role or the connection says otherwise; stronger settings are left as they are.
DURABLY = """(SELECT CASE current_setting('synchronous_commit')
    WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END IS DISTINCT FROM '')"""

_PROBE = """
SELECT pg_backend_pid(), current_setting('server_encoding'), pg_catalog.pg_is_in_recovery()
"""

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
    # In a failover, an address can lead to a standby, or to a primary that is stepping down.
    StandbyError,
    asyncpg.ReadOnlySQLTransactionError,
)


class DatabaseError(StoreError):
    """A failed statement. Its message is safe to show."""

    def __init__(
        self,
        message: str = "",
        *,
        transient: bool = False,
        kind: type[BaseException] = Exception,
        about_tls: bool = False,
    ) -> None:
        super().__init__(message)
        self.transient = transient
        self.kind = kind
        self.about_tls = about_tls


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


class Database:
    """In statements, `$schema` stands for the store's schema."""

    def __init__(
        self,
        target: "Address | asyncpg.Pool",
        schema: str,
        outage_seconds: float,
        listen_address: Address | None = None,
    ) -> None:
        self.schema = schema
        self.outage_seconds = outage_seconds
        self.attempt_seconds = min(
            max(outage_seconds / 3, MIN_ATTEMPT_SECONDS), MAX_FIRST_ATTEMPT_SECONDS
        )
        # Set while a reader waits for the first writer to make the tables.
        self.has_tables: Callable[[], Awaitable[bool]] | None = None
        self._target = target
        self._servers = Servers(target, self.attempt_seconds)
        # Kept apart: that address can be down while leases are renewed.
        self._listen_servers = listen_address and Servers(listen_address, self.attempt_seconds)
        self._pool = None if isinstance(target, Address) else Pool(self._servers, target)
        addresses = [a for a in (target, listen_address) if isinstance(a, Address)]
        self._passwords = [password for address in addresses for password in address.passwords]
        self._behind_pooler = isinstance(target, Address) and target.behind_pooler

    @property
    def uptime_seconds(self) -> float:
        """How long ago this harness last found that there was no primary to write to."""
        return self._servers.uptime_seconds

    @property
    def can_listen(self) -> bool:
        """A LISTEN through a transaction pooler would stay behind on a shared connection."""
        return self._listen_servers is not None or not self._behind_pooler

    @property
    def reads_a_standby(self) -> bool:
        return not self._servers.needs_primary

    async def open(self, *, read_only: bool) -> None:
        """Fails at once where no server listens, but waits for one that is starting or full."""
        retries = Retries(self.outage_seconds)
        while True:
            try:
                await self.guarded(self._probe())
                break
            except DatabaseError as error:
                if error.about_tls:
                    raise StoreError(f"cannot connect to {error}") from None
                if error.kind is asyncpg.UndefinedObjectError:
                    raise StoreError(
                        f"cannot connect to {error}; remove that parameter from the URL, since "
                        "neither asyncpg nor the server knows it"
                    ) from None
                absent = issubclass(error.kind, OSError) and error.kind is not ConnectionResetError
                # As which PgBouncer reports a wrong password or database.
                refused = error.kind is asyncpg.ProtocolViolationError
                if absent or refused or not error.transient or not await retries.pause():
                    raise StoreError(
                        f"cannot connect to {error}; check the URL, and that the server is running"
                    ) from None
        if self.reads_a_standby and not read_only:
            log.warning(
                "the PostgreSQL address leads to a standby: reads can be behind, and writes wait "
                "for a primary"
            )
        if self._pool is None:
            self._pool = await Pool.create(
                self._servers, self._pool_size(), behind_pooler=self._behind_pooler
            )
        self._pool.behind_pooler = self._behind_pooler

    async def aclose(self) -> None:
        if self._pool is not None:
            await self._pool.aclose()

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

        `reserved` is for renewing leases, which must not wait for other statements.
        """
        sql = self.sql(statement)
        seconds = (seconds or self.attempt_seconds) + sent_bytes / SLOWEST_BYTES_PER_SECOND
        rows: Rows = await self._run(lambda c: c.fetch(sql, *args), seconds, reserved)
        return rows

    async def run_script(self, script: str) -> None:
        """Run several statements as one transaction, in one round trip."""
        sql = self.sql(script)
        seconds = max(self.attempt_seconds, self.outage_seconds / 3)  # No longer attempt follows.
        await self._run(lambda c: c.execute(sql), seconds)

    async def script(self, script: str) -> None:
        """`run_script` until it is answered, for a script that is safe to repeat."""
        retries = Retries(self.outage_seconds)
        while True:
            try:
                return await self.run_script(script)
            except DatabaseError as error:
                if not error.transient or not await retries.pause():
                    raise

    def sql(self, statement: str) -> str:
        return statement.replace("$schema", f'"{self.schema}"')

    async def connect_to_listen(self) -> "asyncpg.Connection":
        """A connection outside the pool, which the caller ends. Only a primary can notify."""
        servers = self._listen_servers or self._servers
        return await servers.connect(primary_only=True, statement_cache_size=0)

    async def guarded(self, work: Awaitable[T]) -> T:
        """Whatever the driver raises comes out as a DatabaseError."""
        try:
            return await work
        except StoreError:
            raise
        except Exception as error:
            problem = tls_problem(error)
            failure = DatabaseError(
                f"PostgreSQL ({problem or describe(error, self._passwords)})",
                transient=isinstance(error, _WORTH_RETRYING),
                kind=type(error),
                about_tls=problem is not None,
            )
        raise failure  # Out here, so that it has no __context__.

    async def _run(
        self, use: Callable[[Any], Awaitable[T]], seconds: float, reserved: bool = False
    ) -> T:
        if self._pool is None:
            raise StoreClosedError("the harness is closed; connect again")
        return await self.guarded(self._pool.run(use, seconds, reserved=reserved))

    def _pool_size(self) -> int:
        limit = self._target.max_connections if isinstance(self._target, Address) else None
        if limit is None:
            return POOL_CONNECTIONS
        return max(1, min(limit - 1 if self.can_listen else limit, POOL_CONNECTIONS))

    async def _probe(self) -> None:
        async def ask(connection: Any) -> None:
            pid, encoding, at_standby = await connection.fetchrow(_PROBE)
            # A pooler greets its clients with a process id of its own making.
            self._behind_pooler |= pid != connection.get_server_pid()
            if not at_standby:
                self._servers.insist_on_primary()
            if encoding not in ("UTF8", "SQL_ASCII"):
                raise StoreError(
                    f"the database's encoding is {encoding}, which cannot hold every session id; "
                    "use a database made with ENCODING 'UTF8'"
                )

        if self._pool is not None:
            await self._pool.run(ask, self.attempt_seconds)
            return
        connection = await self._servers.connect(statement_cache_size=0)
        try:
            await within(self.attempt_seconds, connection, ask(connection))
        finally:
            connection.terminate()
