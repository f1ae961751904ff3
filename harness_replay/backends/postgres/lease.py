"""Leases: a holder's mark on a session's head, which expires by the database's clock.

Expiry only lets another writer in. What keeps a journal whole is the fence on every append.
"""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable, Sequence

from harness_replay import _tasks
from harness_replay.backends.postgres.appends import AppendResult, Batch, Fence, Merger, run_appends
from harness_replay.backends.postgres.database import (
    DURABLY,
    MAX_PAUSE_SECONDS,
    MIN_ATTEMPT_SECONDS,
    Database,
    DatabaseError,
    Retries,
    numbers,
)
from harness_replay.backends.postgres.schema import checksums, id_key
from harness_replay.errors import LeaseLostError, StoreError, WriteError
from harness_replay.journal.backend import Checkpoint, Entry, KnownIdsError, whole_line
from harness_replay.limits import MIB

BLOB_PART_BYTES = 4 * MIB
# The protocol carries at most 1 GiB in a message.
MAX_APPEND_BYTES = 512 * MIB
RENEWALS_PER_LEASE = 3

# Whether the lease of the head `s` is held; $1 is what `Database.fetch(uptime=True)` supplies.
# Nobody could renew while the server was down, so a lease runs anew from its return. The server
# knows when it was started, but only a client knows how long it then went on refusing.
HELD = """(s.renewed_at IS NOT NULL AND clock_timestamp() < s.lease + greatest(
    s.renewed_at, pg_postmaster_start_time(), now() - make_interval(secs => $1)))"""

# Follows a CTE `head` that gives a journal; $2 to $5 are what `checkpoint_args` gives.
KEEP_CHECKPOINT = """
INSERT INTO $schema.checkpoints (journal, seq, crc, idle, state)
SELECT journal, $2::bigint, $3::bigint, $4::boolean, $5::bytea FROM head WHERE $5 IS NOT NULL
ON CONFLICT (journal) DO UPDATE
SET seq = excluded.seq, crc = excluded.crc, idle = excluded.idle, state = excluded.state
"""

_SAVE = f"""
WITH head AS (
    UPDATE $schema.sessions SET renewed_at = clock_timestamp()
    WHERE journal = $1 AND holder = $6 RETURNING journal
) {KEEP_CHECKPOINT}"""

_RELEASE = f"""
WITH head AS (
    UPDATE $schema.sessions
    SET holder = NULL, renewed_at = NULL, listed_at = written_at,
        idle = coalesce($4::boolean AND tip = $2::bigint, false)
    WHERE journal = $1 AND holder = $6 RETURNING journal
) {KEEP_CHECKPOINT}"""

# The caller names the epoch, so a copy of this statement that runs late changes nothing.
_ADVANCE_EPOCH = f"""
UPDATE $schema.sessions SET epoch = greatest(epoch, $3), renewed_at = clock_timestamp()
WHERE journal = $1 AND holder = $2 AND {DURABLY} RETURNING epoch, tip
"""

_HAS_RECORD = (
    "SELECT FROM $schema.records WHERE journal = $1 AND seq = $2 AND id_key = $3 AND crc = $4"
)

_PUT_BLOB_PART = f"""
WITH head AS (
    UPDATE $schema.sessions SET renewed_at = clock_timestamp()
    WHERE journal = $1 AND holder = $2 AND {DURABLY} RETURNING journal
), surplus AS (
    DELETE FROM $schema.blobs
    WHERE journal = (SELECT journal FROM head) AND sha256 = $3 AND part >= $6
)
INSERT INTO $schema.blobs (journal, sha256, part, data) SELECT journal, $3, $4, $5 FROM head
ON CONFLICT (journal, sha256, part) DO UPDATE SET data = excluded.data RETURNING part
"""

# Skipping locked rows rules out a deadlock with an append, which renews its own rows anyway.
_RENEW = """
WITH mine AS (
    SELECT * FROM unnest($1::text::bigint[], $2::text::bigint[]) AS mine(journal, holder)
), renewed AS (
    UPDATE $schema.sessions SET renewed_at = clock_timestamp(), idle = false
    WHERE journal = ANY(ARRAY(
        SELECT journal FROM $schema.sessions s JOIN mine USING (journal, holder)
        FOR NO KEY UPDATE OF s SKIP LOCKED))
)
SELECT mine.holder FROM mine LEFT JOIN $schema.sessions s USING (journal, holder)
WHERE s.tip IS NULL
"""

_random = random.SystemRandom()


def new_holder() -> int:
    """Names one attempt to hold a session, so that it recognises itself when it is repeated."""
    return _random.getrandbits(63)


def checkpoint_args(session_id: str, checkpoint: Checkpoint | None) -> tuple[object, ...]:
    if checkpoint is None:
        return None, None, None, None
    [crc] = checksums(session_id, checkpoint.seq, [checkpoint.state])
    return checkpoint.seq, crc, checkpoint.idle, checkpoint.state


