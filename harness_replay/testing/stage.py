"""The session in memory on which a re-run takes place. It can go back to an earlier state."""

import contextlib
from collections.abc import AsyncIterator, Iterable, Sequence

from harness_replay.backends.memory import MemoryBackend
from harness_replay.events.types import TurnStarted
from harness_replay.harness import connect, journals_of
from harness_replay.journal.backend import Checkpoint
from harness_replay.journal.encoding import Encoded
from harness_replay.journal.records import EventRecord, GatePreparedRecord, StoredRecord
from harness_replay.journal.state import load_state
from harness_replay.journal.store import Journals
from harness_replay.live.router import Router
from harness_replay.session.session import Session, controller_of, stop_deadlines
from harness_replay.testing.recorded import Contents, is_origin


class Stage:
    session: Session

    def __init__(
        self, journals: Journals, session_id: str, records: Sequence[StoredRecord]
    ) -> None:
        assert isinstance(journals.backend, MemoryBackend)
        self._backend = journals.backend
        self._journals = journals
        self._session_id = session_id
        self._records = records
        # The seq in the recording that the session has reached.
        self._seq = 0
        # The last state that held recorded records alone, with its seq in the recording.
        self._recorded: tuple[Checkpoint, int] | None = None

    async def open(self) -> None:
        """With no recovery and no deadlines: what became of open turns is in the recording."""
        journals, session_id = self._journals, self._session_id
        lease = await self._backend.acquire(session_id)
        assert lease is not None
        state = await load_state(journals, session_id)
        router = Router(journals, lambda *orphan: None)
        self.session = Session(journals, router, session_id, lease, state, lambda session: None)
        stop_deadlines(self.session)

    async def move_to(self, seq: int) -> None:
        """Add the recorded records up to a seq, where a turn is about to be run."""
        if any(map(_starts_a_turn, self._records[self._seq : seq])):
            await self.go_back()
        await self._copy(self._records[self._seq : seq])
        self._seq = seq
        self._recorded = self._recorded or (controller_of(self.session).state.checkpoint(), seq)

    def keep_in_place_of(self, last_seq: int) -> None:
        """What the turn has stored stands for the recorded records up to this seq."""
        self._seq = last_seq

    async def go_back(self) -> None:
        """Drop all that turns have stored."""
        if self._recorded is not None:
            (mark, self._seq), self._recorded = self._recorded, None
            await self.session.aclose()
            self._backend.rewind(self._session_id, mark)
            await self.open()

    async def _copy(self, records: Iterable[StoredRecord]) -> None:
        batch = [
            Encoded(stored.kind, stored.id, stored.body, stored.record)
            for stored in records
            if isinstance(record := stored.record, GatePreparedRecord)
            or (isinstance(record, EventRecord) and not is_origin(record.event))
        ]
        if batch:
            await controller_of(self.session).writer.submit(batch)


def _starts_a_turn(stored: StoredRecord) -> bool:
    return isinstance(stored.record, EventRecord) and isinstance(stored.record.event, TurnStarted)


@contextlib.asynccontextmanager
async def stage_for(contents: Contents) -> AsyncIterator[Stage]:
    async with connect(
        "memory:",
        events=contents.classes,
        unknown="keep",
        limits=contents.limits,
        record_requests=False,
    ) as harness:
        stage = Stage(journals_of(harness), contents.session_id, contents.records)
        await stage.open()
        try:
            yield stage
        finally:
            await stage.session.aclose()
