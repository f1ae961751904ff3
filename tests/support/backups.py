"""What an administrator does to a store while harnesses have it open."""

import shutil
from pathlib import Path

import asyncpg

_TABLES = ("sessions", "records", "blobs", "checkpoints")


async def _run(url, *statements):
    connection = await asyncpg.connect(url)
    try:
        await connection.execute("; ".join(statements))
    finally:
        await connection.close()


async def back_up(target):
    if "://" not in target:
        shutil.copytree(target, f"{target}.backup")
        return
    copies = (f"CREATE TABLE backup.{name} AS TABLE harness_replay.{name}" for name in _TABLES)
    await _run(target, "CREATE SCHEMA backup", *copies)


async def restore(target):
    """Into the same tables, so that only their rows tell of it. Its leases have run out."""
    if "://" not in target:
        shutil.rmtree(target)
        shutil.copytree(f"{target}.backup", target)
        return
    await _run(
        target,
        *(f"DELETE FROM harness_replay.{name}" for name in reversed(_TABLES)),
        *(
            f"INSERT INTO harness_replay.{name} OVERRIDING SYSTEM VALUE TABLE backup.{name}"
            for name in _TABLES
        ),
        "UPDATE harness_replay.sessions SET holder = NULL, renewed_at = NULL",
    )


async def wipe(target):
    """Leave an empty store, in which every id is free again."""
    if "://" in target:
        await _run(target, "TRUNCATE harness_replay.sessions RESTART IDENTITY CASCADE")
        return
    for path in Path(target).glob("*/*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
