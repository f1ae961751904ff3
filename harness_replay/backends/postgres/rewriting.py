"""Putting a new journal with the same seqs in the place of a session's."""

from harness_replay.backends.postgres.appends import Fence
from harness_replay.backends.postgres.database import DURABLY, DatabaseError
from harness_replay.backends.postgres.garbage import collect_garbage
from harness_replay.backends.postgres.lease import Leases, PostgresLease
from harness_replay.backends.postgres.staging import PostgresStaging
from harness_replay.errors import LeaseLostError, WriteError

# One transaction, and safe to repeat. The id must be free before the new head can take it.
_SWAP = f"""
SELECT {DURABLY};
DO $$ DECLARE old $schema.sessions; BEGIN
    SELECT * INTO old FROM $schema.sessions
    WHERE journal = {{old}} AND holder = {{holder}} AND tip = {{tip}} AND state = 'live' FOR UPDATE;
    PERFORM FROM $schema.sessions
    WHERE journal = {{new}} AND state = 'staged' AND tip = old.tip FOR UPDATE;
    IF FOUND THEN
        UPDATE $schema.sessions SET id = NULL, state = 'deleting', holder = NULL, renewed_at = NULL
        WHERE journal = {{old}};
        UPDATE $schema.sessions
        SET id = old.id, state = 'live', holder = NULL, renewed_at = NULL, epoch = old.epoch,
            written_at = old.written_at, listed_at = old.written_at
        WHERE journal = {{new}};
        UPDATE $schema.requests SET journal = {{new}} WHERE journal = {{old}};
    END IF;
END $$
"""

_WAS_SWAPPED = "SELECT FROM $schema.sessions WHERE journal = $1 AND id = $2"


class PostgresRewrite(PostgresStaging):
    def __init__(self, leases: Leases, session_id: str, fence: Fence, old: PostgresLease) -> None:
        super().__init__(leases, session_id, fence)
        self._old = old

    async def commit(self) -> None:
        database, session_id, old = self._database, self._session_id, self._old.fence
        try:
            await database.script(
                _SWAP.format(old=old.journal, holder=old.holder, tip=old.tip, new=self._journal)
            )
            swapped = await database.fetch(_WAS_SWAPPED, self._journal, session_id)
            await collect_garbage(database)
        except DatabaseError as error:
            raise WriteError(
                f"session {session_id!r} is maybe rewritten, whole or not at all, and its old rows "
                f"may be left: {error}. Run it again",
                session_id=session_id,
            ) from None
        if not swapped:
            raise LeaseLostError(
                f"the lease of session {session_id!r} ran out and another writer took over; "
                "nothing was changed. Run it again",
                session_id=session_id,
            )

    async def discard(self) -> None:
        await self._old.release(None)
        await super().discard()
