import asyncio
import hashlib
import random

import pytest

from harness_replay.backends.postgres import lease as lease_module
from harness_replay.backends.postgres.lease import BLOB_PART_BYTES
from harness_replay.errors import (
    ReplayReadError,
    SessionDeletedError,
    SessionExistsError,
    WriteError,
)
from harness_replay.journal.backend import PAGE_BYTES, BlobPointer, Checkpoint, KnownIdsError
from harness_replay.limits import MIB
from tests.postgres.helpers import entry, expire_leases, read_ids, soon, until, write

OF_S = "journal = (SELECT journal FROM sessions WHERE id = 's')"


async def row_counts(sql):
    tables = ("sessions", "records", "blobs", "checkpoints", "requests")
    return [await sql.fetchval(f"SELECT count(*) FROM {table}") for table in tables]


async def test_ids_are_any_text(connect):
    backend = await connect()
    names = ["B", "a", "a'; --", "$schema", "é", "\uffff", "😀" * 256]
    ids = ["\0", "a\0b", "a", "".join(map(chr, range(0x1F300, 0x1F400)))]
    for name in reversed(names):
        await (await backend.acquire(name)).append([entry(record_id) for record_id in ids])
        assert await read_ids(backend, name) == ids
        assert await backend.find(name, [*ids, "b"]) == dict(zip(ids, (1, 2, 3, 4), strict=True))
    assert await backend.session_ids(after=None, limit=99, recent=False) == sorted(names)
    assert await backend.session_ids(after="a", limit=2, recent=False) == ["a'; --", "é"]
    assert await backend.unsettled_ids() == sorted(names)


async def test_recent_pages_mix_held_and_released_sessions(connect):
    backend = await connect()
    leases = {name: await backend.acquire(name) for name in "abcdef"}
    for name in "cafbed":
        await leases[name].append([entry("r")])
    for name in "abd":
        await leases[name].release(None)
    await backend.acquire("a")
    seen = []
    while page := await backend.session_ids(after=seen[-1] if seen else None, limit=2, recent=True):
        seen += page
    assert seen == list("debfac")


async def test_one_sessions_conflict_spares_the_others_of_its_statement(connect, sql):
    backend = await connect()
    leases = [await backend.acquire(f"s{n}") for n in range(6)]
    await asyncio.gather(*(lease.append([entry("a")]) for lease in leases))
    # Rows that were committed together carry the same transaction id.
    assert await sql.fetchval("SELECT count(DISTINCT xmin::text) FROM records") == 1
    batches = [[entry("b"), entry("a")], [entry("b"), entry("b")], *[[entry("b")]] * 4]
    known, twice, *others = await asyncio.gather(
        *(lease.append(batch) for lease, batch in zip(leases, batches, strict=True)),
        return_exceptions=True,
    )
    assert isinstance(known, KnownIdsError) and known.seqs == {"a": 1}
    assert isinstance(twice, WriteError)
    assert others == [None] * 4
    await leases[0].append([entry("c")])
    stored = [await read_ids(backend, f"s{n}") for n in range(6)]
    assert stored == [["a", "c"], ["a"], *[["a", "b"]] * 4]


async def test_one_locked_head_does_not_hold_up_other_sessions(connect, sql):
    backend = await connect(outage_seconds=3000)
    stuck, free = await backend.acquire("stuck"), await backend.acquire("free")
    async with sql.transaction():
        await sql.execute("SELECT FROM sessions WHERE id = 'stuck' FOR UPDATE")
        waiting = asyncio.create_task(stuck.append([entry("a")]))
        await soon(asyncio.create_task(free.append([entry("a")])))
        assert not waiting.done()
    await soon(waiting)
    assert await read_ids(backend, "stuck") == await read_ids(backend, "free") == ["a"]


async def test_a_write_past_the_limit_is_refused(connect, monkeypatch):
    monkeypatch.setattr(lease_module, "MAX_APPEND_BYTES", 100)
    backend = await connect()
    lease = await backend.acquire("s")
    await lease.append([entry("a", 48), entry("b", 48)])
    with pytest.raises(WriteError, match="nothing was written"):
        await lease.append([entry("c", 48), entry("d", 49)])
    assert await read_ids(backend, "s") == ["a", "b"]


