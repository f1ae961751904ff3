"""Real processes that run a coroutine, and a pipe to talk to each."""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import signal

# Forked from a clean, single-threaded server that has imported everything, so they start quickly.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.processes.kills"])

PATIENCE_SECONDS = 90


async def _readable(fd):
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(fd, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(fd)


class Link:
    def __init__(self, connection):
        self._connection = connection

    def tell(self, message=None):
        """It has left the process when this returns, so a kill cannot take it back."""
        self._connection.send(message)

    async def hear(self):
        """Raises EOFError once the other side has ended and all it said has been heard."""
        async with asyncio.timeout(PATIENCE_SECONDS):
            await _readable(self._connection.fileno())
        return self._connection.recv()

    async def hear_the_rest(self):
        messages = []
        with contextlib.suppress(EOFError):
            while True:
                messages.append(await self.hear())
        return messages


def _main(program, connection, args, options):
    logging.getLogger("harness_replay").addHandler(logging.NullHandler())
    asyncio.run(program(Link(connection), *args, **options))


class Child(Link):
    """Runs `await program(link, *args, **options)`."""

    def __init__(self, program, *args, **options):
        ours, theirs = _context.Pipe()
        super().__init__(ours)
        self._process = _context.Process(target=_main, args=(program, theirs, args, options))
        self._process.start()
        theirs.close()

    def signal(self, number):
        os.kill(self._process.pid, number)

    async def exit_code(self):
        async with asyncio.timeout(PATIENCE_SECONDS):
            await _readable(self._process.sentinel)
        self._process.join()
        return self._process.exitcode

    async def kill(self):
        self._process.kill()
        assert await self.exit_code() == -signal.SIGKILL, "it had ended by itself"

    async def kill_after(self, messages, seconds):
        """Kill it so long after so many messages. Gives all that it said."""
        heard = [await self.hear() for _ in range(messages)]
        await asyncio.sleep(seconds)
        await self.kill()
        return heard + await self.hear_the_rest()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._process.kill()
        self._process.join()
        self._connection.close()
