"""Runs an operation, and dies by SIGKILL when a given share of it is done."""

import asyncio
import os
import shutil
import signal
import sys

import harness_replay as hr
from harness_replay import operations
from harness_replay.backends.files import disk
from harness_replay.backends.postgres import backend as postgres
from harness_replay.backends.postgres import rewriting


def die(*args, **options):
    os.kill(os.getpid(), signal.SIGKILL)


async def main(operation, store, other="", share="0"):
    def progress(done):
        if done >= float(share):
            die()

    async with hr.connect(store, unknown="keep", limits=hr.Limits(lease_seconds=1)) as harness:
        if operation == "copy":
            async with hr.connect(other, read_only=True) as source:
                await operations.copy_session(source, harness, "chat", progress=progress)
        elif operation == "import":
            await operations.import_session(harness, other, progress=progress)
        elif operation == "export":
            await operations.export_session(harness, "chat", other, progress=progress)
        elif operation == "redact":  # With "replaced", the old blobs and rows are not freed yet.
            disk.remove = rewriting.collect_garbage = die
            share = "0.5" if other == "writing" else "2"
            await operations.redact_session(harness, "chat", "xxxx", progress=progress)
        else:  # Marked as deleted, and nothing freed yet.
            shutil.rmtree = postgres.collect_garbage = die
            await operations.delete_session(harness, "chat")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