class _StallAlarm:
    """Warns when the event loop has stood still for so long that leases ran out.

    It has a timer of its own, because a renewal can also be late for the server's reasons.
    """

    def __init__(self, lease_seconds: float) -> None:
        self._lease_seconds = lease_seconds
        self._timer: asyncio.TimerHandle | None = None
        self._checked_at = 0.0

    def arm(self) -> None:
        if self._timer is None:
            self._checked_at = time.monotonic()
            interval = self._lease_seconds / RENEWALS_PER_LEASE
            self._timer = asyncio.get_running_loop().call_later(interval, self._tick)

    def disarm(self) -> None:
        if self._timer is None:
            return
        self._timer.cancel()
        self._timer = None
        if (seconds := time.monotonic() - self._checked_at) > self._lease_seconds:
            _tasks.log.warning(
                "the event loop was blocked, or the process was paused, so no PostgreSQL lease "
                "was renewed for %.1f s, and a lease lasts %g s. Another process may have taken "
                "over this one's sessions. Move blocking calls, such as a synchronous model "
                "client or time.sleep, into asyncio.to_thread, or raise Limits.lease_seconds",
                seconds,
                self._lease_seconds,
            )

    def _tick(self) -> None:
        self.disarm()
        self.arm()


class Leases:
    """The leases of one harness, which one statement renews.

    Between renewals there is a timer and no task. A shutdown cancels every task, yet a block that
    is slow to clean up still needs its lease; and a timer keeps no finished program alive.
    """

    def __init__(self, database: Database, seconds: float) -> None:
        self.database = database
        self.seconds = seconds
        self.merger = Merger(database)
        self._by_holder: dict[int, PostgresLease] = {}
        self._interval = seconds / RENEWALS_PER_LEASE
        self._timer: asyncio.TimerHandle | None = None
        self._renewing: asyncio.Task[None] | None = None
        self._stall_alarm = _StallAlarm(seconds)
        self._failing = False
        self._closed = False

    def keep(self, lease: "PostgresLease") -> None:
        self._by_holder[lease.fence.holder] = lease
        if not self._closed:
            self._stall_alarm.arm()
        if self._timer is None and self._renewing is None:
            self._renew_in(self._interval)

    def forget(self, lease: "PostgresLease") -> None:
        self._by_holder.pop(lease.fence.holder, None)
        if not self._by_holder:
            self._stall_alarm.disarm()

    async def aclose(self) -> None:
        self._closed = True
        self._stall_alarm.disarm()
        if self._timer is not None:
            self._timer.cancel()
        await _tasks.stop(self._renewing)

    def _renew_in(self, seconds: float) -> None:
        if not self._closed:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._start_renewal)

    def _start_renewal(self) -> None:
        self._timer = None
        if self._by_holder:
            self._renewing = _tasks.background(self._renew())
            self._renewing.add_done_callback(self._renewal_ended)

    def _renewal_ended(self, task: asyncio.Task[None]) -> None:
        self._renewing = None
        soon = min(self._interval / 4, MAX_PAUSE_SECONDS)
        self._renew_in(soon if self._failing or task.cancelled() else self._interval)

    async def _renew(self) -> None:
        try:
            lost = await self.database.attempt(
                _RENEW,
                numbers(lease.fence.journal for lease in self._by_holder.values()),
                numbers(self._by_holder),
                seconds=max(self._interval, MIN_ATTEMPT_SECONDS),
                reserved=True,
            )
        except StoreError as error:
            if not self._failing:
                _tasks.log.warning("cannot renew leases, and keep trying: %s", error)
            self._failing = True
            return
        self._failing = False
        for (holder,) in lost:
            if lease := self._by_holder.get(holder):
                lease.lose()


