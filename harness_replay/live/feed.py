"""One session's live events in one harness, whoever writes them. All its watchers share it."""

import copy
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from harness_replay import _tasks
from harness_replay.errors import HarnessError, transient_error
from harness_replay.events.base import Event
from harness_replay.events.drafts import unseen_part
from harness_replay.events.types import TokenDelta
from harness_replay.journal.cursor import slice_bytes, take_slice
from harness_replay.journal.state import SessionState, checkpointed_state
from harness_replay.journal.store import Journals
from harness_replay.journal.writer import Committed
from harness_replay.live.hub import Hub

_DRAFT_REQUEST_SECONDS = 0.2


class _Early(NamedTuple):
    """An ephemeral event that overtook the durable event before it."""

    event: Event
    after: int
    size: int


class Feed:
    def __init__(
        self, journals: Journals, session_id: str, request_drafts: Callable[[], None]
    ) -> None:
        self._journals = journals
        self._session_id = session_id
        self._request_drafts = request_drafts
        self.hub = Hub(session_id, journals.limits)
        self.state = SessionState()
        # `state` belongs to a writer in this harness, and only that writer may change it.
        self._borrows_state = False
        self.watchers = 0
        self.loaded = False
        self._early: deque[_Early] = deque(maxlen=journals.limits.subscriber_events)
        # Reads of the journal: the number of the last one asked for, and of the last one done.
        self._wanted = self._done = 0
        self._wake_up = _tasks.Doorbell()
        self._progress = _tasks.Doorbell()
        self._lacks_drafts = True
        self._asked_for_drafts_at = float("-inf")
        self._task = _tasks.background(self._follow())

    def wake(self) -> None:
        self._wanted += 1
        self._wake_up.ring()

    async def wait_until_loaded(self) -> None:
        while not (self.loaded or self.hub.closed):
            await self._progress.wait()

    async def refresh(self) -> None:
        """Catch up with everything that was durable when this was called."""
        self.wake()
        wanted = self._wanted
        while self._done < wanted and not self.hub.closed:
            await self._progress.wait()

    def close(self, error: HarnessError) -> None:
        self._task.cancel()
        self.hub.close(error)
        self._progress.ring()

    def accept_written(self, records: Sequence[Committed], state: SessionState) -> None:
        """Take records that a writer in this harness has just folded into its `state`."""
        if self.loaded and records[0].seq == self.hub.tip + 1:
            self.state, self._borrows_state = state, True
        self.accept(records)

    def accept(self, records: Sequence[Committed]) -> None:
        """Take durable records, and fold those that are not folded yet."""
        if not self.loaded or records[0].seq > self.hub.tip + 1:
            self.wake()
            return
        if self._borrows_state and records[-1].seq > self.state.seq:
            self.state, self._borrows_state = copy.deepcopy(self.state), False
        run: list[Committed] = []
        for committed in records[self.hub.tip + 1 - records[0].seq :]:
            if committed.seq > self.state.seq:
                self.state.apply(committed.record, committed.seq)
            run.append(committed)
            if self._early and self._early[0].after <= self.state.head:
                self.hub.publish(run)
                run = []
                self._release_early()
        if run:
            self.hub.publish(run)

    def accept_ephemeral(self, event: Event, after: int, size: int) -> None:
        if not self.loaded or self._early or after > self.hub.head:
            self._early.append(_Early(event, after, size))
            self.wake()
        else:
            self._emit(event, after, size)

    def ask_for_drafts(self, *, only_if_lacking: bool = False) -> None:
        self._lacks_drafts |= not only_if_lacking
        now = time.monotonic()
        due = now - self._asked_for_drafts_at > _DRAFT_REQUEST_SECONDS
        if self._lacks_drafts and self.loaded and due:
            self._lacks_drafts, self._asked_for_drafts_at = False, now
            self._request_drafts()

    def _release_early(self) -> None:
        while self._early and self._early[0].after <= self.hub.head:
            self._emit(*self._early.popleft())

    def _emit(self, event: Event, after: int, size: int) -> None:
        if after < self.hub.head:
            # Its step may be over. If not, the writer's draft makes up for it.
            self.ask_for_drafts()
        elif not isinstance(event, TokenDelta):
            self.hub.emit(event, size)
        elif unseen := unseen_part(event, seen := self.hub.draft_chars(event)):
            self.hub.emit(unseen, size)
        elif event.offset > seen:
            self.ask_for_drafts()

    async def _follow(self) -> None:
        try:
            await self._load()
            while True:
                while self._done == self._wanted:
                    await self._wake_up.wait()
                wanted, early = self._wanted, self._early[0] if self._early else None
                await self._read()
                if self._early and self._early[0] is early:
                    self._early.clear()  # It follows a seq that this journal does not have.
                    self.ask_for_drafts()
                self._done = wanted
                self._progress.ring()
        except HarnessError as error:
            self.hub.close(error)
        finally:
            problem = f"following session {self._session_id!r} stopped"
            self.hub.close(transient_error(problem, self._session_id))
            self._progress.ring()

    async def _load(self) -> None:
        await self._journals.reader.relay.start()
        try:
            self.state = await checkpointed_state(self._journals, self._session_id)
            await self.state.catch_up(self._journals, self._session_id)
        finally:
            # Also after damage, so that watchers get the events before it.
            self.hub.head, self.hub.tip = self.state.head, self.state.seq
        self.loaded = True
        self._release_early()
        self.ask_for_drafts()
        self._progress.ring()

    async def _read(self) -> None:
        first = self.hub.tip + 1
        async with self._journals.records(self._session_id, first, opaque=["internal"]) as cursor:
            while records := await take_slice(cursor):
                size = slice_bytes(cursor) // len(records)
                self.accept([Committed(record, seq, size) for record, seq in records])
