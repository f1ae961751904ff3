"""The SDK's `Session` protocol on a journal."""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

from agents import SessionSettings, TResponseInputItem

from harness_replay import Event, MessagesRetracted, Session, Turn, TurnStateError
from harness_replay.integrations.openai_agents import history
from harness_replay.integrations.openai_agents.notes import NOTES, SnapshotNote
from harness_replay.seam import Conversation


class RunItems(Protocol):
    """What a run does with the items that the SDK gives and takes."""

    async def get_items(self, limit: int | None) -> list[TResponseInputItem]: ...
    async def add_items(self, new: list[TResponseInputItem]) -> None: ...
    async def replace_items(self, new: list[TResponseInputItem]) -> None: ...


class JournalSession:
    """Takes the place of `SQLiteSession`. Damage raises a `ReplayError`; nothing is skipped.

    Give it an open session, or a turn for `run` to take place in. A change that is cancelled is
    made in full or not at all.
    """

    def __init__(
        self,
        session: Session | Turn,
        *,
        session_settings: SessionSettings | dict[str, Any] | None = None,
    ) -> None:
        self._conversation = Conversation(session)
        self.journal = session
        self.session_id = self._conversation.session_id
        self.session_settings: SessionSettings | None = SessionSettings().resolve(session_settings)
        self._loop_id = self._conversation.loop_id

    @property
    def _run(self) -> RunItems | None:
        return _runs.get(self)

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        """The last `limit` items, oldest first."""
        if limit is None and self.session_settings is not None:
            limit = self.session_settings.limit
        if self._run is not None:
            return await self._run.get_items(limit)
        listed = await history.read_items(self._conversation, limit)
        return history.decoded(self._conversation, history.latest(listed, limit))

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        """Store the items, all or none."""
        if self._run is not None:
            await self._run.add_items(items)
        elif events := history.one_by_one(items, loop_id=self._loop_id):
            await self._conversation.in_order(lambda: self._conversation.publish(*events))

    async def pop_item(self) -> TResponseInputItem | None:
        """Retract the last item and give it. The journal keeps its record."""
        self._check_no_run()
        return await self._conversation.in_order(self._pop)

    async def clear_session(self) -> None:
        """Retract every item. The journal keeps their records."""
        self._check_no_run()
        await self._conversation.in_order(self._clear)

    async def _atomic_replace_items(self, items: list[TResponseInputItem]) -> bool:
        """The SDK's compaction looks for this. Without it, it would clear the transcript too."""
        if self._run is not None:
            await self._run.replace_items(items)
        else:
            event = history.snapshot(items, loop_id=self._loop_id)
            await self._conversation.in_order(lambda: self._conversation.publish(event))
        return True

    async def _pop(self) -> TResponseInputItem | None:
        listed = await history.read_items(self._conversation, 1)
        if not listed:
            return None
        # A step is retracted whole, so the rest of it is shown anew.
        last = listed[-1]
        shared = (n for n, item in enumerate(listed) if item.shown_by == last.shown_by)
        tail = listed[next(shared) :] if last.shown_by else [last]
        *kept, popped = history.decoded(self._conversation, tail)
        # Outside their turn, calls get no output made for them.
        has_stand_in = any(item.place is None for item in tail)
        await self._conversation.publish(
            *history.removal(tail, loop_id=self._loop_id),
            *history.one_by_one(
                kept, loop_id=self._loop_id, turn_id=None if has_stand_in else last.turn_id
            ),
        )
        return popped  # type: ignore[no-any-return]

    async def _clear(self) -> None:
        shown_by = {item.shown_by for item in await history.read_items(self._conversation, None)}
        # Readers also see what a compaction has taken out of the history.
        async with contextlib.aclosing(self._conversation.backwards(*NOTES)) as earlier:
            async for _, _, note in earlier:
                if isinstance(note, SnapshotNote) and not note.items:
                    break
                shown_by.add(note.shown_by if note else None)
        events: list[Event] = [history.snapshot([], loop_id=self._loop_id)]
        if event_ids := sorted(filter(None, shown_by)):
            events.insert(0, MessagesRetracted(loop_id=self._loop_id, event_ids=event_ids))
        if shown_by:
            await self._conversation.publish(*events)

    def _check_no_run(self) -> None:
        if self._run is not None:
            raise TurnStateError(
                "items cannot be removed during a run; wait until it has ended",
                session_id=self.session_id,
            )


_runs: dict[JournalSession, RunItems] = {}


@contextlib.contextmanager
def serving(session: JournalSession, run: RunItems) -> Iterator[None]:
    """Within this, the SDK's calls of the session go to the run in progress."""
    _runs[session] = run
    try:
        yield
    finally:
        del _runs[session]
