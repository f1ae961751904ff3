"""The append statement, and the merging of many sessions' appends into one commit."""

import asyncio
import itertools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from harness_replay import _tasks
from harness_replay.backends.postgres.database import DURABLY, Database, numbers
from harness_replay.backends.postgres.schema import ID_KEY_BYTES
from harness_replay.errors import StoreError
from harness_replay.limits import MIB

# Several statements in flight let the client, the server and the disk work at the same time.
STATEMENTS_IN_FLIGHT = 4
MERGED_APPENDS = 32
MERGED_BYTES = MIB
# How long one session's locked row may keep the others of its statement waiting.
MERGED_LOCK_MILLISECONDS = 250

# A head advances only where its holder, epoch and tip are the expected ones and no id is known,
# and records are stored only under heads that advanced. No indexed column of the head changes
# as a rule, so the update touches no index. Keys and lines come joined: see `numbers`.
_APPEND = f"""
WITH sent AS (
    SELECT journal, seq, crc, substring($10::bytea, (place::integer - 1) * {ID_KEY_BYTES} + 1,
        {ID_KEY_BYTES}) AS id_key, start::integer, length::integer
    FROM unnest($7::text::bigint[], $8::text::bigint[], $9::text::bigint[], $12::text::bigint[],
        $13::text::bigint[]) WITH ORDINALITY AS r(journal, seq, crc, start, length, place)
), known AS (
    SELECT r.journal, r.id_key, r.seq
    FROM sent, LATERAL (SELECT * FROM $schema.records WHERE id_key = sent.id_key LIMIT 1) r
), advanced AS (
    UPDATE $schema.sessions s
    SET tip = a.new_tip, size_bytes = s.size_bytes + a.size_bytes, idle = false,
        written_at = clock_timestamp(), renewed_at = clock_timestamp()
    FROM unnest($1::text::bigint[], $2::text::bigint[], $3::text::bigint[], $4::text::bigint[],
        $5::text::bigint[], $6::text::bigint[])
        AS a(journal, holder, epoch, tip, new_tip, size_bytes)
    WHERE s.journal = a.journal AND s.holder = a.holder AND s.epoch = a.epoch AND s.tip = a.tip
        AND s.journal = ANY((SELECT $1::bigint[])::bigint[])
        AND a.journal NOT IN (SELECT journal FROM known) AND {DURABLY}
        AND (SELECT CASE WHEN cardinality($1::bigint[]) > 1
             THEN set_config('lock_timeout', '{MERGED_LOCK_MILLISECONDS}', true) END
             IS DISTINCT FROM '')
    RETURNING s.journal
), stored AS (
    INSERT INTO $schema.records (journal, seq, crc, id_key, line)
    SELECT journal, seq, crc, id_key, substring($11::bytea, start, length) FROM sent
    WHERE journal IN (SELECT journal FROM advanced)
)
SELECT journal, NULL::bytea, NULL::bigint FROM advanced UNION ALL SELECT * FROM known
"""


class Fence(NamedTuple):
    """What a session's head must say for an append to be stored."""

    journal: int
    holder: int
    epoch: int
    tip: int


class Batch(NamedTuple):
    id_keys: list[bytes]
    crcs: list[int]
    lines: list[bytes]
    size_bytes: int


class AppendResult(NamedTuple):
    """Neither stored nor known means in doubt: only the head can tell what happened."""

    stored: bool
    known: dict[bytes, int]


_STORED = AppendResult(True, {})
_IN_DOUBT = AppendResult(False, {})


async def run_appends(
    database: Database, appends: Sequence[tuple[Fence, Batch]]
) -> list[AppendResult]:
    """One attempt, in one statement."""
    lines = [line for _, batch in appends for line in batch.lines]
    lengths = list(map(len, lines))
    rows = await database.attempt(
        _APPEND,
        *map(numbers, zip(*(fence for fence, _ in appends), strict=True)),
        numbers([fence.tip + len(batch.lines) for fence, batch in appends]),
        numbers([batch.size_bytes for _, batch in appends]),
        numbers([fence.journal for fence, batch in appends for _ in batch.lines]),
        numbers([fence.tip + 1 + i for fence, batch in appends for i in range(len(batch.lines))]),
        numbers([crc for _, batch in appends for crc in batch.crcs]),
        b"".join([key for _, batch in appends for key in batch.id_keys]),
        b"".join(lines),
        numbers(itertools.accumulate(lengths[:-1], initial=1)),
        numbers(lengths),
        sent_bytes=sum(lengths),
    )
    outcomes: dict[int, AppendResult] = {}
    for journal, key, seq in rows:
        if key is None:
            outcomes[journal] = _STORED
        else:
            outcomes.setdefault(journal, AppendResult(False, {})).known[key] = seq
    return [outcomes.get(fence.journal, _IN_DOUBT) for fence, _ in appends]


class _Waiting(NamedTuple):
    fence: Fence
    batch: Batch
    outcome: asyncio.Future[AppendResult]


class Merger:
    """Gives each append its first attempt, together with whichever others are waiting."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: deque[_Waiting] = deque()
        self._senders = 0
        self._starting: asyncio.Task[None] | None = None

    def submit(self, fence: Fence, batch: Batch) -> asyncio.Future[AppendResult]:
        """The future never fails: whatever goes wrong leaves the append in doubt."""
        outcome: asyncio.Future[AppendResult] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Waiting(fence, batch, outcome))
        self._add_sender()
        return outcome

    def _add_sender(self) -> None:
        if self._waiting and self._starting is None and self._senders < STATEMENTS_IN_FLIGHT:
            self._senders += 1
            self._starting = _tasks.background(self._send())
            self._starting.add_done_callback(self._sender_ended)

    def _sender_ended(self, task: asyncio.Task[None]) -> None:
        """Also called for a task that a shutdown cancelled before it began."""
        self._senders -= 1
        if self._starting is task:
            self._starting = None
        if task.cancelled():
            # The loop may close before a sender that nobody waits for has finished.
            self._waiting = deque(w for w in self._waiting if not w.outcome.done())
        self._add_sender()

    async def _send(self) -> None:
        self._starting = None
        group = self._take()
        outcomes: list[AppendResult] = []
        try:
            self._add_sender()
            outcomes = await run_appends(self._database, [waiting[:2] for waiting in group])
        except StoreError:
            # In an outage, the queue must not wait for one timeout after another.
            group += self._waiting
            self._waiting.clear()
        finally:
            for index, waiting in enumerate(group):
                if not waiting.outcome.done():
                    waiting.outcome.set_result(outcomes[index] if outcomes else _IN_DOUBT)

    def _take(self) -> list[_Waiting]:
        group: dict[int, _Waiting] = {}
        size_bytes = 0
        while self._waiting and len(group) < MERGED_APPENDS:
            fence, batch, _ = self._waiting[0]
            size_bytes += batch.size_bytes
            # Outcomes are told apart by journal, and a deposed writer may share its successor's.
            if group and (size_bytes > MERGED_BYTES or fence.journal in group):
                break
            group[fence.journal] = self._waiting.popleft()
        return list(group.values())