class PostgresLease:
    def __init__(self, leases: Leases, session_id: str, fence: Fence) -> None:
        self.fence = fence
        self._leases = leases
        self._database = leases.database
        self._session_id = session_id
        self._on_lost: Callable[[], None] | None = None
        self._lost = False
        self._appending = False
        leases.keep(self)

    @property
    def tip(self) -> int:
        return self.fence.tip

    def on_lost(self, callback: Callable[[], None]) -> None:
        self._on_lost = callback
        self._tell_if_lost()

    def lose(self) -> None:
        self._lost = True
        self._leases.forget(self)
        self._tell_if_lost()

    async def append(self, entries: Sequence[Entry]) -> None:
        if self._lost:
            raise self._deposed()
        if not entries:
            return
        batch = self._batch(entries)
        self._appending = True
        try:
            outcome = await self._leases.merger.submit(self.fence, batch)
            if not self._is_clear(outcome):
                outcome = await self._see_through(batch)
        except StoreError as error:
            raise WriteError(
                f"the write to session {self._session_id!r} failed and is maybe written: {error}. "
                "Reopen the session and publish the same events again",
                session_id=self._session_id,
                seq=self.tip + 1,
            ) from None
        finally:
            self._appending = False
            self._tell_if_lost()
        if not outcome.stored:
            ids = dict(zip(batch.id_keys, (entry.id for entry in entries), strict=True))
            raise KnownIdsError({ids[key]: seq for key, seq in outcome.known.items()})
        journal, holder, epoch, tip = self.fence
        self.fence = Fence(journal, holder, epoch, tip + len(entries))

    async def put_blob(self, sha256: str, data: bytes) -> None:
        starts = range(0, len(data) or 1, BLOB_PART_BYTES)
        for part, start in enumerate(starts):
            piece = memoryview(data)[start : start + BLOB_PART_BYTES]
            args = (self.fence.journal, self.fence.holder, sha256, part, piece, len(starts))
            try:
                stored = await self._database.fetch(_PUT_BLOB_PART, *args, sent_bytes=len(piece))
            except DatabaseError as error:
                raise WriteError(
                    f"a large record of session {self._session_id!r} was not written: {error}",
                    session_id=self._session_id,
                ) from None
            if not stored:
                raise self._deposed()

    async def save(self, checkpoint: Checkpoint) -> None:
        with contextlib.suppress(StoreError):
            await self._database.attempt(_SAVE, *self._checkpoint_args(checkpoint))

    async def release(self, checkpoint: Checkpoint | None) -> None:
        self._on_lost = None
        self._leases.forget(self)
        # Any longer, and the lease has run out by itself.
        retries = Retries(min(self._leases.seconds, self._database.outage_seconds))
        args = self._checkpoint_args(checkpoint)
        try:
            await self._database.fetch(_RELEASE, *args, retries=retries)
        except StoreError as error:
            _tasks.log.warning("the lease of %r is left to expire: %s", self._session_id, error)

    def _batch(self, entries: Sequence[Entry]) -> Batch:
        if sum(len(entry.body) for entry in entries) > MAX_APPEND_BYTES:
            raise WriteError(
                f"one write to PostgreSQL holds at most {MAX_APPEND_BYTES} bytes, and nothing was "
                "written; reopen the session and publish fewer events at a time",
                session_id=self._session_id,
            )
        journal, first = self.fence.journal, self.fence.tip + 1
        lines = [whole_line(seq, entry) for seq, entry in enumerate(entries, first)]
        keys = [id_key(journal, entry.id) for entry in entries]
        return Batch(keys, checksums(self._session_id, first, lines), lines, sum(map(len, lines)))

    def _is_clear(self, outcome: AppendResult) -> bool:
        """An id past our tip is a successor's, or our own from an attempt that seemed to fail."""
        return outcome.stored or (bool(outcome.known) and max(outcome.known.values()) <= self.tip)

    async def _see_through(self, batch: Batch) -> AppendResult:
        """Find out what became of an append, and repeat it alone until that is clear."""
        retries = Retries(self._database.outage_seconds)
        while not await self._settle(batch, retries):
            failure = DatabaseError("its rows disagree with its head")
            try:
                [outcome] = await run_appends(self._database, [(self.fence, batch)])
                if self._is_clear(outcome):
                    return outcome
            except DatabaseError as error:
                if not error.transient:
                    raise
                failure = error
            if not await retries.pause():
                raise failure
        return AppendResult(True, {})

    async def _settle(self, batch: Batch, retries: Retries) -> bool:
        """Whether the batch is stored.

        A statement whose connection was cut can still commit later. Once the epoch has moved,
        by our hand or a successor's, it cannot, and what we read back is final.
        """
        journal, holder, epoch, tip = self.fence
        fetch = self._database.fetch
        last = tip + len(batch.lines)
        if head := await fetch(_ADVANCE_EPOCH, journal, holder, epoch + 1, retries=retries):
            epoch, stored_tip = head[0]
            self.fence = Fence(journal, holder, epoch, tip)
            if stored_tip not in (tip, last):
                raise StoreError(
                    f"its head is at seq {stored_tip}, not {tip}, as after a restore or a failover"
                )
            return bool(stored_tip == last)
        self.lose()
        record = (journal, last, batch.id_keys[-1], batch.crcs[-1])
        if not await fetch(_HAS_RECORD, *record, retries=retries):
            raise self._deposed()
        return True

    def _checkpoint_args(self, checkpoint: Checkpoint | None) -> tuple[object, ...]:
        return self.fence.journal, *checkpoint_args(self._session_id, checkpoint), self.fence.holder

    def _tell_if_lost(self) -> None:
        # Not during an append: that may have been stored, and its caller must hear so first.
        if self._lost and not self._appending and self._on_lost is not None:
            asyncio.get_running_loop().call_soon(self._on_lost)
            self._on_lost = None

    def _deposed(self) -> LeaseLostError:
        return LeaseLostError(
            f"the lease of session {self._session_id!r} ran out and another writer took over; "
            "nothing was written. Open the session again",
            session_id=self._session_id,
        )