async def test_a_page_is_bounded_by_bytes_whatever_came_before(connect):
    backend = await connect()
    lease = await backend.acquire("s")
    sizes = [0] * 5000 + [400_000] * 12 + [3 * MIB] + [0] * 100
    await lease.append([entry(f"r{n}", size) for n, size in enumerate(sizes)])
    snapshot = await backend.snapshot("s")
    seq = 1
    while seq <= snapshot.tip:
        lines = (await snapshot.read(seq, snapshot.tip)).splitlines(keepends=True)
        assert lines[0].startswith(b'{"seq":%d,' % seq)
        assert sum(map(len, lines[:-1])) < PAGE_BYTES
        seq += len(lines)
    assert seq == len(sizes) + 1


async def test_a_blob_may_pass_64_mib_and_a_new_copy_replaces_a_damaged_one(connect, sql):
    backend = await connect()
    lease = await backend.acquire("s")
    for size in (64 * MIB + 1, BLOB_PART_BYTES):
        data = (random.Random(1).randbytes(99_991) * 700)[:size]
        pointer = BlobPointer("k", size, "k")
        await lease.put_blob("k", data)
        stored = await backend.get_blob("s", pointer)
        assert hashlib.sha256(stored).digest() == hashlib.sha256(data).digest()
    await sql.execute("INSERT INTO blobs SELECT journal, sha256, 1, 'x' FROM blobs")
    assert len(await backend.get_blob("s", pointer)) == size + 1
    await sql.execute("DELETE FROM blobs")
    with pytest.raises(LookupError):
        await backend.get_blob("s", pointer)


DAMAGE = {
    "changed line": (
        f"UPDATE records SET line = set_byte(line, 33, 0) WHERE seq = 3 AND {OF_S}",
        3,
    ),
    "changed checksum": (f"UPDATE records SET crc = crc # 1 WHERE seq = 3 AND {OF_S}", 3),
    "missing first row": (f"DELETE FROM records WHERE seq = 1 AND {OF_S}", 1),
    "missing middle row": (f"DELETE FROM records WHERE seq = 3 AND {OF_S}", 3),
    "missing last row": (f"DELETE FROM records WHERE seq = 5 AND {OF_S}", 5),
    "row of another seq": (
        "UPDATE records SET (line, crc) = (SELECT line, crc FROM records "
        f"WHERE seq = 2 AND {OF_S}) WHERE seq = 3 AND {OF_S}",
        3,
    ),
    "row of another session": (
        "UPDATE records SET (line, crc) = (SELECT line, crc FROM records "
        f"WHERE seq = 3 AND NOT {OF_S}) WHERE seq = 3 AND {OF_S}",
        3,
    ),
    "head behind": ("UPDATE sessions SET tip = 2 WHERE id = 's'", 3),
    "head at zero": ("UPDATE sessions SET tip = 0 WHERE id = 's'", 1),
    "head ahead": ("UPDATE sessions SET tip = 9 WHERE id = 's'", 6),
}


@pytest.mark.parametrize("name", DAMAGE)
async def test_damage_is_an_error_after_the_intact_records(connect, sql, name):
    statement, seq = DAMAGE[name]
    backend = await connect()
    await write(backend, "s", 5)
    await write(backend, "other", 5)
    await sql.execute(statement)
    ids = []
    with pytest.raises(ReplayReadError) as caught:
        await read_ids(backend, "s", ids)
    assert (caught.value.session_id, caught.value.seq) == ("s", seq)
    assert ids == [f"r{n}" for n in range(1, seq)]
    lines = [line async for line in backend.scavenge("other")]
    if not name.startswith("head"):
        del lines[seq - 1]
    lost_end = [b""] if name in ("missing last row", "head ahead") else []
    assert [line async for line in backend.scavenge("s")] == lines + lost_end
    with pytest.raises(SessionExistsError):
        await backend.stage("s")


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM records WHERE seq = 5",
        "UPDATE records SET crc = crc # 1 WHERE seq = 5",
        "UPDATE sessions SET tip = 4",
    ],
)
async def test_a_damaged_end_is_not_written_to(connect, sql, statement):
    backend = await connect()
    await write(backend, "s", 5)
    await sql.execute(statement)
    with pytest.raises(ReplayReadError):
        await backend.acquire("s")
    assert await backend.delete("s")


async def test_a_damaged_checkpoint_is_lost_and_never_wrong(connect, sql):
    backend = await connect()
    await (await backend.acquire("s")).release(checkpoint := Checkpoint(0, b"state", True))
    head = (await backend.heads(["s"], checkpoints=True))["s"]
    assert (head.checkpoint, head.current) == (checkpoint, True)
    await sql.execute("UPDATE checkpoints SET state = 'other'")
    head = (await backend.heads(["s"], checkpoints=True))["s"]
    assert (head.checkpoint, head.current) == (None, False)


