"""Journals in PostgreSQL, shared by any number of hosts."""

from typing import TYPE_CHECKING

from harness_replay.errors import MissingExtraError
from harness_replay.journal.backend import Backend
from harness_replay.limits import Limits

if TYPE_CHECKING:
    import asyncpg


async def open_postgres(
    target: "str | asyncpg.Pool",
    limits: Limits,
    *,
    read_only: bool,
    schema: str = "harness_replay",
    listen_url: str | None = None,
) -> Backend:
    """Connect, and make the schema if need be. If cancelled, nothing is left open."""
    try:
        import asyncpg  # noqa: F401
    except ImportError as error:
        raise MissingExtraError.naming("postgres") from error
    from harness_replay.backends.postgres.backend import PostgresBackend

    return await PostgresBackend.open(
        target, limits, read_only=read_only, schema=schema, listen_url=listen_url
    )
