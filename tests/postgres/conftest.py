import contextlib

import asyncpg
import pytest

from harness_replay.backends.postgres import open_postgres
from harness_replay.limits import Limits
from tests.postgres.helpers import SECRET
from tests.postgres.proxy import Proxy
from tests.processes.children import Child
from tests.support import programs
from tests.support.postgres import PostgresServer


@pytest.fixture
async def proxy(postgres_url):
    async with Proxy(postgres_url) as proxy:
        yield proxy


@pytest.fixture
async def connect(postgres_url, proxy):
    """Opens backends, and closes them before the proxy. Other arguments are limits."""
    async with contextlib.AsyncExitStack() as stack:

        async def connect(
            target=postgres_url, read_only=False, schema="harness_replay", listen_url=None, **limits
        ):
            backend = await open_postgres(
                target, Limits(**limits), read_only=read_only, schema=schema, listen_url=listen_url
            )
            stack.push_async_callback(backend.aclose)
            return backend

        yield connect


@pytest.fixture
async def sql(postgres_url):
    """An administrator's connection, with the store's tables on its search path."""
    settings = {"search_path": "harness_replay"}
    connection = await asyncpg.connect(postgres_url, server_settings=settings)
    yield connection
    await connection.close()


@pytest.fixture
async def role(sql, postgres_url):
    """The name and URL of a role that may only log in."""
    name = f"role_{postgres_url.rpartition('/')[2]}"
    await sql.execute(f"CREATE ROLE {name} LOGIN PASSWORD '{SECRET}/@'")
    return name, postgres_url.replace("postgres@", f"{name}:{SECRET}%2F%40@")


@pytest.fixture
def spawn():
    with contextlib.ExitStack() as stack:
        yield lambda *args: stack.enter_context(Child(*args))


@pytest.fixture(scope="package")
def crashable_server():
    """It acknowledges commits that a kill would lose, unless the client insists otherwise."""
    programs.require("postgres")
    with PostgresServer(fsync="off", synchronous_commit="off", wal_writer_delay="10s") as server:
        yield server