async def test_unsettled_sessions_are_found_without_reading_idle_ones(connect, sql):
    from harness_replay.backends.postgres.backend import _UNSETTLED_IDS

    backend = await connect()
    await backend.acquire("busy")
    await sql.execute(
        "INSERT INTO sessions (id, state, idle) "
        "SELECT n::text, 'live', true FROM generate_series(1, 10000) n; ANALYZE sessions"
    )
    assert await backend.unsettled_ids() == ["busy"]
    plan = await sql.fetch("EXPLAIN " + _UNSETTLED_IDS.replace("$schema.", ""))
    assert "sessions_unsettled" in str(plan)
    assert len(await backend.heads([str(n) for n in range(2500)])) == 2499


async def test_appends_use_indexes_even_if_the_tables_were_analysed_empty(connect, sql):
    async def scanned_rows():
        others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> $1"

        async def all_have_reported():
            return not await sql.fetchval(f"SELECT count(*) {others}", sql.get_server_pid())

        await until(all_have_reported)
        return await sql.fetchval("SELECT sum(seq_tup_read) FROM pg_stat_user_tables")

    backend = await connect()
    await sql.execute("ANALYZE")
    lease = await backend.acquire("s")
    for n in range(200):
        await lease.append([entry(f"r{n}")])
    await backend.aclose()
    assert await scanned_rows() < 50


async def test_delete_frees_every_row_and_tells_an_open_reader(connect, sql):
    backend = await connect()
    lease = await backend.acquire("s")
    await lease.append([entry(f"r{n}") for n in range(5001)])
    for n in range(17):
        await lease.put_blob(f"k{n}", b"x")
    await backend.post("s", "request", b"{}")
    await lease.release(Checkpoint(5001, b"{}", True))
    snapshot = await backend.snapshot("s")
    assert await row_counts(sql) == [1, 5001, 17, 1, 1]
    assert await backend.delete("s")
    assert await row_counts(sql) == [1, 0, 0, 0, 0]
    with pytest.raises(SessionDeletedError):
        await snapshot.read(1, 5001)


async def test_what_killed_processes_left_is_freed_by_the_next_delete(connect, sql):
    backend = await connect(lease_seconds=600)
    await write(backend, "half deleted", 3)
    abandoned = await backend.stage("abandoned")
    await abandoned.append([entry("a")])
    await sql.execute(
        "UPDATE sessions SET state = 'deleting' WHERE id IS NOT NULL;"
        "UPDATE sessions SET renewed_at = now() - interval '601 seconds' WHERE id IS NULL"
    )
    slow = await backend.stage("slow")
    await slow.append([entry("a")])
    await expire_leases(sql)
    assert not await backend.delete("half deleted")
    assert await row_counts(sql) == [2, 1, 0, 0, 0]
    with pytest.raises(WriteError, match="abandoned"):
        await abandoned.append([entry("b")])
    with pytest.raises(WriteError, match="abandoned"):
        await abandoned.commit()
    await slow.commit()
    assert await read_ids(backend, "slow") == ["a"]


async def test_a_collector_that_another_overtakes_still_frees_every_blob(connect, sql):
    backend = await connect()
    lease = await backend.acquire("s")
    for n in range(40):
        await lease.put_blob(f"k{n:02}", b"x")
    await lease.release(None)
    async with sql.transaction():  # A collector that is killed after its first statement.
        await sql.execute("DELETE FROM blobs WHERE sha256 < 'k16'")
        deleting = asyncio.create_task(backend.delete("s"))
        await until(lambda: sql.fetchval("SELECT count(*) FROM pg_locks WHERE NOT granted"))
    assert await soon(deleting)
    assert await row_counts(sql) == [1, 0, 0, 0, 0]


async def test_of_racing_imports_one_wins_whole(connect, sql):
    backend = await connect()
    await (await backend.acquire("s")).release(None)
    stagings = [await backend.stage("s") for _ in range(4)]
    for n, staging in enumerate(stagings):
        await staging.append([entry(f"a{n}")])
        await staging.append([entry(f"b{n}")])
    assert await read_ids(backend, "s") == []
    results = await asyncio.gather(*(s.commit() for s in stagings), return_exceptions=True)
    await asyncio.gather(*(staging.discard() for staging in stagings))
    winner = results.index(None)
    assert sum(isinstance(result, SessionExistsError) for result in results) == 3
    assert await read_ids(backend, "s") == [f"a{winner}", f"b{winner}"]
    assert await row_counts(sql) == [1, 2, 0, 0, 0]
