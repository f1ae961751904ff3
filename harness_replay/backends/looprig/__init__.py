"""Reads stores that looprig's Go harness wrote. Go's spellings stay inside this package."""

import anyio.to_thread

from harness_replay.backends.looprig.layout import Layout
from harness_replay.errors import MissingExtraError
from harness_replay.journal.backend import Reader


async def open_looprig(path: str) -> Reader:
    """Open a store's root for reading. Nothing is created, locked or left open if cancelled."""
    layout = await anyio.to_thread.run_sync(Layout.at, path)
    try:
        import google_crc32c  # noqa: F401
    except ImportError as error:
        raise MissingExtraError.naming("looprig") from error
    from harness_replay.backends.looprig.reader import LooprigReader

    return LooprigReader(layout)
