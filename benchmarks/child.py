"""The other end of `measure.in_process`."""

import asyncio
import pickle
import signal
import sys
from pathlib import Path

from benchmarks.measure import IncompleteError


async def main(path: Path) -> None:
    # Unwind, so that the servers which the function started are stopped.
    task = asyncio.current_task()
    assert task is not None
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    function, args = pickle.loads(path.read_bytes())
    try:
        result = await function(*args)
    except IncompleteError as error:
        result = error
    path.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    try:
        asyncio.run(main(Path(sys.argv[1])))
    except (asyncio.CancelledError, KeyboardInterrupt):
        sys.exit(130)
