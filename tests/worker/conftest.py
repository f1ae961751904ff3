import asyncio
import os
import sys
from pathlib import Path

import pytest

from tests.worker.shop import Shop


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
async def memory(connect):
    return await connect("memory:")


@pytest.fixture
def ledger(tmp_path):
    return tmp_path / "ledger"


@pytest.fixture
async def work(ledger):
    """`await work(store, agent, *flags)` gives a `harness-replay work` process that has started."""
    processes = []

    async def start(store, agent, *flags):
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "harness_replay", "work", store, *flags),
            *("--agent", f"tests.worker.programs:{agent}"),
            stderr=asyncio.subprocess.PIPE,
            cwd=Path(__file__).parents[2],
            env=os.environ | {"LEDGER": str(ledger)},
        )
        processes.append(process)
        assert await process.stderr.readline() == b"waiting for turns\n"
        return process

    yield start
    for process in processes:
        if process.returncode is None:
            process.kill()
        await process.communicate()
