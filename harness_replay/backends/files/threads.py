"""The threads of one store."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from harness_replay.errors import StoreClosedError

T = TypeVar("T")
Args = TypeVarTuple("Args")

# Started on demand. Enough that sessions on a slow disk sync side by side.
MAX_THREADS = 96


class Threads:
    """A pool of our own, so that slow syncs and an application's threads never queue together."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(MAX_THREADS, thread_name_prefix="harness-replay")

    def run(self, function: Callable[[*Args], T], *args: *Args) -> asyncio.Future[T]:
        loop = asyncio.get_running_loop()
        try:
            return loop.run_in_executor(self.pool, function, *args)
        except RuntimeError as error:
            raise StoreClosedError("the harness is closed; connect again") from error

    def close(self) -> None:
        self.pool.shutdown(wait=False)
