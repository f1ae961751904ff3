"""Changes a store and searches it until the Nth step of its indexing kills it."""

import asyncio
import itertools
import os
import random
import signal
import sys

import harness_replay as hr
from harness_replay.backends.files.index_file import IndexFile
from harness_replay.backends.postgres.index import PostgresIndex
from harness_replay.backends.sqlite_index.tables import Tables
from tests.finding.stores import change_something

STEPS = {
    Tables: ["create", "add", "set_labels", "erase", "save", "commit", "compact"],
    IndexFile: ["_is_sealed"],
    PostgresIndex: ["_write"],
}


def die_at(step):
    count = itertools.count()

    def counted(method):
        def call(*args, **options):
            if next(count) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return method(*args, **options)

        return call

    for cls, names in STEPS.items():
        for name in names:
            setattr(cls, name, counted(getattr(cls, name)))


async def main(target, step):
    dice = random.Random(step)
    die_at(step)
    async with hr.connect(target) as harness:
        while True:
            await change_something(harness, dice)
            await (harness.search("refund") if dice.randrange(2) else harness.sessions(owner="ada"))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2])))
