"""Making connections, and finding the primary among the servers that an address leads to.

A standby refuses writes, and may lack records that a reader has been given. So once a harness
has met a primary, or has tried to write, it waits for a primary rather than use a standby.
"""

import asyncio
import contextlib
import functools
import ssl
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import asyncpg

from harness_replay.backends.postgres.address import Address
from harness_replay.backends.postgres.tls import CertificateFileError, unreadable_file

T = TypeVar("T")
Dial = Callable[..., Awaitable["asyncpg.Connection"]]

_LONG_AGO_SECONDS = 1e9


class StandbyError(Exception):
    def __init__(self) -> None:
        super().__init__(
            "the address leads to a standby, not to the primary; an application's own pool of "
            "several hosts needs target_session_attrs=primary"
        )


_NOBODY_CAN_WRITE = (
    ConnectionRefusedError,
    StandbyError,
    asyncpg.CannotConnectNowError,
    asyncpg.ReadOnlySQLTransactionError,
)
# Of several hosts' errors, the first of these says most.
_MOST_TELLING = (
    asyncpg.PostgresError,
    ssl.SSLError,
    CertificateFileError,
    StandbyError,
    Exception,
)


class Servers:
    """The hosts of one URL, or whatever an application's pool connects to."""

    def __init__(self, target: "Address | asyncpg.Pool", default_seconds: float) -> None:
        self._dials: list[Dial]
        if isinstance(target, Address):
            self._dials = [functools.partial(_dial, target, url) for url in target.urls]
            self._wants_standby, asked_seconds = target.wants_standby, target.connect_seconds
        else:
            self._dials = [functools.partial(_dial_like, target)]
            self._wants_standby, asked_seconds = False, None
        self._seconds_each = asked_seconds or default_seconds
        # How long the URL wants a connection to be waited for; 0 if it does not say.
        self.patience_seconds = (asked_seconds or 0) * len(self._dials)
        self.needs_primary = False
        self._down_at = time.monotonic() - _LONG_AGO_SECONDS

    @property
    def uptime_seconds(self) -> float:
        """How long ago there was last found to be no primary."""
        return time.monotonic() - self._down_at

    def note(self, error: BaseException) -> None:
        """Learn from a failure to connect or to run a statement."""
        if isinstance(error, _NOBODY_CAN_WRITE):
            self._down_at = time.monotonic()
        if isinstance(error, asyncpg.ReadOnlySQLTransactionError):
            self.insist_on_primary()

    def insist_on_primary(self) -> None:
        self.needs_primary = not self._wants_standby

    async def connect(self, *, primary_only: bool = False, **options: Any) -> "asyncpg.Connection":
        """A new connection, which the caller ends. Options apply to a URL's connections only."""
        errors: list[Exception] = []
        standbys: list[Dial] = []
        try:
            for dial in list(self._dials):
                try:
                    return await self._try(dial, options, primary_only or not self._wants_standby)
                except Exception as error:
                    errors.append(error)
                    if isinstance(error, StandbyError):
                        standbys.append(dial)
            if standbys and not (primary_only or self.needs_primary):
                return await self._try(standbys[0], options, primary=False)
            raise next(e for kind in _MOST_TELLING for e in errors if isinstance(e, kind))
        except BaseException:
            for failure in errors:
                self.note(failure)
            raise

    async def _try(
        self, dial: Dial, options: dict[str, Any], primary: bool
    ) -> "asyncpg.Connection":
        connection = None
        try:
            async with asyncio.timeout(self._seconds_each):
                connection = await dial(primary, **options)
                # Not by the server's greeting, of which a pooler may repeat an old copy.
                if primary and await connection.fetchval("SELECT pg_catalog.pg_is_in_recovery()"):
                    raise StandbyError
        except BaseException:
            if connection is not None:
                connection.terminate()
            # Also if cancelled: the next attempt must not spend its time on the same silent host.
            self._dials.remove(dial)
            self._dials.append(dial)
            raise
        if primary:
            self.insist_on_primary()
        return connection


async def _dial(address: Address, url: str, primary: bool, **options: Any) -> "asyncpg.Connection":
    options.update(ssl=address.tls.context, timeout=None)  # The caller keeps the time.
    if primary and not address.names_hosts:
        options["target_session_attrs"] = "primary"
    try:
        connection: asyncpg.Connection = await asyncpg.connect(url, **options)
    except asyncpg.TargetServerAttributeNotMatched:
        if primary:
            raise StandbyError from None
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise (await asyncio.to_thread(unreadable_file, address.tls.files) or error) from None
    return connection


async def _dial_like(pool: "asyncpg.Pool", primary: bool, **options: Any) -> "asyncpg.Connection":
    # Borrowing one for good would starve a small pool, and block its close(). asyncpg has no
    # public way to connect with a pool's settings.
    connection: asyncpg.Connection = await pool._get_new_connection()  # type: ignore[attr-defined]
    return connection


async def within(seconds: float, connection: Any, work: Awaitable[T]) -> T:
    """Await work on a connection. If it is late or cancelled, the connection is ended."""
    try:
        async with asyncio.timeout(seconds):
            return await work
    except (TimeoutError, asyncio.CancelledError):
        with contextlib.suppress(asyncpg.InterfaceError):
            connection.terminate()
        raise
